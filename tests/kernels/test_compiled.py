"""The kernels in C against PyTorch, for each instruction set."""

import emulation
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from snugfit import native
from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.kernels import (
    compiled_adam,
    compiled_attention,
    compiled_cross_entropy,
    compiled_products,
    compiled_sums,
    span_attention,
)
from snugfit.kernels.calls import Call


@pytest.fixture(params=emulation.NAMES)
def dtype(request, monkeypatch):
    """The type that the instruction set multiplies in."""
    emulation.use(request.param, monkeypatch)
    return torch.bfloat16 if request.param.endswith("bfloat16") else torch.float32


def call_of(name, args, outs):
    return Call(Operation(name), list(args), {}, list(outs))


def assert_near(found, wanted, dtype):
    tolerance = 2e-2 if dtype is torch.bfloat16 else 2e-5
    scale = max(float(wanted.abs().max()), 1)
    torch.testing.assert_close(found.double(), wanted.double(), rtol=0, atol=tolerance * scale)


def matrix(rows, columns, dtype, is_transposed=False):
    """It lies among NaNs, which would show in any result that read them."""
    shape = (columns, rows) if is_transposed else (rows, columns)
    inner = torch.full((shape[0] + 2, shape[1] + 3), torch.nan, dtype=dtype)[1:-1, 1:-2]
    inner.copy_(torch.randn(shape))
    return inner.T if is_transposed else inner


SIZES = st.sampled_from([1, 2, 5, 16, 17, 49, 64, 130, 200])
DEPTHS = st.sampled_from([1, 2, 7, 16, 33, 64, 900, 1701])
TERMS = st.lists(st.tuples(DEPTHS, st.booleans(), st.booleans()), min_size=1, max_size=3)


@settings(max_examples=60)
@given(SIZES, SIZES, TERMS, st.booleans(), st.booleans(), st.booleans())
def test_sums_of_products_are_pytorchs(dtype, rows, columns, terms, has_base, has_bias, is_wide):
    factors = [
        factor
        for depth, *flips in terms
        for factor in (
            matrix(rows, depth, dtype, flips[0]),
            matrix(depth, columns, dtype, flips[1]),
        )
    ]
    factors[-1] = matrix(terms[-1][0], columns, torch.bfloat16, terms[-1][2])
    out = matrix(rows, columns, torch.float32 if is_wide else torch.bfloat16)
    bias = torch.randn(columns).to(dtype) if has_bias else None
    wanted = sum(a.double() @ b.double() for a, b in zip(factors[::2], factors[1::2], strict=True))
    wanted = wanted + (out.double() if has_base else 0) + (bias.double() if has_bias else 0)
    compiled_products.products(
        call_of(ops.PRODUCTS, [out if has_base else None, bias, *factors], [out])
    )()
    assert_near(out, wanted, out.dtype)
    assert out._base.isnan().sum() == out._base.numel() - out.numel()


@pytest.mark.parametrize("share", [0.3, 1])
@pytest.mark.parametrize("rows", [60, 1900])
def test_rows_of_zeros_change_no_product(dtype, rows, share):
    gradient, weight, inputs, base = (
        matrix(*n, dtype) for n in [(rows, 50), (50, 70), *[(rows, 70)] * 2]
    )
    gradient[torch.rand(rows) < share] = 0
    gradient[7, -1] = share != 1
    for first, left, right in [
        (base, gradient, weight),
        (None, gradient.T, inputs),
        (None, inputs.T, gradient),
    ]:
        out = matrix(len(left), right.shape[1], torch.float32)
        compiled_products.multiply(native.set_for(dtype), out, first, None, (left, right))
        assert_near(
            out, left.double() @ right.double() + (0 if first is None else first), out.dtype
        )


def spans_of(lengths, window, shared):
    spans, start = [(0, 0, max(i + 1 - window, 0), i + 1) for i in range(shared)], shared
    for length in lengths:
        for i in range(length):
            first = max(shared + i + 1 - window, 0)
            spans.append((first, shared, start + max(first - shared, 0), start + i + 1))
        start += length
    return torch.tensor([spans], dtype=torch.int32)


def attention_and_gradients(forward, backward, tensors, spans, gradient):
    out, sums = torch.empty_like(gradient), torch.empty(gradient.shape[:3])
    forward(call_of(ops.SPAN_ATTENTION, [*tensors, spans, 0.2, 1], [out, sums]))()
    gradients = [torch.full_like(tensor, torch.nan) for tensor in tensors]
    args = [out, gradient, sums, *tensors, spans, 0.2, 1]
    backward(call_of(ops.SPAN_ATTENTION_BACKWARD, args, gradients))()
    return [out, *gradients]


