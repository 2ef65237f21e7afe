"""Finds a classifier's head, and starts a new one."""

from typing import Any

import torch

from snugfit.weights.stored_weight import NEW_MARK

_SPREAD = 0.02


def head_modules(model: Any) -> list[str]:
    """A classifier's own layers, and those of its backbone that are new, such as a pooler."""
    backbone = model.base_model
    inside = set() if backbone is model else set(backbone.parameters())
    return [
        name
        for name, module in model.named_modules()
        for own in [list(module.parameters(recurse=False))]
        if any((inside and p not in inside) or getattr(p, NEW_MARK, False) for p in own)
    ]


def renew_head(model: Any) -> None:
    """A head for as many other classes would load without complaint, but means something else.

    A pooler starts as the identity. Many were never trained, and then they blur what they pass on.
    """
    for name, module in model.named_modules():
        is_square = (
            isinstance(module, torch.nn.Linear) and module.in_features == module.out_features
        )
        if is_square and "pooler" in name.split("."):
            _renew(module, torch.eye(len(module.weight)))
    if (last := _last_layer(model)) and not getattr(last.weight, NEW_MARK, False):
        _renew(last, torch.randn(last.weight.shape) * _SPREAD)


def start_head(model: Any, offsets: torch.Tensor, scale: float) -> None:
    """A new head starts out giving about the `offsets`, give or take the `scale`."""
    if last := _last_layer(model):
        last.weight.detach().mul_(scale)
        if getattr(last, "bias", None) is not None:
            last.bias.detach().copy_(offsets)


def _last_layer(model: Any) -> Any:
    for module in map(model.get_submodule, reversed(head_modules(model))):
        weight = getattr(module, "weight", None)
        if weight is not None and weight.dim() > 1 and len(weight) == model.config.num_labels:
            return module
    return None


def _renew(module: torch.nn.Module, weight: torch.Tensor) -> None:
    for key, old in list(module.named_parameters(recurse=False)):
        fresh = weight.to(old.dtype) if key == "weight" else torch.zeros(old.shape, dtype=old.dtype)
        new = torch.nn.Parameter(fresh)
        setattr(new, NEW_MARK, True)
        setattr(module, key, new)
