"""A job's model with only a few of its blocks, on which other settings can be tried quickly."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugfit.errors import SnugfitError
from snugfit.planner.plan import Plan

_BLOCKS = 2
_IN_A_BLOCK = re.compile(r"\.\d+(\.|$)")


@dataclass(frozen=True)
class ProxyModel:
    """Each of its blocks stands for `scale` of the real model's."""

    model: Any
    scale: float

    def full_seconds(self, plan: Plan) -> float:
        return sum(
            step.cost.seconds * (self.scale if _IN_A_BLOCK.search(step.operation.source) else 1)
            for step in plan.steps
        )


def make_proxy(model: Any, build: Callable[[Any], Any]) -> ProxyModel:
    """`build` makes a model from a configuration. One that cannot be cut short is its own twin."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    blocks = getattr(text, "num_hidden_layers", 0)
    if blocks <= _BLOCKS:
        return ProxyModel(model, 1)
    try:
        for name, setting in list(vars(text).items()):
            if isinstance(setting, list) and len(setting) == blocks:
                setattr(text, name, setting[:_BLOCKS])
        text.num_hidden_layers = _BLOCKS
        return ProxyModel(build(config), blocks / _BLOCKS)
    except (SnugfitError, AttributeError, NotImplementedError, ValueError):
        return ProxyModel(model, 1)
