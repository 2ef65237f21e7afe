"""The job behind `snugfit quantize`, and the quantized base that `train --quantize` makes."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit import system
from snugfit.compiler.numerics import digest
from snugfit.data.batches import Batch
from snugfit.data.causal_examples import CausalExamples, read_examples
from snugfit.data.dataset_files import DataFiles
from snugfit.errors import BudgetError, CheckpointError, DamageError, UsageError
from snugfit.models import export, loading, manifests, model_files, quantized_files, saving
from snugfit.models.export import TokenizerFiles
from snugfit.models.manifests import BaseFingerprint, Manifest
from snugfit.models.model_files import Source
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.models.quantize import quantize_on
from snugfit.models.tasks import Task
from snugfit.paths import GENERATION_NAME, QUANTIZATION_NAME, QUANTIZED_BASE, TEMPLATE
from snugfit.quantization.pipeline import Progress, choose_targets
from snugfit.quantization.report import QuantizationReport
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import counted, format_size
from snugfit.training.chat_choice import chat_for
from snugfit.training.job import made_trainable, strategy_for
from snugfit.training.material import TaskData
from snugfit.training.refusals import QuantizingRefusal, refusing
from snugfit.training.run_folder import RunFolder, holding
from snugfit.training.settings import Settings, Trial, fitted_length
from snugfit.training.streams import Dataset

# A layer's moments need several samples for each of its inputs.
_TOKENS_FOR_EACH_INPUT, _FEWEST_TOKENS = 8, 8192
_HELD_OUT_TOKENS, _ONE_HELD_OUT_IN = 2048, 4
_EXAMPLES_READ, _IMAGES = 4096, 32


@dataclass(frozen=True)
class Samples:
    """The files to calibrate and to measure the loss on, and how much to take of them."""

    calibration: Path | None
    held_out: Path | None
    samples: int | None
    max_length: int | None


def quantize_model(
    trial: Trial,
    scheme: Scheme,
    data: Samples,
    out: Path,
    say: Callable[[str], None],
    progress: Progress,
) -> QuantizationReport:
    scheme = scheme.for_data(data.calibration is not None)
    with holding(out, resumable=False) as folder:
        if trial.threads:
            torch.set_num_threads(trial.threads)
        model_files.TRUSTS_REMOTE_CODE.set(trial.trust_remote_code)
        reference = resolve(trial.model, trial.revision, best=trial.best, base=trial.base)
        if reference.adapter:
            raise UsageError(
                f"{trial.model} is an adapter. First make a whole model of it with "
                "`snugfit export --format merged`, and quantize that."
            )
        config = model_files.load_config(reference.whole)
        _refuse_quantized(reference.whole)
        read, files = _read(trial, reference, config, data, say)
        system.trim_heap()
        model = _open(reference)
        for examples in filter(None, read):
            loading.require_known_ids(model, examples.highest_id(), trial.model)
        batches, held_out = _choose(model, scheme, *read, data.samples, say)
        _require_disk(out, _least_bytes(model, scheme))
        with refusing(trial.budget, "--max-length") as check_loading:
            report = quantize_on(
                model,
                scheme,
                batches,
                held_out,
                budget=trial.budget,
                scratch=trial.scratch,
                progress=_checking(progress, check_loading),
            )
        origin = None if reference.checkpoint else model_files.pinned(reference.whole)
        manifest = Manifest(usage=reference.manifest.usage)
        record = report.to_dict()
        folder.publish(
            lambda to: _write(to, model, files, manifest, origin, report=record), say=say
        )
    return report


def make_base(
    settings: Settings,
    reference: ModelReference,
    material: TaskData,
    say: Callable[[str], None],
    progress: Progress,
) -> None:
    """Quantizes the run's own base, unless the run has one."""
    assert settings.out
    assert settings.quantize
    folder, path = RunFolder(settings.out), settings.out.resolve() / QUANTIZED_BASE
    if reference.manifest.base:
        reference.manifest.base.require(reference.whole, reference.name)
    recipe = _recipe(reference.whole, settings.quantize, material.examples)
    if _is_usable(path, recipe, folder):
        say(f"Using the quantized base in {settings.out / QUANTIZED_BASE}.")
        return
    if os.path.lexists(path) and not (_recipe_in(path) or folder.has_trained()):
        raise UsageError(
            f"{settings.out / QUANTIZED_BASE} is where --quantize puts its model, and what is "
            "there is not from an earlier `train --quantize`. Move it, or choose another --out."
        )
    _check_layer_names(settings, reference, material.task)
    model = _open(replace(reference, adapter=None, checkpoint=None))
    report = _quantize_base(model, settings, material.examples, say, progress)
    say(report.summary())
    more = {"recipe": recipe, "report": report.to_dict()}
    folder.publish(
        lambda to: _write(to, model, material.files, Manifest(), reference.whole, **more),
        QUANTIZED_BASE,
        say,
    )
    say(f"Saved it in {settings.out / QUANTIZED_BASE}, where it stays even if training fails.")


