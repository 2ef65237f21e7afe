"""Compiles a trace into a step that can run: the passes, timing, fitting and binding, in order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from snugfit.compiler import budget as budgets
from snugfit.compiler import kernel_costs
from snugfit.compiler.budget import Fitter
from snugfit.compiler.capture import with_gradient_sinks
from snugfit.compiler.compiled_step import CompiledStep
from snugfit.compiler.context import StepContext
from snugfit.compiler.disk_cache import DiskCache
from snugfit.compiler.resident_tensors import ResidentTensors
from snugfit.graph.costs import Cost, Costs, arithmetic
from snugfit.graph.io_traffic import NO_DISK, WEAR_RATE
from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_graph import varies
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import Tier
from snugfit.kernels import dropout, registry
from snugfit.planner.offload_targets import with_pinning
from snugfit.planner.passes.paging import paged_slots, pinned_slots, with_paged
from snugfit.planner.passes.sequence import unplanned_bytes
from snugfit.planner.pipeline import Planner
from snugfit.planner.plan import Plan
from snugfit.planner.replay_segments import graph_segments
from snugfit.sizes import GIB, MIB, Limit, counted, format_size
from snugfit.tracing.tracer import Trace

# Eager code may save more in a step than it did in its trial.
_SAVED_SPREAD = 1.25
# What shorter batches add: a symbolic trace with SymPy's caches, more plans, and more kernels.
_OTHER_SHAPES_BYTES = 64 * MIB
_KEPT_FOR_A_SHAPE_BYTES = MIB
# More than this in each step outgrows a page cache and wears a disk fast. A byte is then priced so
# that matrix products are recomputed instead, though not a long row's attention.
_HEAVY_SPILL_BYTES, _HEAVY_WEAR_SECONDS = 8 * GIB, 2e-8


@dataclass(frozen=True)
class CompileRequest:
    """One plan to make of a trace.

    Attributes:
        updating: The graph updates the weights. Otherwise it adds to their `.grad`.
        sizes: Where the trace's sizes vary, those to plan for.
        tiles: Those of an earlier plan, whose rounding the new plan is to repeat.
        extra_reserve_bytes: More to keep in reserve, after a step that went over its budget.
        key: The name under which the step's `Numerics` remember the plan.
    """

    trace: Trace
    updating: bool
    sizes: Sizes
    tiles: int | None = None
    extra_reserve_bytes: int = 0
    key: str = ""


@dataclass(frozen=True)
class LoweredGraph:
    """A graph after the passes. It `is_pressed` if it might not fit without paging."""

    request: CompileRequest
    context: StepContext
    budget: Limit
    resident: ResidentTensors
    planner: Planner
    is_pressed: bool


def compile_step(request: CompileRequest, context: StepContext) -> CompiledStep:
    """Raises `BudgetError` if no plan fits, or `Mispredicted` if a kernel contradicts the trace."""
    lowered = run_passes(request, context)
    fitter = time_kernels(lowered)
    plan = fit(lowered, fitter, lowered.budget)
    reserve_bytes = fitter.reserve_bytes(plan) + plan.tape_bytes
    return CompiledStep(
        request.trace, request.updating, context, plan, lowered.resident, reserve_bytes
    )


def run_passes(request: CompileRequest, context: StepContext) -> LoweredGraph:
    options, numerics, trace = context.options, context.current_numerics(), request.trace
    context.release()
    budget = options.budget or context.available_budget()
    ended = with_gradient_sinks(
        trace, context.updater, request.updating, options.clip_norm, context.shards
    )
    graph = ended.at(request.sizes)
    resident = ResidentTensors(trace, graph, request.sizes, request.updating, context)
    is_pressed = numerics.is_pressed or (
        request.tiles is None and _may_not_fit(graph, resident, budget, context)
    )
    paged, keepable = resident.offer(is_pressed)
    # Workers must send each gradient early, however small.
    is_ample = not (is_pressed or context.shards) and options.config.limit is None
    planner = Planner(with_paged(graph, paged), options.config, keepable, request.tiles, is_ample)
    return LoweredGraph(request, context, budget, resident, planner, is_pressed)


def time_kernels(lowered: LoweredGraph) -> Fitter:
    context = lowered.context
    planner, resident, request = lowered.planner, lowered.resident, lowered.request
    cache = DiskCache(planner, context.device)
    costs = kernel_costs.measure(request.trace, planner, resident, cache, lowered.budget, context)
    is_open = context.options.has_unknown_shapes and context.device.shares_host_memory
    extra_bytes, later_bytes = request.extra_reserve_bytes, _OTHER_SHAPES_BYTES if is_open else 0
    extra_bytes += _new_shape_bytes(planner, costs) if request.sizes else 0
    return Fitter(planner, costs, context.arena, resident, extra_bytes, cache, later_bytes)


def _new_shape_bytes(planner: Planner, costs: Costs) -> int:
    """What the CPU's kernels for 16-bit products keep when a step first meets other sizes."""
    growing = {
        signature
        for operation in planner.graph.operations
        if arithmetic(operation) and planner.graph.tier is Tier.HOST and varies(operation.args)
        if any("float16" in view.dtype for view in operation.inputs())
        if (cost := costs.get(signature := operation.signature()))
        if not registry.takes_any_shape(operation, cost.kernel)
    }
    return len(growing) * _KEPT_FOR_A_SHAPE_BYTES


