"""Runs a job in eager PyTorch and under TrainStep, and compares all that either leaves behind."""

import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import snugfit
from snugfit.devices.cpu import CPU
from snugfit.devices.registry import device_of
from snugfit.runtime.arena import shared_arena

SMALLEST = snugfit.MemoryOptimizationConfig(max_memory_usage="min")


def squared(model, batch):
    return model(batch).pow(2).mean()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def poison_arena(device=CPU):
    """Fill the arena with NaN, so that reading anything stale or unwritten shows."""
    arena = shared_arena(device)
    arena.window(0, arena.resident_bytes).fill_(255)


def seed_all(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def next_draws():
    on_gpu = torch.rand(2, device="cuda").tolist() if torch.cuda.is_initialized() else None
    return on_gpu, torch.rand(2).tolist(), random.random(), np.random.random()


def relative_error(found, expected):
    found, expected = (
        torch.cat([t.flatten().cpu().double() for t in ts]) for ts in (found, expected)
    )
    return float((found - expected).detach().norm() / expected.detach().norm().clamp(min=1e-30))


def assert_same(found, expected, tolerance=0):
    """Two dicts of tensors: bit for bit, or to a relative L2 error over them all."""
    assert {k for k, v in found.items() if v is not None} == {
        k for k, v in expected.items() if v is not None
    }
    keys = [key for key, tensor in expected.items() if tensor is not None]
    if not tolerance:
        assert [key for key in keys if not torch.equal(found[key], expected[key])] == []
    elif keys:
        error = relative_error([found[k] for k in keys], [expected[k] for k in keys])
        assert error < tolerance, error


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: None if g is None else g.to_dense() for name, g in found.items()}


def optimizer_state(optimizer):
    state = optimizer.state_dict()["state"]
    return {(i, k): torch.as_tensor(v).cpu() for i, held in state.items() for k, v in held.items()}


def assert_like_eager(
    model,
    batches,
    loss_fn=squared,
    *,
    optimizer=None,
    clip_norm=None,
    exact=True,
    config=SMALLEST,
    tolerance=None,
    context=nullcontext,
    reference=None,
    **options,
):
    """Returns the plan. `optimizer` makes one from parameters; without it, gradients add up."""
    tolerance = (0 if exact else 1e-4) if tolerance is None else tolerance
    reference = reference or copy.deepcopy(model)
    ours, theirs = (optimizer(trainable(m)) if optimizer else None for m in (model, reference))
    step = snugfit.TrainStep(
        model, ours, loss_fn=loss_fn, clip_norm=clip_norm, exact=exact, config=config, **options
    )
    loss_fn = loss_fn or (lambda model, batch: model(**batch).loss)
    for number, batch in enumerate(batches):
        seed_all(number)
        with context():
            expected = loss_fn(reference, copy.deepcopy(batch))
        expected.backward()
        if theirs:
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(reference.parameters(), clip_norm)
            theirs.step()
            theirs.zero_grad()
        expected_draws = next_draws()

        seed_all(number)
        poison_arena(device_of(model))
        with context():
            loss = step(batch)
        assert next_draws() == expected_draws
        assert_same({"loss": loss}, {"loss": expected}, tolerance)
        assert_same(gradients(model), gradients(reference), tolerance)
        assert_same(dict(model.named_buffers()), dict(reference.named_buffers()), tolerance)
        assert_same(dict(model.named_parameters()), dict(reference.named_parameters()), tolerance)
        if theirs:
            assert_same(optimizer_state(ours), optimizer_state(theirs), tolerance)
    with context():
        return step.plan(batches[-1])


def repeated_kinds(plan):
    return {step.operation.kind for step in plan.steps if step.repeat}


def assert_monitored_like_eager(model, batch, tolerance, **options):
    models = [model, copy.deepcopy(model)]
    optimizers = [adamw(m.parameters()) for m in models]
    ours, theirs = map(snugfit.LayerMonitor, models, optimizers)
    snugfit.TrainStep(model, optimizers[0], loss_fn=squared, monitor=ours, **options)(batch)
    squared(models[1], batch).backward()
    optimizers[1].step()
    for name, expected in theirs.statistics().items():
        found, wanted = (
            [n or 0 for n in vars(s).values()] for s in (ours.statistics()[name], expected)
        )
        assert found == pytest.approx(wanted, rel=tolerance)