def _quantize_base(
    model: Any,
    settings: Settings,
    examples: Dataset,
    say: Callable[[str], None],
    progress: Progress,
) -> QuantizationReport:
    assert settings.out
    assert settings.quantize
    scheme = Scheme(bits=settings.quantize).for_data(True)
    loading.require_known_ids(model, examples.highest_id(), settings.model)
    _require_disk(settings.out, _least_bytes(model, scheme))
    rows = _spread(examples, range(len(examples)), _tokens_for(model, scheme))
    if examples.layout == "images":
        rows = _evenly(rows, _IMAGES)
    say(f"Quantizing to {scheme.bits} bits, on {counted(len(rows), 'example')} of the data...")
    option = "--host-budget" if settings.is_on_gpu else "--budget"
    try:
        with refusing(settings.process_budget, "--max-length", option=option) as check_loading:
            return quantize_on(
                model,
                scheme,
                _inputs(examples, rows),
                [],
                budget=settings.process_budget,
                scratch=settings.scratch,
                progress=_checking(progress, check_loading),
            )
    except BudgetError as error:
        raise QuantizingRefusal(str(error), error.minimum_bytes) from None


def _checking(progress: Progress, check: Callable[[], None]) -> Progress:
    """Checks as soon as work has been done, by when quantizing has found its own room."""

    def checked(what: str, share: float) -> None:
        if share:
            check()
        progress(what, share)

    return checked


def _check_layer_names(settings: Settings, reference: ModelReference, task: Task) -> None:
    """On a model without weights, so that a misspelt name is found before the long wait."""
    if reference.adapter is None:
        config = model_files.load_config(reference.whole, **task.changes())
        model = loading.without_weights(reference.whole, config, task.auto_class)
        strategy_for(made_trainable(model, settings, task, filled=False), settings, task)


def on_own_base(settings: Settings, reference: ModelReference) -> ModelReference:
    assert settings.out
    path = settings.out.resolve() / QUANTIZED_BASE
    return replace(
        reference, whole=Source(str(path)), manifest=replace(reference.manifest, base=None)
    )


def _recipe(source: Source, bits: int, examples: Dataset) -> str:
    """A digest of all that a run's base is made from."""
    base = BaseFingerprint.of(source)
    with model_files.opening(source, "generation settings"):
        path = model_files.file_of(source, GENERATION_NAME, fetch=True)
        generation = path and path.read_bytes()
    model = (sorted(base.tensors.items()), json.dumps(base.config, sort_keys=True), generation)
    return digest((model, bits, examples.digest()))


def _recipe_in(path: Path) -> str | None:
    """None unless `train --quantize` made the folder."""
    with suppress(CheckpointError):
        return quantized_files.FORMAT.read(path / QUANTIZATION_NAME).get("recipe")
    return None


def _is_usable(path: Path, recipe: str, folder: RunFolder) -> bool:
    """A run that has trained keeps the base that it did so on. Resuming checks all else."""
    with suppress(DamageError):
        known, manifest = _recipe_in(path), manifests.read_manifest(path)
        if not known or manifest is None or manifests.damage_in(path, manifest):
            return False
        if known == recipe or not folder.has_trained():
            return known == recipe
        with suppress(DamageError):
            if (template := manifests.read_manifest(folder.path / TEMPLATE)) and template.base:
                return template.base.tensors == BaseFingerprint.of(Source(str(path))).tensors
        return True
    return False


def _refuse_quantized(source: Source) -> None:
    if model_files.is_quantized(source):
        raise UsageError(
            f"{source.name} is already quantized. Rounding twice loses more, so start from the "
            "original model."
        )


def _open(reference: ModelReference) -> Any:
    model = loading.open_reference(reference)
    if missing := loading.new_parameters(model):
        raise UsageError(
            f"{reference.name} lacks {counted(len(missing), 'weight')}, such as {missing[0]}. "
            "Use a model that has them all."
        )
    return model


