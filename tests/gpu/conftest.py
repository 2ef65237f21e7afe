"""These run on a GPU, or on the simulated one: see `make gpu` and `make test`."""

import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def empty_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.synchronize()
