"""The Python state that a trace freezes, watched so that a change is never missed.

A snapshot covers every attribute of every module, the containers and plain objects that they
hold, and what the user's own functions can name: closures, globals and class attributes.
Comparing it across a trace finds side effects; comparing it before a step finds a stale trace.
"""

import copy
import functools
import logging
import operator
import random
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugfit.tracing.nests import CONSTANTS

_OBJECT_DEPTH = 3
_LARGEST_CONTAINER = 10_000
_LARGEST_ARRAY_BYTES = 2**20
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_UNWATCHED = (*CONSTANTS, torch.Tensor, types.ModuleType, logging.Logger, type)
_ABSENT = object()


@dataclass(frozen=True)
class _Probe:
    """One thing that can be read and written back."""

    path: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    same: Callable[[Any, Any], bool]
    saved: Any


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, CONSTANTS) and a == b)


def _contents(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _names_in(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return names


def _is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and not (
        function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
    )


def _methods(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    for base in cls.__mro__:
        for name, member in vars(base).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if _is_users(function):
                yield name, function


class PythonState:
    """A snapshot of all that can be reached from the named `roots`."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        # Most containers are empty tables of hooks, and checking those apart is far quicker.
        self._empty: list[Any] = []
        self._empty_paths: list[str] = []
        self._filled: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._probes: list[_Probe] = []
        self._seen: dict[object, object] = {}
        for path, root in roots.items():
            self._walk(root, path, _OBJECT_DEPTH, None)
        self._seen.clear()

    def first_change(self) -> str | None:
        """The path of something that differs from the snapshot, if anything does."""
        if any(self._empty):
            return next(p for p, c in zip(self._empty_paths, self._empty, strict=True) if c)
        for path, container, saved in self._filled:
            now = _contents(container)
            if len(now) != len(saved) or not (
                all(map(operator.is_, now, saved)) or all(map(_same, now, saved))
            ):
                return _name_change(path, container, saved)
        return next((p.path for p in self._probes if not p.same(p.read(), p.saved)), None)

    def tensors(self) -> Iterator[torch.Tensor]:
        held = (item for _, _, saved in self._filled for item in saved)
        for item in (*held, *(probe.saved for probe in self._probes)):
            for part in item if isinstance(item, tuple) else (item,):
                if isinstance(part, torch.Tensor):
                    yield part

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for _, container, saved in self._filled:
            container.clear()
            if isinstance(container, dict):
                for key, value in _as_dict(saved).items():
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(saved)
        for probe in self._probes:
            if not probe.same(probe.read(), probe.saved):
                probe.write(probe.saved)

    def _is_new(self, item: object, names: frozenset[str] | None = None) -> bool:
        key = (id(item), names)
        if key in self._seen:
            return False
        self._seen[key] = item
        return True

    def _probe(
        self,
        path: str,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        same: Callable[[Any, Any], bool] = _same,
    ) -> Any:
        self._probes.append(_Probe(path, read, write, same, read()))
        return self._probes[-1].saved

    def _walk(self, item: Any, path: str, depth: int, names: frozenset[str] | None) -> None:
        """`names` limits a plain object's attributes to those that the code at hand mentions."""
        if isinstance(item, _UNWATCHED):
            return
        if isinstance(item, torch.nn.Module):
            self._walk_module(item, path)
        elif isinstance(item, dict | list | set | deque | tuple):
            self._walk_container(item, path, depth, names)
        elif isinstance(item, functools.partial):
            self._walk((item.func, item.args, item.keywords), path, depth, names)
        elif isinstance(item, types.MethodType):
            self._walk(item.__func__, path, depth, None)
            if _is_users(item.__func__):
                self._walk(item.__self__, "self", depth, frozenset({item.__name__}))
        elif isinstance(item, types.FunctionType):
            self._walk_function(item)
        elif not self._watch_numbers(item, path) and depth and hasattr(item, "__dict__"):
            self._walk_object(item, path, depth - 1, names)

    def _walk_module(self, module: torch.nn.Module, path: str) -> None:
        if not self._is_new(module):
            return
        self._watch(vars(module), f"{path}.")
        for name, member in vars(module).items():
            if name in ("_modules", "_parameters", "_buffers"):
                self._watch(member, f"{path}.")
                for child_name, child in member.items():
                    self._walk(child, f"{path}.{child_name}", _OBJECT_DEPTH, None)
            else:
                self._walk(member, f"{path}.{name}", _OBJECT_DEPTH, None)
        self._walk_class(type(module))

    def _walk_class(self, cls: type) -> None:
        if not self._is_new(cls):
            return
        mentioned: set[str] = set()
        for name, function in _methods(cls):
            if name != "__init__":
                self._walk_function(function)
                mentioned |= _names_in(function.__code__)
        self._walk_attributes(cls, cls.__name__, frozenset(mentioned))

    def _walk_attributes(self, owner: Any, path: str, names: frozenset[str]) -> None:
        """The data that a class, or one of the user's Python modules, holds under `names`."""
        for name in names:
            held = None if name.startswith("__") else getattr(owner, name, None)
            if isinstance(held, (*CONSTANTS, dict, list, torch.Tensor)) and held is not None:
                self._watch_attribute(owner, name, path)
                self._walk(held, f"{path}.{name}", 1, names)

    def _watch_attribute(self, owner: Any, name: str, path: str) -> Any:
        return self._probe(
            f"{path}.{name}",
            lambda: getattr(owner, name, _ABSENT),
            lambda old: delattr(owner, name) if old is _ABSENT else setattr(owner, name, old),
        )

    def _watch(self, container: Any, path: str) -> None:
        if container:
            self._filled.append((path, container, _contents(container)))
        else:
            self._empty.append(container)
            self._empty_paths.append(path.rstrip("."))

    def _walk_container(
        self, container: Any, path: str, depth: int, names: frozenset[str] | None
    ) -> None:
        if not self._is_new(container):
            return
        if len(container) > _LARGEST_CONTAINER:
            self._probe(path, container.__len__, lambda _: None)
            return
        if not isinstance(container, tuple):
            self._watch(container, path)
        for key, child in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            if not isinstance(child, _UNWATCHED):
                self._walk(child, f"{path}[{key!r}]", depth, names)

    def _walk_function(self, function: types.FunctionType) -> None:
        if not _is_users(function) or not self._is_new(function):
            return
        names = frozenset(_names_in(function.__code__))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            read = functools.partial(_cell_contents, cell)
            held = self._probe(name, read, functools.partial(setattr, cell, "cell_contents"))
            self._walk(held, name, _OBJECT_DEPTH, names)
        scope = function.__globals__
        for name in names.intersection(function.__code__.co_names, scope):
            read = functools.partial(scope.get, name, _ABSENT)
            held = self._probe(name, read, functools.partial(scope.__setitem__, name))
            if isinstance(held, type) and held.__module__ == function.__module__:
                self._walk_attributes(held, name, names)
            elif isinstance(held, types.ModuleType):
                if not getattr(held, "__file__", _LIBRARY_FOLDERS[0]).startswith(_LIBRARY_FOLDERS):
                    self._walk_attributes(held, name, names.intersection(vars(held)))
            else:
                self._walk(held, name, _OBJECT_DEPTH, names)
        self._walk(function.__defaults__, function.__name__, _OBJECT_DEPTH, names)

    def _walk_object(self, item: Any, path: str, depth: int, names: frozenset[str] | None) -> None:
        if not self._is_new(item, names):
            return
        if names is None:
            self._watch(vars(item), f"{path}.")
            for name, member in vars(item).items():
                self._walk(member, f"{path}.{name}", depth, None)
            self._walk_class(type(item))
            return
        # A trainer's counters change every step; watch only what its reachable methods mention.
        methods = dict(reversed(list(_methods(type(item)))))
        mentioned = {*names, "__call__"}
        while reached := mentioned.intersection(methods):
            for name in reached:
                self._walk_function(methods[name])
                mentioned |= _names_in(methods.pop(name).__code__)
        for name in mentioned.intersection(vars(item)):
            held = self._watch_attribute(item, name, path)
            self._walk(held, f"{path}.{name}", depth, frozenset(mentioned))

    def _watch_numbers(self, item: Any, path: str) -> bool:
        """Watch an array or a generator of random numbers. False for anything else."""
        if isinstance(item, np.ndarray):
            if item.nbytes <= _LARGEST_ARRAY_BYTES:
                write = functools.partial(np.copyto, item)
                self._probe(path, item.copy, write, lambda a, b: a.tobytes() == b.tobytes())
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self._probe(path, item.getstate, item.setstate, operator.eq)
        elif isinstance(item, np.random.RandomState):
            self._probe(path, item.get_state, item.set_state, _same_numpy_state)
        elif isinstance(item, np.random.Generator):
            source = item.bit_generator
            write = functools.partial(setattr, source, "state")
            self._probe(path, lambda: copy.deepcopy(source.state), write, _same_numpy_state)
        else:
            return False
        return True


def _same_numpy_state(a: Any, b: Any) -> bool:
    with np.printoptions(threshold=10_000):
        return repr(a) == repr(b)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _as_dict(contents: tuple[Any, ...]) -> dict[Any, Any]:
    half = len(contents) // 2
    return dict(zip(contents[:half], contents[half:], strict=True))


def _name_change(path: str, container: Any, saved: tuple[Any, ...]) -> str:
    if isinstance(container, dict):
        before = _as_dict(saved)
        for key in {**before, **container}:
            if not _same(before.get(key, _ABSENT), container.get(key, _ABSENT)):
                return f"{path}{key}" if path.endswith(".") else f"{path}[{key!r}]"
    return path.rstrip(".")
