"""Finds a model's repeated blocks, in its modules or in their dotted names.

The two searches of the modules answer different questions. `child_blocks` finds the units that
are monitored and frozen, which hold weights and are no larger than one residual block.
`outermost_blocks` finds the calls that a forward pass can skip, so it takes a whole stage, a stem
or a dropout too. The name patterns serve code that has a name and no module.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True, eq=False)
class ModelBlock:
    module: nn.Module
    container: nn.Module


def outermost_blocks(module: nn.Module) -> Iterator[ModelBlock]:
    """Yield the members of the outermost `ModuleList`s and `Sequential`s."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield ModelBlock(child, module)
        else:
            yield from outermost_blocks(child)


def child_blocks(module: nn.Module) -> set[nn.Module]:
    """Return the children that are repeated blocks. A stage, which holds blocks, is not one."""
    return {child for child in _repeated_children(module) if not _is_stage(child)}


def is_in_block(module_name: str) -> bool:
    """Whether the module is a block, or is inside one."""
    return bool(re.search(r"\.\d+(\.|$)", module_name))


def is_in_backbone(parameter_name: str) -> bool:
    """Whether the parameter is an embedding's or a block's. `classifier.1.weight` is neither."""
    return bool(re.search(r"embed|\.\d+\..+\.", parameter_name))


def without_block_numbers(parameter_name: str) -> str:
    """Turn `layers.3.mlp.weight` into `layers.*.mlp.weight`."""
    return re.sub(r"(?<![^.])\d+\.", "*.", parameter_name)


def _repeated_children(module: nn.Module) -> set[nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return set()
    holders = [child for child in module.children() if _size(child)]
    kinds = Counter(map(type, holders))
    # A ModuleList holds only blocks, of any kinds. A Sequential may hold a stem and a head too.
    is_list = isinstance(module, nn.ModuleList)
    return {child for child in holders if is_list or kinds[type(child)] > 1 or len(holders) == 1}


def _is_stage(block: nn.Module) -> bool:
    """Whether most of the module's weights are in a list of equal blocks of several matrices."""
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
