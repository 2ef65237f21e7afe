import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugfit.graph.quantized_layout import PLANES, Packing
from snugfit.weights import bit_packing, storage
from snugfit.weights.storage import PackedBytes

BITS = st.sampled_from(list(PLANES))


@given(BITS, st.integers(1, 4), st.integers(1, 70), st.integers(0, 99))
def test_codes_come_back_from_as_few_bytes_as_their_bits_need(bits, rows, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8, generator=generator)
    packed = bit_packing.pack_codes(codes, bits)
    assert torch.equal(bit_packing.unpack_codes(packed, bits, columns), codes)
    assert bits * columns / 8 <= packed.shape[1] < bits * columns / 8 + len(PLANES[bits])


def random_packed_rows(packing, rows=3):
    codes = torch.randint(2**packing.bits, (rows, packing.columns))
    scales = bit_packing.storable_scales(torch.randn(rows, packing.groups).mul(6).exp())
    zeros = bit_packing.storable_zeros(torch.rand_like(scales) * 2**packing.bits, packing.bits)
    if packing.symmetric:
        zeros.fill_(2 ** (packing.bits - 1))
    group = torch.arange(packing.columns) // packing.group_size
    numbers = (codes - zeros.double()[:, group]) * scales.double()[:, group]
    return bit_packing.pack(codes, scales, zeros, packing), numbers


@given(BITS, st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_a_packed_row_unpacks_with_no_rounding(bits, columns, size, symmetric):
    packing = Packing(bits, columns, min(size, columns), symmetric)
    packed, numbers = random_packed_rows(packing)
    assert packed.shape == (3, packing.row_bytes)
    assert torch.equal(
        bit_packing.unpack(packed, packing, torch.empty(3, columns)).double(), numbers
    )


def test_a_packed_row_is_laid_out_as_the_manual_says():
    row = torch.tensor([[0x21, 0x43, 0x18, 0x00, 0x10, 0x08, 127]], dtype=torch.uint8)
    found = bit_packing.unpack(row, Packing(4, 4, 2, False), torch.empty(1, 4))
    assert found.tolist() == [[(1 - 1) * 3.0, (3 - 1) * 3.0, 2 - 0.5, 4 - 0.5]]


def test_a_stored_scale_is_never_smaller_and_at_most_a_sixteenth_larger():
    scales = torch.rand(50, 20) + 1e-3
    ratios = bit_packing.storable_scales(scales) / scales
    assert 1 <= ratios.min() <= ratios.max() <= 17 / 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_bytes_are_read_in_pieces_and_by_rows(monkeypatch, dtype):
    monkeypatch.setattr(storage, "PIECE_BYTES", 100)
    packing = Packing(3, 11, 4, False)
    packed, numbers = random_packed_rows(packing, rows=12)
    stored, numbers = PackedBytes(packed, packing, (12, 11)), numbers.to(dtype)
    assert torch.equal(torch.cat(list(storage.read_in_pieces(stored, dtype))), numbers.flatten())
    rows = torch.tensor([[11, 0, 3], [3, 5, 7]])
    found = storage.read_rows(stored, rows, torch.empty(2, 3, 11, dtype=dtype))
    assert torch.equal(found, numbers[rows])
