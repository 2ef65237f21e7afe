"""Faults that users of other tools have met, each as a small input with its right result."""

import pytest
import torch
import transformers
from oracle import SMALLEST, adamw, assert_like_eager, assert_same, gradients, repeated_kinds
from tiny import Adapted, Block, Function, blocks, noise
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.graph import operations as ops
from snugfit.planner.passes import tiling


def test_recomputed_batch_norm_updates_its_statistics_once():
    stages = [(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=0.1), nn.ReLU()) for _ in range(6)]
    model = nn.Sequential(*(layer for stage in stages for layer in stage), nn.Linear(8, 1))
    nn.init.eye_(model[0].weight)
    nn.init.zeros_(model[0].bias)
    batch = torch.randn(256, 8)
    batch += 1 - batch.mean(0)

    plan = assert_like_eager(model, [batch])

    assert {"0", "1", "2"} <= {step.operation.source for step in plan.steps if step.repeat}
    assert model[1].running_mean.tolist() == pytest.approx([0.1] * 8, abs=1e-6)
    assert model[1].num_batches_tracked == 1


def test_recomputed_dropout_keeps_its_mask_and_leaves_the_generator_as_eager_does():
    layers = [layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.Dropout(0.5))]
    plan = assert_like_eager(nn.Sequential(*layers), noise(256, 16))
    assert "bernoulli_" in repeated_kinds(plan)


def test_adapters_behind_a_frozen_embedding_get_gradients_when_recomputed():
    layers = [layer for _ in range(6) for layer in (Adapted(16, 16), nn.Tanh())]
    model = nn.Sequential(nn.Embedding(20, 16).requires_grad_(False), *layers)

    plan = assert_like_eager(model, [torch.randint(20, (4, 32)) for _ in range(2)])

    assert any(step.repeat and step.operation.source.startswith("1.") for step in plan.steps)
    assert model[1].down.weight.grad.any()
    assert model[1].up.weight.grad.any()


@pytest.mark.parametrize("ignored", [[], [2], [0, 1, 2, 4, 6]])
def test_a_capped_adapted_head_in_tiles_of_three_equals_the_untiled_one(monkeypatch, ignored):
    monkeypatch.setattr(tiling, "tile_choices", lambda rows, width, tier: (3,))
    head = Adapted(6, 11).requires_grad_()
    model = Function(
        lambda m, x: 5 * torch.tanh(m.head(m.body(x)) / 8 / 5), body=Block(6), head=head
    )
    batches = [(torch.randn(1, 7, 6), torch.randint(11, (7,))) for _ in range(2)]
    batches[1][1][ignored] = -100

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).view(-1, 11), batch[1])

    plan = assert_like_eager(model, batches, loss_fn, exact=False, tolerance=1e-6)

    assert [step.tiling.rows for step in plan.steps if step.tiling] == [3]


def test_a_weight_used_by_two_blocks_is_updated_once_after_its_last_use():
    model = blocks()
    model[3].up = model[0].up

    plan = assert_like_eager(model, noise(64, 16, count=3), optimizer=adamw)

    names = {i: value.name for i, value in enumerate(plan.graph.values)}
    uses = [s.operation for s in plan.steps if "0.up.weight" in map(names.get, s.operation.reads)]
    assert [use.name == ops.UPDATE for use in uses] == [False] * (len(uses) - 1) + [True]
    assert plan.counts["early_update"] > 0


def test_a_decoder_gives_the_same_result_with_its_cache_on_or_off():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 9))
    results = []
    for use_cache in (True, False):
        model.zero_grad()
        batch = {"input_ids": ids, "labels": ids, "use_cache": use_cache}
        loss = snugfit.TrainStep(model, config=SMALLEST)(batch)
        results.append({"loss": loss, **gradients(model)})
    assert_same(*results, tolerance=1e-6)


def test_a_batch_norm_whose_input_needs_no_gradient():
    model = nn.Sequential(nn.Conv1d(2, 4, 1).requires_grad_(False), nn.BatchNorm1d(4), nn.ReLU())
    assert_like_eager(model, [torch.randn(3, 2, 5)], optimizer=adamw)
