"""Resolves the options whose defaults depend on the task, the model and the data."""

import math
from dataclasses import dataclass

from snugfit.errors import UsageError
from snugfit.models import model_files
from snugfit.options.model_and_data import Precision
from snugfit.options.training import (
    LORA_RANK,
    MOST_SGD_RATE,
    SGD_RATE_FACTOR,
    WARMUP_SHARE,
    TrainOptions,
)
from snugfit.tasks.base import Task, TaskData, TrainingRequest

# By default a run is evaluated at most this often, and trains on at least so many times as many
# examples in between, which keeps evaluation under about a fifth of its time.
_EVALUATIONS, _TRAINED_FOR_EACH_EVALUATED = 10, 2


@dataclass(frozen=True)
class Hyperparameters:
    """With neither `full` nor `lora`, the model's own adapter is trained further.

    A new adapter `adapts_head` if the model has never learned to write some of the data's tokens.
    It `spares_towers` for pictures and sound, unless it is that of a run which began on them too.
    """

    full: bool
    lora: int | None
    lora_alpha: float | None
    lr: float
    head_lr: float | None
    label_smoothing: float | None
    batch_size: int
    precision: Precision
    adapts_head: bool = False
    spares_towers: bool = True


@dataclass(frozen=True)
class Duration:
    steps: int
    warmup_steps: int
    eval_every: int | None


def hyperparameters_for(
    task: type[Task], request: TrainingRequest, precision: Precision
) -> Hyperparameters:
    """Raises `UsageError` if the options do not suit the task or the model."""
    options, reference = request.options, request.reference
    is_quantized, has_adapter = model_files.is_quantized(reference.whole), bool(reference.adapter)
    if is_quantized and (options.full or options.quantize):
        raise UsageError(
            f"{reference.whole.name} is already quantized, so its weights stay as they are. Leave "
            f"out {'--full' if options.full else '--quantize'}, or start from the original model."
        )
    task.check_options(options)
    holds_out = task.holds_out if options.holdout is None else options.holdout
    is_evaluated = options.eval or holds_out or (request.needs_held_out and options.holdout is None)
    if not is_evaluated and (options.eval_every or options.eval_limit or options.samples):
        raise UsageError(
            "--eval-every, --eval-limit and --samples need a file to evaluate on: --eval DATA, or "
            "--holdout SHARE."
        )
    if has_adapter and options.full:
        raise UsageError(
            f"{options.model} is an adapter. To train every weight, first make a whole model of "
            "it with `snugfit export --format merged`."
        )
    if has_adapter and options.has_lora_options:
        raise UsageError(
            f"{options.model} has an adapter of its own. Leave out the options for a new one."
        )
    must_adapt = has_adapter or is_quantized or options.quantize or options.has_lora_options
    full = options.full or (not must_adapt and (task.trains_in_full or bool(options.strategy)))
    if options.adapt_norms and not full:
        raise UsageError("An adapter cannot hold what --adapt-norms changes. Add --full.")
    rank = None if full or has_adapter else options.lora or LORA_RANK
    lr, head_lr = task.learning_rates(full, model_files.width_of(request.config))
    if options.optimizer == "sgd":
        lr, head_lr = _for_sgd(lr), head_lr and _for_sgd(head_lr)
    smoothing = options.label_smoothing
    return Hyperparameters(
        full=full,
        lora=rank,
        lora_alpha=options.lora_alpha or (rank and 2 * rank),
        lr=options.lr or lr,
        head_lr=options.head_lr or head_lr,
        label_smoothing=task.label_smoothing if smoothing is None else smoothing,
        batch_size=options.batch_size or task.batch_size,
        precision=precision,
    )


def _for_sgd(rate: float) -> float:
    """Its steps are as long as the clipped gradient, and not as the rate for every weight."""
    return float(f"{min(SGD_RATE_FACTOR * rate, MOST_SGD_RATE):.2g}")


def duration_for(
    options: TrainOptions,
    data: TaskData,
    batch_size: int,
    steps_per_epoch: int,
    least_steps: int = 1,
) -> Duration:
    """A run whose length follows from its epochs takes at least `least_steps`."""
    epochs, held_out = options.epochs or data.task.epochs, len(data.held_out or ())
    steps = options.steps or max(math.ceil(round(epochs * steps_per_epoch, 9)), least_steps)
    warmup = round(steps * WARMUP_SHARE) if options.warmup_steps is None else options.warmup_steps
    trained = _TRAINED_FOR_EACH_EVALUATED * held_out * data.task.evaluation_cost
    between = trained / (batch_size * options.accumulate)
    if data.task.epochs > 1:
        between = max(between, steps_per_epoch)
    every = options.eval_every or math.ceil(max(steps / _EVALUATIONS, between))
    return Duration(steps, warmup, every if held_out else None)
