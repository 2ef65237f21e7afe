"""The operations that reach outside the graph: checks, results, gradients and updates."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch

from snugfit.errors import NonFiniteError
from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Call, Thunk, nothing
from snugfit.planner.inner_regions import Region
from snugfit.runtime.chunking import staged, stretches_of
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.runtime.optimizers.chunks import UpdateObserver
from snugfit.runtime.optimizers.updater import Gradients, Updater
from snugfit.weights.scratch import locate
from snugfit.weights.storage import FileBytes

_EAGER = frozenset({*ops.OPAQUE, ops.ASSUME, ops.COUNT, ops.SHOW})
HANDLED = frozenset(
    {ops.CHECK, ops.RESULT, ops.CLIP_FACTOR, *ops.CONSUMERS, ops.OBSERVE, ops.CACHE, *_EAGER}
)


class EagerParts(Protocol):
    """Runs what a trace could not follow, and knows which gradients that has left out."""

    has_eager_code: bool

    @property
    def skipped(self) -> Set[Region]: ...

    def bind(self, call: Call) -> Thunk: ...

    def bind_turn(
        self, call: Call, room: Callable[[], AbstractContextManager[object]]
    ) -> Thunk: ...

    def take_turn(self, run_next: Callable[[], None]) -> None: ...

    def lacks(self, parameter: torch.Tensor) -> bool: ...


class GradientSender(Protocol):
    """Takes gradients to other workers. With none given, the one in `.grad` is final."""

    def offer(self, parameter: torch.Tensor, gradient: torch.Tensor | None = None) -> None: ...


def new_gradient(
    rooms: Mapping[int, torch.Tensor], meter: MemoryMeter, parameter: torch.Tensor
) -> torch.Tensor:
    """An uninitialised gradient. If it is paged, it is in the room that the plan has for it."""
    room = rooms.get(id(parameter))
    meter.make_room(parameter.nbytes if room is None else 0)
    return torch.empty_like(parameter) if room is None else room.detach()


@dataclass(eq=False)
class SideEffects:
    """`results` are those of the last run. `changed` says whether it has touched a weight yet.

    A GPU is not kept waiting while its loss is checked: the check is finished only before the first
    change, by when later work has been launched.
    """

    parameters: Sequence[torch.Tensor]
    meter: MemoryMeter
    updater: Updater | None = None
    clip_norm: float | None = None
    gradient_rooms: Mapping[int, torch.Tensor] = field(default_factory=dict)
    observer: UpdateObserver | None = None
    runner: EagerParts | None = None
    sender: GradientSender | None = None
    checks_loss: bool = True
    results: dict[int, torch.Tensor] = field(default_factory=dict)
    changed: bool = False
    _read_loss: Callable[[], float] | None = None

    @property
    def is_sampling(self) -> bool:
        return self.observer is not None and self.observer.is_sampling

    @property
    def is_predictable(self) -> bool:
        """Whether this run makes only the plan's own calls, with no eager code and no monitor."""
        return not (self.is_sampling or (self.runner and self.runner.has_eager_code))

    def begin(self) -> None:
        self.changed, self._read_loss = False, None

    def finish_check(self) -> None:
        """Raises `NonFiniteError` unless the loss is finite."""
        if read := self._read_loss:
            self._read_loss = None
            require_finite(read())

    def bind(self, call: Call) -> Thunk:
        name, args = call.operation.name, call.args
        if name in _EAGER:
            assert self.runner is not None
            return self.runner.bind(call)
        if name == ops.CHECK:
            return partial(self._start_check, args[0]) if self.checks_loss else nothing
        if name == ops.RESULT:
            return partial(self._result, *args)
        if name in (ops.OBSERVE, ops.CACHE):
            return partial(args[0], args[1])
        if name == ops.CLIP_FACTOR:
            return partial(self._clip, args[0], call.out)
        if name == ops.UPDATE:
            return self.bind_updates([call])
        consume = self._send if name == ops.SEND else self._accumulate
        return partial(consume, self.parameters[args[0]], args[2])

    def bind_updates(self, calls: Sequence[Call], scratch_bytes: int = 0) -> Thunk:
        """Binds updates that follow one another as one call. Each may need `scratch_bytes`."""
        pairs = [(self.parameters[call.args[0]], call.args[3]) for call in calls]
        return partial(self._update, pairs, calls[0].args[5], scratch_bytes)

    def paged_operands(self, operation: Operation) -> list[FileBytes]:
        """What an update or an accumulation will read from files."""
        parameter = self.parameters[operation.args[0]]
        if operation.name == ops.UPDATE and self.updater:
            return stretches_of([parameter, *self.updater.state_tensors(parameter)])
        return stretches_of([parameter.grad])

    def _start_check(self, loss: torch.Tensor) -> None:
        device = self.meter.device
        self._read_loss = device.read_later(loss)
        if device.is_host or not self.is_predictable:
            self.finish_check()

    def _begin_change(self) -> None:
        self.finish_check()
        self.changed = True

    def _result(self, index: int, tensor: torch.Tensor) -> None:
        self.meter.make_room(tensor.nbytes)
        self.results[index] = tensor.clone()

    def _clip(self, norms: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        assert self.clip_norm is not None
        assert self.updater is not None
        self.finish_check()
        if runner := self.runner:
            # Even a zero would change how the sum is rounded.
            pairs = zip(norms, self.parameters, strict=True)
            norms = [norm for norm, parameter in pairs if not runner.lacks(parameter)]
        out.copy_(self.updater.clip_factor(norms, self.clip_norm))

    def _update(
        self, gradients: Gradients, factor: torch.Tensor | None, scratch_bytes: int
    ) -> None:
        assert self.updater is not None
        if runner := self.runner:
            gradients = [pair for pair in gradients if not runner.lacks(pair[0])]
        if gradients:
            self._begin_change()
            self.updater.update(gradients, factor, self.meter.make_room, scratch_bytes)

    def _send(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        assert self.sender is not None
        self._begin_change()
        is_lacking = self.runner and self.runner.lacks(parameter)
        self.sender.offer(parameter, None if is_lacking else gradient)

    def _accumulate(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if not (self.runner and self.runner.lacks(parameter)):
            self._add(parameter, gradient)
        if self.sender:
            self._begin_change()
            self.sender.offer(parameter)

    def _add(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        self._begin_change()
        total = parameter.grad
        add = torch.Tensor.copy_ if total is None else torch.Tensor.add_
        if total is None:
            parameter.grad = total = new_gradient(self.gradient_rooms, self.meter, parameter)
        # A sum has the same bits in pieces.
        for part, addend in staged([total], [gradient], in_pieces=locate(total) is not None):
            add(part, addend)


def require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise NonFiniteError(
            f"The loss is {loss}",
            "no weight was changed. Lower the learning rate, and check "
            "that the batch has finite inputs and at least one label.",
        )
