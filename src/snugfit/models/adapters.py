"""LoRA, through PEFT."""

import warnings
from collections.abc import Sequence
from typing import Any

import peft

from snugfit.errors import UsageError


def add_lora(model: Any, rank: int, alpha: float, dropout: float, targets: Sequence[str]) -> Any:
    """With no `targets`, every linear layer but the head is adapted."""
    names = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    for target in targets:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UsageError(f"--lora-targets: no layer is called {target!r}. There are: {known}.")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=list(targets) or "all-linear",
    )
    try:
        with warnings.catch_warnings():
            # PEFT sets this itself for gpt2's transposed layers, and then warns that it did.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            return peft.get_peft_model(model, config)
    except ValueError as error:
        reason = " ".join(str(error).split()).split(". ")[0]
        raise UsageError(
            f"Cannot add LoRA: {reason}. Name other layers with --lora-targets."
        ) from error
