"""The Python state that a trace freezes, watched so that a change is not missed.

A snapshot covers every attribute of every module, and the containers and objects that they hold.
From the user's own functions it follows closures, globals and defaults. In the objects found that
way it watches the attributes that any reachable code mentions, so a trainer's step counter is
watched only if the loss might read it.

Comparing a snapshot across a trace finds side effects. Comparing it before a step finds that the
trace is stale.
"""

import copy
import functools
import inspect
import io
import logging
import operator
import random
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from snugfit.errors import CaptureError
from snugfit.sizes import MIB
from snugfit.tracing.code import global_names, is_users, mentioned_names, methods_of
from snugfit.tracing.nests import CONSTANTS


class Inert:
    """An object of snugfit's own that does nothing in a trace, so its state does not matter."""


_OBJECT_DEPTH = 4
_LARGEST_CONTAINER = 10_000
_LARGEST_ARRAY_BYTES = 64 * MIB
_UNWATCHED = (*CONSTANTS, torch.Tensor, logging.Logger, io.IOBase, Inert)
_ABSENT = object()

# Python or PyTorch calls these without the code naming them.
_IMPLICIT = frozenset(
    {"forward", "backward", "setup_context"}
    | {f"__{name}__" for name in ("call", "getitem", "getattr", "iter", "next", "len", "enter")}
    | {f"__{name}__" for name in ("bool", "int", "float", "mul", "rmul", "add", "radd")}
)


@dataclass(frozen=True)
class _Probe:
    """One thing that can be read and written back."""

    path: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    same: Callable[[Any, Any], bool]
    saved: Any


@dataclass
class _Holder:
    """An object, a class or a Python module, of which only mentioned names are watched."""

    item: Any
    path: str
    depth: int
    handled: set[str] = field(default_factory=set)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, CONSTANTS) and a == b)


