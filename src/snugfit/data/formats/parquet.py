"""Reads Parquet and Arrow files. Class numbers get the names that `datasets` has stored."""

import datetime
import decimal
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from snugfit.data.rows import LONGEST_ROW, TOO_LONG, Place, Row, UnusableRow
from snugfit.errors import UsageError
from snugfit.sizes import KIB, MIB

_BATCH_ROWS, _BATCH_BYTES = 256, MIB
_BYTES_FOR_EACH_CHARACTER = 4


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    # Arrow's own pool never gives memory back.
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise UsageError(f"Cannot read {path}: {reason}. Write it again.") from None


def _open(path: Path) -> Any:
    return pq.ParquetFile(path, buffer_size=256 * KIB, pre_buffer=False)


def group_sizes(path: Path) -> list[int]:
    """Estimate the bytes that the rows of each Parquet row group take."""
    row = next(parquet_rows(path), None)
    with _readable(path), _open(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return [group.num_rows * (row.nbytes if row else 0) for group in groups]


def parquet_rows(path: Path, group: int | None = None) -> Iterator[Row]:
    with _readable(path), _open(path) as file:
        groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
        firsts = list(accumulate((found.num_rows for found in groups), initial=1))
        for number in range(len(groups)) if group is None else [group]:
            typical_bytes = groups[number].total_byte_size // max(groups[number].num_rows, 1) + 1
            if typical_bytes > _BYTES_FOR_EACH_CHARACTER * LONGEST_ROW:
                raise UsageError(f"{Place(path, firsts[number], 'row')}: {TOO_LONG}")
            size = min(max(_BATCH_BYTES // typical_bytes, 1), _BATCH_ROWS)
            batches = file.iter_batches(size, row_groups=[number], use_threads=False)
            yield from _rows(path, batches, file.schema_arrow, firsts[number])


def arrow_rows(path: Path) -> Iterator[Row]:
    with _readable(path), pa.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        pieces = (b.slice(at, _BATCH_ROWS) for b in batches for at in range(0, len(b), _BATCH_ROWS))
        yield from _rows(path, pieces, reader.schema, 1)


def _rows(path: Path, batches: Iterable[Any], schema: Any, number: int) -> Iterator[Row]:
    classes, types = _class_names(schema), {field.name: field.type for field in schema}
    for batch in batches:
        nbytes = batch.nbytes // max(len(batch), 1) + 1
        for cells in batch.to_pylist():
            fields = {
                name: _named(_as_json(cell, types[name]), classes.get(name))
                for name, cell in cells.items()
                if not name.startswith("__index_level_")
            }
            is_long = sum(len(cell) for cell in fields.values() if type(cell) is str) > LONGEST_ROW
            content = UnusableRow(TOO_LONG) if is_long else fields
            yield Row(Place(path, number, "row"), content, nbytes)
            number += 1


def _class_names(schema: Any) -> dict[str, list[str]]:
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            name: kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            for name, kind in features.items()
        }
        return {n: kind["names"] for n, kind in inner.items() if kind.get("_type") == "ClassLabel"}
    return {}


def _named(cell: Any, names: list[str] | None) -> Any:
    if names and isinstance(cell, list):
        return [_named(part, names) for part in cell]
    if names and isinstance(cell, int):
        # A test split marks its rows -1.
        return names[cell] if 0 <= cell < len(names) else None
    return cell


def _as_json(cell: Any, kind: Any) -> Any:
    """Convert a cell to JSON's types. A struct's nulls are keys that only other rows have."""
    if isinstance(cell, dict) and pa.types.is_struct(kind):
        given = (field for field in kind if cell[field.name] is not None)
        return {field.name: _as_json(cell[field.name], field.type) for field in given}
    if isinstance(cell, list) and pa.types.is_map(kind):
        return {str(key): _as_json(part, kind.item_type) for key, part in cell}
    if isinstance(cell, list) and hasattr(kind, "value_type"):
        inner = kind.value_type
        return [_as_json(part, inner) for part in cell]
    if isinstance(cell, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return str(cell) if isinstance(cell, datetime.date | decimal.Decimal) else cell
