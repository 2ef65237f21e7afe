import os

import pytest
import torch

import snugfit
from snugfit.weights.storage import FileBytes, WeightsFile, read_into


@pytest.fixture
def numbers(tmp_path):
    (numbers := torch.randn(1_000_003)).numpy().tofile(tmp_path / "weights")
    return numbers


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stretch_of_a_file_is_read_and_no_more(numbers, tmp_path, dtype):
    stored = FileBytes(WeightsFile(tmp_path / "weights"), 12, torch.float32, (999_001,))
    out = torch.zeros(999_003, dtype=dtype)
    read_into(stored, out[1:-1])
    assert out.equal(torch.nn.functional.pad(numbers[3:999_004], (1, 1)).to(dtype))


@pytest.mark.parametrize(("nbytes", "message"), [(10**6, "cut short"), (10**7, "changed while")])
def test_a_file_that_changes_is_named(numbers, tmp_path, nbytes, message):
    stored = FileBytes(WeightsFile(tmp_path / "weights"), 0, torch.float32, numbers.shape)
    os.truncate(tmp_path / "weights", nbytes)
    with pytest.raises(snugfit.StorageError, match=message):
        read_into(stored, torch.empty_like(numbers))
