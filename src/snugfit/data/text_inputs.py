"""Reads and tokenizes texts to classify, alone or in pairs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data.batches import Batch
from snugfit.data.column_detection import Columns, read_texts
from snugfit.data.dataset_files import DataFiles
from snugfit.data.holdout import key_of
from snugfit.data.label_parsing import DecimalMarks, LabelKind, read_label
from snugfit.data.label_survey import survey_of
from snugfit.data.labelled_examples import LabelledRows
from snugfit.data.rows import PlaceCount, Row, plain
from snugfit.data.token_store import TokenStore
from snugfit.data.tokenization import cut_for
from snugfit.sizes import counted, some


class TextInputs:
    """Tokenized texts, padded with `pad_id`. A token's mark is its token type id."""

    making_bytes = 0

    def __init__(
        self, pad_id: int, has_types: bool, pads_left: bool = False, scratch: Path | None = None
    ) -> None:
        self.cut_count, self._tokens = 0, TokenStore(scratch)
        self._pad_id, self._has_types, self._pads_left = pad_id, has_types, pads_left
        self._lengths: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, texts: Sequence[str], tokenizer: Any, max_length: int) -> bool:
        """Add a text or a pair. Return False if it gives no tokens."""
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
        names = ["input_ids", "attention_mask", *(["token_type_ids"] if self._has_types else [])]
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
    data: DataFiles,
    rows: Iterable[Row],
    columns: Columns,
    kind: LabelKind,
    texts: TextInputs,
    tokenizer: Any,
    max_length: int,
) -> LabelledRows:
    """Add the rows to the `texts`."""
    first, cut_before = len(texts), texts.cut_count
    layout, row_log = "text pairs" if columns.pair else "texts", data.row_log()
    found = LabelledRows(texts, layout, columns.describe())
    survey, marks = survey_of(data, columns), DecimalMarks(columns.labels[0])
    for row in survey.examples_among(rows):
        with row_log.guarding(row.place):
            if not any(parts := read_texts(row.fields, columns)):
                row_log.dropped.add(row.place)
                continue
            label = read_label(row.fields, columns, kind)
            if kind is LabelKind.NUMBER:
                marks.note(row)
            if texts.add(parts, tokenizer, max_length):
                found.add(label, row.place, key_of(parts))
            else:
                row_log.dropped.add(row.place)
    found.left_out = row_log.remarks("no text")
    cut = counted(texts.cut_count - cut_before, "row")
    found.remarks = (
        f"\n  {texts.lengths()[first:].sum():,} tokens; {cut} cut short at "
        f"{max_length}.{found.left_out}{marks.remarks()}"
    )
    totals = PlaceCount(survey.totals)
    found.remarks += totals.dropped_remark("a total or an average of the others", data.path)
    if survey.doubtful_totals and kind is LabelKind.NUMBER:
        place = survey.doubtful_totals[0]
        found.remarks += f"\n  Warning: {place} looks like a total, and counts as an example."
    if unused := [name for name in data.usual_fields if plain(name) not in columns.names]:
        found.remarks += f"\n  Columns that are not used: {some(unused)}."
    return found
