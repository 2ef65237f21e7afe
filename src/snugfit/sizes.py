"""Parses and formats sizes in bytes, durations and counts."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from snugfit.errors import UsageError

KIB = 2**10
MIB = 2**20
GIB = 2**30
HUGE_PAGE_BYTES = 2 * MIB

Limit = int | Literal["min"]

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power}

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-zA-Z]*)\s*")
_EXAMPLES = "Write it like 768MiB, 1.5GiB, 2GB (decimal) or 2g (binary), or say min."


def parse_size(size: int | float | str) -> Limit:
    """Read a number of bytes, a size with a unit, or "min".

    >>> parse_size("1.5 GiB")
    1610612736
    """
    if isinstance(size, str) and size.strip().lower() == "min":
        return "min"
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, unit = match.groups()
        if unit.lower() not in _UNITS:
            raise UsageError(f"The size {size!r} has an unknown unit, {unit!r}. {_EXAMPLES}")
        nbytes = float(number) * _UNITS[unit.lower()]
    elif isinstance(size, int | float) and not isinstance(size, bool):
        nbytes = size
    else:
        raise UsageError(f"{size!r} is not a size. {_EXAMPLES}")
    if not 1 <= nbytes < math.inf:
        raise UsageError(f"A size must be at least one byte, and {size!r} is not. {_EXAMPLES}")
    return int(nbytes)


def parse_rate(rate: str) -> float:
    """Read a network's rate, as bytes a second.

    >>> parse_rate("100Mbit"), parse_rate("1 Gbps"), parse_rate("2MiB/s")
    (12500000.0, 125000000.0, 2097152.0)
    """
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kKmMgG]i?|)(bit|bps|b/s|bit/s|B/s|B)\s*", rate)
    if not match or not 0 < float(match[1]) < math.inf:
        raise UsageError(f"{rate!r} is not a rate. Write it like 100Mbit, 1Gbit or 50MB/s.")
    return float(match[1]) * _UNITS[f"{match[2].lower()}b"] / (1 if "B" in match[3] else 8)


def format_size(nbytes: int) -> str:
    """Write a size, rounded up so that it can be used as a budget."""
    if nbytes >= 100 * GIB:
        return f"{math.ceil(nbytes / GIB)} GiB"
    if nbytes >= 10 * MIB:
        return f"{math.ceil(nbytes / MIB)} MiB"
    if nbytes >= 10 * KIB:
        return f"{math.ceil(nbytes / KIB)} KiB"
    return f"{nbytes} B"


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1000:.2g} ms"


def format_wait(seconds: float) -> str:
    """A duration that is only an estimate."""
    return f"{max(seconds, 1):.0f} s" if seconds < 120 else format_duration(seconds)


def format_breakdown(parts: list[tuple[str, int]], remarks: Mapping[str, str] | None = None) -> str:
    """An indented table of the named sizes that are not zero, or that have a remark."""
    remarks = remarks or {}
    rows = [(name, format_size(nbytes)) for name, nbytes in parts if nbytes > 0 or name in remarks]
    width = max((len(name) for name, _ in rows), default=0)
    lines = (f"  {name:<{width}}  {size:>10}  {remarks.get(name, '')}" for name, size in rows)
    return "\n".join(map(str.rstrip, lines))


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Sequence[object]) -> str:
    """List the first five items, for a message."""
    return ", ".join(map(repr, items[:5])) + (", ..." if len(items) > 5 else "")


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple
