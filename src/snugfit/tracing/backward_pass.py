"""Records the backward pass of a trace, with the hooks on its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.errors import UsageError
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Phase
from snugfit.graph.values import View
from snugfit.tracing.graph_breaks import Untraceable
from snugfit.tracing.model_call import (
    NO_AUTOCAST,
    autocasting,
    hooks_replaced,
)
from snugfit.tracing.recorder import Recorder

NOT_IN_OPTIMIZER = (
    "are not in the optimizer, so they get no gradients. Freeze them, or pass a list of optimizers."
)


@dataclass(frozen=True, eq=False)
class Gradient:
    """A parameter and its views. `gradient` is None where the step itself adds to `.grad`."""

    parameter: torch.Tensor
    weight: View
    gradient: View | None


def record_backward(
    recorder: Recorder,
    loss: torch.Tensor,
    weight: torch.Tensor,
    trained: Sequence[torch.Tensor] | None,
    names: Mapping[int, str],
) -> tuple[Gradient, ...]:
    used = {id(t): t for t in recorder.seen.values() if t.requires_grad}
    # The model's own order is the one in which eager code sums the norm for clipping.
    order = [key for key in names if key in used] + [key for key in used if key not in names]
    if trained is not None:
        wanted = {id(tensor) for tensor in trained}
        if left := [names.get(key, "a tensor outside it") for key in order if key not in wanted]:
            recorder.builder.notes.append(
                f"{len(left)} trainable tensors, such as {left[0]}, {NOT_IN_OPTIMIZER}"
            )
        order = [key for key in order if key in wanted]
    if not order:
        raise UsageError(
            "The loss depends on none of the optimizer's parameters. Was the optimizer made for "
            "this model?"
        )
    for key in order:
        if private_torch.has_accumulation_hooks(used[key]):
            cause = f"{names.get(key, 'a parameter')} has a hook that follows its .grad"
            raise Untraceable(cause, "Use register_hook", is_reversible=False)
    parameters = [used[key] for key in order]
    recorder.phase = Phase.BACKWARD
    hooks = {p: partial(_record_hooks, recorder, p) for p in parameters}
    with autocasting(NO_AUTOCAST), hooks_replaced(hooks, only_hooked=True):
        seed = weight.to(loss.device, loss.dtype).view(loss.shape)
        found = private_torch.gradients([loss], [seed], parameters)
    return tuple(
        Gradient(parameter, recorder.view_of(parameter), recorder.view_of(gradient))
        for parameter, gradient in zip(parameters, found, strict=True)
        if gradient is not None
    )


def _record_hooks(recorder: Recorder, parameter: torch.Tensor, gradient: Any) -> Any:
    if gradient is None:
        return None
    with recorder.paused():
        result = torch.empty_like(gradient)
    args = [Handle(recorder.slot_for([parameter])), gradient, parameter]
    recorder.record(ops.HOOK, args, [result], effect=True)
    return result
