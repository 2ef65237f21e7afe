"""The rule of the strategy "auto": freeze the lowest levels early, and thaw them if that was wrong.

To first order, a step lowers the loss by each weight's gradient times its change. So a level's part
is its size times its mean gradient times its mean update. The parts are known within a few steps,
and a freeze saves most when it is early, so the rule does not wait for the loss to flatten. Like
AutoFreeze (Liu et al., 2021), it freezes a share of what is left. The learning rate then rises, so
that the other levels make up for the part that is lost.

The held-out loss judges the freeze. If most of it is gone early, more is frozen. If it stalls
while it is still high, everything thaws on trial, and stays so only if the loss then falls faster.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from snugfit.errors import UsageError
from snugfit.transfer.layer_groups import LayerGroups, Level
from snugfit.transfer.statistics import Sample

# As shares of the run. Each change costs a plan and the prefix cache, so none comes late.
_FIRST_FREEZE, _LAST_FREEZE, _LAST_THAW = 0.05, 0.5, 0.7
_FROZEN_PART, _MOST_RATE_SCALE = 0.5, 2.0
# As shares of the first held-out loss, and of the one before.
_LEARNED_LOSS, _STALLED_LOSS = 0.25, 0.95


@dataclass(frozen=True)
class AutoFreeze:
    """Where the rule has got to.

    Attributes:
        depth: How many of the lowest levels it has chosen to freeze.
        scale: The factor for the learning rate while those are frozen.
        losses: Each step at which the held-out loss was taken, with that loss.
        thawed_at: The step at which they thawed, if they have. They thaw only once.
        is_thawed: Whether they are still thawed.
    """

    depth: int = 0
    scale: float = 1.0
    losses: Sequence[Sequence[float]] = ()
    thawed_at: int | None = None
    is_thawed: bool = False

    @property
    def frozen_count(self) -> int:
        return 0 if self.is_thawed else self.depth

    @property
    def rate_scale(self) -> float:
        return 1.0 if self.is_thawed else self.scale

    def after_step(
        self, groups: LayerGroups, history: Mapping[int, Sample], done: int, steps: int
    ) -> "AutoFreeze":
        return _deeper(self, groups, history) if done == math.ceil(_FIRST_FREEZE * steps) else self

    def after_evaluation(
        self, groups: LayerGroups, history: Mapping[int, Sample], done: int, steps: int, loss: float
    ) -> "AutoFreeze":
        """A step that is evaluated again, as after a resume, changes nothing more."""
        if not math.isfinite(loss) or (self.losses and self.losses[-1][0] >= done):
            return self
        now = replace(self, losses=(*self.losses, (done, loss)))
        if not (self.losses and self.depth) or done >= steps:
            return now
        (_, first), (last_step, last) = self.losses[0], self.losses[-1]
        if last_step == self.thawed_at:
            return replace(now, is_thawed=_fall(now.losses) > max(_fall(self.losses), 0))
        if self.thawed_at is not None:
            return now
        if loss <= _LEARNED_LOSS * first:
            is_news = last > _LEARNED_LOSS * first
            is_early = done <= _LAST_FREEZE * steps
            return _deeper(now, groups, history) if is_news and is_early else now
        if loss > _STALLED_LOSS * last and done <= _LAST_THAW * steps:
            return replace(now, thawed_at=done, is_thawed=True)
        return now


def _deeper(rule: AutoFreeze, groups: LayerGroups, history: Mapping[int, Sample]) -> AutoFreeze:
    """The last level that learns never freezes."""
    if not history:
        return rule
    recent = [sample for step, sample in history.items() if 2 * step > max(history)]
    names = (name for level in groups.backbone for name in level.layers)
    if unseen := [name for name in names if name not in recent[0]]:
        raise UsageError(
            f'"auto" needs statistics of {unseen[0]}. Leave out the monitor\'s layers.'
        )
    parts = [_part(level, recent) for level in groups.backbone[rule.depth :]]
    if not 0 < sum(parts) < math.inf:
        return rule
    lost = [below for below in accumulate(parts) if below <= _FROZEN_PART * sum(parts)]
    whole = sum(parts) + sum(_part(level, recent) for level in groups.head)
    scale = rule.scale * whole / (whole - max(lost, default=0))
    return replace(rule, depth=rule.depth + len(lost), scale=min(scale, _MOST_RATE_SCALE))


def _fall(losses: Sequence[Sequence[float]]) -> float:
    """How far the loss fell in each step, between its last two evaluations."""
    (start, before), (end, after) = losses[-2:]
    return (before - after) / (end - start)


def _part(level: Level, samples: Sequence[Sample]) -> float:
    layers = (sample[name] for sample in samples for name in level.layers if name in sample)
    return sum(
        x.trainable_count * x.avg_gradient_magnitude * x.param_update_magnitude for x in layers
    )
