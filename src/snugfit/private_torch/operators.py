"""Operators' schemas, and kernels that have no public name."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
import torch.utils.checkpoint
from torch._prims_common import suggest_memory_format

Operator = torch._ops.OpOverload


@functools.cache
def operator_named(name: str) -> Operator:
    """Return the overload with a name such as `aten.mm.default`."""
    found: Operator = attrgetter(name)(torch.ops)
    return found


def direct_call(operator: Operator) -> Callable[..., Any]:
    """The operator without its Python wrapper, which saves a microsecond a call."""
    return operator._op


@functools.cache
def parameters_of(operator: Operator) -> list[tuple[str, bool]]:
    """Each parameter's name, and whether the schema says that it is written."""
    return [
        (arg.name, arg.alias_info is not None and arg.alias_info.is_write)
        for arg in operator._schema.arguments
    ]


@functools.cache
def out_variant(operator: Operator) -> tuple[Operator, tuple[str, ...]] | None:
    """The overload that computes straight into given tensors, and their keywords.

    Generated `out` overloads, which compute elsewhere and copy, do not count.
    """
    wanted = [(arg.name, str(arg.type)) for arg in operator._schema.arguments]
    packet = operator.overloadpacket
    for overload in packet.overloads():
        candidate = getattr(packet, overload)
        arguments = candidate._schema.arguments
        outs = tuple(arg.name for arg in arguments if arg.is_out)
        if (
            outs
            and len(outs) == len(operator._schema.returns)
            and [(arg.name, str(arg.type)) for arg in arguments if not arg.is_out] == wanted
            and torch._C._dispatch_has_kernel(candidate.name())
            and torch._C._dispatch_has_kernel_for_dispatch_key(candidate.name(), "CPU")
        ):
            return candidate, outs
    return None


def onednn_linear() -> Callable[..., torch.Tensor] | None:
    """oneDNN's `x @ weight.T + bias`, where this build has it."""
    mkldnn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not hasattr(mkldnn, "_linear_pointwise"):
        return None
    linear = mkldnn._linear_pointwise.default._op
    return lambda x, weight, bias=None: linear(x, weight, bias, "none", [], "")


def compiled_kernel(backend: ModuleType, source: str, name: str) -> Callable[..., None]:
    """Compile a kernel for a backend's current device, without looking for a toolkit's headers."""
    from unittest import mock

    from torch.utils import cpp_extension

    with mock.patch.object(cpp_extension, "include_paths", return_value=[]):
        kernel: Callable[..., None] = backend._compile_kernel(source, name)
    return kernel


def multiply_each(tensors: Sequence[torch.Tensor], factor: torch.Tensor | float) -> None:
    """Multiply the tensors in place, with a few kernels for them all."""
    torch._foreach_mul_(list(tensors), factor)


def softmax_backward_in_place(gradient: torch.Tensor, softmax: torch.Tensor) -> None:
    """The softmax must be along the last dimension."""
    torch._softmax_backward_data(gradient, softmax, -1, softmax.dtype, grad_input=gradient)


def memory_format_like(tensor: torch.Tensor) -> torch.memory_format:
    """Return contiguous or channels last, as a kernel that knows only those two would choose."""
    return suggest_memory_format(tensor)


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values uncoalesced, since coalescing would change the rounding."""
    return tensor._indices(), tensor._values()


def is_unsafe_view(operator: Any) -> bool:
    """Whether it is the view that `reshape` takes of a copy, which is not marked as one."""
    return operator is torch.ops.aten._unsafe_view.default
