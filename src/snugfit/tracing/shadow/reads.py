"""Gives the user's code a tensor's real values in the middle of a step, as `.item()` asks for.

The graph shows the tensor, and waits while the shadow run goes on to its next read. A trace needs
real values too, since the code may log them. It computes them from the batch where that is cheap,
and otherwise stops, so that the graph so far can be run within the budget.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from snugfit import private_torch
from snugfit.graph import operations as ops
from snugfit.graph.values import View
from snugfit.sizes import MIB
from snugfit.tracing.guards import TraceGuard
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.shadow.call_log import Event
from snugfit.tracing.shadow.log_writer import LogWriter

_T = torch.Tensor
READERS = (
    *(_T.item, _T.tolist, _T.numpy, _T.__array__, _T.__repr__, _T.__format__),
    *(_T.__float__, _T.__int__, _T.__index__, _T.__complex__),
)
_LARGEST_READ_BYTES = _PROBED_BYTES = 4 * MIB


class ProbeNeeded(BaseException):
    """A read needs the graph so far to be run. `views` has the bytes of each value to keep."""

    def __init__(self, read: int, views: dict[int, View]) -> None:
        super().__init__()
        self.read, self.views = read, views


class ReadLogger:
    """`count` is the number of the trace's reads so far."""

    def __init__(self, writer: LogWriter, guard: TraceGuard, recorder: Recorder) -> None:
        self.count, self._writer, self._guard, self._recorder = 0, writer, guard, recorder
        self._probed: dict[int, torch.UntypedStorage] = {}

    def read(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._writer.log(Event.READ, args[:1])
        recorder, shown = self._recorder, args[0]
        if not recorder.builder.values[recorder.view_of(shown).value].temporary:
            # Only what the graph makes can be probed.
            shown = shown.detach().clone()
        fakes = [*filter(private_torch.is_fake, self._writer.encoder.fakes()), shown]
        probed = self._writer.policy.probed.get(self.count)
        for number, contents in (probed or {}).items():
            value = recorder.view_of(fakes[number]).value if number < len(fakes) else None
            if value is not None and int(recorder.builder.values[value].nbytes) == len(contents):
                self._probed[value] = contents.untyped_storage()
        view = recorder.view_of(shown)
        with self._guard.suspended():
            real = self._guard.compute(view, self._probed, probed is not None)
            result = None if real is None else function(real, *args[1:], **kwargs)
        if real is None:
            raise ProbeNeeded(self.count, self._worth_probing(view, fakes))
        if isinstance(result, np.ndarray) and result.base is not None:
            # A write to this copy would be lost, so it stops the trace.
            result.flags.writeable = False
        recorder.record(ops.SHOW, [shown], [], effect=True)
        self.count += 1
        return result

    def refilled(self, held: torch.Tensor) -> torch.Tensor:
        """How the graph reads a tensor that shadow runs write to, which may be after a read."""
        self._recorder.refilled.add(id(held))
        if not self.count:
            return held
        with self._recorder.paused():
            late = torch.empty(held.shape, dtype=held.dtype, device=held.device)
        self._recorder.record(ops.LATE_COPY, [held], [late], effect=True)
        return late

    def _worth_probing(self, read: View, fakes: Sequence[torch.Tensor]) -> dict[int, View]:
        """The value that is read, and the latest small ones, from which other reads may follow."""
        found: dict[int, tuple[int, View]] = {}
        values, room_bytes = self._recorder.builder.values, _PROBED_BYTES
        for number, fake in reversed([*enumerate(fakes)]):
            value = self._recorder.view_of(fake).value
            nbytes = int(values[value].nbytes)
            is_wanted = value == read.value or nbytes <= min(room_bytes, _PROBED_BYTES // 8)
            if is_wanted and values[value].temporary and value not in found:
                found[value] = number, View.contiguous(value, "uint8", (nbytes,))
                room_bytes -= nbytes
        return dict(found.values())


def is_read(function: Any, args: Any) -> bool:
    """A branch is not a read, since the graph that follows depends on it."""
    if function not in READERS or not isinstance(tensor := args[0], torch.Tensor):
        return False
    is_small = tensor.numel() * tensor.element_size() <= _LARGEST_READ_BYTES
    return bool(is_small) and not (
        private_torch.knows_value(tensor) or private_torch.is_batched(tensor)
    )
