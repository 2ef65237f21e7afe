"""Eager code stops, or is given more room, before it passes the budget."""

import pytest
import torch
from outside import run_measured

from snugfit import system
from snugfit.devices.cpu import CPU
from snugfit.eager.memory_limit import LimitedMode, MemoryLimit
from snugfit.errors import BudgetError
from snugfit.sizes import MIB

JOB = """
import sys, warnings, torch, snugfit
from torch import nn

warnings.simplefilter("ignore")
case, budget = sys.argv[1], int(sys.argv[2])

class Head(nn.Linear):
    def forward(self, x):
        x.data_ptr()
        return super().forward(x[x[:, 0] > 0]).logsumexp(1).mean()

class Widening(nn.Linear):
    def forward(self, x):
        x.data_ptr()
        wide = super().forward(x).tanh().repeat(1, 6)
        wide[:, 0] = 0
        return (wide * wide.exp()).mean()

class Reading(nn.Module):
    def forward(self, logits):
        logits.data_ptr()
        return logits.logsumexp(1).mean()

def rows(count):
    x = -torch.rand(8192, 64)
    x[:count] *= -1
    return x

model, counts = nn.Sequential(Head(64, 8000)), {"trial": [8192], "later": [64, 64, 8192]}.get(case)
if case == "weights":
    model.unused = nn.ParameterList(torch.ones(2**22) for _ in range(14)).requires_grad_(False)
    counts = [2048, 2048]
if case in ("widening", "whole"):
    model, counts = nn.Sequential(Widening(64, 2000)), [8192, 8192]
if case == "whole":
    model[0].weight.register_hook(lambda gradient: gradient * 2)
if case == "input":
    model, counts = nn.Sequential(nn.Linear(64, 12000), Reading()), [8192, 8192]
depth = 1 + (case == "input")
optimizer = torch.optim.AdamW(model[0].parameters())
step = snugfit.TrainStep(model, optimizer, budget=budget, loss_fn=lambda m, x: m[:depth](x))
try:
    for count in counts:
        model.zero_grad()
        step(rows(count))
    print("trained")
except snugfit.BudgetError as error:
    assert all(parameter.grad is None for parameter in model.parameters())
    print("refused", error.minimum_bytes)
"""
BUDGET_BYTES = 640 * MIB


@pytest.mark.skipif(not system.IS_TESTED, reason="the meter is tested on Linux")
@pytest.mark.parametrize("case", ["trial", "later", "widening", "whole", "input"])
def test_a_refusal_comes_first_and_names_a_budget_that_works(case):
    refused = run_measured("-c", JOB, case, BUDGET_BYTES)
    assert refused.stdout.startswith("refused"), refused.stderr
    assert refused.peak_bytes <= BUDGET_BYTES
    named_bytes = int(refused.stdout.split()[1])
    finished = run_measured("-c", JOB, case, named_bytes)
    assert finished.stdout == "trained", finished.stderr
    assert named_bytes / 2 < finished.peak_bytes <= named_bytes


@pytest.mark.skipif(not system.IS_TESTED, reason="the meter is tested on Linux")
def test_weights_are_paged_to_make_room_for_a_trial():
    finished = run_measured("-c", JOB, "weights", BUDGET_BYTES + 64 * MIB)
    assert finished.stdout == "trained", finished.stderr
    assert finished.peak_bytes <= BUDGET_BYTES + 64 * MIB


ROW = torch.ones(2**16)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: torch.zeros(n, 2**16),
        lambda n: ROW[:n, None] * ROW,
        lambda n: ROW[:n, None] @ ROW[None],
        lambda n: ROW.expand(2**16, -1)[torch.arange(2**16) < n],
        lambda n: ROW[None][torch.zeros(n, dtype=torch.long)],
        lambda n: torch.cat([ROW] * n),
    ],
)
def test_a_calls_size_is_known_before_it_runs(call):
    with LimitedMode(MemoryLimit(CPU, CPU.held_bytes() + 200 * MIB)):
        assert call(4).numel() == 2**18
        with pytest.raises(BudgetError, match="would take 1024 MiB"):
            call(4096)
