"""What a run says as it begins to train, and as it ends."""

import time
from collections.abc import Sequence
from pathlib import Path

from snugfit import system
from snugfit.sizes import counted, format_wait
from snugfit.tasks.load import how_to_open
from snugfit.training.job import Job

_LENGTHS_LISTED = 4
_CLOCK_SECONDS, _DAY_SECONDS = 120, 20 * 3600


def opening(job: Job, seconds: float | None) -> str:
    """`seconds` is the predicted time of the steps that are left."""
    chosen, name = job.hyperparameters, job.options.optimizer
    epochs = job.steps / job.steps_per_epoch
    share = f"{epochs:.1%} of the data" if epochs < 1 else f"{epochs:.1f} epochs"
    share = counted(int(epochs), "epoch") if epochs.is_integer() else share
    head = f" ({chosen.head_lr:g} for the head)" if chosen.head_lr else ""
    by = "" if name == "adamw" else f" by {name}"
    text = (
        f"Training for {counted(job.steps, 'step')} ({share}){by} at a learning rate of "
        f"{chosen.lr:g}{head}{_layout_of(job) if job.options.verbose else ''}."
    )
    return f"{text} {_ending_of(job, seconds)}" if seconds else text


def _ending_of(job: Job, seconds: float) -> str:
    options = job.options
    seconds = min(seconds, 60 * options.max_minutes) if options.max_minutes else seconds
    may_be_less = options.early_stopping or options.strategy in ("gradual", "auto")
    form = "%H:%M" if seconds < _DAY_SECONDS else "%H:%M on %d %b"
    clock = time.strftime(f", at {form}", time.localtime(time.time() + seconds))
    return (
        f"It should end in about {format_wait(seconds)}{clock if seconds > _CLOCK_SECONDS else ''}"
        f"{', or sooner' if may_be_less else ''}."
    )


def _layout_of(job: Job) -> str:
    unit = job.task.length_unit
    if job.unpadded:
        return ", with the examples end to end"
    if unit != "token":
        return f", in batches of like lengths, up to {job.lengths[-1]} {unit}s"
    if job.shares_trace and len(job.lengths) > _LENGTHS_LISTED:
        kind = "of like lengths" if job.order.groups else "padded to their longest example"
        return f", in batches {kind}, from {job.lengths[0]} to {job.lengths[-1]} tokens"
    listed = " or ".join(map(str, job.lengths))
    return f", padding to {listed} tokens" if job.task.has_tokens else ""


def reached(job: Job, done: int, seconds: float, peaks: Sequence[str], goes_on: bool) -> str:
    """`peaks` has each worker's."""
    peak = peaks[0] + "".join(f", and {own} on worker {r}" for r, own in enumerate(peaks[1:], 1))
    text = f"Reached step {done:,} of {job.steps:,} in {seconds:.0f} s, at a peak of {peak}."
    return f"{text} The same command goes on from here." if goes_on else text


def on_the_best(best: tuple[float, int], is_result: bool) -> str:
    loss, step = best
    use = "and is the result." if is_result else "Add --best to eval, predict or export to use it."
    return (
        f"Step {step:,} had the lowest evaluation loss, {loss:.4f}{',' if is_result else '.'} {use}"
    )


def on_no_gain(start_loss: float) -> str:
    return (
        f"Warning: no evaluation has beaten the loss from before training, {start_loss:.4f}. "
        "Train for longer, or try another --lr."
    )


def saved(job: Job, run: Path) -> str:
    is_whole, out = job.hyperparameters.full, str(run)
    command = "chat" if job.usage().get("layout") == "messages" else "predict"
    return (
        f"Saved the {'model' if is_whole else 'adapter'}. Try it with `snugfit {command} "
        f"{system.quoted(out)}`, or open it with\n"
        + how_to_open(out, job.task, job.reference.whole, is_whole)
    )
