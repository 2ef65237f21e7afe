"""A plan bound to its tensors and ready to run, and the memory that it needs at this moment."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch

from snugfit.compiler import budget as budgets
from snugfit.compiler.context import StepContext
from snugfit.compiler.label_count import label_counter
from snugfit.compiler.resident_tensors import ResidentTensors
from snugfit.eager.graph_slice import GraphSlice
from snugfit.eager.guard_failures import GuardFailure
from snugfit.eager.memory_limit import MemoryLimit
from snugfit.eager.runner import EagerRunner, needs_runner, whole_of
from snugfit.errors import CaptureError, UsageError
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.kernels.calls import Mispredicted
from snugfit.planner.passes.paging import paged_slots, pinned_slots
from snugfit.planner.plan import Plan
from snugfit.runtime.arena import Arena
from snugfit.runtime.persistent_tensors import Places
from snugfit.runtime.program import Lead, Program, RuntimeContext
from snugfit.runtime.side_effects import SideEffects
from snugfit.runtime.snapshot import Snapshot
from snugfit.sizes import HUGE_PAGE_BYTES, round_up
from snugfit.tracing.pytree import unflatten
from snugfit.tracing.shadow.shadow_run import ShadowRun
from snugfit.tracing.tracer import Trace
from snugfit.weights.scratch import has_mappings, locate
from snugfit.weights.storage_swap import make_resident

_NEEDS_KEPT = 4


class CompiledStep:
    """With `updating` the graph updates the weights, and otherwise it adds to their `.grad`."""

    def __init__(
        self,
        trace: Trace,
        updating: bool,
        context: StepContext,
        plan: Plan,
        resident: ResidentTensors,
        reserve_bytes: int,
    ) -> None:
        self.trace, self.updating, self._context = trace, updating, context
        self.plan, self._resident = plan, resident
        self._paged, pinned = paged_slots(self.plan.graph), pinned_slots(self.plan.graph)
        self._places = Places(self._paged, pinned, self.plan.spill_bytes, self.plan.pins_spills)
        self._arena_bytes = self.plan.arena_bytes if self.plan.pooled else 0
        self._reserve_bytes = reserve_bytes
        self._runner = None
        if needs_runner(trace):
            limit = MemoryLimit(context.device, context.budget_bytes())
            self._runner = EagerRunner(trace, context.meter, context.tape_folder, limit)
        self._effects = SideEffects(
            parameters=resident.parameters,
            meter=context.meter,
            updater=context.updater,
            clip_norm=context.options.clip_norm,
            gradient_rooms=context.pager.gradient_rooms,
            observer=context.collector,
            runner=self._runner,
            sender=context.exchange,
            checks_loss=not context.options.under_trainer,
        )
        self.is_settled = False
        self._program: Program | None = None
        self._bound_to: object = None
        self._needs: dict[object, budgets.ResidentBytes] = {}
        context.arena.users.add(self)

    def unbind(self) -> None:
        self._program = None

    @cached_property
    def label_counter(self) -> GraphSlice | None:
        return label_counter(self.trace, self._context.device)

    @cached_property
    def closing_bytes(self) -> int:
        return self._resident.closing_bytes(self._paged)

    def keeps_any_paged_by(self, other: "CompiledStep") -> bool:
        paged = {other._resident.persistent[slot].key for slot in other._paged}  # noqa: SLF001
        persistent = self._resident.persistent
        return any(
            item.key in paged for slot, item in persistent.items() if slot not in self._paged
        )

    def would_page_in(self) -> bool:
        return not self._resident.in_scratch() <= self._paged

    def peak_bytes_now(self) -> int:
        """What the step would need, given what the process holds at this moment."""
        needs, arena = self._needs_now(), self._context.arena
        outside = budgets.held_bytes(arena, needs.written_bytes) + needs.coming_bytes
        outside += self._reserve_bytes
        if self.plan.pooled:
            self._arena_bytes = self.plan.arena_bytes
            if self._would_keep(arena) and self._fits(outside + arena.resident_bytes):
                self._arena_bytes = arena.resident_bytes
        return outside + max(self.plan.arena_bytes, self._arena_bytes, needs.closing_bytes)

    @property
    def spare_arena_bytes(self) -> int:
        """What the last `peak_bytes_now` counted for an arena that is larger than the plan's."""
        return max(self._arena_bytes - self.plan.arena_bytes, 0)

    def _would_keep(self, arena: Arena) -> bool:
        """Whether the arena is larger than this plan's, and would be slow to shrink.

        Another plan of the step would fault its pages in again. Replacing a block that cannot
        shrink would have every program bound again.
        """
        if arena.resident_bytes <= round_up(self.plan.arena_bytes, HUGE_PAGE_BYTES):
            return False
        others = (user for user in arena.users if isinstance(user, CompiledStep))
        sizes = (c.plan.arena_bytes for c in others if c._context is self._context)  # noqa: SLF001
        return not arena.shrinks_in_place or max(sizes) + HUGE_PAGE_BYTES > arena.resident_bytes

    def _needs_now(self) -> budgets.ResidentBytes:
        """A brief step is spared going through all its tensors again, where that is safe."""
        context, state = self._context, None
        if self._bound_to is None:
            return self._resident.needs(self._paged)
        if not context.device.is_host:
            # Nothing can have come or gone on a GPU without one of these changing.
            lacking = tuple(parameter.grad is None for parameter in self._resident.parameters)
            with_state = len(context.updater.optimizer.state) if context.updater else 0
            state = (budgets.held_bytes(context.arena), lacking, with_state)
        elif context.options.budget is not None or not self.updating:
            return self._resident.needs(self._paged, mapped=False)
        if state not in self._needs:
            self._needs = dict([*self._needs.items()][-_NEEDS_KEPT:])
            self._needs[state] = self._resident.needs(self._paged, mapped=False)
        return self._needs[state]

    def _fits(self, nbytes: int) -> bool:
        budget = self._context.options.budget or self._context.available_budget()
        return budget != "min" and nbytes <= budget

    def settle(self) -> None:
        """Page what the plan pages, and bring in what it keeps."""
        arena = self._context.arena
        arena.occupy(min(self._arena_bytes, arena.resident_bytes))
        pager = self._context.pager
        pages = self._paged or self._places.spill_bytes
        if not self.is_settled or pages or pager.has_paged() or has_mappings():
            pager.settle(self._resident.persistent, self._places)
        self.is_settled = True

    def run(
        self,
        batch: Any,
        inputs: Sequence[torch.Tensor],
        sizes: Sizes,
        weight: float,
        shadow: ShadowRun | None,
    ) -> list[Any]:
        """The loss and the extras, or else only what a forward pass returns.

        `inputs` are the batch's tensors. If it fails before an update, buffers are put back.
        """
        self._check_aliases(inputs)
        if not self._context.options.forward_only:
            device = self._context.device
            widest = getattr(torch, device.widest_type)
            inputs = [*inputs, torch.full((), weight, dtype=widest, device=device.place)]
        resident, runner = self._resident, self._runner
        changed = [*resident.changed_buffers, *(inputs[slot] for slot in resident.changed_inputs)]
        eagerly = runner and runner.running(changed, self.plan.tape_bytes, batch, sizes, weight)

        def lead(run_next: Callable[[], None]) -> None:
            assert shadow is not None
            assert runner is not None
            shadow.run(partial(runner.next_shown, run_next))

        with eagerly or nullcontext():
            tensors = self._run(inputs, sizes, lead if shadow and shadow.has_reads else None)
            if runner and whole_of(self.trace):
                return runner.results
            if runner and (eager_loss := runner.loss):
                return [
                    *tensors[: not self._context.options.forward_only],
                    eager_loss.bypass.extras,
                ]
        loss = [] if self._context.options.forward_only else [tensors.pop(0)]
        return [*loss, shadow.finish(tensors) if shadow else unflatten(self.trace.extras, tensors)]

    def _run(
        self, inputs: Sequence[torch.Tensor], sizes: Sizes, lead: Lead | None
    ) -> list[torch.Tensor]:
        program, effects = self._ready(sizes), self._effects
        meter, device = self._context.meter, self._context.device
        meter.make_room(self._resident.passing_bytes)
        snapshot = Snapshot(
            self._resident.changed_buffers, [*device.generators, *self.trace.generators]
        )
        effects.begin()
        repeats = effects.is_predictable and not device.is_host
        work = (program.identity, *sizes.values())
        try:
            with device.steady(), meter.repeating(work) if repeats else nullcontext():
                program.run(inputs, lead=lead)
                effects.finish_check()
                meter.read()
            return [effects.results[index] for index in range(len(effects.results))]
        except Exception as error:
            if isinstance(error, GuardFailure) and effects.changed:
                raise CaptureError(
                    f"The step cannot go on, because {error.cause}, which its trial did not. Some "
                    "weights or gradients have changed. Take that call out of the backward pass."
                ) from error
            if not effects.changed:
                snapshot.restore_tensors()
            if isinstance(error, Mispredicted):
                if effects.changed or self._resident.changed_inputs:
                    raise CaptureError(str(error)) from None
                snapshot.restore_generators()
            raise
        finally:
            effects.results.clear()

    def _ready(self, sizes: Sizes) -> Program:
        context, arena, pager = self._context, self._context.arena, self._context.pager
        tensors = [held for held in pager.resolved(self.trace.slots) if torch.is_tensor(held)]
        if self._bound_to is None or self._arena_bytes > arena.resident_bytes:
            context.device.trim()
            make_resident(tensors)
        arena.occupy(self._arena_bytes)
        bound_to = (arena.generation, pager.spill_file, [_place_of(t) for t in tensors])
        if self._program is None or self._bound_to != bound_to:
            if self._program:
                arena.drop_graphs()
            self._program = None
            slots = pager.resolved(self.trace.slots, self._paged)
            is_exact = not context.chooses_kernels
            runtime = RuntimeContext(
                slots, arena, context.meter, self._effects, pager.spill_file, is_exact
            )
            self._program, self._bound_to = Program(self.plan, runtime, sizes), bound_to
        self._program.resize(sizes)
        return self._program

    def _check_aliases(self, inputs: Sequence[torch.Tensor]) -> None:
        trained = {id(parameter.untyped_storage()) for parameter in self._resident.parameters}
        if self.updating and any(id(tensor.untyped_storage()) in trained for tensor in inputs):
            raise UsageError(
                "A tensor of the batch shares its memory with a weight, which is updated during "
                "the backward pass. Pass a .clone() of it."
            )
        for slot, name in self._resident.changed_inputs.items():
            storage = inputs[slot].untyped_storage()
            if sum(tensor.untyped_storage() is storage for tensor in inputs) > 1:
                raise UsageError(
                    f"The step changes {name} in place, and another tensor of the batch shares its "
                    "memory. Pass a .clone() of it."
                )


def _place_of(tensor: torch.Tensor) -> tuple[int, object]:
    """A new scratch file may be mapped where an old one was."""
    found = locate(tensor)
    return tensor.data_ptr(), found and found.file
