"""The fusions that need the compiled kernels."""

import emulation
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_like_eager
from tiny import Adapted, Function, language_model, next_word_loss, noise, word_batches
from tiny_hub import save_model
from torch import nn
from torch.nn import functional as F

import snugfit


@pytest.fixture(params=["avx2", "avx512_bfloat16"], autouse=True)
def kernels(request, monkeypatch):
    emulation.use(request.param, monkeypatch)


def operations_of(model, batches, *loss, **options):
    plan = assert_like_eager(model, batches, *loss, exact=False, tolerance=1e-5, **options)
    return [step.operation for step in plan.all_steps() if not step.repeat]


def test_a_layer_and_its_adapter_are_one_product():
    model = nn.Sequential(nn.Linear(16, 32), Adapted(32, 32), nn.Tanh())
    wide = (op for op in operations_of(model, noise(64, 16)) if op.source.startswith("1"))
    assert [op.kind for op in wide if op.outputs and op.output.numel == 64 * 32] == ["products"] * 2


def test_a_tiled_head_has_one_operation_for_its_loss():
    kinds = {op.kind for op in operations_of(language_model(), word_batches(), next_word_loss)}
    assert "cross_entropy" in kinds
    assert not any("softmax" in kind for kind in kinds)


def test_weights_in_bfloat16_are_multiplied_as_they_are_stored(tmp_path):
    model, ids = snugfit.load(save_model(tmp_path)), torch.randint(257, (2, 20))
    model.requires_grad_(False).model.layers[0].input_layernorm.requires_grad_(True)
    found = operations_of(model, [{"input_ids": ids, "labels": ids}], None, config=None)
    products = [op for op in found if op.kind in ("mm", "products") and "proj" in op.source]
    assert {op.args[-1].dtype for op in products} == {"bfloat16"}


STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: torch.sub(a, b, alpha=0.5),
    lambda m, a, b: a * b,
    lambda m, a, b: a / (b * b + 1),
    lambda m, a, b: F.silu(a) * b,
    lambda m, a, b: F.gelu(a),
    lambda m, a, b: F.gelu(a, approximate="tanh"),
    lambda m, a, b: -a.sigmoid() / 3,
    lambda m, a, b: a * (a.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
    lambda m, a, b: a - b.sum(-1, keepdim=True) / 40,
    lambda m, a, b: a + b.mean(-1, keepdim=True).sum(-1, keepdim=True),
    lambda m, a, b: a.roll(a.shape[-1] // 2, -1),
    lambda m, a, b: a * m.linear.bias,
    lambda m, a, b: a + b[:, :1],
    lambda m, a, b: a + b.transpose(0, 1),
    lambda m, a, b: a.clone().mul_(b),
]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=1, max_size=7),
    st.sampled_from([18, 64, 1100]),
)
def test_any_chain_of_elementwise_operations_gives_eagers_results(steps, width):
    def forward(m, x):
        values = [m.linear(x)]
        for step, other in steps:
            values.append(step(m, values[-1], values[other % len(values)]))
        return values[-1] + values[len(values) // 2]

    model = Function(forward, linear=nn.Linear(4, width))
    found = operations_of(model, noise(5, 5, 4, count=1))
    assert "opaque_forward" not in {op.kind for op in found}


def test_a_gated_unit_becomes_vector_programs():
    model = Function(lambda m, x: F.silu(m.a(x)) * m.b(x), a=nn.Linear(4, 64), b=nn.Linear(4, 64))
    kinds = [op.kind for op in operations_of(model, noise(8, 4))]
    assert "elementwise" in kinds
    assert not any("silu" in kind for kind in kinds)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: (x * 2).sum(-1, keepdim=True).sum(-1, keepdim=True),
        lambda x: (x * 2).mean(-1, keepdim=True).mean(-1, keepdim=True),
        lambda x: x + x.detach() * 1e-40 / 1e-40 * 0,
    ],
)
def test_what_a_vector_program_cannot_do_is_left_out_of_it(formula):
    operations_of(Function(lambda m, x: formula(m.a(x)), a=nn.Linear(4, 32)), noise(16, 4))


def test_dropout_is_applied_from_its_bytes():
    model = nn.Sequential(nn.Linear(16, 40), nn.Dropout(0.3), nn.Linear(40, 4))
    operations = operations_of(model, noise(64, 16))
    readers = [op for op in operations if any(view.dtype == "uint8" for view in op.inputs())]
    assert [op.kind for op in readers if op.outputs and op.kind != "check"][:2] == [
        "elementwise"
    ] * 2
    assert "div_" not in {op.kind for op in operations}
