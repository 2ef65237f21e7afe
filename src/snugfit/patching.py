"""Replaces a module's globals, an object's attributes or a class's methods for a while."""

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


@contextmanager
def method_replaced(owner: type, name: str, stand_in: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def attribute_replaced(item: object, name: str, stand_in: Any) -> Iterator[None]:
    """For one object, whether the attribute is its own or its class's."""
    table = vars(item)
    own = {name: table[name]} if name in table else {}
    table[name] = stand_in
    try:
        yield
    finally:
        del table[name]
        table.update(own)
