"""Saved copies of places in Python's state, so that a change to one can be found and undone."""

import array
import copy
import functools
import io
import logging
import operator
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from snugfit.sizes import MIB
from snugfit.tracing.pytree import CONSTANTS


class Inert:
    """An object of snugfit's own that does nothing in a trace, so its state does not matter."""


OBJECT_DEPTH = 4
LEAVES = (*CONSTANTS, torch.Tensor, logging.Logger, io.IOBase, Inert)
"""The kinds of item that lead to no further state."""

ABSENT = object()
_LARGEST_COPIED_BYTES, _LARGEST_ARRAY_BYTES = 16 * MIB, 64 * MIB

# A function such as `random.random` leads to these. Traces and steps follow them in any case.
_GLOBAL_GENERATORS = [cast(Any, draw).__self__ for draw in (random.random, np.random.random)]

Key = tuple[int, object]
"""Names one place in every snapshot: the id of what holds it, and its name there."""


@dataclass
class _Probe:
    """One piece of state, with its saved value and the ways to read it and write it back."""

    key: Key
    path: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    same: Callable[[Any, Any], bool]
    saved: Any


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, CONSTANTS) and a == b)


def _contents(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


class TrackedPlaces:
    """PyTorch's `generators` are only listed, since a step advances them as eager code does."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.generators: list[torch.Generator] = []
        self.arrays: list[Any] = []
        vars(self).pop("_keys", None)
        # Most containers are empty tables of hooks, and checking those apart is far quicker.
        self._empty: list[Any] = []
        self._empty_paths: list[str] = []
        self._filled: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._probes: list[_Probe] = []

    def changes(self) -> Iterator[tuple[Key, str]]:
        """Each place that differs from the snapshot, with its path."""
        if any(self._empty):
            for path, container in zip(self._empty_paths, self._empty, strict=True):
                yield from _differences(path, container, ()) if container else ()
        for path, container, saved in self._filled:
            if not _unchanged(container, saved):
                yield from _differences(path, container, saved)
        yield from ((p.key, p.path) for p in self._probes if not p.same(p.read(), p.saved))

    def first_change(self) -> str | None:
        return next((path for _, path in self.changes()), None)

    def _save_again(self) -> bool:
        """Saves each place's present contents. Returns False if any of them is a new object."""
        is_shallow = not any(self._empty)
        for number, (path, container, saved) in enumerate(self._filled):
            if not _unchanged(container, saved):
                self._filled[number] = path, container, (now := _contents(container))
                known = set(map(id, saved))
                is_shallow &= all(id(x) in known or isinstance(x, LEAVES) for x in now)
        for probe in self._probes:
            if not probe.same(found := probe.read(), probe.saved):
                is_shallow &= probe.same is not _same or isinstance(found, LEAVES)
                is_shallow &= probe.key[1] is not ABSENT
                probe.saved = found
        return is_shallow

    def covers(self, key: Key) -> bool:
        return key in self._keys or (key[0], None) in self._keys

    @functools.cached_property
    def _keys(self) -> set[Key]:
        containers = (*self._empty, *(container for _, container, _ in self._filled))
        return {(id(container), None) for container in containers} | {p.key for p in self._probes}

    def tensors(self) -> Iterator[torch.Tensor]:
        held = (item for _, _, saved in self._filled for item in saved)
        for item in (*held, *(probe.saved for probe in self._probes)):
            for part in item if isinstance(item, tuple) else (item,):
                if isinstance(part, torch.Tensor):
                    yield part

    def restore(self, holding: type | None = None) -> None:
        """Puts back all that has changed, or only the places now `holding` such an item."""

        def is_due(item: Any, depth: int = OBJECT_DEPTH) -> bool:
            if holding and depth and isinstance(item, dict | list | tuple | set | deque):
                return any(is_due(part, depth - 1) for part in _contents(item))
            return holding in (None, type(item))

        emptied = (("", container, ()) for container in self._empty if container)
        for _, container, saved in (*emptied, *self._filled):
            if _unchanged(container, saved):
                continue
            if isinstance(container, dict):
                entries = _as_dict(saved)
                if holding:
                    # An object's other attributes stay.
                    due = {
                        key
                        for key, item in container.items()
                        if item is not entries.get(key) and is_due(item)
                    }
                    entries = {
                        k: entries[k] if k in due else item
                        for k, item in container.items()
                        if k not in due or k in entries
                    }
                container.clear()
                for key, value in entries.items():
                    container[key] = value
            elif is_due(container):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)
        for probe in self._probes:
            if not probe.same(found := probe.read(), probe.saved) and is_due(found):
                probe.write(probe.saved)

    def probe(
        self,
        key: Key,
        path: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] = lambda _: None,
        same: Callable[[Any, Any], bool] = _same,
    ) -> Any:
        self._probes.append(_Probe(key, path, read, write, same, read()))
        return self._probes[-1].saved

    def track_cache(self, function: Any, path: str) -> None:
        """A trace may put fakes in a function's cache, which can only be emptied as a whole."""

        def empty(_: object) -> None:
            function.cache_clear()
            probe.saved = 0

        self.probe((id(function), None), path, lambda: function.cache_info().misses, empty)
        probe = self._probes[-1]

    def track_container(self, container: Any, path: str) -> None:
        if container:
            self._filled.append((path, container, _contents(container)))
        else:
            self._empty.append(container)
            self._empty_paths.append(path)

    def track_entry(self, table: dict[str, Any], name: str, path: str) -> Any:
        def write(item: Any) -> None:
            table[name] = item
            if item is ABSENT:
                del table[name]

        return self.probe((id(table), name), path, lambda: table.get(name, ABSENT), write)

    def track_length(self, container: Any, path: str) -> None:
        """Track only what is added to the end of a container that is too large to copy."""
        truncate = functools.partial(_truncate, container)
        self.probe((id(container), None), path, container.__len__, truncate)

    def track_numbers(self, item: Any, path: str) -> bool:
        """Track an array or a random generator. Return False for anything else."""
        probe = functools.partial(self.probe, (id(item), None), path)
        if any(item is generator for generator in _GLOBAL_GENERATORS):
            pass
        elif isinstance(item, torch.Generator):
            self.generators.append(item)
        elif isinstance(item, array.array | bytearray):
            probe(lambda: item[:], functools.partial(item.__setitem__, slice(None)), operator.eq)
        elif isinstance(item, np.ndarray):
            self.arrays.append(item)
            if item.nbytes <= _LARGEST_COPIED_BYTES and not item.dtype.hasobject:
                probe(item.tobytes, functools.partial(_refill, item))
            elif item.nbytes <= _LARGEST_ARRAY_BYTES:
                probe(lambda: zlib.crc32(item.data if item.flags.c_contiguous else item.tobytes()))
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            probe(item.getstate, item.setstate, operator.eq)
        elif isinstance(item, np.random.RandomState):
            probe(item.get_state, item.set_state, _same_numpy_state)
        elif isinstance(item, np.random.Generator):
            source = item.bit_generator
            write = functools.partial(setattr, source, "state")
            probe(lambda: copy.deepcopy(source.state), write, _same_numpy_state)
        else:
            return False
        return True


