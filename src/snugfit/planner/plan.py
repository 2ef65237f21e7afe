"""A plan: what runs, in what order, by which kernel, and where each value lives."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost
from snugfit.graph.io_traffic import NO_TRAFFIC, Traffic
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role, Tier
from snugfit.sizes import counted, format_breakdown, format_duration, format_size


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
    `read_bytes` from files, and writes `written_bytes` to `scratch_bytes` of scratch files. The
    batch runs as `micro_batches` pieces, each by these steps. A `cached` plan was made from the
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
        return [*self.outside, (_ARENA_LABEL, self.arena_bytes)]

    def all_steps(self) -> list[Instruction]:
        """The steps, and those of the loops' bodies."""
        inner = [s for step in self.steps if step.tiling for s in step.tiling.body.steps]
        return [*self.steps, *inner]

    def __str__(self) -> str:
        budget = f" of {format_size(self.budget_bytes)}" if self.budget_bytes else ""
        if self.graph.tier is Tier.DEVICE and not self.is_whole_process:
            budget += " of GPU memory"
        cached = " (cached)" if self.cached else ""
        lines = [
            f"Plan: peak {format_size(self.peak_bytes)}{budget}, "
            f"about {format_duration(self.step_seconds)} a step{cached}",
            format_breakdown(self.parts()),
            f"Without snugfit, {_ARENA_LABEL} would take {format_size(self.unplanned_bytes)}.",
            *(f"  {choice}" for choice in self._choices()),
            *(f"Note: {note}" for note in (*self.graph.notes, *self.notes)),
        ]
        return "\n".join(lines)

    def _choices(self) -> Iterator[str]:
        if self.micro_batches > 1:
            yield f"Splits the batch into {self.micro_batches} micro-batches."
        if repeats := [step for step in self.steps if step.repeat]:
            seconds: dict[str, float] = defaultdict(float)
            for step in repeats:
                seconds[_part_name(step.operation.source)] += step.cost.seconds
            slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:3]
            yield (
                f"Recomputes {counted(len(repeats), 'operation')} in "
                f"{format_duration(sum(seconds.values()))}, mostly in {', '.join(slowest)}."
            )
        else:
            yield "Recomputes nothing."
        if (tiles := self.graph.sequence_tiles()) > 1:
            yield f"Runs the layers on {tiles} tiles of the sequence in turn."
        for step in self.steps:
            loop = step.operation.body
            if step.tiling and step.tiling.rows < loop.rows:
                skips = ", and skips rows with no label" if loop.labels is not None else ""
                yield (
                    f"Runs {_part_name(step.operation.source)} and its loss {step.tiling.rows} of "
                    f"{loop.rows} rows at a time{skips}."
                )
        for layer in (s.operation.source for s in self.steps if s.operation.name == ops.CACHE):
            yield f"Caches on disk each example's output of {layer}, to skip the frozen layers."
        if self.pruned:
            operations = counted(self.pruned, "operation")
            yield f"Runs {operations} only on the one position that reaches the loss."
        if sharing := self.sharing:
            share = sharing.owned_bytes / max(sharing.trained_bytes, 1)
            yield (
                f"Sums {format_size(sharing.trained_bytes)} of gradients over {sharing.workers} "
                f"workers in {counted(sharing.buckets, 'bucket')}, and updates {share:.0%} of the "
                "weights on this worker."
            )
        yield from self._unpacking()
        yield from self._paging()
        if self.segments:
            yield (
                f"Replays {sum(map(len, self.segments)):,} of {len(self.steps):,} operations as "
                f"{counted(len(self.segments), self.segment_name)}, once a batch shape repeats."
            )
        yield from (text.format(self.counts[k]) for k, text in _COUNTED.items() if self.counts[k])

    def _unpacking(self) -> Iterator[str]:
        operations = [step.operation for step in self.steps]
        sources = {op.output.value: op.args[0].value for op in operations if op.name == ops.READ}
        views = (view for operation in operations for view in operation.inputs())
        packed = {sources.get(view.value, view.value) for view in views if view.packing}
        packed |= {number for number, value in enumerate(self.graph.values) if value.density < 0.5}
        if packed:
            nbytes = sum(self.graph.values[value].stored_bytes for value in packed)
            weights = counted(len(packed), "quantized weight")
            yield f"Unpacks {weights} ({format_size(nbytes)}), each as it is used."

    def _paging(self) -> Iterator[str]:
        paged = {
            "pinned CPU memory": self._paged_in(Tier.PINNED),
            "disk": self._paged_in(Tier.FILE),
        }
        if not any(paged.values()):
            return
        yield from (f"Pages {listed} to {place}." for place, listed in paged.items() if listed)
        written = format_size(self.written_bytes) if self.written_bytes else "nothing"
        space = (
            f" Scratch files take {format_size(self.scratch_bytes)}." if self.scratch_bytes else ""
        )
        yield f"Reads {format_size(self.read_bytes)} and writes {written} in each step.{space}"
        if aside := [step.traffic for step in self.steps if step.aside]:
            nbytes = sum(traffic.read_bytes + traffic.written_bytes for traffic in aside)
            yield f"Copies {format_size(nbytes)} of that while the GPU computes."
        if streamed := sum(step.operation.name == ops.STREAMED for step in self.all_steps()):
            yield f"Reads large weights a block at a time in {counted(streamed, 'matrix product')}."

    def _paged_in(self, tier: Tier) -> str:
        paged = {label: self.graph.bytes_of(role, tier) for role, label in _PAGED.items()}
        if self.pins_spills == (tier is Tier.PINNED):
            paged[_ARENA_LABEL] = self.spill_bytes
        return ", ".join(f"{format_size(n)} of {label}" for label, n in paged.items() if n)


_ARENA_LABEL = "activations and gradients"
_PAGED = {
    Role.FROZEN: "frozen weights",
    Role.TRAINABLE: "trainable weights",
    Role.OPTIMIZER_STATE: "optimizer state",
    Role.GRADIENT: "accumulated gradients",
}
_COUNTED = {
    "early_update": "Updates {} weights during the backward pass.",
    "fuse": "Fuses {} operations into their neighbours.",
    "in_place": "Runs {} operations in place.",
    "reorder": "Reorders {} operations to free memory sooner.",
    "choose_kernels": "Runs {} operations with kernels that beat PyTorch's own on this machine.",
}


def _part_name(source: str) -> str:
    """A module's name, without the path that tells one repeated block from another."""
    inside_block = re.split(r"\.\d+\.", source)[-1]
    if inside_block == source and not source[-1:].isdigit():
        return source.rpartition(".")[2] or "the model"
    return re.sub(r"\.\d+$", "", inside_block)