def fit(lowered: LoweredGraph, fitter: Fitter, budget: Limit) -> Plan:
    """The fastest plan within `budget`. The step's `Numerics` remember how it rounds."""
    context = lowered.context
    plan = _with_tolerable_writes(lowered, fitter, budget)
    operations = lowered.planner.operations() if context.chooses_kernels else ()
    signatures = [op.signature() for _, op, _ in operations if registry.alternatives(op)]
    kernels = {signature: fitter.costs[signature].kernel for signature in signatures}
    context.numerics.note_plan(lowered.request.key, plan.recipe.tiles, kernels, lowered.is_pressed)
    return plan


def _with_tolerable_writes(lowered: LoweredGraph, fitter: Fitter, budget: Limit) -> Plan:
    """The more a step writes, the more each byte counts for against recomputing it."""

    def priced(wear: Cost) -> Plan:
        return _fitted(lowered, replace(fitter, costs={**fitter.costs, WEAR_RATE: wear}), budget)

    context, plan = lowered.context, None
    if lowered.is_pressed and context.device.is_host and budget != "min":
        plan = priced(kernel_costs.cached_wear(lowered.planner.graph, fitter.costs))
    if plan is None or not kernel_costs.stays_in_page_cache(plan.scratch_bytes):
        plan = _fitted(lowered, fitter, budget)
    if plan.spill_bytes > _HEAVY_SPILL_BYTES and not plan.pins_spills:
        plan = min(plan, priced(Cost(_HEAVY_WEAR_SECONDS)), key=lambda found: found.spill_bytes)
    if plan.scratch_bytes and plan.scratch_bytes > context.pager.space_bytes():
        # Recomputing may be slower, but it needs no disk.
        plan = priced(NO_DISK)
        note = "There is little or no scratch space, so the plan writes as little as it can."
        plan = replace(plan, notes=(*plan.notes, note))
    return plan


def _may_not_fit(
    graph: Graph, resident: ResidentTensors, budget: Limit, context: StepContext
) -> bool:
    """Whether the step might not fit with everything in memory, and nothing recomputed."""
    if budget == "min" or context.options.forecast_bytes:
        return True
    usages, needs = resident.usages.values(), resident.needs(frozenset())
    passes = (cost for usage in usages for cost in (*usage.forward, *usage.backward))
    eager_bytes = resident.saved_bytes + max((cost.scratch_bytes for cost in passes), default=0)
    outside_bytes = budgets.held_bytes(context.arena, needs.written_bytes) + needs.coming_bytes
    outside_bytes += resident.passing_bytes + budgets.PLANNING_BYTES
    return outside_bytes + unplanned_bytes(graph) + eager_bytes + needs.closing_bytes > budget


