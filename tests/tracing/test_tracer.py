import copy
import random

import numpy as np
import pytest
import torch
import untraceable
from oracle import adamw, assert_like_eager, assert_same, squared
from tiny import Function, blocks, noise
from torch import nn
from untraceable import UNFAITHFUL, module_of

import snugfit
from snugfit.graph.operations import Phase
from snugfit.tracing.tracer import TraceRequest, trace


def test_each_operation_knows_its_module_forward_and_backward():
    model = blocks(2)
    graph = snugfit.capture(model, torch.randn(3, 16), squared, optimizer=adamw(model.parameters()))
    seen = {(op.source, op.phase, op.kind) for op in graph.operations}
    assert seen >= {
        ("1.up", Phase.FORWARD, "addmm"),
        ("1", Phase.FORWARD, "gelu"),
        ("1", Phase.BACKWARD, "gelu_backward"),
        ("0.norm", Phase.BACKWARD, "native_layer_norm_backward"),
        ("0.down", Phase.BACKWARD, "mm"),
        ("0.down", Phase.UPDATE, "update"),
    }


def test_capturing_and_planning_change_nothing():
    model = nn.Sequential(blocks(1), nn.BatchNorm1d(16))
    optimizer, batch = adamw(model.parameters()), torch.randn(5, 16)
    before = copy.deepcopy(model.state_dict()) | {"random": torch.get_rng_state()}
    python_random = random.getstate(), np.random.get_state()[1].tolist()

    snugfit.capture(model, batch, squared, optimizer=optimizer, clip_norm=1.0)
    snugfit.TrainStep(model, optimizer, loss_fn=squared).plan(batch)

    assert_same(model.state_dict() | {"random": torch.get_rng_state()}, before)
    assert python_random == (random.getstate(), np.random.get_state()[1].tolist())
    assert not optimizer.state
    assert all(parameter.grad is None for parameter in model.parameters())


def test_inputs_that_are_one_tensor_in_the_trace_may_differ_later():
    x, y = noise(3, 16)
    assert_like_eager(blocks(1), [(x, x), (x, y)], lambda m, b: (m(b[0]) - b[1]).square().sum())


@pytest.mark.parametrize("name", UNFAITHFUL)
def test_what_a_graph_cannot_repeat_is_refused_and_leaves_no_mark(name):
    model, calls = nn.Sequential(nn.Linear(4, 4), part := module_of(name)), untraceable.CALLS

    with pytest.raises(snugfit.CaptureError, match=UNFAITHFUL[name][1]):
        trace(TraceRequest(model, torch.randn(3, 4), squared))

    assert (part.calls, part.log, untraceable.CALLS, hasattr(part, "cache")) == (
        0,
        [],
        calls,
        False,
    )
    assert (part.average.tolist(), part.average.requires_grad) == (0, False)
    assert part.python.random() == random.Random(0).random()


def test_a_refusal_gives_the_module_and_the_line():
    model = nn.Sequential(nn.Linear(4, 4), Function(UNFAITHFUL["branch"][0]))
    line = UNFAITHFUL["branch"][0].__code__.co_firstlineno
    with pytest.raises(snugfit.CaptureError, match=rf"In 1 \(Function\), .*untraceable.py:{line}"):
        trace(TraceRequest(model, torch.randn(3, 4), squared))


def test_a_setting_that_settles_on_the_first_call_is_accepted():
    def settle(m, x):
        m.kind = m.kind or "scaled"
        return m.a(x) * len(m.kind)

    model = Function(settle, a=nn.Linear(4, 4), kind=None)
    assert_like_eager(model, noise(3, 4))
    assert model.kind == "scaled"


def test_a_generator_of_the_models_own_draws_as_in_eager():
    generator, model = torch.Generator(), blocks(2).eval()

    def loss_fn(model, batch):
        return squared(model, batch + torch.randn(3, 16, generator=generator))

    step, batch = snugfit.TrainStep(model, loss_fn=loss_fn, exact=True), torch.randn(3, 16)
    generator.manual_seed(1)
    found = [step(batch), step(batch)]
    generator.manual_seed(1)
    assert found == [loss_fn(model, batch), loss_fn(model, batch)]


@pytest.mark.parametrize(
    ("loss_fn", "batch", "message"),
    [
        (None, torch.ones(4), "the batch is a Tensor"),
        (None, {"input": torch.ones(4)}, r"gave no \.loss"),
        (lambda m, b: m(b), torch.ones(4), r"float32 tensor of shape \(4,\)"),
        (lambda m, b: m(b).sum().detach(), torch.ones(4), "depends on no trainable"),
        (squared, {"x": np.ones(4)}, "fails in plain PyTorch too: TypeError"),
        (squared, torch.ones(5), "fails in plain PyTorch too: RuntimeError: .*mat1 and mat2"),
        (squared, torch.ones(4, device="meta"), "batch is on meta, and the model on cpu"),
    ],
)
def test_a_bad_loss_or_batch_is_named(loss_fn, batch, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.capture(nn.Linear(4, 4), batch, loss_fn)
