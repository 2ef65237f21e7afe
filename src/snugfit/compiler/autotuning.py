"""Measures each kernel's time and scratch on this machine, and picks one for each operation.

An operation is measured once in a process, on made-up operands in the arena and the model's own
weights, and only if that fits the budget.
"""

import zlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit.compiler.context import StepContext
from snugfit.compiler.disk_cache import DiskCache
from snugfit.devices.raw_bytes import bytes_in
from snugfit.graph import operations as ops
from snugfit.graph.costs import PLAIN_KERNEL, Cost, estimate
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role, Tier, View
from snugfit.kernels import registry
from snugfit.kernels.calls import Call, Thunk, in_turn, make_call, window
from snugfit.planner.pipeline import Planner
from snugfit.planner.search.problem import ALIGNMENT_BYTES, LARGEST_HEAP_SCRATCH_BYTES, is_on_heap
from snugfit.runtime.side_effects import HANDLED
from snugfit.sizes import HUGE_PAGE_BYTES, KIB, round_up
from snugfit.weights.scratch import locate
from snugfit.weights.storage import FileBytes, PackedBytes
from snugfit.weights.stored_weight import StoredWeight

_NEGLIGIBLE_BYTES = 64 * KIB
_BRIEF_SECONDS = 0.02
# What only a first run does hardly shows in one that takes this long.
_LONG_SECONDS = 0.08
_MOST_RUNS = 4
_CLEARLY_FASTER, _NOISE_SECONDS = 0.75, 1e-3
# A trial gives the best of a few runs on warm caches. In a step, kernels take this much longer.
_IN_A_STEP = 1.1
# An alternative must win clearly, or noise would choose differently from run to run.
_PLAIN_ADVANTAGE = 0.9
_HUNGRY_HANDICAP = 2.0
# On a GPU, an index that fails a kernel's check ends the process. These take any that are zero.
_TAKING_ZEROS = (
    *("embedding", "nll_loss", "index", "gather", "scatter", "max_pool", "_scaled_dot_product"),
    *("cat", "sum", "cumsum", "copy", "fill", "native_dropout", "masked_fill", "constant_pad"),
    *("add_rows", "label_weight", "cudnn_batch_norm", "any", "all", "eq", "arg"),
    *("read", "_grouped_mm", "sort", "histc", "floor_divide"),
)
# So many launches in a row, if they take no longer than this, hide the cost of waiting for a GPU.
_MOST_LAUNCHES, _LAUNCHES_SECONDS = 16, 2e-3

# With whether every kernel was tried.
_measured: dict[Hashable, tuple[Cost, bool]] = {}


def measure(
    planner: Planner,
    slots: Sequence[Any],
    context: StepContext,
    cache: DiskCache,
    ceiling_bytes: int,
) -> tuple[dict[Hashable, Cost], set[Hashable]]:
    """Costs each of the planner's operations, keeping the process under `ceiling_bytes`.

    Also returns the signatures for which every kernel was tried. A kernel whose cost is cached
    still runs once, for that brings in its code and its buffers, which the plan must count.
    Where the step's `Numerics` name a kernel, no other is used.
    """
    found: dict[Hashable, Cost] = {}
    settled: set[Hashable] = set()
    arena, device, choose = context.arena, context.device, context.chooses_kernels
    with torch.no_grad(), device.random_state_kept(), device.steady():
        for graph, operation, loop in planner.operations():
            signature = operation.signature()
            if signature in found or operation.name in HANDLED:
                continue
            names, known = _kernel_names(operation, choose), cache.cost(signature)
            key: Hashable = (signature, choose, torch.get_num_threads(), device)
            cost, is_settled = _measured.get(key, (None, False))
            name = context.numerics.kernel(signature) if device.is_host else None
            winner = cost if is_settled else known
            is_forced = name is not None and (winner is None or winner.kernel != name)
            if name and is_forced:
                # This is no fair trial, so its result is kept apart.
                names, known, key = [name], None, (key, name)
                cost, is_settled = _measured.get(key, (None, False))
            if not is_settled and _can_be_tried(operation, graph.tier):
                weights = _weights(graph, operation, loop, planner.graph, slots)
                trial = _Trial(graph, operation, weights, slots, context)
                if known:
                    cost, is_settled = trial.warm_up(known, ceiling_bytes), True
                elif fresh := trial.best(names, ceiling_bytes):
                    cost, is_settled = min(fresh, cost or fresh, key=_score), trial.tried_all
                if cost:
                    _measured[key] = cost, is_settled
            found[signature] = cost or _guess(operation, names, graph.tier)
            if is_settled and key in _measured and not is_forced:
                settled.add(signature)
    arena.occupy(0)
    device.trim()
    return found, settled


