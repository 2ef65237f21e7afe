"""A training job made ready: its model, its data and the batches of each update."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, count, islice
from typing import Any

from snugfit.compiler.numerics import digest
from snugfit.compiler.options import StepOptions
from snugfit.compiler.shape_buckets import BUCKET_REACH
from snugfit.data import batches
from snugfit.data.batches import Batch, BatchOrder, Dataset
from snugfit.data.records import Records
from snugfit.device_and_budget import Resources, Say
from snugfit.devices.interface import Device
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.inference.evaluator import FREE_BYTES
from snugfit.inference.forward_passes import Evaluates, ForwardPasses, Runner
from snugfit.models import classifier_head, loading
from snugfit.models.adapters import add_lora, head_weights, with_same_adapter
from snugfit.models.experts import routes_tokens_alone, sparsity
from snugfit.models.model_files import Source
from snugfit.models.model_reference import ModelReference
from snugfit.names import LAYER_DECAY, is_part_of
from snugfit.options.training import TrainOptions
from snugfit.sizes import Limit, counted
from snugfit.step.micro_batches import Split
from snugfit.tasks.base import Task, TaskData, Unpadded, in_precision
from snugfit.tracing.model_call import LossFunction
from snugfit.training.hyperparameters import Duration, Hyperparameters
from snugfit.transfer.strategy import Strategy
from snugfit.weights.fingerprints import fingerprint

# A longer row is no faster for each token, and takes more memory.
_ROW_TOKENS = 4096
# Reading, unpacking and packing a dense model's weights take about as long as so many tokens.
_READING_TOKENS = {"float32": 16, "bfloat16": 48, "float16": 48}
_MOST_UPDATES_COUNTED = 100_000
# By strategy. Each change to the frozen layers empties their cache, which takes an epoch to fill.
_EPOCHS_WORTH_CACHING: dict[str | None, float] = {"head": 1, "auto": 3, "gradual": 8}
SHORTEST_ADVISED = 32

Update = list[list[int]]
"""The rows of each of an update's batches."""


@dataclass(frozen=True)
class JobSpec:
    """All of a job but its model's weights. `options` are as requested, and the rest resolved."""

    options: TrainOptions
    resources: Resources
    hyperparameters: Hyperparameters
    duration: Duration
    reference: ModelReference
    data: TaskData
    order: BatchOrder

    @property
    def task(self) -> Task:
        return self.data.task

    @property
    def steps(self) -> int:
        return self.duration.steps

    @property
    def device(self) -> Device:
        return self.resources.device

    def settings(self) -> dict[str, Any]:
        """The options with every default filled in, as `run.json` has them."""
        found = vars(self.options) | asdict(self.hyperparameters) | asdict(self.duration)
        del found["as_given"]
        # The paths of the data stand for these.
        del found["dataset_config"], found["split"], found["eval_split"]
        found |= {"task": self.task.name, "max_length": self.data.max_length, "epochs": None}
        return found | {"device": str(self.device.place)}

    def made_trainable(self, model: Any, filled: bool) -> Any:
        """Unless `filled`, a new adapter has shapes and no numbers."""
        chosen = self.hyperparameters
        head = classifier_head.head_modules(model) if self.task.has_head else []
        frozen = self.task.frozen_modules(model.train())
        for name, weight in model.named_parameters():
            weight.requires_grad_(chosen.full and not is_part_of(name, frozen))
        if not (chosen.lora and chosen.lora_alpha):
            return model
        options = self.options
        return add_lora(
            model,
            chosen.lora,
            chosen.lora_alpha,
            options.lora_dropout,
            options.lora_targets,
            dora=options.dora,
            rslora=options.rslora,
            whole=options.train_whole,
            filled=filled,
            head=head,
            output=chosen.adapts_head,
            text_only=chosen.spares_towers and not self.task.adapts_towers,
            frozen=frozen,
        )

    def strategy_for(self, model: Any, freeze: bool = True) -> Strategy:
        options, head = self.options, None
        if self.task.has_head:
            is_full = self.hyperparameters.full
            head = (
                classifier_head.head_modules(model)
                if is_full
                else head_weights(model, options.train_whole)
            )
        return Strategy(
            model,
            options.strategy or "fine-tune",
            steps=self.steps,
            head=head,
            freeze=options.freeze if freeze else (),
            adapt_norms=options.adapt_norms,
            decay=options.layer_decay or LAYER_DECAY,
        )


