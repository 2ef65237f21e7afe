"""Runs one call of an opaque module eagerly, and keeps autograd's tape for its backward pass.

The module gets copies of its inputs, because the plan reuses their memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from snugfit import private_torch
from snugfit.eager.guard_failures import GuardFailure, eager_failure
from snugfit.eager.operation_tracking import OperationMemory, OperationTracker
from snugfit.eager.rollback import is_plain
from snugfit.graph.costs import Cost
from snugfit.tracing.graph_breaks import Stack
from snugfit.tracing.model_call import Autocast, autocasting, hooks_replaced, isolated
from snugfit.tracing.pytree import Structure, first_floats, flatten, unflatten
from snugfit.tracing.shadow.stand_ins import Withheld
from snugfit.tracing.tracer import Observers


class TensorLayout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    place: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.place)

    def holds(self, other: "TensorLayout") -> bool:
        """Whether the two put each element in the same place."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        is_alike = (self[:2], self.place) == (other[:2], other.place)
        return is_alike and all(n < 2 or a == b for n, a, b in steps)


class TreeLayout(NamedTuple):
    """A pytree without its distinct tensors. `places` says which of those each leaf is."""

    structure: Structure
    places: tuple[int, ...]

    @classmethod
    def of(
        cls, tree: Any, other: Callable[[Any, str], object]
    ) -> tuple["TreeLayout", list[torch.Tensor]]:
        named, structure = flatten(tree, "", other)
        numbers = {tensor: n for n, tensor in enumerate(dict.fromkeys(named.values()))}
        return cls(structure, tuple(numbers[t] for t in named.values())), list(numbers)

    def around(self, tensors: Sequence[torch.Tensor]) -> Any:
        return unflatten(self.structure, [tensors[place] for place in self.places])


@dataclass(frozen=True)
class CallSpec:
    """A description of a call, without its tensors' values. `stack` ends with the module."""

    stack: Stack = field(compare=False)
    ids: tuple[int, ...]
    arguments: TreeLayout
    layouts: tuple[TensorLayout, ...]
    needs_gradient: tuple[bool, ...]
    autocast: Autocast
    with_gradients: bool


@dataclass(frozen=True)
class Outcome:
    """A result without its tensors' values. `is_shared` means that one aliases another tensor."""

    result: TreeLayout
    layouts: tuple[TensorLayout, ...]
    has_gradient: tuple[bool, ...]
    is_shared: bool


@dataclass(frozen=True)
class MemoryUsage:
    """The memory that a trial run took. `saved_bytes` may wait in a file, and `held_bytes` not."""

    forward: Cost
    backward: Cost
    saved_bytes: int
    held_bytes: int
    headroom: OperationMemory


@dataclass(frozen=True, eq=False)
class OpaqueModule:
    """A call as its trial found it. `gradients` are laid out for the inputs, then the `weights`."""

    request: CallSpec
    outcome: Outcome
    weights: tuple[torch.Tensor, ...]
    gradients: tuple[TensorLayout, ...]
    usage: MemoryUsage
    observers: Observers


