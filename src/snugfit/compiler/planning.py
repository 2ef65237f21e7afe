"""From a trace to a plan: what may be paged, what each kernel costs here, and what then fits."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from snugfit import system
from snugfit.compiler import autotuning
from snugfit.compiler import budget as budgets
from snugfit.compiler.budget import Fitter
from snugfit.compiler.capture import finished
from snugfit.compiler.disk_cache import DiskCache
from snugfit.compiler.numerics import digest
from snugfit.compiler.resident_tensors import ResidentTensors
from snugfit.compiler.resources import Setting
from snugfit.eager import runner
from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost, estimate
from snugfit.graph.io_traffic import READ_RATE, READ_SECONDS, WEAR_RATE
from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import Role, Tier
from snugfit.kernels import dropout, registry
from snugfit.planner.passes.paging import paged_slots, pinned_slots, with_paged
from snugfit.planner.passes.sequence import unplanned_bytes
from snugfit.planner.pinned_memory import with_pinning
from snugfit.planner.pipeline import Planner
from snugfit.planner.plan import Plan
from snugfit.planner.replay_segments import graph_segments
from snugfit.planner.search.problem import LARGEST_HEAP_SCRATCH_BYTES
from snugfit.runtime.persistent_tensors import Places
from snugfit.sizes import MIB, Limit, counted, format_size
from snugfit.tracing.tracer import Trace

# A modest solid-state disk.
_UNCACHED_BYTES_PER_SECOND = 1e9
# Kernels' code and scratch, and the planner's own objects.
_PLANNING_BYTES = 160 * MIB
# Eager code may save more in a step than it did in its trial.
_SAVED_SPREAD = 1.25


class Planning:
    """All that is worked out once for a graph, whatever budget is then asked of it.

    Given the `tiles` of an earlier plan for the graph, the new one rounds as that did. A trace
    whose sizes vary is planned at `sizes`.
    """

    def __init__(
        self,
        trace: Trace,
        updating: bool,
        setting: Setting,
        extra_bytes: int,
        tiles: int | None = None,
        sizes: Sizes | None = None,
    ) -> None:
        self._setting, self._numerics = setting, setting.current_numerics()
        self._is_uncached = self._lacks_space = False
        usages = list(runner.usages_of(trace))
        self._saved_bytes = sum(usage.saved_bytes for usage in usages)
        passes = (cost for usage in usages for cost in (usage.forward, usage.backward))
        self._eager_bytes = self._saved_bytes + max((c.scratch_bytes for c in passes), default=0)
        setting.release()
        self.budget = setting.budget or setting.available_budget()
        ending = (setting.updater, updating, setting.clip_norm, setting.shares)
        graph = finished(trace, *ending).at(sizes or {})
        self.resident = ResidentTensors(trace, graph, updating, setting)
        self._pressed = self._numerics.pressed or (tiles is None and self._is_pressed(graph))
        paged, keepable = self.resident.offer(self._pressed)
        # Workers must send each gradient early, however small.
        ample = not (self._pressed or setting.shares) and setting.config.limit is None
        planner = Planner(with_paged(graph, paged), setting.config, keepable, tiles, ample)
        self.planner, self._cache = planner, DiskCache(planner, setting.device)
        self.costs = self._measure(trace)
        outside = (self.resident.needs, self.resident.passing_bytes, extra_bytes)
        self.fitter = Fitter(planner, self.costs, setting.arena, *outside, self._cache)

    def plan(self) -> Plan:
        plan = self._fitted()
        if plan.scratch_bytes and plan.scratch_bytes > self._setting.pager.space_bytes():
            # Recomputing may be slower, but it needs no disk.
            self.costs, self._lacks_space = {**self.costs, WEAR_RATE: Cost(1.0)}, True
            self.fitter = replace(self.fitter, costs=self.costs)
            plan = self._fitted()
        self._remember()
        return plan

    def _remember(self) -> None:
        numerics = self._numerics
        if self._pressed and not numerics.pressed:
            numerics.pressed = True
            numerics.generation += bool(numerics.tiles)
        if self._setting.chooses_kernels:
            for _, operation, _ in self.planner.operations():
                if registry.alternatives(operation):
                    signature = operation.signature()
                    numerics.kernels[digest(signature)] = self.costs[signature].kernel

    def _fitted(self) -> Plan:
        setting = self._setting
        try:
            plan = self.fitter.fit(self.budget, setting.config.limit, setting.budget is not None)
        finally:
            self._cache.save()
        if host := setting.host:
            plan, added_bytes = with_pinning(plan, self.resident.host_room(host.room_bytes()))
            host.require(added_bytes)
        paged = paged_slots(plan.graph)
        persistent_bytes = self.resident.scratch_bytes(paged - pinned_slots(plan.graph))
        has_graphs = setting.config.cuda_graphs and self.budget != "min"
        plan = replace(
            plan,
            scratch_bytes=persistent_bytes + plan.spill_bytes * (not plan.pins_spills),
            closing=self.resident.closing_traffic(paged),
            notes=tuple(self._notes(plan)),
            sharing=setting.shares.sharing() if setting.shares else None,
            segments=graph_segments(plan) if has_graphs else (),
        )
        return self._with_tape(plan) if self._saved_bytes else plan

    def _with_tape(self, plan: Plan) -> Plan:
        """What eager code saves for its backward pass has what room is left, and then a file."""
        room_bytes = 0
        if self.budget != "min" and self._setting.config.limit is None:
            room_bytes = budgets.room_within(self.budget - plan.peak_bytes)
        room_bytes = min(room_bytes, int(self._saved_bytes * _SAVED_SPREAD))
        filed_bytes = max(self._saved_bytes - room_bytes, 0)
        note = f"Of what eager code saves, {format_size(filed_bytes)} waits in a scratch file."
        return replace(
            plan,
            tape_bytes=room_bytes,
            outside=(*plan.outside, ("what eager code saves", room_bytes)),
            read_bytes=plan.read_bytes + filed_bytes,
            written_bytes=plan.written_bytes + filed_bytes,
            scratch_bytes=plan.scratch_bytes + filed_bytes,
            notes=(*plan.notes, *[note] * bool(filed_bytes)),
        )

    def _is_pressed(self, graph: Graph) -> bool:
        """Whether the step might not fit with everything in memory, and nothing recomputed."""
        if self.budget == "min" or self._setting.forecast_bytes:
            return True
        needs = self.resident.needs(frozenset())
        outside_bytes = budgets.held_bytes(self._setting.arena, needs.written_bytes)
        outside_bytes += needs.coming_bytes + self.resident.passing_bytes + _PLANNING_BYTES
        inside_bytes = unplanned_bytes(graph) + self._eager_bytes + needs.closing_bytes
        return outside_bytes + inside_bytes > self.budget

    def _measure(self, trace: Trace) -> dict[Hashable, Cost]:
        setting, planner = self._setting, self.planner
        costs, settled = autotuning.measure(
            planner.operations(),
            planner.graph,
            trace.slots,
            setting.arena,
            choose=setting.chooses_kernels,
            ceiling_bytes=self._trial_ceiling_bytes(self.budget) - setting.device.children_bytes(),
            recorded=self._cache.cost,
            required=self._numerics.kernel if setting.device.is_host else lambda _: None,
        )
        self._cache.add_costs(costs, settled)
        costs = planner.evened(costs)
        for operation in planner.graph.operations:
            if operation.name in ops.OPAQUE:
                costs[operation.signature()] = runner.cost_of(trace, operation)
            if operation.name == ops.UPDATE and setting.updater:
                nbytes = setting.updater.scratch_bytes(self.resident.parameters[operation.args[0]])
                known = costs.get(operation.signature(), Cost(0)).scratch_bytes
                seconds = estimate(operation, planner.graph.tier).seconds
                costs[operation.signature()] = Cost(seconds, max(nbytes, known))
        return costs | self._rates()

    def _rates(self) -> dict[Hashable, Cost]:
        paged_bytes = sum(self.planner.graph.bytes_of(role, Tier.FILE) for role in Role)
        self._is_uncached = paged_bytes > system.available_bytes()
        seconds = 1 / _UNCACHED_BYTES_PER_SECOND if self._is_uncached else READ_SECONDS
        if host := self._setting.host:
            return host.rates(paged_bytes, seconds)
        return {READ_RATE: Cost(seconds)} if self._is_uncached else {}

    def _trial_ceiling_bytes(self, budget: Limit) -> int:
        """How large the process may grow while kernels are timed."""
        setting, paged = self._setting, paged_slots(self.planner.graph)
        held_bytes = budgets.held_bytes(setting.arena)
        if setting.forecast_bytes:
            return setting.forecast_bytes
        if budget != "min" and budget <= held_bytes:
            # A budget that is already broken cannot be kept, but its refusal can be precise.
            return budgets.available_budget(setting.device)
        coming_bytes = self.resident.needs(paged).coming_bytes
        if budget == "min":
            least_bytes = self.planner.closest_plan("min", {}, 0).arena_bytes
            return (
                held_bytes
                + least_bytes
                + max(coming_bytes, 0)
                + budgets.MARGIN_BYTES
                + 2 * setting.device.granule_bytes
            )
        largest_bytes = autotuning.largest_trial_bytes(self.planner.operations())
        wanted_bytes = held_bytes + largest_bytes + LARGEST_HEAP_SCRATCH_BYTES
        if wanted_bytes + _PLANNING_BYTES // 2 > budget and -coming_bytes > budgets.COMFORT_BYTES:
            # The weights are in the way. Those that the plan has room for will come back.
            weights = {
                slot: item
                for slot, item in self.resident.persistent.items()
                if slot in self.planner.keepable and item.role in (Role.FROZEN, Role.TRAINABLE)
            }
            pinned = {slot for slot, item in weights.items() if item.needs_memory and setting.host}
            if setting.host:
                setting.host.require(sum(weights[slot].nbytes for slot in pinned))
            setting.pager.settle(weights, Places(paged, pinned))
        return budget - 2 * budgets.MARGIN_BYTES

    def _notes(self, plan: Plan) -> Iterator[str]:
        setting, steps = self._setting, plan.all_steps()
        if guessed := sum(step.cost.guessed for step in steps):
            yield f"Costs are estimated, not measured, for {counted(guessed, 'operation')}."
        relaid = sorted({step.operation.kind for step in steps if step.cost.relaid})
        if relaid and not setting.config.choose_kernels:
            yield (
                f"PyTorch mispredicts the layout that {', '.join(relaid)} gives, so results may "
                "match eager's only to rounding."
            )
        has_masks = any(dropout.is_large_mask(step.operation) for step in steps)
        if has_masks and setting.chooses_kernels and (obstacle := dropout.obstacle()):
            yield f"Dropout's masks come from PyTorch's slower kernel, for {obstacle}."
        if setting.updater and setting.updater.obstacle:
            yield (
                f"{setting.updater.obstacle}, so it takes its ordinary step after the backward "
                "pass. All gradients are held until then, and only frozen weights can be paged."
            )
        if self._is_uncached and any(v.tier is Tier.FILE for v in plan.graph.values):
            yield (
                "What is paged is more than the system can cache, so the time is for a disk that "
                f"reads {_UNCACHED_BYTES_PER_SECOND / 1e9:g} GB a second."
            )
        if self._lacks_space:
            yield "There is little or no scratch space, so the plan writes as little as it can."
        yield from filter(None, [self._cache.trouble, self._numerics.notice])
        yield from setting.device.caveats()
