"""Replaces a module's globals or an object's attributes for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def entries_replaced(table: dict[str, Any], stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """A name that the table lacks is left out."""
    saved = {name: table[name] for name in stand_ins if name in table}
    table.update({name: stand_ins[name] for name in saved})
    try:
        yield
    finally:
        table.update(saved)
