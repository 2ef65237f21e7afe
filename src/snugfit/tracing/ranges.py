"""Lets a loop over chunks, `range(0, n, 4096)`, depend on its number of turns and not on `n`.

Python's `range` takes a varying size as a fixed number, so the trace would hold for that size
alone. The built-in itself is left in place, for the tracer's own libraries use it heavily.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

_PASSED_OVER = sys.stdlib_module_names | {"torch", "sympy", "mpmath", "numpy", "snugfit"}


class _LikeRange(type):
    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, range)

    def __call__(cls, *bounds: Any) -> range:
        if len(bounds) != 3 or not isinstance(bounds[1], torch.SymInt):
            return range(*bounds)
        plain = range(bounds[0], 0, bounds[2])
        start, step = plain.start, plain.step
        distance = bounds[1] - start if step > 0 else start - bounds[1]
        turns = int((distance + abs(step) - 1) // abs(step)) if distance > 0 else 0
        return range(start, start + turns * step, step)


class _Range(metaclass=_LikeRange):
    """Gives real ranges."""


@contextmanager
def ranges_by_turns() -> Iterator[None]:
    """Inside, each module that may hold a model's code has that `range` among its globals."""
    # `vars` would load a lazy module.
    tables = [
        object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _PASSED_OVER
    ]
    for table in tables:
        table.setdefault("range", _Range)
    try:
        yield
    finally:
        for table in tables:
            if table.get("range") is _Range:
                del table["range"]
