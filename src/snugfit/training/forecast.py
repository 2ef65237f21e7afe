"""What a job will cost, and what would lower that, without training or fetching any weight."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from snugfit.compiler.budget import available_budget
from snugfit.compiler.budget_curve import BudgetCurve, outlook
from snugfit.compiler.resources import Setting, make_setting
from snugfit.compiler.step_compiler import Repertoire
from snugfit.data.batches import split_batch
from snugfit.distributed.sharding import ParameterShards
from snugfit.errors import BudgetError, StorageError
from snugfit.planner import network_time
from snugfit.planner.plan import Plan
from snugfit.sizes import MIB, round_up
from snugfit.step.micro_batches import MicroBatcher, is_worth_splitting
from snugfit.training.job import Job
from snugfit.training.optimization import make_scaler
from snugfit.training.placing import placed_job, precision_on
from snugfit.training.preparing import prepare
from snugfit.training.proxy_model import make_proxy
from snugfit.training.refusals import LOADING_MARGIN_BYTES
from snugfit.training.run_identity import RunIdentity
from snugfit.training.settings import Settings, budget_in_bytes
from snugfit.weights.scratch import require_space

# Kernels are timed only while the process stays under this. Larger ones are estimated.
_MOST_BYTES = 896 * MIB
_SHORTEST_ADVISED = 32
# What trying the whole batch, and then ever smaller pieces, leaves behind in the process.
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
class Alternative:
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
    """

    plan: Plan
    fits: bool
    budget_bytes: int | None
    minimum_bytes: int
    unsplit_minimum_bytes: int
    steps: int | None
    curve: list[tuple[int, float]]
    alternatives: list[Alternative]
    disk_trouble: str | None
    network: Network
    network_seconds: float


def forecast(
    settings: Settings, say: Callable[[str], None], network: Network | None = None
) -> Forecast:
    network = network or Network()
    job = replace(
        prepare(placed_job(settings, say), say, fetch=False), worker_count=network.workers
    )
    with job.at_its_heaviest():
        return _forecast(job, say, network)


def smallest_budget(settings: Settings, recorded: RunIdentity | None, worker_count: int) -> int:
    """A forecast's minimum alone, for a job that has already said all that it has to."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job = prepare(settings, lambda _text: None, fetch=False, recorded=recorded)
        job = replace(job, worker_count=worker_count)
        least_bytes = job.device.high_water_bytes() + job.absent_bytes + LOADING_MARGIN_BYTES
        with job.at_its_heaviest():
            whole = _outlook(job, _setting(job.model, job.settings, job))
            return max(_Variations(job, whole).minimum_bytes(), round_up(least_bytes, MIB))


def _outlook(job: Job, setting: Setting) -> BudgetCurve:
    settings = job.settings
    if evaluator := job.evaluator(
        None if settings.budget is None else str(available_budget(job.device))
    ):
        # Its plans take memory that training must leave.
        evaluator.plan()
    batch = job.examples.blank(job.shard_size, job.lengths[-1])
    return outlook(job.model, job.loss_function(), setting, batch, settings.accumulate == 1)


def _forecast(job: Job, say: Callable[[str], None], network: Network) -> Forecast:
    settings, length = job.settings, job.lengths[-1]
    loading_bytes = job.device.high_water_bytes() + job.absent_bytes
    least_bytes = round_up(loading_bytes + LOADING_MARGIN_BYTES, MIB)
    setting, budget_bytes = _setting(job.model, settings, job), budget_in_bytes(settings.budget)
    say(f"Planning for batches of {job.largest_batch()}...")
    whole = _outlook(job, setting)
    variations = _Variations(job, whole)
    plan, fits, minimum_bytes = whole.plan, whole.fits, variations.minimum_bytes()
    # The minimum that another process found may be a little less than this one's, and yet work.
    may_fit = (budget_bytes or 0) >= minimum_bytes - _SPLITTING_BYTES
    wants_less = setting.budget == "min" or (not fits and may_fit)
    if (
        wants_less
        and minimum_bytes < whole.minimum_bytes
        and (split := _divided(job, setting, length))
    ):
        plan, fits = split, True
    waited = network_time.waiting_seconds(plan, network.bytes_per_second)
    plan = plan.update_of(settings.accumulate)
    alternatives = [
        Alternative(option, max(nbytes, least_bytes), plan.step_seconds * ratio + waited)
        for option, (nbytes, ratio) in variations.others().items()
    ]
    curve = {max(b, least_bytes): s * settings.accumulate + waited for b, s in whole.curve}
    plan = replace(plan, step_seconds=plan.step_seconds + waited)
    if settings.quantize:
        plan = replace(plan, notes=(*plan.notes, _QUANTIZING_NOTE))
    if settings.strategy in ("gradual", "auto"):
        plan = replace(plan, notes=(*plan.notes, _STRATEGY_NOTE))
    return Forecast(
        plan=plan,
        fits=fits and (budget_bytes is None or budget_bytes >= loading_bytes),
        budget_bytes=budget_bytes,
        minimum_bytes=max(minimum_bytes, least_bytes),
        unsplit_minimum_bytes=max(whole.minimum_bytes, least_bytes),
        steps=job.steps if settings.data else None,
        curve=list(curve.items()),
        alternatives=sorted(alternatives, key=lambda other: other.step_seconds),
        disk_trouble=_disk_trouble(setting, plan),
        network=network,
        network_seconds=waited,
    )


def _setting(model: Any, settings: Settings, job: Job) -> Setting:
    """The first worker owns the largest tensor, so its plan is the one that must fit."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    shares = ParameterShards(0, job.worker_count) if job.worker_count > 1 else None
    if shares:
        shares.follow(model, optimizer)
    setting = make_setting(
        job.device,
        optimizer,
        budget=settings.budget,
        clip_norm=settings.clip_norm or None,
        exact=settings.exact,
        scratch=settings.scratch,
        shares=shares,
        host_budget=settings.host_budget,
        scaler=make_scaler(settings),
    )
    most_bytes = min(_MOST_BYTES * job.device.tier.grain, available_budget(job.device))
    return replace(setting, forecast_bytes=most_bytes, between_bytes=job.between_bytes)


