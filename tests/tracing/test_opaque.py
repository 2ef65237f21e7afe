import copy

import pytest
import torch
from oracle import SMALLEST, assert_same, gradients, squared
from replay import replay
from tiny import Block
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.graph import operations as ops
from snugfit.planner.pipeline import Planner
from snugfit.runtime import system, timing
from snugfit.runtime.arena import shared_arena
from snugfit.sizes import MIB
from snugfit.tracing.endings import with_accumulation
from snugfit.tracing.tracer import trace


class Router(nn.Module):
    """Picks an expert by the values that it is given, which no trace can follow."""

    def __init__(self, scratch_bytes=0):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        self.scratch_bytes = scratch_bytes

    def forward(self, x):
        torch.ones(self.scratch_bytes, dtype=torch.uint8)
        return F.dropout(self.experts[int(x.mean().item() > 0)](x), 0.5)


def test_an_untraceable_part_runs_eagerly_while_the_rest_is_planned():
    model = nn.Sequential(Block(16), Block(16), Router(), Block(16), Block(16))
    reference, batch = copy.deepcopy(model), torch.randn(64, 16)
    with pytest.raises(snugfit.CaptureError, match=r"In 2 \(Router\)"):
        trace(model, batch, squared)

    traced = trace(model, batch, squared, opaque=["2"])
    for batch in (torch.randn(64, 16) + 3, torch.randn(64, 16) - 3):
        torch.manual_seed(1)
        loss, plan = replay(traced, [batch])
        random_state = torch.get_rng_state()
        torch.manual_seed(1)
        expected = squared(reference, batch)
        expected.backward()
        assert loss == expected
        assert torch.equal(random_state, torch.get_rng_state())
    assert_same(gradients(model), gradients(reference))
    opaque = [(op.name, op.source) for op in plan.graph.operations if "opaque" in op.name]
    assert opaque == [(ops.OPAQUE_FORWARD, "2"), (ops.OPAQUE_BACKWARD, "2")]
    assert plan.counts["recompute"] > 0


@pytest.mark.skipif(not system.CAN_STEER_HEAP, reason="scratch is measured through glibc")
def test_its_scratch_is_measured_and_planned_for():
    model = nn.Sequential(Block(16), Router(scratch_bytes=40 * MIB))
    traced = trace(model, torch.randn(8, 16), squared, opaque=["1"])
    planner = Planner(with_accumulation(traced).bind(), SMALLEST)
    measured, _ = timing.measure(
        planner.operations(),
        planner.graph,
        traced.slots,
        shared_arena(),
        choose=False,
        ceiling_bytes=2**60,
    )
    plan = planner.plan(None, measured)
    scratch = [s.cost.scratch_bytes / MIB for s in plan.steps if "opaque" in s.operation.name]
    assert scratch == pytest.approx([40, 40], abs=4)
    assert plan.arena_bytes > 38 * MIB
