"""Removes old checkpoints, once those that take their place are known to be whole.

A save reads about two checkpoints at the most, a piece at a time, however many are kept.
"""

import shutil
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

from snugfit.checkpoint import checkpoint_folder, save_load
from snugfit.checkpoint.checkpoint_folder import CheckpointEntry
from snugfit.errors import CheckpointError, DamageError, SnugfitWarning
from snugfit.paths import set_aside

_OWN_NAMES = (*save_load.FILE_NAMES, save_load.RECORD_NAME)
# File times are coarse, so a write soon after another may leave them as they were.
_TICK_NS, _SLOW_TICK_NS, _SECOND_NS = 20_000_000, 2_000_000_000, 1_000_000_000

_Stamp = list[tuple[str, int, int, int, int]]


class Pruner:
    """The last `keep` whole steps stay, and so does the whole one with the lowest loss."""

    def __init__(self, directory: Path, keep: int) -> None:
        self._directory, self._keep = directory, keep
        self._stamps: dict[CheckpointEntry, _Stamp] = {}

    def prune(self, saved: Path) -> None:
        """`saved` has just been written. Damaged checkpoints are set aside, with a warning."""
        listed = checkpoint_folder.entries(self._directory)
        if len(listed) == len({entry.step for entry in listed}) <= self._keep:
            return
        survey = _Survey(saved, self._stamps)
        latest: dict[int, CheckpointEntry] = {}
        for entry in reversed(listed):
            if len(latest) < self._keep and entry.step not in latest and survey.is_whole(entry):
                latest[entry.step] = entry
        kept = set(latest.values())
        ranked = survey.by_loss([e for e in listed if latest.get(e.step, e) == e])
        for place, entry in enumerate(ranked):
            # A failing disk changes no file's time, and the next best cannot be had back.
            displaces = not kept.issuperset(ranked[place + 1 :])
            if survey.is_whole(entry, trusts_times=not displaces):
                kept.add(entry)
                break
        self._stamps = {entry: stamp for entry, stamp in self._stamps.items() if entry in kept}
        for entry in listed:
            if entry not in {*kept, *survey.damage, *survey.unreadable}:
                _remove(entry.path)
        lines = [
            f"{damage}. That checkpoint is now {set_aside(entry.path).name}, and is not "
            "counted among those that are kept."
            for entry, damage in survey.damage.items()
        ]
        if lines:
            warnings.warn(" ".join(lines), SnugfitWarning, stacklevel=2)


class _Survey:
    """What one pruning finds. `stamps` are the files' times and sizes when they were last whole."""

    def __init__(self, saved: Path, stamps: dict[CheckpointEntry, _Stamp]) -> None:
        self._whole, self._stamps = {saved}, stamps
        self.damage: dict[CheckpointEntry, str] = {}
        self.unreadable: set[CheckpointEntry] = set()

    def is_whole(self, entry: CheckpointEntry, trusts_times: bool = True) -> bool:
        stamp = _stamp_of(entry.path)
        is_unchanged = stamp is not None and self._stamps.get(entry) == stamp
        if entry.path in self._whole or (trusts_times and is_unchanged):
            return True
        try:
            checkpoint_folder.read_entry(entry)
        except CheckpointError as error:
            self._note(entry, error)
            return False
        self._whole.add(entry.path)
        if stamp is not None:
            self._stamps[entry] = stamp
        return True

    def by_loss(self, listed: Sequence[CheckpointEntry]) -> list[CheckpointEntry]:
        found = []
        for entry in listed:
            if entry not in self.damage:
                try:
                    found.append((save_load.read_contents(entry.path).loss, entry))
                except CheckpointError as error:
                    self._note(entry, error)
        return [entry for _, entry in sorted(pair for pair in found if pair[0] is not None)]

    def _note(self, entry: CheckpointEntry, error: CheckpointError) -> None:
        if isinstance(error, DamageError):
            self.damage[entry] = str(error)
        else:
            # Another user's, or a newer release's: it is neither relied on nor touched.
            self.unreadable.add(entry)


def _stamp_of(folder: Path) -> _Stamp | None:
    """None unless any later change is sure to show in it."""
    try:
        found = [(path.name, path.lstat()) for path in sorted(folder.iterdir())]
    except OSError:
        return None
    changed_ns = max((max(s.st_mtime_ns, s.st_ctime_ns) for _, s in found), default=0)
    if time.time_ns() - changed_ns < (_TICK_NS if changed_ns % _SECOND_NS else _SLOW_TICK_NS):
        return None
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif any(path.name not in _OWN_NAMES for path in folder.iterdir()):
        # What someone else put there stays where it is.
        for name in _OWN_NAMES:
            (folder / name).unlink(missing_ok=True)
    else:
        # A folder that is half removed must not look like a damaged checkpoint.
        shutil.rmtree(folder.rename(folder.with_name(checkpoint_folder.REMOVING + folder.name)))
