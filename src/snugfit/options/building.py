"""Makes a command's options from a job file and from what was given on top of it."""

import os
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar

from snugfit.errors import UsageError
from snugfit.options import spellings
from snugfit.options.conversion import converted, scalar
from snugfit.options.declaration import declarations
from snugfit.options.job_file import read_job_file

_T = TypeVar("_T")
_ARGUMENTS = {"model": str, "data": Path, "out": Path}


def options_for(
    kind: type[_T],
    given: Mapping[str, Any],
    where: str,
    config: str | os.PathLike[str] | None = None,
) -> _T:
    """`where` names the source of what was `given`, for messages. None stands for the default."""
    own = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    known = [*(name for name, _, _ in declarations(kind)), *(own.keys() & {*_ARGUMENTS, "inputs"})]
    named: dict[str, Any] = {}
    for name, value in given.items():
        if (key := spellings.required(name, known, where)) in named:
            raise UsageError(f"{where} is given {key!r} twice, once as {name!r}. Remove one.")
        named |= {} if value is None and key in _ARGUMENTS else {key: value}
    found = {}
    if config is not None:
        path = scalar(config, Path, f"{where}: config")
        found = _typed(kind, read_job_file(path, known, named), str(path))
    found |= _typed(kind, named, where)
    for name, field in own.items():
        if field.default is MISSING and name not in found:
            raise UsageError(f"No {name} is given. Give it as an argument, or in the job file.")
    if found.get("more_data") and "more_data" not in own:
        raise UsageError(f"{where} takes one data file. Give each in a call of its own.")
    return kind(**{name: value for name, value in found.items() if name in own})


def _typed(kind: Any, given: Mapping[str, Any], where: str) -> dict[str, Any]:
    found, declared = converted(kind, given, where), {name for name, _, _ in declarations(kind)}
    for name in (found.keys() & _ARGUMENTS.keys()) - declared:
        values = found[name] if name == "data" and isinstance(found[name], list) else [found[name]]
        first, *others = [scalar(v, _ARGUMENTS[name], f"{where}: {name}") for v in values or [None]]
        found |= {name: first} | ({"more_data": tuple(others)} if name == "data" else {})
    return found
