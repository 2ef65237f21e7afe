"""Texts to classify, alone or in pairs, as token ids."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data.batches import Batch
from snugfit.data.classes import Labelled
from snugfit.data.columns import Columns, read_texts
from snugfit.data.labels import DecimalMarks, read_label
from snugfit.data.rows import Row, plain
from snugfit.data.sources import Data
from snugfit.data.spools import Tokens
from snugfit.data.tokens import cut_for
from snugfit.names import TaskName
from snugfit.sizes import counted, some

_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")


class Texts:
    """They are padded with `pad_id`. A token's mark says which text of a pair it is in."""

    making_bytes = 0

    def __init__(
        self, pad_id: int, has_types: bool, pads_left: bool = False, scratch: Path | None = None
    ) -> None:
        self.cut_count, self._tokens = 0, Tokens(scratch)
        self._pad_id, self._has_types, self._pads_left = pad_id, has_types, pads_left
        self._lengths: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, texts: Sequence[str], tokenizer: Any, max_length: int) -> bool:
        """A text, or a pair. False if it gives no tokens."""
        parts = [cut_for(text, max_length) for text in texts]
        encoded = tokenizer(*parts, verbose=False)
        if is_long := len(encoded["input_ids"]) > max_length:
            encoded = tokenizer(*parts, truncation=True, max_length=max_length, verbose=False)
        self.cut_count += is_long or parts != list(texts)
        if not (ids := encoded["input_ids"][:max_length]):
            return False
        self._tokens.add(ids, encoded.get("token_type_ids", bytes(len(ids)))[:max_length])
        self._lengths = None
        return True

    def lengths(self) -> NDArray[np.int64]:
        if self._lengths is None:
            self._lengths = self._tokens.lengths()
        return self._lengths

    def highest_id(self) -> int:
        return max(self._tokens.highest_id, self._pad_id)

    def digest(self) -> bytes:
        return self._tokens.digest()

    def blank(self, size: int, length: int) -> Batch:
        names = ["input_ids", "attention_mask", *["token_type_ids"] * self._has_types]
        return {name: torch.zeros((size, length), dtype=torch.int64) for name in names}

    def tensors(self, rows: Sequence[int], length: int) -> Batch:
        batch = self.blank(len(rows), length)
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        arrays["input_ids"].fill(self._pad_id)
        for place, row in enumerate(rows):
            ids, types = self._tokens[row]
            where = slice(length - len(ids), None) if self._pads_left else slice(len(ids))
            arrays["input_ids"][place, where] = ids
            arrays["attention_mask"][place, where] = 1
            if self._has_types:
                arrays["token_type_ids"][place, where] = types
        return batch


def read_labelled_texts(
    data: Data,
    rows: Iterable[Row],
    columns: Columns,
    task: TaskName,
    texts: Texts,
    tokenizer: Any,
    max_length: int,
) -> Labelled:
    """Fills the empty `texts`."""
    layout, ledger = "text pairs" if columns.pair else "texts", data.ledger()
    found = Labelled(texts, layout, columns.describe())
    total, marks = None, DecimalMarks(columns.labels[0])
    for row in rows:
        with ledger.guarding(row.place):
            parts, label = read_texts(row.fields, columns), read_label(row.fields, columns, task)
            if task == "regression":
                marks.note(row)
            if any(parts) and texts.add(parts, tokenizer, max_length):
                found.add(label, row.place)
                total = row.place if plain(parts[0]).rstrip(":") in _TOTALS else None
            else:
                ledger.dropped.add(row.place)
    found.left_out = ledger.remarks("no text")
    found.remarks = (
        f"\n  {texts.lengths().sum():,} tokens; {counted(texts.cut_count, 'row')} cut short at "
        f"{max_length}.{found.left_out}{marks.remarks()}"
    )
    if total and task == "regression":
        found.remarks += f"\n  Warning: {total} looks like a total, and counts as an example."
    if unused := [name for name in data.first_fields if plain(name) not in columns.names]:
        found.remarks += f"\n  Columns that are not used: {some(unused)}."
    return found
