"""A step that is traced runs its Python several times, and only one run may leave a mark."""

import array
import copy
import functools
import random
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import assert_like_eager, squared
from tiny import Function, blocks, noise
from torch import nn

import snugfit

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")


def by_a_bound_method():
    items = []
    add = items.append
    return lambda: add(1), items.__len__


def by_a_bound_generator():
    draw, drawn = random.Random(1).random, []
    return lambda: drawn.append(draw()), drawn.copy


def by_a_computed_name():
    meters = SimpleNamespace(loss_sum=0)

    def add(kind="loss"):
        setattr(meters, f"{kind}_sum", getattr(meters, f"{kind}_sum") + 1)

    return add, vars(meters).copy


def far_down():
    node = leaf = SimpleNamespace(count=0)
    for _ in range(6):
        node = SimpleNamespace(inner=node)

    def add():
        node.inner.inner.inner.inner.inner.inner.count += 1

    return add, lambda: leaf.count


def in_a_large(make):
    table = make()

    def add():
        table[7] += 1

    return add, lambda: table[7]


LARGE = [
    *(lambda: [0] * 50_000, lambda: deque([0] * 20_000)),
    *(lambda: np.zeros(10**6), lambda: array.array("i", range(9))),
]
COUNTERS = [by_a_bound_method, by_a_bound_generator, by_a_computed_name, far_down]


@pytest.mark.parametrize("make", [*COUNTERS, *(functools.partial(in_a_large, m) for m in LARGE)])
def test_state_changes_once_in_a_step_that_is_traced(make):
    (add, read), (add_eagerly, read_eagerly) = make(), make()
    step = snugfit.TrainStep(blocks(1), loss_fn=lambda m, x: add() or squared(m, x))
    for rows in (2, 3, 4, 5):
        step.plan(torch.ones(rows, 16))
        step(torch.ones(rows, 16))
        add_eagerly()
        assert read() == read_eagerly()


def test_a_librarys_module_is_put_back_when_the_code_takes_another_branch():
    model, options = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), SimpleNamespace(twice=False)

    def loss_fn(m, x):
        was_training = m.training
        target = m.eval()(x).detach()
        target = target + target if options.twice else target
        return (m.train(was_training)(x) - target).square().sum()

    step = snugfit.TrainStep(model, loss_fn=loss_fn)
    for options.twice in (False, False, True):
        step(torch.ones(4))
        assert model.training


@pytest.mark.parametrize("reads", [False, True])
def test_an_error_of_the_codes_own_skips_one_batch(reads):
    def forward(m, x):
        m.count += 1
        y = m.a(x)
        m.log.append(y.item() if reads else y.detach())
        if not m.count % 3:
            raise RuntimeError("a bad batch")
        return y

    model = Function(forward, a=nn.Linear(1, 1), count=0, log=[])
    step = snugfit.TrainStep(model, loss_fn=lambda m, x: m(x).sum())
    for number in range(1, 8):
        with pytest.raises(RuntimeError, match="a bad batch") if not number % 3 else nullcontext():
            step(torch.ones(1))
    assert (model.count, model.a.bias.grad) == (7, 5)
    assert [*map(float, model.log)] == [float(model.log[0])] * (7 if reads else 5)


def test_a_cached_tensor_is_a_real_one():
    table = functools.cache(lambda rows: torch.arange(rows)[:, None].float())
    assert_like_eager(blocks(1), noise(3, 16, count=3), lambda m, x: squared(m, x * table(3)))
    table.cache_clear()
    step = snugfit.TrainStep(blocks(1), loss_fn=lambda m, x: squared(m, x * table(3)))
    step(torch.ones(3, 16))
    assert table(3).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.as_tensor])
def test_a_write_through_a_tensor_reaches_its_array(wrap):
    totals = np.zeros(2, "float32")
    step = snugfit.TrainStep(
        blocks(1), loss_fn=lambda m, x: squared(m, x) + wrap(totals).add_(1)[0]
    )
    for _ in range(3):
        step(torch.ones(3, 16))
    assert totals.tolist() == [3, 3]


def test_a_write_through_an_array_comes_after_what_the_step_has_read():
    def forward(m, x):
        before = m.scale.clone()
        m.array += 1
        return m.a(x) * before

    def made():
        model = copy.deepcopy(plain)
        model.array = model.scale.numpy()
        return model

    plain = Function(forward, a=nn.Linear(4, 4), scale=torch.ones(4))
    assert_like_eager(made(), noise(3, 4, count=3), reference=made())


def test_a_guess_that_fails_before_a_read_makes_the_step_eager():
    def loss_fn(m, x):
        return -torch.distributions.Normal(y := m(x), y.exp(), validate_args=True).log_prob(x).sum()

    assert "eagerly" in str(assert_like_eager(blocks(1), noise(3, 16), loss_fn))
