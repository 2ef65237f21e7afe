"""The quantized base model that `train --quantize` makes, and keeps in the run's folder."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.compiler.numerics import digest
from snugfit.data.batches import Dataset
from snugfit.device_and_budget import Say
from snugfit.errors import BudgetError, CheckpointError, DamageError, UsageError
from snugfit.models import loading, manifests, model_files, quantized_files
from snugfit.models.manifests import BaseFingerprint, Manifest
from snugfit.models.model_files import Source
from snugfit.paths import GENERATION_NAME, QUANTIZATION_NAME, QUANTIZED_BASE, TEMPLATE
from snugfit.quantization.pipeline import Progress
from snugfit.quantization.report import QuantizationReport
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import counted
from snugfit.training import quantizing
from snugfit.training.job import JobSpec
from snugfit.training.run_folder import RunFolder


class QuantizingRefusal(BudgetError):
    """The minimum is for making a run's quantized base. Training on that may need more."""


def make_base(spec: JobSpec, say: Say, progress: Progress) -> None:
    """Quantizes the run's own base, unless the run has one."""
    out, bits, reference = spec.options.out, spec.options.quantize, spec.reference
    assert out
    assert bits
    folder, path = RunFolder(out), out.resolve() / QUANTIZED_BASE
    if reference.manifest.base:
        reference.manifest.base.require(reference.whole, reference.name)
    recipe = _recipe(reference.whole, bits, spec.data.examples)
    if _is_usable(path, recipe, folder):
        say(f"Using the quantized base in {out / QUANTIZED_BASE}.")
        return
    if os.path.lexists(path) and not (_recipe_in(path) or folder.has_trained()):
        raise UsageError(
            f"{out / QUANTIZED_BASE} is where --quantize puts its model, and what is there is not "
            "from an earlier `train --quantize`. Move it, or choose another --out."
        )
    if reference.adapter is None:
        # On a model without weights, so that a misspelt layer is found before the long wait.
        config = model_files.load_config(reference.whole, **spec.task.config_changes())
        empty = loading.without_weights(reference.whole, config, spec.task.auto_class())
        spec.strategy_for(spec.made_trainable(empty, filled=False))
        del empty
    model = quantizing.open_whole(replace(reference, adapter=None, checkpoint=None))
    scheme = Scheme(bits=bits).for_data(True)
    loading.require_known_ids(model, spec.data.examples.highest_id(), spec.options.model)
    quantizing.require_disk(out, model, scheme)
    report = _quantize(model, scheme, spec, say, progress)
    say(report.summary())
    files, more = spec.data.files, {"recipe": recipe, "report": report.to_dict()}
    folder.publish(
        lambda to: quantizing.write_model(to, model, files, Manifest(), reference.whole, **more),
        QUANTIZED_BASE,
        say,
    )
    say(f"Saved it in {out / QUANTIZED_BASE}, where it stays even if training fails.")


def _quantize(
    model: Any, scheme: Scheme, spec: JobSpec, say: Say, progress: Progress
) -> QuantizationReport:
    examples, tokens = spec.data.examples, quantizing.calibration_tokens(model, scheme)
    rows = quantizing.spread(examples, range(len(examples)), tokens)
    if spec.task.calibration_limit:
        rows = quantizing.evenly(rows, spec.task.calibration_limit)
    say(f"Quantizing to {scheme.bits} bits, on {counted(len(rows), 'example')} of the data...")
    flag = "--budget" if spec.device.shares_host_memory else "--host-budget"
    batches = [examples.inputs_of(row) for row in rows]
    try:
        return quantizing.quantize_within(
            spec.resources.on_host, flag, model, scheme, batches, [], progress
        )
    except BudgetError as error:
        raise QuantizingRefusal(error.reason, error.minimum_bytes, error.advice) from None


def on_own_base(spec: JobSpec) -> JobSpec:
    assert spec.options.out
    whole = Source(str(spec.options.out.resolve() / QUANTIZED_BASE))
    manifest = replace(spec.reference.manifest, base=None)
    return replace(spec, reference=replace(spec.reference, whole=whole, manifest=manifest))


def _recipe(source: Source, bits: int, examples: Dataset) -> str:
    """A digest of all that a run's base is made from."""
    base = BaseFingerprint.of(source)
    with model_files.opening(source, "generation settings"):
        path = model_files.file_of(source, GENERATION_NAME, fetch=True)
        generation = path and path.read_bytes()
    model = (sorted(base.tensors.items()), json.dumps(base.config, sort_keys=True), generation)
    return digest((model, bits, examples.digest()))


def _recipe_in(path: Path) -> str | None:
    """The folder's recipe, or None unless `train --quantize` made the folder."""
    with suppress(CheckpointError):
        return quantized_files.FORMAT.read(path / QUANTIZATION_NAME).get("recipe")
    return None


def _is_usable(path: Path, recipe: str, folder: RunFolder) -> bool:
    """A run that has trained keeps the base that it did so on. Resuming checks all else."""
    known = _recipe_in(path)
    if not (known and manifests.intact_manifest(path)):
        return False
    if known == recipe or not folder.has_trained():
        return known == recipe
    with suppress(DamageError):
        if (template := manifests.read_manifest(folder.path / TEMPLATE)) and template.base:
            return template.base.tensors == BaseFingerprint.of(Source(str(path))).tensors
    return True
