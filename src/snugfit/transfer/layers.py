"""Divides a model into layers, and finds those that a user's pattern names."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from snugfit.argument_checks import require_module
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
    """In the model's order. By default: each repeated block, and each other holder of weights."""
    require_module(model)
    model = unwrapped(model)
    if patterns is None:
        found = list(_usual_layers(model, ""))
    else:
        modules = dict(model.named_modules())
        names = {name for pattern in as_patterns(patterns) for name in _outermost(modules, pattern)}
        found = [_block(name, module) for name, module in modules.items() if name in names]
    # A module that is listed twice is one layer.
    distinct = list({id(layer.module): layer for layer in reversed(found)}.values())
    if not distinct:
        raise UsageError("There is no layer: the model has no parameters, or none was named.")
    return sorted(distinct, key=found.index)


def parameters_named(model: nn.Module, patterns: Iterable[str]) -> set[nn.Parameter]:
    """Each pattern must name at least one, itself or by a module that it is in."""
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
    width, parts = pattern.count(".") + 1, [name.split(".") for name in names if name]
    runs = {".".join(name[i : i + width]): None for name in parts for i in range(len(name))}
    close = difflib.get_close_matches(pattern, runs, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "`snugfit summary` lists the names."
    return UsageError(f"No layer is called {pattern!r}. {advice}")


def _block(name: str, module: nn.Module) -> Layer:
    return Layer(name, module, tuple(module.parameters()), is_block=True)


def _usual_layers(module: nn.Module, name: str) -> Iterator[Layer]:
    if own := tuple(module.parameters(recurse=False)):
        yield Layer(name, module, own, is_block=False)
    blocks = _repeated_children(module)
    for key, child in module.named_children():
        path = f"{name}.{key}" if name else key
        if child in blocks and not _is_stage(child):
            yield _block(path, child)
        else:
            yield from _usual_layers(child, path)


def _repeated_children(module: nn.Module) -> set[nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return set()
    holders = [child for child in module.children() if _size(child)]
    kinds = Counter(map(type, holders))
    # A list exists to hold blocks, even of several kinds. A sequence may hold a stem and a head.
    is_list = isinstance(module, nn.ModuleList)
    return {child for child in holders if is_list or kinds[type(child)] > 1 or len(holders) == 1}


def _is_stage(block: nn.Module) -> bool:
    """Whether most of it is a list of equal blocks, each with several matrices."""
    for holder in (block, *block.children()):
        inner = _repeated_children(holder)
        if (
            len(set(map(type, inner))) == 1
            and all(sum(p.dim() > 1 for p in child.parameters()) > 1 for child in inner)
            and 2 * sum(map(_size, inner)) > _size(block)
        ):
            return True
    return False


def _size(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(p) else p.numel() for p in module.parameters())
