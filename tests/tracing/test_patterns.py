"""A shortened formula gives eager's gradients, and anything that only looks like one is left."""

import math

import emulation
import pytest
import torch
from oracle import assert_like_eager
from tiny import Function, noise
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.kernels import attention_dropout, dropout


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def rms_norm(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-2)


def rotary(x, cos, sin, cut=4):
    return x * cos + torch.cat((-x[..., cut:], x[..., :cut]), dim=-1) * sin


def changed_on_the_way(x):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True).mul_(2) + 1e-2)
    return x * scale


def changed_unseen(x):
    mean = x.pow(2).mean(-1, keepdim=True)
    mean.data.mul_(2)
    return x * torch.rsqrt(mean + 1e-2)


def scale_used_again(x):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2)
    return x * scale + scale.exp()


def kinds_in(formula, shapes=((3, 5, 8),) * 2, **options):
    members = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8), "tables": torch.randn(2, 8)}
    model = Function(lambda m, x: m.b(formula(m, m.a(x))), **members)
    batches = [torch.randn(shape) for shape in shapes]
    plan = assert_like_eager(model, batches, **{"exact": False, "tolerance": 1e-5} | options)
    return {step.operation.kind for step in plan.steps}, plan


PATTERNS = {
    "gelu": (lambda m, x: gelu(x), "tanh_backward"),
    "rms norm": (lambda m, x: rms_norm(x), "pow"),
    "rotary": (lambda m, x: rotary(x, *m.tables), "slice_backward"),
}


def backward_kinds(plan):
    steps = (step.operation for step in plan.steps)
    return {op.kind for op in steps if op.phase.value == "backward" and op.source}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("fuse", [True, False])
def test_a_pattern_has_a_shorter_backward_pass(name, fuse):
    formula, spelled_out = PATTERNS[name]
    inner = nn.Sequential(Function(formula, tables=torch.randn(2, 8)))
    model = nn.Sequential(nn.Linear(8, 8), inner)
    config = snugfit.MemoryOptimizationConfig(fuse=fuse)
    plan = assert_like_eager(model, noise(3, 5, 8), exact=False, tolerance=1e-4, config=config)
    assert (spelled_out in backward_kinds(plan)) != fuse


@pytest.mark.parametrize(
    ("kernels", "fused"),
    [(None, {"gelu_backward", "addcmul_"}), ("portable", {"gelu_backward", "roll"})],
)
def test_patterns_follow_varying_sizes(kernels, fused, monkeypatch):
    emulation.use(kernels, monkeypatch)
    shapes = [(3, length, 8) for length in (5, 6, 9, 7, 12)]
    kinds, plan = kinds_in(lambda m, x: rotary(gelu(rms_norm(x)), *m.tables), shapes)
    assert fused <= kinds
    assert "runs smaller ones" in str(plan)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: gelu(x, cubic=0.05),
        lambda m, x: rms_norm(x, dim=1),
        lambda m, x: x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2),
        lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.a.bias[0].exp()),
        lambda m, x: rotary(x, *m.tables, cut=3),
        lambda m, x: rotary(x, m.a.bias, m.b.bias),
        lambda m, x: rotary(x, m.tables[0, :1], m.tables[1, :1]),
        lambda m, x: rotary(x[:1], m.tables[0].expand(3, 5, 8), m.tables[1]),
        lambda m, x: rms_norm(x).mul_(3),
        lambda m, x: changed_on_the_way(x),
        lambda m, x: changed_unseen(x),
        lambda m, x: scale_used_again(x),
    ],
)
def test_what_only_looks_like_a_pattern_is_still_right(formula):
    kinds, _ = kinds_in(formula)
    assert kinds.isdisjoint({"gelu", "opaque_forward"})


def hooked_afterwards(m, x):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2)
    result = x * scale
    scale.register_hook(lambda gradient: gradient * 3)
    return result


