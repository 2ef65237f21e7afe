"""Checks a run, a checkpoint, an export or a model, reading every byte and changing none."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from snugfit.checkpoint import checkpoint_folder, save_load
from snugfit.checkpoint.save_load import Checkpoint
from snugfit.errors import ContractError, DamageError, SnugfitError, UsageError
from snugfit.models import manifests, model_files
from snugfit.models.manifests import BaseFingerprint, Manifest
from snugfit.models.model_files import Source
from snugfit.models.model_reference import quantized_base
from snugfit.paths import ADAPTER_NAME, CHECKPOINTS, MANIFEST_NAME, QUANTIZED_BASE, TEMPLATE
from snugfit.sizes import counted
from snugfit.training.metrics import MetricsFile
from snugfit.training.run_folder import is_run, read_run
from snugfit.weights.fingerprints import indented_lines
from snugfit.weights.safetensors_io import open_tensors


class Check(NamedTuple):
    """`verdict` is ok, note or damaged."""

    verdict: str
    what: str
    detail: str


def verify(path: Path, base: str | None) -> Iterator[Check]:
    """`base` names the base where it has moved, or where nothing records it."""
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give the folder of a run, a checkpoint or a model.")
    if is_run(path):
        yield from _run(path, base)
    elif any(
        (path / name).exists()
        for name in (save_load.RECORD_NAME, save_load.WEIGHTS, save_load.STATE)
    ):
        found: list[Checkpoint] = []
        yield _checked("checkpoint", partial(_checkpoint, partial(save_load.read, path), found))
        yield from _base_of(found, _manifest_or_none(path.resolve().parents[1] / TEMPLATE), base)
    elif checkpoint_folder.entries(path) or checkpoint_folder.interrupted(path):
        found = []
        yield from _series(path, found)
        yield from _base_of(found, _manifest_or_none(path.resolve().parent / TEMPLATE), base)
    elif (path / MANIFEST_NAME).exists():
        yield _checked("files", partial(_with_manifest, path))
        yield from _base_of([], _manifest_or_none(path), base)
    elif any((path / name).exists() for name in ("config.json", ADAPTER_NAME)):
        yield _checked("weights", partial(_without_manifest, path))
        yield Check("note", "checksums", "none were recorded, so changed numbers cannot be seen")
        if (path / ADAPTER_NAME).exists():
            yield Check("note", "base", "not checked, for the adapter has no fingerprint of it")
    else:
        raise UsageError(f"{path} holds no run, checkpoint or model. Check the path.")


def _checked(what: str, check: Callable[[], str]) -> Check:
    try:
        return Check("ok", what, check())
    except SnugfitError as error:
        return Check("damaged", what, str(error))


def _run(run: Path, base: str | None) -> Iterator[Check]:
    found: list[Checkpoint] = []
    if read_run(run) is None:
        yield Check("damaged", "run.json", "it cannot be read. Resuming writes it again")
    template, result = _manifest_or_none(run / TEMPLATE), _manifest_or_none(run)
    if (run / TEMPLATE).exists() or checkpoint_folder.entries(run / CHECKPOINTS):
        yield _checked(TEMPLATE, partial(_with_manifest, run / TEMPLATE))
    yield from _series(run / CHECKPOINTS, found)
    last = max((checkpoint.contents.step for checkpoint in found), default=0)
    if not checkpoint_folder.entries(run / CHECKPOINTS):
        yield Check("note", CHECKPOINTS, "there are none, so the run cannot be resumed")
    yield _checked("metrics.jsonl", partial(_metrics, run, last))
    if (run / MANIFEST_NAME).exists():
        yield _checked("result", partial(_with_manifest, run))
        if result and (result.last_step or result.step or 0) < last:
            yield Check("note", "result", f"it is older than step {last}, which snugfit uses")
    elif any(run.glob("*model.safetensors")):
        yield _checked("result", partial(_without_manifest, run))
        yield Check("note", "result", "it has no checksums")
    manifest, own = template or result, run / QUANTIZED_BASE
    used = quantized_base(run, manifest.base) if manifest and manifest.base else None
    # One that the run was not trained on is no part of it.
    if own.exists() and (manifest is None or used == Source(str(own.resolve()))):
        yield _checked(QUANTIZED_BASE, partial(_with_manifest, own))
        base = base or str(own)
    yield from _base_of(found, manifest, base)


def _series(directory: Path, found: list[Checkpoint]) -> Iterator[Check]:
    for entry in checkpoint_folder.entries(directory):
        yield _checked(
            entry.path.name,
            partial(_checkpoint, partial(checkpoint_folder.read_entry, entry), found),
        )
    for path in checkpoint_folder.interrupted(directory):
        yield Check("note", path.name, "a save that is unfinished, and is never used")


def _checkpoint(read: Callable[[], Checkpoint], found: list[Checkpoint]) -> str:
    found.append(read())
    contents = found[-1].contents
    loss = "" if contents.loss is None else f", evaluation loss {contents.loss:.4f}"
    return (
        f"step {contents.step}, {counted(contents.contract.numel(), 'trainable parameter')}{loss}"
    )


def _manifest_or_none(folder: Path) -> Manifest | None:
    """A damaged manifest is reported where the folder's files are checked."""
    try:
        return manifests.read_manifest(folder)
    except SnugfitError:
        return None


