"""Infers which sizes of a batch vary together, from the batches seen so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

Numbers = Sequence[int]


class Kind(NamedTuple):
    """A tensor without its sizes. If it is dense, `order` has its dimensions, outermost first."""

    dtype: torch.dtype
    rank: int
    order: tuple[int, ...] | None


@dataclass(frozen=True)
class Outline:
    """A batch's layout. `numbers` has each tensor's sizes, then its strides unless it is dense."""

    kinds: tuple[Kind, ...]
    numbers: tuple[int, ...]

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> "Outline":
        kinds, numbers = [], []
        for tensor in tensors:
            strides = tensor.stride()
            order = tuple(sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True))
            is_dense = dense_strides(tensor.shape, order) == list(strides)
            kinds.append(Kind(tensor.dtype, tensor.dim(), order if is_dense else None))
            numbers += [*tensor.shape, *(() if is_dense else strides)]
        return cls(tuple(kinds), tuple(numbers))

    def differs_only_in_rows(self, other: Numbers) -> bool:
        """Whether only leading sizes differ from `other`, the numbers of a batch of these kinds."""
        counts = (rank * (2 if order is None else 1) for _, rank, order in self.kinds)
        leading = set(accumulate(counts, initial=0))
        return all(n == other[i] or i in leading for i, n in enumerate(self.numbers))


@dataclass(frozen=True)
class Pattern:
    """For each of an outline's numbers, the name of a size or else the number itself."""

    kinds: tuple[Kind, ...]
    entries: tuple[int | str, ...]

    @classmethod
    def of(cls, outline: Outline, earlier: Sequence[Numbers]) -> "Pattern":
        """Name one size for numbers that have always been equal. PyTorch specialises 0 and 1."""
        names: dict[tuple[int, ...], str] = {}
        entries = (
            names.setdefault(seen, f"size{len(names)}")
            if len(set(seen)) > 1 and seen[0] > 1
            else seen[0]
            for seen in zip(outline.numbers, *earlier, strict=True)
        )
        return cls(outline.kinds, tuple(entries))

    def sizes_of(self, numbers: Numbers) -> dict[str, int] | None:
        """The value of each named size, or None unless the numbers follow the pattern."""
        sizes = {e: n for e, n in zip(self.entries, numbers, strict=True) if isinstance(e, str)}
        return sizes if self.numbers_at(sizes) == list(numbers) else None

    def leading_sizes(self, outline: Outline) -> dict[str, int] | None:
        """As `sizes_of`, for an outline of only the pattern's first tensors."""
        if self.kinds[: len(outline.kinds)] != outline.kinds:
            return None
        return Pattern(outline.kinds, self.entries[: len(outline.numbers)]).sizes_of(
            outline.numbers
        )

    def numbers_at(self, sizes: dict[str, Any]) -> list[Any]:
        return [sizes[entry] if isinstance(entry, str) else entry for entry in self.entries]

    def layouts(self, sizes: dict[str, Any]) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each tensor's shape and strides."""
        numbers = iter(self.numbers_at(sizes))
        for _, rank, order in self.kinds:
            shape = [next(numbers) for _ in range(rank)]
            given = [next(numbers) for _ in range(rank if order is None else 0)]
            yield shape, given if order is None else dense_strides(shape, order)


class DynamicShape(NamedTuple):
    """A pattern, and its sizes in one batch."""

    pattern: Pattern
    sizes: dict[str, int]


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """`order` has the dimensions, outermost first. One that it lacks is broadcast."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides
