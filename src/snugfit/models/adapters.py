"""LoRA, through PEFT."""

import warnings
from collections.abc import Sequence
from typing import Any

import peft
import torch

from snugfit.errors import UsageError
from snugfit.models.loading import make_absent


def add_lora(
    model: Any, rank: int, alpha: float, dropout: float, targets: Sequence[str], filled: bool = True
) -> Any:
    """With no `targets`, every linear layer but the head is adapted.

    Unless `filled`, the adapter has shapes and no numbers.
    """
    names = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    for target in targets:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UsageError(f"--lora-targets: no layer is called {target!r}. There are: {known}.")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM"
        if model.can_generate() and not model.config.is_encoder_decoder
        else None,
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=list(targets) or "all-linear",
    )
    try:
        with warnings.catch_warnings():
            # PEFT sets this itself for gpt2's transposed layers, and then warns that it did.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=not filled)
    except ValueError as error:
        reason = " ".join(str(error).split()).split(". ")[0]
        raise UsageError(
            f"Cannot add LoRA: {reason}. Name other layers with --lora-targets."
        ) from error
    make_absent(adapted, torch.float32, "The adapter")
    return adapted