def penalised(m, x):
    result = rms_norm(x)
    return result + torch.autograd.grad(result.sin().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("formula", [hooked_afterwards, penalised])
def test_code_that_reaches_into_autograd_is_not_fused(formula):
    kinds, plan = kinds_in(formula)
    assert "are not fused" in str(plan)
    assert "opaque_forward" not in kinds


def padding(x):
    """The second example has three keys, and its last query sees none."""
    rows, columns = torch.arange(x.shape[1])[:, None], torch.arange(x.shape[1])
    seen = (columns <= rows + 2) & (columns < torch.tensor([99, 3])[:, None, None, None])
    return seen & ((rows < x.shape[1] - 1) | torch.tensor([True, False])[:, None, None, None])


ATTENTION = {
    "plain": lambda x: {"scale": 0.3},
    "causal": lambda x: {"is_causal": True},
    "padded": lambda x: {"attn_mask": padding(x)},
    "biased": lambda x: {"attn_mask": x[0, :, 0].detach()[None]},
}


def attending(options, heads=4, keys=slice(None), frozen=False):
    def forward(m, x):
        parts = m.a(x).unflatten(2, (-1, 3)).transpose(1, 2).split([4, heads, heads], 1)
        query, key, value = parts[0], *(part[:, :, keys] for part in parts[1:])
        key = key.detach() if frozen else key
        given = options(x) | {"dropout_p": 0.3, "enable_gqa": heads < 4}
        return F.scaled_dot_product_attention(query, key, value, **given).view(2, -1)

    return Function(forward, a=nn.Linear(8, 3 * (4 + 2 * heads)))


@pytest.fixture(params=[2**19, 1], ids=["together", "apart"])
def small_blocks(monkeypatch, request):
    monkeypatch.setattr(attention_dropout, "_QUERIES", 4)
    monkeypatch.setattr(attention_dropout, "_BLOCK_ELEMENTS", request.param)
    monkeypatch.setattr(dropout, "PIECE_BYTES", 100)


def assert_in_blocks(model, batches):
    plan = assert_like_eager(model, batches, exact=False, tolerance=1e-5)
    assert "attention_backward" in {step.operation.kind for step in plan.steps}
    return plan


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("heads", [4, 2])
def test_attention_with_dropout_has_eagers_masks_and_gradients(small_blocks, name, heads):
    assert_in_blocks(attending(ATTENTION[name], heads), noise(2, 11, 8))


def test_attention_may_have_fewer_keys_than_queries_and_frozen_ones(small_blocks):
    assert_in_blocks(attending(ATTENTION["causal"], keys=slice(6), frozen=True), noise(2, 11, 8))


def test_attention_follows_varying_lengths():
    batches = [torch.randn(2, length, 8) for length in (9, 10, 30, 17, 24)]
    assert "runs smaller ones" in str(assert_in_blocks(attending(ATTENTION["padded"]), batches))


def test_attention_keeps_a_bit_for_each_score():
    def arena_bytes(length):
        model, batch = attending(ATTENTION["causal"]), torch.ones(2, length, 8)
        graph = snugfit.capture(model, batch, lambda m, x: m(x).sum())
        return snugfit.MemoryOptimizer().optimize(graph).peak_bytes_after

    assert arena_bytes(8192) < 1.2 * (2 * 4 * 8192**2 / 8)


@pytest.mark.parametrize("kernels", ["avx2", "avx512_bfloat16"])
@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize(
    ("name", "dropout_p"), [("plain", 0.3), ("causal", 0.3), ("padded", 0.3), ("padded", 0)]
)
def test_compiled_attention_has_eagers_masks(name, dropout_p, is_narrow, kernels, monkeypatch):
    def forward(m, x):
        query, key, value = m.a(x).unflatten(2, (-1, 4)).transpose(1, 2).split([4, 2, 2], 1)
        given = ATTENTION[name](x) | {"dropout_p": dropout_p, "enable_gqa": True}
        return F.scaled_dot_product_attention(query, key, value, **given).float()

    emulation.use(kernels, monkeypatch)
    plan = assert_like_eager(
        Function(forward, a=nn.Linear(8, 32)),
        [torch.randn(2, length, 8) for length in (9, 10, 30, 17)],
        exact=False,
        tolerance=1e-2 if is_narrow else 1e-5,
        context=lambda: torch.autocast("cpu", enabled=is_narrow),
    )
    assert "masked_attention_backward" in {step.operation.kind for step in plan.steps}
    assert "runs smaller ones" in str(plan)
