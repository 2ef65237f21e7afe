"""What a job will cost, and what would lower that, without training or fetching any weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from snugfit.data.batches import blank_batch, split_batch
from snugfit.errors import BudgetError, StorageError
from snugfit.graph.transfers import NO_TRAFFIC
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
from snugfit.training.twins import make_twin
from snugfit.weights.scratch import require_space

# Kernels are timed only while the process stays under this. Larger ones are estimated.
_MOST_BYTES = 896 * MIB
_SHORTEST_ADVISED = 32
# What trying the whole batch, and then ever smaller pieces, leaves behind in the process.
_SPLITTING_BYTES = 16 * MIB


@dataclass(frozen=True)
class Alternative:
    """The job with one more `option`. Its minimum is for batches that are not split."""

    option: str
    minimum_bytes: int
    step_seconds: float


@dataclass(frozen=True)
class Forecast:
    """`plan` is for the longest batch: the one for the budget if it `fits`, or else the smallest.

    The other figures are for an update, which is `accumulate` such batches. `curve` pairs budgets
    with seconds, for batches that are not split, which need `unsplit_minimum_bytes`.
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
    step_seconds: float
    read_bytes: int
    written_bytes: int


def forecast(settings: Settings, say: Callable[[str], None]) -> Forecast:
    job = prepare(settings, say, fetch=False)
    settings, rows, length = job.settings, job.batch_size, job.lengths[-1]
    loading_bytes = system.high_water_bytes() + job.absent_bytes
    least_bytes = round_up(loading_bytes + LOADING_MARGIN_BYTES, MIB)
    setting, update = _setting(job.model, settings), settings.accumulate == 1
    say(f"Planning for batches of {rows} x {length} tokens...")
    whole = outlook(job.model, loss_function(settings), setting, blank_batch(rows, length), update)
    vary = _Variations(job, whole).vary
    plan, fits, minimum_bytes = whole.plan, whole.fits, whole.minimum_bytes
    if (
        rows > 1
        and not settings.exact
        and is_worth_splitting(whole.least_arena_bytes, minimum_bytes)
    ):
        minimum_bytes = min(minimum_bytes, vary(settings, 1, length)[0] + _SPLITTING_BYTES)
        if setting.budget == "min" or (not fits and (setting.budget or 0) >= minimum_bytes):
            divided = _divided(job, setting, length)
            plan, fits = divided or plan, fits or divided is not None
    closing = whole.closing if settings.accumulate > 1 else NO_TRAFFIC
    step_seconds = plan.step_seconds * settings.accumulate + closing.seconds({})
    changes = {}
    if settings.precision == "float32":
        changes["--precision bfloat16"] = vary(
            replace(settings, precision="bfloat16"), rows, length
        )
    if length // 2 >= _SHORTEST_ADVISED:
        changes[f"--max-length {length // 2}"] = vary(settings, rows, length // 2)
    alternatives = [
        Alternative(option, max(nbytes, least_bytes), step_seconds * ratio)
        for option, (nbytes, ratio) in changes.items()
    ]
    curve = {max(b, least_bytes): seconds * settings.accumulate for b, seconds in whole.curve}
    return Forecast(
        plan=plan,
        fits=fits and not (isinstance(setting.budget, int) and setting.budget < loading_bytes),
        minimum_bytes=max(minimum_bytes, least_bytes),
        unsplit_minimum_bytes=max(whole.minimum_bytes, least_bytes),
        accumulate=settings.accumulate,
        steps=job.steps if settings.data else None,
        curve=list(curve.items()),
        alternatives=sorted(alternatives, key=lambda other: other.step_seconds),
        disk_trouble=_disk_trouble(setting, plan),
        step_seconds=step_seconds,
        read_bytes=plan.read_bytes * settings.accumulate + closing.read_bytes,
        written_bytes=plan.written_bytes * settings.accumulate + closing.written_bytes,
    )


def _setting(model: Any, settings: Settings) -> Setting:
    setting = make_setting(
        make_optimizer(model, settings)[0],
        budget=settings.budget,
        clip_norm=settings.clip_norm or None,
        exact=settings.exact,
        scratch=settings.scratch,
    )
    return replace(setting, forecast_bytes=min(_MOST_BYTES, available_budget()))


class _Variations:
    """Compares other settings with the job's own, on a twin of its model.

    At the minimum only one operation is in memory, so that does not depend on the depth.
    """

    def __init__(self, job: Job, whole: Outlook) -> None:
        self._job, self._whole = job, whole
        self._twin = make_twin(job.model, job.without_weights)
        self._own = self._measure(job.settings, job.batch_size, job.lengths[-1])

    def vary(self, settings: Settings, rows: int, length: int) -> tuple[int, float]:
        """The minimum, and the time as a share of the job's."""
        nbytes, seconds = self._measure(settings, rows, length)
        minimum_bytes = round_up(self._whole.minimum_bytes + nbytes - self._own[0], MIB)
        return minimum_bytes, seconds / self._own[1]

    def _measure(self, settings: Settings, rows: int, length: int) -> tuple[int, float]:
        model, update = self._twin.model, settings.accumulate == 1 and rows == self._job.batch_size
        setting = _setting(model, replace(settings, budget=None))
        found = outlook(model, loss_function(settings), setting, blank_batch(rows, length), update)
        return found.minimum_bytes - found.held_bytes, self._twin.full_seconds(found.plan)


def _divided(job: Job, setting: Setting, length: int) -> Plan | None:
    divider = Divider(Repertoire(job.model, loss_function(job.settings), setting), split_batch)
    try:
        batch = blank_batch(job.batch_size, length)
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
