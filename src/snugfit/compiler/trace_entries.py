"""A trace as a step keeps it: with the key of the batches that it serves, and its plans."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.compiler.compiled_step import CompiledStep
from snugfit.compiler.shape_buckets import ShapeBucket
from snugfit.eager.assumptions import SizeCounter
from snugfit.eager.runner import whole_of
from snugfit.eager.whole_step import size_of
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.kernels.calls import Mispredicted
from snugfit.tracing.dynamic_shapes import DynamicShape, Outline, Pattern
from snugfit.tracing.pytree import Structure
from snugfit.tracing.tracer import Trace
from snugfit.weights.stored_weight import StoredWeight


class TraceKey(NamedTuple):
    """A step that runs eagerly as a whole takes any batch, so has no `structure` or `shape`.

    Where sizes vary, the `shape` is a `Pattern`. It takes each size that is counted from the
    batch's values for the length of one more tensor.
    """

    structure: Structure | None
    shape: Hashable
    conditions: Hashable

    def with_counts(self, counts: Sequence[int]) -> "TraceKey":
        return self._replace(shape=(self.shape, *counts)) if counts else self

    def is_like(self, other: "TraceKey") -> bool:
        """Whether the two differ at most in their shapes."""
        return (self.structure, self.conditions) == (other.structure, other.conditions)


@dataclass(eq=False)
class TraceEntry:
    """A trace, and its plans by whether they update and by their bucket.

    Several with one key take other branches. `outline` is that of the batch that was traced.
    """

    key: TraceKey
    trace: Trace
    outline: Outline | None
    counter: SizeCounter
    layouts: list[tuple[Hashable, ...]] = field(init=False)
    compiled: dict[tuple[bool, ShapeBucket], CompiledStep] = field(default_factory=dict)
    refused: set[tuple[bool, ShapeBucket]] = field(default_factory=set)
    steps: int = 0

    def __post_init__(self) -> None:
        self.note_layouts()

    def note_layouts(self) -> None:
        self.layouts = _layouts_of(self.trace.tensors)

    def is_current(self) -> bool:
        return self.layouts == _layouts_of(self.trace.tensors)

    def is_for_other_frozen(self) -> bool:
        """Whether it is out of date only in which weights are frozen."""
        now = _layouts_of(self.trace.tensors)
        return now != self.layouts and [x[1:] for x in now] == [x[1:] for x in self.layouts]

    def uses_weights_of(self, model: torch.nn.Module) -> bool:
        """Whether all its weights are the model's. Others may have been replaced, and be dead."""
        own = set(map(id, model.parameters()))
        return all(id(t) in own for t in self.trace.tensors if isinstance(t, torch.nn.Parameter))

    def has_shape_of(self, pattern: Pattern) -> bool:
        """Whether it is a trace of one shape, which the pattern might come to cover."""
        return self.outline is not None and self.outline.kinds == pattern.kinds

    def is_outgrown_by(self, batch: Any) -> bool:
        whole = whole_of(self.trace)
        return whole is not None and size_of(batch) > whole.size

    def counts_in(self, key: TraceKey, inputs: Sequence[torch.Tensor]) -> list[int] | None:
        """The sizes that another batch's values give, if this trace can tell."""
        if not self.key.is_like(key):
            return None
        sizes: Sizes | None = {} if self.key == key.with_counts(self.counter.traced) else None
        entries: Sequence[int | str] = self.counter.traced
        if isinstance(pattern := self.key.shape, Pattern) and (outline := outline_of(inputs)):
            sizes, entries = pattern.leading_sizes(outline), pattern.entries[len(outline.numbers) :]
        # The trace may not hold for these sizes.
        with suppress(RuntimeError, IndexError, Mispredicted):
            return None if sizes is None else self.counter.counts(inputs, sizes, entries)
        return None


class Found(NamedTuple):
    """An entry for a batch, and the batch's tensors. It `is_new` if this very batch was traced."""

    entry: TraceEntry
    inputs: list[torch.Tensor]
    shape: DynamicShape | None
    is_new: bool

    @property
    def sizes(self) -> Sizes:
        return self.shape.sizes if self.shape else {}


def outline_of(tensors: Sequence[torch.Tensor], counts: Sequence[int] = ()) -> Outline | None:
    """Returns None for a batch that could not be traced."""
    is_plain = all(
        t.layout is torch.strided and not (t.is_nested or t.is_conj() or t.requires_grad)
        for t in tensors
    )
    vectors = [torch.empty(count, dtype=torch.uint8, device="meta") for count in counts]
    return Outline.of([*tensors, *vectors]) if tensors and is_plain else None


def _layouts_of(tensors: Sequence[torch.Tensor]) -> list[tuple[Hashable, ...]]:
    """All that a trace takes for granted about the real tensors that it used."""
    sharing: dict[int, int] = {}
    return [
        (
            tensor.requires_grad,
            (tensor.weight, id(tensor.weight.stored))
            if isinstance(tensor, StoredWeight)
            else sharing.setdefault(id(tensor.untyped_storage()), index),
            (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device),
            private_torch.has_gradient_hooks(tensor),
        )
        for index, tensor in enumerate(tensors)
    ]


def kinds_of(tensors: Sequence[torch.Tensor]) -> Hashable:
    return tuple(
        (
            t.dtype,
            t.is_nested or t.shape,
            t.device,
            t.requires_grad,
            t.is_conj(),
            t.layout is torch.strided and not t.is_nested and t.stride(),
        )
        for t in tensors
    )
