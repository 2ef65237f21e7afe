"""Writes data that is given in memory to a scratch folder, where it is read like any other."""

import base64
import io
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snugfit.data import hub_datasets
from snugfit.errors import UsageError

Data = str | os.PathLike[str] | Iterable[Any]
"""A path or a data set's name, rows, or a list of several of those."""


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def sources_in(data: object) -> list[Any]:
    """A list of rows is one source. Any other list has several."""
    is_listed = isinstance(data, list | tuple) and data
    return [*data] if is_listed and not isinstance(data[0], Mapping) else [data]  # type: ignore[index,misc]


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
        hub_datasets.write_dataset(data.with_format(None), place)
        return place
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        names = [*map(str, data.columns)]
        data = (dict(zip(names, row, strict=True)) for row in data.itertuples(False, None))
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UsageError(
            f"{place.name} is a {type(data).__name__}. Give a path, a list of rows that are each a "
            "dict, or a data set."
        )
    path = place.with_suffix(".jsonl")
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_line_of(row, f"{place.name}, row {n}") for n, row in enumerate(data, 1))
        if not file.tell():
            raise UsageError(f"{place.name} has no rows. Give some.")
    return path


def _line_of(row: object, place: str) -> str:
    if not isinstance(row, Mapping):
        raise UsageError(f"{place} is a {type(row).__name__}. Give a dict of fields for each row.")
    try:
        return json.dumps(dict(row), default=_plain) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{place}: {error}. Give texts, numbers, lists and images.") from None


def _plain(cell: Any) -> Any:
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(cell, pillow.Image):
        # The fastest compression that loses nothing.
        image = cell.convert("RGB") if cell.mode in ("CMYK", "YCbCr") else cell
        image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=cell.getexif())
        cell = file.getvalue()
    if isinstance(cell, bytes):
        return f"data:;base64,{base64.b64encode(cell).decode()}"
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if hasattr(cell, "isoformat"):
        return cell.isoformat()
    raise TypeError(f"it holds a {type(cell).__name__}")
