"""`snugfit plan`: what a job will cost, and what would lower that. No weight is fetched."""

import math
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

from snugfit.compiler.budget import available_budget
from snugfit.compiler.budget_curve import BudgetCurve, budget_curve
from snugfit.compiler.context import make_context
from snugfit.compiler.step_compiler import StepCompiler
from snugfit.device_and_budget import Resources, Say, advice_for, budget_to_load, resources_for
from snugfit.distributed.sharding import ParameterShards
from snugfit.errors import BudgetError, StorageError
from snugfit.options.training import TrainOptions
from snugfit.planner import network_time
from snugfit.planner.plan import Plan
from snugfit.sizes import MIB, Limit, round_up
from snugfit.step.micro_batches import MicroBatcher, is_worth_splitting
from snugfit.training.job import SHORTEST_ADVISED, Job
from snugfit.training.job_duration import hashing_seconds, passes_seconds, steps_seconds
from snugfit.training.job_planning import (
    expect_lengths,
    plan_passes,
    with_close_lengths,
    with_fitting_rows,
)
from snugfit.training.job_setup import prepare
from snugfit.training.optimization import make_scaler, optimizer_named
from snugfit.training.proxy_model import make_proxy
from snugfit.training.run_identity import RunIdentity
from snugfit.weights.scratch import require_space, scratch_folder
from snugfit.weights.storage import AbsentFile

# Kernels are timed only while the process stays under this. Larger ones are estimated.
_MOST_BYTES = 896 * MIB
# What trying the whole batch, and then ever smaller micro-batches, leaves behind in the process.
_SPLITTING_BYTES = 28 * MIB
_STRATEGY_NOTE = "This is for the steps that train the most layers. The others cost less."
_QUANTIZING_NOTE = (
    "Quantizing comes first, and is not counted here. If it needs a larger budget, it says so "
    "before it starts."
)


@dataclass(frozen=True)
class Network:
    """Each of the `workers` sends and receives at this rate."""

    workers: int = 1
    bytes_per_second: float = math.inf


@dataclass(frozen=True)
class Variation:
    """The job with one more `option`. Its minimum is for batches that are not split."""

    option: str
    minimum_bytes: int
    step_seconds: float


@dataclass(frozen=True)
class Forecast:
    """`plan` is for an update on the longest batches, at the budget if the job `fits` that.

    Batches that are not split need `unsplit_minimum_bytes`, and a job that does not fit has the
    plan for that. `curve` pairs the budgets from there upwards with an update's seconds. Among
    workers, all this is for one, and includes `network_seconds` of waiting for the others.
    `job_seconds` is for the whole command, on the data's own batches.
    """

    plan: Plan
    fits: bool
    budget_bytes: int | None
    minimum_bytes: int
    unsplit_minimum_bytes: int
    steps: int | None
    job_seconds: float | None
    curve: list[tuple[int, float]]
    alternatives: list[Variation]
    advice: str
    disk_trouble: str | None
    network: Network
    network_seconds: float


@AbsentFile.as_zeros()
def plan(
    options: TrainOptions, say: Say, network: Network, importing_seconds: float = 0
) -> Forecast:
    start = time.monotonic() - importing_seconds
    job = prepare(
        options, resources_for(options, say), say, fetch=False, planned_workers=network.workers
    )
    with job.strategy.at_its_heaviest():
        return _forecast(job, say, network, start)


