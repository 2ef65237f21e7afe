"""Examples for a reranker: a query with a passage, and how relevant that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from snugfit.data import retrieval_rows
from snugfit.data.batches import Batch, fitting_length
from snugfit.data.column_detection import Columns
from snugfit.data.dataset_files import DataFiles
from snugfit.data.holdout import key_of
from snugfit.data.records import Record, Records, RecordStore, padded_texts
from snugfit.data.retrieval_rows import RetrievalFields
from snugfit.data.rows import Row
from snugfit.data.tokenization import cut_for


@dataclass(frozen=True, eq=False)
class RankedExamples(Records):
    """The scores are from `lowest` to `highest`."""

    fields: RetrievalFields
    pad_id: int
    has_types: bool
    lowest: float
    highest: float

    @property
    def is_scaled(self) -> bool:
        return self.lowest < 0 or self.highest > 1

    def relevance(self, row: int) -> float:
        """From 0 to 1."""
        return float(self._rescaled(self[row])["score"])

    def _rescaled(self, record: Record) -> Record:
        share = (record["score"] - self.lowest) / (self.highest - self.lowest or 1)
        return record | {"score": share} if self.is_scaled else record

    def joined(self, other: Self) -> Self:
        """Each keeps its own scale."""
        store, bounds = RecordStore(self.store.scratch), []
        for part in (self, other):
            store.extend(part.store, part._rescaled)  # noqa: SLF001
            bounds += [0.0, 1.0] if part.is_scaled else [part.lowest, part.highest]
        return replace(self, store=store, lowest=min(bounds), highest=max(bounds))

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        records = [self[row] for row in rows]
        length = fitting_length(lengths, max((len(own["ids"]) for own in records), default=1))
        batch = padded_texts([own["ids"] for own in records], size, length, self.pad_id)
        if self.has_types:
            types = padded_texts([own["types"] for own in records], size, length, 0)
            batch["token_type_ids"] = types["input_ids"]
        labels = [*map(self.relevance, rows), *[math.nan] * (size - len(rows))]
        return batch | {"labels": torch.tensor(labels)[:, None]}

    def blank(self, size: int, length: int) -> Batch:
        return self.batch([], size, [length]) | {"labels": torch.zeros(size, 1)}

    def inputs_of(self, row: int) -> Batch:
        batch = self.batch([row], 1, [len(self[row]["ids"])])
        return {name: tensor for name, tensor in batch.items() if name != "labels"}


def read_ranked(
    asked: Columns, tokenizer: Any, pad_id: int, max_length: int, data: DataFiles, limit: int | None
) -> tuple[RankedExamples, str]:
    """A row is an example for each of its passages. Also returns a summary."""
    fields, store = retrieval_rows.fields_of(data, asked), RecordStore(data.reading.scratch)
    bounds = [math.inf, -math.inf]

    def add(row: Row) -> bool:
        query, documents, negatives, scores = retrieval_rows.read_matches(row.fields, fields)
        scores = scores or [1.0] * len(documents) + [0.0] * len(negatives)
        if not (query and documents):
            return False
        for passage, score in zip(documents + negatives, scores, strict=True):
            pair = [cut_for(text, max_length) for text in (query, passage)]
            found = tokenizer(*pair, truncation=True, max_length=max_length)
            ids, types = found["input_ids"], found.get("token_type_ids")
            store.add({"ids": ids, "types": types, "score": score}, key_of([query]), ids)
            store.cut_count += len(ids) == max_length
        bounds[:] = min(bounds[0], *scores), max(bounds[1], *scores)
        return True

    remarks = store.fill(data, add, "an empty text", fields.names, limit)
    examples = RankedExamples(store, fields, pad_id, store[0]["types"] is not None, *bounds)
    if examples.is_scaled:
        remarks += "\n  The scores are from {:g} to {:g}, and count as 0 to 1.".format(*bounds)
    return examples, store.summary(fields.describe(), max_length) + remarks
