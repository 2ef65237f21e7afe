import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

MEASURE = """
import sys, torch
from pathlib import Path
from snugfit import system
from snugfit.data.image_inputs import ImageInputs

images = ImageInputs(lambda *_, **__: {"pixel_values": [torch.zeros(3, 16, 16)]})
images.add(Path(sys.argv[1]))
system.trim_heap()
Path("/proc/self/clear_refs").write_text("5")
before = system.resident_bytes()
images.add(Path(sys.argv[2]))
print(system.high_water_bytes() - before, images.making_bytes)
"""
KINDS = {
    "png": ("RGBA", {"compress_level": 0}),
    "jpg": ("RGB", {"progressive": True}),
    "webp": ("RGBA", {"lossless": True, "method": 0, "quality": 0}),
    "avif": ("RGBA", {"speed": 10, "subsampling": "4:4:4"}),
    "tif": ("RGBA", {"compression": "tiff_lzw", "strip_size": 2**30}),
}


@pytest.mark.parametrize("suffix", KINDS)
def test_decoding_takes_no_more_memory_than_is_set_aside(suffix, tmp_path):
    (mode, options), exif = KINDS[suffix], Image.Exif()
    exif[0x0112] = 6
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2000, 4), dtype=np.uint8)
    paths = [tmp_path / f"{name}.{suffix}" for name in ("small", "large")]
    for path, pixels in zip(paths, (noise[:64, :64], noise), strict=True):
        Image.fromarray(pixels).convert(mode).save(path, exif=exif, **options)
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *paths], text=True)
    taken, set_aside = map(int, output.split())
    assert set_aside / 2 < taken <= set_aside