def _unchanged(container: Any, saved: tuple[Any, ...]) -> bool:
    now = (*container, *container.values()) if isinstance(container, dict) else container
    return len(now) == len(saved) and (
        all(map(operator.is_, now, saved)) or all(map(_same, now, saved))
    )


def _same_numpy_state(a: Any, b: Any) -> bool:
    with np.printoptions(threshold=10_000):
        return repr(a) == repr(b)


def _as_dict(contents: tuple[Any, ...]) -> dict[Any, Any]:
    half = len(contents) // 2
    return dict(zip(contents[:half], contents[half:], strict=True))


def _differences(path: str, container: Any, saved: tuple[Any, ...]) -> list[tuple[Key, str]]:
    found: list[tuple[Key, str]] = []
    if isinstance(container, dict):
        before = _as_dict(saved)
        found = [
            ((id(container), key), f"{path}{key}" if path.endswith(".") else f"{path}[{key!r}]")
            for key in {**before, **container}
            if not _same(before.get(key, ABSENT), container.get(key, ABSENT))
        ]
    return found or [((id(container), None), path.rstrip("."))]


def _truncate(container: Any, length: int) -> None:
    """Remove the items that were added at the end."""
    while len(container) > length and not isinstance(container, set):
        container.popitem() if isinstance(container, dict) else container.pop()


def _refill(target: Any, contents: bytes) -> None:
    target[...] = np.frombuffer(contents, target.dtype).reshape(target.shape)
