"""A step that workers take together: it is one worker's step on all their batches joined.

They meet before each batch, to weigh it and to see that they agree, and after it. For an update,
the gradients go to their owners in between, and no weight changes until all have said that they
succeeded. How many micro-batches a worker runs, and by what plan, is its own affair.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from snugfit.distributed import consistency
from snugfit.distributed.consistency import Facts
from snugfit.distributed.process_group import Workers
from snugfit.distributed.sharding import ParameterShards
from snugfit.errors import NonFiniteError, UsageError, WorkerError
from snugfit.runtime.chunking import memory_order
from snugfit.runtime.optimizers.several import SeveralOptimizers
from snugfit.step.update_from_grad import GradUpdate

_STEPPING = "taking a step"


class DataParallel:
    def __init__(self, model: torch.nn.Module, update: GradUpdate, workers: Workers) -> None:
        self._update, context = update, update.context
        if isinstance(model, DistributedDataParallel):
            raise UsageError(
                "TrainStep sums the workers' gradients itself. Pass the model without "
                "DistributedDataParallel around it."
            )
        if context.updater is None:
            raise UsageError(
                "In a process group, TrainStep needs the optimizer, whose state it divides among "
                "the workers. Pass one, or group=False for a step of this process alone."
            )
        if isinstance(context.updater.optimizer, SeveralOptimizers):
            raise UsageError(
                "Workers divide the state of one optimizer among them. Pass one, or group=False."
            )
        if context.updater.needs_closure:
            raise UsageError(
                f"{type(context.updater.optimizer).__name__} needs all the gradients in one place, "
                "so workers cannot share it. Use another optimizer, or group=False."
            )
        assert context.shards is not None
        assert context.exchange is not None
        self._model, self._context, self._workers = model, context, workers
        self._updater, self._shards = context.updater, context.shards
        self._exchange, self._has_met = context.exchange, False
        self._described: object = None

    def follow(self) -> None:
        """Updates the shards for the parameters that are trained now. It needs no other worker."""
        shards = self._shards
        shards.follow(self._model, self._updater.optimizer)
        if self._described is not shards.order:
            self._described, self._layout = shards.order, _layout_of(self._model, shards)
            self._layout_digest = consistency.digest_of(self._layout)

    def weigh(self, count: Callable[[], float], update: bool) -> float:
        """This worker's share of the loss, by the `count` of what its own is the mean over."""
        self.follow()
        if not self._has_met:
            self._meet()
        self._drop_others_state()
        facts = self._facts(update)
        digest = consistency.digest_of(facts) + self._layout_digest
        counts, digests = zip(
            *self._workers.run_on_all(_STEPPING, lambda: (count(), digest)), strict=True
        )
        if len(set(digests)) > 1:
            advice = "Give every worker the same settings, and change them alike."
            consistency.require_same(self._workers, {**facts, **self._layout}, "the step", advice)
        if not sum(counts):
            raise NonFiniteError(
                "No worker has an example with a label",
                "there is no loss, and no weight was changed. Check the batches.",
            )
        return float(counts[self._workers.rank] / sum(counts))

    def run(self, take: Callable[[], float], update: bool) -> tuple[float, list[Any]]:
        """`take` runs this worker's batch, and returns its part of the loss.

        Returns the whole loss, and the workers' reports for `update`. If any fails, all drop the
        gradients that they have.
        """
        exchange = self._exchange

        def work() -> dict[str, Any]:
            if not update:
                return {"loss": take()}
            exchange.begin()
            try:
                loss = take()
                exchange.finish_sums()
            except Exception:
                exchange.abandon_sums()
                raise
            finally:
                exchange.end()
            return {"loss": loss, **self._report()}

        try:
            reports = self._workers.run_on_all("ending a step", work)
        except Exception:
            self._updater.optimizer.zero_grad()
            raise
        return sum(report["loss"] for report in reports), reports

    @torch.no_grad()
    def update(self, reports: list[Any]) -> int:
        """Returns the process's peak."""
        context, updater, order = self._context, self._updater, self._shards.order
        used = {place for report in reports for place in report["used"]}
        for parameter, place in order.items():
            if place not in used or not self._shards.owns(parameter):
                parameter.grad = None
        by_place = {place: norm for report in reports for place, norm in report["norms"]}
        # In the model's order and in the gradients' types, as one worker would sum them.
        norms = [
            torch.tensor(by_place[place], dtype=parameter.dtype.to_real())
            for parameter, place in reversed(order.items())
            if place in used and place in by_place
        ]

        def work() -> Any:
            try:
                self._update.apply(norms)
            finally:
                updater.optimizer.zero_grad()
            return context.collector and context.collector.seen()

        seen = self._workers.run_on_all("updating the weights", work)
        if context.collector:
            context.collector.adopt(seen)
        self._exchange.spread(_persistent_buffers(self._model))
        return context.meter.peak_bytes() + context.device.children_bytes()

    def _report(self) -> dict[str, Any]:
        order = self._shards.order
        held = [(p, p.grad) for p in order if p.grad is not None]
        norms = [] if self._context.options.clip_norm is None else self._update.norms(held)
        return {
            "used": sorted(order[parameter] for parameter in self._exchange.used),
            "norms": [(order[p], norm.item()) for (p, _), norm in zip(held, norms, strict=False)],
        }

    def _meet(self) -> None:
        workers, shards, states = self._workers, self._shards, self._updater.optimizer.state
        facts = workers.own("looking at the model", lambda: consistency.facts_of_model(self._model))
        advice = "Give them the same files, and the same seed before anything is made at random."
        consistency.require_same(workers, facts, "the model", advice)
        own = [(place, shards.owns(p)) for p, place in shards.order.items() if states.get(p)]
        held = [pair for pairs in workers.gather("comparing the optimizers", own) for pair in pairs]
        if {place for place, _ in held} != {place for place, is_owner in held if is_owner}:
            raise WorkerError(
                "Some workers have optimizer state for a weight whose owner has none. Restore it "
                "with a snugfit.Checkpointer, or load the whole state on every worker."
            )
        self._has_met = True

    def _drop_others_state(self) -> None:
        """Every worker may have loaded the whole of the optimizer state."""
        states = self._updater.optimizer.state
        shards = self._shards
        for parameter in [p for p in states if p in shards.order and not shards.owns(p)]:
            del states[parameter]

    def _facts(self, update: bool) -> Facts:
        """The facts that workers must agree on, and that may change from one step to the next."""
        optimizer, collector = self._updater.optimizer, self._context.collector
        found = {
            "update": str(update),
            "clip_norm": str(self._context.options.clip_norm),
            "the loss's scale": str(self._updater.scale and self._updater.scale.value),
            "the optimizer": type(optimizer).__name__,
            "the monitor": collector.description() if collector else "absent",
        }
        for number, group in enumerate(optimizer.param_groups):
            keys = group.keys() - {"params", "param_names", "foreach", "fused"}
            found |= {f"{key} of group {number}": str(group[key]) for key in keys}
        return found


def _layout_of(model: torch.nn.Module, shards: ParameterShards) -> Facts:
    """All that the buckets' contents follow from."""
    names: dict[torch.Tensor, str] = {p: name for name, p in model.named_parameters()}
    found = {}
    for parameter, place in shards.order.items():
        moving = [axis for axis in memory_order(parameter) if parameter.shape[axis] > 1]
        form = f"{tuple(parameter.shape)}, with its dimensions in the order {moving},"
        name = names.get(parameter, f"parameter {place} of the optimizer")
        found[name] = f"trained as {form} by worker {shards.owners[parameter]}"
    return found


def _persistent_buffers(model: torch.nn.Module) -> list[torch.Tensor]:
    buffers = {buffer for buffer in model.buffers() if type(buffer) is torch.Tensor}
    if not buffers:
        return []
    held = model.state_dict(keep_vars=True).values()
    dense = (t for t in held if torch.is_tensor(t) and t in buffers and not t.is_sparse)
    return list(dict.fromkeys(dense))
