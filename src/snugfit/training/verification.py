"""Checks a run, a checkpoint, an export or a model, reading every byte and changing none."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from snugfit.checkpoint import series, stored
from snugfit.checkpoint.stored import Checkpoint
from snugfit.errors import ContractError, DamageError, SnugfitError, UsageError
from snugfit.folders import ADAPTER_NAME, CHECKPOINTS, QUANTIZED_BASE, SEAL_NAME, TEMPLATE
from snugfit.models import seals, sources
from snugfit.models.references import quantized_base
from snugfit.models.seals import Base, Seal
from snugfit.models.sources import Source
from snugfit.sizes import counted
from snugfit.training.metrics import MetricsFile
from snugfit.training.run_folder import is_run, read_run
from snugfit.weights.fingerprints import listed
from snugfit.weights.tensor_files import open_tensors


class Finding(NamedTuple):
    """`verdict` is ok, note or damaged."""

    verdict: str
    what: str
    detail: str


def verify(path: Path, base: str | None) -> Iterator[Finding]:
    """`base` names the base where it has moved, or where nothing records it."""
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give the folder of a run, a checkpoint or a model.")
    if is_run(path):
        yield from _run(path, base)
    elif any((path / name).exists() for name in (stored.RECORD_NAME, stored.WEIGHTS, stored.STATE)):
        found: list[Checkpoint] = []
        yield _checked("checkpoint", partial(_checkpoint, partial(stored.read, path), found))
        yield from _base_of(found, _seal_or_none(path.resolve().parents[1] / TEMPLATE), base)
    elif series.entries(path) or series.interrupted(path):
        found = []
        yield from _series(path, found)
        yield from _base_of(found, _seal_or_none(path.resolve().parent / TEMPLATE), base)
    elif (path / SEAL_NAME).exists():
        yield _checked("files", partial(_sealed, path))
        yield from _base_of([], _seal_or_none(path), base)
    elif any((path / name).exists() for name in ("config.json", ADAPTER_NAME)):
        yield _checked("weights", partial(_unsealed, path))
        yield Finding("note", "checksums", "none were recorded, so changed numbers cannot be seen")
        if (path / ADAPTER_NAME).exists():
            yield Finding("note", "base", "not checked, for the adapter has no fingerprint of it")
    else:
        raise UsageError(f"{path} holds no run, checkpoint or model. Check the path.")


def _checked(what: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", what, check())
    except SnugfitError as error:
        return Finding("damaged", what, str(error))


def _run(run: Path, base: str | None) -> Iterator[Finding]:
    found: list[Checkpoint] = []
    if read_run(run) is None:
        yield Finding("damaged", "run.json", "it cannot be read. Resuming writes it again")
    template, result = _seal_or_none(run / TEMPLATE), _seal_or_none(run)
    if (run / TEMPLATE).exists() or series.entries(run / CHECKPOINTS):
        yield _checked(TEMPLATE, partial(_sealed, run / TEMPLATE))
    yield from _series(run / CHECKPOINTS, found)
    last = max((checkpoint.contents.step for checkpoint in found), default=0)
    if not series.entries(run / CHECKPOINTS):
        yield Finding("note", CHECKPOINTS, "there are none, so the run cannot be resumed")
    yield _checked("metrics.jsonl", partial(_metrics, run, last))
    if (run / SEAL_NAME).exists():
        yield _checked("result", partial(_sealed, run))
        if result and (result.step or 0) < last:
            yield Finding("note", "result", f"it is older than step {last}, which snugfit uses")
    elif any(run.glob("*model.safetensors")):
        yield _checked("result", partial(_unsealed, run))
        yield Finding("note", "result", "it has no checksums")
    seal, own = template or result, run / QUANTIZED_BASE
    used = quantized_base(run, seal.base) if seal and seal.base else None
    # One that the run was not trained on is no part of it.
    if own.exists() and (seal is None or used == Source(str(own.resolve()))):
        yield _checked(QUANTIZED_BASE, partial(_sealed, own))
        base = base or str(own)
    yield from _base_of(found, seal, base)


def _series(directory: Path, found: list[Checkpoint]) -> Iterator[Finding]:
    for entry in series.entries(directory):
        yield _checked(
            entry.path.name, partial(_checkpoint, partial(series.read_entry, entry), found)
        )
    for path in series.interrupted(directory):
        yield Finding("note", path.name, "a save that is unfinished, and is never used")


def _checkpoint(read: Callable[[], Checkpoint], found: list[Checkpoint]) -> str:
    found.append(read())
    contents = found[-1].contents
    loss = "" if contents.loss is None else f", evaluation loss {contents.loss:.4f}"
    return (
        f"step {contents.step}, {counted(contents.contract.numel(), 'trainable parameter')}{loss}"
    )


def _seal_or_none(folder: Path) -> Seal | None:
    """Its damage is reported where its files are checked."""
    try:
        return seals.read_seal(folder)
    except SnugfitError:
        return None


def _sealed(folder: Path) -> str:
    if (seal := seals.read_seal(folder)) is None:
        raise DamageError(f"{folder / SEAL_NAME} is missing")
    if damage := seals.damage_in(folder, seal).values():
        raise DamageError("; ".join(damage))
    return ("" if seal.step is None else f"step {seal.step}, ") + counted(len(seal.files), "file")


def _unsealed(folder: Path) -> str:
    source = Source(str(folder))
    paths = sorted(folder.glob("adapter_model.safetensors"))
    if not paths and sources.adapter_base(source) is None:
        sources.load_config(source)
        paths = sources.weight_files(source, fetch=True)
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


def _base_of(found: list[Checkpoint], seal: Seal | None, base: str | None) -> Iterator[Finding]:
    frozen = found[-1].contents.base if found else {}
    if seal and seal.base:
        source = Source(base) if base else seal.base.source
        yield _checked("base", partial(_recorded_base, seal.base, source))
    elif frozen and base:
        yield _checked("base", partial(_fingerprinted_base, found[-1], Source(base)))
    elif frozen:
        yield Finding("note", "base", "not checked. Name it with --base")
    elif base:
        yield Finding("note", "base", "there is none to check")


def _recorded_base(recorded: Base, source: Source) -> str:
    recorded.require(source, "it")
    return f"{source.name}, {counted(len(recorded.tensors), 'digest')}"


def _fingerprinted_base(checkpoint: Checkpoint, source: Source) -> str:
    """Adapters and wrappers change the names, so only the numbers are looked for."""
    present, frozen = set(Base.of(source).tensors.values()), checkpoint.contents.base
    if absent := [name for name in frozen if frozen[name].digest not in present]:
        raise ContractError(
            f"{source.name} does not hold the values of:\n{listed(absent)}".rstrip()
        )
    return f"{source.name}, {counted(len(frozen), 'frozen tensor')}"
