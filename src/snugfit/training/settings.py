"""What a training job is asked to do. Every default is here."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from snugfit.data.column_detection import Columns
from snugfit.data.field_detection import Fields
from snugfit.data.formats.files import ReadOptions
from snugfit.errors import UsageError
from snugfit.graph.quantized_layout import check_bits
from snugfit.names import TEXT_LABELLING, WRITING, StrategyName, TaskName, spoken
from snugfit.paths import CHECKPOINTS_KEPT
from snugfit.sizes import MIB, Limit, parse_size

Precision = Literal["float32", "bfloat16", "float16"]
Schedule = Literal["cosine", "linear", "constant"]

LORA_RANK = 8
LORA_RATE = 2e-4
FULL_RATE = 2e-5
# T5 was trained with Adafactor, which leaves large weights.
_EXCHANGE_LORA_RATE, _EXCHANGE_RATE = 1e-3, 1e-4
BATCH_SIZES = {
    "generation": 4,
    "sequence-to-sequence": 8,
    **dict.fromkeys(TEXT_LABELLING, 32),
    "image-classification": 16,
}
CLASSIFIER_EPOCHS, LABEL_SMOOTHING = 3, 0.1
# For a transformer of this width. A wider one takes smaller steps.
_NARROW = 384
_CLASSIFIER_RATE, _CLASSIFIER_LORA_RATE, _HEAD_RATE = 2e-4, 1e-3, 1e-2
# Under batch norms a weight's size does not matter, so pretraining lets it grow.
_CONVOLUTION_RATE = 2e-3
HOLDOUT_SHARE, MOST_HELD_OUT = 0.1, 500
MAX_LENGTH = 512
"""For a classifier, for windows of plain text, and where there are no rows to go by."""
OMITTABLE = ("reasoning", "tools")
WARMUP_SHARE = 0.05
NEW_TOKENS = 256
BANDWIDTH = "1Gbit"
# By default a run is evaluated at most this often, and trains on at least so many times as many
# examples in between, which keeps evaluation under about a fifth of its time.
_EVALUATIONS, _TRAINED_FOR_EACH_EVALUATED = 10, 2

_ONE_LABEL = ("text-classification", "image-classification")
_FOR_SOME_TASKS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["prompt_field", "answer_field", "messages_field"], WRITING),
    **dict.fromkeys(["pair_field", "label_field"], TEXT_LABELLING),
    "text_field": ("generation", *TEXT_LABELLING),
    **dict.fromkeys(["pack", "chat_template", "template_option", "omit"], ("generation",)),
    "max_length": (*WRITING, *TEXT_LABELLING),
    "image_size": ("image-classification",),
    "holdout": (*TEXT_LABELLING, "image-classification"),
    "labels": (*_ONE_LABEL, "multi-label-classification"),
    "label_smoothing": _ONE_LABEL,
}


def parse_budget(budget: str | None, option: str = "--budget") -> Limit | None:
    if budget is None:
        return None
    nbytes = parse_size(budget)
    if budget.strip().isdigit() and nbytes != "min" and nbytes < MIB:
        raise UsageError(f"{option} {nbytes} is {nbytes} bytes. Did you mean {nbytes}MiB?")
    return nbytes


def budget_in_bytes(budget: str | None) -> int | None:
    """None unless the budget is a size."""
    return limit if isinstance(limit := parse_budget(budget), int) else None


def fitted_length(asked: int | None, longest_input: int | None, model: str) -> int:
    if asked and longest_input and asked > longest_input:
        raise UsageError(
            f"--max-length {asked} is more than {model} can take. Use at most {longest_input}."
        )
    return asked or min(MAX_LENGTH, longest_input or MAX_LENGTH)


@dataclass(frozen=True, kw_only=True)
class Opening:
    """How any command opens a model and reads its data."""

    model: str
    device: str | None = None
    budget: str | None = None
    host_budget: str | None = None
    base: str | None = None
    threads: int | None = None
    scratch: Path | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    skip_bad_rows: bool = False
    prompt_field: str | None = None
    answer_field: str | None = None
    messages_field: str | None = None
    text_field: str | None = None
    pair_field: str | None = None
    label_field: str | None = None
    chat_template: str | None = None
    template_option: tuple[str, ...] = ()
    omit: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if unknown := [part for part in self.omit if part not in OMITTABLE]:
            raise UsageError(f"--omit takes {' and '.join(OMITTABLE)}, not {unknown[0]!r}.")
        parse_budget(self.budget)
        parse_budget(self.host_budget, "--host-budget")
        _ = self.reading

    @property
    def is_on_gpu(self) -> bool:
        """Once the device is settled."""
        return self.device not in (None, "cpu")

    @property
    def process_budget(self) -> str | None:
        """For the work that is always the host's, such as reading the data."""
        return self.host_budget if self.is_on_gpu else self.budget

    @property
    def fields(self) -> Fields:
        return Fields(self.prompt_field, self.answer_field, self.text_field, self.messages_field)

    @property
    def columns(self) -> Columns:
        return Columns(self.text_field, self.pair_field, self.label_field)

    @property
    def reading(self) -> ReadOptions:
        names = (*self.columns.names, *filter(None, vars(self.fields).values()))
        given = (self.encoding, self.separator, self.sheet, self.skip_bad_rows)
        return ReadOptions(*given, names, self.scratch)

    def require_suits(self, task: TaskName) -> None:
        for name, tasks in _FOR_SOME_TASKS.items():
            if getattr(self, name, None) not in (None, (), False) and task not in tasks:
                advice = ", or name another --task" * isinstance(self, Settings)
                raise UsageError(
                    f"--{name.replace('_', '-')} has no meaning in {spoken(task)}. "
                    f"Leave it out{advice}."
                )


