"""The kinds of device, and the device that a model is on or that a user has named."""

from itertools import chain

import torch

from snugfit.devices.cpu import CPU, CpuDevice
from snugfit.devices.cuda import CudaDevice
from snugfit.devices.interface import Device
from snugfit.devices.mps import MpsDevice
from snugfit.errors import UsageError

DEVICES: dict[str, type[Device]] = {"cpu": CpuDevice, "cuda": CudaDevice, "mps": MpsDevice}
"""The kinds of device, by PyTorch's name for each. The default is the last one that can be."""


def device_at(place: torch.device) -> Device:
    if place.type not in DEVICES:
        raise UsageError(f"{_unsupported(place.type)}. Move the model to one of those.")
    return DEVICES[place.type].at(place.index)


def device_of(model: torch.nn.Module) -> Device:
    """The device of the parameters, or else of the first buffer. Meta tensors are passed over."""
    places: dict[torch.device, str] = {}
    for name, parameter in model.named_parameters():
        if not parameter.is_meta:
            places.setdefault(parameter.device, name)
    if len(places) > 1:
        found = ", and ".join(f"{name} is on {place}" for place, name in places.items())
        raise UsageError(
            f"The model is on several devices: {found}. Put all of it on one. What the budget has "
            "no room for is then paged."
        )
    buffers = (buffer.device for buffer in model.buffers() if not buffer.is_meta)
    return device_at(next(chain(places, buffers), CPU.place))


def device_named(name: str | None) -> Device:
    """The device that --device names, such as cuda:1."""
    defaults = (name for name, kind in reversed(DEVICES.items()) if kind.is_default)
    name = name or next(name for name in defaults if DEVICES[name].is_available())
    kind, has_index, index = name.partition(":")
    if kind not in DEVICES or (has_index and not (index.isdecimal() and kind != "cpu")):
        raise UsageError(f"--device {name}: {_unsupported(name)}. Name one of those.")
    return DEVICES[kind].select(int(index) if has_index else None)


def _unsupported(kind: str) -> str:
    return f"The device {kind!r} is not supported, for snugfit computes on {', '.join(DEVICES)}"
