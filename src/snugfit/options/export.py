"""The options of `export`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from snugfit.errors import UsageError
from snugfit.options.declaration import option
from snugfit.options.model_and_data import Precision, parse_budget

GgufQuantization = Literal["Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0", "Q5_0", "Q8_0", "BF16", "F16", "F32"]
GGUF_QUANTIZATION: GgufQuantization = "Q8_0"


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    model: str
    out: Path | None = option(None, "A new or empty folder to write to.", metavar="DIR")
    push: str | None = option(
        None, "Upload it to this repository on the Hugging Face Hub.", metavar="USER/NAME"
    )
    public: bool = option(False, "Let anyone see that repository. It is private otherwise.")
    format: Literal["peft", "merged", "gguf"] | None = option(
        None,
        "The adapter alone, a whole model, or a file for llama.cpp and Ollama.",
        shown="what was trained",
    )
    quantization: GgufQuantization | None = option(
        None, "How a GGUF model's weights are stored.", shown=GGUF_QUANTIZATION
    )
    adapter_only: bool = option(False, "Write the adapter as GGUF, and not the merged model.")
    dtype: Precision = option("float32", "The 16-bit types round the weights.")
    original_base: bool = option(
        False,
        "Write an adapter that was trained on a quantized base for the unquantized model. "
        "Plain PEFT then opens it, and its results differ.",
    )
    budget: str | None = option(
        None,
        "The most memory that the process may use: 768MiB or 2GB.",
        shown="what is available",
        metavar="SIZE",
    )
    best: bool = option(False, "Use a run's step of lowest evaluation loss, not its last.")
    base: str | None = option(
        None, "Where an adapter's base model is, if it has moved.", metavar="MODEL"
    )
    trust_remote_code: bool = option(False, "Let code that comes with the model run.")

    def __post_init__(self) -> None:
        if not (self.out or self.push):
            raise UsageError("Say where it goes: --out DIR, or --push USER/NAME, or both.")
        if self.public and not self.push:
            raise UsageError("--public is for a repository. Add --push USER/NAME.")
        if self.push and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.push, re.ASCII):
            raise UsageError(f"--push takes a repository, such as you/my-model, not {self.push!r}.")
        if self.original_base and self.format == "merged":
            raise UsageError(
                "--original-base is for an adapter, so it cannot go with --format merged. To merge "
                "into the original, export with --original-base, and then export that as merged."
            )
        if self.format != "gguf" and (self.quantization or self.adapter_only):
            raise UsageError("--quantization and --adapter-only are for --format gguf. Add that.")
        has_both = self.quantization and self.adapter_only
        if self.format == "gguf" and (self.original_base or self.dtype != "float32" or has_both):
            raise UsageError(
                "--format gguf takes --quantization or --adapter-only, and neither --dtype nor "
                "--original-base. Leave the others out."
            )
        _ = self.budget_bytes

    @property
    def budget_bytes(self) -> int | None:
        return limit if isinstance(limit := parse_budget(self.budget), int) else None