def _with_manifest(folder: Path) -> str:
    if (manifest := manifests.read_manifest(folder)) is None:
        raise DamageError(f"{folder / MANIFEST_NAME} is missing")
    if damage := manifests.damage_in(folder, manifest).values():
        raise DamageError("; ".join(damage))
    return ("" if manifest.step is None else f"step {manifest.step}, ") + counted(
        len(manifest.files), "file"
    )


def _without_manifest(folder: Path) -> str:
    source = Source(str(folder))
    paths = sorted(folder.glob("adapter_model.safetensors"))
    if not paths and model_files.adapter_base(source) is None:
        model_files.load_config(source)
        paths = model_files.weight_files(source, fetch=True)
    if not paths:
        raise DamageError(f"{folder} has no safetensors weights")
    count = sum(len(open_tensors(path)) for path in paths)
    return f"{counted(count, 'tensor')}, all of their full length"


def _metrics(run: Path, last: int) -> str:
    """After the last checkpoint, a line may be cut short: a resume drops those."""
    metrics, count = MetricsFile(run), 0
    for count, line in enumerate(metrics.lines(), start=1):
        if count <= last and (line is None or line["step"] != count):
            raise DamageError(f"{metrics.path}, line {count}: this should be step {count}")
    if count < last:
        raise DamageError(f"{metrics.path} ends at step {count}, before the checkpoint of {last}")
    return counted(count, "step")


def _base_of(
    found: list[Checkpoint], manifest: Manifest | None, base: str | None
) -> Iterator[Check]:
    frozen = found[-1].contents.base if found else {}
    if manifest and manifest.base:
        source = Source(base) if base else manifest.base.source
        yield _checked("base", partial(_recorded_base, manifest.base, source))
    elif frozen and base:
        yield _checked("base", partial(_fingerprinted_base, found[-1], Source(base)))
    elif frozen:
        yield Check("note", "base", "not checked. Name it with --base")
    elif base:
        yield Check("note", "base", "there is none to check")


def _recorded_base(recorded: BaseFingerprint, source: Source) -> str:
    recorded.require(source, "it")
    return f"{source.name}, {counted(len(recorded.tensors), 'digest')}"


def _fingerprinted_base(checkpoint: Checkpoint, source: Source) -> str:
    """Adapters and wrappers change the names, so only the numbers are looked for."""
    present, frozen = set(BaseFingerprint.of(source).tensors.values()), checkpoint.contents.base
    if absent := [name for name in frozen if frozen[name].digest not in present]:
        raise ContractError(
            f"{source.name} does not hold the values of:\n{indented_lines(absent)}".rstrip()
        )
    return f"{source.name}, {counted(len(frozen), 'frozen tensor')}"
