"""Observes a forward pass, and reports the inputs that each weight is multiplied by.

A dispatch mode sees PyTorch's own operations, whichever module, if any, makes the call.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import private_torch
from snugfit.planner.passes.paging import BLOCK_BYTES, LARGEST_WHOLE_BYTES
from snugfit.quantization.targets import Target
from snugfit.weights.storage import read_into
from snugfit.weights.stored_weight import StoredWeight

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


@dataclass(frozen=True)
class Use:
    """A product of one of a target's matrices with `source`: inputs, or a convolution's images.

    The use is `transposed` if the inputs run along the parameter's second-to-last dimension.
    """

    target: Target
    matrix: int
    transposed: bool
    source: torch.Tensor
    window: tuple[Sequence[int], ...] = ()

    def inputs(self) -> Iterator[torch.Tensor]:
        """Yield the inputs as float32 rows. For a convolution, each patch is a row."""
        if not self.window:
            yield self.source.float()
            return
        strides, paddings, dilations = self.window
        kernel = self.target.parameter.shape[2:]
        sides = range(self.source.dim() - 2)
        for image in self.source:
            margins = [paddings[side % len(paddings)] for side in reversed(sides) for _ in range(2)]
            image = torch.nn.functional.pad(image, margins)
            for side in sides:
                stride, dilation = (steps[side % len(steps)] for steps in (strides, dilations))
                span = dilation * (kernel[side] - 1) + 1
                image = image.unfold(1 + side, span, stride)[..., ::dilation]
            patches = image.movedim(0, len(sides))
            height = max(BLOCK_BYTES // (4 * patches[0].numel()), 1)
            for part in patches.split(height):
                yield part.reshape(-1, self.target.columns).float()


class MatmulObserver(private_torch.DispatchMode):
    """Calls `used` before each product with a target, and `ran` with each operation's outcome."""

    def __init__(
        self,
        targets: Sequence[Target],
        used: Callable[[Use], None],
        ran: Callable[[Any, Sequence[Any], Any], None] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._used, self._ran = used, ran
        self._targets: dict[int, list[Target]] = {}
        for target in targets:
            self._targets.setdefault(_storage_of(target.parameter), []).append(target)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kind = operator.overloadpacket.__name__
        kwargs = kwargs or {}
        for use in self._uses(kind, args, kwargs):
            self._used(use)
        if kind in ("mm", "addmm") and not kwargs and is_streamed(args[-1]):
            result = _in_blocks(args[-2], args[-1], bias=args[0] if kind == "addmm" else None)
        else:
            result = operator(*args, **kwargs)
        if self._ran:
            self._ran(operator, args, result)
        return result

    def _uses(self, kind: str, args: Sequence[Any], kwargs: Any) -> Iterator[Use]:
        if kind in _FIRST_FACTOR:
            left, right = args[_FIRST_FACTOR[kind] :][:2]
            for inputs, weight in ((left, right), (right.mT, left.mT)):
                if self._target_of(weight) and not isinstance(inputs, StoredWeight):
                    parts = inputs.unbind() if inputs.dim() == 3 else [inputs]
                    yield from self._products(parts, weight)
        elif "grouped_mm" in kind and args[0].dim() == 2 and args[1].dim() == 3:
            ends = args[2] if len(args) > 2 else kwargs["offs"]
            yield from self._products(args[0].tensor_split(ends.tolist())[:-1], args[1])
        elif kind == "convolution" and (target := self._target_of(args[1])):
            is_plain = not args[6] and args[8] == 1 and args[1].numel() == target.parameter.numel()
            if target.is_convolution and is_plain:
                # A convolution in one dimension may come as one in two.
                extra = args[0].dim() - target.parameter.dim()
                window = tuple(steps[extra:] or steps for steps in args[3:6])
                yield Use(target, 0, False, args[0].flatten(2, 2 + extra), window)

    def _products(self, parts: Sequence[torch.Tensor], weight: torch.Tensor) -> Iterator[Use]:
        """`weight` has an (inputs, outputs) matrix for each part."""
        target = self._target_of(weight)
        if target is None or target.is_convolution:
            return
        whole = target.parameter
        inputs = (weight.shape[-2], weight.stride(-2))
        axis = next((a for a in (-1, -2) if (whole.shape[a], whole.stride(a)) == inputs), None)
        if axis is None:
            return
        start = weight.storage_offset() - whole.storage_offset()
        for number, part in enumerate(parts):
            offset = start + number * weight.stride(0) if weight.dim() == 3 else start
            matrix = offset // whole.stride(0) if whole.dim() == 3 else 0
            if len(part):
                yield Use(target, int(matrix) % target.matrices, axis == -2, part)

    def _target_of(self, view: torch.Tensor) -> Target | None:
        for target in self._targets.get(_storage_of(view), ()):
            offset = view.storage_offset() - target.parameter.storage_offset()
            if 0 <= offset < target.parameter.numel():
                return target
        return None


def _storage_of(tensor: torch.Tensor) -> int:
    if isinstance(tensor, StoredWeight):
        return id(tensor.weight)
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def is_streamed(right: Any) -> bool:
    """Whether this factor is a large stored matrix, which is never decoded whole."""
    return (
        isinstance(right, StoredWeight)
        and right.nbytes > LARGEST_WHOLE_BYTES
        and right.dim() == 2
        and right.T.is_whole  # type: ignore[attr-defined]
    )


def _in_blocks(left: torch.Tensor, right: StoredWeight, bias: Any) -> torch.Tensor:
    inputs, outputs = right.shape
    out = left.new_empty((len(left), outputs))
    block = left.new_empty((math.ceil(BLOCK_BYTES / (inputs * left.element_size())), inputs))
    for start in range(0, outputs, len(block)):
        rows = right.weight.stored[start : start + len(block)]
        out[:, start : start + len(block)] = left @ read_into(rows, block[: rows.shape[0]]).T
    return out if bias is None else out.add_(bias)
