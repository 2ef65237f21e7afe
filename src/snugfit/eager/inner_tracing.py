"""Traces the modules that an opaque module calls, in the middle of its trial run.

Each call's operations are set aside until the trial has ended, and the eager code goes on with
made-up results. So the trial does none of their arithmetic, and takes none of their memory.
"""

import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from snugfit import private_torch
from snugfit.eager.graph_slice import GraphSlice
from snugfit.eager.inner_calls import (
    Gradients,
    InnerCall,
    InnerCalls,
    InnerPolicy,
    Operand,
    nodes_behind,
)
from snugfit.eager.layouts import SizeGuesser, TensorLayout, TreeLayout, copy_into
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.errors import SnugfitError
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Operation
from snugfit.tracing.explanations import explained
from snugfit.tracing.graph_breaks import GraphBreak, Interruption, Untraceable
from snugfit.tracing.model_call import Autocast, as_traced, autocast_types, autocasting
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.shadow.call_logger import CallLogger
from snugfit.tracing.shadow.stand_ins import Withheld
from snugfit.tracing.tracer import Recording


class _Request(NamedTuple):
    """A call's arguments and modes, which a sibling that was not called can be traced with too."""

    tree: TreeLayout
    layouts: list[TensorLayout]
    needs_gradient: list[bool]
    autocast: Autocast
    with_gradients: bool


@dataclass(frozen=True)
class TracedCall:
    """An inner call's forward `operations`, and the fakes that its backward pass starts from."""

    call: InnerCall
    request: _Request
    operations: list[Operation]
    logger: CallLogger
    inputs: list[torch.Tensor]
    copied: list[torch.Tensor]
    result: TreeLayout