def largest_trial_bytes(planner: Planner) -> int:
    """The most that the operands of one operation take."""
    timed = (op for _, op, _ in planner.operations() if op.name not in HANDLED)
    spans = ({view.value: int(view.span_bytes) for view in _operands(op)} for op in timed)
    return max((sum(by_value.values()) for by_value in spans), default=0)


def _operands(operation: Operation) -> tuple[View, ...]:
    return *operation.inputs(), *ops.views_in(operation.outputs)


def _can_be_tried(operation: Operation, tier: Tier) -> bool:
    has_integers = any("int" in view.dtype for view in operation.inputs())
    is_safe = operation.pointwise or operation.kind.startswith(_TAKING_ZEROS) or not has_integers
    is_plain = not (operation.effect or operation.facts.sized_by_values)
    return is_plain and (is_safe or tier is Tier.HOST)


def _guess(operation: Operation, names: list[str], tier: Tier) -> Cost:
    name, cost = registry.leanest(operation, names), estimate(operation, tier)
    scratch_bytes = max(cost.scratch_bytes, registry.guess_scratch_bytes(operation, name))
    return Cost(cost.seconds, scratch_bytes, name, guessed=not operation.effect)


def _kernel_names(operation: Operation, choose: bool) -> list[str]:
    return registry.candidates(operation) if choose else [PLAIN_KERNEL]


def _weights(
    graph: Graph, operation: Operation, loop: Operation | None, outer: Graph, slots: Sequence[Any]
) -> dict[View, Any]:
    """The real tensors for the weights that an operation only reads, if they are in memory."""
    overwritten = {old for old, _ in operation.overwrites}
    weights = {}
    for view in operation.inputs():
        value, base = graph.values[view.value], 0
        if loop and not value.temporary and value.slot < len(loop.args):
            source = loop.args[value.slot]
            value, base = outer.values[source.value], source.offset
        if value.role in (Role.TRAINABLE, Role.FROZEN) and view.value not in overwritten:
            held = slots[value.slot]
            if not isinstance(held, FileBytes | StoredWeight) and locate(held) is None:
                weights[view] = window(held.untyped_storage(), view, base)
    return weights


