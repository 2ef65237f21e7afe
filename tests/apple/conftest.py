"""These run on Apple's GPU, or on its stand-in: see `make test`."""

import pytest
import torch


@pytest.fixture(autouse=True)
def apples_gpu():
    if not torch.backends.mps.is_available():
        pytest.skip("needs Apple's GPU")