def copy_between(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy between two tensors of one layout, in which elements may overlap."""
    steps = zip(target.shape, target.stride(), strict=True)
    span = 1 + sum((n - 1) * step for n, step in steps) if target.numel() else 0
    target.as_strided([span], [1]).copy_(source.as_strided([span], [1]))
    return target


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return copy_between(TensorLayout.of(tensor).empty(), tensor)


class _InputCopy(torch.autograd.Function):
    """Copies an input. The copy has a history, as in eager PyTorch, but is not kept by it."""

    @staticmethod
    def forward(context: Any, _anchor: Any, given: list[torch.Tensor], receive: Any) -> Any:
        context.receive = receive
        context.set_materialize_grads(False)
        return _copy_of(given[0])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        context.receive(*gradients)
        return None, None, None


class OpaqueRun:
    """One run of a call. `leaves` are the trainable tensors that its forward pass used."""

    def __init__(self, request: CallSpec, tracker: OperationTracker) -> None:
        self.leaves: list[torch.Tensor] = []
        self._request, self._tracker = request, tracker
        self._anchor = torch.empty(0, requires_grad=True)
        self._edges: list[GradientEdge | None] = []
        self._receivers: list[Callable[[int, torch.Tensor], None]] = []

    def forward(
        self, inputs: Sequence[torch.Tensor], observers: Observers
    ) -> tuple[Outcome, list[torch.Tensor]]:
        """Run the module. Raises `GuardFailure` for what the graph around it could not follow."""
        request, first_node = self._request, private_torch.latest_node_number()
        with (
            self._tracker.tracking(),
            isolated(request.with_gradients),
            autocasting(request.autocast),
            _no_backward(),
            observing(observers),
        ):
            copies = [self._enter(number, tensor) for number, tensor in enumerate(inputs)]
            versions = list(map(private_torch.version_of, copies))
            arguments = request.arguments.around(copies)
            result = private_torch.call_with_hooks(request.stack[-1], *arguments[0], **arguments[1])
        tree, after = TreeLayout.of(arguments, lambda item, _: item)
        if (
            tree != request.arguments
            or list(map(id, after)) != list(map(id, copies))
            or list(map(private_torch.version_of, copies)) != versions
        ):
            raise eager_failure(request.stack, "changes an argument in place")
        tree, outputs = TreeLayout.of(result, Withheld)
        if not all(type(t) in (torch.Tensor, torch.nn.Parameter) and is_plain(t) for t in outputs):
            raise eager_failure(request.stack, "returns a tensor that is not an ordinary dense one")
        self._edges = [get_gradient_edge(t) if t.requires_grad else None for t in outputs]
        self._find_leaves(first_node)
        storages = [tensor.untyped_storage() for tensor in (*copies, *outputs)]
        is_shared = len(set(storages)) < len(storages) or not all(
            map(self._tracker.is_own, outputs)
        )
        has_gradient = tuple(tensor.requires_grad for tensor in outputs)
        outputs = [tensor.detach().resolve_conj().resolve_neg() for tensor in outputs]
        return Outcome(tree, tuple(map(TensorLayout.of, outputs)), has_gradient, is_shared), outputs

    def backward(
        self,
        gradients: Sequence[torch.Tensor | None],
        weights: Sequence[torch.Tensor],
        receive: Callable[[int, torch.Tensor], None],
    ) -> None:
        """Run autograd. `receive` is lent each gradient, numbered among inputs and weights."""
        pairs = zip(self._edges, gradients, strict=True)
        live = [(edge, given) for edge, given in pairs if edge is not None and given is not None]
        self._edges = []
        self._receivers[:] = [receive]

        def take(number: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None:
                return None
            receive(number, gradient)
            # Autograd would hold all the weights' gradients until the end.
            return gradient if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

        numbered = enumerate(weights, start=len(self._request.layouts))
        hooks = {weight: partial(take, number) for number, weight in numbered}
        with self._tracker.tracking(), _no_backward(), hooks_replaced(hooks):
            if live:
                # The plan may use a gradient again, and eager code may write to it.
                seeds = [_copy_of(given) for _, given in live]
                torch.autograd.grad(
                    [edge for edge, _ in live], [self._anchor, *weights], seeds, allow_unused=True
                )

    def _enter(self, number: int, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if not self._request.needs_gradient[number]:
            return _copy_of(tensor)
        receive = partial(_pass_on, self._receivers, number)
        with torch.enable_grad():
            copy: torch.Tensor = _InputCopy.apply(self._anchor, [tensor], receive)  # type: ignore[no-untyped-call]
        return copy

    def _find_leaves(self, first_node: int) -> None:
        waiting = [edge.node for edge in self._edges if edge]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            if hasattr(node, "variable"):
                if node.variable is not self._anchor:
                    self.leaves.append(node.variable)
            elif private_torch.node_number(node) <= first_node:
                raise eager_failure(
                    self._request.stack,
                    "uses a tensor that was computed elsewhere, and then stored",
                )
            fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
            seen |= fresh
            waiting += fresh


def _pass_on(receivers: list[Any], number: int, gradient: torch.Tensor | None) -> None:
    # Eager code may take gradients of its own during the forward pass.
    if receivers and gradient is not None:
        receivers[0](number, gradient)


@contextmanager
def _no_backward() -> Iterator[None]:
    """Refuse `backward()`. It would fill `.grad` unplanned, so the whole step must run eagerly."""

    def refuse(*_args: object, **_kwargs: object) -> None:
        raise GuardFailure("eager code calls backward() itself")

    backward, torch.autograd.backward = torch.autograd.backward, refuse
    try:
        yield
    finally:
        torch.autograd.backward = backward


@contextmanager
def observing(observers: Observers) -> Iterator[None]:
    def show(observer: Any, _module: object, _args: object, result: Any) -> None:
        if (output := first_floats(result)) is not None:
            observer(output.detach())

    with ExitStack() as stack:
        for module, observer in observers.items():
            if observer:
                stack.enter_context(module.register_forward_hook(partial(show, observer)))
        yield
