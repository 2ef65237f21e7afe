"""Declares an option once, as a dataclass field. Its flag, help and checks follow from that."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, NamedTuple

from snugfit.errors import UsageError


class Section(StrEnum):
    """The headings in a command's help."""

    MACHINE = "Memory and machine"
    MODEL = "Model"
    METHOD = "What is trained"
    DATA = "Data"
    CHAT = "Conversations"
    OPTIMIZATION = "Optimization"
    SAVING = "Evaluation and saving"


class Range(NamedTuple):
    description: str
    contains: Callable[[float], bool]


POSITIVE = Range("above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda x: 0 <= x < math.inf)
SHARE = Range("at least 0 and below 1", lambda x: 0 <= x < 1)
LENGTH = Range("at least 2", lambda x: x >= 2)
SEED = Range("from 0 to 2^63 - 1", lambda x: 0 <= x < 2**63)


@dataclass(frozen=True)
class Declaration:
    """All about an option but its name, its type and its default.

    Attributes:
        flags: Its flags, where they are not just its name.
        shown: Describes a default that depends on the job.
        split: Turns one use of the flag into items, for an option that is a tuple.
        repeats: Each use of the flag adds to that tuple. Otherwise the last use counts.
        by_task: Only the tasks that list the option accept it.
        fixed: A run cannot be resumed with another value.
        per_worker: Each of torchrun's workers may have its own value.
    """

    help: str
    section: Section | None = None
    flags: tuple[str, ...] = ()
    shown: object = None
    metavar: str | None = None
    range: Range | None = None
    split: Callable[[str], tuple[str, ...]] = lambda text: (text,)
    repeats: bool = False
    by_task: bool = False
    fixed: bool = False
    per_worker: bool = False


def option(default: Any, text: str, section: Section | None = None, **facts: Any) -> Any:
    return field(default=default, metadata={Declaration: Declaration(text, section, **facts)})


def declarations(kind: Any) -> Iterator[tuple[str, Any, Declaration]]:
    """The name, the default and the declaration of each option of a class or an instance."""
    return ((f.name, f.default, f.metadata[Declaration]) for f in fields(kind) if f.metadata)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_ranges(options: Any) -> None:
    for name, _, declared in declarations(options):
        given = getattr(options, name)
        if declared.range and given is not None and not declared.range.contains(given):
            raise UsageError(f"{flag_of(name)} must be {declared.range.description}, not {given}.")


def comma_separated(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def layer_names(text: str) -> tuple[str, ...]:
    return () if (names := comma_separated(text)) == ("all-linear",) else names
