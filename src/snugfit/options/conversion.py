"""Turns the values of a job file, or of keywords in Python, into those that the options hold."""

import json
import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from snugfit.errors import UsageError
from snugfit.options.declaration import Declaration, declarations
from snugfit.options.spellings import SWITCHES, VALUE_SYNONYMS

# How transformers says that these are not given.
_UNSET = {("steps", "-1"), ("report_to", "none"), ("report_to", "['none']")}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def converted(kind: Any, given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The values of those `given` that are options of this class. The others stay as they are."""
    types = {field.name: field.type for field in fields(kind)}
    found = dict(given)
    for name, default, declared in declarations(kind):
        if name not in given:
            continue
        if (value := given[name]) is None or (name, str(value)) in _UNSET:
            found[name] = default
        elif default == ():
            found[name] = _items(value, declared, f"{where}: {name}")
        else:
            found[name] = scalar(value, types[name], f"{where}: {name}")
    return found


def scalar(value: Any, annotation: Any, title: str) -> Any:
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = get_args(annotation) if is_union else [annotation]
    kind = next(kind for kind in kinds if kind is not NoneType)
    if get_origin(kind) is Literal:
        spelt = {choice.replace("_", "-"): choice for choice in get_args(kind)}
        if isinstance(value, str) and (
            choice := spelt.get(VALUE_SYNONYMS.get(value, value).replace("_", "-"))
        ):
            return str(choice)
        raise UsageError(
            f"{title} must be one of {', '.join(get_args(kind))}, not {_shown(value)}."
        )
    if kind is bool:
        if isinstance(value, bool | str) and str(value).lower() in SWITCHES:
            return SWITCHES[str(value).lower()]
    elif isinstance(value, str | numbers.Real | os.PathLike) and not isinstance(value, bool):
        with suppress(ValueError):
            text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
            return Path(text).expanduser() if kind is Path else kind(text)
    raise UsageError(f"{title} must be {_KINDS.get(kind, 'a path')}, not {_shown(value)}.")


def _items(value: Any, declared: Declaration, title: str) -> tuple[str, ...]:
    """A list's items are taken as they are, so they may hold commas."""
    if isinstance(value, Mapping) and declared.metavar == "NAME=VALUE":
        pairs = (
            (k, v if isinstance(v, str) else json.dumps(v, default=str)) for k, v in value.items()
        )
        return tuple(f"{name}={own}" for name, own in pairs)
    value = sorted(value, key=str) if isinstance(value, set | frozenset) else value
    if isinstance(value, list | tuple):
        return tuple(scalar(item, str, f"{title}'s items") for item in value)
    return declared.split(scalar(value, str, title))


def _shown(value: Any) -> str:
    return (
        repr(value)[:60] if isinstance(value, str | numbers.Real) else f"a {type(value).__name__}"
    )
