"""Texts to classify, alone or in pairs, as token ids."""

from array import array
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from snugfit.data import tables
from snugfit.data.batches import Batch
from snugfit.data.classes import Labelled
from snugfit.data.columns import Columns, detect_columns, read_label, read_texts
from snugfit.data.layouts import RowError, plain
from snugfit.errors import UsageError
from snugfit.sizes import counted, some

# Of a longer text no more is tokenized, for that takes a hundred times its memory.
_CHARACTERS_PER_TOKEN = 64


class Texts:
    """All of them end to end, at five bytes a token. They are padded with `pad_id`."""

    making_bytes = 0

    def __init__(self, pad_id: int, has_types: bool, pads_left: bool = False) -> None:
        self.cut_count = 0
        self._pad_id, self._has_types, self._pads_left = pad_id, has_types, pads_left
        self._ids, self._types, self._ends = array("i"), bytearray(), array("q", [0])
        self._lengths: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, texts: Sequence[str], tokenizer: Any, max_length: int) -> bool:
        """A text, or a pair. False if it gives no tokens."""
        parts = [text[: max_length * _CHARACTERS_PER_TOKEN] for text in texts]
        encoded = tokenizer(*parts, verbose=False)
        if is_long := len(encoded["input_ids"]) > max_length:
            encoded = tokenizer(*parts, truncation=True, max_length=max_length, verbose=False)
        self.cut_count += is_long or parts != list(texts)
        if not (ids := encoded["input_ids"][:max_length]):
            return False
        self._ids.extend(ids)
        self._types.extend(encoded.get("token_type_ids", bytes(len(ids)))[:max_length])
        self._ends.append(len(self._ids))
        self._lengths = None
        return True

    def lengths(self) -> NDArray[np.int64]:
        if self._lengths is None:
            self._lengths = np.diff(self._ends).astype(np.int64)
        return self._lengths

    def highest_id(self) -> int:
        return max(int(np.max(self._ids, initial=0)), self._pad_id)

    def digest(self) -> bytes:
        checksum = xxhash.xxh3_128()
        for part in (self._ids, self._types, self._ends):
            checksum.update(part)
        return checksum.digest()

    def blank(self, size: int, length: int) -> Batch:
        names = ["input_ids", "attention_mask", *["token_type_ids"] * self._has_types]
        return {name: torch.zeros((size, length), dtype=torch.int64) for name in names}

    def tensors(self, rows: Sequence[int], length: int) -> Batch:
        batch = self.blank(len(rows), length)
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        arrays["input_ids"].fill(self._pad_id)
        for place, row in enumerate(rows):
            start, end = self._ends[row], self._ends[row + 1]
            where = slice(length - (end - start), None) if self._pads_left else slice(end - start)
            arrays["input_ids"][place, where] = self._ids[start:end]
            arrays["attention_mask"][place, where] = 1
            if self._has_types:
                arrays["token_type_ids"][place, where] = self._types[start:end]
        return batch


def read_labelled_texts(
    path: Path, texts: Texts, tokenizer: Any, max_length: int, asked: Columns
) -> tuple[Labelled, Columns]:
    """Fills the empty `texts`."""
    rows, labels, places, dropped = tables.rows_of(path), list[str](), dict[str, str](), []
    number, first = next(rows, (0, None))
    if first is None:
        raise UsageError(f"{path} has a header and no rows. Check the path, or fill it.")
    known: dict[str, str] = {}
    try:
        columns = detect_columns(first, asked)
        for number, row in chain([(number, first)], rows):  # noqa: B020
            parts, label = read_texts(row, columns), read_label(row, columns)
            if any(parts) and texts.add(parts, tokenizer, max_length):
                labels.append(known.setdefault(label, label))
                places.setdefault(label, f"{path}, line {number}")
            else:
                dropped.append(number)
    except RowError as error:
        raise UsageError(f"{path}, line {number}: {error}") from None
    if not labels:
        raise UsageError(f"{path} has no text in its column {columns.text!r}. Check --text-field.")
    remarks = (
        f"\n  {texts.lengths().sum():,} tokens; {counted(texts.cut_count, 'row')} cut short at "
        f"{max_length}."
    )
    if dropped:
        remarks += f"\n  Dropped {counted(len(dropped), 'row')} with no text: line {some(dropped)}."
    if unused := [name for name in first if plain(name) not in columns.names]:
        remarks += f"\n  Columns that are not used: {some(unused)}."
    layout = "text pairs" if columns.pair else "texts"
    return Labelled(texts, labels, places, layout, columns.describe(), remarks), columns
