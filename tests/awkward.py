"""Modules and steps that have to run eagerly."""

import random
import types

import numpy as np
import torch
from oracle import squared
from tiny import Block, Function, eagerly, noise
from torch import nn
from torch.nn import functional as F


def between_blocks(module, width=4):
    return nn.Sequential(Block(width), module, Block(width))


def linear(forward, **members):
    return Function(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **members)


class Experts(nn.Module):
    """Experts that get no row get no gradient, so the optimizer must pass over them."""

    def __init__(self, width=4, count=6):
        super().__init__()
        self.gate = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            (rows,) = torch.where(chosen == number)
            out[rows] = self.experts[number](x[rows]) * shares[rows, None]
        return out


def drop_layers(m, x):
    for layer in (m.a, m.b):
        if random.random() < 0.5:
            x = layer(x)
    return x


def until_small(m, x):
    x = m.a(x) * 10
    while x.abs().max() > 0.5:
        x = m.b(x).tanh() / 3
    return x


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.slope = np.cos(x.detach().numpy())
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(gradient.numpy() * context.slope)


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * random.random() / gradient.abs().max().item()


def hooked(register):
    module = linear(eagerly(lambda m, x: m.a(x)), seen=[])
    register(module)
    return module


def note_output(module, _args, output):
    module.seen.append(float(output.detach().sum()))


def note_gradient(module, _inputs, outputs):
    module.seen.append(float(outputs[0].sum()))


def warm_up(m, x):
    m.steps += 1
    return m.a(x) * min(m.steps / 3, 1)


def quantize(m, x):
    y = m.a(x)
    scale = y.abs().max().item() / 7
    return y + ((y / scale).round() * scale - y).detach()


PARTS = {
    "experts": Experts,
    "layer drop": lambda: linear(drop_layers),
    "layer drop by torch": lambda: linear(lambda m, x: m.a(x) if torch.rand(()) < 0.5 else m.b(x)),
    "loop on values": lambda: linear(until_small),
    "function through numpy": lambda: linear(lambda m, x: ThroughNumpy.apply(m.a(x))),
    "random backward": lambda: linear(lambda m, x: NoisyBackward.apply(m.a(x))),
    "forward hook": lambda: hooked(lambda m: m.register_forward_hook(note_output)),
    "backward hook": lambda: hooked(lambda m: m.register_full_backward_hook(note_gradient)),
    "warm-up": lambda: linear(eagerly(warm_up), steps=0),
    "scale from values": lambda: linear(eagerly(quantize)),
    "norm inside": lambda: linear(
        eagerly(lambda m, x: m.n(m.a(x)) * random.random()), n=nn.BatchNorm1d(4), d=nn.Dropout()
    ),
    "dropout inside": lambda: linear(eagerly(lambda m, x: F.dropout(m.a(x), random.random()))),
    "graph": lambda: linear(
        lambda m, x: torch.sparse.mm((x @ x.T > 0).float().to_sparse(), m.a(x))
    ),
}


def stores_a_loss(m, x):
    m.penalty = m.a(x).square().mean()
    return x


def changes_its_argument(m, x):
    return m.a(x.mul_(random.random()))


def outer(inner, forward):
    return Function(forward, inner=linear(eagerly(inner), penalty=None, count=0), c=nn.Linear(4, 4))


def counts(m, x):
    m.count += 1
    return m.a(x)


CALLERS = {
    "stored loss": lambda: outer(stores_a_loss, lambda m, x: m.inner(x) + m.inner.penalty),
    "changed argument": lambda: outer(
        changes_its_argument, lambda m, x: m.inner(y := m.c(x) + 1) + y
    ),
    "counter read outside": lambda: outer(counts, lambda m, x: m.inner(x) * m.inner.count),
    "varying shape": lambda: outer(
        lambda m, x: m.a(x)[: random.randint(1, 3)], lambda m, x: x + m.inner(x).sum(0)
    ),
    "varying number": lambda: outer(lambda m, x: random.random(), lambda m, x: m.c(x) * m.inner(x)),
    "returned object": lambda: outer(
        lambda m, x: types.SimpleNamespace(y=m.a(x) * random.random()), lambda m, x: m.inner(x).y
    ),
    "weight changed inside": lambda: outer(
        lambda m, x: x + m.a.bias.data.add_(random.random()), lambda m, x: m.inner.a(m.inner(x))
    ),
    "late change": lambda: outer(
        lambda m, x: counts(m, x) if random.random() < 0.3 else m.b(x),
        lambda m, x: m.inner(x) * (1 + m.inner.count),
    ),
}


class Sample:
    def __init__(self, rows):
        self.x = np.random.rand(rows, 16).astype("float32")


WHOLES = {
    "an address in the loss": (eagerly(squared), noise(3, 16, count=3)),
    "objects as batches": (
        lambda m, sample: squared(m, torch.from_numpy(sample.x)),
        [Sample(rows) for rows in (3, 2, 5)],
    ),
    "a batch that needs a gradient": (squared, [torch.randn(3, 16, requires_grad=True)] * 2),
    "functional gradients": (
        lambda m, x: torch.func.grad(lambda y: m(y).sum() * random.random())(x).square().sum(),
        noise(3, 16),
    ),
}
