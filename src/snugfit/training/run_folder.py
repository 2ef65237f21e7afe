"""The folder that a job writes, which one command has at a time."""

import filecmp
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock

from snugfit import system
from snugfit.checkpoint import atomic_files, versioned_json
from snugfit.errors import CheckpointError, DamageError, UsageError
from snugfit.paths import (
    CHECKPOINTS,
    DETAILS_NAME,
    MANIFEST_NAME,
    QUANTIZED_BASE,
    SET_ASIDE,
    TEMPLATE,
    TENSORBOARD,
    has_run_layout,
)
from snugfit.training.metrics import LAYERS_NAME

_T = TypeVar("_T")

FORMAT = "snugfit run"
FORMAT_VERSION = 1

_LOCK, _STAGING = ".lock", ".saving"
# What a command that was killed at its very start may leave.
_LEFTOVERS = (_LOCK, _STAGING, ".run.json.partial")
_RECORDS = ("metrics.jsonl", LAYERS_NAME, DETAILS_NAME, f"{CHECKPOINTS}/{_LOCK}", "run.json")
_REPORT_MARK, _REPORT_HEAD_BYTES = b"default-src 'none'; script-src 'unsafe-inline';", 1024


def read_run(folder: Path) -> dict[str, Any] | None:
    """The contents of `run.json`, or None if that is missing, damaged or another program's."""
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return None
    if type(version := record.get("format_version")) is int and version > FORMAT_VERSION:
        raise CheckpointError(versioned_json.too_new(f"The run {folder}", version, FORMAT_VERSION))
    return record


def is_run(folder: Path) -> bool:
    return read_run(folder) is not None or has_run_layout(folder)


def check_out(folder: Path, resumable: bool) -> None:
    """Refuse, before any work is done, a folder that holds other things or cannot be written."""
    with atomic_files.writing(folder):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise UsageError(f"{existing} is a file, not a folder. Choose another --out.")
        if existing == folder and not (resumable and is_run(folder)):
            held = sorted(p.name for p in folder.iterdir() if not _is_harmless(p, resumable))
            if held:
                what = "a run" if is_run(folder) else f"other files, such as {held[0]}"
                raise UsageError(
                    f"{folder} already holds {what}, and is never overwritten. "
                    "Choose another --out."
                )
        system.nameless_file(existing).close()


def _is_harmless(path: Path, resumable: bool) -> bool:
    """Whether a command can start beside this path, and lose nothing of the user's."""
    if path.name.removeprefix(SET_ASIDE).rstrip("_") == QUANTIZED_BASE:
        return resumable
    if path.name == TENSORBOARD and path.is_dir():
        return resumable and all(own.name.startswith("events.out.") for own in path.iterdir())
    if path.name not in _LEFTOVERS or path.is_symlink():
        return False
    is_filled_lock = path.name == _LOCK and path.stat().st_size
    return path.is_dir() == (path.name == _STAGING) and not is_filled_lock


def check_report(path: Path) -> None:
    """Refuse to write a report over a file that is not an earlier one."""
    if not path.is_file():
        return
    with atomic_files.writing(path), path.open("rb") as file:
        head = file.read(_REPORT_HEAD_BYTES)
    if head and _REPORT_MARK not in head:
        raise UsageError(
            f"{path} is not a report of snugfit's, and is never overwritten. Move it, or give "
            "`snugfit report` another --out."
        )


