"""Symbolic sizes, their formulas and their guards."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor


def size_key(size: torch.SymInt) -> Hashable:
    """Return a key that is equal for sizes with the same formula, without adding a guard."""
    return (torch.SymInt, size.node._expr)


_SIZE_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")
# Only the first of each of these adds a guard, and their arguments are for messages.
_SIZE_QUESTIONS = ("maybe_as_int", "guard_or_false", "guard_or_true", "expect_true", "guard_bool")


@contextmanager
def arithmetic_remembered(shapes: object) -> Iterator[None]:
    """Cache arithmetic on sizes. Every layer repeats it, and SymPy would take most of a trace."""
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import TLS

    def remembered(method: Callable[..., Any]) -> Callable[..., Any]:
        results: dict[object, Any] = {}
        is_question = method.__name__ in _SIZE_QUESTIONS

        def call(node: Any, *others: Any) -> Any:
            if node.shape_env is not shapes:
                return method(node, *others)
            # A question that was answered with its guard suppressed must be asked again without.
            other = getattr(TLS, "suppress_guards", False) if is_question else others[0]
            other = (other._expr, other.pytype) if type(other) is SymNode else other
            key = (node._expr, node.pytype, other)
            if (result := results.get(key, results)) is results:
                result = results[key] = method(node, *others)
            return result

        return call

    names = (*_SIZE_ARITHMETIC, *_SIZE_QUESTIONS, "wrap_int")
    plain = {name: vars(SymNode)[name] for name in names}
    for name, method in plain.items():
        setattr(SymNode, name, remembered(method))
    try:
        yield
    finally:
        for name, method in plain.items():
            setattr(SymNode, name, method)


def symbolic_kernels() -> AbstractContextManager[None]:
    """Inside, fake kernels leave sizes symbolic.

    Around a whole trace, this would also decompose dropout and matmuls differently from eager mode.
    """
    return enable_python_dispatcher()


_LARGEST_VARYING_SIZE = 2**24


def symbolic_size(mode: fake_tensor.FakeTensorMode, name: str, traced: int) -> tuple[Any, str]:
    """A size that may vary from 2 upwards, and the symbol that formulas know it by."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    assert mode.shape_env is not None
    symbol = mode.shape_env.create_symbol(traced, ConstantSource(name), DimDynamic.DYNAMIC)
    size = mode.shape_env.create_symintnode(symbol, hint=traced)
    # Only a bound lets PyTorch see that `x[0:]` is all of `x`, as it does for a number.
    torch._check(size <= _LARGEST_VARYING_SIZE)
    return size, str(symbol)


_SYMPY_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Mul", "Pow", "Max", "Min", "And", "Or", "Not")},
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "mod"),
    "PowByNatural": "pow",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
}


def _formula(expression: Any, names: Mapping[str, str]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return names[str(expression)]
    kinds = [type(part).__name__ for part in (expression, *expression.args)]
    if kinds == ["CeilToInt", "IntTrueDiv"]:
        # Attention's fake kernels round up in this way, through a float.
        numerator, denominator = (_formula(part, names) for part in expression.args[0].args)
        return ("floordiv", ("add", numerator, denominator, -1), denominator)
    function = _SYMPY_FUNCTIONS.get(kinds[0])
    if function is None:
        raise ValueError(f"a size follows the formula {expression}, which is not in whole numbers")
    return (function, *(_formula(part, names) for part in expression.args))


def size_formula(size: torch.SymInt, names: Mapping[str, str]) -> Any:
    """A symbolic size's formula over the `names` of symbols."""
    return _formula(size.node.expr, names)


def size_guards(mode: fake_tensor.FakeTensorMode, names: Mapping[str, str]) -> list[Any]:
    """Return the guards that the traced code assumed. Sizes of 0 and 1 take other paths."""
    guards = mode.shape_env.guards if mode.shape_env else []
    return [*(("ge", n, 2) for n in names.values()), *(_formula(g.expr, names) for g in guards)]
