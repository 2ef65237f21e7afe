"""Reads images to classify, which stay in their files and are decoded for each batch."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from snugfit import system
from snugfit.data.batches import Batch
from snugfit.data.dataset_files import (
    IMAGE_SUFFIXES,
    files_in,
    is_output,
    is_visible,
    outputs_remark,
)
from snugfit.data.formats import files
from snugfit.data.formats.files import ReadOptions
from snugfit.data.image_bit_depth import in_8_bits, strips
from snugfit.data.labelled_examples import LabelledRows
from snugfit.data.rows import remark_on
from snugfit.data.terminal_escaping import escaped
from snugfit.data.token_store import DiskList
from snugfit.errors import UsageError
from snugfit.sizes import MIB, format_size

# A file is decoded only as one of these formats, since Pillow runs other programs for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
# An image is first shrunk to no less than this many times its final size, which changes it little.
_OVERSAMPLING = 3
# Decoding, turning upright and converting to RGB each take four bytes a pixel.
_BYTES_FOR_EACH_PIXEL = 12
# The decoders of these formats hold the whole file, and pixels of their own.
_DECODER_BYTES_FOR_EACH_PIXEL = {"WEBP": 10, "AVIF": 8, "TIFF": 4}
# A JPEG is decoded at as little as an eighth of its size, and counts as that.
MOST_PIXELS = 2**26
_DIGEST_BYTES = hashlib.sha1().digest_size


class ImageError(Exception):
    """Why an image cannot be read, and what to do. It may be valid, but `is_too_large`."""

    def __init__(self, text: str, is_too_large: bool) -> None:
        super().__init__(text)
        self.is_too_large = is_too_large


class _TooLargeError(UsageError):
    """The image is valid, but too large to decode."""


class _NoRoomError(ValueError):
    """A larger budget would let the image be decoded."""


class ImageDecoder:
    """Refuses an image that could not be decoded within `budget_bytes`, before it is read."""

    def __init__(self, budget_bytes: int | None = None) -> None:
        self.making_bytes, self._budget_bytes = 0, budget_bytes

    def decoded(self, file: IO[bytes], least_side: int | None = None) -> Image.Image:
        """Upright and in RGB. It may be shrunk, but not below `least_side`."""
        formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
        file_bytes = file.seek(0, os.SEEK_END)

        def open_image() -> Image.Image:
            file.seek(0)
            return Image.open(file, formats=formats)

        try:
            with warnings.catch_warnings(action="ignore"), open_image() as image:
                decoder_bytes = _decoder_bytes(image, file_bytes)
                if least_side:
                    image.draft(None, (least_side, least_side))
                self._require_memory(image.width, image.height, decoder_bytes)
                upright = in_8_bits(image, open_image)
                ImageOps.exif_transpose(upright, in_place=True)
                upright = _as_rgb(upright)
        except Exception as error:
            # Pillow raises errors of every kind for a damaged file.
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            if isinstance(error, UnidentifiedImageError):
                reason = "it is not in a format that is known"
            if "pixels" in reason:
                other = ", or raise --budget" if isinstance(error, _NoRoomError) else ""
                raise ImageError(f"{reason}. Make it smaller{other}.", True) from None
            raise ImageError(f"{reason}. Remove it, or save it again.", False) from None
        factor = min(upright.size) // least_side if least_side else 1
        return upright.reduce(factor) if factor > 1 else upright

    def _require_memory(self, width: int, height: int, decoder_bytes: int) -> None:
        if width * height > MOST_PIXELS:
            raise ValueError(f"it has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}")
        nbytes = _BYTES_FOR_EACH_PIXEL * width * height + decoder_bytes
        budget_bytes = self._budget_bytes
        if nbytes <= self.making_bytes:
            return
        if budget_bytes and nbytes > 16 * MIB and system.resident_bytes() + nbytes > budget_bytes:
            raise _NoRoomError(
                f"decoding its {width} x {height} pixels takes {format_size(nbytes)}, which the "
                "budget has no room for"
            )
        self.making_bytes = nbytes


class ImageInputs:
    """`processor` is the model's image processor, and must give every image the same size.

    An image that could not be decoded within `budget_bytes` is refused before it is read.
    """

    def __init__(
        self, processor: Any, budget_bytes: int | None = None, scratch: Path | None = None
    ) -> None:
        self._processor, self._decoder = processor, ImageDecoder(budget_bytes)
        self._paths, self._checksum = DiskList(scratch), xxhash.xxh3_128()
        shapes = {self._pixels(Image.new("RGB", size)).shape for size in ((64, 64), (96, 48))}
        if len(shapes) > 1:
            raise UsageError(
                "This model's processor gives images of many sizes. Give --image-size."
            )
        (self.shape,) = shapes

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def making_bytes(self) -> int:
        return self._decoder.making_bytes

    def path_of(self, row: int) -> str:
        return os.fsdecode(self._paths[row][_DIGEST_BYTES:])

    def add(self, path: Path) -> int:
        """Return a hash of the pixels. Decoding the image here finds a bad file early."""
        image = self._open(path)
        self._checksum.update(digest := _digest_of(path))
        self._paths.add(digest + os.fsencode(path))
        return xxhash.xxh3_64_intdigest(image.tobytes(), seed=image.width)

    def lengths(self) -> NDArray[np.int64]:
        return np.ones(len(self), dtype=np.int64)

    def highest_id(self) -> int:
        return 0

    def digest(self) -> bytes:
        return self._checksum.digest() + repr(tuple(self.shape)).encode()

    def blank(self, size: int, length: int) -> Batch:
        return {"pixel_values": torch.zeros((size, *self.shape))}

    def tensors(self, rows: Sequence[int], length: int) -> Batch:
        batch = self.blank(len(rows), length)
        for target, row in zip(batch["pixel_values"], rows, strict=True):
            target.copy_(self._pixels(self._open_again(row)))
        return batch

    def _open_again(self, row: int) -> Image.Image:
        path = Path(self.path_of(row))
        try:
            return self._open(path)
        finally:
            if _digest_of(path) != self._paths[row][:_DIGEST_BYTES]:
                raise files.changed(path)

    def _pixels(self, image: Image.Image) -> torch.Tensor:
        pixels: torch.Tensor = self._processor(image, return_tensors="pt")["pixel_values"][0]
        return pixels

    def _open(self, path: Path) -> Image.Image:
        problem = f"Cannot read the image {escaped(path)}:"
        try:
            with path.open("rb") as file:
                return self._decoder.decoded(file, _OVERSAMPLING * max(self.shape[1:]))
        except OSError as error:
            raise UsageError(f"{problem} {error.strerror}. Remove it, or save it again.") from None
        except ImageError as error:
            kind = _TooLargeError if error.is_too_large else UsageError
            raise kind(f"{problem} {error}") from None


def _digest_of(path: Path) -> bytes:
    """Return an empty digest if the file cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").digest()
    return b""