@AbsentFile.as_zeros()
def smallest_budget(
    options: TrainOptions, resources: Resources, recorded: RunIdentity | None, worker_count: int
) -> int:
    """The minimum that `plan` would give. The job's messages and warnings are not shown again."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job = prepare(
            options,
            resources,
            lambda _text: None,
            fetch=False,
            recorded=recorded,
            planned_workers=worker_count,
        )
        least_bytes = budget_to_load(job.device.high_water_bytes() + job.absent_bytes)
        with job.strategy.at_its_heaviest():
            whole, *_ = _curve(job)
            return max(_Variations(job, whole).minimum_bytes(), least_bytes)


def _curve(job: Job) -> tuple[BudgetCurve, Job, float]:
    """Also gives the job with the lengths that its batches would have, and its passes' time."""
    compiler = _compiler(job, job.model, job.resources.budget)
    budget = None if job.resources.budget is None else available_budget(job.device)
    # Their plans take memory that training must leave.
    evaluator = job.evaluator(passes := job.forward_passes(budget))
    plan_passes(passes, evaluator)
    if job.shares_trace:
        expect_lengths(job, compiler)
    curve = budget_curve(compiler, job.blank_batch(), job.updates_each_batch)
    job = (curve.fits and with_close_lengths(job, curve.plan, compiler)) or job
    return curve, job, passes_seconds(job, passes)


def _forecast(job: Job, say: Say, network: Network, start: float) -> Forecast:
    options, budget, budget_bytes = job.options, job.resources.budget, job.resources.budget_bytes
    loading_bytes = job.device.high_water_bytes() + job.absent_bytes
    least_bytes = budget_to_load(loading_bytes)
    say(job.planning_notice())
    whole, job, passing_seconds = _curve(job)
    fitted = job
    # Training begins with the same work.
    starting_seconds = time.monotonic() - start + hashing_seconds(job)
    variations = _Variations(job, whole)
    plan, fits, minimum_bytes = whole.plan, whole.fits, variations.minimum_bytes()
    # The minimum that another process found may be a little less than this one's, and yet work.
    may_fit = (budget_bytes or 0) >= minimum_bytes - _SPLITTING_BYTES
    wants_less = budget == "min" or (not fits and may_fit)
    if wants_less and minimum_bytes < whole.minimum_bytes and (split := _divided(job)):
        (fitted, plan), fits = split, True
    waited = network_time.waiting_seconds(plan, network.bytes_per_second)
    job_seconds = starting_seconds + steps_seconds(fitted, plan) + passing_seconds
    job_seconds += waited * job.steps
    plan = plan.update_of(fitted.batches_in_an_update)
    if fitted is not job:
        plan = replace(plan, micro_batches=fitted.batches_in_an_update)
    alternatives = [
        Variation(option, max(nbytes, least_bytes), plan.step_seconds * ratio + waited)
        for option, (nbytes, ratio) in variations.others().items()
    ]
    curve = {max(b, least_bytes): s * job.batches_in_an_update + waited for b, s in whole.curve}
    plan = replace(plan, step_seconds=plan.step_seconds + waited)
    if options.quantize:
        plan = replace(plan, notes=(*plan.notes, _QUANTIZING_NOTE))
    if options.strategy in ("gradual", "auto"):
        plan = replace(plan, notes=(*plan.notes, _STRATEGY_NOTE))
    return Forecast(
        plan=plan,
        fits=fits and (budget_bytes is None or budget_bytes >= loading_bytes),
        budget_bytes=budget_bytes,
        minimum_bytes=max(minimum_bytes, least_bytes),
        unsplit_minimum_bytes=max(whole.minimum_bytes, least_bytes),
        steps=job.steps if options.data else None,
        job_seconds=job_seconds if options.data else None,
        curve=list(curve.items()),
        alternatives=sorted(alternatives, key=lambda other: other.step_seconds),
        advice=advice_for(max(minimum_bytes, least_bytes), job.levers()),
        disk_trouble=_disk_trouble(job, plan),
        network=network,
        network_seconds=waited,
    )


def _compiler(
    job: Job, model: Any, budget: Limit | None, precision: str | None = None
) -> StepCompiler:
    """Compiles for the first worker. It owns the largest tensor, so its plan is the one to fit."""
    groups = [{"params": [p for p in model.parameters() if p.requires_grad]}]
    optimizer = optimizer_named(job.options.optimizer, model, groups, job.hyperparameters.lr)
    shards = ParameterShards(0, job.worker_count) if job.worker_count > 1 else None
    if shards:
        shards.follow(model, optimizer)
    most_bytes = min(_MOST_BYTES * job.device.tier.grain, available_budget(job.device))
    options = replace(job.step_options(), budget=budget, forecast_bytes=most_bytes)
    scaler = make_scaler(precision or job.hyperparameters.precision)
    context = make_context(job.device, options, optimizer, scaler=scaler, shards=shards)
    return StepCompiler(model, job.loss_function(precision), context)


