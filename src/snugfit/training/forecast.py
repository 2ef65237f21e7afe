"""What a job will cost, and what would lower that, without training or fetching any weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from snugfit.data.batches import blank_batch, split_batch
from snugfit.errors import BudgetError, StorageError
from snugfit.planner.plan import Plan
from snugfit.runtime import system
from snugfit.sizes import MIB, round_up
from snugfit.step.budget import available_budget
from snugfit.step.micro_batches import Divider, is_worth_splitting
from snugfit.step.outlook import Outlook, outlook
from snugfit.step.repertoire import Repertoire
from snugfit.step.setting import Setting, make_setting
from snugfit.training.job import LOADING_MARGIN_BYTES, Job, loss_function, prepare
from snugfit.training.optimization import make_optimizer
from snugfit.training.settings import Settings
from snugfit.weights.scratch import require_space

# Kernels are timed only while the process stays under this. Larger ones are estimated.
_MOST_BYTES = 896 * MIB
_SHORTEST_ADVISED = 32


@dataclass(frozen=True)
class Alternative:
    """The job with one more `option`. It has no time if it does not fit the budget whole."""

    option: str
    minimum_bytes: int
    step_seconds: float | None


@dataclass(frozen=True)
class Forecast:
    """`plan` is for the longest batch: the one for the budget if it `fits`, or else the smallest.

    An update is `accumulate` such batches. `curve` pairs budgets with an update's seconds, for
    batches that are not split, which need `unsplit_minimum_bytes`.
    """

    plan: Plan
    fits: bool
    minimum_bytes: int
    unsplit_minimum_bytes: int
    accumulate: int
    steps: int | None
    curve: list[tuple[int, float]]
    alternatives: list[Alternative]
    disk_trouble: str | None

    @property
    def step_seconds(self) -> float:
        return self.plan.step_seconds * self.accumulate


def forecast(settings: Settings, say: Callable[[str], None]) -> Forecast:
    job = prepare(settings, say, fetch=False)
    settings, length = job.settings, job.lengths[-1]
    loading_bytes = round_up(
        system.high_water_bytes() + job.absent_bytes + LOADING_MARGIN_BYTES, MIB
    )
    setting = replace(
        make_setting(
            make_optimizer(job.model, settings)[0],
            budget=settings.budget,
            clip_norm=settings.clip_norm or None,
            exact=settings.exact,
            scratch=settings.scratch,
        ),
        forecast_bytes=min(_MOST_BYTES, available_budget()),
    )
    say(f"Planning for batches of {job.batch_size} x {length} tokens...")
    whole = _outlook(job, setting, job.batch_size, length, with_curve=True)
    plan, fits, minimum_bytes = whole.plan, whole.fits, whole.minimum_bytes
    if job.batch_size > 1 and not settings.exact:
        if is_worth_splitting(whole.least_arena_bytes, minimum_bytes):
            single = _outlook(job, setting, 1, length)
            minimum_bytes = min(minimum_bytes, single.minimum_bytes)
        if (not fits or setting.budget == "min") and minimum_bytes < whole.minimum_bytes:
            divided = _divided(job, setting, length) if single.fits else None
            plan, fits = divided or plan, fits or divided is not None
    if isinstance(setting.budget, int) and setting.budget < loading_bytes - LOADING_MARGIN_BYTES:
        fits = False
    curve = {max(b, loading_bytes): seconds * settings.accumulate for b, seconds in whole.curve}
    return Forecast(
        plan=plan,
        fits=fits,
        minimum_bytes=max(minimum_bytes, loading_bytes),
        unsplit_minimum_bytes=max(whole.minimum_bytes, loading_bytes),
        accumulate=settings.accumulate,
        steps=job.steps if settings.data else None,
        curve=list(curve.items()),
        alternatives=_alternatives(job, setting, length, loading_bytes),
        disk_trouble=_disk_trouble(setting, plan),
    )


def _outlook(
    job: Job, setting: Setting, rows: int, length: int, with_curve: bool = False
) -> Outlook:
    update = job.settings.accumulate == 1 and rows == job.batch_size
    loss_fn = loss_function(job.settings)
    return outlook(job.model, loss_fn, setting, blank_batch(rows, length), update, with_curve)


def _divided(job: Job, setting: Setting, length: int) -> Plan | None:
    divider = Divider(Repertoire(job.model, loss_function(job.settings), setting), split_batch)
    try:
        batch = blank_batch(job.batch_size, length)
        return divider.plan(batch, job.settings.accumulate == 1, settle=False)
    except BudgetError:
        return None


def _alternatives(job: Job, setting: Setting, length: int, loading_bytes: int) -> list[Alternative]:
    changes = {}
    if job.settings.precision == "float32":
        halved = replace(job, settings=replace(job.settings, precision="bfloat16"))
        changes["--precision bfloat16"] = (halved, length)
    if length // 2 >= _SHORTEST_ADVISED:
        changes[f"--max-length {length // 2}"] = (job, length // 2)
    found = []
    for option, (changed, tokens) in changes.items():
        other = _outlook(changed, setting, job.batch_size, tokens)
        seconds = other.plan.step_seconds * job.settings.accumulate if other.fits else None
        found.append(Alternative(option, max(other.minimum_bytes, loading_bytes), seconds))
        del other
    return sorted(found, key=lambda other: (other.step_seconds or math.inf, other.minimum_bytes))


def _disk_trouble(setting: Setting, plan: Plan) -> str | None:
    try:
        if plan.scratch_bytes:
            require_space(setting.pager.folder, plan.scratch_bytes)
    except StorageError as error:
        return str(error)
    return None
