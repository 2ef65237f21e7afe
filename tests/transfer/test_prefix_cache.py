import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
from oracle import SMALLEST, assert_same, poison_arena
from torch import nn

import snugfit
from snugfit.runtime.prefix_cache import PrefixCache

ROWS, WIDTH = 8, 512


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def model_with(*frozen):
    bottom = nn.Sequential(*frozen, nn.Linear(WIDTH, 16)).requires_grad_(False)
    return nn.Sequential(bottom, nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(16, 3))


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def epochs(count=3):
    generator, inputs = torch.Generator().manual_seed(1), torch.randn(4 * ROWS, WIDTH)
    orders = [torch.randperm(len(inputs), generator=generator) for _ in range(count)]
    labels = (torch.randint(3, (ROWS,)) for _ in range(4 * count))
    return [(inputs[rows], next(labels)) for order in orders for rows in order.split(ROWS)]


@pytest.fixture
def hits(monkeypatch):
    found, look_up = [], PrefixCache.look_up
    monkeypatch.setattr(
        PrefixCache, "look_up", lambda *args: found.append(look_up(*args)) or found[-1]
    )
    return found


def trained(model, batches, between=lambda *_: None, **options):
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    step = snugfit.TrainStep(model, optimizer, loss_fn=loss_fn, **options)
    torch.manual_seed(0)
    for number, batch in enumerate(batches):
        between(model, number)
        step.plan(batch)
        poison_arena()
        step(batch)
    return model.state_dict() | {"random": torch.get_rng_state()}, step.plan(batches[0])


@pytest.mark.parametrize("config", [None, SMALLEST, snugfit.MemoryOptimizationConfig(pool=False)])
def test_examples_that_come_again_in_other_batches_skip_the_prefix_and_no_bit_changes(
    config, hits, monkeypatch
):
    model, batches = model_with(nn.Linear(WIDTH, WIDTH), nn.GELU()), epochs()
    expected, _ = trained(model, batches, config=config)

    def spoil(model, number):
        # PyTorch does not see this change, so only a prefix that is really left out survives it.
        if number == 8:
            model[0][0].weight.data.fill_(torch.nan)

    found, plan = trained(model, batches, spoil, config=config, cache_prefix=True)
    assert hits == [False] * 6 + [True] * 6
    assert_same(found | {"0.0.weight": None}, expected | {"0.0.weight": None})
    assert "Caches on disk each example's output of 0.2," in str(plan)


def test_it_does_not_end_in_a_product_that_would_be_fused():
    class Summed(nn.Sequential):
        def forward(self, x):
            return self[1](x) + self[2](self[0](x)).mul(0.3)

    frozen = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3, bias=False)
    model = Summed(
        frozen[0].requires_grad_(False), nn.Linear(WIDTH, 3), frozen[1].requires_grad_(False)
    )
    batches = epochs(2)
    found, plan = trained(model, batches, cache_prefix=True)
    assert_same(found, trained(model, batches)[0])
    assert "what 2 gives" not in str(plan)


def test_a_change_to_a_frozen_weight_empties_it(hits):
    def change(model, number):
        if number == 8:
            model.load_state_dict({"0.0.bias": torch.ones(WIDTH)}, strict=False)

    model, batches = model_with(nn.Linear(WIDTH, WIDTH)), epochs(4)
    found, _ = trained(model, batches, change, cache_prefix=True)
    assert_same(found, trained(model, batches, change)[0])
    assert hits[6:] == [True] * 2 + [False] * 4 + [True] * 4


@pytest.mark.parametrize("unsteady", [nn.Dropout, lambda: nn.BatchNorm1d(WIDTH)])
def test_dropout_or_running_statistics_end_the_prefix(unsteady, hits):
    model = model_with(unsteady(), nn.Linear(WIDTH, WIDTH))
    _, plan = trained(model, epochs(1), cache_prefix=True)
    assert hits == []
    assert "Caches" not in str(plan)


def test_it_gives_up_where_examples_affect_each_other():
    model, batches = model_with(Centred(WIDTH, WIDTH)), epochs()
    with pytest.warns(snugfit.SnugfitWarning, match="depend on the rest of its batch"):
        found, _ = trained(model, batches, cache_prefix=True)
    assert_same(found, trained(model, batches)[0])


def test_it_gives_up_before_it_fills_the_disk(monkeypatch):
    model, batches = model_with(nn.Linear(WIDTH, WIDTH)), epochs()
    expected, _ = trained(model, batches)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2048))
    with pytest.warns(snugfit.SnugfitWarning, match="not cached: they need more than 1024 B"):
        assert_same(trained(model, batches, cache_prefix=True)[0], expected)
