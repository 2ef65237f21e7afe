"""AdamW with its moments in 8 bits (Dettmers et al., 2022), the method of bitsandbytes.

Each block of 256 moments is divided by its largest, and each is stored as the nearest of 256 values
that are spread over seven powers of ten. An update unpacks a chunk, and packs it again.

bitsandbytes itself is not used: importing it takes over 100 MiB of the budget.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.runtime.optimizers.chunks import WeightChunks
from snugfit.runtime.optimizers.rule import (
    Chunks,
    ParameterGroup,
    State,
    UpdateRule,
    count_step,
    like,
)

BLOCK = 256
# Smaller weights, such as norms and biases, keep their moments in float32.
_FEWEST_PACKED = 4096
_DECADES = 7
_MOMENTS, _SCALES = ["exp_avg", "exp_avg_sq"], ["exp_avg_scale", "exp_avg_sq_scale"]


class DynamicCode:
    """256 values up to 1. Each power of ten has twice as many as the one below it."""

    def __init__(self, is_signed: bool, device: torch.device) -> None:
        parts = [torch.tensor([0.0, 1.0])]
        for decade in range(_DECADES):
            edges = torch.linspace(0.1, 1, 2 ** (decade + (not is_signed)) + 1, dtype=torch.float32)
            middles = (edges[:-1] + edges[1:]) / 2 * 10.0 ** (decade + 1 - _DECADES)
            parts += [middles, -middles] if is_signed else [middles]
        values = torch.cat(parts).sort().values
        upper = torch.cat([(values[:-1] + values[1:]) / 2, torch.tensor([torch.inf])])
        # The numbers that share their first 16 bits have at most one boundary among them.
        starts = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
        ends = torch.stack([starts, starts | 0xFFFF]).view(torch.float32).nan_to_num(0)
        lowest = torch.bucketize(ends.amin(0), upper, out_int32=True)
        # A second moment that became 0 under a first that did not would make a huge step.
        lowest.clamp_(min=int(not is_signed))
        self.values, self._upper, self._lowest = (t.to(device) for t in (values, upper, lowest))

    def unpacked(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Whole blocks. The last is filled with zeros."""
        blocks = scales.new_empty(len(scales), BLOCK)
        flat = blocks.view(-1)
        torch.index_select(self.values, 0, codes.flatten().int(), out=flat[: codes.numel()])
        flat[codes.numel() :] = 0
        return blocks.mul_(scales[:, None])

    def pack(self, blocks: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
        """The `blocks` are spoilt."""
        torch.amax(blocks.abs(), 1, out=scales)
        blocks.div_(scales.clamp(min=torch.finfo(scales.dtype).tiny)[:, None])
        shares = blocks.view(-1)[: codes.numel()]
        found = self._lowest.index_select(0, (shares.view(torch.int32) >> 16).add_(2**15))
        codes.copy_(found.add_(shares > self._upper.index_select(0, found)).view(codes.shape))


@cache
def codes_on(device: torch.device) -> tuple[DynamicCode, DynamicCode]:
    return DynamicCode(True, device), DynamicCode(False, device)


class Adam8bitRule(UpdateRule):
    def state_names(self, group: ParameterGroup) -> list[str]:
        return _MOMENTS

    def state_like(self, weight: torch.Tensor, group: ParameterGroup) -> dict[str, torch.Tensor]:
        if weight.numel() < _FEWEST_PACKED:
            return {name: like(weight, torch.float32) for name in _MOMENTS}
        scales = like(weight, torch.float32).new_empty(-(-weight.numel() // BLOCK))
        return dict.fromkeys(_MOMENTS, like(weight, torch.uint8)) | dict.fromkeys(_SCALES, scales)

    def temporaries(self, group: ParameterGroup, is_whole: bool) -> int:
        """The temporaries are float32, and so twice the size of a 16-bit weight."""
        return 7 * (1 + any(weight.itemsize < 4 for weight in group["params"][:1]))

    def chunk_unit(self, weight: torch.Tensor) -> int:
        """Blocks follow the order of the indices, so that a checkpoint suits any layout."""
        return BLOCK if weight.is_contiguous() else weight.numel()

    def update(
        self,
        weight: torch.Tensor,
        group: ParameterGroup,
        state: State,
        chunks: Chunks,
        is_first: bool,
    ) -> None:
        step, start = count_step(state, is_first), 0
        with chunks.whole([state[name] for name in _SCALES if name in state]) as all_scales:
            for part, *stored, gradient in chunks([state[name] for name in _MOMENTS]):
                if not all_scales:
                    _adamw(part, stored, gradient, step, group)
                    continue
                own = slice(start, start := start - (-part.numel() // BLOCK))
                scales = [every[own] for every in all_scales]
                kinds = list(zip(codes_on(part.device), stored, scales, strict=True))
                blocks = [code.unpacked(codes, scale) for code, codes, scale in kinds]
                moments = [found.view(-1)[: part.numel()].view(part.shape) for found in blocks]
                _adamw(part, moments, gradient, step, group)
                for found, (code, codes, scale) in zip(blocks, kinds, strict=True):
                    code.pack(found, codes, scale)


def _adamw(
    weight: torch.Tensor,
    moments: list[torch.Tensor],
    gradient: torch.Tensor,
    step: float,
    group: ParameterGroup,
) -> None:
    (mean, square), gradient = moments, gradient.float()
    rate, beta1, beta2 = map(float, (group["lr"], *group["betas"]))
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    divisor = square.sqrt().div_((1 - beta2**step) ** 0.5).add_(group["eps"])
    if group["weight_decay"]:
        weight.mul_(1 - rate * group["weight_decay"])
    weight.addcdiv_(mean, divisor, value=-rate / (1 - beta1**step))


class AdamW8bit(torch.optim.Optimizer):
    """AdamW whose state takes 2 bytes for each weight, and not 8. It takes AdamW's arguments.

    Example:
        step = snugfit.TrainStep(model, snugfit.AdamW8bit(model.parameters(), lr=2e-5))
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise UsageError("lr, eps and weight_decay must be 0 or more, and betas from 0 to 1.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        rule = Adam8bitRule(may_fuse=False)
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if is_first := not (state := self.state[weight]):
                    for name, meta in rule.state_like(weight, group).items():
                        state[name] = torch.zeros_like(meta, device=weight.device)
                chunks = WeightChunks(weight, weight.grad.to_dense())
                rule.update(weight, group, state, chunks, is_first)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would convert all the state to its weights' type."""
        super().load_state_dict(state_dict | {"state": {}})
        saved_groups, states = state_dict["param_groups"], state_dict["state"]
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            for weight, number in zip(group["params"], saved["params"], strict=True):
                for name, held in states.get(number, {}).items():
                    self.state[weight][name] = held if name == "step" else held.to(weight.device)
