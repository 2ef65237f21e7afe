"""Arguments and results of logged calls, in a form that a shadow run can match or build."""

import copy
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import xxhash

from snugfit import private_torch
from snugfit.graph.symbolic_sizes import Formula, Sizes, evaluate
from snugfit.tracing.pytree import CONSTANTS, Structure, flatten, unflatten
from snugfit.tracing.shadow.stand_ins import StandIn, Withheld, new_stand_in

_IMMUTABLE = (*CONSTANTS, torch.layout, torch.memory_format, types.EllipsisType, range, type)


@dataclass
class Scope:
    """One shadow run's batch sizes, and the stand-ins that it has made so far."""

    sizes: Sizes
    stand_ins: list[StandIn] = field(default_factory=list)


class Template(Protocol):
    """What a shadow run expects of an argument."""

    def matches(self, item: Any, scope: Scope) -> bool: ...


class Reply(Protocol):
    """How a shadow run makes a call's result."""

    def build(self, scope: Scope) -> Any: ...


class Constant(NamedTuple):
    value: Any

    def matches(self, item: Any, scope: Scope) -> bool:
        value = self.value
        if item is value:
            return True
        # NaN is unequal to itself.
        return type(item) is type(value) and (item == value or (item != item and value != value))

    def build(self, scope: Scope) -> Any:
        return self.value


class Identical(NamedTuple):
    """A real tensor, or another object that the graph refers to."""

    value: Any

    def matches(self, item: Any, scope: Scope) -> bool:
        return item is self.value

    def build(self, scope: Scope) -> Any:
        return self.value


class AnyReal:
    """A real tensor of which the code only asks a property, such as its shape."""

    def matches(self, item: Any, scope: Scope) -> bool:
        return isinstance(item, torch.Tensor) and type(item) is not StandIn


class Traced(NamedTuple):
    """A tensor that the step makes. They are numbered in the order in which calls return them."""

    number: int
    place: torch.device

    def matches(self, item: Any, scope: Scope) -> bool:
        return item is scope.stand_ins[self.number]

    def build(self, scope: Scope) -> Any:
        if self.number == len(scope.stand_ins):
            scope.stand_ins.append(new_stand_in(self.place))
        return scope.stand_ins[self.number]


class Raised(NamedTuple):
    """The error of a call that failed, which the code then caught."""

    error: Exception

    def build(self, scope: Scope) -> Any:
        raise copy.copy(self.error)


class _Size(NamedTuple):
    formula: Formula

    def matches(self, item: Any, scope: Scope) -> bool:
        return type(item) is int and item == self.build(scope)

    def build(self, scope: Scope) -> Any:
        return evaluate(self.formula, scope.sizes)


class _NumpyArray(NamedTuple):
    fingerprint: object

    def matches(self, item: Any, scope: Scope) -> bool:
        return isinstance(item, np.ndarray) and _fingerprint(item) == self.fingerprint


class _Container(NamedTuple):
    """One of Python's own containers. `keys` are a dict's."""

    kind: Any
    members: tuple[Any, ...]
    keys: tuple[Any, ...] = ()

    def matches(self, item: Any, scope: Scope) -> bool:
        if type(item) is not self.kind or (self.kind is dict and tuple(item) != self.keys):
            return False
        if len(members := _members(item)) != len(self.members):
            return False
        return all(t.matches(x, scope) for t, x in zip(self.members, members, strict=True))

    def build(self, scope: Scope) -> Any:
        members = [member.build(scope) for member in self.members]
        if self.kind is dict:
            return dict(zip(self.keys, members, strict=True))
        return slice(*members) if self.kind is slice else self.kind(members)


class _Tree(NamedTuple):
    """Any other pytree, such as a model's output."""

    structure: Structure
    tensors: tuple[Any, ...]

    def matches(self, item: Any, scope: Scope) -> bool:
        tensors, structure = flatten(item, "", lambda other, _: id(other))
        pairs = zip(self.tensors, tensors.values(), strict=True)
        return structure == self.structure and all(t.matches(x, scope) for t, x in pairs)

    def build(self, scope: Scope) -> Any:
        return unflatten(self.structure, [tensor.build(scope) for tensor in self.tensors])


