"""Writes data that is given in memory to a scratch folder, where it is read like any other."""

import base64
import io
import json
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

from snugfit.data import hub_datasets
from snugfit.data.column_detection import LABELS
from snugfit.errors import UsageError

Data = str | os.PathLike[str] | Iterable[Any]
"""A path or a data set's name, rows, or a list of several of those."""


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def sources_in(data: object) -> list[Any]:
    """A list of rows is one source. Any other list has several."""
    if not (isinstance(data, list | tuple) and data) or isinstance(data[0], Mapping):
        return [data]
    if any(isinstance(item, str) and " " in item and not os.path.lexists(item) for item in data):
        raise UsageError(
            'A list of texts is taken for paths, and not all exist. Give texts as {"text": ...}.'
        )
    return [*data]


def split_of(data: object, names: Iterable[str]) -> Any:
    """Of a `DatasetDict`, the first of these splits that it has, if any."""
    return next((data[name] for name in names if name in data), None)  # type: ignore[index,operator]


def has_splits(data: object) -> bool:
    library = sys.modules.get("datasets")
    return bool(library and isinstance(data, (library.DatasetDict, library.IterableDatasetDict)))


def as_path(data: Any, place: Path) -> Any:
    """A path or a name stays as it is. Rows are written at the `place`, which has no suffix yet."""
    if data is None or is_path(data):
        return data
    if (library := sys.modules.get("datasets")) and isinstance(data, library.Dataset):
        place.mkdir()
        with ExitStack() as stack:
            if not library.are_progress_bars_disabled():
                stack.callback(library.enable_progress_bars)
                library.disable_progress_bars()
            hub_datasets.write_dataset(data.with_format(None), place)
        return place
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        names, data = [*map(str, data.columns)], data.astype(object).where(data.notna(), None)
        data = (dict(zip(names, row, strict=True)) for row in data.itertuples(False, None))
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UsageError(
            f"{place.name} is a {type(data).__name__}. Give a path, a list of rows that are each a "
            "dict, or a data set."
        )
    first = [*islice(data := iter(data), 1)]
    data = chain(first, data)
    if first and isinstance(first[0], Mapping) and (label := _label_beside_image(first[0])):
        return _as_classes(data, label, place)
    path = place.with_suffix(".jsonl")
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_line_of(row, f"{place.name}, row {n}") for n, row in enumerate(data, 1))
        if not file.tell():
            raise UsageError(f"{place.name} has no rows. Give some.")
    return path


def _label_beside_image(row: Mapping[str, Any]) -> str | None:
    others = [name for name in row if name != "image"]
    return others[0] if "image" in row and len(others) == 1 and others[0] in LABELS else None


def _as_classes(rows: Iterable[Any], label: str, folder: Path) -> Path:
    """Writes a folder of images for each class."""
    for number, row in enumerate(rows, start=1):
        try:
            image, name = row["image"], row[label]
            contents = Path(image).read_bytes() if is_path(image) else _as_bytes(image)
            if name is None or not isinstance(contents, bytes):
                raise ValueError("it lacks one")
            hub_datasets.write_image(folder, str(name), number, contents)
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{folder.name}, row {number}: cannot read its 'image' and its {label!r} "
                f"({error}). Give an image, its bytes or its path, and a class."
            ) from None
    return folder


def _line_of(row: object, place: str) -> str:
    if not isinstance(row, Mapping):
        raise UsageError(f"{place} is a {type(row).__name__}. Give a dict of fields for each row.")
    try:
        return json.dumps(dict(row), default=_plain) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{place}: {error}. Give texts, numbers, lists and images.") from None


def _as_bytes(cell: Any) -> Any:
    """An image becomes its file's bytes. Anything else stays as it is."""
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(cell, pillow.Image):
        # The fastest compression that loses nothing.
        image = cell.convert("RGB") if cell.mode in ("CMYK", "YCbCr") else cell
        image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=cell.getexif())
        return file.getvalue()
    return cell


def _plain(cell: Any) -> Any:
    if isinstance(cell := _as_bytes(cell), bytes):
        return f"data:;base64,{base64.b64encode(cell).decode()}"
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if hasattr(cell, "isoformat"):
        return cell.isoformat()
    raise TypeError(f"it holds a {type(cell).__name__}")
