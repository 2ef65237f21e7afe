"""Finds the data at a path: a file, a folder of files or images, or training and test splits."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from snugfit.data.formats import files
from snugfit.data.formats.file_reader import FileReader
from snugfit.data.formats.files import ReadOptions
from snugfit.data.rows import PlaceCount, Row, RowError, RowLog, plain, remark_on
from snugfit.errors import UsageError
from snugfit.paths import (
    ADAPTER_NAME,
    MANIFEST_NAME,
    QUANTIZATION_NAME,
    cache_folder,
    has_run_layout,
    stamp_of,
)
from snugfit.sizes import MIB

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
    | {".ppm", ".pgm"}
)
TRAINING_PARTS = ("train", "training")
HELD_OUT_PARTS = ("val", "valid", "validation", "dev", "eval", "test")
SURVEYED_BYTES = 512 * MIB
"""Data up to this size is scanned in full before training. Larger data is judged by its start."""

_ABOUT_THE_DATA = re.compile(
    r"readme|licen[cs]e|changelog|(dataset_(infos?|dict)|state)\.json$", re.IGNORECASE
)
_HEAD_ROWS, _MOST_FIELD_SETS = 200, 1000
_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class DataFiles:
    """The data `files` at `path`.

    `left_out` are the other files there, and `outputs` the folders of runs and models.
    """

    path: Path
    files: tuple[Path, ...]
    reading: ReadOptions
    left_out: tuple[Path, ...] = ()
    outputs: tuple[Path, ...] = ()

    @classmethod
    def at(cls, path: Path, reading: ReadOptions, held_out: bool = False) -> "DataFiles":
        """Of a folder with splits, choose the training split, or the test split if `held_out`."""
        first, second = splits_of(path, reading)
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

    def require_fields(self) -> None:
        if self.is_text:
            raise UsageError(f"{self.path} is plain text, so it has no fields to name.")

    def rows(self) -> Iterator[Row]:
        return chain.from_iterable(reader.rows() for reader in self.readers)

    @cached_property
    def head(self) -> list[Row]:
        """The first rows, which show how the rest are laid out."""
        found, nbytes = [], 0
        for row in islice(self.rows(), _HEAD_ROWS):
            found.append(row)
            nbytes += row.nbytes
            is_fatal = isinstance(row.content, RowError) and not self.reading.skip_bad_rows
            if nbytes > 2**18 or is_fatal:
                break
        return found

    @cached_property
    def nbytes(self) -> int:
        return sum(reader.nbytes() for reader in self.readers)

    def surveyed_rows(self) -> Iterator[Mapping[str, Any]]:
        """Yield the readable rows that detection uses: all of them, up to `SURVEYED_BYTES`."""
        rows = self.rows() if self.nbytes <= SURVEYED_BYTES else self.head
        return (row.content for row in rows if not isinstance(row.content, RowError))

    @cached_property
    def field_sets(self) -> list[tuple[Mapping[str, Any], int]]:
        """Each set of fields that rows have, without their values, and how many rows have it."""
        return [] if self.is_text else _field_sets(self)

    @cached_property
    def usual_fields(self) -> Mapping[str, Any]:
        """The fields that most rows have, and those that options name, without their values."""
        counts, spellings = Counter[str](), dict[str, str]()
        for fields, count in self.field_sets:
            for name in fields:
                counts[plain(name)] += count
                spellings.setdefault(plain(name), name)
        total, named = sum(n for _, n in self.field_sets), {*map(plain, self.reading.names)}
        usual = (key for key, count in counts.items() if 2 * count >= total or key in named)
        return {spellings[key]: "" for key in usual}

    def has_field(self, name: str) -> bool:
        """The name may be of a field inside another, or be the first of a list."""
        wanted, own = plain(name), {*map(plain, self.usual_fields)}
        return bool(own & {wanted, wanted.partition(".")[0], wanted.partition(",")[0]})

    @property
    def usual_head(self) -> list[Row]:
        """The `head`, with the `usual_fields` in each row that could be read."""
        return [
            row if isinstance(row.content, RowError) else row._replace(content=self.usual_fields)
            for row in self.head
        ]

    def row_log(self) -> RowLog:
        return RowLog(self.path, self.reading.skip_bad_rows)

    def remarks(self) -> str:
        read = () if self.files == (self.path,) else self.files
        text = remark_on("From {}", "file", [p.relative_to(self.path) for p in read])
        others = [path.relative_to(self.path) for path in self.left_out]
        text += remark_on("Left out {}", "other file", others) + outputs_remark(self.outputs)
        if titles := [reader.title[:60] for reader in self.readers if reader.title]:
            text += f"\n  Passed over what stands above the header: {titles[0]!r}."
        kinds = zip(*(reader.stray_quote_places() for reader in self.readers), strict=True)
        parted, doubtful = (PlaceCount(chain.from_iterable(places)) for places in kinds)
        if parted.count:
            text += (
                f"\n  Warning: a stray quote would swallow the rows after it: "
                f"{parted.places(self.path)}. They are read as rows, with the quote as text. If "
                "they are one cell, put every cell of its row in quotes."
            )
        if doubtful.count:
            text += (
                f"\n  Warning: a quoted cell holds lines that look like rows: "
                f"{doubtful.places(self.path)}. They are read as one cell. If they are rows, "
                "remove the stray quote."
            )
        return text


def until_changed(
    survey: Callable[Concatenate[DataFiles, _P], _T],
) -> Callable[Concatenate[DataFiles, _P], _T]:
    """Cache the result of a pass over the data, until one of the data's files changes."""

    @lru_cache(maxsize=2)
    def cached(_stamps: object, data: DataFiles, args: Any, kwargs: Any) -> _T:
        return survey(data, *args, **dict(kwargs))

    def current(data: DataFiles, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return cached(tuple(map(stamp_of, data.files)), data, args, tuple(kwargs.items()))

    return current


@until_changed
def _field_sets(data: DataFiles) -> list[tuple[Mapping[str, Any], int]]:
    """Only JSON rows can differ in their fields, so other formats give just their first row."""
    rows: Iterable[Mapping[str, Any]] = data.surveyed_rows()
    if all(reader.kind != "json" for reader in data.readers):
        rows = [row.content for row in data.head if not isinstance(row.content, RowError)][:1]
    counts, samples = Counter[frozenset[str]](), dict[frozenset[str], Mapping[str, Any]]()
    for row in rows:
        names = frozenset(row)
        if names not in samples and len(samples) < _MOST_FIELD_SETS:
            samples[names] = _without_values(row)
        if names in samples:
            counts[names] += 1
    return [(samples[names], count) for names, count in counts.items()]


def _without_values(row: Mapping[str, Any], depth: int = 8) -> dict[str, Any]:
    return {
        name: _without_values(cell, depth - 1) if depth and isinstance(cell, Mapping) else ""
        for name, cell in row.items()
    }


def outputs_remark(outputs: Sequence[Path]) -> str:
    return remark_on("Left out {} with a run or a model", "folder", outputs)


def check_data(path: Path, reading: ReadOptions) -> None:
    """Check a data file early. A folder may hold images, so it is checked only when it is read."""
    if not path.is_dir():
        _ = DataFiles.at(path, reading).readers


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "~$"))


