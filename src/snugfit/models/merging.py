"""An adapted model's tensors with the adapter folded in, each computed only as it is written."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from snugfit.errors import UsageError
from snugfit.graph.costs import PIECE_BYTES
from snugfit.weights.safetensors_io import Computed, stored_bytes
from snugfit.weights.storage import read_into
from snugfit.weights.stored_weight import StoredWeight, replace_contents

# PEFT holds the weight, its change and their sum, and for some methods a copy more.
_COPIES_IN_A_MERGE = 4


def merged(adapted: Any) -> tuple[Any, dict[str, Computed], int]:
    """The base model, the tensors that replace its own, and the most bytes that one will need.

    The adapter is taken out of `adapted`, which is of no use afterwards.
    """
    if adapted.active_peft_config.is_prompt_learning:
        raise UsageError("This adapter is a learned prompt, which has no weights to merge into.")
    if not isinstance(adapted.base_model, BaseTuner):
        raise UsageError("This adapter adds layers, so it cannot be merged. Use --format peft.")
    replacements, most_bytes, base = {}, 0, adapted.get_base_model()
    for path, layer in list(base.named_modules()):
        if isinstance(layer, AuxiliaryTrainingWrapper):
            # A module that was trained whole. Unloading alone would put the original back.
            base.set_submodule(path, layer.unload_and_optionally_merge_module(True, False, None))
    for path, layer in base.named_modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        own = dict(layer.get_base_layer().named_parameters(recurse=False))
        if "weight" not in own or getattr(layer, "parameter_name", None):
            raise UsageError(
                f"The adapter on {path} cannot be merged a tensor at a time. Use PEFT's own "
                "merge_and_unload."
            )
        if _is_plain_lora(layer):
            replacements[f"{path}.weight"] = Computed(own["weight"], partial(_by_rows, layer))
            continue
        most_bytes = max(most_bytes, _COPIES_IN_A_MERGE * own["weight"].nbytes)
        for name, tensor in own.items():
            replacements[f"{path}.{name}"] = Computed(tensor, partial(_by_peft, layer, name))
    model = adapted.unload()
    if stray := replacements.keys() - model.state_dict().keys():
        raise UsageError(
            f"The adapter of {min(stray)} cannot be merged a tensor at a time. Use PEFT's own "
            "merge_and_unload."
        )
    return model, replacements, most_bytes


def _is_plain_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear and not (layer.lora_variant or any(layer.lora_bias.values()))


@torch.no_grad()
def _by_rows(layer: Any) -> Iterator[torch.Tensor]:
    (name,) = layer.active_adapters
    # So that each number is rounded once, as it is written.
    left, right = layer.lora_B[name].weight.double(), layer.lora_A[name].weight.double()
    if layer.fan_in_fan_out:
        left, right = right.T, left.T
    weight = stored_bytes(layer.get_base_layer().weight)
    height = max(PIECE_BYTES // right[0].nbytes, 1)
    for start in range(0, len(left), height):
        rows = weight[start : start + height]
        block = read_into(rows, torch.empty(rows.shape, dtype=left.dtype))
        yield block.addmm_(left[start : start + height], right, alpha=layer.scaling[name])


@torch.no_grad()
def _by_peft(layer: Any, name: str) -> Iterator[torch.Tensor]:
    twin = copy.deepcopy(layer)
    for parameter in twin.parameters():
        if isinstance(parameter, StoredWeight):
            replace_contents(parameter, parameter.decoded())
    try:
        twin.merge()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise UsageError(f"PEFT cannot merge this adapter: {error} Use --format peft.") from None
    yield getattr(twin.get_base_layer(), name)
