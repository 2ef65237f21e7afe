"""Lets eager code call modules that are planned: what a trial and a step have in common.

Such an *inner call* gets copies of its arguments, and gives copies of its results. To autograd it
is one node, whose backward pass is planned too.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd.graph import GradientEdge

from snugfit import private_torch
from snugfit.eager.guard_failures import GuardFailure
from snugfit.eager.layouts import TensorLayout, TreeLayout
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.eager.rollback import is_ordinary
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import View
from snugfit.tracing.bytecode import is_users
from snugfit.tracing.graph_breaks import Extent, GraphBreak, Interruption, Stack
from snugfit.tracing.pytree import Structure
from snugfit.tracing.shadow.call_log import CallLog, ShadowPolicy
from snugfit.tracing.shadow.stand_ins import Withheld, count_in_use

Gradients = Sequence[torch.Tensor | None]


@dataclass
class InnerPolicy:
    """What the traces of one step have found out about inner calls, for the next trace.

    A call's first tensor is taken to be all that eager code wants of it, since logits that are only
    returned must not stop a head from being tiled.

    Attributes:
        unplanned: The ids of the modules that run eagerly with all that they call.
        all_results: The kinds of module whose other results are wanted too.
        all_gradients: Those whose results get other gradients than in a trial.
        runs, divergences: For each module's id, its shadow runs and those that have diverged.
    """

    shadow: ShadowPolicy
    unplanned: set[int] = field(default_factory=set)
    all_results: set[type] = field(default_factory=set)
    all_gradients: set[type] = field(default_factory=set)
    runs: Counter[int] = field(default_factory=Counter)
    divergences: Counter[int] = field(default_factory=Counter)

    @property
    def is_on(self) -> bool:
        """Across an inner call's edge, gradients are summed in another order than eager's."""
        return not self.shadow.is_exact


class Operand(NamedTuple):
    """An argument or a result of an inner call. A result may be the argument numbered `given`."""

    view: View
    place: torch.device
    requires_grad: bool
    given: int | None = None
    is_wanted: bool = True

    def layout(self, sizes: Sizes | None = None) -> TensorLayout:
        return TensorLayout.of_view(self.view, self.place, sizes)

    @property
    def is_copied(self) -> bool:
        return self.is_wanted and self.given is None


@dataclass(eq=False)
class InnerCall:
    """`stack` ends with the module. `seeded` numbers the copied results that get gradients.

    `trained` says for each of the module's weights whether it needed a gradient in this call.
    """

    stack: Stack
    arguments: tuple[Operand, ...]
    results: tuple[Operand, ...]
    weights: tuple[torch.Tensor, ...]
    trained: dict[torch.Tensor, bool]
    seeded: tuple[int, ...] = ()
    log: CallLog | None = None

    @property
    def copied(self) -> list[Operand]:
        return [result for result in self.results if result.is_copied]


class Ancestry(NamedTuple):
    """The trainable tensors behind some results, and each `(node, number)` on the way to them."""

    leaves: list[torch.Tensor]
    edges: set[tuple[Any, int]]


def nodes_behind(edges: Sequence[GradientEdge], first_node: int) -> Ancestry | None:
    """Returns None if one of the nodes is no newer than number `first_node`."""
    found = Ancestry([], {(edge.node, edge.output_nr) for edge in edges})
    waiting = list(seen := dict.fromkeys(edge.node for edge in edges))
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            found.leaves.append(node.variable)
        elif private_torch.node_number(node) <= first_node:
            return None
        for earlier, number in node.next_functions:
            if earlier is not None:
                found.edges.add((earlier, number))
                waiting += [] if earlier in seen else [earlier]
                seen[earlier] = None
    return found


class _Unwanted(torch.Tensor):
    """Stands for a result that is not copied out of the plan. Any use of it calls `on_use`."""

    on_use: Callable[[], NoReturn]
    __torch_function__ = private_torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        given = TreeLayout.of((args, kwargs), lambda *_: None)[1]
        next(tensor for tensor in given if isinstance(tensor, cls)).on_use()

    def _use(self, *_args: Any, **_kwargs: Any) -> Any:
        self.on_use()

    data_ptr = numpy = tolist = untyped_storage = register_hook = retain_grad = _use
    __dlpack__ = __deepcopy__ = __reduce_ex__ = _use
    __repr__: Any = _use
    requires_grad: Any = property(_use)
    grad_fn: Any = property(_use)


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, owner: Any, number: int, results: Any, *_inputs: Any) -> Any:
        context.owner, context.number = owner, number
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(tensor for tensor, has in results if not has))
        return tuple(tensor for tensor, _ in results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, None, None, None, *context.owner.pass_back(context.number, gradients)


class InnerCalls(ABC):
    """Takes over the calls of planned modules in one run of the opaque module that ends `stack`.

    All that needs a gradient in the run depends on `anchor`, so a backward pass reaches it all.
    """

    def __init__(self, stack: Stack, policy: InnerPolicy, tracker: OperationTracker) -> None:
        self.anchor, self.calls = torch.empty(0, requires_grad=True), list[InnerCall]()
        self._stack, self.policy, self._tracker = stack, policy, tracker
        self._lent: list[tuple[InnerCall, list[Any]]] = []
        self._is_forward = True

    @abstractmethod
    def _call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def _backward(self, number: int, gradients: Gradients) -> Gradients:
        """The gradients of a call's arguments, from those of its copied results."""

    @abstractmethod
    def _note_seeded(self, number: int, seeded: Set[int]) -> None:
        """Is told which of a call's copied results will get gradients."""

    @property
    def has_calls(self) -> bool:
        return bool(self.calls)

    @contextmanager
    def diverting(self) -> Iterator[None]:
        try:
            with private_torch.calls_through(self._call):
                yield
        except GraphBreak as error:
            # Only an object that was withheld raises this in eager code.
            holders = (call for call, lent in self._lent if Withheld in map(type, lent))
            if (call := next(holders, None)) is None:
                raise
            raise GuardFailure(error.cause, call.stack) from None

    def require_real(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if isinstance(tensor, _Unwanted):
                tensor.on_use()

    def end_forward(self, edges: Set[tuple[Any, int]]) -> None:
        """`edges` are all that lead to the opaque module's own results."""
        # A call that no edge reaches now may be reached in another step.
        self._is_forward, seeded = False, {n: set[int]() for n in range(len(self.calls))}
        for node, result in edges:
            if getattr(node, "owner", None) is self:
                seeded[node.number].add(result)
        for number, results in seeded.items():
            self._note_seeded(number, results)
        for call, lent in self._lent:
            objects = [item for item in lent if type(item) is Withheld]
            lent[:] = [item for item in lent if type(item) is not Withheld]
            if count_in_use(lent):
                self._want_all(call)
            if count_in_use(objects):
                raise GuardFailure("eager code keeps an object that it returns", call.stack)

    def pass_back(self, number: int, gradients: Gradients) -> Gradients:
        if self._is_forward:
            cause = "it takes a gradient through the modules that it calls"
            raise Interruption(GuardFailure(cause, self._stack, extent=Extent.ALL_INSIDE))
        return self._backward(number, gradients)

    def _can_be_planned(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether a call is made on ordinary tensors, with nothing of the user's in between."""
        self.require_real(inputs)
        return (
            all(is_ordinary(t) and not (t.is_conj() or t.is_neg()) for t in inputs)
            and private_torch.innermost_dispatch_mode() is self._tracker
            and not any(is_users(type(mode)) for mode in private_torch.function_modes())
            and not torch.is_inference_mode_enabled()
        )

    def _result(
        self,
        number: int,
        tree: TreeLayout,
        inputs: Sequence[torch.Tensor],
        copies: Sequence[torch.Tensor],
        sizes: Sizes | None = None,
    ) -> Any:
        """What the call returns to eager code, given the `copies` of its results."""
        call, tensors = self.calls[number], []
        pairs = [(t, result.requires_grad) for t, result in zip(copies, call.copied, strict=True)]
        apply: Any = _Planned.apply
        attached = iter(apply(self, number, pairs, self.anchor, *inputs) if pairs else ())
        tree = tree._replace(structure=_with_new_objects(tree.structure))
        lent: list[Any] = [*tree.structure.others()]
        for result in call.results:
            if result.given is not None:
                tensors.append(inputs[result.given])
            elif result.is_wanted:
                tensors.append(next(attached))
            else:
                tensors.append(self._unwanted(call, result.layout(sizes)))
                lent.append(tensors[-1])
        self._lent.append((call, lent))
        return tree.around(tensors)

    def _unwanted(self, call: InnerCall, layout: TensorLayout) -> _Unwanted:
        with private_torch.without_dispatch():
            like = layout._replace(place=torch.device("meta")).empty()
            tensor = private_torch.wrapper_tensor(_Unwanted, like, layout.place)
        tensor.on_use = lambda: self._want_all(call)
        return tensor

    def _want_all(self, call: InnerCall) -> NoReturn:
        self.policy.all_results.add(type(call.stack[-1]))
        raise Interruption(GuardFailure("another result is used", extent=Extent.NOTHING))


def _with_new_objects(structure: Structure) -> Structure:
    """Each run has objects of its own, so that it can tell whether they are kept."""
    if structure.kind is object:
        return structure._replace(label=Withheld(structure.label))
    return structure._replace(children=tuple(map(_with_new_objects, structure.children)))
