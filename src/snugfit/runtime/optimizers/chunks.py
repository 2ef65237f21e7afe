"""One weight's update, as the chunks that its rule is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from snugfit.runtime.chunking import staged, stretch_of
from snugfit.weights.scratch import locate


class UpdateObserver(Protocol):
    """While an observer is sampling, it is shown each chunk of each gradient and weight."""

    @property
    def is_sampling(self) -> bool: ...

    def see_gradient(self, parameter: torch.Tensor, part: torch.Tensor) -> None: ...

    def see_change(
        self, parameter: torch.Tensor, before: torch.Tensor, after: torch.Tensor
    ) -> None: ...


@dataclass(frozen=True)
class WeightChunks:
    """The gradient is to be multiplied by `unscaling`, and then by the clipping `factor`.

    A weight is cut only `in_pieces`, into multiples of `unit` elements. One that `is_fused` is cut
    only if it has to be, for a fused kernel gives the same bits in chunks and is quicker without.
    `make_room` comes before each chunk, since earlier temporaries may leave holes in the heap.
    """

    weight: torch.Tensor
    gradient: torch.Tensor
    in_pieces: bool = False
    unit: int = 1
    is_fused: bool = False
    unscaling: float | None = None
    factor: torch.Tensor | None = None
    observer: UpdateObserver | None = None
    make_room: Callable[[], None] = lambda: None

    def __call__(self, state: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        changed, observer = [self.weight, *state], self.observer
        is_whole = self.is_fused and not (observer or any(map(locate, (*changed, self.gradient))))
        for chunk in staged(changed, [self.gradient], self.in_pieces and not is_whole, self.unit):
            self.make_room()
            if self.unscaling:
                chunk[-1].mul_(self.unscaling)
            if observer:
                observer.see_gradient(self.weight, chunk[-1])
                before = chunk[0].clone()
            if self.factor is not None:
                chunk[-1].mul_(self.factor)
            yield chunk
            if observer:
                observer.see_change(self.weight, before, chunk[0])

    def survey(self) -> Iterator[list[torch.Tensor]]:
        for part, gradient in staged([], [self.weight, self.gradient], self.in_pieces, self.unit):
            self.make_room()
            gradient = gradient * self.unscaling if self.unscaling else gradient
            yield [part, gradient if self.factor is None else gradient * self.factor]

    @contextmanager
    def whole(self, state: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        stretches = [stretch_of(tensor) for tensor in state]
        held = [
            found.read_into(self.weight.new_empty(found.shape, dtype=t.dtype)) if found else t
            for t, found in zip(state, stretches, strict=True)
        ]
        yield [h.as_strided(t.shape, t.stride()) for h, t in zip(held, state, strict=True)]
        for tensor, found in zip(held, stretches, strict=True):
            if found:
                found.write(tensor)
