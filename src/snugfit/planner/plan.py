"""A plan: what runs, in what order, by which kernel, and where each value lives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost
from snugfit.graph.io_traffic import NO_TRAFFIC, Traffic
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role, Tier
from snugfit.planner import explanation

_PAGED = (Role.FROZEN, Role.TRAINABLE, Role.OPTIMIZER_STATE, Role.GRADIENT)


@dataclass(frozen=True, slots=True)
class Instruction:
    """One run of the graph's operation number `index`.

    `offsets` place the temporary values that the operation reads and writes. `workspace` is the
    offset and the size of a loop's own arena, or of a kernel's scratch. Without a pool, the offsets
    in `frees` are released afterwards. An instruction that runs `aside` is a copy on a side stream,
    which is finished only at its `AWAIT`.
    """

    index: int
    operation: Operation
    offsets: Mapping[int, int]
    cost: Cost
    traffic: Traffic = NO_TRAFFIC
    repeat: bool = False
    workspace: tuple[int, int] = (0, 0)
    frees: tuple[int, ...] = ()
    tiling: "Tiling | None" = None
    aside: bool = False


@dataclass(frozen=True)
class Tiling:
    """How a loop runs: `rows` at a time, each tile by the plan `body`."""

    rows: int
    body: "Plan"

    def seconds(self, total_rows: int) -> float:
        return self.body.step_seconds * total_rows / self.rows


@dataclass(frozen=True)
class Recipe:
    """The search's decisions, from which the same plan can be made again without searching.

    `tiles` numbers the tile size, and `kept` lists the pageable slots that stay in memory. An arena
    of `floor_bytes` is known to be possible without spills, though a smaller one may be. Copies of
    up to `lead_bytes` run on a side stream.
    """

    order: tuple[int, ...] = ()
    tiles: int = 0
    kept: tuple[int, ...] = ()
    spill_level: int | None = None
    floor_bytes: int = 0
    lead_bytes: int = 0


@dataclass(frozen=True)
class Sharing:
    """This worker's share of data-parallel training. `in_flight_bytes` can be sent at once."""

    workers: int
    buckets: int
    trained_bytes: int
    owned_bytes: int
    in_flight_bytes: int


@dataclass(frozen=True)
class Plan:
    """The planner's result. Printed, a plan explains its choices.

    `arena_bytes` holds the graph's temporary values. `outside` lists the rest of the process, where
    that is known, and `peak_bytes` is their sum. `step_seconds` is a prediction. A step reads
    about `read_bytes` from files, and writes `written_bytes` to `scratch_bytes` of scratch files.
    The batch runs as `micro_batches` pieces, each by these steps. A `cached` plan was made from the
    decisions of an earlier search.

    On a GPU, the peak is that of GPU memory. `pinned_bytes` are offloaded to pinned CPU memory, and
    what a step reads and writes there counts as file traffic.
    """

    graph: Graph = field(repr=False)
    steps: tuple[Instruction, ...] = field(repr=False)
    arena_bytes: int
    step_seconds: float
    pooled: bool = field(repr=False)
    buffer_bytes: tuple[int, ...] = field(repr=False)
    live_bytes: int = field(repr=False)
    counts: Mapping[str, int] = field(repr=False)
    read_bytes: int = 0
    written_bytes: int = 0
    scratch_bytes: int = 0
    micro_batches: int = 1
    cached: bool = False
    recipe: Recipe = field(default=Recipe(), repr=False)
    # The size of the values that could have been paged, and stay in memory.
    kept_bytes: int = field(default=0, repr=False)
    # The traffic of the update from `.grad`, if one follows these steps.
    closing: Traffic = field(default=NO_TRAFFIC, repr=False)
    # What opaque operations may keep in memory for their backward passes.
    tape_bytes: int = field(default=0, repr=False)
    unplanned_bytes: int = field(default=0, repr=False)
    # How many operations leave out the positions that cannot reach the loss.
    pruned: int = field(default=0, repr=False)
    pins_spills: bool = field(default=False, repr=False)
    # The runs of steps that use graph replay on a GPU, and what the device calls such a graph.
    segments: tuple[range, ...] = field(default=(), repr=False)
    segment_name: str = field(default="graph", repr=False)
    outside: tuple[tuple[str, int], ...] = field(default=(), repr=False)
    # Whether those count all of the process, although it computes on a GPU.
    is_whole_process: bool = field(default=False, repr=False)
    sharing: Sharing | None = field(default=None, repr=False)
    budget_bytes: int | None = None
    notes: tuple[str, ...] = field(default=(), repr=False)

    @property
    def peak_bytes(self) -> int:
        return self.arena_bytes + sum(nbytes for _, nbytes in self.outside)

    @property
    def spill_bytes(self) -> int:
        """The size of the file that temporary values are spilled to."""
        spills = (step.operation.args for step in self.steps if step.operation.name == ops.SPILL)
        return max((offset + int(view.nbytes) for offset, view in spills), default=0)

    @property
    def pinned_bytes(self) -> int:
        persistent_bytes = sum(self.graph.bytes_of(role, Tier.PINNED) for role in _PAGED)
        return persistent_bytes + (self.spill_bytes if self.pins_spills else 0)

    def redrawn(self) -> set[int]:
        """The random operations that are repeated, and so save and restore the generator."""
        return {step.index for step in self.steps if step.repeat and step.operation.random}

    def uses_disk(self, step: Instruction) -> bool:
        if step.operation.name in (ops.SPILL, ops.RELOAD):
            return not self.pins_spills
        return any(self.graph.values[value].tier is Tier.FILE for value in step.operation.reads)

    def update_of(self, batches: int) -> "Plan":
        """The plan with the time and traffic of an update that accumulates this many batches."""
        return replace(
            self,
            step_seconds=self.step_seconds * batches + self.closing.seconds({}),
            read_bytes=self.read_bytes * batches + self.closing.read_bytes,
            written_bytes=self.written_bytes * batches + self.closing.written_bytes,
            closing=NO_TRAFFIC,
        )

    def parts(self) -> list[tuple[str, int]]:
        """The name and the size of each part of the peak."""
        return [*self.outside, (explanation.ARENA_LABEL, self.arena_bytes)]

    def all_steps(self) -> list[Instruction]:
        """The steps, and those of the loops' bodies."""
        inner = [s for step in self.steps if step.tiling for s in step.tiling.body.steps]
        return [*self.steps, *inner]

    @property
    def eager_bytes(self) -> int:
        """About what the step would take with nothing recomputed, tiled or paged."""
        tiers = (Tier.FILE, Tier.PINNED)
        paged_bytes = sum(self.graph.bytes_of(role, tier) for role in _PAGED for tier in tiers)
        return self.peak_bytes - self.arena_bytes + paged_bytes + self.unplanned_bytes

    def describe(self, verbose: bool = False) -> str:
        """Explains the plan. If `verbose`, as when it is printed, that has each of its choices."""
        return explanation.describe(self, verbose)

    def __str__(self) -> str:
        return self.describe(verbose=True)
