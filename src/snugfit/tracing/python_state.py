"""Finds the Python state that a step can reach, and takes a snapshot of it.

A snapshot covers every attribute of every module, and the containers and objects that they hold.
From the user's own functions it follows closures, globals and defaults. In the objects found that
way it covers the attributes that any reachable code mentions.

That cannot be complete for the user's code, so a snapshot guards a trace only where it is known to
be complete. Elsewhere a shadow run is the guard, and the snapshot serves to undo side effects.
"""

import csv
import functools
import gc
import inspect
import io
import types
from collections import deque
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit import private_torch
from snugfit.tracing.bytecode import (
    global_names,
    is_audited,
    is_cached_function,
    is_users,
    mentioned_names,
    methods_of,
    names_reached,
)
from snugfit.tracing.graph_breaks import Untraceable
from snugfit.tracing.log_file_rollback import note_file
from snugfit.tracing.pytree import CONSTANTS
from snugfit.tracing.tracked_places import ABSENT, LEAVES, OBJECT_DEPTH, TrackedPlaces
from snugfit.tracing.trackers import is_tracker


@dataclass(frozen=True)
class Named:
    """A library's large object, of which a snapshot covers only the attributes in `names`.

    In the library's objects inside it, the snapshot covers those names and any that their methods
    go on to use, except the `ignored`.
    """

    item: object
    path: str
    names: Set[str]
    ignored: Set[str] = frozenset()


_MOST_WALKED_ITEMS, _MOST_COPIED_ITEMS = 10_000, 1_000_000
_CSV_WRITER = type(csv.writer(io.StringIO()))
_BY_COMPUTED_NAME = frozenset({"getattr", "setattr", "vars", "__dict__"})
# Python or PyTorch calls these without the code naming them.
_IMPLICIT = frozenset(
    {"forward", "backward", "setup_context"}
    | {f"__{name}__" for name in ("call", "getitem", "getattr", "iter", "next", "len", "enter")}
    | {f"__{name}__" for name in ("bool", "int", "float", "mul", "rmul", "add", "radd")}
)


@dataclass
class _Holder:
    """An object, a class or a Python module, of which only mentioned names are tracked."""

    item: Any
    path: str
    depth: int
    only: Set[str] | None = None
    named: Named | None = None
    handled: set[str] = field(default_factory=set)
    is_whole: bool = False


