"""Saves and restores the Python numbers that scale an adapter, such as LoRA's `scaling`."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from snugfit.checkpoint.tensor_names import modules_of

_NAME = re.compile(r"(?!_)(\w+_)?(scale|scaling|alpha|multiplier)")

Recorded = Mapping[str, tuple[float, float]]
"""Each scale's value before training, and its value when the checkpoint was saved."""


def _places(model: torch.nn.Module) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Yield each scale's name, the dict that holds it, and its key in that dict."""
    for prefix, module in modules_of(model):
        attributes = vars(module)
        for name in filter(_NAME.fullmatch, attributes):
            is_dict = isinstance(attributes[name], dict)
            holder = attributes[name] if is_dict else attributes
            for key in holder if is_dict else [name]:
                if type(holder[key]) in (int, float) and math.isfinite(holder[key]):
                    yield f"{prefix}{name}[{key!r}]" if is_dict else prefix + name, holder, key


def scales_of(model: torch.nn.Module) -> dict[str, float]:
    return {name: holder[key] for name, holder, key in _places(model)}


def differences(
    recorded: Recorded, first: Mapping[str, float], model: torch.nn.Module
) -> list[str]:
    """A scale that only one side has is ignored: another release of a library may lack it."""
    return [
        f"{name} is {number:.10g}, and was {recorded[name][1]:.10g}"
        for name, number in scales_of(model).items()
        if name in recorded and number not in recorded[name]
        # A scale that training changes may have changed further in this process.
        if recorded[name][0] == recorded[name][1] or first.get(name) != recorded[name][0]
    ]


def put_back(recorded: Recorded, model: torch.nn.Module) -> None:
    for name, holder, key in list(_places(model)):
        if name in recorded and holder[key] != recorded[name][1]:
            holder[key] = recorded[name][1]
