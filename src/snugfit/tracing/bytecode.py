"""Tells whose code a function is, and reads from its bytecode the names that it can use."""

import dis
import functools
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_OWN_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARY_FOLDERS = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    # As after `pip install --user`, or in an environment that shares the system's packages.
    *(folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")),
    # It may be anywhere, as after `pip install --target`, and following its code would not end.
    f"{Path(torch.__file__).parent}{os.sep}",
    _OWN_FOLDER,
)
CallSite = tuple[tuple[types.CodeType, int], ...]

# The modules of these read nothing but their own state and their arguments.
_AUDITED = ("torch", "transformers", "peft", "accelerate", "kernels", "snugfit")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=4096)
def mentioned_names(code: types.CodeType) -> frozenset[str]:
    """The attributes and globals that the code names, and its strings, which `getattr` may take."""
    return frozenset(
        name
        for part in _nested(code)
        for name in (*part.co_names, *part.co_consts)
        if isinstance(name, str)
    )


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    return frozenset(
        instruction.argval
        for part in _nested(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    )


def is_users_file(path: str) -> bool:
    return not path.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def users_call_site(frame: types.FrameType | None) -> CallSite:
    """The user's lines that lead to the frame, from where snugfit last called them."""
    lines = []
    while frame and not frame.f_code.co_filename.startswith(_OWN_FOLDER):
        if is_users_file(frame.f_code.co_filename):
            lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def is_users(item: types.FunctionType | types.ModuleType | type) -> bool:
    """Whether the item is the user's own code, and not part of an installed library."""
    if isinstance(item, types.FunctionType):
        return is_users_file(item.__code__.co_filename)
    module = sys.modules.get(item.__module__) if isinstance(item, type) else item
    if module is None or module.__name__ == "__main__":
        return True
    return not (vars(module).get("__file__") or _LIBRARY_FOLDERS[0]).startswith(_LIBRARY_FOLDERS)


def is_cached_function(item: Any) -> bool:
    """Whether it is one of the user's functions under `functools.lru_cache`."""
    is_cache = type(item) is type(mentioned_names)
    return (
        is_cache and isinstance(item.__wrapped__, types.FunctionType) and is_users(item.__wrapped__)
    )


def is_audited(item: Any) -> bool:
    """Whether a class, a function or an object belongs to a library whose behaviour is known."""
    while isinstance(item, functools.partial | types.MethodType):
        item = item.func if isinstance(item, functools.partial) else item.__func__
    name = (item if isinstance(item, type) else type(item)).__module__
    if isinstance(item, types.FunctionType):
        # Its `__module__` may be that of a function that it wraps.
        name = item.__globals__.get("__name__", "")
    # The integrations only call a trainer's code.
    return _is_audited_module(name) and not str(name).startswith("snugfit.integrations")


def is_audited_frame(frame: types.FrameType) -> bool:
    return _is_audited_module(frame.f_globals.get("__name__"))


@functools.cache
def _is_audited_module(name: str | None) -> bool:
    """A user's file may have a library's name, and a library may be the user's edited copy."""
    package = (name or "").partition(".")[0]
    if package not in _AUDITED and package not in sys.stdlib_module_names:
        return False
    return package not in sys.modules or not is_users(sys.modules[package])


def methods_of(cls: type) -> Iterator[tuple[str, types.FunctionType]]:
    """A class's methods and properties that are written in Python, overridden ones included."""
    for base in cls.__mro__:
        for name, member in vars(base).items():
            function: Any = member.fget if isinstance(member, property) else member
            if isinstance(function, staticmethod | classmethod):
                function = function.__func__
            if isinstance(function, types.FunctionType):
                yield name, function


def names_reached(cls: type, *methods: str) -> set[str]:
    """The names in these methods, and in the methods of the same class that they call."""
    codes = [(name, inspect.unwrap(function).__code__) for name, function in methods_of(cls)]
    found, called = set(methods), set(methods)
    while fresh := [code for name, code in codes if name in called]:
        codes = [pair for pair in codes if pair[0] not in called]
        found.update(*map(mentioned_names, fresh))
        called.update(name for code in fresh for part in _nested(code) for name in part.co_names)
    return found
