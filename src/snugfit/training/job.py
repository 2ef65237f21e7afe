"""A job made ready: its model, its data and the batches of each update."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch

from snugfit import system
from snugfit.data import batches
from snugfit.data.batches import Order
from snugfit.data.classes import Classified
from snugfit.devices.choice import device_named
from snugfit.devices.interface import Device
from snugfit.errors import UsageError
from snugfit.models import loading, sources, tasks
from snugfit.models.adapters import add_lora, trained_whole, with_same_adapter
from snugfit.models.references import Reference, resolve
from snugfit.models.sources import Source
from snugfit.models.tasks import Task
from snugfit.names import LAYER_DECAY
from snugfit.quantization.pipeline import Progress, quantize_shapes
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import counted
from snugfit.step.choices import digest
from snugfit.tracing.tracer import LossFunction
from snugfit.training.course import Course
from snugfit.training.evaluation import FREE_BYTES, Evaluator
from snugfit.training.losses import loss_in
from snugfit.training.material import Material, read_material
from snugfit.training.quantizing import make_base, on_own_base
from snugfit.training.settings import Settings
from snugfit.training.streams import Dataset
from snugfit.training.task_choice import choose_task
from snugfit.transfer.strategy import Strategy
from snugfit.weights.fingerprints import fingerprint
from snugfit.workers.group import ALONE, Workers

Update = list[list[int]]


@dataclass
class Job:
    """`settings` has every default filled in. Batches are padded to one of `lengths`.

    `absent_bytes` is what an adapter would take that has been given no numbers. `original` is the
    whole model that was named, which --quantize replaces in the `reference`. Each batch is divided
    among `worker_count` workers.
    """

    settings: Settings
    reference: Reference
    original: Source
    steps: int
    model: Any
    strategy: Strategy
    material: Material
    order: Order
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
        return _steps_per_epoch(self.order, self.material)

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
            most = max(most - self.reads_on, 1)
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
            for update in _order_of(shard, self.settings, self.batch_size, number).epoch(epoch)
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
        if isinstance(held_out, Classified):
            tokens = self.shard_size * self.lengths[0]
        options = (budget, settings.scratch, settings.exact, workers, settings.host_budget)
        return Evaluator(
            self.model, held_out, self.material.task, settings.precision, tokens, *options
        )

    def usage(self) -> dict[str, Any]:
        own = {name: getattr(self.settings, name) for name in ("max_length", "precision")}
        return dict(self.material.usage) | own | self.material.task.usage()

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
        model = _made_trainable(model, self.settings, task, filled=False).to(self.device.place)
        if self.settings.strategy == "head":
            _strategy_for(model, replace(self.settings, freeze=()), task)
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


def prepare(
    settings: Settings,
    say: Callable[[str], None],
    fetch: bool = True,
    recorded: Course | None = None,
    progress: Progress = lambda _what, _share: None,
    workers: Workers = ALONE,
) -> Job:
    """Everything that can be wrong with the data is found before any weight is fetched.

    Unless `fetch`, the job can only be planned: no weight is fetched, and no adapter is filled.
    A run that resumes takes its warm-up, and its model's commit, from what is `recorded`.
    """
    read = partial(_read, settings, say, recorded)
    settings, reference, material, order = workers.own("reading the data", read)
    original = reference.whole
    # A run that --quantize would change is refused, with no need to quantize first.
    is_same = recorded is None or recorded.settings.get("quantize") == settings.quantize
    if settings.quantize and fetch and is_same:
        workers.led(partial(make_base, settings, reference, material, say, progress))
        reference = on_own_base(settings, reference)
        system.trim_heap()
    arguments = (settings, reference, original, material, order, fetch, say)
    return replace(
        workers.own("opening the model", partial(_job, *arguments)), worker_count=workers.size
    )


def _read(
    settings: Settings, say: Callable[[str], None], recorded: Course | None
) -> tuple[Settings, Reference, Material, Order]:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    sources.TRUSTS_REMOTE_CODE.set(settings.trust_remote_code)
    reference = _pinned_reference(settings, recorded)
    config = sources.load_config(reference.whole)
    settings = _fitted_to_model(settings, reference, config)
    if recorded and settings.warmup_steps is None:
        settings = replace(settings, warmup_steps=recorded.rates.warmup_steps)
    material = read_material(settings, reference, config, say)
    assert settings.batch_size
    size = min(settings.batch_size, len(material.examples) or settings.batch_size)
    order = _order_of(material.examples, settings, size)
    settings = settings.for_data(_steps_per_epoch(order, material), len(material.held_out or ()))
    return settings, reference, material, order


def _job(
    settings: Settings,
    reference: Reference,
    original: Source,
    material: Material,
    order: Order,
    fetch: bool,
    say: Callable[[str], None],
) -> Job:
    assert settings.steps
    model = _open(settings, reference, material, fetch).to(device_named(settings.device).place)
    strategy = _strategy_for(model, settings, material.task)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    say(
        f"Model: {settings.model} {_method(settings, material)}, in {settings.precision}. Training "
        f"{sum(p.numel() for p in trained):,} of {sum(p.numel() for p in model.parameters()):,} "
        f"parameters{' at first' * (settings.strategy in ('gradual', 'auto'))}."
    )
    job = Job(
        settings=settings,
        reference=reference,
        original=original,
        steps=settings.steps,
        model=model,
        strategy=strategy,
        material=material,
        order=order,
        lengths=[],
        absent_bytes=sum(p.nbytes for p in trained) if settings.lora and not fetch else 0,
    )
    job.lengths = job.choose_lengths()
    return job


def _pinned_reference(settings: Settings, recorded: Course | None) -> Reference:
    reference = resolve(settings.model, settings.revision, base=settings.base)
    if reference.checkpoint and not reference.adapter:
        raise UsageError(
            f"{settings.model} stands for a checkpoint, which may be removed as its run goes on. "
            "Make a model of it with `snugfit export`, and train that."
        )
    whole = reference.whole
    if recorded and (recorded.model["base"], recorded.model["asked_revision"]) == (
        whole.name,
        settings.revision,
    ):
        whole = Source(whole.name, recorded.model["revision"])
    whole = sources.pinned(whole)
    tokenizer = whole if reference.tokenizer == reference.whole else reference.tokenizer
    return replace(reference, whole=whole, tokenizer=tokenizer)


def _fitted_to_model(settings: Settings, reference: Reference, config: Any) -> Settings:
    settings = replace(settings, task=choose_task(settings, reference, config))
    is_quantized = sources.is_quantized(reference.whole)
    if is_quantized and (settings.full or settings.quantize):
        raise UsageError(
            f"{reference.whole.name} is already quantized, so its weights stay as they are. Leave "
            f"out {'--full' if settings.full else '--quantize'}, or start from the original model."
        )
    width, has_adapter = sources.width_of(config), reference.adapter is not None
    return settings.for_model(sources.longest_input(config), width, has_adapter, is_quantized)


def _order_of(examples: Dataset, settings: Settings, size: int, shard: int = 0) -> Order:
    groups = {}
    if examples and isinstance(examples, Classified):
        groups = batches.group_by_length(examples.lengths(), size, settings.max_length or 1)
    seed = settings.seed + shard
    return Order(len(examples) or size, size, settings.accumulate, seed, list(groups.values()))


def _steps_per_epoch(order: Order, material: Material) -> int:
    return round(order.steps_per_epoch * (material.stream.scale if material.stream else 1))


def _open(settings: Settings, reference: Reference, material: Material, fetch: bool) -> Any:
    task = material.task
    torch.manual_seed(settings.seed)
    model = loading.open_reference(
        reference, task.auto_class, fetch=fetch, trainable=True, **task.changes()
    )
    if not material.keeps_head:
        tasks.renew_head(model)
        if fetch:
            _start_head(model, material)
    loading.require_whole(model, reference, may_lack_head=bool(task.labels))
    if settings.quantize and not fetch:
        quantize_shapes(model, Scheme(bits=settings.quantize))
    torch.manual_seed(settings.seed)
    model = model.train() if reference.adapter else _made_trainable(model, settings, task, fetch)
    for read in filter(None, (material.examples, material.held_out)):
        loading.require_known_ids(model, read.highest_id(), settings.model)
    return model


def _start_head(model: Any, material: Material) -> None:
    """At the labels' mean, or at each class's odds, which would take many steps to learn."""
    examples, task = material.examples, material.task
    if isinstance(examples, Classified) and examples.classes.ndim > 1:
        means = torch.from_numpy(examples.classes.mean(0, dtype=np.float64))
        offsets = means if task.name == "regression" else means.logit(1 / (len(examples) + 2))
        tasks.start_head(model, offsets, task.spread)


def _made_trainable(model: Any, settings: Settings, task: Task, filled: bool) -> Any:
    head = tasks.head_modules(model) if task.labels else []
    model.requires_grad_(settings.full).train()
    if not (settings.lora and settings.lora_alpha):
        return model
    options = (settings.lora, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)
    return add_lora(model, *options, filled=filled, head=head)


def _strategy_for(model: Any, settings: Settings, task: Task) -> Strategy:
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


def _method(settings: Settings, material: Material) -> str:
    method = f"with LoRA of rank {settings.lora}" if settings.lora else "with its own adapter"
    if settings.full:
        method = "in part" if settings.freeze or settings.strategy == "head" else "in full"
    if settings.strategy:
        method += f", by the strategy {settings.strategy!r}"
    if labels := material.task.labels:
        whose = "its own" if material.keeps_head else "a new"
        what = "a number" if settings.task == "regression" else f"{len(labels):,} classes"
        several = ", several at a time" * (settings.task == "multi-label-classification")
        method += f", with {whose} head for {what}{several}"
    return method
