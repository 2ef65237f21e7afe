import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import squared
from outside import run_measured
from tiny import blocks

import snugfit
from snugfit import system
from snugfit.compiler.kernel_costs import trials_within
from snugfit.runtime.side_effects import SideEffects
from snugfit.sizes import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the meter is tested on Linux")


def run(job, *budgets):
    finished = run_measured(Path(__file__).with_name("budget_job.py"), job, *budgets)
    assert finished.returncode == 0, finished.stderr
    return finished.peak_bytes, [json.loads(line) for line in finished.stdout.splitlines()]


def minimum_of(job):
    (refusal,) = run(job, "1MiB")[1]
    assert f"needs at least {refusal['minimum_bytes'] // MIB} MiB" in refusal["message"]
    return refusal["minimum_bytes"]


@pytest.mark.parametrize(
    "job",
    [
        "words, exact",
        "convolutions",
        *(
            pytest.param(job, marks=pytest.mark.slow)
            for job in ("words, accumulating", "convolutions, exact")
        ),
    ],
)
def test_the_minimum_that_a_refusal_names_holds_in_a_new_process(job):
    minimum = minimum_of(job)
    peak_bytes, (facts,) = run(job, minimum)
    assert "message" not in facts
    assert 0.8 * minimum < peak_bytes <= minimum
    assert facts["recomputed"] > 0


@pytest.mark.slow
def test_the_other_optimizers_keep_to_their_minimum():
    minimum = minimum_of("optimizers")
    peak_bytes, (facts,) = run("optimizers", minimum)
    assert (facts["paged"] > 0, peak_bytes <= minimum) == (True, True)


@pytest.mark.slow
def test_state_is_paged_to_make_room_for_a_part_that_runs_eagerly():
    minimum = minimum_of("eager")
    peak_bytes, (facts,) = run("eager", minimum)
    assert facts["paged"] > 0
    assert peak_bytes <= minimum


@pytest.mark.slow
def test_every_budget_from_the_minimum_to_plenty_holds_and_more_is_never_slower():
    minimum = minimum_of("words")
    budgets = [minimum + extra * MIB for extra in (0, 40, 400)]
    for budget in budgets[:-1]:
        peak_bytes, (facts,) = run("words", budget)
        assert peak_bytes <= budget
        assert facts["metered"] <= facts["planned"] <= budget
        assert facts["metered"] == pytest.approx(peak_bytes, rel=0.15)
    # In one process, so that all the plans are priced by the same timings.
    peak_bytes, sweep = run("words", *budgets[1:])
    assert peak_bytes <= budgets[-1]
    seconds = [facts["seconds"] for facts in sweep]
    assert seconds == sorted(seconds, reverse=True)
    assert sweep[0]["recomputed"] > sweep[-1]["recomputed"] == 0


@pytest.mark.slow
def test_a_budget_of_min_keeps_to_its_own_plan():
    peak_bytes, (facts,) = run("words", "min")
    assert peak_bytes <= facts["planned"]


@pytest.fixture
def tight_step():
    """A step with about 150 MiB to spare, whose unplanned activations need more."""
    model, batch = blocks(12, 64), torch.randn(4096, 64)
    snugfit.TrainStep(model, loss_fn=squared).plan(batch)
    system.trim_heap()
    return snugfit.TrainStep(
        model, loss_fn=squared, budget=system.resident_bytes() + 150 * MIB
    ), batch


def test_when_the_process_grows_the_step_is_planned_again_or_refused(tight_step):
    step, batch = tight_step
    step(batch)
    before, held = step.plan(batch), [torch.ones(70 * MIB, dtype=torch.uint8)]
    step(batch)
    assert step.plan(batch).arena_bytes < before.arena_bytes
    assert step.peak_bytes <= before.budget_bytes
    held.append(torch.ones(80 * MIB, dtype=torch.uint8))
    with pytest.raises(snugfit.BudgetError, match="too small"):
        step(batch)


def test_an_overrun_is_reported_and_the_next_plan_leaves_more_room(tight_step, monkeypatch):
    step, batch = tight_step
    before, result = step.plan(batch), SideEffects._result
    with monkeypatch.context() as patch:
        hungry = lambda *a: (torch.ones(70 * MIB, dtype=torch.uint8), result(*a))  # noqa: E731
        patch.setattr(SideEffects, "_result", hungry)
        with pytest.warns(snugfit.SnugfitWarning, match="over the budget"):
            step(batch)
    assert step.peak_bytes > before.budget_bytes
    assert step.plan(batch).arena_bytes < before.arena_bytes


def test_with_no_budget_what_is_available_is_the_limit(monkeypatch):
    monkeypatch.setattr(system, "available_bytes", lambda: MIB)
    with pytest.raises(snugfit.BudgetError, match="of memory is available"):
        snugfit.TrainStep(blocks(), loss_fn=squared)(torch.ones(8, 16))


def test_the_memory_of_child_processes_is_counted(tight_step):
    step, batch = tight_step
    step(batch)
    code = "held = bytes(range(256)) * 2**20; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        try:
            child.stdout.readline()
            with pytest.raises(snugfit.BudgetError, match="too small"):
                step(batch)
        finally:
            child.kill()


def test_a_plan_for_another_budget_times_its_kernels_within_the_users():
    def plan():
        step = snugfit.EvalStep(torch.nn.Identity(), fn=lambda _, x: x.expand(2**25 + 1).exp())
        return step.plan(torch.ones(1))

    with trials_within(system.resident_bytes() + 64 * MIB):
        assert "Costs are estimated, not measured, for 1 operation." in plan().notes
    assert not plan().notes
