"""The rule of the strategy "auto": freeze the lowest levels, which do little of the learning.

To first order, a step lowers the loss by each weight's gradient times its change. So a level's part
is its size times its mean gradient times its mean update. The parts are known within a few steps,
and a freeze saves most when it is early, so the rule does not wait for the loss to flatten. Like
AutoFreeze (Liu et al., 2021), the rule freezes a share of what is left each time.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from snugfit.errors import UsageError
from snugfit.transfer.layer_groups import Level
from snugfit.transfer.statistics import Sample

# Freezing is tried at these shares of the run. Each freeze costs a plan and the prefix cache.
_DECISION_POINTS = (0.05, 0.15)
_SETTLED_SHARE = 0.5


def settled(
    levels: Sequence[Level], frozen: int, history: Mapping[int, Sample], done: int, steps: int
) -> int:
    """Count the levels to freeze after `done` steps. The last level that learns never freezes."""
    if done not in (math.ceil(share * steps) for share in _DECISION_POINTS) or not history:
        return frozen
    last = max(history)
    recent = [sample for step, sample in history.items() if 2 * step > last]
    if unseen := [name for level in levels for name in level.layers if name not in recent[0]]:
        raise UsageError(
            f'"auto" needs statistics of {unseen[0]}. Leave out the monitor\'s layers.'
        )
    parts = [sum(_part(level, sample) for sample in recent) for level in levels[frozen:]]
    if not 0 < sum(parts) < math.inf:
        return frozen
    return frozen + sum(below <= _SETTLED_SHARE * sum(parts) for below in accumulate(parts))


def _part(level: Level, sample: Sample) -> float:
    layers = (sample[name] for name in level.layers)
    return sum(
        x.trainable_count * x.avg_gradient_magnitude * x.param_update_magnitude for x in layers
    )
