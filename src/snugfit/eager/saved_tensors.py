"""Holds what eager code saves for its backward pass: in memory while there is room, then in a file.

A storage leaves memory only once nothing else uses it. So it is written once, however many tensors
lie on it, and with the contents that eager PyTorch would read.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from snugfit import private_torch
from snugfit.devices.raw_bytes import bytes_in
from snugfit.eager.rollback import is_plain
from snugfit.eager.trial_limit import TrialLimit
from snugfit.sizes import KIB, MIB
from snugfit.weights.scratch import ScratchFile, space_for
from snugfit.weights.storage import FileBytes

_LEAST_SPILLED_BYTES = 16 * KIB
_FILE_BYTES = 64 * MIB

Folder = Callable[[], Path | None]
"""Gives the folder for a tape's files, if it may have any."""


class _Contents:
    """One storage's bytes, `held` in memory or `filed` in a scratch file, unless they are blank."""

    def __init__(self, held: torch.Tensor, run: object) -> None:
        self.held: torch.Tensor | None = held
        self.filed: FileBytes | None = None
        self.reloaded: Callable[[], torch.UntypedStorage | None] = lambda: None
        self.run, self.place, self.nbytes = run, held.device, held.nbytes


@dataclass(frozen=True, slots=True)
class _Saved:
    """A saved tensor. `alias` shares its version counter, and is empty if `contents` is set."""

    alias: torch.Tensor
    version: int
    contents: _Contents | None = None
    layout: tuple[int, torch.Size, tuple[int, ...]] | None = None


class SavedTensors:
    """The tape: autograd's saved tensors, which can leave memory only if there is a `folder`.

    `saved_bytes` counts all that could have left memory since `start`, whether or not it has.
    """

    def __init__(self, folder: Path | None, limit: TrialLimit | None = None) -> None:
        self.saved_bytes, self._limit = 0, limit
        self._folder, self._room_bytes, self._run = folder, 0, object()
        self._files: list[ScratchFile] = []
        self._used_bytes: list[int] = []
        self._in_use = weakref.WeakValueDictionary[int, _Contents]()

    def start(self, room_bytes: int) -> None:
        """Start a step, which reuses the files from their beginnings."""
        self.saved_bytes, self._room_bytes, self._run = 0, room_bytes, object()
        self._used_bytes = [0] * len(self._files)
        self._in_use.clear()

    def pack(self, tensor: torch.Tensor, is_own: bool) -> _Saved:
        """Save a tensor. `is_own` means that the eager code made it."""
        version = private_torch.version_of(tensor)
        if not is_plain(tensor):
            # With dispatch off, its alias would be a plain tensor with no memory.
            return _Saved(tensor, version)
        alias = tensor.detach()
        if not is_own or self._folder is None or tensor.is_conj() or tensor.is_neg():
            return _Saved(alias, version)
        storage = tensor.untyped_storage()
        if storage.nbytes() < _LEAST_SPILLED_BYTES:
            return _Saved(alias, version)
        if (contents := self._in_use.get(id(storage))) is None:
            self._in_use[id(storage)] = contents = _Contents(bytes_in(storage), self._run)
        alias.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        layout = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
        return _Saved(alias, version, contents, layout)

    def unpack(self, saved: _Saved) -> torch.Tensor:
        if private_torch.version_of(saved.alias) != saved.version:
            raise RuntimeError(
                "a tensor that the backward pass needs has been modified by an inplace operation"
            )
        if saved.contents is None or saved.layout is None:
            return saved.alias
        blank = torch.empty(0, dtype=saved.alias.dtype, device=saved.contents.place)
        return blank.set_(self._storage(saved.contents), *saved.layout)

    def sweep(self) -> None:
        """Keep or offload each storage that only the tape still holds."""
        for key, contents in list(self._in_use.items()):
            held = contents.held
            if held is None or private_torch.has_other_users(held):
                continue
            del self._in_use[key]
            self.saved_bytes += held.nbytes
            if held.nbytes <= self._room_bytes:
                self._room_bytes -= held.nbytes
            elif self._limit and self._limit.is_blank(held.untyped_storage()):
                contents.held = None
            else:
                contents.filed = self._allocate(held.nbytes)
                contents.filed.write(held)
                contents.held = None

    def _storage(self, contents: _Contents) -> torch.UntypedStorage:
        if contents.held is not None:
            return contents.held.untyped_storage()
        if contents.run is not self._run:
            raise RuntimeError("the backward pass reaches into an earlier step. Detach its tensors")
        if (storage := contents.reloaded()) is None:
            storage = self._reloaded(contents)
            contents.reloaded = weakref.ref(storage)
        return storage

    def _reloaded(self, contents: _Contents) -> torch.UntypedStorage:
        with private_torch.without_dispatch_modes():
            if limit := self._limit:
                has_room = limit.has_room("a saved tensor", contents.nbytes)
                if not (has_room and contents.filed):
                    return limit.blank(contents.nbytes)
            assert contents.filed is not None
            return contents.filed.read(contents.place).untyped_storage()

    def _allocate(self, nbytes: int) -> FileBytes:
        pairs = zip(self._files, self._used_bytes, strict=True)
        roomy = (n for n, (file, used) in enumerate(pairs) if used + nbytes <= file.nbytes)
        if (number := next(roomy, None)) is None:
            assert self._folder is not None
            number = len(self._files)
            self._files.append(ScratchFile(self._folder, max(nbytes, _FILE_BYTES)))
            self._used_bytes.append(0)
        offset = self._used_bytes[number]
        self._used_bytes[number] += space_for(nbytes)
        return FileBytes(self._files[number], offset, torch.uint8, (nbytes,))