class _Trial:
    def __init__(
        self,
        graph: Graph,
        operation: Operation,
        weights: dict[View, Any],
        slots: Sequence[Any],
        context: StepContext,
    ) -> None:
        self._operation, self._weights, self._slots = operation, weights, slots
        self._arena, self._device = context.arena, context.device
        self._is_exact = not context.chooses_kernels
        views = [view for view in _operands(operation) if view not in weights]
        self.tried_all = False
        self._spans: dict[int, int] = {}
        for view in views:
            nbytes = round_up(int(view.span_bytes), ALIGNMENT_BYTES[graph.tier])
            self._spans[view.value] = max(self._spans.get(view.value, 0), nbytes)
        self._types = {view.value: getattr(torch, view.dtype) for view in views}
        self._on_host = {view.value for view in views if graph.is_on_host(view)}
        self._nbytes = sum(self._spans.values())
        operand_bytes = self._nbytes + sum(view.nbytes for view in weights)
        self._is_small = operand_bytes < _NEGLIGIBLE_BYTES

    def best(self, names: list[str], ceiling_bytes: int) -> Cost | None:
        """The cost of the best kernel, or None if none could be run."""
        room_bytes = self._room_bytes(ceiling_bytes)
        guess = partial(registry.guess_scratch_bytes, self._operation)
        fitting = [name for name in names if guess(name) <= room_bytes]
        self.tried_all = fitting == names
        # Some kernel has to run, and a generous guess in its place would refuse budgets that work.
        fitting = fitting or [registry.leanest(self._operation, names)]
        if room_bytes < registry.certain_scratch_bytes(self._operation, fitting[0]):
            return None
        self._take_arena(room_bytes - 2 * max(map(guess, fitting)))
        # Zeros are valid indices, and ones valid divisors and lengths.
        for integer in (0, 1):
            with suppress(RuntimeError, IndexError, ValueError):
                return min(self._run_all(self._call(integer), fitting), key=_score)
        return None

    def warm_up(self, cost: Cost, ceiling_bytes: int) -> Cost:
        """Run the kernel once, if there is room, and correct a time taken on a busy machine."""
        spare_bytes = self._room_bytes(ceiling_bytes) - cost.scratch_bytes
        if spare_bytes >= 0:
            self._take_arena(spare_bytes - LARGEST_HEAP_SCRATCH_BYTES)
            with suppress(RuntimeError, IndexError, ValueError):
                thunk = self._thunk(self._call(0), cost.kernel)
                seconds = self._device.seconds(thunk) * _IN_A_STEP
                if seconds + _NOISE_SECONDS < cost.seconds * _CLEARLY_FASTER:
                    return replace(cost, seconds=seconds)
        return cost

    def _take_arena(self, spare_bytes: int) -> None:
        """Pages are slow to get back, so those of a larger trial stay while there is room."""
        kept_bytes = min(self._arena.resident_bytes, self._nbytes + spare_bytes - HUGE_PAGE_BYTES)
        if kept_bytes < self._arena.resident_bytes and not self._arena.shrinks_in_place:
            kept_bytes = 0
        self._arena.occupy(max(self._nbytes, kept_bytes))

    def _room_bytes(self, ceiling_bytes: int) -> int:
        """What is left for scratch once the operands are in memory."""
        if self._is_small:
            return LARGEST_HEAP_SCRATCH_BYTES
        device = self._device
        device.trim()
        spans = {(t.untyped_storage().data_ptr(), v.span_bytes) for v, t in self._weights.items()}
        others = device.absent_bytes(spans) + device.held_bytes() - self._arena.resident_bytes
        own = device.granule_bytes + round_up(self._nbytes, HUGE_PAGE_BYTES)
        return ceiling_bytes - others - own

    def _call(self, integer: int) -> Call:
        storages, offset = {}, 0
        for value, nbytes in self._spans.items():
            memory = self._arena.window(offset, nbytes)
            memory = torch.empty_like(memory, device="cpu") if value in self._on_host else memory
            storages[value], offset = memory.untyped_storage(), offset + nbytes
            if nbytes:
                _make_up(memory.view(self._types[value]), integer)

        def tensor_of(view: View) -> Any:
            found = self._weights.get(view)
            found = window(storages[view.value], view) if found is None else found
            return PackedBytes.matrix(found, view.packing) if view.packing else found

        call = make_call(self._operation, tensor_of, self._slots.__getitem__)
        _spread_indices(call)
        return call

    def _thunk(self, call: Call, name: str) -> Thunk:
        kernel = registry.kernel_named(self._operation, name)
        return registry.as_run(self._operation, kernel(call), self._is_exact)

    def _run_all(self, call: Call, names: list[str]) -> list[Cost]:
        costs, reference = [], None
        for name in names:
            thunk = self._thunk(call, name)
            cost = self._run(thunk, registry.least_scratch_bytes(self._operation, name))
            if len(names) > 1 and registry.must_match_bits(self._operation):
                checksum = zlib.crc32(bytes_in(call.out.untyped_storage()).numpy().data)
                reference = checksum if reference is None else reference
                if checksum != reference:
                    continue
            seconds = cost.seconds * _IN_A_STEP
            costs.append(replace(cost, seconds=seconds, kernel=name, relaid=bool(call.relaid)))
        return costs

    def _run(self, thunk: Thunk, least_scratch_bytes: int) -> Cost:
        device = self._device
        first_seconds, scratch_bytes = self._run_on_empty_heap(thunk)
        if not device.is_host:
            # The first run loads the kernel, and may take a library's workspace for good.
            first_seconds, scratch_bytes = self._run_on_empty_heap(thunk)
            # Its results may have fallen in a gap that a step will not have.
            least_scratch_bytes = 0
            if registry.copies_results(self._operation) and not self._is_small:
                least_scratch_bytes = registry.certain_scratch_bytes(self._operation, PLAIN_KERNEL)
        elif scratch_bytes and first_seconds < _BRIEF_SECONDS:
            # The first run also brought in code, which stays and is counted with the process.
            _, scratch_bytes = self._run_on_empty_heap(thunk)
        if not is_on_heap(least_scratch_bytes, device.tier):
            # No second run could show it to be lean.
            return Cost(first_seconds, max(scratch_bytes, least_scratch_bytes))
        scratch_bytes = max(scratch_bytes, least_scratch_bytes)
        if not is_on_heap(scratch_bytes, device.tier):
            # This is how such a kernel runs in a step, page faults and all.
            seconds, again_bytes = self._run_on_empty_heap(thunk)
            return Cost(min(first_seconds, seconds), max(scratch_bytes, again_bytes))
        if not device.is_host:
            count = max(min(int(_LAUNCHES_SECONDS / first_seconds), _MOST_LAUNCHES), 1)
            runs = [device.seconds(in_turn([thunk] * count)) / count for _ in range(2)]
            return Cost(min(first_seconds, *runs), scratch_bytes)
        runs = [first_seconds if first_seconds > _LONG_SECONDS else device.seconds(thunk)]
        while len(runs) < _MOST_RUNS and sum(runs) < _BRIEF_SECONDS:
            runs.append(device.seconds(thunk))
        return Cost(min(first_seconds, *runs), scratch_bytes)

    def _run_on_empty_heap(self, thunk: Thunk) -> tuple[float, int]:
        device, taken = self._device, list[float]()
        if self._is_small:
            return device.seconds(thunk), 0
        nbytes = device.growth_bytes(lambda: taken.append(device.seconds(thunk)))
        if nbytes is None:
            return taken[0], registry.guess_scratch_bytes(self._operation, PLAIN_KERNEL)
        return taken[0], nbytes if nbytes >= _NEGLIGIBLE_BYTES else 0