def _fitted(lowered: LoweredGraph, fitter: Fitter, budget: Limit) -> Plan:
    context, options, resident = lowered.context, lowered.context.options, lowered.resident
    try:
        plan = fitter.fit(budget, options.config.limit, options.budget is not None)
    finally:
        fitter.cache.save()
    if host := context.host:
        plan, added_bytes = with_pinning(plan, resident.host_room(host.room_bytes()))
        host.require(added_bytes)
    paged = paged_slots(plan.graph)
    scratch_bytes = resident.scratch_bytes(paged - pinned_slots(plan.graph))
    plan = replace(
        plan,
        scratch_bytes=scratch_bytes + (0 if plan.pins_spills else plan.spill_bytes),
        closing=resident.closing_traffic(paged),
        notes=tuple(_notes(plan, fitter, context)),
        sharing=context.shards.sharing() if context.shards else None,
    )
    if (
        (pool := context.arena.graphs) is not None
        and options.config.graph_replay
        and budget != "min"
    ):
        plan = replace(plan, segments=graph_segments(plan), segment_name=pool.name)
    if saved_bytes := resident.saved_bytes:
        room_bytes = 0
        if budget != "min" and options.config.limit is None:
            room_bytes = budgets.room_within(budget - plan.peak_bytes)
        return _with_saved_tensors(plan, saved_bytes, room_bytes)
    return plan


def _with_saved_tensors(plan: Plan, saved_bytes: int, room_bytes: int) -> Plan:
    """What eager code saves for its backward pass gets the room that is left, and then a file."""
    room_bytes = min(room_bytes, int(saved_bytes * _SAVED_SPREAD))
    filed_bytes = max(saved_bytes - room_bytes, 0)
    note = f"Of what eager code saves, {format_size(filed_bytes)} waits in a scratch file."
    return replace(
        plan,
        tape_bytes=room_bytes,
        outside=(*plan.outside, ("what eager code saves", room_bytes)),
        read_bytes=plan.read_bytes + filed_bytes,
        written_bytes=plan.written_bytes + filed_bytes,
        scratch_bytes=plan.scratch_bytes + filed_bytes,
        notes=(*plan.notes, note) if filed_bytes else plan.notes,
    )


def _notes(plan: Plan, fitter: Fitter, context: StepContext) -> Iterator[str]:
    steps = plan.all_steps()
    if guessed := sum(step.cost.guessed for step in steps):
        yield f"Costs are estimated, not measured, for {counted(guessed, 'operation')}."
    relaid = sorted({step.operation.kind for step in steps if step.cost.relaid})
    if relaid and not context.options.config.choose_kernels:
        yield (
            f"PyTorch mispredicts the layout that {', '.join(relaid)} gives, so results may "
            "match eager's only to rounding."
        )
    has_masks = any(dropout.is_large_mask(step.operation) for step in steps)
    if has_masks and context.chooses_kernels and (obstacle := dropout.obstacle()):
        yield f"Dropout's masks come from PyTorch's slower kernel, for {obstacle}."
    if context.updater and context.updater.obstacle:
        yield (
            f"{context.updater.obstacle}, so it takes its ordinary step after the backward "
            "pass. All gradients are held until then, and only frozen weights can be paged."
        )
    is_paged = any(value.tier is Tier.FILE for value in plan.graph.values)
    if is_paged and kernel_costs.exceeds_page_cache(fitter.planner.graph):
        yield (
            "What is paged is more than the system can cache, so the time is for a disk that "
            f"reads {kernel_costs.DISK_BYTES_PER_SECOND / 1e9:g} GB a second."
        )
    yield from filter(None, [fitter.cache.trouble, context.numerics.notice])
    yield from context.device.caveats()
