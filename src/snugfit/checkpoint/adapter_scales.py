"""The plain numbers that scale an adapter, which change a model's output as its tensors do."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from snugfit.checkpoint.named_tensors import modules_of

_NAME = re.compile(r"(?!_)(\w+_)?(scale|scaling|alpha|multiplier)")

Recorded = Mapping[str, tuple[float, float]]
"""Each before training, and at the save."""


def _places(model: torch.nn.Module) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Attributes with names such as `scaling` that are numbers, or dicts of them."""
    for prefix, module in modules_of(model):
        attributes = vars(module)
        for name in filter(_NAME.fullmatch, attributes):
            holder = attributes[name] if isinstance(attributes[name], dict) else attributes
            for key in [name] if holder is attributes else holder:
                if type(holder[key]) in (int, float) and math.isfinite(holder[key]):
                    yield (
                        prefix + name + ("" if holder is attributes else f"[{key!r}]"),
                        holder,
                        key,
                    )


def scales_of(model: torch.nn.Module) -> dict[str, float]:
    return {name: holder[key] for name, holder, key in _places(model)}


def differences(
    recorded: Recorded, first: Mapping[str, float], model: torch.nn.Module
) -> list[str]:
    """One that only one side has may belong to another release of the model's library."""
    return [
        f"{name} is {number:.10g}, and was {recorded[name][1]:.10g}"
        for name, number in scales_of(model).items()
        if name in recorded and number not in recorded[name]
        # One that training moves may have been moved further, in this very process.
        if recorded[name][0] == recorded[name][1] or first.get(name) != recorded[name][0]
    ]


def put_back(recorded: Recorded, model: torch.nn.Module) -> None:
    for name, holder, key in list(_places(model)):
        if name in recorded and holder[key] != recorded[name][1]:
            holder[key] = recorded[name][1]