@settings(max_examples=20)
@given(
    lengths=st.lists(st.sampled_from([1, 3, 64, 70, 150]), min_size=1, max_size=3),
    window=st.sampled_from([1, 20, 1000]),
    shared=st.sampled_from([0, 5, 100]),
    heads=st.sampled_from([(1, 1), (4, 2)]),
    width=st.sampled_from([2, 12, 64, 80]),
)
def test_attention_over_spans_is_that_with_a_mask(dtype, lengths, window, shared, heads, width):
    spans = spans_of(lengths, window, shared)
    *tensors, gradient = (
        torch.randn(1, spans.shape[1], count, width).to(dtype).transpose(1, 2)
        for count in (*heads, heads[1], heads[0])
    )
    wide = [tensor.double().requires_grad_() for tensor in tensors]
    out = span_attention.span_attention(*wide, spans, 0.2, 1)
    wanted = [out.detach(), *torch.autograd.grad(out, wide, gradient.double())]
    bind = compiled_attention.bind
    for kernels in [(bind, bind), (span_attention.forward, span_attention.backward)]:
        found = attention_and_gradients(*kernels, tensors, spans, gradient)
        for pair in zip(found, wanted, strict=True):
            assert_near(*pair, dtype)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (33, 130), (130, 33)])
def test_attention_without_a_mask_is_pytorchs(dtype, is_causal, queries, keys):
    *tensors, gradient = (
        torch.randn(2, 3, n, 16).to(dtype) for n in (queries, keys, keys, queries)
    )
    wide = [tensor.double().requires_grad_() for tensor in tensors]
    wanted = F.scaled_dot_product_attention(*wide, is_causal=is_causal)
    out, sums, bind = (
        torch.empty_like(gradient),
        torch.empty(2, 3, queries),
        compiled_attention.bind,
    )
    bind(call_of(ops.CPU_ATTENTION, [*tensors, 0.0, is_causal], [out, sums]))()
    args, found = [gradient, *tensors, out, sums, 0.0, is_causal], [*map(torch.empty_like, tensors)]
    bind(call_of(ops.CPU_ATTENTION_BACKWARD, args, found))()
    assert_near(out, wanted.detach(), dtype)
    for pair in zip(found, torch.autograd.grad(wanted, wide, gradient.double()), strict=True):
        assert_near(*pair, dtype)


