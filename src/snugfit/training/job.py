"""A job made ready: its model, its data and the batches of each update."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

from snugfit.compiler.numerics import digest
from snugfit.data import batches
from snugfit.data.batches import BatchOrder
from snugfit.data.labelled_examples import LabelledExamples
from snugfit.devices.interface import Device
from snugfit.devices.registry import device_named
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.models import loading, tasks
from snugfit.models.adapters import add_lora, trained_whole, with_same_adapter
from snugfit.models.model_files import Source
from snugfit.models.model_reference import ModelReference
from snugfit.models.tasks import Task
from snugfit.names import LAYER_DECAY
from snugfit.sizes import counted
from snugfit.tracing.model_call import LossFunction
from snugfit.training.evaluation import FREE_BYTES, Evaluator
from snugfit.training.losses import loss_in
from snugfit.training.material import TaskData
from snugfit.training.settings import Settings
from snugfit.training.streams import Dataset
from snugfit.transfer.strategy import Strategy
from snugfit.weights.fingerprints import fingerprint

Update = list[list[int]]


@dataclass
class Job:
    """`settings` has every default filled in. Batches are padded to one of `lengths`.

    `absent_bytes` is what an adapter would take that has been given no numbers. `original` is the
    whole model that was named, which --quantize replaces in the `reference`. Each batch is divided
    among `worker_count` workers.
    """

    settings: Settings
    reference: ModelReference
    original: Source
    steps: int
    model: Any
    strategy: Strategy
    material: TaskData
    order: BatchOrder
    lengths: list[int]
    absent_bytes: int
    worker_count: int = 1

    @property
    def device(self) -> Device:
        return device_named(self.settings.device)

    @property
    def batch_size(self) -> int:
        return self.order.batch_size

    @property
    def shard_size(self) -> int:
        """The rows of a batch that one worker takes, at the most."""
        return -(-self.batch_size // self.worker_count)

    @property
    def examples(self) -> Dataset:
        return self.material.examples

    @property
    def has_images(self) -> bool:
        return self.settings.task == "image-classification"

    def largest_batch(self) -> str:
        where = f" on each of {self.worker_count} workers" * (self.worker_count > 1)
        if self.has_images:
            return counted(self.shard_size, "image") + where
        return f"{self.shard_size} x {self.lengths[-1]} tokens{where}"

    @property
    def steps_per_epoch(self) -> int:
        return steps_in_an_epoch(self.order, self.material)

    @property
    def reads_on(self) -> bool:
        """Whether it goes beyond the first shard of a stream."""
        return self.material.stream is not None and self.steps > self.order.steps_per_epoch

    @property
    def between_bytes(self) -> int:
        """What making the batches takes, if a step must make room for that."""
        stream, read = self.material.stream, (self.examples, self.material.held_out)
        needs = [examples.making_bytes for examples in read if examples is not None]
        nbytes = max(*needs, stream.reading_bytes if stream and self.reads_on else 0)
        return nbytes if nbytes > FREE_BYTES else 0

    def choose_lengths(self, most: float = math.inf) -> list[int]:
        """The lengths to pad to. A shard that is still to come may have a row of any."""
        longest, sizes = self.settings.max_length or 1, self.examples.lengths()
        if self.order.groups and most == math.inf:
            found = list(batches.group_by_length(sizes, self.batch_size, longest))
        elif len(sizes):
            # Fewer lengths must not reach beyond the one that was planned.
            longest, most = max(self.lengths, default=longest), max(most - self.reads_on, 1)
            found = batches.choose_lengths(sizes, self.order, self.steps, longest, most)
        else:
            found = [longest]
        return sorted({*found, *[longest] * self.reads_on})

    def updates(
        self, done: int, make_room: Callable[[], None], say: Callable[[str], None]
    ) -> Iterator[tuple[Dataset, Update]]:
        """Those after the first `done`. A stream is read again up to there."""
        if (stream := self.material.stream) is None:
            return ((self.examples, update) for update in self.order.updates(self.steps, done))
        every = (
            (shard, update)
            for epoch in count()
            for number, shard in enumerate(chain([self.examples], stream.later(make_room, say)))
            if len(shard)
            for update in order_of(shard, self.settings, self.batch_size, number).epoch(epoch)
        )
        return islice(every, done, self.steps)

    def token_count(self, examples: Dataset, update: Update) -> int:
        return 0 if self.has_images else sum(map(examples.token_count, update))

    def loss_function(self, precision: str | None = None) -> LossFunction:
        settings = self.settings
        return loss_in(
            precision or settings.precision, self.material.task, settings.label_smoothing
        )

    def evaluator(self, budget: str | None, workers: Workers = ALONE) -> Evaluator | None:
        """Its batches are no larger than training's, so they fit where those do."""
        if (held_out := self.material.held_out) is None:
            return None
        settings, tokens = self.settings, self.lengths[-1]
        if isinstance(held_out, LabelledExamples):
            # The same whether or not the budget has cut the lengths yet.
            tokens = self.shard_size * self.choose_lengths()[0]
        options = (budget, settings.scratch, settings.exact, workers, settings.host_budget)
        return Evaluator(
            self.model, held_out, self.material.task, settings.precision, tokens, *options
        )

    def usage(self) -> dict[str, Any]:
        own = {name: getattr(self.settings, name) for name in ("max_length", "precision")}
        return own | dict(self.material.usage) | self.material.task.usage()

    def adapter_digest(self) -> str | None:
        """Of the adapter that the job starts from, if it does, before any training."""
        if self.reference.adapter is None:
            return None
        return digest([fingerprint(p).digest for p in self.model.parameters() if p.requires_grad])

    def without_weights(self, config: Any) -> Any:
        """The job's model for another configuration, which can only be planned."""
        task = self.material.task
        model = loading.without_weights(self.reference.whole, config, task.auto_class)
        if self.reference.adapter:
            return with_same_adapter(model, self.model).to(self.device.place).train()
        model = made_trainable(model, self.settings, task, filled=False).to(self.device.place)
        if self.settings.strategy == "head":
            strategy_for(model, replace(self.settings, freeze=()), task)
        return model

    @contextmanager
    def at_its_heaviest(self) -> Iterator[None]:
        """With all that is ever trained at once. A budget must hold for that."""
        state = self.strategy.state_dict()
        if self.settings.strategy == "gradual":
            self.strategy.load_state_dict(state | {"position": state["steps"]})
        try:
            yield
        finally:
            self.strategy.load_state_dict(state)


