import json

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

from snugfit import StorageError
from snugfit.weights.safetensors_io import open_tensors, write_tensors
from snugfit.weights.stored_weight import StoredWeight, Weight


def samples():
    return {
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "narrow é": torch.randn(3, 5).bfloat16(),
        "several pieces": torch.randn(700, 1000).T,
    }


def opened(path):
    return {name: StoredWeight(Weight(s, s.dtype)) for name, s in open_tensors(path).items()}


def test_files_pass_to_and_from_the_safetensors_library(tmp_path):
    tensors = samples()
    safetensors.torch.save_file(
        {k: t.contiguous() for k, t in tensors.items()}, tmp_path / "theirs"
    )
    assert_same(opened(tmp_path / "theirs"), tensors)
    for given_tensors in (tensors, opened(tmp_path / "theirs")):
        write_tensors(tmp_path / "ours", given_tensors)
        assert_same(safetensors.torch.load_file(tmp_path / "ours"), tensors)


def with_header(entry, nbytes):
    text = json.dumps({"w": entry}).encode()
    return len(text).to_bytes(8, "little") + text + bytes(nbytes)


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"version https://git-lfs.github.com/spec/v1\n",
        with_header({"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}, 15),
        with_header({"dtype": "F32", "shape": [5], "data_offsets": [0, 16]}, 16),
        with_header({"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}, 2),
    ],
)
def test_a_damaged_file_is_named(tmp_path, contents):
    (tmp_path / "damaged").write_bytes(contents)
    with pytest.raises(StorageError, match="damaged"):
        open_tensors(tmp_path / "damaged")


@settings(max_examples=200)
@given(st.integers(0, 79), st.integers(0, 255))
def test_a_changed_byte_gives_a_clear_error_or_readable_tensors(tmp_path, position, byte):
    contents = bytearray(with_header({"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}, 16))
    contents[position] = byte
    (tmp_path / "file").write_bytes(contents)
    try:
        tensors = opened(tmp_path / "file")
    except StorageError:
        return
    assert [tensor.decoded().nbytes for tensor in tensors.values()] == [16]
