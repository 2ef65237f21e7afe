"""Describes the tensors that pass between eager code and a graph, without their values."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from snugfit.graph.symbolic_sizes import Sizes, resolved
from snugfit.graph.values import View
from snugfit.tracing.dynamic_shapes import dense_strides
from snugfit.tracing.pytree import Structure, flatten, unflatten
from snugfit.tracing.recorder import Recorder


class TensorLayout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    place: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device)

    @classmethod
    def of_view(cls, view: View, place: torch.device, sizes: Sizes | None = None) -> "TensorLayout":
        """With no `sizes`, they are those that were traced."""
        shape, strides = (
            tuple([resolved(n, sizes) if sizes else int(n) for n in numbers])
            for numbers in (view.shape, view.strides)
        )
        return cls(getattr(torch, view.dtype), shape, strides, place)

    @property
    def is_broadcast(self) -> bool:
        return any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))

    def dense(self) -> "TensorLayout":
        """The layout of such a tensor's clone."""
        order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        strides = dense_strides(self.shape, sorted(order) if self.is_broadcast else order)
        return self._replace(strides=tuple(strides))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.place)

    def holds(self, other: "TensorLayout") -> bool:
        """Whether the two put each element in the same place."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        is_alike = (self[:2], self.place) == (other[:2], other.place)
        return is_alike and all(n < 2 or a == b for n, a, b in steps)


class TreeLayout(NamedTuple):
    """A pytree without its distinct tensors. `places` says which of those each leaf is."""

    structure: Structure
    places: tuple[int, ...]

    @classmethod
    def of(
        cls, tree: Any, other: Callable[[Any, str], object]
    ) -> tuple["TreeLayout", list[torch.Tensor]]:
        named, structure = flatten(tree, "", other)
        numbers = {tensor: n for n, tensor in enumerate(dict.fromkeys(named.values()))}
        return cls(structure, tuple(numbers[t] for t in named.values())), list(numbers)

    def around(self, tensors: Sequence[torch.Tensor]) -> Any:
        return unflatten(self.structure, [tensors[place] for place in self.places])


def copy_between(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy between two tensors of one layout, in which elements may overlap."""
    steps = zip(target.shape, target.stride(), strict=True)
    span = 1 + sum((n - 1) * step for n, step in steps) if target.numel() else 0
    target.as_strided([span], [1]).copy_(source.as_strided([span], [1]))
    return target


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy a tensor of the same shape. If the target is broadcast, the source must be so too."""
    is_broadcast = TensorLayout.of(target).is_broadcast
    return copy_between(target, source) if is_broadcast else target.copy_(source)


class SizeGuesser:
    """Makes fakes for eager code's tensors, in a trace whose sizes may vary.

    Eager code shows only numbers. One that equals a varying size is taken to be that size, and each
    step checks the guess.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._known = recorder, dict[int, Any]()
        self.learn(recorder.inputs)
        leading = {self._traced(t)[0]: t.shape[0] for t in recorder.inputs if t.dim()}
        for traced, size in list(self._known.items()):
            # Labels are shifted by one, and examples are laid end to end.
            for near, formula in ((traced, size), (traced - 1, size - 1), (traced + 1, size + 1)):
                self._known.setdefault(near, formula)
                for count, rows in leading.items():
                    self._known.setdefault(count * near, rows * formula)
        self._known.pop(1, None)

    def learn(self, fakes: Iterable[torch.Tensor]) -> None:
        for fake in fakes:
            for traced, size in zip(self._traced(fake), fake.shape, strict=True):
                if isinstance(size, torch.SymInt):
                    self._known.setdefault(traced, size)

    def fake(self, layout: TensorLayout) -> torch.Tensor:
        shape = [self._known.get(n, n) if n > 1 else n for n in layout.shape]
        if any(isinstance(n, torch.SymInt) for n in shape):
            axes = [axis for axis, step in enumerate(layout.strides) if step]
            order = sorted(axes, key=lambda axis: -layout.strides[axis])
            layout = layout._replace(shape=tuple(shape), strides=tuple(dense_strides(shape, order)))
        with self._recorder.paused():
            return layout.empty()

    def _traced(self, fake: torch.Tensor) -> list[int]:
        return [int(n) for n in self._recorder.view_of(fake).shape]
