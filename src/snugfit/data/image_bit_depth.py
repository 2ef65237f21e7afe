"""Converts an image of more than 8 bits, or of floats, to 8 bits without losing its contrast.

A file seldom says how much of its depth it uses, so its range is taken to be the smallest usual one
that holds its values. Images of one range keep their relative brightness. An image that fits no
range, or that would be left nearly flat, is stretched from its least value to its greatest. The
conversion works in strips, so it takes little more memory than the result.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_DEPTHS = (8, 10, 12, 14, 16)
_FEWEST_LEVELS, _STRIP_PIXELS = 16, 2**16
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
# An image whose high bytes are all below this has at most 14 bits.
_DIM = 64

_Box = tuple[int, int, int, int]
_Values = Callable[[_Box], NDArray[Any]]


def in_8_bits(image: Any, reopen: Callable[[], Any]) -> Image.Image:
    """`image` must be open and not yet loaded. An 8-bit image is returned unchanged."""
    if image.mode.startswith(("I", "F")):
        result = Image.new("L", image.size)
        _fill(result, lambda box: np.asarray(image.crop(box)), image.mode == "F")
        result.getexif().update(image.getexif())
        return result
    tiles = [*map(_for_low_bytes, image.tile)]
    if tiles and all(tiles) and max(most for _, most in image.getextrema()[:3]) < _DIM:
        with reopen() as low:
            low.tile = tiles

            def values(box: _Box) -> NDArray[Any]:
                high = np.asarray(image.crop(box)).astype(np.uint16) << 8
                high |= np.asarray(low.crop(box))
                return high[..., :3]

            _fill(image, values, is_float=False)
    own: Image.Image = image
    return own


def _for_low_bytes(tile: Any) -> Any:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    arguments = tile[3] if isinstance(tile[3], tuple) else (tile[3],)
    if not arguments or not (match := _DEEP_COLOUR.fullmatch(str(arguments[0]))):
        return None
    is_big = match[2] == "B" or (match[2] == "N" and not np.little_endian)
    mode = match[1] + ("L" if is_big else "B")
    changed = (*tile[:3], (mode, *arguments[1:]) if isinstance(tile[3], tuple) else mode)
    return type(tile)(*changed) if hasattr(tile, "_fields") else changed


def strips(image: Image.Image) -> Iterator[_Box]:
    rows = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def _fill(result: Image.Image, values: _Values, is_float: bool) -> None:
    least, most = math.inf, -math.inf
    for strip in map(values, strips(result)):
        if (finite := strip[np.isfinite(strip)]).size:
            least, most = min(least, float(finite.min())), max(most, float(finite.max()))
    black, step = _levels(least, most, is_float)
    for box in strips(result):
        levels = np.nan_to_num((values(box).astype(np.float64) - black) / step)
        pixels = levels.clip(0, 255).astype(np.uint8)
        if result.mode == "RGBA":
            pixels = np.dstack([pixels, np.asarray(result.crop(box))[..., 3]])
        result.paste(Image.fromarray(pixels), box)


def _levels(least: float, most: float, is_float: bool) -> tuple[float, float]:
    """Return the value that becomes black, and the range of values that one level spans."""
    steps = [2.0 ** (depth - 8) for depth in _DEPTHS if most < 2**depth]
    step = 1 / 256 if is_float and most <= 1 else steps[0] if steps else None
    if least >= most:
        return 0, step or 1
    if step and least >= 0 and most - least >= _FEWEST_LEVELS * step:
        return 0, step
    return least, (most - least) / 256
