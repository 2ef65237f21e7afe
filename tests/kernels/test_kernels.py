"""Each kernel is forced in turn, whichever this CPU would choose."""

import itertools
from dataclasses import replace

import emulation
import pytest
import torch
from oracle import assert_like_eager
from tiny import Adapted, Function, language_model, next_word_loss, noise, word_batches
from torch import nn

import snugfit
from snugfit import private_torch
from snugfit.compiler import autotuning
from snugfit.kernels import (
    calls,
    causal_attention,
    conv_backward,
    convolution,
    dropout,
    flush_denormals,
    matmul,
    registry,
)
from snugfit.kernels.compiled_products import product_into
from snugfit.native import openmp


@pytest.fixture
def force(monkeypatch, without_compiler):
    monkeypatch.setattr(autotuning, "_measured", {})
    monkeypatch.setattr(matmul, "_BLOCK_ELEMENTS", 64 * 128)
    monkeypatch.setattr(matmul, "_SMALLEST_FLOPS", 0)
    monkeypatch.setattr(matmul, "_SMALLEST_BATCHED_FLOPS", 0)
    monkeypatch.setattr(convolution, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(convolution, "_SMALLEST_FLOPS", 1)
    monkeypatch.setattr(convolution, "_SMALLEST_POOL", 0)
    monkeypatch.setattr(conv_backward, "_PIECE_BYTES", 2**15)
    monkeypatch.setattr(conv_backward, "_FILTER_BYTES", 400)
    monkeypatch.setattr(conv_backward, "_SMALLEST_FLOPS", 1)
    monkeypatch.setattr(conv_backward, "_FEWEST_CHANNELS", 1)
    monkeypatch.setattr(causal_attention, "_SMALLEST_BLOCK", 4)
    monkeypatch.setattr(dropout, "_FEWEST_DRAWS", 0)

    def choose(name):
        def names(operation, _choose):
            return [name if name in registry.alternatives(operation) else "plain"]

        monkeypatch.setattr(autotuning, "_kernel_names", names)

    return choose


@pytest.fixture(params=[None, "avx2"])
def either_product(request, force, monkeypatch):
    """The convolutions' kernels multiply by PyTorch, or by the compiled kernel."""
    emulation.use(request.param, monkeypatch)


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
    model = nn.Sequential(Adapted(150, 20), nn.Tanh(), Adapted(20, 20, bias=False))
    plan = assert_like_eager(model, noise(2, 133, 150), exact=False, tolerance=1e-5)
    assert ("product_sum", name) in kernels_of(plan)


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

    monkeypatch.setattr(matmul, "_LINEAR", spy)
    few = shapes_after([130, 131, 200])
    assert few
    assert shapes_after([130, 131, 200, 255, 201, 177, 65, 40]) <= few


def test_where_bfloat16_is_emulated_it_is_multiplied_in_float32(force, monkeypatch):
    monkeypatch.setattr(matmul, "is_native", lambda dtype: False)
    plan = assert_like_eager(
        products_model(),
        noise(2, 133, 150),
        exact=False,
        tolerance=1e-2,
        context=lambda: torch.autocast("cpu", torch.bfloat16),
    )
    assert {kernel for kind, kernel in kernels_of(plan) if "mm" in kind} == {"widened"}


@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("name", [kernel.name for kernel in convolution.KERNELS])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_and_norms_in_pieces_agree_to_rounding(force, name, layout):
    force(name)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.MaxPool2d(3, 1))
    model.extend(nn.Conv2d(8, 8, *sizes, bias=False) for sizes in [(1, 1), (1, (2, 3)), (3, 2)])
    batches = [x.contiguous(memory_format=layout) + 2 for x in noise(7, 3, 13, 14)]
    plan = assert_like_eager(model.to(memory_format=layout), batches, exact=False, tolerance=1e-5)
    is_needless = name == "channels last" and layout is torch.channels_last
    assert (name in {kernel for _, kernel in kernels_of(plan)}) != is_needless


