"""What a training job is asked to do. Every default is here."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from snugfit.errors import UsageError
from snugfit.sizes import MIB, parse_size

Precision = Literal["float32", "bfloat16"]
Schedule = Literal["cosine", "linear", "constant"]

LORA_RANK = 8
LORA_RATE = 2e-4
FULL_RATE = 2e-5
MAX_LENGTH = 512
WARMUP_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field that is None is filled in once the model and the data are known.

    A job that is only planned needs no `data` and no `out`.
    """

    model: str
    data: Path | None = None
    out: Path | None = None
    budget: str | None = None
    lora: int | None = None
    full: bool = False
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_targets: tuple[str, ...] = ()
    batch_size: int = 4
    accumulate: int = 1
    max_length: int | None = None
    steps: int | None = None
    epochs: float | None = None
    max_minutes: float | None = None
    lr: float | None = None
    warmup_steps: int | None = None
    schedule: Schedule = "cosine"
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    seed: int = 0
    precision: Precision = "float32"
    exact: bool = False
    threads: int | None = None
    scratch: Path | None = None
    revision: str | None = None
    prompt_field: str | None = None
    answer_field: str | None = None

    def __post_init__(self) -> None:
        if self.budget is not None:
            nbytes = parse_size(self.budget)
            if self.budget.strip().isdigit() and nbytes != "min" and nbytes < MIB:
                raise UsageError(f"--budget {nbytes} is {nbytes} bytes. Did you mean {nbytes}MiB?")
        lora_options = (
            self.lora,
            self.lora_alpha,
            self.lora_dropout or None,
            self.lora_targets or None,
        )
        if self.full and any(option is not None for option in lora_options):
            raise UsageError("--full trains every weight, so it cannot go with --lora options.")
        if self.steps is not None and self.epochs is not None:
            raise UsageError("Give --steps or --epochs, not both.")
        positive = ("lora", "lora_alpha", "batch_size", "accumulate", "steps", "epochs", "lr")
        for name in (*positive, "max_minutes", "threads"):
            self._require(name, 0, math.inf, "above 0", low_allowed=False)
        for name in ("warmup_steps", "weight_decay", "clip_norm"):
            self._require(name, 0, math.inf, "0 or more")
        self._require("seed", 0, 2**63, "from 0 to 2^63 - 1")
        self._require("max_length", 2, math.inf, "at least 2")
        self._require("lora_dropout", 0, 1, "at least 0 and below 1")

    def _require(
        self, name: str, low: float, high: float, text: str, low_allowed: bool = True
    ) -> None:
        given = getattr(self, name)
        if given is not None and not (low < given < high or (low_allowed and given == low)):
            raise UsageError(f"--{name.replace('_', '-')} must be {text}, not {given}.")

    def for_model(self, longest_input: int | None) -> "Settings":
        if self.max_length and longest_input and self.max_length > longest_input:
            raise UsageError(
                f"--max-length {self.max_length} is more than {self.model} can take. "
                f"Use at most {longest_input}."
            )
        rank = None if self.full else self.lora or LORA_RANK
        return replace(
            self,
            max_length=self.max_length or min(MAX_LENGTH, longest_input or MAX_LENGTH),
            lora=rank,
            lora_alpha=self.lora_alpha or (rank and 2 * rank),
            lr=self.lr or (FULL_RATE if self.full else LORA_RATE),
        )

    def for_data(self, steps_per_epoch: int) -> "Settings":
        steps = self.steps or math.ceil((self.epochs or 1) * steps_per_epoch)
        warmup = round(steps * WARMUP_SHARE) if self.warmup_steps is None else self.warmup_steps
        return replace(self, steps=steps, epochs=None, warmup_steps=warmup)
