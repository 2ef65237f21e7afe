"""Divides a batch into micro-batches that fit, whose weighted gradients add up to its own."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from snugfit.compiler.budget import Shortfall
from snugfit.compiler.numerics import digest
from snugfit.compiler.step_compiler import StepCompiler
from snugfit.compiler.trace_entries import kinds_of
from snugfit.errors import BudgetError, NonFiniteError, SnugfitWarning, UsageError
from snugfit.planner.plan import Plan
from snugfit.step import example_mixing
from snugfit.tracing.pytree import batch_tensors, flatten, unflatten

Split = Callable[[Any, int], Iterable[tuple[Any, float]]]

# Halving the micro-batches again is worth its while only if it saves this share of the memory.
_LEAST_GAIN = 0.03


class MicroBatch(NamedTuple):
    batch: Any
    weight: float
    is_whole: bool = False


def _size(batch: Any) -> int:
    return sum(tensor.numel() for tensor in batch_tensors(batch))


def _key_of(batch: Any, update: bool) -> str:
    return digest((kinds_of(batch_tensors(batch)), update))


def _one_of_each_shape(micro_batches: list[MicroBatch]) -> list[Any]:
    return list({kinds_of(batch_tensors(m.batch)): m.batch for m in micro_batches}.values())


def is_worth_splitting(arena_bytes: int, peak_bytes: int) -> bool:
    return arena_bytes / 2 >= _LEAST_GAIN * peak_bytes


class MicroBatcher:
    """Finds into how few micro-batches each shape of batch has to go, and remembers."""

    def __init__(self, compiler: StepCompiler, split: Split | None) -> None:
        self._compiler, self._split, self.can_split = compiler, split, split is not None
        # The compiler's revision when each kind of batch was judged.
        self._judged: dict[str, int] = {}

    def known_split(self, batch: Any, update: bool) -> list[MicroBatch] | None:
        """The micro-batches that such a batch has run as, unless it has to be judged again.

        Running the first micro-batch shows whether that still fits. The others have been checked.
        """
        if not self.can_split:
            return self._cut(batch, 1)
        compiler, context, key = self._compiler, self._compiler.context, _key_of(batch, update)
        count = context.current_numerics().micro_batches.get(key)
        if count is None or key not in self._judged:
            return None
        may_stay_whole = count == 1 and not context.options.is_minimal
        if not (may_stay_whole or self._judged[key] == compiler.revision()):
            return None
        micro_batches = self._with_weight(batch, count)
        if count == 1:
            return micro_batches
        with suppress(BudgetError):
            # A shadow run may find that the examples have begun to interact.
            for other in _one_of_each_shape(micro_batches)[0 if compiler.has_shadow_runs else 1 :]:
                compiler.prepare(other, False, is_whole=False, settle=False)
            if not compiler.has_shadow_runs or self._judged[key] == compiler.revision():
                return micro_batches
        return None

    def split(self, batch: Any, update: bool) -> list[MicroBatch]:
        """The fewest micro-batches that fit. If splitting is allowed, they have been planned."""
        return self._with_weight(batch, self._count(batch, update))

    def plan(self, batch: Any, update: bool, settle: bool = True) -> Plan:
        """The plan of the largest micro-batch, with the time and the traffic of them all."""
        if (count := self._count(batch, update)) == 1:
            return self._compiler.prepare(batch, update, settle=settle).compiled.plan
        plans = [
            self._compiler.prepare(m.batch, False, is_whole=False, settle=settle).compiled.plan
            for m in self._cut(batch, count)
        ]
        plan = replace(
            max(plans, key=lambda plan: plan.peak_bytes),
            step_seconds=sum(plan.step_seconds for plan in plans),
            read_bytes=sum(plan.read_bytes for plan in plans),
            written_bytes=sum(plan.written_bytes for plan in plans),
            unplanned_bytes=sum(plan.unplanned_bytes for plan in plans),
            micro_batches=len(plans),
        )
        return plan.update_of(1) if update else plan

    def _with_weight(self, batch: Any, count: int) -> list[MicroBatch]:
        if micro_batches := [m for m in self._cut(batch, count) if m.weight]:
            return micro_batches
        raise NonFiniteError(
            "Every micro-batch has the weight 0",
            "it has no loss, and no weight was changed. Check that the batch has at least "
            "one label.",
        )

    def _count(self, batch: Any, update: bool) -> int:
        if not self.can_split:
            return 1
        compiler, key = self._compiler, _key_of(batch, update)
        numerics, revision = compiler.context.current_numerics(), compiler.revision()
        count, was_judged = numerics.micro_batches.get(key), key in self._judged
        # A model that has changed, as by `train()`, is judged afresh.
        is_known = self._judged[key] == revision if was_judged else self._still_suits(batch, count)
        if count and is_known:
            with suppress(BudgetError):
                self._largest_plan(batch, update, count)
                if count > 1 and not was_judged:
                    self._warn_of_masks(self._distinct(batch, count)[0], count)
                if not was_judged or compiler.revision() == revision:
                    self._judged[key] = compiler.revision()
                    return count
        numerics.note_micro_batches(key, fewest := self._fewest(batch, update))
        self._judged[key] = compiler.revision()
        return fewest

    def _still_suits(self, batch: Any, count: int | None) -> bool:
        """Whether a count that was restored still suits the model and its loss."""
        if count is None or count == 1:
            return True
        allowed = not self.interaction(batch, self._distinct(batch, count)[0])
        self._compiler.forget(batch)
        return allowed

    def _cut(self, batch: Any, count: int) -> list[MicroBatch]:
        if count == 1 or self._split is None:
            return [MicroBatch(batch, 1.0, is_whole=True)]
        given = self._split(batch, count)
        try:
            micro_batches = [MicroBatch(part, float(weight)) for part, weight in given]
        except (TypeError, ValueError):
            micro_batches = []
        if not micro_batches or not all(math.isfinite(m.weight) for m in micro_batches):
            raise UsageError(
                f"split(batch, {count}) must give (micro-batch, weight) pairs, where each weight "
                "is the micro-batch's share of the loss: a finite number."
            )
        return micro_batches

    def _distinct(self, batch: Any, count: int) -> list[Any]:
        """One micro-batch of each shape, the largest first."""
        return sorted(_one_of_each_shape(self._cut(batch, count)), key=_size, reverse=True)

    def _largest_plan(self, batch: Any, update: bool, count: int) -> Plan:
        is_whole = count == 1
        prepare = partial(self._compiler.prepare, is_whole=is_whole, settle=False)
        plans = [
            prepare(p, update and is_whole).compiled.plan for p in self._distinct(batch, count)
        ]
        return max(plans, key=lambda plan: plan.arena_bytes)

    def _fewest(self, batch: Any, update: bool) -> int:
        count, best, refusal, last_bytes = 1, None, None, math.inf
        while True:
            try:
                plan = self._largest_plan(batch, update, count)
                if best and last_bytes - plan.arena_bytes < _LEAST_GAIN * self._limited_bytes(plan):
                    break
                best, last_bytes, factor = count, plan.arena_bytes, self._factor_to_minimum(plan)
            except BudgetError as error:
                if refusal is None or error.minimum_bytes < refusal.minimum_bytes:
                    refusal = error.with_traceback(None)
                factor = 1 if best else self._factor_to_fit(error)
            if factor <= 1:
                break
            # Each try leaves the process a little larger, so those that cannot work are skipped.
            more = count * 2 ** math.ceil(math.log2(factor))
            micro_batches, finer = self._distinct(batch, count), self._distinct(batch, more)
            if _size(finer[0]) >= _size(micro_batches[0]):
                break
            if count == 1 and (reason := self.interaction(batch, finer[0])):
                if best is None and refusal:
                    reason = f"{refusal.reason}\nThe batch cannot be split, because {reason}."
                    raise BudgetError(reason, refusal.minimum_bytes, refusal.advice)
                break
            self._forget(batch, count)
            count = more
        if best != count:
            self._forget(batch, count)
        if best is None:
            assert refusal is not None
            raise refusal
        if best > 1:
            self._warn_of_masks(self._distinct(batch, best)[0], best)
        return best

    def _forget(self, batch: Any, count: int) -> None:
        for micro_batch in self._distinct(batch, count):
            self._compiler.forget(micro_batch)

    def _limited_bytes(self, plan: Plan) -> int:
        own = self._compiler.context.options.config.limit == "min"
        return plan.arena_bytes if own else plan.peak_bytes

    def _factor_to_minimum(self, plan: Plan) -> float:
        """By how much to shrink micro-batches that already fit."""
        if not self._compiler.context.options.is_minimal:
            return 1
        return 2 if is_worth_splitting(plan.arena_bytes, self._limited_bytes(plan)) else 1

    def _factor_to_fit(self, error: BudgetError) -> float:
        """The least by which the micro-batches must shrink: to fit, or else to find the minimum."""
        if not isinstance(error, Shortfall):
            return 2
        if error.room_bytes > 0:
            return max(error.arena_bytes / error.room_bytes, 2)
        return error.arena_bytes / (2 * _LEAST_GAIN * error.minimum_bytes)

    def interaction(self, batch: Any, micro_batch: Any) -> str | None:
        """Why the batch may not be split into such micro-batches, if it may not."""
        traced = self._compiler.trace_of(batch)
        whole = traced.symbolic.graph
        if reason := example_mixing.unforeseeable(traced) or example_mixing.once_a_batch(whole):
            return reason
        if self._compiler.context.options.has_examples_apart:
            return None
        found = example_mixing.fewer_examples(batch_tensors(batch), batch_tensors(micro_batch))
        if found is None:
            warnings.warn(
                "The micro-batches that split gives are not the batch with fewer examples, so "
                "snugfit cannot check that the examples do not interact. Make sure of that "
                "yourself.",
                SnugfitWarning,
                stacklevel=6,
            )
            return None
        probe = unflatten(flatten(batch, "batch")[1], found[0])
        return example_mixing.mixing(whole, self._compiler.trace_of(probe).symbolic.graph, found[1])

    def _warn_of_masks(self, micro_batch: Any, count: int) -> None:
        if any(op.random for op in self._compiler.trace_of(micro_batch).symbolic.graph.operations):
            warnings.warn(
                f"To fit, the batch runs as up to {count} micro-batches. They draw other dropout "
                "masks than the whole batch would. A larger budget avoids that.",
                SnugfitWarning,
                stacklevel=6,
            )


def joined_extras(extras: Sequence[Any], weights: Sequence[float]) -> Any:
    """Tensors are joined along their first dimension. Scalars add up, by weight unless integers."""
    trees = [flatten(tree, "extras") for tree in extras]
    joined: list[Any] = []
    for parts in zip(*(tensors.values() for tensors, _ in trees), strict=True):
        if parts[0].dim() and len({part.shape[1:] for part in parts}) > 1:
            joined.append(list(parts))
        elif parts[0].dim():
            joined.append(torch.cat(parts))
        elif parts[0].is_floating_point():
            joined.append(sum(part * weight for part, weight in zip(parts, weights, strict=True)))
        else:
            joined.append(sum(parts))
    return unflatten(trees[0][1], joined)