@dataclass(frozen=True, kw_only=True)
class Trial(Opening):
    """How a model is run, to evaluate it or to ask it something."""

    best: bool = False
    precision: Precision | None = None


@dataclass(frozen=True, kw_only=True)
class Settings(Opening):
    """A field that is None is filled in once the model and the data are known.

    A job that is only planned needs no `data` and no `out`.
    """

    data: Path | None = None
    out: Path | None = None
    lora: int | None = None
    full: bool = False
    quantize: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: tuple[str, ...] = ()
    task: TaskName | None = None
    strategy: StrategyName | None = None
    freeze: tuple[str, ...] = ()
    layer_decay: float | None = None
    adapt_norms: bool = False
    cache: bool = True
    monitor_every: int | None = None
    batch_size: int | None = None
    accumulate: int = 1
    max_length: int | None = None
    steps: int | None = None
    epochs: float | None = None
    max_minutes: float | None = None
    save_every: int | None = None
    save_minutes: float = 10.0
    keep: int = CHECKPOINTS_KEPT
    eval: Path | None = None
    eval_every: int | None = None
    eval_limit: int | None = None
    holdout: float | None = None
    lr: float | None = None
    head_lr: float | None = None
    label_smoothing: float | None = None
    warmup_steps: int | None = None
    schedule: Schedule = "cosine"
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    seed: int = 0
    precision: Precision = "float32"
    exact: bool = False
    pack: bool = False
    labels: tuple[str, ...] = ()
    image_size: int | None = None
    worker_timeout: float = 600.0
    adapts_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and not 1 < len({*self.labels}) == len(self.labels):
            raise UsageError("--labels must list two or more classes, each once.")
        if self.eval is not None and self.holdout:
            raise UsageError("Give --eval or --holdout, not both.")
        if self.layer_decay is not None and self.strategy != "decay":
            raise UsageError("--layer-decay is for --strategy decay. Add that, or leave it out.")
        if self.strategy == "auto" and self.monitor_every is not None:
            raise UsageError("--strategy auto takes its own statistics. Leave out --monitor-every.")
        if self.full and self.has_lora_options:
            raise UsageError("--full trains every weight, so it cannot go with --lora options.")
        if self.quantize is not None:
            check_bits(self.quantize, "--quantize")
            if self.full:
                raise UsageError("--quantize is for frozen weights, and --full leaves none.")
        if self.steps is not None and self.epochs is not None:
            raise UsageError("Give --steps or --epochs, not both.")
        positive = ("lora", "lora_alpha", "batch_size", "accumulate", "steps", "epochs", "lr")
        intervals = ("max_minutes", "save_every", "save_minutes", "eval_every")
        for name in (
            *positive,
            *intervals,
            "keep",
            "eval_limit",
            "threads",
            "head_lr",
            "image_size",
            "worker_timeout",
        ):
            self._require(name, 0, math.inf, "above 0", low_allowed=False)
        for name in ("warmup_steps", "weight_decay", "clip_norm", "monitor_every"):
            self._require(name, 0, math.inf, "0 or more")
        self._require("seed", 0, 2**63, "from 0 to 2^63 - 1")
        self._require("max_length", 2, math.inf, "at least 2")
        for name in ("lora_dropout", "holdout", "label_smoothing"):
            self._require(name, 0, 1, "at least 0 and below 1")
        self._require("layer_decay", 0, 1, "above 0 and below 1", low_allowed=False)

    @property
    def has_lora_options(self) -> bool:
        given = (self.lora, self.lora_alpha, self.lora_dropout or None, self.lora_targets or None)
        return any(option is not None for option in given)

    def _require(
        self, name: str, low: float, high: float, text: str, low_allowed: bool = True
    ) -> None:
        given = getattr(self, name)
        if given is not None and not (low < given < high or (low_allowed and given == low)):
            raise UsageError(f"--{name.replace('_', '-')} must be {text}, not {given}.")

    def for_model(
        self, longest_input: int | None, width: int | None, has_adapter: bool, is_quantized: bool
    ) -> "Settings":
        """Once the task is known. A model with batch norms has no `width`."""
        assert self.task
        self._require_suits_task()
        if has_adapter and self.full:
            raise UsageError(
                f"{self.model} is an adapter. To train every weight, first make a whole model of "
                "it with `snugfit export --format merged`."
            )
        if has_adapter and self.has_lora_options:
            raise UsageError(
                f"{self.model} has an adapter of its own. Leave out the --lora options."
            )
        sees = self.task == "image-classification"
        must_adapt = has_adapter or is_quantized or self.quantize or self.has_lora_options
        full = self.full or (not must_adapt and (sees or self.strategy is not None))
        if self.adapt_norms and not full:
            raise UsageError("An adapter cannot hold what --adapt-norms changes. Add --full.")
        rank = None if full or has_adapter else self.lora or LORA_RANK
        lr, head_lr = _rates(self.task, full, width)
        smoothing = LABEL_SMOOTHING if self.task in _ONE_LABEL else None
        # For a model that writes, the default depends on the data.
        is_open = sees or (self.task in WRITING and not self.max_length)
        return replace(
            self,
            max_length=None
            if is_open
            else fitted_length(self.max_length, longest_input, self.model),
            batch_size=self.batch_size or BATCH_SIZES[self.task],
            full=full,
            lora=rank,
            lora_alpha=self.lora_alpha or (rank and 2 * rank),
            lr=self.lr or lr,
            head_lr=self.head_lr or head_lr,
            label_smoothing=smoothing if self.label_smoothing is None else self.label_smoothing,
        )

    def _require_suits_task(self) -> None:
        assert self.task
        self.require_suits(self.task)
        is_evaluated = self.eval is not None or (self.task not in WRITING and self.holdout != 0)
        if not is_evaluated and (self.eval_every is not None or self.eval_limit is not None):
            raise UsageError(
                "--eval-every and --eval-limit need a file to evaluate on: --eval DATA."
            )

    def for_data(self, steps_per_epoch: int, eval_examples: int) -> "Settings":
        assert self.batch_size
        classifies = self.task not in WRITING
        epochs = self.epochs or (CLASSIFIER_EPOCHS if classifies else 1)
        steps = self.steps or math.ceil(round(epochs * steps_per_epoch, 9)) or 1
        warmup = round(steps * WARMUP_SHARE) if self.warmup_steps is None else self.warmup_steps
        between = _TRAINED_FOR_EACH_EVALUATED * eval_examples / (self.batch_size * self.accumulate)
        between = max(between, steps_per_epoch * classifies)
        every = self.eval_every or math.ceil(max(steps / _EVALUATIONS, between))
        return replace(
            self,
            steps=steps,
            epochs=None,
            warmup_steps=warmup,
            eval_every=every if eval_examples else None,
        )


def _rates(task: TaskName, full: bool, width: int | None) -> tuple[float, float | None]:
    """The backbone's, and the head's if it has its own."""
    if task == "generation":
        return FULL_RATE if full else LORA_RATE, None
    if task == "sequence-to-sequence":
        return _EXCHANGE_RATE if full else _EXCHANGE_LORA_RATE, None
    scale = min(_NARROW / width, 1) if width else 1
    rate = _CLASSIFIER_RATE * scale**2 if width else _CONVOLUTION_RATE
    rates = (rate if full else _CLASSIFIER_LORA_RATE * scale, _HEAD_RATE * scale)
    return float(f"{rates[0]:.2g}"), float(f"{rates[1]:.2g}")
