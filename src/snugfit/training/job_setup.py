"""Reads a job's data, resolves its options, and opens its model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snugfit import system
from snugfit.data.example_display import LEGEND
from snugfit.device_and_budget import Resources, Say, configure_process
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.errors import DamageError, UsageError
from snugfit.inference.forward_passes import Runner
from snugfit.models import loading, model_files, stop_tokens
from snugfit.models.adapters import describe_layers
from snugfit.models.manifests import read_manifest
from snugfit.models.model_files import Source
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.names import listed_layers
from snugfit.options.model_and_data import Precision, fitted_length
from snugfit.options.training import TrainOptions
from snugfit.paths import CHECKPOINTS, TEMPLATE
from snugfit.quantization.pipeline import quantize_shapes
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import some
from snugfit.tasks.base import JobStart, Task, TrainingRequest
from snugfit.tasks.registry import choose_task, recorded_task, task_of
from snugfit.training.hyperparameters import duration_for, hyperparameters_for
from snugfit.training.job import Job, JobSpec, order_of, steps_in_an_epoch
from snugfit.training.quantized_base import make_base, on_own_base
from snugfit.training.run_identity import RunIdentity
from snugfit.transfer.layers import find_layers


def prepare(
    options: TrainOptions,
    resources: Resources,
    say: Say,
    *,
    fetch: bool = True,
    recorded: RunIdentity | None = None,
    progress: Callable[[str, float | None], None] = lambda _what, _share: None,
    workers: Workers = ALONE,
    planned_workers: int | None = None,
) -> Job:
    """Everything that can be wrong with the data is found before any weight is fetched.

    Unless `fetch`, the job can only be planned: no weight is fetched, and no adapter is filled.
    It may then be for so many `planned_workers`.
    A run that resumes takes its warm-up, and its model's commit, from what is `recorded`.
    """
    is_native = all(workers.gather("choosing a precision", resources.device.is_fast_in_bfloat16))
    read = partial(read_job, options, resources, say, recorded, is_native)
    progress("Reading the data", None)
    spec = workers.own("reading the data", read)
    original = spec.reference.whole
    if fetch and spec.data.sample:
        say(f"  The first example ({LEGEND}):\n    {spec.data.sample}")
    # A run that --quantize would change is refused, with no need to quantize first.
    is_same = recorded is None or recorded.settings.get("quantize") == options.quantize
    if options.quantize and fetch and is_same:
        workers.run_on_leader(partial(make_base, spec, say, progress))
        spec = on_own_base(spec)
        system.trim_heap()
    progress("Opening the model", None)
    open_job = partial(_open_job, spec, original, say, fetch=fetch, is_new=recorded is None)
    job = workers.own("opening the model", open_job)
    job = replace(job, worker_count=planned_workers or workers.size)
    job = workers.own("starting the task", partial(_started, job, say, fetch))
    job = workers.own("trying the model", partial(_laid_out, job, say, fetch))
    job = job if job.unpadded else job.with_batches_joined()
    return replace(job, lengths=job.choose_lengths())


def _started(job: Job, say: Say, has_weights: bool) -> Job:
    start = JobStart(
        options=job.options,
        reference=job.reference,
        runner=Runner(job.model, job.hyperparameters.precision, job.resources, job.options.exact),
        has_weights=has_weights,
        batch_size=job.batch_size,
        worker_count=job.worker_count,
        is_cached=job.revisits_examples,
        say=say,
    )
    return replace(job, data=job.task.started(job.data, start))


def _laid_out(job: Job, say: Say, has_weights: bool) -> Job:
    """Attention over spans has no kernel for a GPU, and gives other bits than a padded batch."""
    if job.options.exact or not job.device.is_host:
        return job
    found = job.task.unpadded(job.model, job.data, has_weights)
    if found and job.needs_prefix_cache:
        found = "the frozen layers' outputs are cached for each one"
    if isinstance(found, str):
        say(f"  The examples are padded, and not laid end to end, since {found}.")
        return job
    return job.laid_end_to_end(found) if found else job


def read_job(
    options: TrainOptions,
    resources: Resources,
    say: Say,
    recorded: RunIdentity | None = None,
    is_fast_in_bfloat16: bool = False,
) -> JobSpec:
    configure_process(options)
    usual: Precision = "bfloat16" if is_fast_in_bfloat16 else "float32"
    usual = recorded.settings["precision"] if recorded else usual
    precision = resources.precision_for(options.precision or usual, say)
    reference = _pinned_reference(options, recorded)
    config = model_files.load_config(reference.whole)
    own_task, resumed_task = task_of(config, reference.manifest.usage), _resumed_task(options.out)
    resumed_length = recorded.settings["max_length"] if recorded else None
    # A run keeps the examples that it began with.
    needs_held_out = recorded.is_divided if recorded else options.needs_held_out
    request = TrainingRequest(
        options,
        reference,
        config,
        resources,
        own_task,
        resumed_task,
        resumed_length,
        needs_held_out,
        recorded.evaluated_count if recorded else None,
    )
    task = choose_task(request)
    chosen = hyperparameters_for(task, request, precision)
    # This refuses a --max-length that the model cannot take.
    fitted_length(options.max_length, model_files.longest_input(config), options.model)
    data = task.read(request, say)
    if options.early_stopping and options.data and not data.held_out:
        raise UsageError(
            "--early-stopping needs held-out data, and there is none. Give --eval DATA."
        )
    system.trim_heap()
    if data.stream:
        # Nothing before this has taken as much as the tokenizer and a shard did.
        reading_bytes = max(system.high_water_bytes() - system.resident_bytes(), 0)
        data = replace(data, stream=replace(data.stream, reading_bytes=reading_bytes))
    size = min(chosen.batch_size, len(data.examples) or chosen.batch_size)
    order = order_of(data.examples, data, options, size, recorded is None or recorded.is_sorted)
    least_steps = recorded.least_steps(len(data.examples)) if recorded else 1
    epoch_steps = steps_in_an_epoch(order, data)
    duration = duration_for(options, data, chosen.batch_size, epoch_steps, least_steps)
    if recorded:
        kept = {
            name: bool(recorded.settings.get(name)) for name in ("adapts_head", "spares_towers")
        }
        chosen = replace(chosen, **kept)  # type: ignore[arg-type]
        if options.warmup_steps is None:
            duration = replace(duration, warmup_steps=recorded.rates.warmup_steps)
    return JobSpec(options, resources, chosen, duration, reference, data, order)


def _pinned_reference(options: TrainOptions, recorded: RunIdentity | None) -> ModelReference:
    reference = resolve(options.model, options.revision, base=options.base)
    if reference.checkpoint and not reference.adapter:
        raise UsageError(
            f"{options.model} stands for a checkpoint, which may be removed as its run goes on. "
            "Make a model of it with `snugfit export`, and train that."
        )
    whole = reference.whole
    then = recorded.model if recorded else {}
    if then and (then["base"], then["asked_revision"]) == (whole.name, options.revision):
        whole = Source(whole.name, then["revision"])
    whole = model_files.pinned(whole)
    tokenizer = whole if reference.tokenizer == reference.whole else reference.tokenizer
    return replace(reference, whole=whole, tokenizer=tokenizer)


def _resumed_task(out: Path | None) -> Task | None:
    """The task of the run in `out`. Its head has been trained, so the data cannot change that."""
    if out is None or not any((out / CHECKPOINTS).glob("step-*")):
        return None
    for folder in (out / TEMPLATE, out):
        # Resuming reports the damage.
        with suppress(DamageError):
            if (manifest := read_manifest(folder)) and (task := recorded_task(manifest.usage)):
                return task
    return None


def _open_job(spec: JobSpec, original: Source, say: Say, *, fetch: bool, is_new: bool) -> Job:
    options, reference, data, task = spec.options, spec.reference, spec.data, spec.task
    torch.manual_seed(options.seed)
    changes = task.config_changes()
    model = loading.open_reference(
        reference, task.auto_class(), fetch=fetch, trainable=True, **changes
    )
    task.start_head(model, data, has_weights=fetch)
    loading.require_whole(model, reference, may_lack_head=task.has_head)
    untrained = []
    if is_new and data.learned_ids and model_files.has_weights_here(reference.whole):
        untrained = task.untrained_tokens(model, data)
    names = some([data.special_tokens[token] for token in untrained]) if untrained else ""
    if untrained and spec.hyperparameters.lora:
        spec = replace(spec, hyperparameters=replace(spec.hyperparameters, adapts_head=True))
        say(f"The model was never taught to write {names}, so its head is adapted too.")
    if options.quantize and not fetch:
        quantize_shapes(model, Scheme(bits=options.quantize))
    torch.manual_seed(options.seed)
    model = model.train() if reference.adapter else spec.made_trainable(model, filled=fetch)
    for read in filter(None, (data.examples, data.held_out)):
        loading.require_known_ids(model, read.highest_id(), options.model)
    if untrained and spec.hyperparameters.lora and fetch:
        known = stop_tokens.stops_of(reference.whole, model.config) - {*untrained}
        ends = sorted(data.stops.intersection(untrained))
        stop_tokens.start_like(model.get_output_embeddings(), ends, known)
    # Saving would do this later, and a changed configuration would be traced again.
    stop_tokens.add_stops(model, data.usage)
    model = model.to(spec.device.place)
    strategy = spec.strategy_for(model)
    if untrained:
        _require_trained_head(model, spec, names)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    precision: str = spec.hyperparameters.precision
    if precision == "bfloat16" and is_new and not options.precision:
        precision += f", which this {'CPU' if spec.device.is_host else 'GPU'} has"
    say(
        f"Model: {options.model} {_method(spec)}, in {precision}. Training "
        f"{sum(p.numel() for p in trained):,} of {sum(p.numel() for p in model.parameters()):,} "
        f"parameters{' at first' if options.strategy in ('gradual', 'auto') else ''}."
    )
    say(f"  {_trained_layers(model) if spec.hyperparameters.full else describe_layers(model)}")
    absent_bytes = sum(p.nbytes for p in trained) if spec.hyperparameters.lora and not fetch else 0
    return Job(
        **vars(spec), original=original, model=model, strategy=strategy, absent_bytes=absent_bytes
    )


def _trained_layers(model: Any) -> str:
    trains = {x.name: any(p.requires_grad for p in x.parameters) for x in find_layers(model)}
    trained, frozen = ([n for n in trains if trains[n] == wanted] for wanted in (True, False))
    if not frozen:
        return "It trains all its layers."
    return f"It trains {listed_layers(trained)}, and not {listed_layers(frozen)}."


def _require_trained_head(model: Any, spec: JobSpec, lost: str) -> None:
    if any(parameter.requires_grad for parameter in model.get_output_embeddings().parameters()):
        return
    remedy = (
        "Leave the head and the embeddings out of --freeze"
        if spec.hyperparameters.full
        else "Make a whole model with `snugfit export --format merged` and train that"
    )
    raise UsageError(
        f"{spec.options.model} was never taught to write {lost}, and cannot learn to while its "
        f"output head is frozen. {remedy}, or give another --chat-template."
    )


def _method(spec: JobSpec) -> str:
    options, rank = spec.options, spec.hyperparameters.lora
    kind = " and ".join(["DoRA"] * options.dora + ["rsLoRA"] * options.rslora) or "LoRA"
    method = f"with {kind} of rank {rank}" if rank else "with its own adapter"
    if spec.hyperparameters.full:
        method = "in part" if options.freeze or options.strategy == "head" else "in full"
    if options.strategy:
        method += f", by the strategy {options.strategy!r}"
    return method + spec.task.describe_head(spec.data)
