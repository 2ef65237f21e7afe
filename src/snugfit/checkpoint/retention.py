"""Removes old checkpoints, once the ones that replace them are known to be undamaged.

A save reads at most about two checkpoints, a piece at a time, however many are kept.
"""

import shutil
import time
import warnings
from pathlib import Path

from snugfit import system
from snugfit.checkpoint import checkpoint_folder, save_load
from snugfit.checkpoint.atomic_files import set_aside
from snugfit.checkpoint.checkpoint_folder import CheckpointEntry
from snugfit.errors import CheckpointError, DamageError, SnugfitWarning
from snugfit.paths import FileStamp, stamp_of

_OWN_NAMES = (*save_load.FILE_NAMES, save_load.RECORD_NAME)
# File times are coarse, so a write soon after another may leave them as they were.
_TICK_NS, _SLOW_TICK_NS, _SECOND_NS = 20_000_000, 2_000_000_000, 1_000_000_000

_Stamp = dict[str, FileStamp]


class Pruner:
    """Keeps the last `keep` undamaged steps, and the undamaged one with the lowest loss."""

    def __init__(self, directory: Path, keep: int) -> None:
        self._directory, self._keep = directory, keep
        self._stamps: dict[CheckpointEntry, _Stamp] = {}

    def prune(self, saved: Path) -> None:
        """`saved` has just been written. Damaged checkpoints are set aside, with a warning."""
        listed = checkpoint_folder.entries(self._directory)
        if len(listed) == len({entry.step for entry in listed}) <= self._keep:
            return
        check = _IntegrityCheck(saved, self._stamps)
        latest: dict[int, CheckpointEntry] = {}
        for entry in reversed(listed):
            if len(latest) < self._keep and entry.step not in latest and check.is_whole(entry):
                latest[entry.step] = entry
        kept = set(latest.values())
        sound = [e for e in listed if latest.get(e.step, e) == e and e not in check.damage]
        ranked = [e for _, e in checkpoint_folder.by_loss(sound, check.note, CheckpointError)]
        for place, entry in enumerate(ranked):
            # A failing disk changes no file's time, so read the best before removing the next best.
            displaces = not kept.issuperset(ranked[place + 1 :])
            if check.is_whole(entry, trusts_times=not displaces):
                kept.add(entry)
                break
        self._stamps = {entry: stamp for entry, stamp in self._stamps.items() if entry in kept}
        lines = []
        for entry in listed:
            try:
                if entry not in {*kept, *check.damage, *check.unreadable}:
                    _remove(entry.path)
            except PermissionError as error:
                # On Windows, another program may have it open.
                lines.append(f"{entry.path} is kept for now: {error.strerror}.")
        lines += [
            f"{damage}. That checkpoint is now {set_aside(entry.path).name}, and is not "
            "counted among those that are kept."
            for entry, damage in check.damage.items()
        ]
        if lines:
            warnings.warn(" ".join(lines), SnugfitWarning, stacklevel=2)


class _IntegrityCheck:
    """Verifies checkpoints for one pruning. `stamps` date from when each was last verified."""

    def __init__(self, saved: Path, stamps: dict[CheckpointEntry, _Stamp]) -> None:
        self._whole, self._stamps = {saved}, stamps
        self.damage: dict[CheckpointEntry, str] = {}
        self.unreadable: set[CheckpointEntry] = set()

    def is_whole(self, entry: CheckpointEntry, trusts_times: bool = True) -> bool:
        stamp = _settled_stamps(entry.path)
        is_unchanged = stamp is not None and self._stamps.get(entry) == stamp
        if entry.path in self._whole or (trusts_times and is_unchanged):
            return True
        try:
            checkpoint_folder.read_entry(entry)
        except CheckpointError as error:
            self.note(entry, error)
            return False
        self._whole.add(entry.path)
        if stamp is not None:
            self._stamps[entry] = stamp
        return True

    def note(self, entry: CheckpointEntry, error: CheckpointError) -> None:
        if isinstance(error, DamageError):
            self.damage[entry] = str(error)
        else:
            # Another user's or a newer release's checkpoint is neither relied on nor removed.
            self.unreadable.add(entry)


def _settled_stamps(folder: Path) -> _Stamp | None:
    """Stamp the folder's files. Return None unless any later change is sure to alter the stamps."""
    try:
        paths = list(folder.iterdir())
    except OSError:
        return None
    stamps = {p.name: stamp for p in paths if (stamp := stamp_of(p, follow_symlinks=False))}
    changed_ns = max((max(s.modified_ns, s.changed_ns) for s in stamps.values()), default=0)
    tick_ns = _TICK_NS if changed_ns % _SECOND_NS else _SLOW_TICK_NS
    return stamps if len(stamps) == len(paths) and time.time_ns() - changed_ns >= tick_ns else None


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    elif any(path.name not in _OWN_NAMES for path in folder.iterdir()):
        # Files that the user has added are kept.
        for name in _OWN_NAMES:
            (folder / name).unlink(missing_ok=True)
    else:
        # A folder that is half removed must not look like a damaged checkpoint.
        system.move(folder, hidden := folder.with_name(checkpoint_folder.REMOVING + folder.name))
        shutil.rmtree(hidden, ignore_errors=True)
