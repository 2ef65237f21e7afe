"""Turns a schedule into a plan: lifetimes become buffers, and buffers get offsets in the arena."""

from collections.abc import Mapping

from snugfit.graph import operations as ops
from snugfit.graph.costs import PLAIN_KERNEL, Cost
from snugfit.graph.io_traffic import Traffic
from snugfit.planner import allocator
from snugfit.planner.allocator import Buffer
from snugfit.planner.config import LEVERS, MemoryOptimizationConfig
from snugfit.planner.lifetimes import Timeline, lay_out_steps
from snugfit.planner.plan import Instruction, Plan, Tiling
from snugfit.planner.search.problem import ALIGNMENT_BYTES, Problem


def loop_seconds(problem: Problem, index: int, tiling: Tiling) -> float:
    rows = problem.graph.operations[index].body.rows
    return tiling.seconds(rows) + _traffic(problem, index, tiling).seconds(problem.rates)


def _traffic(problem: Problem, index: int, tiling: Tiling | None) -> Traffic:
    if tiling is None:
        return problem.traffic[index]
    rows = int(problem.graph.operations[index].body.rows)
    return problem.traffic[index] * -(-rows // tiling.rows)


def place_steps(
    problem: Problem,
    sequence: list[int],
    tilings: Mapping[int, Tiling],
    config: MemoryOptimizationConfig,
) -> Plan:
    timeline = lay_out_steps(problem, sequence)
    loop_bytes = {op: tiling.body.arena_bytes for op, tiling in tilings.items()}
    buffers, buffer_of = _merge_lives(problem, timeline)
    workspace_at = {}
    for position, index in enumerate(timeline.steps):
        if nbytes := loop_bytes.get(index, problem.workspace[index]):
            workspace_at[position] = len(buffers)
            buffers.append(Buffer(nbytes, position, position))

    live_bytes = int(timeline.live_bytes_with(loop_bytes).max())
    frees: dict[int, list[int]] = {}
    if config.pool and config.reuse:
        offsets = allocator.place(buffers, live_bytes)
    else:
        # Without a pool an offset is only a name, so even empty buffers need one of their own.
        least_bytes = ALIGNMENT_BYTES[problem.graph.tier]
        spaced = [Buffer(max(b.nbytes, least_bytes), b.start, b.end) for b in buffers]
        offsets = allocator.place_apart(spaced)
    arena_bytes = max((o + b.nbytes for o, b in zip(offsets, buffers, strict=True)), default=0)
    if config.reuse and not config.pool:
        arena_bytes = live_bytes
        for offset, buffer in zip(offsets, buffers, strict=True):
            frees.setdefault(buffer.end, []).append(offset)

    steps, seen = [], set()
    for position, index in enumerate(timeline.steps):
        operation, cost = problem.graph.operations[index], problem.costs[index]
        lives = (*timeline.reads[position], *timeline.makes[position])
        room = workspace_at.get(position)
        tiling = tilings.get(index)
        steps.append(
            Instruction(
                index=index,
                operation=operation.repeated() if index in seen else operation,
                offsets={timeline.value[life]: offsets[buffer_of[life]] for life in lives},
                cost=Cost(loop_seconds(problem, index, tiling)) if tiling else cost,
                traffic=_traffic(problem, index, tiling),
                repeat=index in seen,
                workspace=(0, 0) if room is None else (offsets[room], buffers[room].nbytes),
                frees=tuple(frees.get(position, ())),
                tiling=tiling,
            )
        )
        seen.add(index)
    return Plan(
        graph=problem.graph,
        steps=tuple(steps),
        arena_bytes=arena_bytes,
        step_seconds=sum(round(step.cost.seconds * 1e9) for step in steps) / 1e9,
        read_bytes=sum(step.traffic.read_bytes for step in steps),
        written_bytes=sum(step.traffic.written_bytes for step in steps),
        pooled=config.pool,
        buffer_bytes=tuple(buffer.nbytes for buffer in buffers if buffer.nbytes),
        live_bytes=live_bytes,
        counts=_counts(problem, timeline, steps, config, _reused(buffers, offsets, config)),
    )


def _merge_lives(problem: Problem, timeline: Timeline) -> tuple[list[Buffer], list[int]]:
    """The buffers, and each life's buffer. A result written in place shares its input's."""
    buffers: list[Buffer] = []
    buffer_of: list[int] = []
    for life, (value, end) in enumerate(zip(timeline.value, timeline.end, strict=True)):
        if life in timeline.heir_of:
            number = buffer_of[timeline.heir_of[life]]
            buffers[number] = Buffer(buffers[number].nbytes, buffers[number].start, end)
        else:
            number = len(buffers)
            buffers.append(Buffer(problem.size[value], timeline.start[life], end))
        buffer_of.append(number)
    return buffers, buffer_of


def _reused(buffers: list[Buffer], offsets: list[int], config: MemoryOptimizationConfig) -> int:
    """How many buffers take memory that another has used."""
    sized = [(o, b.nbytes) for o, b in zip(offsets, buffers, strict=True) if b.nbytes]
    if not config.pool:
        return len(sized) if config.reuse else 0
    count = covered = 0
    for offset, nbytes in sorted(sized):
        count += offset < covered
        covered = max(covered, offset + nbytes)
    return count


def _counts(
    problem: Problem,
    timeline: Timeline,
    steps: list[Instruction],
    config: MemoryOptimizationConfig,
    reused: int,
) -> dict[str, int]:
    names = [step.operation.name for step in steps]
    bodies = [step.tiling.body for step in steps if step.tiling]
    closing = {*ops.CONSUMERS, ops.SPILL, ops.RELOAD, ops.AWAIT}
    last_computing = max((i for i, name in enumerate(names) if name not in closing), default=0)
    counts = dict.fromkeys(LEVERS, 0) | {
        "in_place": sum(
            not steps[timeline.start[h]].operation.overwrites for h in timeline.heir_of
        ),
        "reuse": reused,
        "pool": sum(problem.size[value] > 0 for value in timeline.value) if config.pool else 0,
        "recompute": sum(step.repeat for step in steps),
        "tile": sum(s.tiling.rows < s.operation.body.rows for s in steps if s.tiling)
        + names.count(ops.STREAMED),
        "page": sum(step.traffic.calls > 0 for step in steps),
        "early_update": names[:last_computing].count(ops.UPDATE),
        "choose_kernels": sum(step.cost.kernel != PLAIN_KERNEL for step in steps),
    }
    for lever in ("in_place", "choose_kernels"):
        counts[lever] += sum(body.counts[lever] for body in bodies)
    return counts
