import copy
import itertools
import random

import numpy as np
import pytest
import torch
from oracle import adamw, assert_like_eager, assert_same, squared
from tiny import Function, blocks, noise
from torch import nn

import snugfit
from snugfit.graph.operations import Phase

CALLS = 0
GENERATOR = torch.Generator().manual_seed(1)
COUNTER = itertools.count(1)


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


def count(m, x):
    m.calls += 1
    return x


def count_globally(m, x):
    global CALLS
    CALLS += 1
    return x


def rebind(m, x):
    m.average = 0.9 * m.average + 0.1 * x.detach().mean()
    return x


def first_call_differs(m, x):
    scale, m.calls = 2 - m.calls, 1
    return x * scale


def cache_a_tensor(m, x):
    if not hasattr(m, "cache"):
        m.cache = torch.ones(4)
    return x * m.cache


def swallow_errors(m, x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


def assign_data(m, x):
    m.average.data = x.detach().mean()
    return x


def fork_random(m, x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.randn(4)


UNFAITHFUL = {
    "branch": (lambda m, x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
    "item": (lambda m, x: x * m.average.item(), "depends on a tensor's values"),
    "swallowed item": (swallow_errors, "depends on a tensor's values"),
    "mask": (lambda m, x: x[x > 0], "depends on a tensor's values"),
    "tolist": (lambda m, x: x * m.average.tolist(), r"\.tolist\(\)"),
    "numpy": (lambda m, x: x * float(np.exp(m.average.numpy())), r"\.numpy\(\)"),
    "python random": (lambda m, x: x * random.random(), "random numbers from Python or NumPy"),
    "numpy random": (lambda m, x: x * np.random.rand(), "random numbers from Python or NumPy"),
    "own python random": (lambda m, x: x * m.python.random(), r"changes model\.1\.python"),
    "own numpy random": (lambda m, x: x * m.numpy.random(), r"changes model\.1\.numpy"),
    "seeding": (lambda m, x: (torch.manual_seed(0), x)[1], "random state is set"),
    "forked random": (fork_random, "random state is set"),
    "new generator": (lambda m, x: x + torch.rand(4, generator=torch.Generator()), "made during"),
    "reseeded generator": (
        lambda m, x: x + torch.rand(4, generator=GENERATOR.manual_seed(1)),
        "random state is set",
    ),
    "iterator": (lambda m, x: x * next(COUNTER), "from the iterator COUNTER"),
    "distribution": (
        lambda m, x: torch.distributions.Normal(x, 1, validate_args=True).rsample(),
        "validate_args",
    ),
    "counter": (count, r"changes model\.1\.calls"),
    "global counter": (count_globally, "changes CALLS"),
    "first call differs": (first_call_differs, r"changes model\.1\.calls"),
    "rebound buffer": (rebind, r"changes model\.1\.average"),
    "cached tensor": (cache_a_tensor, r"changes model\.1\.cache"),
    "log": (lambda m, x: m.log.append(x) or x, r"changes model\.1\.log"),
    "assigned data": (assign_data, r"assigns to a tensor's \.data"),
    "gradient into a buffer": (lambda m, x: x + m.average.copy_(x.mean()), "into 1.average"),
    "reshaped buffer": (lambda m, x: x + m.average.unsqueeze_(0), "reshapes 1.average in place"),
    "backward inside": (lambda m, x: x.sum().backward() or x, r"calls backward\(\)"),
    "sparse": (lambda m, x: x + torch.eye(4).to_sparse(), "Cannot capture"),
    "wrong shape": (lambda m, x: x @ torch.ones(5, 5), "runs in plain PyTorch"),
}


@pytest.mark.parametrize("name", UNFAITHFUL)
def test_what_a_graph_cannot_repeat_is_refused_and_leaves_no_mark(name):
    forward, cause = UNFAITHFUL[name]
    generators = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    part = Function(forward, average=torch.zeros(()), calls=0, log=[], **generators)
    model = nn.Sequential(nn.Linear(4, 4), part)

    with pytest.raises(snugfit.CaptureError, match=cause):
        snugfit.capture(model, torch.randn(3, 4), squared)

    assert (part.calls, part.log, CALLS, hasattr(part, "cache")) == (0, [], 0, False)
    assert (part.average.tolist(), part.average.requires_grad) == (0, False)
    assert part.python.random() == random.Random(0).random()


def test_a_refusal_gives_the_module_and_the_line():
    model = nn.Sequential(nn.Linear(4, 4), Function(UNFAITHFUL["branch"][0]))
    line = UNFAITHFUL["branch"][0].__code__.co_firstlineno
    with pytest.raises(snugfit.CaptureError, match=rf"In 1 \(Function\), .*test_tracer.py:{line}"):
        snugfit.capture(model, torch.randn(3, 4), squared)


def test_a_hook_on_a_parameter_is_refused_even_after_the_first_step():
    model, batch = nn.Linear(4, 4), torch.randn(3, 4)
    step = snugfit.TrainStep(model, loss_fn=squared)
    step(batch)
    model.bias.register_hook(lambda gradient: gradient * 0)
    with pytest.raises(snugfit.CaptureError, match="bias has a gradient hook"):
        step(batch)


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
        (squared, {"x": np.ones(4)}, r"batch\['x'\] is a ndarray"),
        (squared, torch.ones(4, requires_grad=True), "batch needs a gradient"),
        (squared, torch.ones(4, device="meta"), "on the CPU"),
    ],
)
def test_a_bad_loss_or_batch_is_named(loss_fn, batch, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.capture(nn.Linear(4, 4), batch, loss_fn)
