"""Plans a job, runs its steps, and saves the result, however it ends."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch

from snugfit import __version__
from snugfit.data.batches import Batch, blank_batch, choose_lengths, split_batch
from snugfit.errors import BudgetError, NonFiniteError, SnugfitError, UsageError
from snugfit.planner.plan import Plan
from snugfit.runtime import system
from snugfit.sizes import MIB, counted, format_size, parse_size, round_up
from snugfit.step.signals import uninterrupted
from snugfit.step.train_step import TrainStep
from snugfit.training.job import LOADING_MARGIN_BYTES, Job, loss_function, prepare
from snugfit.training.optimization import make_optimizer
from snugfit.training.run_folder import RunFolder
from snugfit.training.settings import Settings

# What one more planned length may add to the process: its graph, its plan and its kernels.
_LENGTH_BYTES = 40 * MIB


@dataclass(frozen=True)
class Metrics:
    """One line of `metrics.jsonl`."""

    step: int
    loss: float
    step_seconds: float
    peak_bytes: int
    learning_rate: float
    tokens: int


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def progress(self, metrics: Metrics, steps: int, budget_bytes: int | None) -> None: ...


def train(settings: Settings, reporter: Reporter) -> None:
    job = prepare(settings, reporter.say)
    settings = job.settings
    assert settings.out
    optimizer, scheduler = make_optimizer(job.model, settings)
    step = TrainStep(
        job.model,
        optimizer,
        budget=settings.budget,
        loss_fn=loss_function(settings),
        clip_norm=settings.clip_norm or None,
        exact=settings.exact,
        split=split_batch,
        scratch=settings.scratch,
    )
    plan = _plan_longest(job, step, reporter.say)
    folder = RunFolder(settings.out, _record(job), job.trained_bytes())
    done, start = 0, time.monotonic()
    try:
        for update in job.order.updates(job.steps):
            batches = job.weighted_batches(update)
            _plan_new_lengths(step, batches)
            with uninterrupted():
                measured = _update(step, batches)
                done += 1
                rate = float(scheduler.get_last_lr()[0])
                metrics = Metrics(done, *measured, rate, job.token_count(update))
                scheduler.step()
                folder.log(asdict(metrics))
            reporter.progress(metrics, job.steps, plan.budget_bytes)
            if settings.max_minutes and time.monotonic() - start > 60 * settings.max_minutes:
                reporter.say(f"Reached --max-minutes {settings.max_minutes:g}.")
                break
    except NonFiniteError as error:
        raise NonFiniteError(_not_finite(error, done, settings)) from error
    except SnugfitError as error:
        raise UsageError(f"Step {done + 1}: {error}") from error
    except (KeyboardInterrupt, SystemExit):
        reporter.say("Interrupted.")
        raise
    finally:
        with uninterrupted():
            if done:
                optimizer.zero_grad()
                optimizer.state.clear()
                step.release()
                folder.save(job.save)
                reporter.say(_closing_words(job, done, time.monotonic() - start, plan))
            else:
                folder.discard()


def _not_finite(error: NonFiniteError, done: int, settings: Settings) -> str:
    finding = f"Step {done + 1}: {str(error).partition(',')[0]}."
    if not done:
        return f"{finding} Nothing has been trained, so check the model's weights and --precision."
    return (
        f"{finding} The weights of step {done} were saved, but may have diverged already. "
        f"Try again with an --lr below {settings.lr:g}."
    )


def _plan_longest(job: Job, step: TrainStep, say: Callable[[str], None]) -> Plan:
    """If the longest batch fits then all do, so a budget is refused now or never."""
    settings, longest = job.settings, job.lengths[-1]
    say(f"Planning for batches of {job.batch_size} x {longest} tokens...")
    loading_bytes = system.high_water_bytes()
    advice = "Try --budget {}MiB, or a smaller --batch-size or --max-length."
    try:
        plan = step.plan(blank_batch(job.batch_size, longest), update=settings.accumulate == 1)
    except BudgetError as error:
        minimum = max(error.minimum_bytes, round_up(loading_bytes + LOADING_MARGIN_BYTES, MIB))
        reasons = str(error).rpartition("\n")[0]
        raise BudgetError(f"{reasons}\n{advice.format(minimum // MIB)}", minimum) from None
    budget = parse_size(settings.budget) if settings.budget else None
    if isinstance(budget, int) and loading_bytes > budget:
        minimum = round_up(loading_bytes + LOADING_MARGIN_BYTES, MIB)
        raise BudgetError(
            f"A budget of {format_size(budget)} is too small: loading the model and the data took "
            f"{format_size(loading_bytes)}.\nTry --budget {minimum // MIB}MiB.",
            minimum,
        )
    say(str(plan.update_of(settings.accumulate)))
    if budget is not None and (affordable := _affordable_lengths(plan)) < len(job.lengths):
        say(f"The budget has room to plan {affordable} of {len(job.lengths)} batch lengths.")
        job.lengths = choose_lengths(job.examples, job.order, job.steps, longest, affordable)
    epochs = job.steps / job.order.steps_per_epoch
    share = f"{epochs:.1%} of the data" if epochs <= 1 else f"{epochs:.1f} epochs"
    say(
        f"Training for {counted(job.steps, 'step')} ({share}) at a learning rate of "
        f"{settings.lr:g}, padding to {' or '.join(map(str, job.lengths))} tokens."
    )
    return plan


def _affordable_lengths(plan: Plan) -> int:
    """Other plans may take what is free, and what the longest can give up at little cost."""
    if plan.budget_bytes is None:
        return 1
    values, used_bytes = plan.graph.values, plan.arena_bytes + plan.kept_bytes
    # With spills, a step can get by on little more than its largest operation.
    largest_bytes = max(sum(values[v].nbytes for v in step.offsets) for step in plan.steps)
    yielded_bytes = max(used_bytes - plan.recipe.floor_bytes, used_bytes // 2 - largest_bytes, 0)
    return 1 + (yielded_bytes + plan.budget_bytes - plan.peak_bytes) // _LENGTH_BYTES


def _plan_new_lengths(step: TrainStep, batches: list[tuple[Batch, float]]) -> None:
    """Planning is done apart from the step, so that it is not timed and can be interrupted."""
    for batch in {batch["input_ids"].shape: batch for batch, _ in batches}.values():
        step.plan(batch, update=len(batches) == 1)


def _update(step: TrainStep, batches: list[tuple[Batch, float]]) -> tuple[float, float, int]:
    """Returns the loss, the seconds taken and the peak in bytes."""
    start, loss, peak_bytes = time.perf_counter(), 0.0, 0
    for index, (batch, weight) in enumerate(batches, start=1):
        loss += weight * step(batch, update=index == len(batches), weight=weight).item()
        peak_bytes = max(peak_bytes, step.peak_bytes)
    return loss, time.perf_counter() - start, peak_bytes


def _record(job: Job) -> dict[str, Any]:
    return {
        "settings": asdict(job.settings),
        "lengths": job.lengths,
        "snugfit": __version__,
        "torch": torch.__version__,
        "processor": system.processor_name(),
        "threads": torch.get_num_threads(),
    }


def _closing_words(job: Job, done: int, seconds: float, plan: Plan) -> str:
    budget = f" of {format_size(plan.budget_bytes)}" if plan.budget_bytes else ""
    what, opener = "adapter", "peft.AutoPeftModelForCausalLM"
    if job.settings.full:
        what, opener = "model", "transformers.AutoModelForCausalLM"
    return (
        f"Trained {done:,} of {counted(job.steps, 'step')} in {seconds:.0f} s, at a peak of "
        f"{format_size(system.high_water_bytes())}{budget}. Saved the {what}; open it with\n"
        f"  {opener}.from_pretrained({str(job.settings.out)!r}, dtype='float32')"
    )
