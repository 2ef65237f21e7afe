"""Holds frozen modules in evaluation mode, through any later `model.train()`.

Their dropout is then off and their running statistics are fixed, so an example always gives them
the same outputs.
"""

from collections.abc import Set
from functools import partial
from typing import Any

from torch import nn


def hold_frozen(model: nn.Module, frozen: Set[nn.Parameter], adapt_norms: bool) -> None:
    """Hold the modules of the `frozen` parameters in evaluation mode, and release the others."""
    frozen_modules = _inside_frozen(model, frozen) | _below_frozen(model, frozen)
    for module in model.modules():
        is_held = module in frozen_modules
        if getattr(module, "track_running_stats", False):
            has_own = bool(list(module.parameters(recurse=False)))
            is_held = not adapt_norms and (is_held or (has_own and _is_idle(module)))
        was_held = getattr(vars(module).get("train"), "func", None) is _train_all_but
        if is_held and not was_held:
            vars(module)["train"] = partial(_train_all_but, module)
            module.training = False
        elif was_held and not is_held:
            del vars(module)["train"]
            module.training = model.training


def _train_all_but(module: nn.Module, mode: bool = True) -> Any:
    type(module).train(module, mode)
    module.training = False
    return module


def _is_idle(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _inside_frozen(module: nn.Module, frozen: Set[nn.Parameter]) -> set[nn.Module]:
    if frozen.isdisjoint(module.parameters()):
        return set()
    if _is_idle(module):
        return set(module.modules())
    return {found for child in module.children() for found in _inside_frozen(child, frozen)}


def _below_frozen(model: nn.Module, frozen: Set[nn.Parameter]) -> set[nn.Module]:
    """Find the modules that come before the end of the frozen prefix, such as a first dropout."""
    below: set[nn.Module] = set()
    passed = []
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if any(parameter.requires_grad for parameter in own):
            break
        passed.append(module)
        if not frozen.isdisjoint(own):
            below.update(filter(_is_idle, passed))
            passed.clear()
    return below
