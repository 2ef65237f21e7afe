"""What a name stands for: a whole model, an adapter on its base, or a step of a run."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from snugfit.checkpoint import series, stored
from snugfit.checkpoint.stored import Checkpoint
from snugfit.errors import CheckpointError, DamageError, SnugfitError, SnugfitWarning, UsageError
from snugfit.folders import CHECKPOINTS, QUANTIZED_BASE, SEAL_NAME, TEMPLATE, has_run_layout
from snugfit.models import seals, sources
from snugfit.models.seals import Base, Seal
from snugfit.models.sources import Source


@dataclass(frozen=True)
class Reference:
    """`whole` has the model's configuration, and `adapter` that of its adapter, if it has one.

    What was trained is in the `checkpoint`, or else beside that configuration.
    """

    name: str
    whole: Source
    tokenizer: Source
    adapter: Source | None = None
    checkpoint: Checkpoint | None = None
    seal: Seal = field(default_factory=Seal)


def resolve(
    name: str, revision: str | None = None, *, best: bool = False, base: str | None = None
) -> Reference:
    """A run stands for its last step, or its `best`. `base` says where an adapter's base is now."""
    path = Path(name)
    try:
        if (path / stored.RECORD_NAME).exists() and not best:
            found = _of_checkpoint(name, path.resolve().parents[1], stored.read(path), base)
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


def _of_run(name: str, run: Path, best: bool, base: str | None) -> Reference:
    steps = [entry.step for entry in series.entries(run / CHECKPOINTS)]
    if not best:
        try:
            seal = seals.read_seal(run)
            if seal and (seal.step or 0) >= max(steps, default=0):
                if damage := seals.damage_in(run, seal).values():
                    raise DamageError("; ".join(damage))
                return _of_files(Source(name), base, is_checked=True)
        except DamageError as error:
            if not steps:
                raise
            warnings.warn(f"{error}. Using the run's checkpoints.", SnugfitWarning, stacklevel=4)
    checkpoint = series.find(run / CHECKPOINTS, "best" if best else None)
    if checkpoint is None:
        raise UsageError(f"{name} has no checkpoint yet. Let its train command go on first.")
    return _of_checkpoint(name, run, checkpoint, base)


def _of_checkpoint(name: str, run: Path, checkpoint: Checkpoint, base: str | None) -> Reference:
    template = run / TEMPLATE
    if (seal := seals.read_seal(template)) is None:
        if has_run_layout(run):
            raise CheckpointError(
                f"{template} is missing. The run's train command writes it again."
            )
        raise UsageError(
            f"{checkpoint.path} is not in a run's folder, so nothing says which model it is for. "
            "Restore it with snugfit.Checkpointer."
        )
    if damage := seals.damage_in(template, seal).values():
        raise CheckpointError(f"{'; '.join(damage)}. The run's train command writes it again.")
    found = _of_files(Source(str(template)), base, is_checked=True)
    return replace(
        found, name=name, checkpoint=checkpoint, seal=replace(seal, step=checkpoint.contents.step)
    )


def _of_files(source: Source, base: str | None, is_checked: bool) -> Reference:
    folder = Path(source.name)
    seal = (folder.is_dir() and seals.read_seal(folder)) or Seal()
    damage = {} if is_checked else seals.damage_in(folder, seal)
    if weights := [line for name, line in damage.items() if name.endswith(".safetensors")]:
        raise CheckpointError(
            f"{weights[0]}. Export it again, or if you changed it yourself, delete {SEAL_NAME}."
        )
    if damage:
        # People do edit a configuration or a chat template.
        text = f"{'; '.join(damage.values())}, so it is not as snugfit wrote it."
        warnings.warn(text, SnugfitWarning, stacklevel=4)
    if (whole := sources.adapter_base(source, base)) is None:
        return Reference(source.name, source, source, seal=seal)
    if base is None and seal.base:
        whole = quantized_base(folder, seal.base) or whole
    has_own = sources.has_tokenizer(source) or sources.has_image_processor(source)
    tokenizer = source if has_own else whole
    return Reference(source.name, whole, tokenizer, source, seal=seal)


def quantized_base(folder: Path, base: Base) -> Source | None:
    """Where a result's base is, if it is a quantized one. A run's own base moves with the run."""
    own = (folder.resolve().parent if folder.name == TEMPLATE else folder) / QUANTIZED_BASE
    if Path(base.name).name == QUANTIZED_BASE and own.is_dir():
        source = Source(str(own.resolve()))
        # An earlier command may have left one there, while this run is on another run's.
        is_only = source.name == base.name or not Path(base.name).is_dir()
        if is_only or _has_weights_of(source, base):
            return source
    # The seal is believed, for the adapter_config.json of an older result names the original.
    return base.source if base.origin else None


def _has_weights_of(source: Source, base: Base) -> bool:
    try:
        return Base.of(source).tensors == base.tensors
    except SnugfitError:
        return False
