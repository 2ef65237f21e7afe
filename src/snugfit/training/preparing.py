"""Reads a job's data and opens its model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from snugfit import system
from snugfit.data.batches import BatchOrder
from snugfit.data.causal_examples import CausalExamples
from snugfit.data.example_display import LEGEND
from snugfit.data.labelled_examples import LabelledExamples
from snugfit.devices.registry import device_named
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.errors import UsageError
from snugfit.models import loading, model_files, stop_tokens, tasks
from snugfit.models.model_files import Source
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.names import WRITING
from snugfit.quantization.pipeline import Progress, quantize_shapes
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import some
from snugfit.training.classification_data import read_labelled
from snugfit.training.job import Job, made_trainable, order_of, steps_in_an_epoch, strategy_for
from snugfit.training.language_data import read_language
from snugfit.training.material import Say, TaskData
from snugfit.training.quantizing import make_base, on_own_base
from snugfit.training.run_identity import RunIdentity
from snugfit.training.settings import Settings
from snugfit.training.task_choice import choose_task


def prepare(
    settings: Settings,
    say: Callable[[str], None],
    fetch: bool = True,
    recorded: RunIdentity | None = None,
    progress: Progress = lambda _what, _share: None,
    workers: Workers = ALONE,
) -> Job:
    """Everything that can be wrong with the data is found before any weight is fetched.

    Unless `fetch`, the job can only be planned: no weight is fetched, and no adapter is filled.
    A run that resumes takes its warm-up, and its model's commit, from what is `recorded`.
    """
    read = partial(read_job, settings, say, recorded)
    settings, reference, material, order = workers.own("reading the data", read)
    original = reference.whole
    if fetch and material.sample:
        say(f"  The first example ({LEGEND}):\n    {material.sample}")
    # A run that --quantize would change is refused, with no need to quantize first.
    is_same = recorded is None or recorded.settings.get("quantize") == settings.quantize
    if settings.quantize and fetch and is_same:
        workers.led(partial(make_base, settings, reference, material, say, progress))
        reference = on_own_base(settings, reference)
        system.trim_heap()
    arguments = (settings, reference, original, material, order, fetch, say, recorded is None)
    return replace(
        workers.own("opening the model", partial(_job, *arguments)), worker_count=workers.size
    )


def read_job(
    settings: Settings, say: Callable[[str], None], recorded: RunIdentity | None
) -> tuple[Settings, ModelReference, TaskData, BatchOrder]:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    model_files.TRUSTS_REMOTE_CODE.set(settings.trust_remote_code)
    reference = _pinned_reference(settings, recorded)
    config = model_files.load_config(reference.whole)
    settings = _fitted_to_model(settings, reference, config)
    if recorded and settings.warmup_steps is None:
        settings = replace(settings, warmup_steps=recorded.rates.warmup_steps)
    if recorded:
        settings = replace(settings, adapts_head=bool(recorded.settings.get("adapts_head")))
    material = _read_material(settings, reference, config, say, recorded)
    settings = replace(settings, max_length=material.max_length or settings.max_length)
    assert settings.batch_size
    size = min(settings.batch_size, len(material.examples) or settings.batch_size)
    order = order_of(material.examples, settings, size)
    sizes = (steps_in_an_epoch(order, material), len(material.held_out or ()))
    if recorded and recorded.has_lost_examples(len(material.examples)) and not settings.steps:
        steps = max(recorded.rates.steps, settings.for_data(*sizes).steps or 0)
        settings = replace(settings, steps=steps, epochs=None)
    return settings.for_data(*sizes), reference, material, order


def _read_material(
    settings: Settings,
    reference: ModelReference,
    config: Any,
    say: Say,
    recorded: RunIdentity | None,
) -> TaskData:
    if settings.task in WRITING:
        length = recorded.settings["max_length"] if recorded else None
        material = read_language(settings, reference, config, say, length)
    else:
        material = read_labelled(settings, reference, config, say)
    system.trim_heap()
    if material.stream is None:
        return material
    # Nothing before this has taken as much as the tokenizer and a shard did.
    reading_bytes = max(system.high_water_bytes() - system.resident_bytes(), 0)
    return replace(material, stream=replace(material.stream, reading_bytes=reading_bytes))


def _job(
    settings: Settings,
    reference: ModelReference,
    original: Source,
    material: TaskData,
    order: BatchOrder,
    fetch: bool,
    say: Callable[[str], None],
    is_new: bool,
) -> Job:
    model = _open_base(settings, reference, material, fetch)
    lost = _unwritable(model, reference, material) if is_new else []
    names = some([material.marks[mark] for mark in lost]) if lost else ""
    if lost and settings.lora:
        settings = replace(settings, adapts_head=True)
        say(f"The model was never taught to write {names}, so its head is adapted too.")
    model = _ready(model, settings, reference, material, fetch)
    if lost and settings.lora and fetch and isinstance(material.examples, CausalExamples):
        known = stop_tokens.stops_of(reference.whole, model.config) - {*lost}
        ends = sorted(material.examples.stops.intersection(lost))
        stop_tokens.start_like(model.get_output_embeddings(), ends, known)
    model = model.to(device_named(settings.device).place)
    assert settings.steps
    strategy = strategy_for(model, settings, material.task)
    if lost:
        _require_trained_head(model, settings, names)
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


def _pinned_reference(settings: Settings, recorded: RunIdentity | None) -> ModelReference:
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
    whole = model_files.pinned(whole)
    tokenizer = whole if reference.tokenizer == reference.whole else reference.tokenizer
    return replace(reference, whole=whole, tokenizer=tokenizer)


def _fitted_to_model(settings: Settings, reference: ModelReference, config: Any) -> Settings:
    settings = replace(settings, task=choose_task(settings, reference, config))
    is_quantized = model_files.is_quantized(reference.whole)
    if is_quantized and (settings.full or settings.quantize):
        raise UsageError(
            f"{reference.whole.name} is already quantized, so its weights stay as they are. Leave "
            f"out {'--full' if settings.full else '--quantize'}, or start from the original model."
        )
    width, has_adapter = model_files.width_of(config), reference.adapter is not None
    return settings.for_model(model_files.longest_input(config), width, has_adapter, is_quantized)


def _open_base(
    settings: Settings, reference: ModelReference, material: TaskData, fetch: bool
) -> Any:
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
    return model


def _require_trained_head(model: Any, settings: Settings, lost: str) -> None:
    if any(parameter.requires_grad for parameter in model.get_output_embeddings().parameters()):
        return
    remedy = (
        "Leave the head and the embeddings out of --freeze"
        if settings.full
        else "Make a whole model with `snugfit export --format merged` and train that"
    )
    raise UsageError(
        f"{settings.model} was never taught to write {lost}, and cannot learn to while its output "
        f"head is frozen. {remedy}, or give another --chat-template."
    )


def _unwritable(model: Any, reference: ModelReference, material: TaskData) -> list[int]:
    """The marks in the answers that cannot be learned unless the output head is trained."""
    examples, marks = material.examples, material.marks
    if material.task.name != "generation":
        return []
    assert isinstance(examples, CausalExamples)
    learned, head = sorted(examples.learned_ids & marks.keys()), model.get_output_embeddings()
    has_weights = head is not None and model_files.weight_files(reference.whole, fetch=False)
    if not (learned and has_weights and learned[-1] < len(head.weight)):
        return []
    return stop_tokens.untrained(head.weight, learned, sorted(marks))


def _ready(
    model: Any, settings: Settings, reference: ModelReference, material: TaskData, fetch: bool
) -> Any:
    task = material.task
    if settings.quantize and not fetch:
        quantize_shapes(model, Scheme(bits=settings.quantize))
    torch.manual_seed(settings.seed)
    model = model.train() if reference.adapter else made_trainable(model, settings, task, fetch)
    for read in filter(None, (material.examples, material.held_out)):
        loading.require_known_ids(model, read.highest_id(), settings.model)
    return model


def _start_head(model: Any, material: TaskData) -> None:
    """At the labels' mean, or at each class's odds, which would take many steps to learn."""
    examples, task = material.examples, material.task
    if isinstance(examples, LabelledExamples) and examples.classes.ndim > 1:
        means = torch.from_numpy(examples.classes.mean(0, dtype=np.float64))
        offsets = means if task.name == "regression" else means.logit(1 / (len(examples) + 2))
        tasks.start_head(model, offsets, task.spread)


def _method(settings: Settings, material: TaskData) -> str:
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