class PythonState(TrackedPlaces):
    """A snapshot of all that can be reached from the named `roots`.

    `modules` has each module's path, by its id. For the modules whose ids are in `private`, only
    the attributes named there are followed, and those in `left_out` are not followed at all.
    `incomplete_roots` hold unaudited code, or more than a snapshot covers.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        private: Mapping[int, Set[str]] | None = None,
        left_out: Set[int] = frozenset(),
    ) -> None:
        self._roots, self._private, self._left_out = roots, private or {}, left_out
        self._take()

    def _take(self) -> None:
        self._clear()
        self.modules: dict[int, str] = {}
        self.incomplete_roots: set[str] = set()
        self._seen: dict[int, object] = {}
        self._mentioned = set(_IMPLICIT)
        self._holders: list[_Holder] = []
        self._iterators: list[str] = []
        self._calls_next = self._computes_names = False
        for path, root in self._roots.items():
            self._is_complete = True
            self._walk(root, path, OBJECT_DEPTH, whole=False)
            if not self._is_complete:
                self.incomplete_roots.add(path)
        while any([self._follow_mentions(holder) for holder in self._holders]):  # noqa: C419
            pass
        for holder in self._holders:
            self._walk_additions(holder)
        containers = (dict, list, set, deque, tuple)
        self._seen = {k: item for k, item in self._seen.items() if not isinstance(item, containers)}
        self._holders.clear()
        if self._calls_next and self._iterators:
            raise Untraceable(
                f"it may take items from the iterator {self._iterators[0]}",
                "Take them outside, as part of the batch",
                is_reversible=False,
            )

    def refresh(self) -> str | None:
        """Makes the snapshot current, and returns the path of a change, if there was one."""
        if (changed := self.first_change()) is None:
            return None
        # Only a new object needs a new walk.
        if not self._save_again():
            self._take()
        return changed

    def changed_modules(self) -> set[int]:
        """The ids of the innermost modules in which something has changed."""
        ids, found = {path: key for key, path in self.modules.items()}, set()
        for _, path in self.changes():
            while path and path not in ids:
                path = path.rpartition(".")[0]
            found |= {ids[path]} if path else set()
        return found

    def knows(self, item: object) -> bool:
        """Whether this object, which is no container, was there when the snapshot was taken."""
        return id(item) in self._seen

    def _walk(self, item: Any, path: str, depth: int, whole: bool) -> None:
        """Track an item. An object in a module is tracked `whole`, since a library may read it."""
        if isinstance(item, LEAVES) or id(item) in self._seen:
            if type(item) is io.TextIOWrapper:
                note_file(item)
            return
        self._seen[id(item)] = item
        self._is_complete &= isinstance(item, types.ModuleType) or is_audited(item)
        if isinstance(item, torch.nn.Module):
            if id(item) not in self._left_out:
                self._walk_module(item, path)
        elif isinstance(item, dict | list | set | deque | tuple):
            self._walk_container(item, path, depth, whole)
        elif isinstance(item, Named):
            self._seen[id(item.item)] = item.item
            self._holders.append(_Holder(item.item, item.path, OBJECT_DEPTH - 1, item.names, item))
        elif isinstance(item, functools.partial):
            self._walk((item.func, item.args, item.keywords), path, depth, whole)
        elif isinstance(item, types.MethodType):
            self._mentioned.add(item.__name__)
            self._walk(item.__func__, path, depth, whole=False)
            self._walk(item.__self__, "self", depth, whole=False)
        elif isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):
            self._calls_next |= item.__name__ in ("__next__", "send")
            self._walk(item.__self__, path, depth, whole)
        elif isinstance(item, _CSV_WRITER):
            # It has no attribute for its file.
            self._walk(tuple(gc.get_referents(item)), path, depth, whole)
        elif is_cached_function(item):
            self._is_complete = False
            self.track_cache(item, path)
            self._walk(item.__wrapped__, path, depth, whole)
        elif isinstance(item, types.FunctionType):
            self._walk_function(item)
        elif isinstance(item, type | types.ModuleType):
            if is_users(item):
                self._holders.append(_Holder(item, item.__name__, OBJECT_DEPTH - 1))
        elif not self.track_numbers(item, path):
            self._walk_object(item, path, depth, whole)

    def _walk_object(self, item: Any, path: str, depth: int, whole: bool) -> None:
        self._is_complete &= whole and depth > 0 and not isinstance(item, Iterator)
        if not depth or is_tracker(item):
            return
        if isinstance(item, Iterator):
            self._iterators.append(path)
        if whole and hasattr(item, "__dict__"):
            self._walk_attributes(item, path, depth - 1)
        # Only names that the code mentions lead on from the user's own objects, however far.
        self._holders.append(_Holder(item, path, depth - (whole or not _is_users_object(item))))

    def _walk_module(self, module: torch.nn.Module, path: str) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise Untraceable(
                f"{path} is TorchScript, whose state cannot be tracked",
                "Use the module that it was made from",
                is_reversible=False,
            )
        self.modules[id(module)] = path
        if id(module) in self._private and "__dict__" not in self._private[id(module)]:
            self._walk_private(module, path)
            return
        for name in ("_modules", "_parameters", "_buffers"):
            members = vars(module)[name]
            self._seen[id(members)] = members
            self.track_container(members, f"{path}.")
        for name, child in module.named_children():
            self._walk(child, f"{path}.{name}", OBJECT_DEPTH, whole=True)
        self._walk_attributes(module, path, OBJECT_DEPTH)
        self._walk(type(module), path, OBJECT_DEPTH, whole=False)

    def _walk_private(self, module: torch.nn.Module, path: str) -> None:
        children, names = private_torch.children(module), self._private[id(module)]
        for name, child in children.items():
            self._walk(child, f"{path}.{name}", OBJECT_DEPTH, whole=True)
        for name in names:
            for table in (vars(module), *private_torch.own_tensors(module)[:2]):
                held = self.track_entry(table, name, f"{path}.{name}")
                self._walk(held, f"{path}.{name}", OBJECT_DEPTH, whole=True)
        # The module's class is followed only for the members that are named.
        if is_users(type(module)):
            self._holders.append(_Holder(type(module), path, OBJECT_DEPTH - 1, only=names))

    def _walk_additions(self, holder: _Holder) -> None:
        """Track the attributes that code mentions, and that the object does not have yet."""
        if type(table := getattr(holder.item, "__dict__", None)) is not dict:
            return
        absent = self._mentioned.difference(table)

        def remove(_: object) -> None:
            for name in absent.intersection(table):
                del table[name]

        self.probe((id(table), ABSENT), holder.path, lambda: absent.isdisjoint(table), remove)

    def _walk_attributes(self, item: Any, path: str, depth: int) -> None:
        self.track_container(vars(item), f"{path}.")
        for name, member in vars(item).items():
            self._walk(member, f"{path}.{name}", depth, whole=True)

    def _walk_container(self, container: Any, path: str, depth: int, whole: bool) -> None:
        self._is_complete &= len(container) <= _MOST_WALKED_ITEMS
        if len(container) > _MOST_COPIED_ITEMS:
            self.track_length(container, path)
            return
        if not isinstance(container, tuple):
            self.track_container(container, path)
        if len(container) > _MOST_WALKED_ITEMS:
            return
        pairs = container.items() if isinstance(container, dict) else enumerate(container)
        for key, child in pairs:
            if not isinstance(child, LEAVES) or type(child) is io.TextIOWrapper:
                label = repr(key) if isinstance(key, CONSTANTS) else "..."
                self._walk(child, f"{path}[{label}]", depth, whole)

    def _walk_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_users(function):
            # A library's decorator holds the user's function in its closure.
            for name, cell in cells.items():
                if isinstance(held := _cell_contents(cell), types.FunctionType | types.MethodType):
                    self._walk(held, name, OBJECT_DEPTH, whole=False)
            return
        self._mentioned |= mentioned_names(code)
        scope, used = function.__globals__, global_names(code)
        self._calls_next |= "next" in used
        self._computes_names |= not _BY_COMPUTED_NAME.isdisjoint(mentioned_names(code))
        for name in used:
            self._walk(self.track_entry(scope, name, name), name, OBJECT_DEPTH, whole=False)
        for name, cell in cells.items():
            read = functools.partial(_cell_contents, cell)
            write = functools.partial(setattr, cell, "cell_contents")
            held = self.probe((id(cell), None), name, read, write)
            self._walk(held, name, OBJECT_DEPTH, whole=False)
        carried = (function.__defaults__, function.__kwdefaults__, vars(function))
        self._walk(carried, function.__name__, OBJECT_DEPTH, whole=False)

    def _follow_mentions(self, holder: _Holder) -> bool:
        """Track the names mentioned since the last visit, and return whether there were any."""
        item, fresh = holder.item, set(self._mentioned if holder.only is None else holder.only)
        is_open = self._computes_names and holder.only is None and _is_users_object(item)
        if is_open and type(table := getattr(item, "__dict__", None)) is dict:
            fresh.update(table)
            if not holder.is_whole:
                holder.is_whole = True
                self.track_container(table, f"{holder.path}.")
        fresh -= holder.handled
        holder.handled |= fresh
        for name, method in methods_of(item if isinstance(item, type) else type(item)):
            if name in fresh:
                self._walk(method, name, OBJECT_DEPTH, whole=False)
                # A library's method, such as a scheduler's, says what it reads of its object.
                if not isinstance(item, type) and holder.only is None:
                    self._mentioned |= mentioned_names(method.__code__)
        for name in fresh.intersection(dir(item)):
            found = inspect.getattr_static(item, name, ABSENT)
            if isinstance(found, types.MemberDescriptorType) and not isinstance(item, type):
                read = functools.partial(getattr, item, name, ABSENT)
            elif name.startswith("__") or (
                hasattr(type(found), "__get__") and name not in getattr(item, "__dict__", ())
            ):
                continue
            else:
                read = functools.partial(inspect.getattr_static, item, name, ABSENT)
            path = f"{holder.path}.{name}"
            table = getattr(item, "__dict__", None)
            key = (id(table if type(table) is dict else item), name)
            held = self.probe(key, path, read, functools.partial(setattr, item, name))
            count = len(self._holders)
            self._walk(held, path, holder.depth, whole=False)
            for inner in self._holders[count:]:
                if holder.named and inner.item is held and not is_users(type(held)):
                    inner.only = names_reached(type(held), *fresh) - holder.named.ignored
                    inner.named = holder.named
        return bool(fresh)


def _is_users_object(item: object) -> bool:
    return isinstance(item, types.SimpleNamespace) or is_users(type(item))


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT
