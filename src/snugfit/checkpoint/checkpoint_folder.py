"""Lists, finds and adds the checkpoints in a folder, where no partial one is ever visible.

A checkpoint is written under a hidden name, flushed, and then renamed. It is never changed: saving
a step again makes a second folder, and only then removes the first.
"""

import re
import shutil
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from snugfit import system
from snugfit.checkpoint import save_load
from snugfit.checkpoint.save_load import Checkpoint
from snugfit.errors import CheckpointError, DamageError, SnugfitWarning

_NAME = re.compile(r"step-(\d{6,})(?:\.(\d+))?")
_SAVING, REMOVING = ".saving-", ".removing-"
# The names of checkpoints from transformers' Trainer, Lightning and torch.save.
_FOREIGN = re.compile(r"(checkpoint|step)-\d+|.*\.(ckpt|pth?)")


class CheckpointEntry(NamedTuple):
    step: int
    repeat: int
    path: Path


def _paths_in(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise CheckpointError(
            f"Cannot look for checkpoints in {directory}: {error.strerror}. Check the path."
        ) from None


def entries(directory: Path) -> list[CheckpointEntry]:
    """List the checkpoints, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in _paths_in(directory))
    return sorted(
        CheckpointEntry(int(m[1]), int(m[2] or 0), path)
        for m, path in matches
        if m and _is_ours(path)
    )


def _is_ours(path: Path) -> bool:
    """A folder that holds only other files is not a checkpoint, and is never removed."""
    names = {held.name for held in _paths_in(path)} if path.is_dir() else {path.name}
    return not names or not names.isdisjoint((save_load.RECORD_NAME, *save_load.FILE_NAMES))


def interrupted(directory: Path) -> list[Path]:
    return [path for path in _paths_in(directory) if path.name.startswith(_SAVING)]


def by_loss(
    listed: Iterable[CheckpointEntry],
    on_error: Callable[[CheckpointEntry, CheckpointError], object] = lambda *_: None,
    tolerated: type[CheckpointError] = DamageError,
) -> list[tuple[float, CheckpointEntry]]:
    """Rank the checkpoints that have a loss, lowest first. `tolerated` errors go to `on_error`."""
    found = []
    for entry in listed:
        try:
            if (loss := save_load.read_contents(entry.path).loss) is not None:
                found.append((loss, entry))
        except tolerated as error:
            on_error(entry, error)
    return sorted(found)


def read_entry(entry: CheckpointEntry) -> Checkpoint:
    checkpoint = save_load.read(entry.path)
    if checkpoint.contents.step != entry.step:
        raise DamageError(f"{entry.path} holds step {checkpoint.contents.step}")
    return checkpoint


def best_undamaged(directory: Path, last_step: int) -> tuple[float, int] | None:
    """Return the lowest loss of an undamaged checkpoint up to `last_step`, and its step."""
    for loss, entry in by_loss(entry for entry in entries(directory) if entry.step <= last_step):
        with suppress(DamageError):
            read_entry(entry)
            return loss, entry.step
    return None


def find(directory: Path, step: int | str | None = None) -> Checkpoint | None:
    """Return the newest undamaged checkpoint, the "best" one, or the one of `step`.

    The result is None if no checkpoint was ever saved. Skipping a damaged one gives a warning.
    """
    listed, found, damage = entries(directory), None, list[str]()
    if not listed:
        _refuse_foreign(directory)
    if step == "best":
        ranked = by_loss(listed, lambda _, error: damage.append(str(error)))
        candidates = [entry for _, entry in ranked]
    else:
        candidates = [entry for entry in reversed(listed) if step in (None, entry.step)]
    if step is not None and not (candidates or damage):
        wanted = "that was saved with an evaluation loss" if step == "best" else f"of step {step}"
        steps = ", ".join(str(entry.step) for entry in listed) or "none"
        raise CheckpointError(f"{directory} has no checkpoint {wanted}. Its steps are: {steps}.")
    for entry in candidates:
        try:
            found = read_entry(entry)
            break
        except DamageError as error:
            damage.append(str(error))
    if damage and found is None:
        what = "Every checkpoint" if step is None else "The checkpoint that was asked for"
        raise CheckpointError(
            f"{what} in {directory} is damaged, so nothing was loaded:\n"
            + "".join(f"  {line}\n" for line in damage)
            + "Put the files back from a copy, or start again in another folder."
        )
    damage += [f"{path} is a save that never finished" for path in interrupted(directory)]
    if damage:
        outcome = f"Using step {found.contents.step}" if found else "There is no earlier one"
        warnings.warn(f"{'; '.join(damage)}. {outcome}.", SnugfitWarning, stacklevel=3)
    return found


def _refuse_foreign(directory: Path) -> None:
    names = [path.name for path in _paths_in(directory)]
    if save_load.RECORD_NAME in names:
        raise CheckpointError(
            f"{directory} is one checkpoint. Give the folder above it, and the step to restore."
        )
    if "checkpoints" in names and entries(directory / "checkpoints"):
        raise CheckpointError(f"The checkpoints are in {directory / 'checkpoints'}. Give that.")
    if foreign := next(filter(_FOREIGN.fullmatch, names), None):
        raise CheckpointError(
            f"{directory / foreign} is not a snugfit checkpoint, and cannot be restored. To start "
            "afresh, use another folder."
        )


def add(directory: Path, step: int, write: Callable[[Path], None]) -> Path:
    """Add a checkpoint atomically. `write` must fill the folder that it is given, and flush it."""
    for path in _paths_in(directory):
        if path.name.startswith((_SAVING, REMOVING)):
            shutil.rmtree(path, ignore_errors=True)
    matches = filter(None, (_NAME.fullmatch(path.name) for path in _paths_in(directory)))
    repeats = [int(match[2] or 0) + 1 for match in matches if int(match[1]) == step]
    name = f"step-{step:06d}" + (f".{max(repeats)}" if repeats else "")
    staging = directory / f"{_SAVING}{name}"
    staging.mkdir()
    try:
        write(staging)
        system.move(staging, directory / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    system.flush(directory)
    return directory / name
