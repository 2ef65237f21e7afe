"""Names a model's modules and tensors, ignoring wrappers such as `torch.compile` and DDP."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snugfit import private_torch
from snugfit.argument_checks import require_module
from snugfit.errors import UsageError


@dataclass(frozen=True, eq=False)
class NamedTensor:
    """A parameter or a buffer, with all its names. The first name is the canonical one."""

    tensor: torch.Tensor
    names: list[str]
    is_buffer: bool
    is_persistent: bool


def modules_of(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module with the prefix of its members' names."""
    module = private_torch.unwrapped(module)
    yield prefix, module
    for name, child in private_torch.children(module).items():
        yield from modules_of(child, f"{prefix}{name}.")


def tensors_of(model: torch.nn.Module) -> dict[str, NamedTensor]:
    """A tied tensor is listed once."""
    require_module(model)
    found: dict[int, NamedTensor] = {}
    for prefix, module in modules_of(model):
        parameters, buffers, transient = private_torch.own_tensors(module)
        for name, tensor in (parameters | buffers).items():
            if tensor is None:
                continue
            if torch.nn.parameter.is_lazy(tensor):
                raise UsageError(f"{prefix}{name} has no shape yet. Run the model once first.")
            held = NamedTensor(tensor, [], name in buffers, name not in transient)
            found.setdefault(id(tensor), held).names.append(prefix + name)
    return {held.names[0]: held for held in found.values()}


def buffer_places(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    """The owner and attribute of each buffer, even one that is None."""
    return {
        prefix + name: (module, name)
        for prefix, module in modules_of(model)
        for name in private_torch.own_tensors(module)[1]
    }
