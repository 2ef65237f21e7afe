"""Finds the device that a model is on, or that a user has named, and refuses any other."""

import functools
import os
import re
from itertools import chain

import torch

from snugfit.devices.cpu import CPU
from snugfit.devices.cuda import CudaDevice
from snugfit.devices.interface import Device
from snugfit.errors import UsageError

_SUPPORTED = "snugfit computes on cpu and cuda"


@functools.cache
def _gpu(index: int) -> CudaDevice:
    return CudaDevice(index)


def device_at(place: torch.device) -> Device:
    if place.type == "cuda":
        return _gpu(torch.cuda.current_device() if place.index is None else place.index)
    if place.type != "cpu":
        raise UsageError(f"{_unsupported(place.type)}. Move the model to one of those.")
    return CPU


def device_of(model: torch.nn.Module) -> Device:
    """That of its parameters, or else of its first buffer. Meta tensors are passed over."""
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
    """By default a GPU, if there is one. Each of torchrun's workers on a machine has its own."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return CPU
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise UsageError(f"--device {name}: {_unsupported(name)}. Use cpu, cuda or cuda:1.")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        remedy = "Check nvidia-smi" if torch.backends.cuda.is_built() else "Install another build"
        raise UsageError(
            f"--device {name}: PyTorch {torch.__version__} {cause}. {remedy}, or use --device cpu."
        )
    index, count = int(match[1] or os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        remedy = "Name one of those" if match[1] else "Start one worker for each GPU"
        raise UsageError(
            f"There is no cuda:{index}: this machine has "
            f"{', '.join(f'cuda:{i}' for i in range(count))}. {remedy}, or use --device cpu."
        )
    torch.cuda.set_device(index)
    return _gpu(index)


def _unsupported(kind: str) -> str:
    if kind.startswith("mps"):
        return f"Apple's GPU (mps) is not supported yet, for {_SUPPORTED}"
    return f"The device {kind!r} is not supported, for {_SUPPORTED}"