class _Variations:
    """Compares other settings with the job's own, on a twin of its model.

    At the minimum only one operation is in memory, so that does not depend on the depth.
    """

    def __init__(self, job: Job, whole: BudgetCurve) -> None:
        self._job, self._whole = job, whole
        self._twin = make_proxy(job.model, job.without_weights)
        self._own = self._measure(job.settings, job.shard_size, job.lengths[-1])

    def minimum_bytes(self) -> int:
        """With micro-batches of one row, if the job may have them."""
        job, whole, model = self._job, self._whole, self._twin.model
        settings, rows, length = job.settings, job.shard_size, job.lengths[-1]
        worthwhile = is_worth_splitting(whole.least_arena_bytes, whole.minimum_bytes)
        if rows == 1 or settings.exact or not worthwhile:
            return whole.minimum_bytes
        if _divider(model, job, _setting(model, settings, job)).interaction(
            job.examples.blank(rows, length), job.examples.blank(1, length)
        ):
            return whole.minimum_bytes
        return min(whole.minimum_bytes, self._vary(settings, 1, length)[0] + _SPLITTING_BYTES)

    def others(self) -> dict[str, tuple[int, float]]:
        """By the option that would be added."""
        settings, rows, length = self._job.settings, self._job.shard_size, self._job.lengths[-1]
        found = {}
        if settings.precision == "float32":
            narrow = replace(settings, precision=precision_on(settings.device, "bfloat16", str))
            found[f"--precision {narrow.precision}"] = self._vary(narrow, rows, length)
        if length // 2 >= _SHORTEST_ADVISED:
            nbytes, ratio = self._vary(settings, rows, length // 2)
            found[f"--max-length {length // 2}"] = min(nbytes, self._whole.minimum_bytes), ratio
        return found

    def _vary(self, settings: Settings, rows: int, length: int) -> tuple[int, float]:
        """The minimum, and the time as a share of the job's."""
        nbytes, seconds = self._measure(settings, rows, length)
        minimum_bytes = round_up(self._whole.minimum_bytes + nbytes - self._own[0], MIB)
        return minimum_bytes, seconds / self._own[1]

    def _measure(self, settings: Settings, rows: int, length: int) -> tuple[int, float]:
        model, update = self._twin.model, settings.accumulate == 1 and rows == self._job.shard_size
        setting = _setting(model, replace(settings, budget=None), self._job)
        batch = self._job.examples.blank(rows, length)
        found = outlook(model, self._job.loss_function(settings.precision), setting, batch, update)
        return found.minimum_bytes - found.held_bytes, self._twin.full_seconds(found.plan)


def _divider(model: Any, job: Job, setting: Setting) -> MicroBatcher:
    return MicroBatcher(Repertoire(model, job.loss_function(), setting), split_batch)


def _divided(job: Job, setting: Setting, length: int) -> Plan | None:
    divider = _divider(job.model, job, setting)
    try:
        batch = job.examples.blank(job.shard_size, length)
        return divider.plan(batch, job.settings.accumulate == 1, settle=False)
    except BudgetError:
        return None


def _disk_trouble(setting: Setting, plan: Plan) -> str | None:
    try:
        if plan.scratch_bytes:
            require_space(setting.pager.folder, plan.scratch_bytes)
    except StorageError as error:
        return str(error)
    return None
