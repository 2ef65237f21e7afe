import copy

import pytest
import torch
from oracle import adamw, assert_like_eager, assert_same, squared, trainable
from tiny import Adapted, Function, noise
from torch import nn

import snugfit

AMPLE = snugfit.MemoryOptimizationConfig()


def operations_of(model, shape=(64, 16), **options):
    plan = assert_like_eager(model, noise(*shape), exact=False, tolerance=1e-5, **options)
    return [step.operation for step in plan.steps if not step.repeat]


def test_an_adapter_is_added_by_its_product_and_scaled_where_it_is_narrow(without_compiler):
    model = nn.Sequential(nn.Linear(16, 32), Adapted(32, 32), nn.Tanh())
    inside = [op for op in operations_of(model) if op.source.startswith("1")]
    assert sum(op.kind == "product_sum" for op in inside) == 2
    assert all(op.output.numel <= 2 * 64 for op in inside if op.kind in ("mul", "add"))


@pytest.mark.parametrize("is_viewed", [False, True])
def test_a_transposed_residual_stream_becomes_contiguous_unless_it_is_viewed(is_viewed):
    def formula(m, x):
        stream = m.a(x).T + x.T[:1]
        normalized = nn.functional.layer_norm(stream, [64])
        return normalized + (stream.T.view(-1)[:64] if is_viewed else stream)

    operations = operations_of(Function(formula, a=nn.Linear(16, 16)))
    (norm,) = (op for op in operations if op.kind == "native_layer_norm")
    assert norm.args[0].is_contiguous != is_viewed


def overwritten_factor(m, x):
    factor = x.clone()
    product = factor @ m.table
    factor.zero_()
    return m.a(x) + product + factor


def overwritten_copy(m, x):
    y = m.a(x) + 1
    return (y * 1.0).relu_() + y


def overwritten_source(m, x):
    y = m.a(x) + 1
    return (y * 1.0) + y.relu_()


def reused(m, x):
    y = m.a(x)
    return y + y @ m.table + (y @ m.table * 3).T.sin().T


FORMULAS = [
    overwritten_factor,
    overwritten_copy,
    overwritten_source,
    reused,
    lambda m, x: m.a(x) + (x @ m.a.weight).T.reshape(64, 16),
    lambda m, x: m.a(x)[:16] + (x[:16] @ m.a.weight).T,
    lambda m, x: m.a.bias + x @ m.a.weight * 0.5,
    lambda m, x: m.a(x)[32:] + x[:32] @ m.a.weight,
    lambda m, x: m.a(x) + (x > 0) * m.a.bias + (x * m.a.bias) * 3,
    lambda m, x: m.a(x) + (x * m.a.bias).double() * 2,
    lambda m, x: m.a(x).mean(0) * m.a.bias + x,
    lambda m, x: (m.a(x) * 3).T @ (x * 5) + (m.a.weight * 1).sum(),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_fusing_changes_no_result(formula):
    model = Function(formula, a=nn.Linear(16, 16), table=torch.randn(16, 16))
    kinds = {operation.kind for operation in operations_of(model, clip_norm=0.1, optimizer=adamw)}
    assert "opaque_forward" not in kinds


def test_a_monitor_changes_no_bit_of_a_fused_step():
    def forward(m, x):
        return m.a(x) + m.b(x) * 3 + m.c(x)

    model = Function(forward, **{name: nn.Linear(300, 40, bias=False) for name in "abc"})
    monitored, (batch,) = copy.deepcopy(model), noise(9, 300, count=1)
    for each in (model, monitored):
        optimizer = adamw(trainable(each))
        monitor = snugfit.LayerMonitor(each, optimizer) if each is monitored else None
        snugfit.TrainStep(each, optimizer, loss_fn=squared, monitor=monitor)(batch)
    assert_same(dict(model.named_parameters()), dict(monitored.named_parameters()))


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_small_updates_are_one_call_with_the_bits_of_many(clip_norm, monkeypatch):
    def train(config):
        model = copy.deepcopy(start)
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
        optimizer = torch.optim.AdamW(groups, amsgrad=True)
        options = {"loss_fn": squared, "clip_norm": clip_norm, "config": config}
        step = snugfit.TrainStep(model, optimizer, **options)
        for batch in batches:
            calls.clear()
            step(batch)
        return dict(model.named_parameters()), len(calls)

    # Other tests may have left paged tensors in this process.
    monkeypatch.setattr("snugfit.runtime.optimizers.updater.has_mappings", lambda: False)
    calls, fused = [], torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: calls.append(fused(*a, **k)))
    start, batches = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3)), noise(5, 4)
    together, count = train(AMPLE)
    assert count == 2
    assert_same(together, train(snugfit.MemoryOptimizationConfig(pool=False))[0])


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_round_trip_through_float32_is_skipped_unless_either_end_changes(is_changed):
    def forward(m, x):
        narrow = m.linear(x).bfloat16()
        again = narrow.float().bfloat16()
        return (again.mul_(2) if is_changed else again).tanh() * narrow

    model = Function(forward, linear=nn.Linear(8, 8))
    plan = assert_like_eager(model, noise(4, 8), config=None)
    copies = [s.operation for s in plan.steps if s.operation.kind == "copy"]
    widenings = [op for op in copies if (op.phase.value, op.output.dtype) == ("forward", "float32")]
    assert len(widenings) == is_changed
