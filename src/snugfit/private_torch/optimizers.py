"""Optimizers' hooks and kernels, and the state of a `GradScaler`."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint


def has_custom_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether calling `step` does more than the class's own: others' hooks, or a patched method."""
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
    )
    tables = inspect.getmodule(torch.optim.Optimizer).__dict__
    patched = vars(optimizer).get("step")
    return bool(
        not all(getattr(hook, "makes_the_update", False) for hook in hooks)
        or tables["_global_optimizer_pre_hooks"]
        or tables["_global_optimizer_post_hooks"]
        or (patched is not None and not hasattr(patched, "_wrapped_by_lr_sched"))
    )


def count_step(steps: list[torch.Tensor]) -> None:
    if steps[0].is_cpu:
        torch._foreach_add_(steps, torch.ones((), dtype=torch.float32), alpha=1)
    else:
        torch._foreach_add_(steps, 1)


def fused_adam(
    parts: Sequence[list[torch.Tensor]], steps: list[torch.Tensor], group: Mapping[str, Any]
) -> None:
    """Call Adam's kernel directly: for a small weight, the public function's overhead dominates.

    `parts` are the weights, each kind of moment, and the gradients. `steps` include this step.
    """
    weights, first, second, *largest, gradients = parts
    if steps[0].device != weights[0].device:
        steps = list(torch.stack(steps).to(weights[0].device, non_blocking=True).unbind())
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = map(float, group["betas"])
    settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    moments = (first, second, largest[0] if largest else [])
    kernel(weights, gradients, *moments, steps, beta1=beta1, beta2=beta2, **settings)


def scale_of_calling_scaler() -> float | None:
    """From inside an optimizer's step, return the loss scale of any `GradScaler` that called it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_step = frame.f_code is torch.amp.GradScaler.step.__code__
        if is_step and (scaler := frame.f_locals["self"]).is_enabled():
            return float(scaler.get_scale())
    return None


def clean_updates_of(scaler: torch.amp.GradScaler) -> int:
    """Return the number of updates without overflow since the scale last changed."""
    return int(scaler.state_dict()["_growth_tracker"])


def set_scale(scaler: torch.amp.GradScaler, scale: float, clean_updates: int) -> None:
    scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": clean_updates})


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell schedulers that a step was taken, or they warn about the order of calls."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def without_hooks(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's attributes, with no hooks and no patched `step`."""
    return {
        name: type(member)() if re.fullmatch("_optimizer_(.*_)?hooks", name) else member
        for name, member in vars(optimizer).items()
        if name != "step"
    }


def unhooked_step(optimizer: torch.optim.Optimizer) -> None:
    """Call the class's own `step`, without the global hooks."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