class Unloggable(Exception):
    """A shadow run could not compare this item, or could not make it again."""

    def __init__(self, item: object) -> None:
        super().__init__(f"a {type(item).__name__}")
        self.is_tensor = isinstance(item, torch.Tensor)


class Encoder:
    """Makes the templates of one trace. `symbols` names its varying sizes."""

    def __init__(self, symbols: dict[str, str]) -> None:
        self._symbols = symbols
        # The fakes are held so that their ids stay theirs.
        self._traced: dict[int, tuple[Traced, torch.Tensor]] = {}

    def argument(self, item: Any, by_identity: bool = False) -> Template:
        """With `by_identity`, an unknown object need only be the same one each time."""

        def other(found: Any) -> Template:
            if isinstance(found, np.ndarray) and not found.dtype.hasobject:
                return _NumpyArray(_fingerprint(found))
            if by_identity or isinstance(found, torch.Generator):
                return Identical(found)
            raise Unloggable(found)

        template: Template = self._encode(item, self._known, other, _refuse)
        return template

    def result(self, item: Any, withholds: bool = False) -> Reply:
        """If it `withholds`, an unknown object becomes one that can only be passed on."""
        other, leaf = (_withheld, Withheld) if withholds else (_refuse, _refuse)
        reply: Reply = self._encode(item, self._numbered, other, leaf)
        return reply

    def number_of(self, fake: torch.Tensor) -> int | None:
        return self._traced[id(fake)][0].number if id(fake) in self._traced else None

    def fakes(self) -> list[torch.Tensor]:
        """In the order of their numbers."""
        return [fake for _, fake in self._traced.values()]

    def _known(self, fake: torch.Tensor) -> Template:
        return self._traced[id(fake)][0] if id(fake) in self._traced else _refuse(fake)

    def _numbered(self, fake: torch.Tensor) -> Template:
        if id(fake) not in self._traced:
            self._traced[id(fake)] = Traced(len(self._traced), fake.device), fake
        return self._known(fake)

    def _encode(
        self,
        item: Any,
        fake: Callable[[torch.Tensor], Template],
        other: Callable[[Any], Template],
        leaf: Callable[[Any, str], object],
    ) -> Any:
        """`other` encodes an unknown object, and `leaf` stands for one inside a `_Tree`."""
        kind = type(item)
        if kind is Withheld:
            return other(item)
        if isinstance(item, torch.Tensor):
            return fake(item) if is_traced(item) else Identical(item)
        if kind is torch.SymInt:
            return _Size(private_torch.size_formula(item, self._symbols))
        if kind in (torch.SymFloat, torch.SymBool):
            return Constant(float(item) if kind is torch.SymFloat else bool(item))
        if isinstance(item, _IMMUTABLE):
            return Constant(item)
        if kind in (tuple, list, torch.Size, slice, dict):
            members = tuple([self._encode(x, fake, other, leaf) for x in _members(item)])
            return _Container(kind, members, tuple(item) if kind is dict else ())
        if flatten(item, "", lambda *_: None)[1].kind is object:
            return other(item)
        tensors, structure = flatten(item, "", leaf)
        return _Tree(structure, tuple(self._encode(t, fake, other, leaf) for t in tensors.values()))


def is_traced(item: object) -> bool:
    """Whether it is a tensor or a size that exists only in the trace."""
    if isinstance(item, torch.Tensor):
        return private_torch.is_fake(item) or private_torch.is_batched(item)
    return isinstance(item, torch.SymInt)


def leaves_of(item: Any) -> Iterator[Any]:
    """All that lies in nested tuples, lists and dicts."""
    if isinstance(item, tuple | list | dict):
        for member in _members(item):
            yield from leaves_of(member)
    else:
        yield item


def _withheld(item: object) -> Template:
    return Identical(Withheld(item))


def _refuse(item: object, _path: str = "") -> Template:
    raise Unloggable(item)


def _members(container: Any) -> Any:
    if type(container) is slice:
        return container.start, container.stop, container.step
    return container.values() if isinstance(container, dict) else container


def _fingerprint(array: Any) -> object:
    return array.dtype, array.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(array).data)
