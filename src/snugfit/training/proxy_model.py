"""Builds a copy of a job's model with only a few blocks, on which to try options quickly."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugfit.blocks import is_in_block
from snugfit.errors import SnugfitError
from snugfit.planner.plan import Plan

_BLOCKS = 2


@dataclass(frozen=True)
class ProxyModel:
    """Each block of `model` stands for `scale` blocks of the real model."""

    model: Any
    scale: float

    def full_seconds(self, plan: Plan) -> float:
        return sum(
            step.cost.seconds * (self.scale if is_in_block(step.operation.source) else 1)
            for step in plan.steps
        )


def make_proxy(model: Any, build: Callable[[Any], Any]) -> ProxyModel:
    """`build` makes a model from a configuration. A model that cannot be cut is its own proxy."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    blocks = getattr(text, "num_hidden_layers", 0)
    if blocks <= _BLOCKS:
        return ProxyModel(model, 1)
    try:
        for name, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == blocks:
                setattr(text, name, value[:_BLOCKS])
        text.num_hidden_layers = _BLOCKS
        return ProxyModel(build(config), blocks / _BLOCKS)
    except (SnugfitError, AttributeError, NotImplementedError, ValueError):
        return ProxyModel(model, 1)
