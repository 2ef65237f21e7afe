"""These run on a GPU, or on the simulated one: see `make gpu` and `make test`."""

import gc

import pytest
import torch

from snugfit.doctor import preflight
from snugfit.doctor.checks import Diagnosis, Setting


@pytest.fixture(autouse=True)
def empty_gpu(own_cache):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # The doctor has tests of its own.
    for precision in (None, "float32", "bfloat16", "float16"):
        preflight.remember(
            Setting(precision=precision), torch.cuda.get_device_name(), Diagnosis([])
        )
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.synchronize()
