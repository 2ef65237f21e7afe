"""Runs one call of an opaque module eagerly, and keeps autograd's tape for its backward pass.

The module gets copies of its inputs, because the plan reuses their memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from snugfit import private_torch
from snugfit.eager.guard_failures import GuardFailure, eager_failure
from snugfit.eager.inner_calls import InnerCalls, nodes_behind
from snugfit.eager.layouts import TensorLayout, TreeLayout, copy_between
from snugfit.eager.opaque_records import CallSpec, Outcome
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.eager.rollback import is_ordinary
from snugfit.tracing.model_call import autocasting, hooks_replaced, isolated
from snugfit.tracing.pytree import first_floats
from snugfit.tracing.shadow.stand_ins import Withheld
from snugfit.tracing.tracer import Observers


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

    def __init__(self, request: CallSpec, tracker: OperationTracker, inner: InnerCalls) -> None:
        self.leaves: list[torch.Tensor] = []
        self._request, self._tracker, self._inner = request, tracker, inner
        self._anchor = inner.anchor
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
            self._inner.diverting(),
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
        self._inner.require_real(outputs)
        if not all(map(is_ordinary, outputs)):
            deed = "returns a tensor that is not an ordinary dense one"
            raise eager_failure(request.stack, deed, self._inner.has_calls)
        self._edges = [get_gradient_edge(t) if t.requires_grad else None for t in outputs]
        del result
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
        with (
            self._tracker.tracking(),
            _no_backward(),
            hooks_replaced(hooks),
            # The plan's own operations run inside, and a GPU's would be in another thread.
            torch.autograd.set_multithreading_enabled(False),
        ):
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
        found = nodes_behind([edge for edge in self._edges if edge], first_node)
        if found is None:
            deed = "uses a tensor that was computed elsewhere, and then stored"
            raise eager_failure(self._request.stack, deed)
        self.leaves = [leaf for leaf in found.leaves if leaf is not self._anchor]
        self._inner.end_forward(found.edges)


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
