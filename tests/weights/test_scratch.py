import sys
import time

import pytest

from snugfit import system
from snugfit.sizes import MIB
from snugfit.weights import scratch


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_paged_tensors_leave_memory_while_other_code_goes_through_them(tmp_path):
    tensor = scratch.ScratchMapping(tmp_path, 4 * MIB).take(4 * MIB).fill_(7)
    span, deadline = [(tensor.data_ptr(), tensor.nbytes)], time.monotonic() + 60
    assert system.absent_bytes(span) == 0
    with scratch.releasing():
        while system.absent_bytes(span) < tensor.nbytes:
            assert time.monotonic() < deadline
        assert tensor.eq(7).all()
    assert system.absent_bytes(span) == tensor.nbytes