def is_output(folder: Path) -> bool:
    """Whether a folder is a run, a model or snugfit's cache, and so holds no data."""
    with suppress(OSError):
        names = {path.name for path in folder.iterdir()}
        has_weights = any(name.endswith(".safetensors") for name in names)
        if names & {MANIFEST_NAME, ADAPTER_NAME, QUANTIZATION_NAME} or names == {".lock"}:
            return True
        if (has_weights and "config.json" in names) or folder.resolve() == cache_folder().resolve():
            return True
        if "run.json" in names:
            with (folder / "run.json").open("rb") as file:
                return b'"snugfit run"' in file.read(64) or has_run_layout(folder)
        return ".lock" in names and has_run_layout(folder)
    return False


def files_in(folder: Path, outputs: list[Path] | None = None) -> Iterator[Path]:
    """Yield the visible files at any depth, in order. Runs and models go to `outputs` instead."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        visible = sorted(filter(is_visible, folders))
        folders[:] = [name for name in visible if not is_output(Path(parent, name))]
        if outputs is not None and len(folders) < len(visible):
            outputs += [Path(parent, name) for name in sorted({*visible} - {*folders})]
        yield from (Path(parent, name) for name in sorted(filter(is_visible, names)))


def has_images(path: Path) -> bool:
    """Whether `path` is a folder with more images than data files."""
    found = files_in(path) if path.is_dir() else ()
    return sum((p.suffix.lower() in IMAGE_SUFFIXES) - _is_data(p) for p in found) > 0


def _is_data(path: Path) -> bool:
    return files.suffix_of(path) in files.KINDS and not _ABOUT_THE_DATA.match(path.name)


def splits_of(path: Path, reading: ReadOptions) -> tuple[DataFiles, DataFiles | None]:
    """Find the training and test splits, by the words in each file's path below `path`."""
    if not path.exists():
        raise UsageError(f"The data file {path} does not exist. Check the path.")
    if not path.is_dir():
        return DataFiles(path, (path,), reading), None
    outputs: list[Path] = []
    everything = list(files_in(path, outputs))
    words = {
        found: set(re.findall("[a-z]+", str(found.relative_to(path)).lower()))
        for found in filter(_is_data, everything)
    }
    if not words:
        raise UsageError(f"{path} has no data file. {files.ACCEPTED}")

    def data(chosen: list[Path]) -> DataFiles:
        others = tuple(sorted({*everything} - {*chosen}))
        return DataFiles(path, tuple(chosen), reading, others, tuple(outputs))

    held = [[p for p in words if part in words[p]] for part in HELD_OUT_PARTS]
    tested = {found for some_held in held for found in some_held}
    trained = [p for p in words if words[p] & {*TRAINING_PARTS} and p not in tested]
    if not (trained and tested):
        return data(list(words)), None
    return data(trained), data(next(filter(None, held)))


def _data_folders(path: Path) -> Iterator[Path]:
    """Yield the subfolders, except runs, models and folders that hold only those."""
    for found in path.iterdir():
        outputs: list[Path] = []
        is_candidate = found.is_dir() and not is_output(found)
        if is_candidate and (any(files_in(found, outputs)) or not outputs):
            yield found


def image_splits_of(path: Path) -> tuple[Path, Path | None]:
    """A folder of images may hold one folder to train on, and one to evaluate on."""
    with files.readable(path):
        inside = {p.name.lower(): p for p in _data_folders(path)} if path.is_dir() else {}
        for name in inside.keys() & TRAINING_PARTS:
            # A class may be called "train" too.
            if any(_data_folders(inside[name])):
                return inside[name], next(filter(None, map(inside.get, HELD_OUT_PARTS)), None)
    return path, None
