"""An operation with real tensors in place of its views, and the ordinary way to run one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.errors import CaptureError
from snugfit.graph.operations import Handle, Operation, TorchName, views_in
from snugfit.graph.symbolic_sizes import Size
from snugfit.graph.values import View

Thunk = Callable[[], object]

_ANY_LAYOUT = frozenset({"mm", "addmm", "bmm", "baddbmm", "cat", "sum", "mean", "index_select"})
_ALSO_CHANNELS_LAST = frozenset(
    {"native_batch_norm", "max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
)
_CONTIGUOUS_ONLY = _ALSO_CHANNELS_LAST | {
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("nll_loss_backward", "avg_pool2d", "avg_pool2d_backward"),
}


class Mispredicted(CaptureError):
    """A kernel did not do as its fake did. The module at the path `source` must run eagerly."""

    def __init__(self, cause: str, source: str = "") -> None:
        super().__init__(f"Cannot capture the step: {cause}. Use another operation.")
        self.cause, self.source = cause, source


@dataclass(frozen=True, slots=True)
class Call:
    """`relaid` gains each result that came in another layout than predicted, and was copied."""

    operation: Operation
    args: list[Any]
    kwargs: dict[str, Any]
    outs: list[Any]
    relaid: set[int] = field(default_factory=set)

    @property
    def out(self) -> torch.Tensor:
        result: torch.Tensor = self.outs[0]
        return result


Kernel = Callable[[Call], Thunk]
"""Prepares a call once, and returns what runs it."""


@dataclass(frozen=True)
class Alternative:
    """A kernel that agrees with PyTorch's own to rounding, and may be faster or need less memory.

    Attributes:
        name: Checkpoints and the plan cache store it, so it must not change.
        bind: Prepares a call.
        applies: Whether the kernel can run an operation, and is worth timing on it.
        works_in_pieces: Whether its scratch stays small, however large its operands are.
        is_fallback: Whether it may be chosen without a trial, for needing the least scratch.
        replaces_plain: Whether PyTorch's kernel is never tried where this one applies.
        is_unrivalled: Whether no other kernel at all is tried there.
        follows_operands: Whether it still works once its tensors get other shapes in place.
        plain_scratch_limit: PyTorch's kernel is not tried either if it is sure to need more
            than this multiple of the largest scratch that the heap serves.
    """

    name: str
    bind: Kernel
    applies: Callable[[Operation], bool]
    works_in_pieces: bool = True
    is_fallback: bool = True
    replaces_plain: bool = False
    is_unrivalled: bool = False
    follows_operands: bool = False
    plain_scratch_limit: float = 1.5


def nothing() -> None:
    pass


def in_turn(thunks: list[Thunk]) -> Thunk:
    def run() -> None:
        for thunk in thunks:
            thunk()

    return run


def make_call(
    operation: Operation,
    tensor_of: Callable[[View], Any],
    held: Callable[[int], Any],
    number_of: Callable[[int], int] = int,
) -> Call:
    def real(item: Any) -> Any:
        kind = type(item)
        if kind is View:
            return tensor_of(item)
        if kind is tuple:
            return [real(part) for part in item]
        if kind is Size:
            return number_of(item)
        if kind is TorchName:
            return getattr(torch, item.name)
        return held(item.slot) if kind is Handle else item

    kwargs = {key: real(item) for key, item in operation.kwargs}
    return Call(operation, real(operation.args), kwargs, real(operation.outputs))


def window(storage: torch.UntypedStorage, view: View, base: int = 0) -> torch.Tensor:
    """The tensor that `view` describes, starting `base` elements into `storage`."""
    tensor = torch.empty(0, dtype=getattr(torch, view.dtype), device=storage.device)
    tensor.set_(storage, base + view.offset, view.shape, view.strides)
    if view.negated:
        tensor = private_torch.negated_view(tensor)
    return tensor.conj() if view.conjugated else tensor


def writes_directly(operation: Operation) -> bool:
    """Whether the operation is computed straight into the arena.

    Only audited kernels are. Others resize `out` on the way, or take its layout for granted.
    """
    if not operation.outputs:
        return True
    variant = private_torch.out_variant(private_torch.operator_named(operation.name))
    if variant is None or len(variant[1]) != len(operation.outputs) or None in operation.outputs:
        return False
    if operation.pointwise or operation.kind in _ANY_LAYOUT:
        return True
    views = (*operation.inputs(), *views_in(operation.outputs))
    if operation.kind in _ALSO_CHANNELS_LAST and operation.args[0].is_channels_last:
        return all(v.is_channels_last if len(v.shape) > 1 else v.is_contiguous for v in views)
    return operation.kind in _CONTIGUOUS_ONLY and all(view.is_contiguous for view in views)


def ordinary(call: Call) -> Thunk:
    """PyTorch's own kernel: straight into the arena if it can, and by a copy if not."""
    operator = private_torch.operator_named(call.operation.name)
    if not call.outs:
        return partial(private_torch.direct_call(operator), *call.args, **call.kwargs)
    if writes_directly(call.operation):
        variant = private_torch.out_variant(operator)
        assert variant is not None
        outs = dict(zip(variant[1], call.outs, strict=True))
        return partial(private_torch.direct_call(variant[0]), *call.args, **call.kwargs, **outs)
    return by_copy(call, partial(private_torch.direct_call(operator), *call.args, **call.kwargs))


def _moving_strides(tensor: torch.Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _surprise(result: torch.Tensor | None, out: torch.Tensor) -> str | None:
    """How a kernel's result differs from its fake's, if it does in more than its strides."""
    if result is None or (result.shape, result.dtype) != (out.shape, out.dtype):
        return f"of another shape or type than PyTorch predicts ({tuple(out.shape)}, {out.dtype})"
    if result.is_cpu != out.is_cpu and out.numel():
        return f"on {result.device}, where PyTorch predicts {out.device}"
    return None


def by_copy(call: Call, compute: Callable[[], Any]) -> Thunk:
    name, source = call.operation.name, call.operation.source

    def run() -> None:
        found = compute()
        results = found if isinstance(found, list | tuple) else [found]
        if len(results) != len(call.outs):
            raise Mispredicted(f"{name} gives more or fewer results than PyTorch predicts", source)
        for number, (out, result) in enumerate(zip(call.outs, results, strict=True)):
            if out is None or (result is None and not out.numel()):
                continue
            if surprise := _surprise(result, out):
                raise Mispredicted(f"{name} gives a result {surprise}", source)
            if result.stride() != out.stride() and _moving_strides(result) != _moving_strides(out):
                call.relaid.add(number)
            out.copy_(result)

    return run
