"""The update rule of `torch.optim.Adafactor` (Shazeer and Stern, 2018).

It needs the norms of the whole weight and of the whole update before it changes anything. So it
reads a weight's chunks three times, and never holds more than one.
"""

import math
from collections.abc import Iterable, Iterator

import torch

from snugfit.runtime.optimizers.rule import (
    Chunks,
    ParameterGroup,
    State,
    UpdateRule,
    count_step,
    like,
)


class AdafactorRule(UpdateRule):
    def state_names(self, group: ParameterGroup) -> list[str]:
        return []

    def state_like(self, weight: torch.Tensor, group: ParameterGroup) -> dict[str, torch.Tensor]:
        if weight.dim() < 2:
            return {"variance": like(weight)}
        *stack, rows, columns = weight.shape
        shapes = {"row_var": (*stack, rows, 1), "col_var": (*stack, 1, columns)}
        return {name: like(weight).new_empty(shape) for name, shape in shapes.items()}

    def temporaries(self, group: ParameterGroup, is_whole: bool) -> int:
        return 5

    def chunk_unit(self, weight: torch.Tensor) -> int:
        """A matrix is cut between its rows, and a stack between its matrices."""
        if weight.dim() < 2 or not weight.is_contiguous():
            return weight.numel()
        return weight.shape[1] if weight.dim() == 2 else math.prod(weight.shape[-2:])

    def update(
        self,
        weight: torch.Tensor,
        group: ParameterGroup,
        state: State,
        chunks: Chunks,
        is_first: bool,
    ) -> None:
        step, rate = count_step(state, is_first), float(group["lr"])
        least, least_size = group["eps"]
        least = torch.finfo(weight.dtype).eps if least is None else least
        with chunks.whole([state[name] for name in self.state_like(weight, group)]) as held:
            variance = _Variance(weight.shape, held, least)
            size = variance.follow(chunks.survey(), step ** group["beta2_decay"])
            root, norm = weight.numel() ** 0.5, _Norm()
            for _, change in variance.changes(chunks.survey()):
                norm.add(change)
            excess = max(1.0, float(norm) / (root * group["d"]))
            length = max(least_size, size / root) * min(rate, 1 / step**0.5) / excess
            for part, change in variance.changes(chunks([])):
                if group["weight_decay"]:
                    part.mul_(1 - rate * group["weight_decay"])
                part.add_(change, alpha=length if group["maximize"] else -length)


class _Variance:
    """The running mean of the squared gradient: a vector's own, or by rows and by columns."""

    def __init__(self, shape: torch.Size, state: list[torch.Tensor], least: float) -> None:
        self._shape, self._state, self._least = shape, state, least

    def follow(self, chunks: Iterable[list[torch.Tensor]], share: float) -> float:
        """Takes in the gradient, and returns the weight's norm."""
        norm, sums = _Norm(), None
        for part, gradient, rows, columns in self._placed(chunks):
            norm.add(part)
            if columns is None:
                rows.lerp_(gradient * gradient, share)
                continue
            rows.lerp_(gradient.norm(dim=-1, keepdim=True).square_().div_(self._shape[-1]), share)
            squares = gradient.norm(dim=-2, keepdim=True).square_()
            if len(self._shape) > 2:
                columns.lerp_(squares.div_(self._shape[-2]), share)
            else:
                sums = squares if sums is None else sums.add_(squares)
        if sums is not None:
            self._state[1].lerp_(sums.div_(self._shape[0]), share)
        return float(norm)

    def changes(
        self, chunks: Iterable[list[torch.Tensor]]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each chunk of the weight, with its gradient over the root of the variance."""
        for part, gradient, rows, columns in self._placed(chunks):
            if columns is None:
                estimate = rows.clone()
            else:
                all_rows = rows if len(self._shape) > 2 else self._state[0]
                mean = all_rows.mean(dim=-2, keepdim=True).clamp_(min=self._least)
                estimate = (rows @ columns).div_(mean)
            yield part, estimate.clamp_(min=self._least * self._least).rsqrt_().mul_(gradient)

    def _placed(
        self, chunks: Iterable[list[torch.Tensor]]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]]:
        """Each chunk as rows or as matrices, with its part of the state."""
        rows, columns = (*self._state, None)[:2]
        start = 0
        for part, gradient in chunks:
            assert rows is not None
            if columns is None or part.shape == self._shape:
                yield part, gradient, rows, columns
                continue
            is_stack = len(self._shape) > 2
            shape = (-1, *self._shape[-2 if is_stack else -1 :])
            part, gradient = part.view(shape), gradient.view(shape)
            own, start = slice(start, start + len(part)), start + len(part)
            if is_stack:
                yield part, gradient, rows.flatten(0, -3)[own], columns.flatten(0, -3)[own]
            else:
                yield part, gradient, rows[own], columns


class _Norm:
    """That of all the chunks. A small tensor kept for each would pin the heap between them."""

    def __init__(self) -> None:
        self._total: torch.Tensor | None = None

    def add(self, chunk: torch.Tensor) -> None:
        norm = chunk.norm(2).float() if chunk.itemsize < 4 else chunk.norm(2)
        self._total = norm if self._total is None else self._total.hypot_(norm)

    def __float__(self) -> float:
        return 0.0 if self._total is None else self._total.item()
