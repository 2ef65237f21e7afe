"""Resolves a name or path to a whole model, an adapter on its base, or a checkpoint of a run."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from snugfit.checkpoint import checkpoint_folder, save_load
from snugfit.checkpoint.save_load import Checkpoint
from snugfit.errors import CheckpointError, DamageError, SnugfitError, SnugfitWarning, UsageError
from snugfit.models import manifests, model_files
from snugfit.models.manifests import BaseFingerprint, Manifest
from snugfit.models.model_files import Source
from snugfit.paths import CHECKPOINTS, MANIFEST_NAME, QUANTIZED_BASE, TEMPLATE, has_run_layout


@dataclass(frozen=True)
class ModelReference:
    """`whole` has the model's configuration, and `adapter` has the adapter's, if there is one.

    The trained weights are in `checkpoint`, or else beside that configuration.
    """

    name: str
    whole: Source
    tokenizer: Source
    adapter: Source | None = None
    checkpoint: Checkpoint | None = None
    manifest: Manifest = field(default_factory=Manifest)


def resolve(
    name: str, revision: str | None = None, *, best: bool = False, base: str | None = None
) -> ModelReference:
    """A run resolves to its last step, or its `best`. `base` says where a moved base model is."""
    path = Path(name)
    try:
        if (path / save_load.RECORD_NAME).exists() and not best:
            found = _of_checkpoint(name, path.resolve().parents[1], save_load.read(path), base)
        elif has_run_layout(path):
            found = _of_run(name, path, best, base)
        elif best:
            raise UsageError(f"{name} is not a run's folder, so it has no best checkpoint.")
        else:
            found = _of_files(Source(name, revision), base, is_checked=False)
    except DamageError as error:
        raise CheckpointError(f"{error}. Put it back from a copy, or export it again.") from None
    if base is not None and found.adapter is None:
        raise UsageError(f"{name} is a whole model, so it needs no --base.")
    whole = Path(found.whole.name)
    if found.adapter and whole.is_absolute() and not whole.exists():
        raise UsageError(
            f"The base of {name}, {found.whole.name}, is no longer there. "
            "Say where it is with --base, or in Python with base=."
        )
    return found


def _of_run(name: str, run: Path, best: bool, base: str | None) -> ModelReference:
    steps = [entry.step for entry in checkpoint_folder.entries(run / CHECKPOINTS)]
    if not best:
        manifest = None
        try:
            manifest = manifests.read_manifest(run)
            if manifest and (manifest.last_step or manifest.step or 0) >= max(steps, default=0):
                if damage := manifests.damage_in(run, manifest).values():
                    raise DamageError("; ".join(damage))
                return _of_files(Source(name), base, is_checked=True)
        except DamageError as error:
            if not steps:
                raise
            warnings.warn(f"{error}. Using the run's checkpoints.", SnugfitWarning, stacklevel=4)
            best = bool(manifest and manifest.last_step)
    checkpoint = checkpoint_folder.find(run / CHECKPOINTS, "best" if best else None)
    if checkpoint is None:
        raise UsageError(f"{name} has no checkpoint yet. Let its train command go on first.")
    return _of_checkpoint(name, run, checkpoint, base)


def _of_checkpoint(
    name: str, run: Path, checkpoint: Checkpoint, base: str | None
) -> ModelReference:
    template = run / TEMPLATE
    if (manifest := manifests.read_manifest(template)) is None:
        if has_run_layout(run):
            raise CheckpointError(
                f"{template} is missing. The run's train command writes it again."
            )
        raise UsageError(
            f"{checkpoint.path} is not in a run's folder, so nothing says which model it is for. "
            "Restore it with snugfit.Checkpointer."
        )
    if damage := manifests.damage_in(template, manifest).values():
        raise CheckpointError(f"{'; '.join(damage)}. The run's train command writes it again.")
    found = _of_files(Source(str(template)), base, is_checked=True)
    manifest = replace(manifest, step=checkpoint.contents.step)
    return replace(found, name=name, checkpoint=checkpoint, manifest=manifest)


def _of_files(source: Source, base: str | None, is_checked: bool) -> ModelReference:
    folder = Path(source.name)
    manifest = (
        manifests.read_manifest(folder) if folder.is_dir() else _on_hub(source)
    ) or Manifest()
    damage = {} if is_checked or not folder.is_dir() else manifests.damage_in(folder, manifest)
    if weights := [line for name, line in damage.items() if name.endswith(".safetensors")]:
        raise CheckpointError(
            f"{weights[0]}. Export it again, or if you changed it yourself, delete {MANIFEST_NAME}."
        )
    if damage:
        # Users do edit a configuration or a chat template, so this is only a warning.
        text = f"{'; '.join(damage.values())}, so it is not as snugfit wrote it."
        warnings.warn(text, SnugfitWarning, stacklevel=4)
    if (whole := model_files.adapter_base(source, base)) is None:
        return ModelReference(source.name, source, source, manifest=manifest)
    if base is None and manifest.base:
        whole = quantized_base(folder, manifest.base) or whole
    has_own = model_files.has_tokenizer(source) or model_files.has_image_processor(source)
    tokenizer = source if has_own else whole
    return ModelReference(source.name, whole, tokenizer, source, manifest=manifest)


def _on_hub(source: Source) -> Manifest | None:
    """That of a result which was pushed. A name that stands for nothing is reported later."""
    with suppress(UsageError), model_files.opening(source, "manifest"):
        if not source.is_gguf and (path := model_files.file_of(source, MANIFEST_NAME, fetch=True)):
            return manifests.read_manifest(path.parent)
    return None


def quantized_base(folder: Path, base: BaseFingerprint) -> Source | None:
    """Locate a result's base if that is quantized. A run's own base moves with the run."""
    own = (folder.resolve().parent if folder.name == TEMPLATE else folder) / QUANTIZED_BASE
    if Path(base.name).name == QUANTIZED_BASE and own.is_dir():
        source = Source(str(own.resolve()))
        # An earlier command may have left a base there, while this run uses another run's.
        is_only = source.name == base.name or not Path(base.name).is_dir()
        if is_only or _has_weights_of(source, base):
            return source
    # Trust the manifest: an older result's adapter_config.json names the unquantized model.
    return base.source if base.origin else None


def _has_weights_of(source: Source, base: BaseFingerprint) -> bool:
    try:
        return BaseFingerprint.of(source).tensors == base.tensors
    except SnugfitError:
        return False