@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("sizes", [(5, 70, 9), (1, 3, 4), (4, 1, 3), (3, 4, 1), (60, 900, 50)])
def test_a_product_is_written_into_any_layout(sizes, is_added):
    def layouts(rows, columns):
        wide = torch.randn(rows, 2 * columns)
        return wide[:, :columns], torch.randn(columns, rows).T, wide.clone()[:, ::2]

    rows, depth, columns = sizes
    for left, right in itertools.product(layouts(rows, depth), layouts(depth, columns)):
        for out in layouts(rows, columns):
            expected = left @ right + (out if is_added else 0)
            product_into(out if is_added else out.fill_(torch.nan), left, right, is_added)
            torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((conv_backward.WINOGRAD, (3, 1, padding)) for padding in (0, 1, (2, 3))),
        *(
            (conv_backward.BY_PATCHES, sizes)
            for sizes in [(3, 2, 1), (2, 3), ((1, 5), (3, 2), (0, 3))]
        ),
    ],
)
def test_a_convolutions_backward_pass_as_products_agrees_to_rounding(force, name, sizes, layout):
    force(name)
    first, second, frozen = (nn.Conv2d(*pair, *sizes) for pair in [(3, 7), (7, 5), (5, 4)])
    model = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), frozen.requires_grad_(False))
    batches = [x.contiguous(memory_format=layout) for x in noise(5, 3, 21, 18)]
    plan = assert_like_eager(model.to(memory_format=layout), batches, exact=False, tolerance=1e-5)
    assert sum(step.cost.kernel == name for step in plan.steps) == 3


def test_norms_and_pools_with_channels_last_write_eagers_bits_into_the_arena():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2), nn.Tanh())
    batches = [x.contiguous(memory_format=torch.channels_last) for x in noise(7, 3, 13, 14)]
    plan = assert_like_eager(model.to(memory_format=torch.channels_last), batches)
    kinds = ("native_batch_norm", "max_pool2d_with_indices")
    operations = [step.operation for step in plan.steps if step.operation.kind in kinds]
    assert {*map(calls.writes_directly, operations)} == {True}


def test_a_convolution_kernel_with_other_bits_is_never_chosen(force, monkeypatch):
    wrong = replace(registry.ALTERNATIVES["by examples"], bind=lambda call: call.out.zero_)
    monkeypatch.setitem(registry.ALTERNATIVES, "by examples", wrong)
    plan = assert_like_eager(nn.Conv2d(3, 8, 3), noise(8, 3, 32, 32), exact=False)
    assert ("convolution", "plain") in kernels_of(plan)


@pytest.mark.parametrize(
    "options", [{"exact": True}, {"config": snugfit.MemoryOptimizationConfig(choose_kernels=False)}]
)
def test_the_choice_of_kernels_can_be_switched_off(force, monkeypatch, options):
    monkeypatch.setattr(autotuning, "_score", lambda cost: cost.kernel == "plain")

    def chosen(**options):
        step = snugfit.TrainStep(products_model(), loss_fn=lambda m, x: m(x).sum(), **options)
        return step.plan(torch.ones(2, 33, 150)).counts["choose_kernels"]

    assert chosen(**options) == 0 < chosen()


def test_kernels_that_there_is_no_room_to_try_are_reported(force, monkeypatch):
    monkeypatch.setattr(autotuning._Trial, "_room_bytes", lambda self, ceiling_bytes: -1)
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReflectionPad2d(1), nn.Conv2d(4, 2, 3))
    plan = assert_like_eager(model, noise(3, 2, 5, 5))
    assert "estimated, not measured" in str(plan)


@pytest.mark.parametrize("length", [16, 37, 70])
@pytest.mark.parametrize("fewer_keys", [0, 3])
def test_causal_attention_runs_in_halves(force, length, fewer_keys):
    def forward(m, x):
        query, key, value = m.a(x).view(2, length, 8, 4).transpose(1, 2).split([4, 2, 2], 1)
        key, value = key[:, :, fewer_keys:], value[:, :, fewer_keys:]
        options = {"is_causal": True, "enable_gqa": True, "scale": 0.7}
        return nn.functional.scaled_dot_product_attention(query, key, value, **options)

    force("in halves")
    model = Function(forward, a=nn.Linear(8, 32))
    plan = assert_like_eager(model, noise(2, length, 8), exact=False, tolerance=1e-5)
    assert len({kind for kind, kernel in kernels_of(plan) if kernel == "in halves"}) == 2
    batch = torch.randn(2, length, 8)
    torch.testing.assert_close(snugfit.EvalStep(model, fn=Function.__call__)(batch), model(batch))


