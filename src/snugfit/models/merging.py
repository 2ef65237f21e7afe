"""Merges an adapter into its base model, computing each tensor only as it is written."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from snugfit import system
from snugfit.errors import UsageError
from snugfit.graph.costs import PIECE_BYTES
from snugfit.weights.safetensors_io import Computed, stored_bytes
from snugfit.weights.storage import read_as
from snugfit.weights.stored_weight import StoredWeight, replace_contents

# PEFT holds the weight, its change and their sum, and for some methods a copy more.
_COPIES_IN_A_MERGE = 4
_NOT_BY_TENSORS = "cannot be merged a tensor at a time. Use PEFT's own merge_and_unload."


def merged(adapted: Any) -> tuple[Any, dict[str, Computed], int]:
    """Return the base model, its merged tensors, and the most bytes that one merge needs.

    The adapter is taken out of `adapted`, which is of no use afterwards.
    """
    if adapted.active_peft_config.is_prompt_learning:
        raise UsageError("This adapter is a learned prompt, which has no weights to merge into.")
    if not isinstance(adapted.base_model, BaseTuner):
        raise UsageError("This adapter adds layers, so it cannot be merged. Use --format peft.")
    replacements, most_bytes, base = {}, 0, adapted.get_base_model()
    for path, layer in list(base.named_modules()):
        if isinstance(layer, AuxiliaryTrainingWrapper):
            # This module was trained whole. Unloading alone would put the original back.
            base.set_submodule(path, layer.unload_and_optionally_merge_module(True, False, None))
    for path, layer in base.named_modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        own = dict(layer.get_base_layer().named_parameters(recurse=False))
        attribute = getattr(layer, "parameter_name", "weight")
        if attribute in own and factors_of(layer):
            name, weight = f"{path.replace('.base_layer', '')}.{attribute}", own[attribute]
            replacements[name] = Computed(weight, partial(_by_rows, layer, weight))
            if not weight.is_contiguous():
                most_bytes = max(most_bytes, 2 * weight.nbytes // math.prod(weight.shape[:-2]))
            continue
        if "weight" not in own or hasattr(layer, "parameter_name"):
            raise UsageError(f"The adapter on {path} {_NOT_BY_TENSORS}")
        most_bytes = max(most_bytes, _COPIES_IN_A_MERGE * own["weight"].nbytes)
        for name, tensor in own.items():
            replacements[f"{path}.{name}"] = Computed(tensor, partial(_by_peft, layer, name))
    model = adapted.unload()
    if stray := replacements.keys() - model.state_dict().keys():
        raise UsageError(f"The adapter of {min(stray)} {_NOT_BY_TENSORS}")
    return model, replacements, most_bytes


@torch.no_grad()
def factors_of(layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The two matrices, or stacks of them, whose product a plain LoRA adds to its weight."""
    if getattr(layer, "parameter_name", None) and layer.get_param().dim() == 3:
        left, right, scale = layer.get_delta_factors(*layer.active_adapters)
        return left.double() * scale, right.double()
    if not _is_plain_lora(layer):
        return None
    (name,) = layer.active_adapters
    left, right = (
        layer.lora_B[name].weight.double() * layer.scaling[name],
        layer.lora_A[name].weight.double(),
    )
    return (right.T, left.T) if layer.fan_in_fan_out else (left, right)


def _is_plain_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear and not (layer.lora_variant or any(layer.lora_bias.values()))


@torch.no_grad()
def _by_rows(layer: Any, weight: torch.Tensor) -> Iterator[torch.Tensor]:
    """The sum is in float64, so that each number is rounded only once, as it is written."""
    stacks = (weight.detach(), *(factors_of(layer) or ()))
    for matrix, left, right in zip(*stacks, strict=True) if weight.dim() == 3 else [stacks]:
        stored, height = stored_bytes(matrix), max(PIECE_BYTES // right[0].nbytes, 1)
        for start in range(0, len(left), height):
            block = read_as(stored[start : start + height], left.dtype)
            yield block.addmm_(left[start : start + height], right)


@torch.no_grad()
def _by_peft(layer: Any, name: str) -> Iterator[torch.Tensor]:
    clone = copy.deepcopy(layer)
    for parameter in clone.parameters():
        if isinstance(parameter, StoredWeight):
            replace_contents(parameter, parameter.decoded())
    try:
        clone.merge()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise UsageError(f"PEFT cannot merge this adapter: {error} Use --format peft.") from None
    yield getattr(clone.get_base_layer(), name)
    del clone
    system.trim_heap()