def _decoder_bytes(image: Any, file_bytes: int) -> int:
    """What the format's library holds beside Pillow's image, whatever size it is decoded at."""
    pixels: int = image.width * image.height
    if image.format in ("JPEG", "MPO") and image.info.get("progressive"):
        # Two bytes for each coefficient, of which a subsampled channel has fewer.
        samples: list[int] = [across * down for _, across, down, _ in image.layer]
        return 2 * pixels * sum(samples) // max(samples)
    if image.format in _DECODER_BYTES_FOR_EACH_PIXEL:
        return _DECODER_BYTES_FOR_EACH_PIXEL[image.format] * pixels + file_bytes
    return 0


def _as_rgb(image: Image.Image) -> Image.Image:
    """Transparent pixels become white."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    result = Image.new("RGB", image.size)
    for box in strips(image):
        strip = image.crop(box).convert("RGBA")
        white = Image.new("RGBA", strip.size, "white")
        result.paste(Image.alpha_composite(white, strip), box)
    return result


def images_in(folder: Path, strays: list[str], outputs: list[Path]) -> Iterator[Path]:
    """Yield the visible images at any depth, in order. Other files are added to `strays`."""
    for path in files_in(folder, outputs):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            yield path
        else:
            strays.append(str(path))


def read_labelled_images(folder: Path, images: ImageInputs, reading: ReadOptions) -> LabelledRows:
    """Add to the `images` those of a folder that has a subfolder for each class."""
    _, height, width = images.shape
    found = LabelledRows(images, "images", f"images, at {width} x {height}")
    empty, faults = [], []
    try:
        entries = sorted(path for path in folder.iterdir() if is_visible(path.name))
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    strays = [str(path) for path in entries if not path.is_dir()]
    outputs = [path for path in entries if path.is_dir() and is_output(path)]
    for own in [path for path in entries if path.is_dir() and path not in outputs]:
        for path in images_in(own, strays, outputs):
            try:
                key = images.add(path)
            except UsageError as error:
                if not reading.skip_bad_rows:
                    if isinstance(error, _TooLargeError):
                        raise
                    raise UsageError(f"{error} --skip-bad-rows leaves such images out.") from None
                faults.append(str(path))
            else:
                found.add(own.name, escaped(own), key)
        if own.name not in found.places:
            empty.append(own.name)
    if not found.labels:
        raise UsageError(
            f"{folder} has no images in folders of their own. Give a folder with one for each "
            f"class, such as {folder / 'cat' / '1.jpg'}, or else a data file."
        )
    found.remarks = (
        remark_on("Skipped {}", "bad image", faults)
        + remark_on("Left out {} not named as an image of a class", "file", strays)
        + remark_on("Left out {} with no image", "folder", empty)
        + outputs_remark(outputs)
    )
    return found
