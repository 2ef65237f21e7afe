"""Works on tensors that may live in scratch files, without making them resident."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from snugfit.graph.costs import PIECE_BYTES
from snugfit.weights.scratch import locate
from snugfit.weights.storage import FileBytes, grain_of


def piece_bytes(tensor: torch.Tensor) -> int:
    return PIECE_BYTES * grain_of(tensor)


def piece_count(tensor: torch.Tensor, unit: int = 1) -> int:
    """The elements in a piece that is a multiple of `unit`."""
    return max(piece_bytes(tensor) // tensor.element_size() // max(unit, 1), 1) * unit


def stretch_of(tensor: torch.Tensor) -> FileBytes | None:
    """The bytes from the tensor's first element to its last, if it is in a scratch file."""
    if (found := locate(tensor)) is None or not tensor.numel():
        return None
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return found.window(tensor.dtype, int(tensor.storage_offset()), (last + 1,))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The tensor's dimensions, starting with the one that has the longest stride."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def flat_views(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """The tensors as vectors with their elements in one order, if their layouts allow it."""
    order = memory_order(tensors[0])
    ordered = [tensor.permute(order) for tensor in tensors]
    return [t.view(-1) for t in ordered] if all(t.is_contiguous() for t in ordered) else None


def staged(
    changed: Sequence[torch.Tensor], read: Sequence[torch.Tensor], in_pieces: bool, unit: int = 1
) -> Iterator[list[torch.Tensor]]:
    """Matching parts of tensors of one shape, in the first one's memory.

    The `changed` are written back. Unless `in_pieces`, there is one part, in their own layouts.
    """
    tensors = [*changed, *read]
    first, count = tensors[0], piece_count(tensors[0], unit)
    flat = flat_views(tensors) if in_pieces and first.numel() > count else None
    buffers: dict[int, torch.Tensor] = {}
    for views in zip(*(vector.split(count) for vector in flat), strict=True) if flat else [tensors]:
        parts, stretches = list(views), [stretch_of(view) for view in views]
        for number, (view, stretch) in enumerate(zip(views, stretches, strict=True)):
            if stretch:
                if number not in buffers:
                    buffers[number] = first.new_empty(stretch.shape, dtype=view.dtype)
                buffers[number] = stretch.read_into(buffers[number][: stretch.shape[0]])
                parts[number] = buffers[number].as_strided(view.shape, view.stride())
        yield parts
        for number, stretch in enumerate(stretches[: len(changed)]):
            if stretch:
                stretch.write(buffers[number])


def norm(tensor: torch.Tensor, in_pieces: bool) -> torch.Tensor:
    """The norm rounds alike whether or not the tensor is paged."""
    parts = staged([], [tensor], in_pieces)
    norms = [torch.linalg.vector_norm(part) for (part,) in parts]
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return total


def stretches_of(tensors: Iterable[torch.Tensor | None]) -> list[FileBytes]:
    return [found for t in tensors if t is not None and (found := stretch_of(t))]
