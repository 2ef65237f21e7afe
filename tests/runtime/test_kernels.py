"""Each kernel is forced in turn, whichever this processor would choose."""

import pytest
import torch
from oracle import assert_like_eager
from tiny import Function, language_model, next_word_loss, noise, word_batches
from torch import nn

import snugfit
from snugfit import private_torch
from snugfit.runtime import convolutions, kernels, products, timing


@pytest.fixture
def force(monkeypatch):
    monkeypatch.setattr(timing, "_measured", {})
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", 64 * 128)
    monkeypatch.setattr(products, "_SMALLEST_FLOPS", 0)
    monkeypatch.setattr(products, "_SMALLEST_BATCHED_FLOPS", 0)
    monkeypatch.setattr(convolutions, "_PIECE_BYTES", 1024)

    def choose(name):
        def names(operation, _choose):
            return [name if name in kernels.alternatives(operation) else "plain"]

        monkeypatch.setattr(timing, "_kernel_names", names)

    return choose


def kernels_of(plan):
    return {(step.operation.kind, step.cost.kernel) for step in plan.all_steps()}


def products_model():
    def forward(m, x):
        y = m.b(m.a(x).tanh())
        return m.c(y @ y.transpose(1, 2) @ y / 50)

    return Function(forward, a=nn.Linear(150, 301), b=nn.Linear(301, 70), c=nn.Linear(70, 4, False))


@pytest.mark.parametrize("name", ["onednn", "onednn swapped", "swapped"])
def test_products_in_blocks_agree_to_rounding(force, name):
    if "onednn" in name and private_torch.onednn_linear() is None:
        pytest.skip("this build has no oneDNN")
    force(name)
    plan = assert_like_eager(products_model(), noise(2, 133, 150), exact=False, tolerance=1e-5)
    assert ("mm", name) in kernels_of(plan)
    assert plan.counts["choose_kernels"] > 0
    model = language_model(width=24)
    plan = assert_like_eager(model, word_batches(), next_word_loss, exact=False, tolerance=1e-5)
    assert ("add_product", name) in kernels_of(plan)


@pytest.mark.skipif(private_torch.onednn_linear() is None, reason="this build has no oneDNN")
@pytest.mark.parametrize("name", ["onednn", "onednn swapped"])
def test_new_lengths_show_onednn_no_new_shapes(force, name, monkeypatch):
    force(name)
    shapes, linear = set(), private_torch.onednn_linear()

    def spy(x, weight, bias):
        shapes.add((x.shape, weight.shape))
        return linear(x, weight, bias)

    def shapes_after(lengths):
        shapes.clear()
        model = nn.Sequential(nn.Linear(150, 70), nn.Tanh(), nn.Linear(70, 4, False))
        batches = [torch.randn(2, length, 150) for length in lengths]
        assert_like_eager(model, batches, exact=False, tolerance=1e-5, config=None)
        return set(shapes)

    monkeypatch.setattr(products, "_LINEAR", spy)
    few = shapes_after([130, 131, 200])
    assert few
    assert shapes_after([130, 131, 200, 255, 201, 177, 65, 40]) <= few


def test_where_bfloat16_is_emulated_it_is_multiplied_in_float32(force, monkeypatch):
    monkeypatch.setattr(products, "is_native", lambda dtype: False)
    plan = assert_like_eager(
        products_model(),
        noise(2, 133, 150),
        exact=False,
        tolerance=1e-2,
        context=lambda: torch.autocast("cpu", torch.bfloat16),
    )
    assert {kernel for kind, kernel in kernels_of(plan) if "mm" in kind} == {products.WIDENED}


@pytest.mark.parametrize("name", convolutions.KERNELS)
def test_convolutions_and_norms_in_pieces_agree_to_rounding(force, name):
    force(name)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 4, 3, 2, bias=False)
    batches = [x + 2 for x in noise(7, 3, 12, 12)]
    plan = assert_like_eager(nn.Sequential(*layers), batches, exact=False, tolerance=1e-5)
    assert name in {kernel for _, kernel in kernels_of(plan)}


def test_a_convolution_kernel_with_other_bits_is_never_chosen(force, monkeypatch):
    monkeypatch.setitem(kernels._ALTERNATIVES, "by examples", lambda call: call.out.zero_)
    plan = assert_like_eager(nn.Conv2d(3, 8, 3), noise(8, 3, 32, 32), exact=False)
    assert ("convolution", "plain") in kernels_of(plan)


@pytest.mark.parametrize(
    "options", [{"exact": True}, {"config": snugfit.MemoryOptimizationConfig(choose_kernels=False)}]
)
def test_the_choice_of_kernels_can_be_switched_off(force, monkeypatch, options):
    monkeypatch.setattr(timing, "_score", lambda cost: cost.kernel == "plain")

    def chosen(**options):
        step = snugfit.TrainStep(products_model(), loss_fn=lambda m, x: m(x).sum(), **options)
        return step.plan(torch.ones(2, 33, 150)).counts["choose_kernels"]

    assert chosen(**options) == 0 < chosen()


def test_kernels_that_there_is_no_room_to_try_are_reported(force, monkeypatch):
    monkeypatch.setattr(timing._Trial, "_room_bytes", lambda self, ceiling_bytes: -1)
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReflectionPad2d(1), nn.Conv2d(4, 2, 3))
    plan = assert_like_eager(model, noise(3, 2, 5, 5))
    assert "estimated, not measured" in str(plan)
