"""What a step holds outside its arena, and which of that may be paged."""

from collections.abc import Set
from itertools import accumulate
from typing import Any

import torch

from snugfit.compiler.budget import ResidentBytes
from snugfit.compiler.context import StepContext
from snugfit.eager.runner import usages_of, whole_of
from snugfit.graph import operations as ops
from snugfit.graph.io_traffic import NO_TRAFFIC, Traffic
from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import Role, Value
from snugfit.planner.offload_targets import PinningLimits
from snugfit.planner.passes.paging import pageable_slots
from snugfit.runtime.chunking import piece_bytes
from snugfit.runtime.persistent_tensors import PersistentTensor
from snugfit.sizes import MIB
from snugfit.tracing.gradient_sinks import gradient_slot, state_slot
from snugfit.tracing.tracer import Trace
from snugfit.weights.pinned_memory import PinnedFile
from snugfit.weights.scratch import space_for

# The smallest tensors are most of the reads and little of the memory, so they are never paged.
_SMALL_TENSORS_BYTES = 8 * MIB
_SMALL_TENSORS_SHARE = 1 / 64
# Of a weight, three moments and a gradient.
_STAGED_PIECES = 5


class ResidentTensors:
    """With `updating` the graph updates the weights. Without, an update from `.grad` may follow.

    `passing_bytes` are held only during a step. `usages` are those of the eager code.
    """

    def __init__(
        self, trace: Trace, graph: Graph, sizes: Sizes, updating: bool, context: StepContext
    ) -> None:
        self.usages = usages_of(trace, sizes)
        # Among workers, the graph only sends the gradients.
        self._context, self._updating = context, updating and not context.shards
        self.parameters = [found.parameter for found in trace.gradients]
        owners = dict(enumerate(trace.slots))
        self._slots_of_update = []
        for index, found in enumerate(trace.gradients):
            own = (state_slot(trace, index), gradient_slot(trace, index))
            owners |= dict.fromkeys(own, found.parameter)
            self._slots_of_update.append((graph.values[found.weight.value].slot, *own))
        self.persistent = {
            value.slot: _persistent(value, owners[value.slot], context)
            for value in graph.values
            if value.role not in (Role.TEMPORARY, Role.INPUT)
            and (value.tier is graph.tier or value.tier.is_paged)
        }
        # Other code than snugfit's goes through these, and would bring them all in.
        unpaged = {Role.GRADIENT} if whole_of(trace) or context.options.under_trainer else set()
        if context.updater and context.updater.obstacle:
            unpaged = set(Role) - {Role.FROZEN}
        self._pageable = {
            slot: item
            for slot in (pageable_slots(graph) if context.options.config.page else ())
            for item in [self.persistent[slot]]
            if item.can_move and item.role not in unpaged and item.nbytes
            if context.device.can_page_in_place or not item.needs_memory
        }
        changed = {
            graph.values[old]
            for operation in trace.symbolic.graph.operations
            for old, _ in operation.overwrites
        }
        self.changed_inputs = {v.slot: v.name for v in changed if v.role is Role.INPUT}
        self.changed_buffers: list[torch.Tensor] = [
            trace.slots[v.slot] for v in changed if v.role in (Role.FROZEN, Role.TRAINABLE)
        ]
        results = [op.args[-1] for op in graph.operations if op.name in (ops.RESULT, ops.SHOW)]
        # The last step's extras, and the next batch, are alive beside this step's.
        self.passing_bytes = int(
            2 * sum(view.nbytes for view in results)
            + graph.bytes_of(Role.INPUT)
            + sum(held.untyped_storage().nbytes() for held in self.changed_buffers)
            + sum(usage.held_bytes for usage in self.usages.values())
        )

    @property
    def saved_bytes(self) -> int:
        """What eager code saves for its backward pass."""
        return sum(usage.saved_bytes for usage in self.usages.values())

    def offer(self, pressed: bool) -> tuple[frozenset[int], frozenset[int]]:
        """The slots that a plan may page, and those of them that it may also keep.

        What one plan has paged stays paged, so that plans which take turns never move anything.
        """
        paged, items = self._context.pager.paged, self._pageable
        settled = {slot for slot, item in items.items() if item.key in paged}
        filed = {slot for slot, item in items.items() if item.has_own_file}
        options = self._context.options
        if self._context.device.is_host and (options.budget is None or options.forward_only):
            # The page cache serves as well as a copy would, and gives way when it has to.
            settled |= filed
        if self._context.device.is_host:
            # Unpacking from the page cache is as quick as converting a copy in float32.
            settled |= {slot for slot in filed if items[slot].owner.file.density < 1}
        if options.forward_only:
            # Evaluating brings in nothing that training has paged.
            settled |= self.in_scratch()
        by_size = sorted(items, key=lambda slot: items[slot].nbytes)
        totals = list(accumulate(items[slot].nbytes for slot in by_size))
        small_bytes = min(_SMALL_TENSORS_BYTES, max(totals, default=0) * _SMALL_TENSORS_SHARE)
        large = {slot for slot, total in zip(by_size, totals, strict=True) if total > small_bytes}
        keepable = large - settled if pressed else set()
        return frozenset(settled | keepable), frozenset(keepable)

    def in_scratch(self) -> set[int]:
        """The slots of the weights that are paged now, whoever put them there."""
        return {slot for slot, i in self._pageable.items() if self._context.pager.is_evicted(i)}

    def host_room(self, nbytes: int) -> PinningLimits:
        pager, items = self._context.pager, self._pageable.items()
        pinned = {slot for slot, item in items if pager.is_pinned(item)}
        filed = {slot for slot, i in items if i.key in pager.paged and not i.has_own_file} - pinned
        spill_bytes = pager.spill_file.nbytes if isinstance(pager.spill_file, PinnedFile) else 0
        needing_memory = {slot for slot, item in items if item.needs_memory}
        return PinningLimits(nbytes, needing_memory, pinned, filed, spill_bytes)

    def needs(self, paged: Set[int], mapped: bool = True) -> ResidentBytes:
        """What the step holds if these slots are paged. `mapped` allows for pages not yet read."""
        held = dict.fromkeys(Role, 0)
        for slot, item in self.persistent.items():
            held[item.role] += 0 if slot in paged else item.taken_bytes(self._context.device)
        resident_bytes = self._context.pager.resident_bytes(self.persistent.values(), mapped)
        shards, exchange = self._context.shards, self._context.exchange
        exchange_bytes = shards.buffer_bytes if shards else 0
        resident_bytes += min(exchange.resident_bytes, exchange_bytes) if exchange else 0
        return ResidentBytes(
            weight_bytes=held[Role.TRAINABLE] + held[Role.FROZEN],
            state_bytes=held[Role.OPTIMIZER_STATE],
            gradient_bytes=held[Role.GRADIENT],
            coming_bytes=sum(held.values()) + exchange_bytes - resident_bytes,
            closing_bytes=max(self.closing_bytes(paged), self._context.options.between_bytes),
            written_bytes=held[Role.TRAINABLE] + held[Role.OPTIMIZER_STATE],
            exchange_bytes=exchange_bytes,
        )

    def scratch_bytes(self, paged: Set[int]) -> int:
        items = (self.persistent[slot] for slot in paged)
        return sum(space_for(item.nbytes) for item in items if not item.has_own_file)

    def closing_bytes(self, paged: Set[int]) -> int:
        """The scratch of an update from `.grad`, which follows the graph."""
        updater = self._context.updater
        if self._updating or updater is None:
            return 0
        most = 0
        for parameter, slots in zip(self.parameters, self._slots_of_update, strict=True):
            staged_bytes = sum(self.persistent[slot].nbytes for slot in slots if slot in paged)
            if updater.in_pieces:
                staged_bytes = min(staged_bytes, _STAGED_PIECES * piece_bytes(parameter))
            most = max(most, staged_bytes + updater.scratch_bytes(parameter))
        if updater.obstacle and self._context.collector:
            # Its step changes all the weights at once, so they are compared with a copy.
            most += sum(parameter.nbytes for parameter in self.parameters)
        return most

    def closing_traffic(self, paged: Set[int]) -> Traffic:
        if self._updating or self._context.updater is None:
            return NO_TRAFFIC
        traffic, clips = NO_TRAFFIC, self._context.options.clip_norm is not None
        for item in (self.persistent[slot] for slot in paged):
            if item.role is Role.GRADIENT:
                traffic += Traffic(item.nbytes, 0, 1) * (1 + clips)
            elif item.role is not Role.FROZEN:
                traffic += Traffic(item.nbytes, item.nbytes, 2)
        return traffic


def _persistent(value: Value, owner: Any, context: StepContext) -> PersistentTensor:
    is_state = value.role is Role.OPTIMIZER_STATE and value.nbytes
    likes = context.updater.state_like(owner) if is_state and context.updater else {}
    return PersistentTensor(value.role, owner, value.nbytes, (*(t.nbytes for t in likes.values()),))
