"""Muon (Jordan et al., 2024), as `torch.optim.Muon` has it, and its usual pairing with AdamW.

A matrix moves along its momentum made orthogonal by Newton-Schulz iterations. Those need the whole
matrix, so one is in memory at a time.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from snugfit.devices.registry import device_at
from snugfit.runtime.optimizers.rule import Chunks, ParameterGroup, State, UpdateRule

_BFLOAT16_SPEEDUP = 3


class MuonRule(UpdateRule):
    def state_names(self, group: ParameterGroup) -> list[str]:
        return ["momentum_buffer"]

    def temporaries(self, group: ParameterGroup, is_whole: bool) -> int:
        return 6

    def chunk_unit(self, weight: torch.Tensor) -> int:
        return weight.numel()

    def flops(self, weight: torch.Tensor, group: ParameterGroup) -> int:
        short, long = sorted(weight.shape)
        speedup = _BFLOAT16_SPEEDUP if device_at(weight.device).is_fast_in_bfloat16 else 1
        return int(2 * group["ns_steps"] * short**2 * (2 * long + short)) // speedup

    def update(
        self,
        weight: torch.Tensor,
        group: ParameterGroup,
        state: State,
        chunks: Chunks,
        is_first: bool,
    ) -> None:
        rate, (rows, columns) = float(group["lr"]), weight.shape
        scale = math.sqrt(max(1, rows / columns))
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        # Without hardware for them, bfloat16 products take tens of times as long.
        widens = self.may_fuse and not device_at(weight.device).is_fast_in_bfloat16
        for part, momentum, gradient in chunks([state["momentum_buffer"]]):
            momentum.lerp_(gradient, 1 - group["momentum"])
            ahead = gradient.lerp_(momentum, group["momentum"]) if group["nesterov"] else momentum
            change = _orthogonal(ahead, group, widens)
            part.mul_(1 - rate * group["weight_decay"]).add_(change, alpha=-(rate * scale))


def _orthogonal(matrix: torch.Tensor, group: ParameterGroup, widens: bool) -> torch.Tensor:
    """If it `widens`, each product is taken in float32, and then rounded as bfloat16's would be."""

    def operand(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.bfloat16().float() if widens else tensor

    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.bfloat16().T if is_tall else matrix.bfloat16()
    wide = operand(wide.div_(wide.norm().clamp(min=group["eps"])))
    linear, cubic, quintic = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = operand(wide @ wide.T)
        gram = operand(torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        wide = operand(torch.addmm(wide, gram, wide, beta=linear))
    return wide.T if is_tall else wide


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the groups that have `"muon": True`, and AdamW for the others.

    Muon's steps are scaled to the size of AdamW's (Liu et al., 2025), so one rate suits both.
    """

    def __init__(self, groups: Iterable[ParameterGroup], lr: float) -> None:
        filled = [dict(group) for group in groups]
        for group, kind in zip(filled, self.kinds_of(filled), strict=True):
            options = {"adjust_lr_fn": "match_rms_adamw"} if group.get("muon") else {}
            # This gives the group its defaults.
            kind([group], lr=lr, **options)
        super().__init__(filled, {"lr": lr})

    @staticmethod
    def kinds_of(groups: Iterable[ParameterGroup]) -> list[Any]:
        return [torch.optim.Muon if group.get("muon") else torch.optim.AdamW for group in groups]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, kind in zip(self.param_groups, self.kinds_of(self.param_groups), strict=True):
            member = kind([group])
            member.state = self.state
            member.step()
