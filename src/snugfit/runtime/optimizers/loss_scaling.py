"""Loss scaling for float16, by the rules of PyTorch's `GradScaler` and with its state."""

import torch

from snugfit import private_torch
from snugfit.errors import UsageError


class LossScale:
    """`has_overflowed` from when a gradient is found not to be finite, until the next `begin`."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler, self.has_overflowed = scaler, False
        self.value = scaler.get_scale()

    def begin(self) -> None:
        self.value, self.has_overflowed = self._scaler.get_scale(), False

    def end_update(self) -> None:
        scaler, value = self._scaler, self.value
        clean = private_torch.clean_updates_of(scaler) + 1
        if self.has_overflowed:
            value, clean = value * scaler.get_backoff_factor(), 0
        elif clean == scaler.get_growth_interval():
            grown = value * scaler.get_growth_factor()
            value, clean = grown if grown <= torch.finfo(torch.float32).max else value, 0
        private_torch.set_scale(scaler, value, clean)


def scale_for(scaler: object, optimizer: torch.optim.Optimizer | None) -> LossScale | None:
    if scaler is None:
        return None
    if not isinstance(scaler, torch.amp.GradScaler):
        raise UsageError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}.")
    if optimizer is None:
        raise UsageError(
            "scaler needs an optimizer, for unscaling is part of the update. With none, pass "
            "weight=scaler.get_scale() to the step, and use the scaler on your own update."
        )
    if not scaler.is_enabled():
        return None
    if any(p.dtype is torch.float16 for g in optimizer.param_groups for p in g["params"]):
        raise UsageError(
            "With a scaler, trainable weights cannot be float16, for their unscaled gradients "
            "would underflow. Keep them in float32, and compute under torch.autocast."
        )
    return LossScale(scaler)