def _contents(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


class PythonState:
    """A snapshot of all that can be reached from the named `roots`.

    PyTorch's `generators` are only listed, since a step moves them on as eager code does.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.generators: list[torch.Generator] = []
        # Most containers are empty tables of hooks, and checking those apart is far quicker.
        self._empty: list[Any] = []
        self._empty_paths: list[str] = []
        self._filled: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._probes: list[_Probe] = []
        self._seen: dict[int, object] = {}
        self._mentioned = set(_IMPLICIT)
        self._holders: list[_Holder] = []
        self._iterators: list[str] = []
        self._calls_next = False
        for path, root in roots.items():
            self._walk(root, path, _OBJECT_DEPTH, whole=False)
        while any([self._follow_mentions(holder) for holder in self._holders]):  # noqa: C419
            pass
        self._seen.clear()
        self._holders.clear()
        if self._calls_next and self._iterators:
            raise CaptureError(
                f"Cannot capture the step: it may take items from the iterator {self._iterators[0]}"
                ", and a graph would repeat the first. Take them outside, as part of the batch."
            )

    def first_change(self) -> str | None:
        """The path of something that differs from the snapshot, if anything does."""
        if any(self._empty):
            return next(p for p, c in zip(self._empty_paths, self._empty, strict=True) if c)
        for path, container, saved in self._filled:
            if not _unchanged(container, saved):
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
            if _unchanged(container, saved):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, value in _as_dict(saved).items():
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(saved)
        for probe in self._probes:
            if not probe.same(probe.read(), probe.saved):
                probe.write(probe.saved)

    def _probe(
        self,
        path: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] = lambda _: None,
        same: Callable[[Any, Any], bool] = _same,
    ) -> Any:
        self._probes.append(_Probe(path, read, write, same, read()))
        return self._probes[-1].saved

    def _watch(self, container: Any, path: str) -> None:
        if container:
            self._filled.append((path, container, _contents(container)))
        else:
            self._empty.append(container)
            self._empty_paths.append(path.rstrip("."))

    def _walk(self, item: Any, path: str, depth: int, whole: bool) -> None:
        """A plain object is watched `whole` if a module holds it, for library code may read it."""
        if isinstance(item, _UNWATCHED) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, torch.nn.Module):
            self._walk_module(item, path)
        elif isinstance(item, dict | list | set | deque | tuple):
            self._walk_container(item, path, depth, whole)
        elif isinstance(item, functools.partial):
            self._walk((item.func, item.args, item.keywords), path, depth, whole)
        elif isinstance(item, types.MethodType):
            self._mentioned.add(item.__name__)
            self._walk(item.__func__, path, depth, whole=False)
            self._walk(item.__self__, "self", depth, whole=False)
        elif isinstance(item, types.FunctionType):
            self._walk_function(item)
        elif isinstance(item, type | types.ModuleType):
            if is_users(item):
                self._holders.append(_Holder(item, item.__name__, _OBJECT_DEPTH - 1))
        elif not self._watch_numbers(item, path) and depth:
            if isinstance(item, Iterator):
                self._iterators.append(path)
            if whole and hasattr(item, "__dict__"):
                self._walk_attributes(item, path, depth - 1)
            self._holders.append(_Holder(item, path, depth - 1))

    def _walk_module(self, module: torch.nn.Module, path: str) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(
                f"Cannot capture the step: {path} is TorchScript, whose state cannot be watched. "
                "Use the module that it was made from."
            )
        for name in ("_modules", "_parameters", "_buffers"):
            members = vars(module)[name]
            self._seen[id(members)] = members
            self._watch(members, f"{path}.")
        for name, child in module.named_children():
            self._walk(child, f"{path}.{name}", _OBJECT_DEPTH, whole=True)
        self._walk_attributes(module, path, _OBJECT_DEPTH)
        self._walk(type(module), path, _OBJECT_DEPTH, whole=False)

    def _walk_attributes(self, item: Any, path: str, depth: int) -> None:
        self._watch(vars(item), f"{path}.")
        for name, member in vars(item).items():
            self._walk(member, f"{path}.{name}", depth, whole=True)

    def _walk_container(self, container: Any, path: str, depth: int, whole: bool) -> None:
        if len(container) > _LARGEST_CONTAINER:
            self._probe(path, container.__len__)
            return
        if not isinstance(container, tuple):
            self._watch(container, path)
        pairs = container.items() if isinstance(container, dict) else enumerate(container)
        for key, child in pairs:
            if not isinstance(child, _UNWATCHED):
                label = repr(key) if isinstance(key, CONSTANTS) else "..."
                self._walk(child, f"{path}[{label}]", depth, whole)

    def _walk_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_users(function):
            # A library's decorator holds the user's function in its closure.
            for name, cell in cells.items():
                if isinstance(held := _cell_contents(cell), types.FunctionType | types.MethodType):
                    self._walk(held, name, _OBJECT_DEPTH, whole=False)
            return
        self._mentioned |= mentioned_names(code)
        scope, used = function.__globals__, global_names(code)
        self._calls_next |= "next" in used
        places = {
            name: (
                functools.partial(scope.get, name, _ABSENT),
                functools.partial(scope.__setitem__, name),
            )
            for name in used.intersection(scope)
        }
        for name, cell in cells.items():
            places[name] = (
                functools.partial(_cell_contents, cell),
                functools.partial(setattr, cell, "cell_contents"),
            )
        for name, (read, write) in places.items():
            self._walk(self._probe(name, read, write), name, _OBJECT_DEPTH, whole=False)
        carried = (function.__defaults__, function.__kwdefaults__, vars(function))
        self._walk(carried, function.__name__, _OBJECT_DEPTH, whole=False)

    def _follow_mentions(self, holder: _Holder) -> bool:
        """Watch what has been mentioned since the last visit. False if nothing has."""
        fresh = self._mentioned - holder.handled
        holder.handled |= fresh
        item = holder.item
        for name, method in methods_of(item if isinstance(item, type) else type(item)):
            if name in fresh:
                self._walk(method, name, _OBJECT_DEPTH, whole=False)
                # A library's method, such as a scheduler's, says what it reads of its object.
                if not isinstance(item, type):
                    self._mentioned |= mentioned_names(method.__code__)
        for name in fresh.intersection(dir(item)):
            found = inspect.getattr_static(item, name, _ABSENT)
            if isinstance(found, types.MemberDescriptorType) and not isinstance(item, type):
                read = functools.partial(getattr, item, name, _ABSENT)
            elif name.startswith("__") or (
                hasattr(type(found), "__get__") and name not in getattr(item, "__dict__", ())
            ):
                continue
            else:
                read = functools.partial(inspect.getattr_static, item, name, _ABSENT)
            path = f"{holder.path}.{name}"
            held = self._probe(path, read, functools.partial(setattr, item, name))
            self._walk(held, path, holder.depth, whole=False)
        return bool(fresh)

    def _watch_numbers(self, item: Any, path: str) -> bool:
        """Watch an array or a generator of random numbers. False for anything else."""
        if isinstance(item, torch.Generator):
            self.generators.append(item)
        elif isinstance(item, np.ndarray):
            if item.nbytes <= _LARGEST_ARRAY_BYTES:
                self._probe(
                    path,
                    lambda: zlib.crc32(item.data if item.flags.c_contiguous else item.tobytes()),
                )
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


def _unchanged(container: Any, saved: tuple[Any, ...]) -> bool:
    now = _contents(container)
    return len(now) == len(saved) and (
        all(map(operator.is_, now, saved)) or all(map(_same, now, saved))
    )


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
