"""Divides a model into layers, and finds those that a user's pattern names."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from snugfit.argument_checks import require_module
from snugfit.blocks import child_blocks
from snugfit.errors import UsageError
from snugfit.names import matches
from snugfit.private_torch import unwrapped


@dataclass(frozen=True, eq=False)
class Layer:
    """A block has all the parameters inside it, and any other layer only its module's own."""

    name: str
    module: nn.Module
    parameters: tuple[nn.Parameter, ...]
    is_block: bool


def find_layers(model: nn.Module, patterns: Iterable[str] | None = None) -> list[Layer]:
    """List layers in order: by default each repeated block, and each other holder of weights."""
    require_module(model)
    model = unwrapped(model)
    if patterns is None:
        found = list(_usual_layers(model, ""))
    else:
        modules = dict(model.named_modules())
        names = {name for pattern in as_patterns(patterns) for name in _outermost(modules, pattern)}
        found = [_block(name, module) for name, module in modules.items() if name in names]
    # A module that is listed twice is one layer.
    distinct: dict[int, Layer] = {}
    for layer in found:
        distinct.setdefault(id(layer.module), layer)
    if not distinct:
        raise UsageError("There is no layer: the model has no parameters, or none was named.")
    return list(distinct.values())


def parameters_named(model: nn.Module, patterns: Iterable[str]) -> set[nn.Parameter]:
    """Each pattern must match at least one parameter, by its own name or by a module's."""
    named = dict(unwrapped(model).named_parameters(remove_duplicate=False))
    found: set[nn.Parameter] = set()
    for pattern in as_patterns(patterns):
        chosen = [parameter for name, parameter in named.items() if matches(name, pattern)]
        if not chosen:
            raise _unknown(pattern, named)
        found.update(chosen)
    return found


def as_patterns(given: Iterable[str]) -> list[str]:
    patterns = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if wrong := [pattern for pattern in patterns if not isinstance(pattern, str)]:
        raise UsageError(f"Layers are given by name, not as a {type(wrong[0]).__name__}.")
    return patterns


def _outermost(modules: dict[str, nn.Module], pattern: str) -> list[str]:
    """A module's full name means that module alone."""
    if pattern in modules:
        return [pattern]
    inside = {name for name in modules if name and matches(name, pattern)}
    if not inside:
        raise _unknown(pattern, modules)
    return [name for name in inside if name.rpartition(".")[0] not in inside]


def _unknown(pattern: str, names: Iterable[str]) -> UsageError:
    width = pattern.count(".") + 1
    parts = [name.split(".") for name in names if name]
    runs = {".".join(name[i : i + width]): None for name in parts for i in range(len(name))}
    close = difflib.get_close_matches(pattern, runs, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "`snugfit summary` lists the names."
    return UsageError(f"No layer is called {pattern!r}. {advice}")


def _block(name: str, module: nn.Module) -> Layer:
    return Layer(name, module, tuple(module.parameters()), is_block=True)


def _usual_layers(module: nn.Module, name: str) -> Iterator[Layer]:
    if own := tuple(module.parameters(recurse=False)):
        yield Layer(name, module, own, is_block=False)
    blocks = child_blocks(module)
    for key, child in module.named_children():
        path = f"{name}.{key}" if name else key
        if child in blocks:
            yield _block(path, child)
        else:
            yield from _usual_layers(child, path)
