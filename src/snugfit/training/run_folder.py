"""The folder that a job writes, which one command has at a time."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock

from snugfit.checkpoint import records
from snugfit.errors import CheckpointError, UsageError
from snugfit.folders import (
    CHECKPOINTS,
    DETAILS_NAME,
    QUANTIZED_BASE,
    SEAL_NAME,
    TEMPLATE,
    has_run_layout,
)
from snugfit.training.metrics import LAYERS_NAME

_T = TypeVar("_T")

FORMAT = "snugfit run"
FORMAT_VERSION = 1

_LOCK, _STAGING = ".lock", ".saving"
# What a command that was killed at its very start may leave.
_LEFTOVERS = (_LOCK, _STAGING, ".run.json.partial")


def read_run(folder: Path) -> dict[str, Any] | None:
    """The contents of `run.json`, or None if that is missing, damaged or another program's."""
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return None
    if type(version := record.get("format_version")) is int and version > FORMAT_VERSION:
        raise CheckpointError(records.too_new(f"The run {folder}", version, FORMAT_VERSION))
    return record


def is_run(folder: Path) -> bool:
    return read_run(folder) is not None or has_run_layout(folder)


def check_out(folder: Path, resumable: bool) -> None:
    """Refuse, before any work is done, a folder that holds other things or cannot be written."""
    with records.writing(folder):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise UsageError(f"{existing} is a file, not a folder. Choose another --out.")
        if existing == folder and not (resumable and is_run(folder)):
            harmless = (*_LEFTOVERS, *[QUANTIZED_BASE] * resumable)
            held = sorted(path.name for path in folder.iterdir() if path.name not in harmless)
            if held:
                what = "a run" if is_run(folder) else f"other files, such as {held[0]}"
                raise UsageError(
                    f"{folder} already holds {what}, and is never overwritten. "
                    "Choose another --out."
                )
        tempfile.TemporaryFile(dir=existing).close()


@contextmanager
def holding(folder: Path, resumable: bool = True) -> Iterator["RunFolder"]:
    """The lock goes with the process, however that ends. A folder that is left empty is removed."""
    check_out(folder, resumable)
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    with records.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"Another snugfit command is writing to {folder}. Wait for it to end, or choose "
                "another --out."
            ) from None
    try:
        yield RunFolder(folder)
    finally:
        with suppress(OSError):
            if [path.name for path in folder.iterdir()] == [_LOCK]:
                (folder / _LOCK).unlink()
                for path in made:
                    path.rmdir()
            elif not resumable:
                (folder / _LOCK).unlink()
        lock.release()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / CHECKPOINTS

    def is_held(self) -> bool:
        return (self.path / _LOCK).exists()

    def has_result(self) -> bool:
        return any(self.path.glob("*model.safetensors"))

    def has_trained(self) -> bool:
        return self.has_result() or any(self.checkpoints.glob("step-*"))

    def describe(self, record: Mapping[str, Any]) -> None:
        whole = {"format": FORMAT, "format_version": FORMAT_VERSION, **record}
        text = json.dumps(whole, indent=2, default=str) + "\n"
        with records.writing(self.path):
            records.write_whole(self.path / "run.json", text.encode())
            records.flush(self.path.absolute().parent)

    def publish(self, write: Callable[[Path], _T], inside: str = "") -> _T:
        """`write` fills a hidden folder with a result, which is then moved to its place."""
        staging = self.path / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            with records.writing(
                self.path, "The checkpoints are whole. " * self.checkpoints.exists()
            ):
                staging.mkdir()
                written = write(staging)
                _move_result(staging, self.path / inside)
                return written
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def discard(self) -> None:
        """Take back a run that has nothing to resume from."""
        for name in (TEMPLATE, QUANTIZED_BASE):
            shutil.rmtree(self.path / name, ignore_errors=True)
        with suppress(OSError):
            for name in ("metrics.jsonl", LAYERS_NAME, DETAILS_NAME, f"{CHECKPOINTS}/{_LOCK}"):
                (self.path / name).unlink(missing_ok=True)
            if self.checkpoints.exists():
                self.checkpoints.rmdir()
            (self.path / "run.json").unlink()


def _move_result(staging: Path, folder: Path) -> None:
    """The configuration marks a model as present, and the seal as whole, so they come last."""
    folder.mkdir(exist_ok=True)
    (folder / SEAL_NAME).unlink(missing_ok=True)
    files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    for name in sorted(files, key=lambda p: (p.name == SEAL_NAME, p.name.endswith("config.json"))):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    records.flush(folder)
