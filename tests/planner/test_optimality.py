import random
from itertools import pairwise

import pytest
import torch
from optimum import least_nanoseconds
from tiny import Function, blocks
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.planner.pipeline import Planner
from snugfit.planner.search.problem import formulate


def chain(widths, activation):
    layers = ((nn.Linear(a, b, bias=False), activation()) for a, b in pairwise(widths))
    return nn.Sequential(*(module for layer in layers for module in layer))


def random_chain(seed):
    widths = random.Random(seed).choices([32, 64, 128, 256], k=5)
    return chain([64, *widths], [nn.Tanh, nn.GELU, nn.ReLU][seed % 3])


def convolutions():
    norm = {"affine": False, "track_running_stats": False}
    layers = (
        (nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b, **norm), nn.SiLU())
        for a, b in pairwise([1, 8, 16, 4])
    )
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *(m for layer in layers for m in layer))


MODELS = {
    **{f"chain {seed}": lambda seed=seed: random_chain(seed) for seed in range(100, 106)},
    "residual": lambda: Function(
        lambda m, x: (y := x + m.a(x)) + m.b(y),
        **{name: chain([64, 256, 64], nn.Tanh)[:3] for name in "ab"},
    ),
    "gated": lambda: Function(
        lambda m, x: m.down(F.silu(m.gate(y := m.first(x))) * m.up(y)).tanh(),
        first=nn.Linear(64, 64, bias=False),
        gate=nn.Linear(64, 192, bias=False),
        up=nn.Linear(64, 192, bias=False),
        down=nn.Linear(192, 64, bias=False),
    ),
    "norm and dropout": lambda: blocks(1, 64),
    "convolutions": convolutions,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_plan_is_within_three_percent_of_the_optimum(name):
    graph = snugfit.capture(MODELS[name](), torch.zeros(4096, 64), lambda m, x: m(x).sum())
    config = snugfit.MemoryOptimizationConfig(page=False)
    planner = Planner(graph, config)
    problem = formulate(planner.graph, {}, config)
    fastest, smallest = (planner.plan(limit, {}) for limit in (None, "min"))
    for share in (0.8, 0.4, 0):
        limit = int(smallest.arena_bytes + share * (fastest.arena_bytes - smallest.arena_bytes))
        optimum = least_nanoseconds(problem, limit) / 1e9
        assert planner.plan(limit, {}).step_seconds <= 1.03 * optimum
        # Else the program would be too easy to beat, or to meet.
        assert optimum < 3 * fastest.step_seconds or not share
        assert (optimum > 1.001 * fastest.step_seconds) == (limit < fastest.live_bytes)