@contextmanager
def holding(folder: Path, resumable: bool = True) -> Iterator["RunFolder"]:
    """The lock goes with the process, however that ends. A folder that is left empty is removed."""
    check_out(folder, resumable)
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    with atomic_files.writing(folder):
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
        # Windows cannot remove the file until it is released, and `filelock` then does so.
        with suppress(OSError):
            if not (resumable and is_run(folder)):
                (folder / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


class RunFolder:
    """Make this before the command writes, because it notes which files were there already."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / CHECKPOINTS
        names = (*_RECORDS, TEMPLATE, CHECKPOINTS)
        self._absent = {name for name in names if not os.path.lexists(path / name)}

    def is_held(self) -> bool:
        return (self.path / _LOCK).exists()

    def has_result(self) -> bool:
        return any(self.path.glob("*model.safetensors"))

    def has_trained(self) -> bool:
        return self.has_result() or any(self.checkpoints.glob("step-*"))

    def describe(self, record: Mapping[str, Any]) -> None:
        whole = {"format": FORMAT, "format_version": FORMAT_VERSION, **record}
        text = json.dumps(whole, indent=2, default=str) + "\n"
        with atomic_files.writing(self.path):
            atomic_files.write_whole(self.path / "run.json", text.encode())
            system.flush(self.path.absolute().parent)

    def publish(
        self, write: Callable[[Path], _T], inside: str = "", say: Callable[[str], None] = print
    ) -> _T:
        """`write` fills a hidden folder with a result, which is then moved to its place.

        It replaces an earlier result. Whatever else is in its way is renamed, and `say` is told.
        """
        staging, folder = self.path / _STAGING, self.path / inside
        shutil.rmtree(staging, ignore_errors=True)
        remark = "The checkpoints are whole. " if self.checkpoints.exists() else ""
        try:
            with atomic_files.writing(self.path, remark):
                staging.mkdir()
                written = write(staging)
                for path in self._in_the_way(staging, inside):
                    kept = atomic_files.set_aside(path)
                    say(f"Warning: {path} was in the way, and is now {kept}.")
                if folder.exists():
                    _move_result(staging, folder)
                else:
                    system.move(staging, folder)
                    system.flush(self.path)
                return written
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _in_the_way(self, staging: Path, inside: str) -> list[Path]:
        folder = self.path / inside
        if inside and os.path.lexists(folder):
            # Other runs may have been trained on a base, so it is never changed.
            is_kept_whole = inside == QUANTIZED_BASE or folder.is_symlink()
            if is_kept_whole or not folder.is_dir():
                return [folder]
        listed, found = _listed_files(folder), []
        for name in _files_in(staging):
            path = folder / name
            # A kill can leave a run's weights with no manifest.
            is_own = name.name == MANIFEST_NAME or (
                name.suffix == ".safetensors" and is_run(folder)
            )
            if is_own or not os.path.lexists(path) or _is_as_listed(folder, name, listed):
                continue
            if not (path.is_file() and filecmp.cmp(path, staging / name, shallow=False)):
                found.append(path)
        return found

    def discard(self) -> None:
        """Take back what this command wrote of a run that has nothing to resume from.

        A quantized base stays, for the next command can use it.
        """
        if TEMPLATE in self._absent:
            _remove_result(self.path / TEMPLATE)
        for name in filter(self._absent.__contains__, _RECORDS):
            with suppress(OSError):
                (self.path / name).unlink()
        if CHECKPOINTS in self._absent:
            with suppress(OSError):
                self.checkpoints.rmdir()


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]


def _listed_files(folder: Path) -> Mapping[str, Mapping[str, Any]]:
    # It imports PyTorch, which checking --out must not wait for.
    from snugfit.models.manifests import read_manifest

    with suppress(DamageError):
        if manifest := read_manifest(folder):
            return manifest.files
    return {}


def _is_as_listed(folder: Path, name: Path, listed: Mapping[str, Mapping[str, Any]]) -> bool:
    with suppress(DamageError, KeyError):
        versioned_json.check_file(folder / name, listed[name.as_posix()])
        return True
    return False


def _remove_result(folder: Path) -> None:
    """Removes only the files that its manifest lists, and the folders that this empties."""
    if names := list(_listed_files(folder)):
        for path in (folder / name for name in (*names, MANIFEST_NAME)):
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()


def _move_result(staging: Path, folder: Path) -> None:
    """The configuration marks a model as present, and the manifest as whole, so they come last."""
    (folder / MANIFEST_NAME).unlink(missing_ok=True)
    files = _files_in(staging)
    files.sort(key=lambda p: (p.name == MANIFEST_NAME, p.name.endswith("config.json")))
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        system.move(staging / name, folder / name)
    system.flush(folder)
