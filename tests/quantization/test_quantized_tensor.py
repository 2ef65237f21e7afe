"""The reference values are those of the Burn framework's tests."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit import Calibration, quantize_tensor

X = [-1.8, -1.0, 0.0, 0.5]
GROUPS = st.sampled_from([None, "row", 1, 4, 7, 32])
BITS = st.sampled_from([2, 3, 4, 6, 8])


@pytest.mark.parametrize(
    ("method", "numbers", "expected"),
    [
        (Calibration.MIN_MAX, X, (-1.8, 0.5)),
        (Calibration.ABS_MEAN, [-0.9, -0.3, 0.0, 0.6], (-0.45, 0.45)),
        (Calibration.PERCENTILE, range(1001), (1, 999)),
    ],
)
def test_ranges(method, numbers, expected):
    found = method.range(torch.tensor(numbers, dtype=torch.float32))
    assert tuple(map(float, found)) == pytest.approx(expected)


def test_a_short_last_group_has_a_range_of_its_own():
    low, high = Calibration.ABS_MEAN.range(torch.tensor([[1.0, -3.0, 5.0], [2.0, 2.0, -1.0]]), 2)
    assert high.tolist() == (-low).tolist() == [[2, 5], [2, 1]]


@pytest.mark.parametrize(
    ("numbers", "symmetric", "scale", "zero_point", "codes"),
    [
        (X, True, 0.014173228, 0, [-127, -71, 0, 35]),
        ([2.0, 1, 2, 3, 4, 5], False, 0.019607844, -128, [-26, -77, -26, 25, 76, 127]),
        (X, False, 0.009019608, 72, [-128, -39, 72, 127]),
    ],
)
def test_reference_values(numbers, symmetric, scale, zero_point, codes):
    found = quantize_tensor(torch.tensor(numbers), 8, symmetric=symmetric)
    assert float(found.scales) == pytest.approx(scale, rel=1e-6)
    assert (int(found.zero_points), found.codes().tolist()) == (zero_point, codes)


def test_each_group_has_its_scale():
    found = quantize_tensor(torch.tensor([*X, 0.01, 0.02, 0.03, 0.04]), 8, group_size=4)
    assert found.scales.tolist() == pytest.approx([0.01417323, 0.00031496], rel=1e-5)


@given(BITS, GROUPS, st.booleans(), st.integers(-30, 30), st.floats(-3, 3), st.integers(0, 99))
def test_no_number_moves_by_more_than_half_a_step(bits, size, symmetric, power, shift, seed):
    generator = torch.Generator().manual_seed(seed)
    tensor = (torch.randn(2, 3, 18, generator=generator) + shift) * 10.0**power
    found = quantize_tensor(tensor, bits, symmetric=symmetric, group_size=size)
    steps = found.scales[..., torch.arange(18) // found.group_size] if size else found.scales
    assert ((found.dequantize() - tensor).abs() <= steps * 0.5001).all()
    assert -(2 ** (bits - 1)) + symmetric <= found.codes().min() <= found.codes().max()
    assert found.packed.nbytes <= tensor.numel() * bits / 8 + 2


@given(BITS, GROUPS, st.booleans(), st.integers(0, 99))
def test_least_squares_is_never_worse_than_the_whole_range(bits, size, symmetric, seed):
    tensor = torch.randn(4, 40, generator=torch.Generator().manual_seed(seed)) ** 3
    options = {"symmetric": symmetric, "group_size": size}
    plain, searched = (
        (quantize_tensor(tensor, bits, calibration=method, **options).dequantize() - tensor).norm()
        for method in (Calibration.MIN_MAX, Calibration.MSE)
    )
    assert searched <= plain * 1.0001 + 1e-5


@pytest.mark.parametrize("method", [Calibration.PERCENTILE, Calibration.MSE])
def test_clipping_an_outlier_helps_at_few_bits(method):
    tensor = torch.randn(20_000)
    tensor[0] = 30
    plain, clipped = (
        (quantize_tensor(tensor, 3, calibration=given).dequantize() - tensor).norm()
        for given in (Calibration.MIN_MAX, method)
    )
    assert clipped < plain / 2
    assert method.range(tensor, bits=3)[1] < 10


@pytest.mark.parametrize("method", [m for m in Calibration if not m.needs_data])
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_group_of_zeros_stays_zeros(method, symmetric):
    tensor = torch.cat([torch.zeros(4), torch.randn(4)]).bfloat16()
    found = quantize_tensor(tensor, 4, symmetric=symmetric, group_size=4, calibration=method)
    assert found.scales.isfinite().all()
    assert found.dequantize().dtype is torch.bfloat16
    assert found.dequantize()[:4].tolist() == [0] * 4


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (torch.ones(4), {"bits": 5}, "2, 3, 4, 6 or 8, not 5"),
        (torch.ones(4), {"group_size": 0}, "group_size must be"),
        (torch.ones(4), {"calibration": Calibration.GPTQ}, "needs a layer's inputs"),
        (torch.ones(4), {"calibration": "best"}, "must be one of"),
        (torch.tensor([1.0, torch.nan]), {}, "holds nan"),
        (torch.ones(0, 4), {}, "no numbers"),
        (torch.ones(4, dtype=torch.int32), {}, "floating-point"),
    ],
)
def test_bad_input(tensor, options, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        quantize_tensor(tensor, **{"bits": 4} | options)