def _score(cost: Cost) -> float:
    advantage = _PLAIN_ADVANTAGE if cost.kernel == PLAIN_KERNEL else 1
    hunger = max(cost.scratch_bytes / LARGEST_HEAP_SCRATCH_BYTES, 1)
    return cost.seconds * advantage * min(hunger, _HUNGRY_HANDICAP)


def _spread_indices(call: Call) -> None:
    """With zeros, a grouped product or attention would be idle, and a GPU would add rows singly."""
    kind, first = call.operation.kind, next(iter(call.args), None)
    if kind == "_grouped_mm" and call.args[2:] and (ends := call.args[2]) is not None:
        left, right = call.args[:2]
        if (left.dim(), right.dim()) == (2, 3):
            ends.copy_(torch.arange(1, len(ends) + 1) * len(left) // len(ends))
    elif kind.startswith(("span_attention", "cached_attention")):
        spans, length = call.args[-3], call.args[-1]
        # A tile's queries stand for those of all the tiles.
        keys = call.args[-4].shape[2] if kind.startswith("span") else spans.shape[1]
        places = torch.arange(spans.shape[1]) * keys // spans.shape[1]
        spans.zero_()[..., 2:] = torch.stack([places // length * length, places + 1], 1)
    elif kind.startswith("masked_attention") and (spans := call.args[-6]) is not None:
        spans.zero_()[..., 1] = call.args[-7].shape[2]
    elif kind.startswith("index_put") and first is not None and not first.is_cpu:
        for indices in call.args[1]:
            if indices is not None and indices.dtype is torch.int64 and indices.is_contiguous():
                indices.view(-1).copy_(torch.arange(indices.numel()) % max(min(first.shape), 1))


def _make_up(flat: torch.Tensor, integer: int) -> None:
    """Numbers between 0 and 1 that show a change in the order of a sum, written quickly."""
    if not (flat.is_floating_point() or flat.is_complex()):
        flat.fill_(integer)
        return
    pattern = (torch.rand(min(len(flat), 4099)) * 0.8 + 0.1).to(flat.device, flat.dtype)
    whole = len(flat) // len(pattern) * len(pattern)
    flat[:whole].view(-1, len(pattern)).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])
