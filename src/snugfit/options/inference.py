"""The options of `eval`, `predict` and `quantize`, which run a model without training it."""

from dataclasses import dataclass
from pathlib import Path

from snugfit.errors import UsageError
from snugfit.graph.quantized_layout import check_bits
from snugfit.options.declaration import (
    LENGTH,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    Range,
    Section,
    layer_names,
    option,
)
from snugfit.options.model_and_data import MAX_LENGTH, CommonOptions, Precision

THRESHOLD = 0.5
CHAT_LENGTH = 4096
CHAT_OPTIONS = frozenset(
    {"budget", "device", "host_budget", "threads", "scratch", "skip_doctor", "precision"}
    | {"revision", "base", "trust_remote_code", "best", "chat_template", "template_option"}
    | {"max_new_tokens", "max_length", "temperature", "top_p", "top_k", "seed", "system"}
)


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(CommonOptions):
    best: bool = option(
        False, "Use a run's step of lowest evaluation loss, not its last.", Section.MODEL
    )
    precision: Precision | None = option(
        None, "The 16-bit types are autocast.", Section.MACHINE, shown="the run's, or float32"
    )
    image_size: int | None = option(
        None,
        "Resize images to this size.",
        Section.DATA,
        shown="the model's",
        metavar="PIXELS",
        range=POSITIVE,
        by_task=True,
    )


@dataclass(frozen=True, kw_only=True)
class EvalOptions(InferenceOptions):
    data: Path
    max_length: int | None = option(
        None,
        "Longer rows are cut to this many tokens.",
        shown="the run's, or as for train",
        range=LENGTH,
    )
    limit: int | None = option(None, "Use only so many examples.", shown="all", range=POSITIVE)
    generate: bool = option(
        False, "Also generate each answer, and compare it with the data's.", by_task=True
    )
    max_new_tokens: int | None = option(
        None,
        "The most tokens in such an answer.",
        shown="twice as many as in the data's longest",
        range=POSITIVE,
    )
    split: str | None = option(
        None,
        "The data set's split to use.",
        Section.DATA,
        shown="validation or test",
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(InferenceOptions):
    inputs: tuple[str, ...] = ()
    file: Path | None = option(
        None, "A file with an input on each line, or with rows as for train.", metavar="FILE"
    )
    max_new_tokens: int = option(
        256,
        "The most tokens in an answer.",
        flags=("--max-new-tokens", "--max-tokens"),
        range=POSITIVE,
    )
    temperature: float = option(
        0.0,
        "The temperature of sampling; 0 takes the likeliest token.",
        range=NOT_NEGATIVE,
        by_task=True,
    )
    top_p: float = option(
        1.0,
        "Sample from the likeliest tokens, up to this share.",
        range=Range("above 0 and at most 1", lambda x: 0 < x <= 1),
    )
    top_k: int | None = option(
        None, "Sample from so many tokens, or show so many labels.", range=POSITIVE, by_task=True
    )
    seed: int | None = option(None, "The seed of sampling.", shown="random", range=SEED)
    system: str | None = option(None, "A system prompt.", metavar="TEXT", by_task=True)
    chat: bool | None = option(
        None,
        "Use the chat template, or continue the text.",
        flags=("--chat/--raw",),
        shown="as trained",
        by_task=True,
    )
    threshold: float | None = option(
        None,
        "With several labels, the least probability of each.",
        shown=THRESHOLD,
        range=Range("from 0 to 1", lambda x: 0 <= x <= 1),
        by_task=True,
    )
    pair: str | None = option(
        None, "The second text, for a classifier of pairs.", metavar="TEXT", by_task=True
    )
    image: tuple[str, ...] = option(
        (), "An image to show with each prompt.", metavar="FILE", repeats=True, by_task=True
    )
    query: bool = option(False, "Embed the texts as queries, and not as documents.", by_task=True)


@dataclass(frozen=True, kw_only=True)
class ConversationOptions(PredictOptions):
    max_new_tokens: int = option(
        1024,
        "The most tokens in an answer.",
        flags=("--max-new-tokens", "--max-tokens"),
        range=POSITIVE,
    )
    max_length: int | None = option(
        None,
        "The most tokens in the conversation. Beyond that, its oldest turns are forgotten.",
        shown=f"the model's context, up to {CHAT_LENGTH}",
        range=LENGTH,
    )


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(InferenceOptions):
    out: Path
    bits: int | None = option(None, "The bits of a weight: 2, 3, 4, 6 or 8.", shown=4, metavar="N")
    size: str | None = option(
        None,
        "Choose the bits so that the weights take at most this, such as 64MiB.",
        metavar="SIZE",
    )
    data: Path | None = option(None, "The data to calibrate on, as for train.", metavar="FILE")
    calibration: str | None = option(
        None,
        "The method: gptq, activation-aware, mse, percentile, abs-mean or min-max.",
        shown="gptq with --data, or else mse",
        metavar="NAME",
    )
    group_size: str = option(
        "32", "The weights that share a scale: a number, row or tensor.", metavar="N"
    )
    symmetric: bool = option(False, "Store no zero points.")
    embedding_bits: int | None = option(
        None, "The bits of the embeddings.", shown="--bits, but at least 6", metavar="N"
    )
    skip: tuple[str, ...] = option(
        (), "Layers to leave as they are, such as lm_head.", metavar="NAMES", split=layer_names
    )
    samples: int | None = option(
        None,
        "The number of examples to calibrate on.",
        shown="by the model's width",
        range=POSITIVE,
    )
    max_length: int | None = option(
        None, "Longer rows are cut to this many tokens.", shown=MAX_LENGTH, range=LENGTH
    )
    eval: Path | None = option(
        None, "The data to measure the loss on.", shown="part of --data", metavar="FILE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits is not None and self.size is not None:
            raise UsageError("Give --bits or --size, not both.")
        for flag, bits in (("--bits", self.bits), ("--embedding-bits", self.embedding_bits)):
            if bits is not None:
                check_bits(bits, flag)
        if self.samples and not self.data:
            raise UsageError("--samples needs a file to take them from: --data FILE.")
        if (self.pair_field, self.label_field) != (None, None):
            raise UsageError(
                "Calibration takes no labels. Leave out --pair-field and --label-field."
            )
        _ = self.groups

    @property
    def groups(self) -> int | str | None:
        """The group size, as a `Scheme` takes it."""
        given = self.group_size.lower()
        if given.isascii() and given.isdigit() and 0 < len(given.lstrip("0")) < 10:
            return int(given)
        if given not in ("row", "tensor"):
            raise UsageError(
                f"--group-size must be a number above 0, row or tensor, not {self.group_size!r}."
            )
        return "row" if given == "row" else None
