"""Keeps examples of any form in a scratch file, as JSON. Only a few numbers each are in memory."""

import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from snugfit.data.batches import Batch
from snugfit.data.dataset_files import DataFiles
from snugfit.data.rows import Row, plain
from snugfit.data.token_store import DiskList
from snugfit.errors import UsageError
from snugfit.sizes import counted, some

Record = dict[str, Any]


class RecordStore:
    """Records with equal `keys` are held out together. `lengths` are what a batch is padded to."""

    def __init__(self, scratch: Path | None = None) -> None:
        self.keys, self.lengths, self.token_counts = array("Q"), array("q"), array("q")
        self.highest_id = self.cut_count = 0
        self.scratch = scratch
        self.checksum, self._texts = xxhash.xxh3_128(), DiskList(scratch)

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Record:
        record: Record = json.loads(self._texts[index])
        return record

    def add(
        self, record: Record, key: int, *sequences: Sequence[int], length: int | None = None
    ) -> None:
        """`sequences` are the record's runs of token ids. Its length is by default the longest."""
        self._texts.add(text := json.dumps(record, separators=(",", ":")).encode())
        self.checksum.update(text)
        self.keys.append(key)
        self.lengths.append(length or max(map(len, sequences)))
        self.token_counts.append(sum(map(len, sequences)))
        self.highest_id = max([self.highest_id, *(max(ids, default=0) for ids in sequences)])

    def extend(self, other: "RecordStore", changed: Callable[[Record], Record] = dict) -> None:
        for index in range(len(other)):
            self.add(changed(other[index]), other.keys[index], length=other.lengths[index])
            self.token_counts[-1] = other.token_counts[index]
        self.highest_id = max(self.highest_id, other.highest_id)

    def fill(
        self,
        data: DataFiles,
        add: Callable[[Row], bool],
        lacking: str,
        used: Sequence[str | None],
        limit: int | None = None,
        rows: Iterable[Row] | None = None,
    ) -> str:
        """Gives each row to `add`, which returns False if it has the fault that is `lacking`.

        Returns the remarks on what was left out, which includes the fields that are not `used`.
        """
        row_log = data.row_log()
        for row in data.rows() if rows is None else rows:
            with row_log.guarding(row.place):
                if not add(row):
                    row_log.dropped.add(row.place)
            if limit and len(self) >= limit:
                break
        remarks = row_log.remarks(lacking)
        if not len(self):
            raise UsageError(f"{data.path} has no example that can be used. Check it.{remarks}")
        fields = data.usual_fields if rows is None else ()
        if unused := [name for name in fields if plain(name) not in used]:
            remarks += f"\n  Fields that are not used: {some(unused)}."
        return remarks + data.remarks()

    def summary(self, description: str, max_length: int | None) -> str:
        cut = f"; {counted(self.cut_count, 'row')} cut short at {max_length}" if max_length else ""
        tokens = sum(self.token_counts)
        return f"{counted(len(self), 'example')} of {description}.\n  {tokens:,} tokens{cut}."


@dataclass(frozen=True, eq=False)
class Records(ABC):
    """A `Dataset` of the `chosen` records of a store. By default those are all of them."""

    store: RecordStore
    chosen: NDArray[np.int64] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.store if self.chosen is None else self.chosen)

    def __getitem__(self, row: int) -> Record:
        return self.store[row if self.chosen is None else int(self.chosen[row])]

    @property
    def making_bytes(self) -> int:
        return 0

    def lengths(self) -> NDArray[np.int64]:
        return self._own(self.store.lengths)

    def group_keys(self) -> NDArray[np.uint64]:
        return self._own(self.store.keys)

    def token_count(self, rows: Sequence[int]) -> int:
        places = rows if self.chosen is None else self.chosen[list(rows)]
        return sum(self.store.token_counts[place] for place in places)

    def highest_id(self) -> int:
        return self.store.highest_id

    def digest(self) -> str:
        rows = b"" if self.chosen is None else self.chosen.tobytes()
        return xxhash.xxh3_128_hexdigest(self.store.checksum.digest() + rows)

    def only(self, rows: NDArray[np.int64]) -> Self:
        return replace(self, chosen=rows if self.chosen is None else self.chosen[rows])

    def joined(self, other: Self) -> Self:
        """These examples and then the `other` ones, both as they were read. These are spoilt."""
        self.store.extend(other.store)
        return self

    def first(self, count: int | None) -> Self:
        return self if count is None or count >= len(self) else self.only(np.arange(count))

    def batch_count(self, size: int) -> int:
        """The most batches that so many examples run as."""
        return 1

    def work(self, rows: Sequence[int], size: int, longest: int) -> float:
        """The arithmetic of these rows, as a share of that of a blank batch."""
        return float(self.lengths()[list(rows)].max() / longest)

    @abstractmethod
    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch: ...

    @abstractmethod
    def blank(self, size: int, length: int) -> Batch: ...

    @abstractmethod
    def inputs_of(self, row: int) -> Batch: ...

    def _own(self, column: "array[int]") -> NDArray[Any]:
        found = np.array(column)
        return found if self.chosen is None else found[self.chosen]


def padded_texts(rows: Sequence[Sequence[int]], size: int, length: int, pad_id: int) -> Batch:
    """An encoder's inputs. The rows that fill a short batch repeat the first, or have one token."""
    ids, mask = np.full((size, length), pad_id, np.int64), np.zeros((size, length), np.int64)
    for place in range(size):
        own = rows[place] if place < len(rows) else rows[0] if rows else [pad_id]
        ids[place, : len(own)], mask[place, : len(own)] = own, 1
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}


def field_among(
    data: DataFiles, named: str | None, usual: Sequence[str], what: str, flag: str | None
) -> str:
    """The `plain` name of the field that is `named`, or else of the first `usual` one there is."""
    if data.is_text:
        raise UsageError(
            f"{data.path} is plain text. Give a table or JSON, with {what} in each row."
        )
    if found := first_field(data.usual_fields, [plain(named)] if named else usual):
        return found
    data.row_log().detected(data.head, len)
    advice = f"Name it with {flag}" if flag else f"Call it {usual[0]!r}"
    problem = f"has no field {named!r}" if named else f"has no field that is known to hold {what}"
    raise UsageError(
        f"{data.path} {problem}. Its fields are {some([*data.usual_fields])}. {advice}."
    )


def first_field(fields: Mapping[str, Any], usual: Sequence[str]) -> str | None:
    names = {*map(plain, fields)}
    return next((name for name in usual if name in names), None)
