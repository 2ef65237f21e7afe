"""Symbolic integers, which keep the formula that gives them from a few named sizes.

A pass can treat a `Size` as the plain number that it currently is, and the pass's results then hold
for other sizes too. Sums and products are kept as polynomials, so equal ones compare equal however
they were reached.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

Sizes = Mapping[str, int]
Formula = int | str | tuple[Any, ...]
"""A number, the name of a size, or `(function, *formulas)`, as `evaluate` takes it."""

# An atom is `(_NAME, name, value)` or `(function, *numbers)`. A product has `(atom, power)` pairs.
_Product = frozenset[tuple[tuple[Any, ...], int]]
_Terms = Mapping[_Product, int]
_NAME = "name"
_ONE: _Product = frozenset()

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "not": operator.not_,
    "max": max,
    "min": min,
    **{
        name: getattr(operator, name)
        for name in ("pow", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")
    },
}
_remembered = lru_cache(maxsize=2048, typed=True)


class Size(int):
    """An integer with a formula. `==` compares formulas, and `<`, `min` and `int` use the value."""

    terms: _Terms

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Size and self.terms == other.terms)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: int) -> int:
        return _sum(self, other) if isinstance(other, int) else NotImplemented

    def __mul__(self, other: int) -> int:
        return _product(self, other) if isinstance(other, int) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _applied("floordiv", self, other) if isinstance(other, int) else NotImplemented

    def __rfloordiv__(self, other: int) -> int:
        return _applied("floordiv", other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: int) -> int:
        return _applied("mod", self, other) if isinstance(other, int) else NotImplemented

    def __rmod__(self, other: int) -> int:
        return _applied("mod", other, self) if isinstance(other, int) else NotImplemented


def named(sizes: Sizes) -> dict[str, int]:
    return {name: _atom(value, (_NAME, name, int(value))) for name, value in sizes.items()}


def evaluate(formula: Formula, sizes: Sizes) -> int:
    if not isinstance(formula, tuple):
        return sizes[formula] if isinstance(formula, str) else formula
    function, parts = formula[0], [evaluate(part, sizes) for part in formula[1:]]
    if function == "pow" and type(parts[1]) is int and parts[1] >= 0:
        return math.prod([parts[0]] * parts[1])
    if function in ("add", "mul"):
        return sum(parts) if function == "add" else math.prod(parts)
    return _applied(function, *parts)


def resolved(number: int, sizes: Sizes) -> int:
    """The number with these sizes in place of those of the same names. Other names stay."""
    if type(number) is not Size:
        return number

    def value(atom: tuple[Any, ...]) -> int:
        if atom[0] != _NAME:
            return _applied(atom[0], *(resolved(part, sizes) for part in atom[1:]))
        return sizes[atom[1]] if atom[1] in sizes else _atom(atom[2], atom)

    return sum(
        count * math.prod(value(atom) for atom, power in product for _ in range(power))
        for product, count in number.terms.items()
    )


def _number(value: int, terms: _Terms) -> int:
    terms = {product: count for product, count in terms.items() if count}
    if terms.keys() <= {_ONE}:
        return int(value)
    size = Size(value)
    size.terms = terms
    return size


def _atom(value: int, atom: tuple[Any, ...]) -> int:
    return _number(value, {frozenset({(atom, 1)}): 1})


def _terms(number: int) -> _Terms:
    return number.terms if type(number) is Size else {_ONE: number}


@_remembered
def _sum(a: int, b: int) -> int:
    terms = Counter(_terms(a))
    terms.update(_terms(b))
    return _number(int(a) + int(b), terms)


@_remembered
def _product(a: int, b: int) -> int:
    terms = Counter[_Product]()
    for left, times in _terms(a).items():
        for right, count in _terms(b).items():
            terms[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += times * count
    return _number(int(a) * int(b), terms)


@_remembered
def _applied(function: str, *numbers: int) -> int:
    value = _FUNCTIONS[function](*map(int, numbers))
    if not isinstance(value, int):
        raise ValueError("a size follows a formula that is not in whole numbers")
    if Size not in map(type, numbers):
        return int(value)
    if function in ("floordiv", "mod") and (terms := _quotient(*numbers)):
        return _number(value, terms) if function == "floordiv" else 0
    return _atom(value, (function, *numbers))


def _quotient(dividend: int, divisor: int) -> _Terms | None:
    """The exact quotient, if the divisor is one term that divides each term of the dividend."""
    (factors, times), *others = _terms(divisor).items()
    terms, taken = {}, Counter(dict(factors))
    for product, count in _terms(dividend).items():
        powers = Counter(dict(product))
        if others or count % times or not taken <= powers:
            return None
        terms[frozenset((powers - taken).items())] = count // times
    return terms
