import pytest
import torch

from snugfit import system
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.sizes import MIB

pytestmark = pytest.mark.skipif(system.allocator_name() != "glibc", reason="it needs a steady heap")

ROW = torch.ones(2 * MIB)
CALLS = {
    "small": (lambda: ROW + 1, False),
    "large": (lambda: ROW.repeat(8), True),
    "of another shape": (lambda: ROW[1:] + 1, True),
    "sized by values": (lambda: ROW.nonzero(), True),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_heap_is_trimmed_only_before_a_call_that_might_not_fit(name, monkeypatch):
    trial, (call, is_trimmed) = OperationTracker(None, None), CALLS[name]
    with system.steady_heap(), trial.tracking():
        for tried in ("large", "small", "sized by values"):
            CALLS[tried][0]()
    tracker, trims = OperationTracker(None, None, meter := MemoryMeter()), []
    tracker.headroom = trial.headroom
    monkeypatch.setattr(system, "trim_heap", lambda: trims.append(1))
    meter.start(system.resident_bytes() + 48 * MIB)
    with tracker.tracking():
        call()
        assert bool(trims) == is_trimmed
