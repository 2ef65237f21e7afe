"""Stacks, joins and splits stored weights as views of their files, without reading them.

Libraries do that as they load a checkpoint, as with the experts of a mixture. What is too finely
cut for a view, as a transpose is, goes to a scratch file a slice at a time.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from snugfit import private_torch
from snugfit.sizes import MIB
from snugfit.weights.scratch import ScratchFile, scratch_folder
from snugfit.weights.storage import FileBytes, JoinedFile
from snugfit.weights.stored_weight import StoredWeight, Weight

_aten = torch.ops.aten
_MOST_STRETCHES, _SLICE_BYTES = 4096, 16 * MIB
# A smaller tensor is not worth a file.
_LEAST_FILED_BYTES = MIB


class Rearranging(private_torch.DispatchMode):
    """Inside, such copies of weights that are in files are stored weights too."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first, found = kwargs or {}, next(iter(args), None), None
        if operator in (_aten.stack.default, _aten.cat.default) and _are_in_files(args[0]):
            dim = args[1] if args[1:] else 0
            is_stack = operator is _aten.stack.default
            found = _joined([t.unsqueeze(dim) if is_stack else t for t in args[0]], dim)
        elif operator is _aten.clone.default and _are_in_files([first]):
            found = _joined(args[:1], 0)
        elif private_torch.is_unsafe_view(operator) and _are_in_files([first]):
            found = args[0].view(args[1])
        return operator(*args, **kwargs) if found is None else found


def _are_in_files(tensors: Sequence[Any]) -> bool:
    """Whether they are all stored alike, and none is empty."""
    if not all(isinstance(t, StoredWeight) and t.dim() and t.numel() for t in tensors):
        return False
    kinds = {(t.dtype, t.weight.stored.dtype, t.device) for t in tensors}
    return len(kinds) == 1 and all(isinstance(t.weight.stored, FileBytes) for t in tensors)


def _joined(parts: Sequence[Any], dim: int) -> StoredWeight | None:
    """Returns None if the result is best kept in memory."""
    like = torch.cat([part.layout_only() for part in parts], dim)
    if (rows := math.prod(like.shape[: dim % like.dim()])) > _MOST_STRETCHES:
        return None
    files = [*filter(None, map(_in_order, parts))]
    if len(files) < len(parts):
        return None
    pieces = (
        stored.window(stored.dtype, row * count, (count,))
        for row in range(rows)
        for stored in files
        for count in [math.prod(stored.shape) // rows]
    )
    return StoredWeight(Weight(_one_file(pieces, like.shape), like.dtype, parts[0].device))


def _one_file(pieces: Iterable[FileBytes], shape: Sequence[int]) -> FileBytes:
    given = list(pieces)
    file = JoinedFile([stretch for piece in given for stretch in piece.stretches()])
    return FileBytes(file, 0, given[0].dtype, tuple(shape))


def _in_order(tensor: Any) -> FileBytes | None:
    """The view's numbers one after another, as they are stored."""
    if tensor.is_contiguous():
        return _stretch_of(tensor, tuple(tensor.shape))
    if len(tensor) <= _MOST_STRETCHES and tensor[0].is_contiguous():
        return _one_file((_stretch_of(row, (row.numel(),)) for row in tensor), tensor.shape)
    return _filed(tensor) if tensor.nbytes >= _LEAST_FILED_BYTES else None


def _stretch_of(tensor: Any, shape: tuple[int, ...]) -> FileBytes:
    stored: FileBytes = tensor.weight.stored
    return stored.window(stored.dtype, tensor.storage_offset(), shape)


def _filed(tensor: Any) -> FileBytes:
    stored, shape = tensor.weight.stored, tuple(tensor.shape)
    nbytes = tensor.numel() * stored.dtype.itemsize
    filed = FileBytes(ScratchFile(scratch_folder(None), nbytes), 0, stored.dtype, shape)
    # Unless the first dimension is the outermost in the file too, any slice needs all of it.
    is_sliced = tensor.stride(0) == max(tensor.stride())
    height = max(_SLICE_BYTES * len(tensor) // nbytes, 1) if is_sliced else len(tensor)
    for start in range(0, len(tensor), height):
        part = tensor[start : start + height]
        span = 1 + sum((n - 1) * step for n, step in zip(part.shape, part.stride(), strict=True))
        numbers = _stretch_of(part, (span,)).read().as_strided(part.shape, part.stride())
        filed[start : start + height].write(numbers.contiguous())
    return filed
