"""Makes a `SymInt` act as a plain `int` in a model's code, or else stops the trace.

PyTorch guards each comparison of a size, but not a use of its type, its text or its hash. Python's
`range` specialises a size, though a loop over chunks depends only on its number of turns. The
built-ins themselves are left in place, because the tracer's own libraries use them heavily.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from snugfit.tracing.graph_breaks import GraphBreak

_TRACERS = frozenset({"torch", "sympy", "mpmath", "numpy", "snugfit"})
_PASSED_OVER = sys.stdlib_module_names | _TRACERS
_EXAMPLES: dict[type, object] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_REFUSED = {
    (torch.SymInt, "__hash__"): "a size is used as a key",
    **{
        (kind, method): "a size is written as text"
        for kind in _EXAMPLES
        for method in ("__repr__", "__format__")
    },
}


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
    """Stands in for `range`. Calling it gives a real range."""


def _is_instance(item: object, kinds: Any) -> bool:
    kind = type(item)
    return isinstance(item, kinds) or (kind in _EXAMPLES and isinstance(_EXAMPLES[kind], kinds))


_BUILT_INS = {"range": _Range, "isinstance": _is_instance}


@contextmanager
def sizes_as_ints() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_built_ins_shadowed())
        for (kind, name), cause in _REFUSED.items():
            if name in vars(kind):
                stack.callback(setattr, kind, name, vars(kind)[name])
            else:
                stack.callback(delattr, kind, name)
            setattr(kind, name, _refusing(getattr(kind, name), cause))
        yield


@contextmanager
def _built_ins_shadowed() -> Iterator[None]:
    """Shadow the built-ins in the globals of each module that may hold a model's code."""
    # `vars` would load a lazy module.
    tables = [
        object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _PASSED_OVER
    ]
    added = [(table, name) for table in tables for name in _BUILT_INS if name not in table]
    for table, name in added:
        table[name] = _BUILT_INS[name]
    try:
        yield
    finally:
        for table, name in added:
            if table.get(name) is _BUILT_INS[name]:
                del table[name]


def _refusing(method: Callable[..., Any], cause: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        frames = traceback.walk_stack(sys._getframe(1))  # noqa: SLF001
        packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
        if next((p for p in packages if p not in sys.stdlib_module_names), "") not in _TRACERS:
            raise GraphBreak(cause, "Compare it with numbers instead")
        return method(*args)

    return call
