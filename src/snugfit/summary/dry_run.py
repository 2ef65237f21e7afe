"""Runs a forward pass on fake tensors, and counts what each module computes and saves."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from snugfit import private_torch
from snugfit.errors import CaptureError
from snugfit.graph import operations as ops
from snugfit.tracing.model_call import call_on
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import flatten, unflatten


@dataclass
class Activity:
    """The work of one module, without its children's. The shape is that of its first output."""

    calls: int = 0
    output_shape: tuple[int, ...] | None = None
    activation_bytes: int = 0
    multiply_adds: int = 0


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _recurrent_flops(inputs: Any, first: Any, second: Any, *_: Any, **__: Any) -> int:
    return int(2 * math.prod(inputs[:-1]) * (math.prod(first) + math.prod(second)))


# PyTorch's own counter leaves out these CPU operators.
_MORE_FLOPS = {
    ops.CPU_ATTENTION: _attention_flops,
    "aten.mkldnn_rnn_layer.default": _recurrent_flops,
    "aten.mv.default": lambda matrix, *_, **__: 2 * math.prod(matrix),
    "aten.dot.default": lambda vector, *_, **__: 2 * math.prod(vector),
}


class _Caller(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, fn: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.model, self.fn = model, fn

    def forward(self, batch: Any) -> Any:
        return self.fn(self.model, batch)


class _ActivityCounter:
    def __init__(self, model: torch.nn.Module, weights: list[torch.Tensor]) -> None:
        self.activities: dict[int, Activity] = defaultdict(Activity)
        more = {private_torch.operator_named(n).overloadpacket: f for n, f in _MORE_FLOPS.items()}
        self.flops = FlopCounterMode(display=False, custom_mapping=more)
        self._running, self._counted_flops = [model], 0
        self._seen = {id(storage): storage for storage in (t.untyped_storage() for t in weights)}

    def enter(self, module: torch.nn.Module, _args: Any) -> None:
        self.charge()
        self._running.append(module)

    def leave(self, module: torch.nn.Module, _args: Any, output: Any) -> None:
        self.charge()
        activity = self.activities[id(self._running.pop())]
        activity.calls += 1
        activity.output_shape = _first_shape(output)

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in self._seen:
            self._seen[id(storage)] = storage
            self.activities[id(self._running[-1])].activation_bytes += storage.nbytes()
        return tensor

    def charge(self) -> None:
        before, self._counted_flops = self._counted_flops, self.flops.get_total_flops()
        self.activities[id(self._running[-1])].multiply_adds += (self._counted_flops - before) // 2


def dry_run(
    model: torch.nn.Module, batch: Any, fn: Callable[[Any, Any], Any] | None
) -> dict[int, Activity]:
    """Return activities by module id. A storage that two modules save counts for the first."""
    inputs, structure = flatten(batch, "batch")
    caller = _Caller(model, fn or call_on)
    weights = dict((*caller.named_parameters(), *caller.named_buffers()))
    with _left_as_it_was(model), ExitStack() as stack:
        mode = stack.enter_context(private_torch.fake_tensors())
        mode.allow_non_fake_inputs = True
        fakes = {name: _fake(tensor) for name, tensor in weights.items()}
        counter = _ActivityCounter(model, list(fakes.values()))
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(counter.enter))
            stack.enter_context(module.register_forward_hook(counter.leave))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(counter.save, lambda t: t))
        stack.enter_context(counter.flops)
        fake_batch = unflatten(structure, [_fake(tensor) for tensor in inputs.values()])
        try:
            torch.func.functional_call(caller, fakes, (fake_batch,))
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            if isinstance(error, private_torch.VALUE_DEPENDENT):
                cause = "what it does depends on a tensor's values"
            raise CaptureError(
                f"Cannot run the model on the shapes of this batch: {cause.rstrip('.')}. "
                "Check the batch, or leave it out to count the weights alone."
            ) from error
        counter.charge()
    return counter.activities


@contextmanager
def _left_as_it_was(model: torch.nn.Module) -> Iterator[None]:
    state, fused = PythonState({"model": model}), torch.backends.mha.get_fastpath_enabled()
    # The fused kernel would hide an attention layer's matmuls.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.enable_grad(), private_torch.without_fake_logs():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        state.restore()


def _fake(tensor: torch.Tensor) -> torch.Tensor:
    options: dict[str, Any] = {"dtype": tensor.dtype, "requires_grad": tensor.requires_grad}
    if tensor.layout is not torch.strided:
        return torch.empty(tensor.shape, **options)
    return torch.empty_strided(tensor.shape, tensor.stride(), **options)


def _first_shape(output: Any) -> tuple[int, ...] | None:
    """Return the first tensor's shape, skipping a scalar loss that comes before other tensors."""
    if isinstance(output, torch.Tensor):
        return tuple(output.shape)
    parts = output.values() if isinstance(output, Mapping) else output
    shapes = list(map(_first_shape, parts)) if isinstance(output, Mapping | list | tuple) else []
    return next(filter(None, shapes), () if () in shapes else None)
