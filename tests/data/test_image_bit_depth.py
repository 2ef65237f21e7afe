import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from snugfit.data.image_bit_depth import in_8_bits

RAMP = np.tile(np.arange(256), (300, 1))


def read(path):
    with Image.open(path) as image:
        return np.asarray(in_8_bits(image, lambda: Image.open(path))).astype(int)


@pytest.mark.parametrize(
    ("values", "dtype", "suffix"),
    [
        (RAMP, "uint8", "png"),
        *[(RAMP * step, "uint16", "png") for step in (1, 4, 16, 257)],
        (RAMP + 30_000, "uint16", "tif"),
        (RAMP * 10 - 1000, "int32", "tif"),
        (RAMP * 2**20, "int32", "tif"),
        *[(RAMP * step, "float32", "tif") for step in (1, 1 / 255, 1e-9, 1e9)],
        (RAMP / 127.5 - 1, "float32", "tif"),
    ],
)
def test_a_ramp_of_any_depth_runs_from_black_to_white(tmp_path, values, dtype, suffix):
    Image.fromarray(values.astype(dtype)).save(path := tmp_path / f"a.{suffix}")
    assert np.abs(read(path) - RAMP).max() <= 1


def test_images_of_one_range_keep_their_brightness_and_nan_is_black(tmp_path):
    values = np.array([[0.25, 0.5, np.nan, np.inf]], np.float32)
    Image.fromarray(values).save(path := tmp_path / "a.tif")
    assert read(path).tolist() == [[64, 128, 0, 255]]


@pytest.mark.parametrize("step", [1, 16, 257])
def test_deep_colour_keeps_its_low_bytes(tmp_path, step):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    colours = np.dstack([RAMP, 255 - RAMP, RAMP // 2])
    lines = b"".join(b"\0" + row.tobytes() for row in (colours * step).astype(">u2"))
    header = b"IHDR" + struct.pack(">IIBBBBB", 256, 300, 16, 2, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(lines), b"IEND"))
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert np.array_equal(read(path), colours)
