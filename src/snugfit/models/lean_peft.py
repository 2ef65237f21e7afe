"""Keeps PEFT from taking memory that it has no need of."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import model as lora_model
from peft.tuners.lora import torchao as lora_torchao
from peft.tuners.lora.dora import DoraLinearLayer

from snugfit import system
from snugfit.patching import entries_replaced, method_replaced

_CHECKS = {
    "bitsandbytes": (lora_model, ("is_bnb_available", "is_bnb_4bit_available")),
    "torchao": (lora_torchao, ("is_torchao_available",)),
}


@contextmanager
def without_quantizers() -> Iterator[None]:
    """PEFT imports each of these libraries that is installed, to look for its layers.

    bitsandbytes takes over 100 MiB, and a model has none of its layers unless it has been imported.
    """
    with ExitStack() as stack:
        for library, (module, names) in _CHECKS.items():
            if library not in sys.modules:
                stack.enter_context(entries_replaced(vars(module), dict.fromkeys(names, bool)))
        yield


def starting_dora(needs_norms: bool) -> AbstractContextManager[None]:
    """DoRA starts from each weight's norms, which means reading the whole model."""
    start = DoraLinearLayer.update_layer

    def start_leanly(layer: Any, *, lora_B: torch.Tensor, **others: Any) -> None:
        if type(layer) is DoraLinearLayer and not needs_norms:
            layer.weight = torch.nn.Parameter(lora_B.new_ones(len(lora_B)))
            return
        start(layer, lora_B=lora_B, **others)
        # The small result would otherwise pin the heap above the weight's copies.
        system.trim_heap()

    return method_replaced(DoraLinearLayer, "update_layer", start_leanly)


class LeanDoraLayer(DoraLinearLayer):
    def get_lora_weight(self, lora_A: Any, lora_B: Any, adapter_name: str | None = None) -> Any:
        """PEFT gets this by passing an identity matrix through both, as wide as the input."""
        return lora_B.weight @ lora_A.weight


def use_lean_dora(adapted: torch.nn.Module) -> None:
    for module in adapted.modules():
        if type(module) is DoraLinearLayer:
            module.__class__ = LeanDoraLayer
