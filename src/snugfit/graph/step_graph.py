"""The graph of a step, and a builder for the passes that make new ones."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from snugfit.graph.operations import CONSUMERS, Operation, views_in
from snugfit.graph.values import ITEM_BYTES, Role, Tier, Value, View
from snugfit.sizes import format_size

COMPILED_TYPES = ("float32", "bfloat16")
"""The types that the compiled kernels read and write."""


class CompiledKernels(NamedTuple):
    """They run element-wise programs and cross-entropy, and sums of products of these types."""

    product_types: frozenset[str]


@dataclass(frozen=True)
class Graph:
    """A whole step as data: operations in a valid order, over numbered values.

    `tier` is the memory that the step computes in. `notes` tell the user of anything left out or
    done another way. `compiled` says what snugfit's compiled kernels can do for it.
    """

    values: tuple[Value, ...] = field(repr=False)
    operations: tuple[Operation, ...] = field(repr=False)
    tier: Tier = Tier.HOST
    notes: tuple[str, ...] = ()
    compiled: CompiledKernels | None = None

    def producers(self) -> dict[int, int]:
        """For each value that an operation writes, the index of that operation."""
        return {value: i for i, op in enumerate(self.operations) for value in op.writes}

    def readers(self) -> dict[int, list[int]]:
        """For each value that is read, the indices of the operations that read it."""
        found: dict[int, list[int]] = {}
        for index, operation in enumerate(self.operations):
            for value in operation.reads:
                found.setdefault(value, []).append(index)
        return found

    def changed_slots(self) -> set[int]:
        """The slots of the caller's tensors that are changed in place."""
        olds = (self.values[old] for op in self.operations for old, _ in op.overwrites)
        return {value.slot for value in olds if not value.temporary}

    def changed_before_updates(self) -> set[int]:
        """The values that are changed in place, except by the operations that consume gradients."""
        return {
            old for op in self.operations if op.name not in CONSUMERS for old, _ in op.overwrites
        }

    def must_run(self, operation: Operation) -> bool:
        """Whether the operation matters even if nothing reads its results."""
        changes_caller = any(not self.values[old].temporary for old, _ in operation.overwrites)
        return operation.effect or operation.random or changes_caller

    def sequence_tiles(self) -> int:
        return 1 + max((value.tile or 0 for value in self.values), default=0)

    def is_whole_temporary(self, view: View) -> bool:
        """Whether the view covers a temporary value exactly."""
        value = self.values[view.value]
        return value.temporary and view.nbytes == view.span_bytes == value.nbytes

    def is_on_host(self, view: View) -> bool:
        """Whether the view is in CPU memory although the graph computes on a GPU."""
        return self.tier is not Tier.HOST and self.values[view.value].tier is Tier.HOST

    def works_on_host(self, operation: Operation) -> bool:
        """Whether a GPU's graph runs the operation on the CPU. Scalar inputs do not count."""
        wide = (view for view in operation.inputs() if view.shape)
        return any(map(self.is_on_host, (*wide, *views_in(operation.outputs))))

    def bytes_of(self, role: Role, tier: Tier | None = None) -> int:
        """The size of the caller's tensors of one role, in `tier` or else in the graph's own."""
        tier = tier or self.tier
        held = {v.slot: v.stored_bytes for v in self.values if v.role is role and v.tier is tier}
        return sum(held.values())

    def __str__(self) -> str:
        made = sum(value.nbytes for value in self.values if value.temporary)
        return f"Graph of {len(self.operations)} operations that make {format_size(made)} of values"


class GraphBuilder:
    """Collects values and operations. Given a graph, it keeps that graph's value numbers."""

    def __init__(self, start: Graph | None = None, tier: Tier = Tier.HOST) -> None:
        self.values: list[Value] = list(start.values) if start else []
        self.operations: list[Operation] = []
        self.tier = start.tier if start else tier
        self.compiled = start.compiled if start else None
        self.notes: list[str] = list(start.notes) if start else []

    def add_value(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def temporary(self, nbytes: int, on_host: bool = False) -> int:
        return self.add_value(Value(nbytes, tier=Tier.HOST if on_host else self.tier))

    def tensor(self, dtype: str, shape: tuple[int, ...]) -> View:
        """A contiguous view of a new temporary value."""
        view = View.contiguous(len(self.values), dtype, shape)
        self.temporary(view.nbytes)
        return view

    def tensor_like(self, view: View, dtype: str | None = None) -> View:
        """A view of a new temporary value, with the layout and the tier of a dense `view`."""
        dtype, on_host = dtype or view.dtype, self.values[view.value].tier is Tier.HOST
        value = self.temporary(view.numel * ITEM_BYTES[dtype], on_host)
        return View(value, dtype, view.shape, view.strides)

    def next_version(self, value: int) -> int:
        """The value that `value` becomes when it is changed in place."""
        return self.add_value(replace(self.values[value]))

    def add(self, *operations: Operation) -> None:
        self.operations.extend(operations)

    def build(self, operations: Iterable[Operation] | None = None) -> Graph:
        chosen = self.operations if operations is None else operations
        return Graph(tuple(self.values), tuple(chosen), self.tier, tuple(self.notes), self.compiled)