@dataclass(frozen=True)
class Job(JobSpec):
    """A job whose model is open.

    Attributes:
        original: The whole model that was named, which --quantize replaces in the `reference`.
        lengths: Each batch is padded to one of these. For `unpadded` examples, the last is the
            most tokens in a row, and a row is padded only if there are others.
        unpadded: Lays the examples end to end, if the task and the model allow that.
        joined: So many of an update's padded batches run as one.
        update_tokens: The most tokens that one worker then has in an update.
        absent_bytes: What an adapter would take that has been given no numbers.
        worker_count: Each batch is divided among so many workers.
    """

    original: Source
    model: Any
    strategy: Strategy
    absent_bytes: int
    worker_count: int = 1
    lengths: tuple[int, ...] = ()
    unpadded: Unpadded | None = None
    joined: int = 1
    update_tokens: int = 0

    @property
    def batch_size(self) -> int:
        return self.order.batch_size * self.joined

    @property
    def shard_size(self) -> int:
        """The rows of a batch that one worker takes, at the most."""
        return -(-self.batch_size // self.worker_count)

    @property
    def piece_size(self) -> int:
        """The examples that the step takes at once."""
        is_cut = self.device.is_host and not self.options.exact
        return min((is_cut and self.task.examples_at_once) or self.shard_size, self.shard_size)

    def pieces_of(self, shard: list[int]) -> list[list[int]]:
        starts = range(0, len(shard), self.piece_size)
        return [shard[start : start + self.piece_size] for start in starts] or [shard]

    @property
    def examples(self) -> Dataset:
        return self.data.examples

    @property
    def longest(self) -> int:
        """The most tokens that an example of the run can have."""
        sizes = self.examples.lengths()
        return int(sizes.max()) if len(sizes) and not self.reads_on else self.data.max_length or 1

    def laid_end_to_end(self, unpadded: Unpadded) -> "Job":
        most = self.shard_size * self.options.accumulate * self.longest
        if len(self.examples) and not self.reads_on and self.steps <= _MOST_UPDATES_COUNTED:
            updates, shared = self.order.updates(self.steps), unpadded.shared_tokens
            own = (
                [row for batch in update for row in self.shard_of(batch, rank)]
                for update in updates
                for rank in range(self.worker_count)
            )
            sizes = self.examples.lengths() - shared
            most = max(int(sizes[rows].sum()) for rows in own) + shared
        return replace(self, unpadded=unpadded, update_tokens=most)

    def with_batches_joined(self) -> "Job":
        """A router's loss is a batch's own, and a classifier's batches have unlike lengths."""
        sizes, config = self.examples.lengths(), self.model.config.get_text_config()
        is_apart = self.order.groups or getattr(config, "output_router_logits", False)
        is_apart = is_apart or isinstance(self.examples, Records)
        if is_apart or self.options.exact or not (len(sizes) and self.task.has_tokens):
            return self
        own = (_READING_TOKENS[self.hyperparameters.precision], _ROW_TOKENS)
        tokens = (count * sparsity(config) * self.worker_count for count in own)
        return replace(self, joined=batches.count_to_join(sizes, self.order, *tokens))

    @property
    def batches_in_an_update(self) -> int:
        """About how many there are in the largest."""
        if self.unpadded:
            return -(-self.update_tokens // self.lengths[-1])
        if isinstance(self.examples, Records):
            pieces = self.options.accumulate * -(-self.shard_size // self.piece_size)
            return pieces * self.examples.batch_count(self.piece_size)
        return self.options.accumulate // self.joined

    @property
    def updates_each_batch(self) -> bool:
        return self.batches_in_an_update == 1

    def shard_of(self, rows: list[int], rank: int) -> list[int]:
        return rows[rank * self.shard_size : (rank + 1) * self.shard_size]

    def batches_of(self, examples: Dataset, update: Update, rank: int) -> list[Batch | None]:
        """One worker's part of an update."""
        shards = [self.shard_of(rows, rank) for rows in batches.joined_batches(update, self.joined)]
        if self.unpadded is None:
            pieces = chain(*map(self.pieces_of, shards))
            return [examples.batch(p, self.piece_size, self.lengths) if p else None for p in pieces]
        most = self.lengths[-1]
        # A much shorter row gets a plan of its own, which pays only if such rows are usual.
        usual = int(examples.lengths().mean() * self.shard_size * self.options.accumulate)
        least = max(min(-(-most // BUCKET_REACH), usual // 2), 2)
        lengths = self.lengths if self.lengths[1:] else (least,)
        return [*self.unpadded.batches(examples, [*chain(*shards)], most, lengths)]

    def with_rows_of(self, most_tokens: int, length_count: int = 1) -> "Job":
        """The job with its examples end to end, in rows of so many lengths up to `most_tokens`."""
        lengths = (max(-(-most_tokens * n // length_count), 2) for n in range(1, length_count + 1))
        return replace(self, lengths=tuple(dict.fromkeys(lengths)))

    def blank_batch(self, length: int | None = None) -> Batch:
        """A batch to plan this worker's step on. By default it is the longest."""
        return self.blank_of(self.piece_size, length or self.lengths[-1])

    @property
    def split(self) -> Split | None:
        return batches.split_batch if self.task.may_split and not self.unpadded else None

    def blank_of(self, rows: int, length: int) -> Batch:
        return self.unpadded.blank(length) if self.unpadded else self.examples.blank(rows, length)

    def levers(self) -> list[str]:
        """The options that would lower the smallest budget, and are not at their least already."""
        found = (
            ["--batch-size"]
            if not self.unpadded and self.order.batch_size > self.worker_count
            else []
        )
        if not self.task.has_tokens:
            return [*found, "--image-size"]
        return [*found, "--max-length"] if self.longest > SHORTEST_ADVISED else found

    def planning_notice(self) -> str:
        shape = counted(self.shard_size, "image")
        if self.unpadded:
            shape = f"up to {self.lengths[-1]:,} tokens"
        elif self.task.has_tokens:
            shape = f"{self.piece_size} x {self.lengths[-1]} {self.task.length_unit}s"
        where = f" on each of {self.worker_count} workers" if self.worker_count > 1 else ""
        return f"Planning for the largest batch, of {shape}{where}..."

    @property
    def steps_per_epoch(self) -> int:
        return steps_in_an_epoch(self.order, self.data)

    @property
    def reads_on(self) -> bool:
        """Whether the job goes beyond the first shard of a stream."""
        return self.data.stream is not None and self.steps > self.order.steps_per_epoch

    @property
    def revisits_examples(self) -> bool:
        """Whether what is computed for an example may be cached, and will be needed again."""
        return self.options.cache and self.steps > self.steps_per_epoch

    @property
    def caches_prefix(self) -> bool:
        return self.revisits_examples and not self.shares_trace

    @property
    def needs_prefix_cache(self) -> bool:
        """Whether it would gain more by caching its frozen layers than by computing no padding."""
        options = self.options
        epochs = 1 if options.freeze else _EPOCHS_WORTH_CACHING.get(options.strategy, math.inf)
        return options.cache and self.steps > epochs * self.steps_per_epoch

    @property
    def shares_trace(self) -> bool:
        """Whether one trace is to serve all the lengths of its batches."""
        is_grouped = self.order.groups and self.order.lengths is None
        is_free = self.device.is_host and not (self.options.exact or self.needs_prefix_cache)
        return self.unpadded is not None or (self.task.has_tokens and is_free and not is_grouped)

    def step_options(self) -> StepOptions:
        stream, read = self.data.stream, (self.examples, self.data.held_out)
        needs = [examples.making_bytes for examples in read if examples is not None]
        making_bytes = max(*needs, stream.reading_bytes if stream and self.reads_on else 0)
        return StepOptions(
            **self.resources.limits(),
            exact=self.options.exact,
            clip_norm=self.options.clip_norm or None,
            has_examples_apart=routes_tokens_alone(self.model),
            dynamic=self.shares_trace,
            between_bytes=making_bytes if making_bytes > FREE_BYTES else 0,
        )

    def choose_lengths(self, most: float = math.inf) -> tuple[int, ...]:
        """The lengths to pad to. A shard that is still to come may have a row of any."""
        longest, sizes = self.data.max_length or 1, self.examples.lengths()
        if self.unpadded:
            row_tokens = int(_ROW_TOKENS * sparsity(self.model.config))
            return (max(self.longest, min(self.update_tokens, row_tokens), 2),)
        if self.order.groups and most == math.inf:
            found = list(batches.group_by_length(sizes, self.batch_size, longest))
        elif len(sizes):
            # Fewer lengths must not reach beyond the one that was planned.
            longest, most = max(self.lengths, default=longest), max(most - self.reads_on, 1)
            order = replace(
                self.order,
                batch_size=self.batch_size,
                accumulate=self.options.accumulate // self.joined,
            )
            found = batches.choose_lengths(sizes, order, self.steps, longest, most)
        else:
            found = [longest]
        return tuple(sorted({*found, longest} if self.reads_on else {*found}))

    def updates(
        self, done: int, make_room: Callable[[], None], say: Say
    ) -> Iterator[tuple[Dataset, Update]]:
        """The updates after the first `done`. A stream is read again up to there."""
        if (stream := self.data.stream) is None:
            return ((self.examples, update) for update in self.order.updates(self.steps, done))
        options, size, is_sorted = (
            self.options,
            self.order.batch_size,
            self.order.lengths is not None,
        )
        every = (
            (shard, update)
            for epoch in count()
            for number, shard in enumerate(chain([self.examples], stream.later(make_room, say)))
            if len(shard)
            for update in order_of(shard, self.data, options, size, is_sorted, number).epoch(epoch)
        )
        return islice(every, done, self.steps)

    def token_count(self, examples: Dataset, update: Update) -> int:
        return sum(map(examples.token_count, update)) if self.task.has_tokens else 0

    def loss_function(self, precision: str | None = None) -> LossFunction:
        chosen = self.hyperparameters
        if self.unpadded:
            return in_precision(precision or chosen.precision, self.unpadded.loss)
        return self.task.loss_function(precision or chosen.precision, chosen.label_smoothing)

    def forward_passes(self, budget: Limit | None, workers: Workers = ALONE) -> ForwardPasses:
        precision = self.hyperparameters.precision
        resources = replace(self.resources, budget=budget)
        runner = Runner(self.model, precision, resources, self.options.exact, workers)
        return self.task.forward_passes(runner)

    def evaluator(self, passes: ForwardPasses) -> Evaluates | None:
        """Evaluation's batches are no larger than training's, so they fit where those do."""
        if (held_out := self.data.held_out) is None:
            return None
        tokens = self.longest if self.unpadded else self.lengths[-1]
        if self.task.groups_by_length:
            # The same whether or not the budget has cut the lengths yet.
            tokens = self.shard_size * self.choose_lengths()[0]
        return passes.evaluator(held_out, tokens)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"end_to_end": self.unpadded is not None}

    def usage(self) -> dict[str, Any]:
        own = {"max_length": self.data.max_length, "precision": self.hyperparameters.precision}
        return own | dict(self.data.usage) | self.task.usage()

    def adapter_digest(self) -> str | None:
        """The digest of the adapter that the job starts from, if any. Ask before training."""
        if self.reference.adapter is None:
            return None
        return digest([fingerprint(p).digest for p in self.model.parameters() if p.requires_grad])

    def without_weights(self, config: Any) -> Any:
        """The job's model for another configuration, which can only be planned."""
        model = loading.without_weights(self.reference.whole, config, self.task.auto_class())
        if self.reference.adapter:
            return with_same_adapter(model, self.model).to(self.device.place).train()
        model = self.made_trainable(model, filled=False).to(self.device.place)
        if self.options.strategy == "head":
            self.strategy_for(model, freeze=False)
        return model


def order_of(
    examples: Dataset,
    data: TaskData,
    options: TrainOptions,
    size: int,
    is_sorted: bool,
    shard: int = 0,
) -> BatchOrder:
    order = BatchOrder(len(examples) or size, size, options.accumulate, options.seed + shard)
    if not (examples and data.task.groups_by_length):
        return order
    lengths = examples.lengths()
    groups = list(batches.group_by_length(lengths, size, data.max_length or 1).values())
    return replace(order, groups=groups, lengths=lengths if is_sorted else None)


def steps_in_an_epoch(order: BatchOrder, data: TaskData) -> int:
    return round(order.steps_per_epoch * (data.stream.scale if data.stream else 1))