class InnerTracer(InnerCalls):
    """`opaque` has the ids of the modules that cannot be traced. `fill` makes up a result.

    `passed` numbers the calls that the backward pass has come through, in its order.
    """

    def __init__(
        self,
        recording: Recording,
        opaque: Collection[int],
        policy: InnerPolicy,
        tracker: OperationTracker,
        guesser: SizeGuesser,
        fill: Callable[[torch.Tensor], object],
    ) -> None:
        super().__init__(recording.guard.stack(), policy, tracker)
        self.traced, self.passed = list[TracedCall](), list[int]()
        self._recording, self._opaque, self._guesser, self._fill = recording, opaque, guesser, fill
        self._is_on = policy.is_on and id(self._stack[-1]) not in policy.unplanned
        self._ran_eagerly: set[int] = set()
        lists = (m for m in self._stack[-1].modules() if isinstance(m, torch.nn.ModuleList))
        self._siblings = {id(member): list(members) for members in lists for member in members}

    def with_siblings(self) -> list[TracedCall]:
        """The calls, and in their turn the layers of each list that this trial has left out."""
        found: list[TracedCall] = []
        called = {id(call.stack[-1]) for call in self.calls} | self._ran_eagerly
        for number, traced in enumerate(self.traced):
            module = traced.call.stack[-1]
            siblings = self._siblings.get(id(module), [module])
            place = next(n for n, sibling in enumerate(siblings) if sibling is module)
            later = {id(call.stack[-1]) for call in self.calls[number + 1 :]}
            is_last = later.isdisjoint(map(id, siblings[place + 1 :]))
            for sibling in siblings[: None if is_last else place + 1]:
                if sibling is module:
                    found.append(traced)
                elif id(sibling) not in called and self._is_like(sibling, module):
                    called.add(id(sibling))
                    found.append(self._trace(sibling, traced.request))
                    found[-1].call.seeded = self._all_seeded(found[-1].call, traced.call.seeded)
        return found

    def is_optional(self, call: InnerCall) -> bool:
        """Whether it is one of a list of layers, which a step may well leave out."""
        return id(call.stack[-1]) in self._siblings

    def _is_like(self, sibling: torch.nn.Module, module: torch.nn.Module) -> bool:
        shapes = ([p.shape for p in member.parameters()] for member in (sibling, module))
        is_alike = type(sibling) is type(module) and next(shapes) == next(shapes)
        # It is traced out of its turn, so it would see a later version of a buffer that it shares.
        others = (call.stack[-1].buffers() for call in self.calls)
        shares_buffer = not set(sibling.buffers()).isdisjoint(chain(*others))
        return is_alike and not shares_buffer and self._is_worth_tracing(sibling)

    def _is_worth_tracing(self, module: torch.nn.Module) -> bool:
        return (
            self._recording.state.knows(module)
            and next(module.parameters(), None) is not None
            and not any(id(inner) in self._opaque for inner in module.modules())
        )

    def _call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if self._is_on and id(module) not in self._ran_eagerly and self._is_worth_tracing(module):
            tree, inputs = TreeLayout.of((args, kwargs), lambda item, _: item)
            if self._can_be_planned(inputs) and self._is_same_each_time(tree, inputs):
                return self._made_up(module, tree, inputs)
        if any(call.stack[-1] is module for call in self.calls):
            cause = "only some of its calls can be traced"
            raise Interruption(Untraceable(cause, causes={(*self._stack, module): cause}))
        self._ran_eagerly.add(id(module))
        was_on, self._is_on = self._is_on, self._is_on and id(module) not in self.policy.unplanned
        try:
            return private_torch.call_with_hooks(module, *args, **kwargs)
        finally:
            self._is_on = was_on

    def _is_same_each_time(self, tree: TreeLayout, inputs: Sequence[torch.Tensor]) -> bool:
        """Not so for a new object such as a cache of keys, or for the rows that a router chose."""
        known = self._recording.state.knows
        is_counted = any(t.dim() and t.shape[0] in self._tracker.counts for t in inputs)
        return not is_counted and all(map(known, tree.structure.others()))

    def _made_up(self, module: Any, tree: TreeLayout, inputs: list[torch.Tensor]) -> Any:
        layouts = [x if x.is_broadcast else x.dense() for x in map(TensorLayout.of, inputs)]
        is_training = torch.is_grad_enabled()
        needs = [is_training and tensor.requires_grad for tensor in inputs]
        if is_training and inputs and inputs[0].is_floating_point():
            # Another step may run a layer before this one that the trial has left out.
            siblings = self._siblings.get(id(module), [module])
            earlier = siblings[: [*map(id, siblings)].index(id(module))]
            needs[0] |= any(p.requires_grad for layer in earlier for p in layer.parameters())
        with self._tracker.paused():
            traced = self._trace(
                module, _Request(tree, layouts, needs, autocast_types(), is_training)
            )
        self.traced.append(traced)
        self.calls.append(traced.call)
        with torch.no_grad():
            copies = self._sample_results(traced, inputs)
        return self._result(len(self.calls) - 1, traced.result, inputs, copies)

    def _sample_results(self, traced: TracedCall, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Whole numbers are computed, so that they are valid as indices."""
        recorder, call, copies = self._recording.recorder, traced.call, []
        for result in call.copied:
            copies.append(copy := result.layout().dense().empty())
            if copy.is_floating_point() or copy.is_complex():
                self._fill(copy)
                continue
            with private_torch.without_dispatch_modes():
                given = {
                    argument.view.value: copy_into(
                        argument.layout().empty(), real
                    ).untyped_storage()
                    for argument, real in zip(call.arguments, inputs, strict=True)
                }
                graph = recorder.builder.build(traced.operations)
                piece = GraphSlice(graph, recorder.slots, recorder.device, [result.view], given)
                copy.copy_(piece.compute(self._recording.inputs)[0])
        return copies

    def _backward(self, number: int, gradients: Gradients) -> Gradients:
        with self._tracker.paused():
            self.passed.append(number)
        arguments = self.calls[number].arguments
        return [x.layout().dense().empty().zero_() if x.requires_grad else None for x in arguments]

    def _note_seeded(self, number: int, seeded: Set[int]) -> None:
        self.calls[number].seeded = self._all_seeded(self.calls[number], seeded)

    def _all_seeded(self, call: InnerCall, seeded: Collection[int]) -> tuple[int, ...]:
        is_open = type(call.stack[-1]) in self.policy.all_gradients
        copied = enumerate(call.copied)
        return tuple(n for n, result in copied if result.requires_grad and (is_open or n in seeded))

    def _trace(self, module: torch.nn.Module, request: _Request) -> TracedCall:
        recorder, guard = self._recording.recorder, self._recording.guard
        first, stack = len(recorder.builder.operations), (*self._stack, module)
        hooks, passed = private_torch.global_module_hooks(), [*request.tree.structure.others()]
        roots = {type(module).__name__: module, "an argument": passed, "global module hooks": hooks}
        # transformers gathers its layers' outputs in one.
        roots["a context variable"] = [*contextvars.copy_context().values()]
        state = PythonState(roots)
        try:
            with self._tracing(request):
                traced = self._record(module, request, state)
            held = PythonState(roots).tensors() if state.first_change() else ()
            if any(map(private_torch.is_fake, held)):
                raise GraphBreak("it stores a tensor", "")
            traced.logger.unseal_changed()
        except (GraphBreak, Exception) as error:
            failure = error if isinstance(error, SnugfitError) else explained(error, guard)
            if isinstance(failure, Untraceable):
                causes = failure.causes.items()
                failure.causes = {s if len(s) > len(stack) else stack: text for s, text in causes}
            raise Interruption(failure) from error
        operations = _kept_in_turn(recorder.builder.operations[first:], recorder.builder.values)
        del recorder.builder.operations[first:]
        return replace(traced, operations=operations)

    @contextmanager
    def _tracing(self, request: _Request) -> Iterator[None]:
        recording = self._recording
        with ExitStack() as stack:
            stack.enter_context(autocasting(request.autocast))
            stack.enter_context(as_traced(forward_only=not request.with_gradients))
            stack.enter_context(recording.guard.resumed())
            stack.enter_context(recording.mode)
            stack.enter_context(recording.recorder)
            yield

    def _record(self, module: torch.nn.Module, request: _Request, state: PythonState) -> TracedCall:
        recorder, first_node = self._recording.recorder, private_torch.latest_node_number()
        inputs = [*map(self._guesser.fake, request.layouts)]
        # Its place among the calls is known only once the trial has ended.
        recorder.record(ops.INNER_ARGUMENTS, (Handle(0), 0), inputs, effect=True)
        with private_torch.without_function_modes():
            for fake, needs_gradient in zip(inputs, request.needs_gradient, strict=True):
                fake.requires_grad_(needs_gradient)
            arguments = [Operand(recorder.view_of(t), t.device, t.requires_grad) for t in inputs]
            trained: dict[torch.Tensor, bool] = {
                weight: weight.requires_grad for weight in module.parameters()
            }
        args, kwargs = request.tree.around(inputs)
        logger = CallLogger(self.policy.shadow, self._recording.guard, recorder, state)
        with logger.active():
            result = logger.run(module, inputs, partial(module, *args, **kwargs), is_sealed=False)
        with private_torch.without_function_modes():
            tree, outputs = TreeLayout.of(result, Withheld)
            logger.log_return(outputs)
            after, same = TreeLayout.of((args, kwargs), lambda item, _: item)
            versions = [recorder.view_of(fake).value for fake in same]
            if after != request.tree or versions != [x.view.value for x in arguments]:
                raise GraphBreak("it changes an argument in place", "")
            results = self._operands(module, inputs, outputs)
            copied = [t for t, result in zip(outputs, results, strict=True) if result.is_copied]
            edges = [get_gradient_edge(t) for t in copied if t.requires_grad]
            if (found := nodes_behind(edges, first_node)) is None:
                raise GraphBreak("it uses a tensor that was computed elsewhere", "")
            self._guesser.learn(outputs)
        weights = tuple(leaf for leaf in found.leaves if not private_torch.is_fake(leaf))
        call = InnerCall((*self._stack, module), tuple(arguments), results, weights, trained)
        return TracedCall(call, request, [], logger, inputs, copied, tree)

    def _operands(
        self, module: torch.nn.Module, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> tuple[Operand, ...]:
        """A copy could not share its memory, so no two results may, nor one and anything else."""
        recorder, found = self._recording.recorder, []
        taken = {recorder.view_of(fake).value for fake in inputs}
        for number, output in enumerate(outputs):
            view = recorder.view_of(output)
            given = next((n for n, fake in enumerate(inputs) if fake is output), None)
            is_wanted = not number or type(module) in self.policy.all_results
            found.append(Operand(view, output.device, output.requires_grad, given, is_wanted))
            if found[-1].is_copied:
                if view.value in taken or not recorder.builder.values[view.value].temporary:
                    raise GraphBreak("it returns a view of another tensor", "")
                taken.add(view.value)
        return tuple(found)


def _kept_in_turn(operations: list[Operation], values: Sequence[Any]) -> list[Operation]:
    """A write to a buffer gets an effect, unless the arguments already tie it to this call."""
    tied, found = set(operations[0].writes), []
    for operation in operations:
        is_tied = not tied.isdisjoint(operation.reads)
        tied.update(value for value in operation.writes if is_tied and values[value].temporary)
        is_write = any(not values[old].temporary for old, _ in operation.overwrites)
        found.append(replace(operation, effect=True) if is_write and not is_tied else operation)
    return found
