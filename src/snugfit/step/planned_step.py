"""One traced step, planned and ready to run: all that belongs to one shape of batch."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from snugfit import private_torch
from snugfit.errors import UsageError
from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost, estimate
from snugfit.graph.values import Role
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.pipeline import Planner
from snugfit.planner.plan import Plan
from snugfit.runtime import system, timing
from snugfit.runtime.arena import Arena
from snugfit.runtime.effects import Effects
from snugfit.runtime.meter import Meter, absent_bytes, bring_in
from snugfit.runtime.optimizers import Updater
from snugfit.runtime.program import Program, Surroundings
from snugfit.sizes import Limit, counted
from snugfit.step import budget as budgets
from snugfit.step.budget import Fitter, Needs
from snugfit.step.capturing import finished
from snugfit.tracing.tracer import Trace
from snugfit.weights.stored_weight import StoredWeight


@dataclass(frozen=True)
class Setting:
    """What all the plans of one `TrainStep` share."""

    updater: Updater | None
    clip_norm: float | None
    budget: Limit | None
    config: MemoryOptimizationConfig
    arena: Arena
    meter: Meter


def layouts_of(tensors: Sequence[torch.Tensor]) -> list[Hashable]:
    """All that a trace takes for granted about the real tensors that it used."""
    sharing: dict[int, int] = {}
    return [
        (
            tensor.weight
            if isinstance(tensor, StoredWeight)
            else sharing.setdefault(id(tensor.untyped_storage()), index),
            (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_cpu),
            tensor.requires_grad,
            private_torch.has_gradient_hooks(tensor),
        )
        for index, tensor in enumerate(tensors)
    ]


def _notes(plan: Plan, setting: Setting) -> Iterator[str]:
    steps = plan.all_steps()
    if guessed := sum(step.cost.guessed for step in steps):
        yield f"Costs are estimated, not measured, for {counted(guessed, 'operation')}."
    relaid = sorted({step.operation.kind for step in steps if step.cost.relaid})
    if relaid and not setting.config.choose_kernels:
        yield (
            f"PyTorch mispredicts the layout that {', '.join(relaid)} gives, so results may match "
            "eager's only to rounding."
        )
    if setting.updater and setting.updater.obstacle:
        yield (
            f"{setting.updater.obstacle}, so it takes its ordinary step after the backward pass, "
            "and all gradients are held until then."
        )


class PlannedStep:
    """With `updating` the graph updates the weights, and otherwise it adds to their `.grad`."""

    def __init__(self, trace: Trace, updating: bool, setting: Setting, extra_bytes: int) -> None:
        self.trace, self.updating, self._setting = trace, updating, setting
        self.parameters = [found.parameter for found in trace.gradients]
        self._tensors = [held for held in trace.slots if isinstance(held, torch.Tensor)]
        self._used = [
            t for t in (*trace.tensors, *self._tensors) if not isinstance(t, StoredWeight)
        ]
        graph = finished(trace, setting.updater if updating else None, setting.clip_norm)
        changed = {
            graph.values[old]
            for operation in trace.template.graph.operations
            for old, _ in operation.overwrites
        }
        self._changed_inputs = {v.slot: v.name for v in changed if v.role is Role.INPUT}
        self._changed_buffers = [
            trace.slots[v.slot] for v in changed if v.role in (Role.FROZEN, Role.TRAINABLE)
        ]
        self._graph_bytes = {role: graph.bytes_of(role) for role in Role}
        self._state_bytes = (
            sum(map(setting.updater.state_bytes, self.parameters)) if setting.updater else 0
        )
        self._written_bytes = self._graph_bytes[Role.TRAINABLE] + self._state_bytes
        results = [op.args[1] for op in graph.operations if op.name == ops.RESULT]
        # The last step's extras, and the next batch, are alive beside this step's.
        self._passing_bytes = (
            2 * sum(view.nbytes for view in results)
            + self._graph_bytes[Role.INPUT]
            + sum(held.untyped_storage().nbytes() for held in self._changed_buffers)
        )
        self._effects = Effects(self.parameters, setting.updater, setting.clip_norm, setting.meter)
        self._program: Program | None = None
        self._bound_to: object = None
        self.plan, self._reserve_bytes = self._make_plan(
            Planner(graph, setting.config), extra_bytes
        )

    def _make_plan(self, planner: Planner, extra_bytes: int) -> tuple[Plan, int]:
        setting = self._setting
        setting.arena.occupy(0)
        system.trim_heap()
        budget = setting.budget or budgets.available_budget()
        costs = timing.measure(
            planner.operations(),
            planner.graph,
            self.trace.slots,
            setting.arena,
            choose=setting.config.choose_kernels,
            ceiling_bytes=self._trial_ceiling_bytes(planner, budget) - system.children_bytes(),
        )
        for operation in planner.graph.operations:
            if operation.name == ops.UPDATE and setting.updater:
                nbytes = setting.updater.scratch_bytes(self.parameters[operation.args[0]])
                known = costs.get(operation.signature(), Cost(0)).scratch_bytes
                costs[operation.signature()] = Cost(estimate(operation).seconds, max(nbytes, known))
        fitter = Fitter(planner, costs, setting.arena, self._needs, extra_bytes)
        plan = fitter.fit(budget, setting.config.limit, named=setting.budget is not None)
        used = [step.cost for step in plan.all_steps()]
        reserve_bytes = budgets.reserve_bytes(used, self._needs()) + extra_bytes
        return replace(plan, notes=tuple(_notes(plan, setting))), reserve_bytes

    def _trial_ceiling_bytes(self, planner: Planner, budget: Limit) -> int:
        """How large the process may grow while kernels are timed."""
        if budget == "min":
            least_bytes = planner.plan("min", {}).arena_bytes + self._coming_bytes()
            return budgets.held_bytes(self._setting.arena) + least_bytes + budgets.MARGIN_BYTES
        if budget <= budgets.held_bytes(self._setting.arena):
            # A budget that is already broken cannot be kept, but its refusal can be precise.
            budget = budgets.available_budget()
        return budget - 2 * budgets.MARGIN_BYTES

    def closing_bytes(self) -> int:
        """The scratch of an update from `.grad`, which follows the graph."""
        updater = self._setting.updater
        if self.updating or updater is None:
            return 0
        return max(map(updater.scratch_bytes, self.parameters), default=0)

    def _coming_bytes(self) -> int:
        updater = self._setting.updater
        waiting = () if self.updating else (p.nbytes for p in self.parameters if p.grad is None)
        absent = absent_bytes(self._used) if self._bound_to is None else 0
        return sum(waiting) + absent + (updater.missing_bytes(self.parameters) if updater else 0)

    def _needs(self) -> Needs:
        return Needs(
            weight_bytes=self._graph_bytes[Role.TRAINABLE] + self._graph_bytes[Role.FROZEN],
            state_bytes=self._state_bytes,
            gradient_bytes=0 if self.updating else sum(p.nbytes for p in self.parameters),
            coming_bytes=self._coming_bytes(),
            passing_bytes=self._passing_bytes,
            closing_bytes=self.closing_bytes(),
            written_bytes=self._written_bytes,
        )

    def peak_bytes_now(self) -> int:
        """What the step would need, given what the process holds at this moment."""
        outside = (
            budgets.held_bytes(self._setting.arena, self._written_bytes) + self._coming_bytes()
        )
        return outside + self._reserve_bytes + max(self.plan.arena_bytes, self.closing_bytes())

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the loss and the extras. If it fails before an update, buffers are put back."""
        self._check_aliases(inputs)
        program, effects = self._ready(), self._effects
        self._setting.meter.make_room(self._passing_bytes)
        saved = [
            (held.untyped_storage(), held.untyped_storage().clone())
            for held in self._changed_buffers
        ]
        effects.changed = False
        try:
            program.run(inputs)
            return [effects.results[index] for index in range(len(effects.results))]
        except Exception:
            for storage, contents in () if effects.changed else saved:
                storage.copy_(contents)
            raise
        finally:
            effects.results.clear()

    def _ready(self) -> Program:
        setting, arena = self._setting, self._setting.arena
        arena_bytes = self.plan.arena_bytes if self.plan.pooled else 0
        arena.occupy(min(arena_bytes, arena.resident_bytes))
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        if self._bound_to is None or arena_bytes > arena.resident_bytes:
            system.trim_heap()
            bring_in(self._used)
        arena.occupy(arena_bytes)
        if self._program is None or self._bound_to != (arena.generation, addresses):
            self._program = None
            surroundings = Surroundings(self.trace.slots, arena, setting.meter, self._effects)
            self._program = Program(self.plan, surroundings)
            self._bound_to = (arena.generation, addresses)
        return self._program

    def _check_aliases(self, inputs: Sequence[torch.Tensor]) -> None:
        trained = {id(parameter.untyped_storage()) for parameter in self.parameters}
        if self.updating and any(id(tensor.untyped_storage()) in trained for tensor in inputs):
            raise UsageError(
                "A tensor of the batch shares its memory with a weight, which is updated during "
                "the backward pass. Pass a .clone() of it."
            )
        for slot, name in self._changed_inputs.items():
            storage = inputs[slot].untyped_storage()
            if sum(tensor.untyped_storage() is storage for tensor in inputs) > 1:
                raise UsageError(
                    f"The step changes {name} in place, and another tensor of the batch shares its "
                    "memory. Pass a .clone() of it."
                )