class _Variations:
    """Compares other options with the job's own, on a proxy of its model with fewer blocks.

    At the minimum only one operation is in memory, so that does not depend on the depth.
    """

    def __init__(self, job: Job, whole: BudgetCurve) -> None:
        self._job, self._whole = job, whole
        self._proxy = make_proxy(job.model, job.without_weights)
        self._own = self._measure(job.piece_size, job.lengths[-1])

    def minimum_bytes(self) -> int:
        """The minimum with micro-batches of one row, if the job may have them."""
        job, whole = self._job, self._whole
        length = job.lengths[-1]
        worthwhile = is_worth_splitting(whole.least_arena_bytes, whole.minimum_bytes)
        if job.unpadded:
            shortest_bytes = self._vary(1, job.longest)[0] if job.longest < length else math.inf
            return int(min(whole.minimum_bytes, shortest_bytes + _SPLITTING_BYTES))
        if job.piece_size == 1 or job.options.exact or not (worthwhile and job.split):
            return whole.minimum_bytes
        batcher = MicroBatcher(_compiler(job, self._proxy.model, job.resources.budget), job.split)
        if batcher.interaction(job.blank_batch(), job.examples.blank(1, length)):
            return whole.minimum_bytes
        del batcher
        return min(whole.minimum_bytes, self._vary(1, length)[0] + _SPLITTING_BYTES)

    def others(self) -> dict[str, tuple[int, float]]:
        """The minimum and the relative time, by the option that would be added."""
        job, found = self._job, {}
        rows, length = job.piece_size, job.lengths[-1]
        if job.hyperparameters.precision == "float32":
            narrow = job.resources.precision_for("bfloat16")
            found[f"--precision {narrow}"] = self._vary(rows, length, narrow)
        half = (job.longest if job.unpadded else length) // 2
        shorter = rows * half if job.unpadded else half
        if half >= SHORTEST_ADVISED and shorter < length:
            nbytes, ratio = self._vary(rows, shorter)
            found[f"--max-length {half}"] = min(nbytes, self._whole.minimum_bytes), ratio
        return found

    def _vary(self, rows: int, length: int, precision: str | None = None) -> tuple[int, float]:
        """The minimum, and the time as a share of the job's."""
        nbytes, seconds = self._measure(rows, length, precision)
        minimum_bytes = round_up(self._whole.minimum_bytes + nbytes - self._own[0], MIB)
        return minimum_bytes, seconds / self._own[1]

    def _measure(self, rows: int, length: int, precision: str | None = None) -> tuple[int, float]:
        job = self._job
        update = job.updates_each_batch and rows == job.piece_size
        compiler = _compiler(job, self._proxy.model, None, precision)
        found = budget_curve(compiler, job.blank_of(rows, length), update)
        return found.minimum_bytes - found.held_bytes, self._proxy.full_seconds(found.plan)


def _divided(job: Job) -> tuple[Job, Plan] | None:
    """The job and its plan with micro-batches or shorter rows, if it then fits and needs them."""
    compiler = _compiler(job, job.model, job.resources.budget)
    fitted = with_fitting_rows(job, compiler, lambda _text: None) if job.unpadded else job
    batcher = MicroBatcher(compiler, job.split)
    try:
        found = batcher.plan(fitted.blank_batch(), fitted.updates_each_batch, settle=False)
    except BudgetError:
        return None
    is_divided = found.micro_batches > 1 or fitted.lengths[-1] < job.lengths[-1]
    return (fitted, found) if is_divided else None


def _disk_trouble(job: Job, plan: Plan) -> str | None:
    try:
        if plan.scratch_bytes:
            require_space(scratch_folder(job.resources.scratch), plan.scratch_bytes)
    except StorageError as error:
        return str(error)
    return None