def order_of(examples: Dataset, settings: Settings, size: int, shard: int = 0) -> BatchOrder:
    groups = {}
    if examples and isinstance(examples, LabelledExamples):
        groups = batches.group_by_length(examples.lengths(), size, settings.max_length or 1)
    seed = settings.seed + shard
    return BatchOrder(len(examples) or size, size, settings.accumulate, seed, list(groups.values()))


def steps_in_an_epoch(order: BatchOrder, material: TaskData) -> int:
    return round(order.steps_per_epoch * (material.stream.scale if material.stream else 1))


def made_trainable(model: Any, settings: Settings, task: Task, filled: bool) -> Any:
    head = tasks.head_modules(model) if task.labels else []
    model.requires_grad_(settings.full).train()
    if not (settings.lora and settings.lora_alpha):
        return model
    options = (settings.lora, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)
    return add_lora(model, *options, filled=filled, head=head, output=settings.adapts_head)


def strategy_for(model: Any, settings: Settings, task: Task) -> Strategy:
    head = None
    if task.labels:
        head = tasks.head_modules(model) if settings.full else trained_whole(model)
    return Strategy(
        model,
        settings.strategy or "fine-tune",
        steps=settings.steps,
        head=head,
        freeze=settings.freeze,
        adapt_norms=settings.adapt_norms,
        decay=settings.layer_decay or LAYER_DECAY,
    )
