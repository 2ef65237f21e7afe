"""The update rule of SGD, with or without momentum."""

from typing import Any

import torch
from torch.optim.sgd import sgd

from snugfit.runtime.optimizers.rule import Chunks, ParameterGroup, State, UpdateRule

_OPTIONS = (
    "lr",
    "weight_decay",
    "momentum",
    "dampening",
    "nesterov",
    "maximize",
    "foreach",
    "fused",
)


class SgdRule(UpdateRule):
    def state_names(self, group: ParameterGroup) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def temporaries(self, group: ParameterGroup, is_whole: bool) -> int:
        # SGD makes its first momentum in memory, even if it is then paged.
        makes_momentum = is_whole and group["momentum"]
        uses = (group["weight_decay"], group["maximize"], group["nesterov"], makes_momentum)
        return sum(map(bool, uses))

    def update(
        self,
        weight: torch.Tensor,
        group: ParameterGroup,
        state: State,
        chunks: Chunks,
        is_first: bool,
    ) -> None:
        for part, *momentum, gradient in chunks([state[name] for name in self.state_names(group)]):
            buffers: list[Any] = [None] if is_first else momentum
            sgd([part], [gradient], buffers, **{name: group[name] for name in _OPTIONS})
            if is_first:
                momentum[0].copy_(buffers.pop())