def as_bits(mask):
    spans, bits = torch.empty(*mask.shape[:2], 4).int(), torch.empty(0, dtype=torch.uint8)
    bits = bits.new_empty(*mask.shape[:2], (mask.shape[2] + 7) // 8)
    compiled_attention.pack_mask(call_of(ops.PACK_MASK, [mask], [spans, bits]))()
    return spans, bits


@settings(max_examples=25)
@given(
    queries=st.sampled_from([1, 9, 16, 40, 70, 130]),
    keys=st.sampled_from([1, 7, 33, 64, 150]),
    mask_shape=st.sampled_from([None, (2, 1), (1, None), (2, None)]),
    probability=st.sampled_from([1.0, 0.7]),
)
def test_attention_with_masks_of_bits_is_pytorchs(dtype, queries, keys, mask_shape, probability):
    shapes = [(4, queries), (2, keys), (2, keys), (4, queries)]
    *tensors, gradient = (torch.randn(2, *shape, 12).to(dtype) for shape in shapes)
    seen, masks = torch.ones(1, 1, keys, dtype=torch.bool), (None, None)
    if mask_shape:
        shape = (mask_shape[0], mask_shape[1] or queries)
        # Some queries see no key at all.
        seen = (torch.rand(*shape, keys) < 0.7) & (
            torch.arange(keys) < keys * torch.rand(*shape, 1)
        )
        seen &= torch.arange(keys) >= keys * torch.rand(*shape, 1) / 2
        masks = as_bits(seen)
    kept = torch.rand(2, 4, queries, keys) < probability
    query, key, value = wide = [tensor.double().requires_grad_() for tensor in tensors]
    scores = (query @ key.repeat_interleave(2, 1).mT * 0.2).masked_fill(~seen[:, None], -1e9)
    weights = scores.softmax(3) * seen[:, None] * kept / probability
    wanted = weights @ value.repeat_interleave(2, 1)
    kept_bits = as_bits(kept.flatten(0, 1))[1].unflatten(0, (2, 4)) if probability < 1 else None
    args = [*tensors, *masks, kept_bits, probability, False, 0.2]
    out, sums = torch.empty_like(gradient), torch.empty(2, 4, queries)
    found, bind = [torch.full_like(t, torch.nan) for t in tensors], compiled_attention.bind
    bind(call_of(ops.MASKED_ATTENTION, args, [out, sums]))()
    bind(call_of(ops.MASKED_ATTENTION_BACKWARD, [out, gradient, sums, *args], found))()
    assert_near(out, wanted.detach(), dtype)
    for pair in zip(found, torch.autograd.grad(wanted, wide, gradient.double()), strict=True):
        assert_near(*pair, dtype)


@pytest.mark.parametrize("decay", [0, 0.1])
def test_adamw_is_pytorchs_and_the_same_in_chunks(dtype, decay):
    weight = torch.randn(70_001, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=0.01, weight_decay=decay)
    whole, cut = ([weight.detach().clone(), *torch.zeros(2, len(weight))] for _ in range(2))
    group, factor = optimizer.param_groups[0], torch.tensor(0.3)
    for step in (1, 2, 3):
        gradient = torch.randn(len(weight))
        gradient[1000 * step : 9000 + 1000 * step] = 0
        weight.grad = gradient * factor
        optimizer.step()
        compiled_adam.update([*whole, gradient], step, group, float(factor))
        for chunk in zip(*(tensor.split(777) for tensor in (*cut, weight.grad)), strict=True):
            compiled_adam.update(chunk, step, group)
    state = optimizer.state[weight]
    torch.testing.assert_close(whole, [weight.detach(), state["exp_avg"], state["exp_avg_sq"]])
    assert all(map(torch.equal, whole, cut))


@pytest.mark.parametrize("count", [0, 1, 63, 70_001])
def test_norms_and_sums_of_magnitudes_are_pytorchs(dtype, count):
    x, y = torch.full((2, count + 99), torch.nan)[:, :count].normal_()
    (kernel,), norm = compiled_sums.KERNELS, torch.empty(())
    kernel.bind(call_of("aten.linalg_vector_norm.default", [x, 2.0], [norm]))()
    found = [float(norm), compiled_sums.absolute_sum(x), compiled_sums.absolute_sum(x, y)]
    wanted = [x.double().norm(), x.double().norm(1), (x - y).double().norm(1)]
    assert found == pytest.approx([*map(float, wanted)], rel=1e-6)


@pytest.mark.parametrize("columns", [1, 15, 1000])
def test_cross_entropy_and_its_gradient_are_pytorchs(dtype, columns):
    logits, labels = (30 * torch.randn(9, columns)).to(dtype), torch.randint(columns, (9,))
    labels[3], factors = -100, torch.rand(9)
    wide = logits.double().requires_grad_()
    wanted = F.cross_entropy(wide, labels, reduction="none")
    outs = [torch.empty(9), torch.empty_like(logits)]
    compiled_cross_entropy.cross_entropy(
        call_of(ops.CROSS_ENTROPY, [logits, labels, -100, factors], outs)
    )()
    assert_near(outs[0], wanted.detach(), torch.float32)
    assert_near(outs[1], torch.autograd.grad(wanted, wide, factors.double())[0], dtype)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_the_loss(dtype, bad):
    logits, losses = torch.zeros(1, 40, dtype=dtype), torch.empty(1)
    logits[0, 20] = bad
    args = [logits, torch.tensor([1]), -100, None]
    compiled_cross_entropy.cross_entropy(call_of(ops.CROSS_ENTROPY, args, [losses, None]))()
    assert losses.isnan().all()


def test_a_label_out_of_range_is_refused():
    args = [torch.zeros(1, 4), torch.tensor([4]), -100, None]
    with pytest.raises(IndexError, match="Target 4 is out of bounds"):
        compiled_cross_entropy.cross_entropy(
            call_of(ops.CROSS_ENTROPY, args, [torch.empty(1), None])
        )()


def test_the_bits_do_not_depend_on_the_threads():
    factors, found, before = (
        [torch.randn(300, 900), torch.randn(900, 200)],
        [],
        torch.get_num_threads(),
    )
    for count in (1, 3):
        torch.set_num_threads(count)
        found.append(torch.empty(300, 200))
        compiled_products.multiply(native.set_for(torch.float32), found[-1], None, None, factors)
    torch.set_num_threads(before)
    assert torch.equal(*found)
