"""Flattens batches and results, which are pytrees of tensors, and puts them back together."""

import dataclasses
import enum
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from snugfit.tracing.graph_breaks import Untraceable

CONSTANTS = (type(None), str, bytes, numbers.Number, enum.Enum, torch.dtype, torch.device)


class Structure(NamedTuple):
    """A pytree without its tensors. `label` is a container's keys, or a constant itself."""

    kind: Any
    label: Any = None
    children: tuple["Structure", ...] = ()

    def has_form_of(self, other: "Structure | None") -> bool:
        """Whether the two differ at most in their constants' values."""
        if other is None or (self.kind, len(self.children)) != (other.kind, len(other.children)):
            return False
        is_alike = self.label == other.label or issubclass(self.kind, CONSTANTS)
        return is_alike and all(map(Structure.has_form_of, self.children, other.children))

    def others(self) -> Iterator[object]:
        """The stand-in for each item that is neither a tensor, a constant nor a container."""
        if self.kind is object:
            yield self.label
        for child in self.children:
            yield from child.others()


def tensors_in(item: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results."""
    if isinstance(item, list | tuple):
        return [tensor for part in item for tensor in tensors_in(part)]
    return [item] if isinstance(item, torch.Tensor) else []


def _refuse(item: object, path: str) -> object:
    raise Untraceable(
        f"{path} is a {type(item).__name__}, which a graph cannot hold",
        "Use tensors, numbers and text, nested in dicts, lists, tuples or dataclasses",
    )


def flatten(
    tree: Any, path: str, other: Callable[[Any, str], object] = _refuse
) -> tuple[dict[str, torch.Tensor], Structure]:
    """A pytree's tensors, each under its path such as `batch['labels']`, and its structure.

    `other(item, path)` gives what stands for an item of any other kind.
    """
    tensors: dict[str, torch.Tensor] = {}
    return tensors, _walk(tensors, other, tree, path)


def _walk(
    tensors: dict[str, torch.Tensor], other: Callable[[Any, str], object], item: Any, path: str
) -> Structure:
    if isinstance(item, torch.Tensor):
        tensors[path] = item
        return Structure(torch.Tensor)
    if isinstance(item, CONSTANTS):
        return Structure(type(item), item)
    walk = partial(_walk, tensors, other)
    if isinstance(item, Mapping):
        children = [walk(child, f"{path}[{key!r}]") for key, child in item.items()]
        kind = dict if isinstance(item, defaultdict) else type(item)
        return Structure(kind, tuple(item), tuple(children))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        names = (field.name for field in dataclasses.fields(item) if hasattr(item, field.name))
        keys = tuple(dict.fromkeys((*names, *getattr(item, "__dict__", ()))))
        children = [walk(getattr(item, key), f"{path}.{key}") for key in keys]
        return Structure(type(item), keys, tuple(children))
    if isinstance(item, list | tuple):
        children = [walk(child, f"{path}[{i}]") for i, child in enumerate(item)]
        return Structure(type(item), None, tuple(children))
    return Structure(object, other(item, path))


def unflatten(structure: Structure, tensors: Sequence[torch.Tensor]) -> Any:
    return _rebuild(structure, iter(tensors))


def _rebuild(structure: Structure, tensors: Iterator[torch.Tensor]) -> Any:
    kind, label, _ = structure
    if kind is torch.Tensor:
        return next(tensors)
    if kind is object or issubclass(kind, CONSTANTS):
        return label
    children = [_rebuild(child, tensors) for child in structure.children]
    if label is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    named = dict(zip(label, children, strict=True))
    if issubclass(kind, Mapping):
        return structure.kind(**named) if dataclasses.is_dataclass(kind) else structure.kind(named)
    # `__init__` is skipped, because it has processed the fields once already.
    instance: Any = object.__new__(kind)
    for name, child in named.items():
        object.__setattr__(instance, name, child)
    return instance


def detached(tree: Any) -> Any:
    tensors, structure = flatten(tree, "", lambda item, _: item)
    return unflatten(structure, [tensor.detach() for tensor in tensors.values()])


def moved_to(place: torch.device, batch: Any) -> Any:
    """Move a batch that is wholly on the CPU to a GPU. Any other batch is left as it is."""
    if place.type == "cpu":
        return batch
    tensors, structure = flatten(batch, "batch", lambda item, _: item)
    if not (tensors and all(tensor.is_cpu for tensor in tensors.values())):
        return batch
    # Ordinary memory is staged before the call returns, so only pinned memory must be waited for.
    moved = [tensor.to(place, non_blocking=not tensor.is_pinned()) for tensor in tensors.values()]
    return unflatten(structure, moved)


def first_floats(tree: Any) -> torch.Tensor | None:
    """The first dense tensor of real numbers in what a module returned."""
    if isinstance(tree, torch.Tensor):
        is_dense = tree.layout is torch.strided and not tree.is_nested
        return tree if is_dense and tree.is_floating_point() else None
    if isinstance(tree, Mapping):
        # A model's output has its loss first.
        tree = [part for key, part in tree.items() if key != "loss"]
    elif dataclasses.is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    found = map(first_floats, tree if isinstance(tree, list | tuple) else ())
    return next((tensor for tensor in found if tensor is not None), None)


def batch_tensors(batch: Any) -> list[torch.Tensor]:
    """The batch's tensors. Items of any other kind are ignored."""
    return list(flatten(batch, "batch", lambda *_: None)[0].values())
