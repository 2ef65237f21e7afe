import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import SnugfitError
from snugfit.sizes import format_size, parse_rate, parse_size


@pytest.mark.parametrize(
    ("given_size", "expected"),
    [
        ("768MiB", 768 * 2**20),
        ("1.5 GiB", 3 * 2**29),
        ("2GB", 2 * 10**9),
        ("2g", 2 * 2**30),
        ("512m", 2**29),
        (" 10 kb ", 10_000),
        ("4096", 4096),
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("MIN", "min"),
    ],
)
def test_sizes_are_read(given_size, expected):
    assert parse_size(given_size) == expected


@pytest.mark.parametrize(
    ("given_size", "message"),
    [
        ("1GiG", "unknown unit, 'GiG'"),
        ("1,5GiB", "not a size"),
        ("-1GiB", "not a size"),
        ("", "not a size"),
        (True, "not a size"),
        (0, "at least one byte"),
        (float("nan"), "at least one byte"),
        ("9" * 400, "at least one byte"),
    ],
)
def test_bad_sizes_are_refused(given_size, message):
    with pytest.raises(SnugfitError, match=message):
        parse_size(given_size)


@given(st.integers(1, 2**45))
def test_a_printed_size_is_enough_as_a_budget(nbytes):
    assert nbytes <= parse_size(format_size(nbytes)) <= nbytes * 1.1


def test_rates_are_read_in_bits_or_bytes():
    rates = ("8bit", "100Mbit", "1 Gbps", "2.5Gb/s", "50MB/s", "2MiB/s")
    assert [*map(parse_rate, rates)] == [1, 12.5e6, 125e6, 312.5e6, 50e6, 2**21]


@pytest.mark.parametrize("rate", ["100", "100M", "0Mbit", "fast", "9" * 400 + "bit"])
def test_bad_rates_are_refused(rate):
    with pytest.raises(SnugfitError, match="is not a rate"):
        parse_rate(rate)
