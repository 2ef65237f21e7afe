"""Plans a command's work before it starts, so that a budget is refused now or never."""

from collections.abc import Callable

from snugfit.distributed.process_group import Workers
from snugfit.errors import BudgetError, without_traceback
from snugfit.planner.plan import Plan
from snugfit.sizes import MIB
from snugfit.step.train_step import TrainStep
from snugfit.training.evaluation import Evaluator
from snugfit.training.job import Job
from snugfit.training.packing_check import require_isolation
from snugfit.training.refusals import refusing

# What one more planned length may add to the process: its graph, its plan and its kernels.
_LENGTH_BYTES = 40 * MIB


def fit(
    job: Job, step: TrainStep, may_cut_lengths: bool, say: Callable[[str], None], workers: Workers
) -> tuple[Plan, Evaluator | None]:
    """Plans the longest batch, for if that fits then all do."""
    settings, longest = job.settings, job.lengths[-1]
    update, refusals = settings.accumulate == 1, list[BudgetError]()
    say(f"Planning for batches of {job.largest_batch()}...")
    lever = f"--batch-size or {'--image-size' if job.has_images else '--max-length'}"
    with refusing(settings.budget, lever, job.device), job.at_its_heaviest():
        if settings.pack:
            _attempt(lambda: require_isolation(job), refusals)
        # Evaluation is planned first, since its plans take memory that training must leave.
        evaluator = spare = job.evaluator(settings.budget, workers)
        if (
            evaluator
            and not _attempt(evaluator.plan, refusals)
            and (spare := job.evaluator(None, workers))
        ):
            spare.plan()
        batch = job.examples.blank(job.shard_size, longest)
        _attempt(lambda: step.plan(batch, update=update), refusals)
        if evaluator:
            _attempt(evaluator.plan, refusals)
        if refusals:
            raise max(refusals, key=lambda error: error.minimum_bytes)
        plan = step.plan(batch, update=update)
    say(str(plan.update_of(settings.accumulate)))
    if (
        may_cut_lengths
        and settings.budget
        and not settings.is_on_gpu
        and (room := _affordable_lengths(plan)) < len(job.lengths)
    ):
        say(f"The budget has room to plan {room} of {len(job.lengths)} batch lengths.")
        job.lengths = job.choose_lengths(room)
    return plan, evaluator


def _attempt(plan: Callable[[], object], refusals: list[BudgetError]) -> bool:
    try:
        plan()
    except BudgetError as error:
        refusals.append(without_traceback(error))
        return False
    return True


def _affordable_lengths(plan: Plan) -> int:
    """Other plans may take what is free, and what the longest can give up at little cost."""
    if plan.budget_bytes is None:
        return 1
    values, used_bytes = plan.graph.values, plan.arena_bytes + plan.kept_bytes
    # With spills, a step can get by on little more than its largest operation.
    largest_bytes = max(sum(values[v].nbytes for v in step.offsets) for step in plan.steps)
    yielded_bytes = max(used_bytes - plan.recipe.floor_bytes, used_bytes // 2 - largest_bytes, 0)
    return 1 + (yielded_bytes + plan.budget_bytes - plan.peak_bytes) // _LENGTH_BYTES
