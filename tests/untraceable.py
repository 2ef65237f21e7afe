"""Forward passes that a graph cannot repeat, each with the cause that a trace gives."""

import copy
import itertools
import pickle
import random

import numpy as np
import torch
from tiny import Function

CALLS = 0
GENERATOR = torch.Generator().manual_seed(1)
COUNTER = itertools.count(1)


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
    "tolist": (lambda m, x: x * m.average.tolist(), "a list depends"),
    "numpy": (lambda m, x: x * float(np.exp(m.average.numpy())), r"\.numpy\(\)"),
    "address": (lambda m, x: x * bool(x.data_ptr()), "takes a tensor's address"),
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
    "gradient into a buffer": (
        lambda m, x: x + m.average.detach_().copy_(x.mean()),
        "into 1.average",
    ),
    "reshaped buffer": (lambda m, x: x + m.average.unsqueeze_(0), "reshapes 1.average in place"),
    "backward inside": (
        lambda m, x: x.sum().backward(retain_graph=True) or x,
        r"calls backward\(\)",
    ),
    "deep copy": (lambda m, x: x * copy.deepcopy(torch.tensor(2.0)), "with copy or pickle"),
    "pickle": (lambda m, x: x * pickle.loads(pickle.dumps(x.detach())), "with copy or pickle"),
    "sparse": (lambda m, x: x + torch.eye(3, 4).to_sparse(), "Cannot capture"),
}


def module_of(name):
    generators = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    return Function(UNFAITHFUL[name][0], average=torch.zeros(()), calls=0, log=[], **generators)
