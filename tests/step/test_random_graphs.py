"""Seeded random models, levers and limits against eager PyTorch."""

import random

import pytest
import torch
from oracle import adamw, assert_like_eager, trainable
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.planner.config import LEVERS

WIDTH = 12


def in_place(x, y):
    z = x * 1.5
    z[:, ::2] += y[:, 1::2]
    return z.relu_()


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH)),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.Dropout(0.3),
]
JOINS = [
    torch.add,
    in_place,
    lambda x, y: x * y.sigmoid(),
    lambda x, y: torch.cat([x[:, :5], y[:, 5:]], 1),
    lambda x, y: (x @ y.T).softmax(-1) @ y,
    lambda x, y: torch.where(y > 0, x, y.detach()),
    lambda x, y: x - y.mean(0) + torch.rand_like(x),
    lambda x, y: F.silu(x.T.contiguous()).T + y.flip(0),
]


class RandomModel(nn.Module):
    """Each node reads any earlier ones, and layers are shared between nodes."""

    def __init__(self, numerics):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 50)
        self.layers = nn.ModuleList(numerics.choice(LAYERS)() for _ in range(8))
        self.nodes = [
            (
                numerics.randrange(8),
                numerics.choice(JOINS),
                max(0, i - numerics.randrange(2)),
                numerics.randint(0, i),
            )
            for i in range(numerics.randint(3, 18))
        ]

    def forward(self, x):
        values = [self.first(x)]
        for layer, join, a, b in self.nodes:
            values.append(join(self.layers[layer](values[a]), values[b]))
        return self.head(values[-1])


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model_at_a_random_limit_trains_as_in_eager(seed):
    numerics = random.Random(seed)
    model, rows, exact = RandomModel(numerics), numerics.choice([5, 32]), seed % 3 > 0
    batches = [(torch.randn(rows, WIDTH), torch.randint(50, (rows,))) for _ in range(2)]
    momentum = lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9)  # noqa: E731
    optimizer = numerics.choice([None, adamw if exact else momentum])
    clip_norm = numerics.choice([None, 0.1]) if optimizer else None
    levers = {lever: numerics.random() < 0.85 for lever in LEVERS} | (
        {"tile": False, "fuse": False} if exact else {}
    )

    graph = snugfit.capture(
        model,
        batches[0],
        loss_fn,
        optimizer=optimizer and optimizer(trainable(model)),
        clip_norm=clip_norm,
    )
    least, most = (
        snugfit.MemoryOptimizer(snugfit.MemoryOptimizationConfig(max_memory_usage=limit, **levers))
        .optimize(graph)
        .peak_bytes_after
        for limit in ("min", None)
    )
    limit = least + int((most - least) * numerics.random() ** 2)
    config = snugfit.MemoryOptimizationConfig(max_memory_usage=limit, **levers)
    plan = assert_like_eager(
        model,
        batches,
        loss_fn,
        optimizer=optimizer,
        clip_norm=clip_norm,
        exact=exact,
        config=config,
    )
    assert plan.arena_bytes <= limit