needs_twister = pytest.mark.skipif(dropout.obstacle() is not None, reason=str(dropout.obstacle()))


@needs_twister
@pytest.mark.parametrize("earlier", [0, 1, 623, 624])
@pytest.mark.parametrize("probability", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_the_vectorised_draws_are_pytorchs(earlier, probability):
    def drawn(draw):
        torch.manual_seed(3)
        torch.rand(earlier)
        found = [torch.empty(count, dtype=torch.uint8) for count in (0, 1, 311, 312, 5000)]
        for mask in found:
            draw(mask, probability)
        return torch.cat(found).tolist(), torch.rand(3).tolist()

    assert drawn(dropout._by_twister) == drawn(torch.Tensor.bernoulli_)


@needs_twister
def test_a_vectorised_draw_has_all_53_bits():
    def drawn(probability):
        torch.manual_seed(5)
        dropout._by_twister(mask := torch.empty(1, dtype=torch.uint8), probability)
        return mask.item()

    torch.manual_seed(5)
    uniform = torch.rand((), dtype=torch.float64).item()
    assert (drawn(uniform), drawn(uniform + 2**-53)) == (0, 1)


@needs_twister
def test_dropout_by_the_vectorised_kernel_is_eagers(force):
    force("vectorised")
    plan = assert_like_eager(language_model(), word_batches(), next_word_loss, exact=False)
    assert ("bernoulli_", "vectorised") in kernels_of(plan)


def test_without_the_compiled_kernel_the_plan_says_so(force, monkeypatch):
    monkeypatch.setattr(dropout, "_twister", None)
    plan = assert_like_eager(language_model(), word_batches(1), next_word_loss, exact=False)
    assert "built without a C compiler" in str(plan)


@pytest.mark.skipif(openmp.library() is None, reason="this build has another OpenMP")
def test_every_thread_flushes_subnormals_and_then_keeps_them_again():
    def fail():
        found.append(int((tiny * 2).view(torch.int32).count_nonzero()))
        raise ValueError("on purpose")

    tiny, found, threads = torch.full((2**18,), 1e-40), [], torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for thunk in (fail, flush_denormals.flushing(fail), fail):
            with pytest.raises(ValueError, match="on purpose"):
                thunk()
    finally:
        torch.set_num_threads(threads)
    assert found == [2**18, 0, 2**18]


def test_an_exact_step_keeps_subnormals_in_products(monkeypatch):
    monkeypatch.setattr(flush_denormals, "_SMALLEST_FLOPS", 1)
    model = nn.Linear(8, 8, bias=False)
    assert_like_eager(model, [x * 1e-40 for x in noise(8, 8)], lambda m, x: m(x).sum())
    assert model.weight.grad.all()


@pytest.mark.parametrize("given", [(), ((-1, 1),), (0, True)])
def test_a_large_mask_is_counted_exactly_and_without_a_copy(given):
    mask = torch.rand(5, 2000, 1000) > 0.3
    step = snugfit.EvalStep(nn.Identity(), fn=lambda _, mask: mask.sum(*given), exact=True)
    assert torch.equal(step(mask), mask.sum(*given))
    assert max(s.cost.scratch_bytes for s in step.plan(mask).steps) < 4 * mask.numel()


def test_a_reduction_to_another_type_is_known_to_copy_its_operand():
    step = snugfit.EvalStep(nn.Identity(), fn=lambda _, numbers: numbers.cumsum(0))
    operations = step.plan(torch.ones(1000, dtype=torch.int32)).graph.operations
    (operation,) = (op for op in operations if op.kind == "cumsum")
    assert registry.certain_scratch_bytes(operation, "plain") == 8000
