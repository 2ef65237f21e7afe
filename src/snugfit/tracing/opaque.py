"""A submodule as one operation that runs eagerly: a forward, a backward and measured scratch.

Nothing is held between the two but the inputs and the random state, for the backward runs the
submodule again. So it suits a part that changes no state, and whose outputs have fixed shapes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import private_torch
from snugfit.graph import operations as ops
from snugfit.tracing.nests import Structure, flatten, unflatten
from snugfit.tracing.recorder import Recorder


@dataclass(frozen=True, eq=False)
class OpaquePart:
    """One call of a module. `needs_gradient` has an entry for each input tensor."""

    module: torch.nn.Module
    arguments: Structure
    needs_gradient: tuple[bool, ...]
    autocast: torch.dtype | None

    def call(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Structure]:
        args, kwargs = unflatten(self.arguments, inputs)
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            result = type(self.module).forward(self.module, *args, **kwargs)
        outputs, structure = flatten(result, "output")
        return list(outputs.values()), structure

    def weights(self) -> list[torch.Tensor]:
        return list(self.module.parameters())

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs, then the random state that they started from."""
        state = torch.get_rng_state()
        return [*self.call(inputs)[0], state]

    def backward(
        self,
        inputs: Sequence[torch.Tensor],
        state: torch.Tensor,
        gradients: Sequence[torch.Tensor | None],
    ) -> list[torch.Tensor | None]:
        """The gradient of each input, then of each weight; None where none is needed."""
        pairs = zip(inputs, self.needs_gradient, strict=True)
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in pairs]
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(state.clone())
            outputs, _ = self.call(leaves)
        everything = [*leaves, *self.weights()]
        live = [
            (output, gradient)
            for output, gradient in zip(outputs, gradients, strict=True)
            if output.requires_grad and gradient is not None
        ]
        found = iter(
            torch.autograd.grad(
                [output for output, _ in live],
                [tensor for tensor in everything if tensor.requires_grad],
                [gradient for _, gradient in live],
                materialize_grads=True,
            )
        )
        return [next(found) if tensor.requires_grad else None for tensor in everything]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, recorder: Recorder, part: OpaquePart, samples: Any, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        count = len(part.needs_gradient)
        with recorder.paused():
            *outputs, state = [torch.empty(shape, dtype=dtype) for shape, dtype in samples]
        context.call = (recorder, (part, tensors[:count], tensors[count:]), state, tensors)
        recorder.record(ops.OPAQUE_FORWARD, context.call[1], [*outputs, state], random=True)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recorder, args, state, tensors = context.call
        with recorder.paused():
            results = [
                torch.empty(t.shape, dtype=t.dtype) if t.requires_grad else None for t in tensors
            ]
        recorder.record(ops.OPAQUE_BACKWARD, (*args, state, gradients), results)
        return (None, None, None, *results)


@contextmanager
def run_eagerly(module: torch.nn.Module, recorder: Recorder) -> Iterator[None]:
    """Inside, a call of `module` is recorded as one opaque operation."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        named, arguments = flatten((args, kwargs), "arguments")
        inputs = list(named.values())
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        part = OpaquePart(module, arguments, tuple(t.requires_grad for t in inputs), autocast)
        layouts = [(tuple(tensor.shape), tensor.dtype) for tensor in inputs]
        with (
            private_torch.without_dispatch_modes(),
            private_torch.without_function_modes(),
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
        ):
            outputs, structure = part.call([torch.zeros(s, dtype=d) for s, d in layouts])
            samples = [(t.shape, t.dtype) for t in (*outputs, torch.get_rng_state())]
        record: Any = _Recorded.apply
        return unflatten(structure, record(recorder, part, samples, *inputs, *part.weights()))

    module.forward = forward
    try:
        yield
    finally:
        vars(module).pop("forward", None)
