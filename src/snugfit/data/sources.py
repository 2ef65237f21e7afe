"""What a path holds: a file, a folder of files or of images, or parts to train and to test on."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from snugfit.data import files
from snugfit.data.files import Reading
from snugfit.data.readers import FileReader
from snugfit.data.rows import Ledger, Row, RowError
from snugfit.errors import UsageError
from snugfit.sizes import counted, some

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
    | {".ppm", ".pgm"}
)
TRAINING_PARTS = ("train", "training")
HELD_OUT_PARTS = ("val", "valid", "validation", "dev", "eval", "test")

_ABOUT_THE_DATA = re.compile(
    r"readme|licen[cs]e|changelog|(dataset_(infos?|dict)|state)\.json$", re.IGNORECASE
)
_HEAD_ROWS = 200


@dataclass(frozen=True)
class Data:
    """The `files` of what was named as `path`. Those that are `left_out` lie beside them."""

    path: Path
    files: tuple[Path, ...]
    reading: Reading
    left_out: tuple[Path, ...] = ()

    @classmethod
    def at(cls, path: Path, reading: Reading, held_out: bool = False) -> "Data":
        """Of a folder that has parts, the one to train on, or else the one that is `held_out`."""
        first, second = parts_of(path, reading)
        return second if held_out and second else first

    @cached_property
    def readers(self) -> list[FileReader]:
        readers = [FileReader(path, self.reading) for path in self.files]
        kinds = {reader.kind == "text": reader.path.name for reader in readers}
        if len(kinds) > 1:
            raise UsageError(
                f"{self.path} has plain text, in {kinds[True]}, and rows, in {kinds[False]}. "
                "Give one of the files, or move one kind away."
            )
        return readers

    @property
    def is_text(self) -> bool:
        return self.readers[0].kind == "text"

    def rows(self) -> Iterator[Row]:
        return chain.from_iterable(reader.rows() for reader in self.readers)

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, which show how the rest are laid out."""
        found, nbytes = [], 0
        for row in islice(self.rows(), _HEAD_ROWS):
            found.append(row)
            if (nbytes := nbytes + row.nbytes) > 2**18 or (
                isinstance(row.content, RowError) and not self.reading.skip_bad_rows
            ):
                break
        return found

    @property
    def first_fields(self) -> Mapping[str, Any]:
        readable = (row.content for row in self.head if not isinstance(row.content, RowError))
        return {} if self.is_text else next(readable, {})

    def ledger(self) -> Ledger:
        return Ledger(self.path, self.reading.skip_bad_rows)

    def remarks(self) -> str:
        text = ""
        if self.files != (self.path,):
            names = [str(path.relative_to(self.path)) for path in self.files]
            text += f"\n  From {counted(len(names), 'file')}: {some(names)}."
        if self.left_out:
            names = [str(path.relative_to(self.path)) for path in self.left_out]
            text += f"\n  Left out {counted(len(names), 'other file')}: {some(names)}."
        if titles := [reader.title[:60] for reader in self.readers if reader.title]:
            text += f"\n  Passed over what stands above the header: {titles[0]!r}."
        return text


def check_data(path: Path, reading: Reading) -> None:
    """A folder may be one of images, so it is checked as it is read."""
    if not path.is_dir():
        _ = Data.at(path, reading).readers


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "~$"))


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth, in order, but for hidden ones."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(filter(is_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(is_visible, names)))


def has_images(path: Path) -> bool:
    """Whether it is a folder, and they outnumber the data files among its first."""
    found = [*islice(files_in(path), 100)] if path.is_dir() else []
    return sum(p.suffix.lower() in IMAGE_SUFFIXES for p in found) > sum(map(_is_data, found))


def _is_data(path: Path) -> bool:
    return files.suffix_of(path) in files.KINDS and not _ABOUT_THE_DATA.match(path.name)


def parts_of(path: Path, reading: Reading) -> tuple[Data, Data | None]:
    """A file is in a part if that is a word of its name, or of the folders down to it."""
    if not path.exists():
        raise UsageError(f"The data file {path} does not exist. Check the path.")
    if not path.is_dir():
        return Data(path, (path,), reading), None
    everything = list(files_in(path))
    words = {
        found: set(re.findall("[a-z]+", str(found.relative_to(path)).lower()))
        for found in filter(_is_data, everything)
    }
    if not words:
        raise UsageError(f"{path} has no data file. {files.ACCEPTED}")

    def data(chosen: list[Path]) -> Data:
        return Data(path, tuple(chosen), reading, tuple(sorted({*everything} - {*chosen})))

    held = [[p for p in words if part in words[p]] for part in HELD_OUT_PARTS]
    tested = {found for some_held in held for found in some_held}
    trained = [p for p in words if words[p] & {*TRAINING_PARTS} and p not in tested]
    if not (trained and tested):
        return data(list(words)), None
    return data(trained), data(next(filter(None, held)))


def image_parts_of(path: Path) -> tuple[Path, Path | None]:
    """A folder of images may hold one folder to train on, and one to evaluate on."""
    with files.readable(path):
        inside = {p.name.lower(): p for p in path.iterdir() if p.is_dir()} if path.is_dir() else {}
        for name in inside.keys() & TRAINING_PARTS:
            # A class may be called "train" too.
            if any(found.is_dir() for found in inside[name].iterdir()):
                return inside[name], next(filter(None, map(inside.get, HELD_OUT_PARTS)), None)
    return path, None
