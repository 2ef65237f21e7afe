"""Chooses the modules that --train-whole names, which PEFT trains a copy of."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.names import ends_as, is_part_of
from snugfit.weights.stored_weight import packed_of


def modules_named(model: Any, patterns: Sequence[str], left_out: tuple[str, ...]) -> list[str]:
    """The modules with weights whose names end as a pattern does; none is `left_out`."""
    holders = {
        name: module
        for name, module in model.named_modules()
        if name and not is_part_of(name, left_out) and any(True for _ in module.parameters())
    }
    for pattern in patterns:
        if not any(ends_as(name, pattern) for name in holders):
            leaves = (name for name, module in holders.items() if not any(module.children()))
            known = ", ".join(sorted({name.rpartition(".")[2] for name in leaves}))
            raise UsageError(f"--train-whole: no module is called {pattern!r}. There are: {known}.")
    found = [name for name in holders if any(ends_as(name, pattern) for pattern in patterns)]
    uses = Counter(m.weight for m in holders.values() if isinstance(m, torch.nn.Embedding))
    shared = {weight for weight, count in uses.items() if count > 1}
    for name in found:
        if any(map(packed_of, holders[name].parameters())):
            raise UsageError(f"--train-whole: {name} is quantized, so it cannot be trained.")
        if not shared.isdisjoint(holders[name].parameters()):
            raise UsageError(
                f"--train-whole: {name} has embeddings that other modules share, and an adapter "
                "can hold only a copy for one. Leave it out, or use --full."
            )
    return found


def outermost(modules: Sequence[str]) -> list[str]:
    return [
        name for name in dict.fromkeys(modules) if not is_part_of(name.rpartition(".")[0], modules)
    ]


def has_both_tied(model: Any, modules: Sequence[str]) -> bool:
    """Whether these include a head and the embeddings that it is tied to, which then stay so."""
    if not modules or (head := model.get_output_embeddings()) is None:
        return False
    table, chosen = model.get_input_embeddings(), [*map(model.get_submodule, modules)]
    return head.weight is getattr(table, "weight", None) and head in chosen and table in chosen
