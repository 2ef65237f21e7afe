"""The job behind `snugfit quantize`, and the quantized base that `train --quantize` makes."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit import system
from snugfit.data.batches import Batch
from snugfit.data.examples import Examples, read_examples
from snugfit.data.sources import Data
from snugfit.errors import CheckpointError, UsageError
from snugfit.folders import QUANTIZED_BASE, SEAL_NAME
from snugfit.models import exporting, loading, quantized, saving, sources
from snugfit.models.exporting import TokenizerFiles
from snugfit.models.quantizing import quantize_on
from snugfit.models.references import Reference, resolve
from snugfit.models.seals import Base, Seal
from snugfit.models.sources import Source
from snugfit.quantization.pipeline import Progress, choose_targets
from snugfit.quantization.report import QuantizationReport
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import counted, format_size
from snugfit.step.choices import digest
from snugfit.training.material import Material
from snugfit.training.refusals import refusing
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
        sources.TRUSTS_REMOTE_CODE.set(trial.trust_remote_code)
        reference = resolve(trial.model, trial.revision, best=trial.best, base=trial.base)
        if reference.adapter:
            raise UsageError(
                f"{trial.model} is an adapter. First make a whole model of it with "
                "`snugfit export --format merged`, and quantize that."
            )
        config = sources.load_config(reference.whole)
        _refuse_quantized(reference.whole)
        read, files = _read(trial, reference, config, data, say)
        system.trim_heap()
        model = _open(reference)
        for examples in filter(None, read):
            loading.require_known_ids(model, examples.highest_id(), trial.model)
        batches, held_out = _choose(model, scheme, *read, data.samples, say)
        with refusing(trial.budget, "--max-length"):
            report = quantize_on(
                model,
                scheme,
                batches,
                held_out,
                budget=trial.budget,
                scratch=trial.scratch,
                progress=progress,
            )
        origin = None if reference.checkpoint else sources.pinned(reference.whole)
        seal = Seal(usage=reference.seal.usage)
        folder.publish(lambda to: _write(to, model, files, seal, origin, report=report.to_dict()))
    return report


def make_base(
    settings: Settings,
    reference: Reference,
    material: Material,
    say: Callable[[str], None],
    progress: Progress,
) -> None:
    """Quantizes the run's own base, unless the run has one."""
    assert settings.out
    assert settings.quantize
    folder, path = RunFolder(settings.out), settings.out.resolve() / QUANTIZED_BASE
    examples, files = material.examples, material.files
    if reference.seal.base:
        reference.seal.base.require(reference.whole, reference.name)
    weights = sorted(Base.of(reference.whole).tensors.items())
    recipe = digest((weights, settings.quantize, examples.digest()))
    known = _recipe_in(path)
    # A run that has trained keeps its base. If it is another run's, resuming refuses it.
    if known != recipe and not (known and folder.has_trained()):
        model = _open(replace(reference, adapter=None, checkpoint=None))
        scheme = Scheme(bits=settings.quantize).for_data(True)
        loading.require_known_ids(model, examples.highest_id(), settings.model)
        rows = _spread(examples, range(len(examples)), _tokens_for(model, scheme))
        if examples.layout == "images":
            rows = _evenly(rows, _IMAGES)
        say(f"Quantizing to {scheme.bits} bits, on {counted(len(rows), 'example')} of the data...")
        option = "--host-budget" if settings.is_on_card else "--budget"
        with refusing(settings.process_budget, "--max-length", option=option):
            report = quantize_on(
                model,
                scheme,
                _inputs(examples, rows),
                [],
                budget=settings.process_budget,
                scratch=settings.scratch,
                progress=progress,
            )
        say(report.summary())
        more = {"recipe": recipe, "report": report.to_dict()}
        origin = reference.whole
        folder.publish(lambda to: _write(to, model, files, Seal(), origin, **more), QUANTIZED_BASE)


def on_own_base(settings: Settings, reference: Reference) -> Reference:
    assert settings.out
    path = settings.out.resolve() / QUANTIZED_BASE
    return replace(reference, whole=Source(str(path)), seal=replace(reference.seal, base=None))


def _recipe_in(path: Path) -> str | None:
    """None unless the folder holds a quantized base that is whole."""
    with suppress(CheckpointError):
        if (path / SEAL_NAME).exists():
            return quantized.read_record(resolve(str(path)).whole).get("recipe")
    return None


def _refuse_quantized(source: Source) -> None:
    if sources.is_quantized(source):
        raise UsageError(
            f"{source.name} is already quantized. Rounding twice loses more, so start from the "
            "original model."
        )


def _open(reference: Reference) -> Any:
    model = loading.open_reference(reference)
    if missing := loading.new_parameters(model):
        raise UsageError(
            f"{reference.name} lacks {counted(len(missing), 'weight')}, such as {missing[0]}. "
            "Use a model that has them all."
        )
    return model


def _read(
    trial: Trial, reference: Reference, config: Any, data: Samples, say: Callable[[str], None]
) -> tuple[tuple[Examples | None, Examples | None], TokenizerFiles]:
    """The examples to calibrate on, those held out, and the tokenizer's or processor's files."""
    source, paths = reference.tokenizer, (data.calibration, data.held_out)
    if not sources.has_tokenizer(source) and not any(paths):
        return (None, None), exporting.pack_processor(source)
    if any(paths) and (
        config.is_encoder_decoder or not hasattr(config.get_text_config(), "vocab_size")
    ):
        raise UsageError(
            f"{reference.name} is a {config.model_type} model, and the command calibrates only "
            "decoders and encoders of text. Leave out the data, or use snugfit.quantize in Python."
        )
    if data.held_out and not sources.is_causal(config):
        raise UsageError(f"--eval needs a causal language model, and {reference.name} is not one.")
    tokenizer, found = sources.load_tokenizer(source), list[Examples | None]()
    length = fitted_length(data.max_length, sources.longest_input(config), reference.name)
    for title, path in zip(("Data", "Evaluation"), paths, strict=True):
        limit = max(_EXAMPLES_READ, 2 * (data.samples or 0))
        given = path and Data.at(path, trial.reading, held_out=title == "Evaluation")
        found.append(
            read_examples(given, tokenizer, length, trial.fields, limit) if given else None
        )
        if examples := found[-1]:
            first = "the first " * (len(examples) == limit)
            say(f"{title}: {first}{examples.summary(length)}")
    files = {**exporting.pack_processor(source), **exporting.pack_tokenizer(tokenizer, source)}
    return (found[0], found[1]), files


def _choose(
    model: Any,
    scheme: Scheme,
    examples: Examples | None,
    held: Examples | None,
    samples: int | None,
    say: Callable[[str], None],
) -> tuple[list[Batch], list[Batch]]:
    """The batches to calibrate on, and those to measure the loss on."""
    rows, held_rows = list(range(len(examples or ()))), list(range(len(held or ())))
    is_calibrating = scheme.method.needs_data or scheme.size_bytes
    if examples and not held and sources.is_causal(model.config):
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
    folder: Path, model: Any, files: TokenizerFiles, seal: Seal, origin: Source | None, **more: Any
) -> None:
    tensors = saving.as_saved(model, model.state_dict(keep_vars=True))
    nbytes = more["report"]["bytes_after"]
    if (free_bytes := shutil.disk_usage(folder).free) < nbytes:
        raise UsageError(
            f"The quantized model needs {format_size(nbytes)}, but its disk has only "
            f"{format_size(free_bytes)} free. Make room, or choose another --out."
        )
    quantized.write_quantized(folder, tensors, origin, **more)
    exporting.write_result(folder, model, files, seal, None)