def _read(
    trial: Trial, reference: ModelReference, config: Any, data: Samples, say: Callable[[str], None]
) -> tuple[tuple[CausalExamples | None, CausalExamples | None], TokenizerFiles]:
    """The examples to calibrate on, those held out, and the tokenizer's or processor's files."""
    source, paths = reference.tokenizer, (data.calibration, data.held_out)
    if not model_files.has_tokenizer(source) and not any(paths):
        return (None, None), export.pack_processor(source)
    if any(paths) and (
        config.is_encoder_decoder or not hasattr(config.get_text_config(), "vocab_size")
    ):
        raise UsageError(
            f"{reference.name} is a {config.model_type} model, and the command calibrates only "
            "decoders and encoders of text. Leave out the data, or use snugfit.quantize in Python."
        )
    if data.held_out and not model_files.is_causal(config):
        raise UsageError(f"--eval needs a causal language model, and {reference.name} is not one.")
    chat, found = chat_for(trial, reference, config), list[CausalExamples | None]()
    tokenizer = model_files.load_tokenizer(source)
    # The model keeps its own template, whichever the data is read with.
    files = {**export.pack_processor(source), **export.pack_tokenizer(tokenizer, source)}
    chat.installed_in(tokenizer)
    length = fitted_length(data.max_length, model_files.longest_input(config), reference.name)
    for title, path in zip(("DataFiles", "Evaluation"), paths, strict=True):
        limit = max(_EXAMPLES_READ, 2 * (data.samples or 0))
        given = path and DataFiles.at(path, trial.reading, held_out=title == "Evaluation")
        found.append(
            read_examples(given, tokenizer, length, trial.fields, limit, chat=chat)
            if given
            else None
        )
        if examples := found[-1]:
            first = "the first " * (len(examples) == limit)
            say(f"{title}: {first}{examples.summary(length)}")
    return (found[0], found[1]), files


def _choose(
    model: Any,
    scheme: Scheme,
    examples: CausalExamples | None,
    held: CausalExamples | None,
    samples: int | None,
    say: Callable[[str], None],
) -> tuple[list[Batch], list[Batch]]:
    """The batches to calibrate on, and those to measure the loss on."""
    rows, held_rows = list(range(len(examples or ()))), list(range(len(held or ())))
    is_calibrating = scheme.method.needs_data or scheme.size_bytes
    if examples and not held and model_files.is_causal(model.config):
        held, held_rows = examples, rows[_ONE_HELD_OUT_IN - 1 :: _ONE_HELD_OUT_IN]
        held_rows = _spread(examples, held_rows if is_calibrating else rows, _HELD_OUT_TOKENS)
        rows = sorted(set(rows) - set(held_rows))
    batches, held_out = [], []
    if examples and is_calibrating:
        if samples:
            rows = _evenly(rows, samples)
        else:
            rows = _spread(examples, rows, _tokens_for(model, scheme))
        batches, tokens = _inputs(examples, rows), examples.lengths()[rows].sum()
        say(f"Calibrating on {counted(len(rows), 'example')} ({tokens:,} tokens).")
    if held and held_rows:
        # One length is one plan.
        longest = [int(held.lengths()[held_rows].max())]
        held_out = [held.batch([row], 1, longest) for row in held_rows]
        say(f"Measuring the loss on {counted(len(held_rows), 'held-out example')}.")
    elif examples:
        say("No loss is measured: that needs a causal language model, and four examples or more.")
    return batches, held_out


def _tokens_for(model: Any, scheme: Scheme) -> int:
    widest = max(target.columns for target in choose_targets(model, scheme)[0])
    return max(_TOKENS_FOR_EACH_INPUT * widest, _FEWEST_TOKENS)


def _spread(examples: Dataset, rows: Sequence[int], tokens: int) -> list[int]:
    """Evenly spaced ones of the rows, with about so many tokens."""
    if not rows:
        return []
    return _evenly(rows, max(round(tokens / examples.lengths()[list(rows)].mean()), 1))


def _evenly(rows: Sequence[int], count: int) -> list[int]:
    return [rows[i] for i in np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=int)]


def _inputs(examples: Dataset, rows: Sequence[int]) -> list[Batch]:
    return [examples.inputs_of(row) for row in rows]


def _write(
    folder: Path,
    model: Any,
    files: TokenizerFiles,
    manifest: Manifest,
    origin: Source | None,
    **more: Any,
) -> None:
    tensors = saving.as_saved(model, model.state_dict(keep_vars=True))
    _require_disk(folder, more["report"]["bytes_after"])
    quantized_files.write_quantized(folder, tensors, origin, **more)
    export.write_result(folder, model, files, manifest, None)


def _least_bytes(model: Any, scheme: Scheme) -> int:
    """Of the packed weights. With --size their bits are not known beforehand."""
    targets = [] if scheme.size_bytes else choose_targets(model, scheme)[0]
    return sum(scheme.packed_bytes(target, scheme.bits_of(target)) for target in targets)


def _require_disk(folder: Path, nbytes: int) -> None:
    if (free_bytes := shutil.disk_usage(folder).free) < nbytes:
        raise UsageError(
            f"The quantized model needs at least {format_size(nbytes)}, but its disk has only "
            f"{format_size(free_bytes)} free. Make room, or choose another --out."
        )
