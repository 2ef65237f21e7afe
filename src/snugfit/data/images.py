"""Images to classify. They stay in their files, and are decoded for each batch."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from snugfit.data.batches import Batch
from snugfit.data.classes import Labelled
from snugfit.errors import UsageError
from snugfit.sizes import counted, some

_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
    | {".ppm", ".pgm"}
)
# Whatever a file is called, it is read only as one of these. Others would run other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
# An image is first shrunk to no less than this many times its final size, which changes it little.
_OVERSAMPLING = 3
# Decoded, turned upright and made RGB, at four bytes a pixel.
_BYTES_FOR_EACH_PIXEL = 12


class Images:
    """`processor` is the model's own. It must give every image one size."""

    def __init__(self, processor: Any) -> None:
        self.making_bytes, self.paths = 0, list[str]()
        self._processor, self._checksum = processor, xxhash.xxh3_128()
        shapes = {self._pixels(Image.new("RGB", size)).shape for size in ((64, 64), (96, 48))}
        if len(shapes) > 1:
            raise UsageError(
                "This model's processor gives images of many sizes. Give --image-size."
            )
        (self.shape,) = shapes

    def __len__(self) -> int:
        return len(self.paths)

    def add(self, path: Path) -> None:
        """It is decoded once now, so that a bad one is found before any work is done."""
        self._open(path)
        with path.open("rb") as file:
            self._checksum.update(hashlib.file_digest(file, "sha1").digest())
        self.paths.append(str(path))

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
            target.copy_(self._pixels(self._open(Path(self.paths[row]))))
        return batch

    def _pixels(self, image: Image.Image) -> torch.Tensor:
        pixels: torch.Tensor = self._processor(image, return_tensors="pt")["pixel_values"][0]
        return pixels

    def _open(self, path: Path) -> Image.Image:
        side = _OVERSAMPLING * max(self.shape[1:])
        formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", Image.DecompressionBombWarning)
                with Image.open(path, formats=formats) as image:
                    image.draft(None, (side, side))
                    nbytes = _BYTES_FOR_EACH_PIXEL * image.width * image.height
                    self.making_bytes = max(self.making_bytes, nbytes)
                    upright = _as_rgb(ImageOps.exif_transpose(image))
        except Exception as error:
            # Pillow raises errors of every kind for a damaged file.
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            if isinstance(error, UnidentifiedImageError):
                reason = "it is not in a format that is known"
            raise UsageError(
                f"Cannot read the image {path}: {reason}. Remove it, or save it again."
            ) from None
        return upright.reduce(factor) if (factor := min(upright.size) // side) > 1 else upright


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white, and 16 bits become 8."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def images_in(folder: Path, strays: list[str]) -> Iterator[Path]:
    """At any depth, in order. Other files are added to `strays`, and hidden ones passed over."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(filter(_is_visible, folders))
        for path in (Path(parent, name) for name in sorted(filter(_is_visible, names))):
            if path.suffix.lower() in _SUFFIXES:
                yield path
            else:
                strays.append(str(path))


def read_labelled_images(folder: Path, images: Images) -> Labelled:
    """Fills the empty `images`, from a folder that has a folder for each class."""
    labels, places, empty = list[str](), dict[str, str](), []
    try:
        entries = sorted(path for path in folder.iterdir() if _is_visible(path.name))
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    strays = [str(path) for path in entries if not path.is_dir()]
    for own in filter(Path.is_dir, entries):
        for path in images_in(own, strays):
            images.add(path)
            labels.append(own.name)
            places[own.name] = str(own)
        empty += [own.name] * (own.name not in places)
    if not labels:
        raise UsageError(
            f"{folder} has no images in folders of their own. Give a folder with one for each "
            f"class, such as {folder / 'cat' / '1.jpg'}, or else a data file."
        )
    remarks = ""
    if strays:
        what = counted(len(strays), "file")
        remarks += f"\n  Left out {what} not named as an image of a class: {some(strays)}."
    if empty:
        remarks += f"\n  Left out {counted(len(empty), 'folder')} with no image: {some(empty)}."
    _, height, width = images.shape
    return Labelled(images, labels, places, "images", f"images, at {width} x {height}", remarks)


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))
