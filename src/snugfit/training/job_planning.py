"""Plans a command's work before it starts, so that a budget is refused now or never."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from snugfit import native
from snugfit.compiler.budget import Shortfall
from snugfit.compiler.kernel_costs import trials_within
from snugfit.compiler.shape_buckets import BUCKET_REACH
from snugfit.compiler.step_compiler import StepCompiler
from snugfit.data import batches
from snugfit.device_and_budget import Say, refusing
from snugfit.errors import BudgetError
from snugfit.inference.forward_passes import Evaluates, ForwardPasses
from snugfit.planner.plan import Plan
from snugfit.sizes import MIB
from snugfit.step.step_runner import StepRunner
from snugfit.training.job import Job
from snugfit.training.packing_check import require_isolation

# What one more planned length may add to the process: its graph, its plan and its kernels.
_LENGTH_BYTES = 40 * MIB
# Where each length of row needs a trace of its own, there are so many.
_TRACED_LENGTHS = 4
_MOST_BUCKETS = 8


def fit(
    job: Job, step: StepRunner, say: Say, passes: ForwardPasses
) -> tuple[Job, Plan, Evaluates | None]:
    """Plans the longest batch, for if that fits then all do. The job's rows may be made shorter."""
    refusals: list[BudgetError] = []
    say(job.planning_notice())
    with refusing(job.resources, *job.levers()), job.strategy.at_its_heaviest():
        if job.options.pack and not job.unpadded:
            _attempt(lambda: require_isolation(job), refusals)
        # Evaluation is planned first, since its plans take memory that training must leave.
        evaluator = job.evaluator(passes)
        if not _attempt(partial(plan_passes, passes, evaluator), refusals):
            smallest = job.forward_passes("min", passes.runner.workers)
            smallest_evaluator = job.evaluator(smallest)
            with trials_within(job.resources.budget):
                plan_passes(smallest, smallest_evaluator)
        if job.shares_trace:
            step.follow_workers()
            expect_lengths(job, step.compiler)
        if job.unpadded:
            job = with_fitting_rows(job, step.compiler, say)
        batch, update = job.blank_batch(), job.updates_each_batch
        if not _needs_less(step.compiler, batch, update, refusals):
            _attempt(lambda: step.plan(batch, update), refusals)
        _attempt(partial(plan_passes, passes, evaluator), refusals)
        if refusals:
            raise max(refusals, key=lambda error: error.minimum_bytes)
        plan = step.plan(batch, update)
    say(plan.update_of(job.batches_in_an_update).describe(job.options.verbose))
    return job, plan, evaluator


def plan_passes(passes: ForwardPasses, evaluator: Evaluates | None) -> None:
    passes.plan()
    if evaluator:
        evaluator.plan()


def expect_lengths(job: Job, compiler: StepCompiler) -> None:
    """Has one trace serve all the job's batches, and one plan the longer ones."""
    compiler.expect(job.blank_batch(), job.blank_batch(job.lengths[-1] + 1))


def with_fitting_rows(job: Job, compiler: StepCompiler, say: Say) -> Job:
    """The job with the longest rows of unpadded examples that fit, or else with the shortest."""
    most, count = job.lengths[-1], len(job.lengths)
    least = min(most, max(job.longest, 2))
    most = least if job.resources.budget == "min" else most
    while True:
        fitted = job.with_rows_of(most, count)
        expect_lengths(fitted, compiler)
        try:
            compiler.prepare(fitted.blank_batch(), fitted.updates_each_batch, settle=False)
            break
        except BudgetError as error:
            if most == least:
                return fitted
            is_near = isinstance(error, Shortfall) and 2 * error.room_bytes > error.arena_bytes
            most = max(most // 2, least) if is_near else least
    if most < job.lengths[-1]:
        say(f"To fit the budget, an update runs as rows of up to {most:,} tokens.")
    if not compiler.shares_traces:
        return job.with_rows_of(most, _TRACED_LENGTHS)
    return fitted if _takes_any_length(job) else job.with_rows_of(most, BUCKET_REACH)


def with_close_lengths(job: Job, plan: Plan, compiler: StepCompiler) -> Job | None:
    """The job with hardly any padding, if its lengths need no traces of their own."""
    is_whole = job.shares_trace and not job.unpadded and plan.micro_batches == 1
    if not (is_whole and compiler.shares_traces and _takes_any_length(job)):
        return None
    longest = job.lengths[-1]
    sizes = np.arange(1, longest) if job.reads_on else job.examples.lengths()
    # A further plan is for a power of two, and so may reach only half as far.
    reach = BUCKET_REACH * (BUCKET_REACH // 2) ** (_room_for_plans(job, plan) - 1)
    return replace(job, lengths=tuple(batches.close_lengths(sizes, -(-longest // reach), longest)))


def _takes_any_length(job: Job) -> bool:
    """PyTorch's kernels for 16-bit products keep memory for each shape that they have seen."""
    precision = job.hyperparameters.precision
    return precision == "float32" or precision in native.best_types()


def with_recorded_lengths(job: Job, plan: Plan, compiler: StepCompiler) -> Job:
    """An earlier run's many lengths are given up if each would now need a trace of its own."""
    if job.unpadded or with_close_lengths(job, plan, compiler):
        return job
    return min(job, replace(job, lengths=job.choose_lengths()), key=lambda j: len(j.lengths))


def with_affordable_lengths(job: Job, plan: Plan, compiler: StepCompiler, say: Say) -> Job:
    """The job with the lengths to pad to, given that plans take memory."""
    if close := with_close_lengths(job, plan, compiler):
        return close
    if job.unpadded or (room := _room_for_plans(job, plan)) >= len(job.lengths):
        return job
    say(f"The budget has room to plan {room} of {len(job.lengths)} batch lengths.")
    return replace(job, lengths=job.choose_lengths(room))


def _attempt(plan: Callable[[], object], refusals: list[BudgetError]) -> bool:
    try:
        plan()
    except BudgetError as error:
        refusals.append(error.with_traceback(None))
        return False
    return True


def _needs_less(
    compiler: StepCompiler, batch: batches.Batch, update: bool, refusals: list[BudgetError]
) -> bool:
    """Whether the whole batch fits a budget that is needed anyway. Splitting it takes memory."""
    if not refusals:
        return False
    try:
        compiler.prepare(batch, update, settle=False)
    except BudgetError as error:
        return error.minimum_bytes <= max(refusal.minimum_bytes for refusal in refusals)
    return True


def _room_for_plans(job: Job, plan: Plan) -> int:
    """Other plans may take what is free, and what the longest can give up at little cost."""
    if not (job.resources.budget and job.device.shares_host_memory):
        return max(len(job.lengths), _MOST_BUCKETS)
    if plan.budget_bytes is None:
        return 1
    values, used_bytes = plan.graph.values, plan.arena_bytes + plan.kept_bytes
    # With spills, a step can get by on little more than its largest operation.
    largest_bytes = max(sum(values[v].nbytes for v in step.offsets) for step in plan.steps)
    yielded_bytes = max(used_bytes - plan.recipe.floor_bytes, used_bytes // 2 - largest_bytes, 0)
    return 1 + (yielded_bytes + plan.budget_bytes - plan.peak_bytes) // _LENGTH_BYTES
