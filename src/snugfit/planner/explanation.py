"""Puts a plan into words: where the memory goes, and what is done to fit."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from snugfit.graph import operations as ops
from snugfit.graph.values import Role, Tier
from snugfit.sizes import counted, format_breakdown, format_duration, format_size

if TYPE_CHECKING:
    from snugfit.planner.plan import Plan

ARENA_LABEL = "activations and gradients"
SHAPES_NOTE = "The plan is for shapes up to"
_PLACES = {Tier.PINNED: "in pinned CPU memory", Tier.FILE: "on disk"}
_ROLES_OF_PARTS = {
    "weights": (Role.FROZEN, Role.TRAINABLE),
    "optimizer state": (Role.OPTIMIZER_STATE,),
    "accumulated gradients": (Role.GRADIENT,),
}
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


def describe(plan: "Plan", verbose: bool) -> str:
    budget = f" of {format_size(plan.budget_bytes)}" if plan.budget_bytes else ""
    if plan.graph.tier is Tier.DEVICE and not plan.is_whole_process:
        budget += " of GPU memory"
    cached = " (cached)" if plan.cached and verbose else ""
    without = f"{ARENA_LABEL} would take {format_size(plan.unplanned_bytes)}"
    if plan.outside:
        whole = f"the same step would take about {format_size(plan.eager_bytes)}"
        without = f"{whole}, and its {without}" if verbose else whole
    notes = [n for n in (*plan.graph.notes, *plan.notes) if verbose or SHAPES_NOTE not in n]
    lines = [
        f"Plan: peak {format_size(plan.peak_bytes)}{budget}, "
        f"about {format_duration(plan.step_seconds)} a step{cached}",
        format_breakdown(plan.parts(), dict(_elsewhere(plan))),
        f"Without snugfit, {without}.",
        *(f"  {choice}" for choice in (_choices(plan) if verbose else _main_choices(plan))),
        *(f"Note: {note}" for note in notes),
    ]
    return "\n".join(lines)


def _elsewhere(plan: "Plan") -> Iterator[tuple[str, str]]:
    """Says where the rest is, of each part that is not all in memory."""
    for part, roles in _ROLES_OF_PARTS.items():
        sizes = {p: sum(plan.graph.bytes_of(role, t) for role in roles) for t, p in _PLACES.items()}
        if listed := [f"{format_size(n)} {place}" for place, n in sizes.items() if n]:
            yield part, f"and {' and '.join(listed)}, read as needed"
    if plan.spill_bytes:
        place = _PLACES[Tier.PINNED if plan.pins_spills else Tier.FILE]
        yield ARENA_LABEL, f"and {format_size(plan.spill_bytes)} {place}, read as needed"


def _main_choices(plan: "Plan") -> Iterator[str]:
    """The choices that cost time or wear a disk."""
    if plan.micro_batches > 1:
        yield f"Splits the batch into {plan.micro_batches} micro-batches."
    if repeats := [step.cost.seconds for step in plan.steps if step.repeat]:
        share = sum(repeats) * plan.micro_batches / (plan.step_seconds or 1)
        if round(share, 2):
            yield f"Recomputes some activations, in {min(share, 1):.0%} of a step's time."
    if plan.scratch_bytes and plan.written_bytes:
        yield f"Writes {format_size(plan.written_bytes)} to scratch files in each step."


def _choices(plan: "Plan") -> Iterator[str]:
    if plan.micro_batches > 1:
        yield f"Splits the batch into {plan.micro_batches} micro-batches."
    if repeats := [step for step in plan.steps if step.repeat]:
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
    if (tiles := plan.graph.sequence_tiles()) > 1:
        yield f"Runs the layers on {tiles} tiles of the sequence in turn."
    for step in plan.steps:
        loop = step.operation.body
        if step.tiling and step.tiling.rows < loop.rows:
            skips = ", and skips rows with no label" if loop.labels is not None else ""
            yield (
                f"Runs {_part_name(step.operation.source)} and its loss {step.tiling.rows} of "
                f"{loop.rows} rows at a time{skips}."
            )
    for layer in (s.operation.source for s in plan.steps if s.operation.name == ops.CACHE):
        yield f"Caches on disk each example's output of {layer}, to skip the frozen layers."
    if plan.pruned:
        operations = counted(plan.pruned, "operation")
        yield f"Runs {operations} only on the one position that reaches the loss."
    if sharing := plan.sharing:
        share = sharing.owned_bytes / max(sharing.trained_bytes, 1)
        yield (
            f"Sums {format_size(sharing.trained_bytes)} of gradients over {sharing.workers} "
            f"workers in {counted(sharing.buckets, 'bucket')}, and updates {share:.0%} of the "
            "weights on this worker."
        )
    yield from _unpacking(plan)
    yield from _paging(plan)
    if plan.segments:
        yield (
            f"Replays {sum(map(len, plan.segments)):,} of {len(plan.steps):,} operations as "
            f"{counted(len(plan.segments), plan.segment_name)}, once a batch shape repeats."
        )
    yield from (text.format(plan.counts[k]) for k, text in _COUNTED.items() if plan.counts[k])


def _unpacking(plan: "Plan") -> Iterator[str]:
    operations = [step.operation for step in plan.steps]
    sources = {op.output.value: op.args[0].value for op in operations if op.name == ops.READ}
    views = (view for operation in operations for view in operation.inputs())
    packed = {sources.get(view.value, view.value) for view in views if view.packing}
    packed |= {number for number, value in enumerate(plan.graph.values) if value.density < 0.5}
    if packed:
        nbytes = sum(plan.graph.values[value].stored_bytes for value in packed)
        weights = counted(len(packed), "quantized weight")
        yield f"Unpacks {weights} ({format_size(nbytes)}), each as it is used."


def _paging(plan: "Plan") -> Iterator[str]:
    paged = {
        "pinned CPU memory": _paged_in(plan, Tier.PINNED),
        "disk": _paged_in(plan, Tier.FILE),
    }
    if not any(paged.values()):
        return
    yield from (f"Pages {listed} to {place}." for place, listed in paged.items() if listed)
    written = format_size(plan.written_bytes) if plan.written_bytes else "nothing"
    space = f" Scratch files take {format_size(plan.scratch_bytes)}." if plan.scratch_bytes else ""
    yield f"Reads {format_size(plan.read_bytes)} and writes {written} in each step.{space}"
    if aside := [step.traffic for step in plan.steps if step.aside]:
        nbytes = sum(traffic.read_bytes + traffic.written_bytes for traffic in aside)
        yield f"Copies {format_size(nbytes)} of that while the GPU computes."
    if streamed := sum(step.operation.name == ops.STREAMED for step in plan.all_steps()):
        yield f"Reads large weights a block at a time in {counted(streamed, 'matrix product')}."


def _paged_in(plan: "Plan", tier: Tier) -> str:
    paged = {label: plan.graph.bytes_of(role, tier) for role, label in _PAGED.items()}
    if plan.pins_spills == (tier is Tier.PINNED):
        paged[ARENA_LABEL] = plan.spill_bytes
    return ", ".join(f"{format_size(n)} of {label}" for label, n in paged.items() if n)


def _part_name(source: str) -> str:
    """A module's name, without the path that tells one repeated block from another."""
    inside_block = re.split(r"\.\d+\.", source)[-1]
    if inside_block == source and not source[-1:].isdigit():
        return source.rpartition(".")[2] or "the model"
    return re.sub(r"\.\d+$", "", inside_block)
