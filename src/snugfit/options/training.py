"""The options of `train`, which `plan` and `preview` take too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from snugfit.data import hub_datasets
from snugfit.data.dataset_files import DataFiles
from snugfit.errors import UsageError
from snugfit.graph.quantized_layout import check_bits
from snugfit.names import LAYER_DECAY, StrategyName
from snugfit.options.declaration import (
    LENGTH,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    SHARE,
    Range,
    Section,
    comma_separated,
    declarations,
    layer_names,
    option,
)
from snugfit.options.model_and_data import MAX_LENGTH, CommonOptions, Precision
from snugfit.paths import CHECKPOINTS_KEPT

Schedule = Literal["cosine", "linear", "constant"]
OptimizerName = Literal["adamw", "adamw-8bit", "adafactor", "muon", "sgd"]
PreferenceLoss = Literal["dpo", "orpo", "kto"]

LORA_RANK = 8
LORA_RATE, FULL_RATE = 2e-4, 2e-5
CLASSIFIER_EPOCHS, LABEL_SMOOTHING = 3, 0.1
HOLDOUT_SHARE, MOST_HELD_OUT = 0.1, 500
WARMUP_SHARE = 0.05
PREFERENCE_BETA, TEACHER_SHARE = 0.1, 0.5
SGD_RATE_FACTOR, MOST_SGD_RATE = 100, 0.05
TRACKERS = ("tensorboard", "wandb", "trackio")


_method = partial(option, section=Section.METHOD, fixed=True)
_optimization = partial(option, section=Section.OPTIMIZATION, fixed=True)
_data = partial(option, section=Section.DATA, fixed=True, by_task=True)
_saving = partial(option, section=Section.SAVING, range=POSITIVE)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(CommonOptions):
    """A job that is only planned needs no `data` and no `out`.

    `more_data` is mixed with the `data`. `as_given` has the options from before any was fetched.
    """

    data: Path | None = None
    more_data: tuple[Path, ...] = ()
    out: Path | None = None
    as_given: Mapping[str, Any] | None = field(default=None, compare=False)
    task: str | None = option(None, "What to train the model for.", Section.MODEL, shown="detected")
    quantize: int | None = option(
        None,
        "First quantize the base model to 2, 3, 4, 6 or 8 bits, calibrated on DATA.",
        Section.MODEL,
        metavar="BITS",
        fixed=True,
    )
    lora: int | None = _method(
        None, "Train a LoRA adapter of this rank.", shown=LORA_RANK, metavar="RANK", range=POSITIVE
    )
    lora_alpha: float | None = _method(
        None, "LoRA's alpha.", shown="twice the rank", range=POSITIVE
    )
    lora_dropout: float = _method(0.0, "LoRA's dropout.", range=SHARE)
    lora_targets: tuple[str, ...] = _method(
        (),
        "The layers to adapt, such as q_proj,v_proj, or all-linear,experts for a mixture.",
        shown="all-linear",
        metavar="NAMES",
        split=layer_names,
    )
    dora: bool = _method(False, "Use DoRA, which also learns the length of each row of a weight.")
    rslora: bool = _method(False, "Use rsLoRA, which divides alpha by the root of the rank.")
    train_whole: tuple[str, ...] = _method(
        (),
        "Modules to train whole beside the adapter, such as embed_tokens,lm_head or norm.",
        metavar="NAMES",
        split=comma_separated,
    )
    full: bool = _method(
        False,
        "Train the model's own weights, not an adapter. That is the default for images, and with "
        "a --strategy.",
    )
    train_towers: bool = _method(
        False, "Train a vision-language model's vision tower too.", by_task=True
    )
    loss: PreferenceLoss | None = _method(
        None, "The loss on preferences.", shown="dpo, or kto for unpaired rows", by_task=True
    )
    beta: float | None = _method(
        None, "That loss's beta.", shown=PREFERENCE_BETA, range=POSITIVE, by_task=True
    )
    teacher: str | None = option(
        None,
        "A model with the same vocabulary, whose predictions are learned too.",
        Section.METHOD,
        metavar="MODEL",
        by_task=True,
        per_worker=True,
    )
    teacher_share: float | None = _method(
        None,
        "The teacher's share of the loss. The rest is the data's own.",
        shown=TEACHER_SHARE,
        metavar="SHARE",
        range=Range("above 0 and at most 1", lambda x: 0 < x <= 1),
        by_task=True,
    )
    strategy: StrategyName | None = _method(
        None,
        "Which layers train: all; the head; all, at rates that fall with depth; more and more "
        "from the top; or those that their statistics and the held-out loss call for.",
        shown="fine-tune",
    )
    freeze: tuple[str, ...] = _method(
        (),
        "Layers never to train, such as embeddings,layer.[0-2].",
        repeats=True,
        metavar="NAMES",
        split=layer_names,
    )
    layer_decay: float | None = _method(
        None,
        "For --strategy decay, each level's learning rate as a share of the next one's.",
        shown=LAYER_DECAY,
        range=Range("above 0 and below 1", lambda x: 0 < x < 1),
    )
    adapt_norms: bool = _method(False, "Let frozen BatchNorm layers' statistics follow the data.")
    monitor_every: int | None = option(
        None,
        "The steps between samples of the layers' statistics; 0 for none.",
        Section.METHOD,
        shown="10, and 1 at first",
        range=NOT_NEGATIVE,
    )
    data_weights: tuple[str, ...] = option(
        (),
        "With several DATA, each one's share of the examples, such as 3,1.",
        Section.DATA,
        shown="each example once",
        metavar="NUMBERS",
        split=comma_separated,
        fixed=True,
    )
    max_length: int | None = _data(
        None,
        "Longer rows are cut to this many tokens.",
        shown=f"the model's context; for plain text and classifiers, {MAX_LENGTH}",
        range=LENGTH,
    )
    pack: bool = _data(False, "Fill rows with several examples, which do not see each other.")
    labels: tuple[str, ...] = _data(
        (), "All the classes, in order.", shown="the data's", metavar="NAMES", split=comma_separated
    )
    image_size: int | None = _data(
        None, "Resize images to this size.", shown="the model's", metavar="PIXELS", range=POSITIVE
    )
    split: str | None = option(
        None,
        "The data set's split to train on.",
        Section.DATA,
        shown="train",
        metavar="NAME",
        per_worker=True,
    )
    steps: int | None = _optimization(
        None, "Train for this many updates.", range=POSITIVE, fixed=False
    )
    epochs: float | None = _optimization(
        None,
        "Train for this many passes over the data.",
        shown=f"1; to classify, {CLASSIFIER_EPOCHS}",
        range=POSITIVE,
        fixed=False,
    )
    max_minutes: float | None = _optimization(
        None, "Stop and save after this many minutes.", range=POSITIVE, fixed=False
    )
    batch_size: int | None = _optimization(
        None,
        "The number of examples in a batch.",
        shown="4; 8 for an encoder-decoder or speech; 16 to classify images or tag words; 32 to "
        "classify or rank texts; 64 to embed",
        range=POSITIVE,
    )
    accumulate: int = _optimization(
        1,
        "The number of batches in an update.",
        flags=("--accumulate", "--gradient-accumulation-steps"),
        range=POSITIVE,
    )
    optimizer: OptimizerName = _optimization(
        "adamw", "The optimizer. The others keep less state than AdamW."
    )
    lr: float | None = _optimization(
        None,
        "The peak learning rate.",
        flags=("--lr", "--learning-rate"),
        shown=f"{LORA_RATE:g}, or {FULL_RATE:g} with --full; for other tasks, by the model; "
        f"for SGD, {SGD_RATE_FACTOR} times that, up to {MOST_SGD_RATE:g}",
        range=POSITIVE,
    )
    head_lr: float | None = _optimization(
        None, "The head's learning rate.", shown="--lr; to classify, by the model", range=POSITIVE
    )
    warmup_steps: int | None = _optimization(
        None,
        "The steps over which the learning rate rises.",
        shown=f"{WARMUP_SHARE:.0%} of them",
        range=NOT_NEGATIVE,
    )
    schedule: Schedule = _optimization("cosine", "How the learning rate falls after the warm-up.")
    weight_decay: float = _optimization(
        0.0, "The weight decay, on matrices only.", range=NOT_NEGATIVE
    )
    clip_norm: float = _optimization(
        1.0,
        "Clip gradients to this norm; 0 for never.",
        flags=("--clip-norm", "--max-grad-norm"),
        range=NOT_NEGATIVE,
    )
    label_smoothing: float | None = _optimization(
        None,
        "The share of a classifier's label to spread over all classes.",
        shown=LABEL_SMOOTHING,
        metavar="SHARE",
        range=SHARE,
        by_task=True,
    )
    seed: int = _optimization(0, "The seed of the shuffle, the adapter and dropout.", range=SEED)
    eval: Path | None = option(
        None, "Held-out data to evaluate on.", Section.SAVING, metavar="DATA", per_worker=True
    )
    eval_split: str | None = option(
        None,
        "The data set's split to evaluate on, or that of --eval.",
        Section.SAVING,
        metavar="NAME",
        per_worker=True,
    )
    eval_every: int | None = _saving(
        None,
        "The steps between evaluations. The last step has one too.",
        flags=("--eval-every", "--eval-steps"),
        shown="up to 10 in all",
    )
    eval_limit: int | None = _saving(
        None,
        "Evaluate on only so many examples: the first, or for a classifier evenly spaced ones.",
        shown="all",
    )
    holdout: float | None = option(
        None,
        "With no --eval, the share of the data to evaluate on.",
        Section.SAVING,
        shown=f"{HOLDOUT_SHARE:g}, up to {MOST_HELD_OUT} examples; to write with no teacher, 0",
        metavar="SHARE",
        range=SHARE,
        fixed=True,
    )
    early_stopping: int | None = _saving(
        None,
        "Stop after so many evaluations without a lower loss. The result is the best step.",
        shown="0, for never",
        metavar="N",
        range=NOT_NEGATIVE,
    )
    report_to: tuple[str, ...] = option(
        (),
        f"Also log the metrics to any of {', '.join(TRACKERS)}.",
        Section.SAVING,
        metavar="NAMES",
        split=comma_separated,
        repeats=True,
        per_worker=True,
    )
    samples: int | None = _saving(
        None,
        "Put so many held-out answers in the report, from before and after training.",
        metavar="N",
        by_task=True,
    )
    save_every: int | None = _saving(
        None, "Save a checkpoint after so many steps.", flags=("--save-every", "--save-steps")
    )
    save_minutes: float = _saving(10.0, "Save a checkpoint when this long has passed without one.")
    keep: int = _saving(
        CHECKPOINTS_KEPT,
        "The number of latest checkpoints to keep, beside the best.",
        flags=("--keep", "--save-total-limit"),
    )
    precision: Precision | None = option(
        None,
        "The 16-bit types are autocast, and float16 scales the loss. Weights stay float32.",
        Section.MACHINE,
        shown="bfloat16 if the hardware has it, or else float32",
        fixed=True,
    )
    exact: bool = option(
        False,
        "Match eager PyTorch bit for bit, in more time and memory.",
        Section.MACHINE,
        fixed=True,
    )
    cache: bool = option(
        True,
        "Keep the frozen first layers' outputs on disk between epochs.",
        Section.MACHINE,
        per_worker=True,
    )
    verbose: bool = option(
        False, "Also say what the compiler did to the step.", Section.MACHINE, per_worker=True
    )
    worker_timeout: float = option(
        600.0,
        "Under torchrun, give up on a worker that is silent this long.",
        Section.MACHINE,
        metavar="SECONDS",
        range=POSITIVE,
        per_worker=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and not 1 < len({*self.labels}) == len(self.labels):
            raise UsageError("--labels must list two or more classes, each once.")
        if (self.eval or self.eval_split) and self.holdout:
            raise UsageError("Give --eval or --holdout, not both.")
        if self.layer_decay is not None and self.strategy != "decay":
            raise UsageError("--layer-decay is for --strategy decay. Add that, or leave it out.")
        if self.strategy == "auto" and self.monitor_every is not None:
            raise UsageError("--strategy auto takes its own statistics. Leave out --monitor-every.")
        if self.teacher_share and not self.teacher:
            raise UsageError("--teacher-share needs a teacher. Add --teacher MODEL.")
        if self.full and self.has_lora_options:
            raise UsageError(
                "--full trains every weight, so it cannot go with an adapter's options."
            )
        if self.quantize is not None:
            check_bits(self.quantize, "--quantize")
            if self.full:
                raise UsageError("--quantize is for frozen weights, and --full leaves none.")
        if self.steps is not None and self.epochs is not None:
            raise UsageError("Give --steps or --epochs, not both.")
        if unknown := [name for name in self.report_to if name not in TRACKERS]:
            raise UsageError(f"--report-to takes {', '.join(TRACKERS)}, and not {unknown[0]!r}.")
        if self.early_stopping and self.holdout == 0 and not (self.eval or self.eval_split):
            raise UsageError("--early-stopping needs held-out data. Leave out --holdout 0.")
        _ = self.shares

    @property
    def sources(self) -> tuple[Path, ...]:
        """All the data to train on."""
        return (self.data, *self.more_data) if self.data else ()

    @property
    def shares(self) -> tuple[float, ...]:
        """The --data-weights, as shares of 1."""
        try:
            weights = [*map(float, self.data_weights)]
        except ValueError:
            weights = [math.nan]
        if weights and (len(weights) != len(self.sources) or not self.more_data):
            raise UsageError(
                "--data-weights needs several DATA, and a number for each, such as 3,1 for two."
            )
        if not all(map(POSITIVE.contains, (*weights, sum(weights) or 1))):
            raise UsageError(f"--data-weights must be above 0, not {','.join(self.data_weights)}.")
        return tuple(weight / sum(weights) for weight in weights)

    @property
    def needs_held_out(self) -> bool:
        return bool(self.early_stopping) or self.strategy == "auto"

    def suiting(self, data: DataFiles) -> Self:
        """Among several DATA, a field that is named is sought only in those that have it."""
        named = {n: getattr(self, n) for n, _, _ in declarations(self) if n.endswith("_field")}
        if not (self.more_data and any(named.values())):
            return self
        every = [DataFiles.at(path, self.reading) for path in self.sources]
        is_elsewhere = {
            option: not data.has_field(name) and any(other.has_field(name) for other in every)
            for option, name in named.items()
            if name
        }
        changes: dict[str, Any] = {option: None for option, drops in is_elsewhere.items() if drops}
        return replace(self, **changes)

    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults, as a job file has them."""
        if self.as_given is not None:
            return dict(self.as_given)
        own = {
            n: getattr(self, n) for n, usual, _ in declarations(self) if getattr(self, n) != usual
        }
        data = list(self.sources) if self.more_data else self.data
        return {"model": self.model, "data": data, "out": self.out} | own

    @property
    def has_lora_options(self) -> bool:
        usual = (self.lora, self.lora_alpha, self.lora_dropout, self.lora_targets)
        return any((*usual, self.dora, self.rslora, self.train_whole))

    def with_local_data(self) -> Self:
        """Fetches the data if it is a Hugging Face data set, and checks it."""
        held_out = self.eval or (self.data if self.eval_split else None)
        named = filter(None, (*self.sources, held_out))
        if self.dataset_config and not any(map(hub_datasets.is_name, named)):
            raise UsageError("--dataset-config is for a Hugging Face data set, and none is named.")
        for path in self.more_data:
            if len(path.parts) == 1 and hub_datasets.is_name(path):
                raise UsageError(
                    f"The data file {path} does not exist. A further data set needs its whole "
                    "name, OWNER/NAME, and an option's list has commas and no spaces."
                )
        # Beside a data set, --split does not concern a file.
        splits = [self.split if hub_datasets.is_name(path) else None for path in self.sources]
        splits = splits if any(splits) else [self.split] * len(splits)
        local = [
            self.local_data(path, split, hub_datasets.TRAINING)
            for path, split in zip(self.sources, splits, strict=True)
        ]
        if len({path.resolve() for path in local}) < len(local):
            raise UsageError("The same DATA is given twice. To repeat it, use --data-weights.")
        return replace(
            self,
            as_given=self.given(),
            data=next(iter(local), None),
            more_data=tuple(local[1:]),
            eval=held_out and self.local_data(held_out, self.eval_split, hub_datasets.HELD_OUT),
        )
