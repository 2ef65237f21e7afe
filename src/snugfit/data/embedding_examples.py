"""Examples for an embedder: an anchor, the text that matches it, and any negatives or a score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from snugfit.data import retrieval_rows
from snugfit.data.batches import COUNTED, Batch, fitting_length
from snugfit.data.dataset_files import DataFiles
from snugfit.data.holdout import key_of
from snugfit.data.records import Record, Records, RecordStore, padded_texts
from snugfit.data.retrieval_rows import RetrievalFields
from snugfit.data.rows import Row
from snugfit.data.tokenization import cut_for
from snugfit.errors import UsageError

# A chunk has up to so many texts and tokens. They do not depend on the budget, so neither do its
# dropout masks.
_CHUNK_TEXTS, _CHUNK_TOKENS = 128, 8192
# The loss is taken on so many anchors at a time, with so many numbers for each of their scores.
ANCHORS_AT_ONCE, _NUMBERS_FOR_A_SCORE = 256, 6


class Text(NamedTuple):
    """Copies have the same `key`. The first `skipped` ids are a prompt that is not pooled."""

    ids: list[int]
    skipped: int
    key: int


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Any
    max_length: int
    is_lower_case: bool
    skips_prompt: bool

    def __call__(self, text: str, prompt: str) -> tuple[Text, bool]:
        """Also says whether the text was cut."""
        whole = prompt + cut_for(text, self.max_length)
        whole = whole.lower() if self.is_lower_case else whole
        ids = self.tokenizer(whole, verbose=False)["input_ids"]
        if is_cut := len(ids) > self.max_length:
            ids = self.tokenizer(whole, truncation=True, max_length=self.max_length)["input_ids"]
        own = self.tokenizer(prompt)["input_ids"] if prompt and self.skips_prompt else []
        skipped = len(own) - bool(own and own[-1] in self.tokenizer.all_special_ids)
        # PyTorch has no unsigned keys.
        return Text(ids, min(skipped, len(ids) - 1), key_of([text]) >> 1), is_cut


@dataclass(frozen=True, eq=False)
class EmbeddingExamples(Records):
    """An example has up to `most_texts`. An update of `update_size` is shared by `worker_count`."""

    pad_id: int = 0
    most_texts: int = 2
    is_scored: bool = False
    width: int = 0
    chunk_size: int = _CHUNK_TEXTS
    batch_size: int = 1
    worker_count: int = 1

    def joined(self, other: Self) -> Self:
        if self.is_scored != other.is_scored:
            raise UsageError(
                "Some of the data has scored pairs and some has matches, and they need different "
                "losses. Train on one kind, and then train that run on the other."
            )
        return replace(super().joined(other), most_texts=max(self.most_texts, other.most_texts))

    @staticmethod
    def chunk_size_for(longest: int) -> int:
        return max(min(_CHUNK_TOKENS // longest, _CHUNK_TEXTS), 1)

    @property
    def is_direct(self) -> bool:
        """Whether a batch is one chunk, and so needs no first pass."""
        return self.batch_size * self.most_texts <= self.chunk_size and self.worker_count == 1

    @property
    def making_bytes(self) -> int:
        texts = self.batch_size * self.most_texts
        anchors = self.batch_size if self.is_scored else min(ANCHORS_AT_ONCE, self.batch_size)
        return (
            0 if self.is_direct else 4 * texts * (6 * self.width + _NUMBERS_FOR_A_SCORE * anchors)
        )

    def texts_of(self, row: int) -> list[Text]:
        return [Text(*text) for text in self[row]["texts"]]

    def gathered(self, rows: Sequence[int]) -> tuple[list[Text], torch.Tensor]:
        """The anchors, then their matches, and then all the negatives. Also the rows' scores."""
        records = [self[row] for row in rows]
        parts = [[Text(*text) for text in record["texts"]] for record in records]
        texts = [own[side] for side in (0, 1) for own in parts]
        scores = torch.tensor([record["score"] for record in records], dtype=torch.float32)
        return texts + [text for own in parts for text in own[2:]], scores

    def inputs(self, texts: Sequence[Text], size: int, lengths: Sequence[int]) -> Batch:
        length = fitting_length(lengths, max((len(text.ids) for text in texts), default=1))
        batch = padded_texts([text.ids for text in texts], size, length, self.pad_id)
        skipped = torch.tensor([text.skipped for text in texts] + [0] * (size - len(texts)))
        pooled = batch["attention_mask"] * (torch.arange(length) >= skipped[:, None])
        return batch | {"pooled": pooled.float()}

    def chunks(self, texts: Sequence[Text]) -> Iterator[list[int]]:
        """The places of each chunk's texts. They go by length, so there is little padding."""
        order = np.argsort([-len(text.ids) for text in texts], kind="stable").tolist()
        return (order[at : at + self.chunk_size] for at in range(0, len(order), self.chunk_size))

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        """A batch that `is_direct`. Fillers stand where a short one lacks examples."""
        found, scores = self.gathered(rows) if rows else ([], torch.zeros(0))
        count, filler = len(rows), Text([self.pad_id], 0, -1)
        filling = [filler] * (size - count)
        texts = [*found[:count], *filling, *found[count : 2 * count], *filling, *found[2 * count :]]
        texts += [filler] * (size * self.most_texts - len(texts))
        return self.inputs(texts, len(texts), lengths) | {
            "keys": torch.tensor([text.key for text in texts]),
            "scores": torch.cat([scores, torch.zeros(size - count)]),
            COUNTED: (torch.arange(size) < count).float(),
        }

    def blank(self, size: int, length: int) -> Batch:
        if self.is_direct:
            return self.batch([], size, [length])
        return self.chunk(self.inputs([], self.chunk_size, [length]), torch.zeros(0, self.width), 0)

    def chunk(self, inputs: Batch, gradients: torch.Tensor, loss: float) -> Batch:
        """A chunk, with the loss of its whole batch and that's gradients for its own embeddings."""
        whole = torch.zeros(self.chunk_size, self.width)
        whole[: len(gradients)] = gradients
        return inputs | {
            "gradients": whole,
            "loss": torch.tensor(float(loss)),
            COUNTED: torch.ones(1),
        }

    def batch_count(self, size: int) -> int:
        return 1 if self.is_direct else max(-(-size * self.most_texts // self.chunk_size), 2)

    def work(self, rows: Sequence[int], size: int, longest: int) -> float:
        if self.is_direct or not rows:
            return super().work(rows, size, longest)
        texts, _ = self.gathered(rows)
        return sum(len(texts[places[0]].ids) for places in self.chunks(texts)) / longest

    def inputs_of(self, row: int) -> Batch:
        return {"input_ids": torch.tensor([self.texts_of(row)[row % 2].ids])}


def read_embedding(
    data: DataFiles,
    fields: RetrievalFields,
    encode: TextEncoder,
    prompts: tuple[str, str],
    limit: int | None,
) -> tuple[EmbeddingExamples, str]:
    """A row is an example for each of its matches. Also returns a summary."""
    store, most_texts = RecordStore(data.reading.scratch), 2

    def add(row: Row) -> bool:
        nonlocal most_texts
        query, documents, negatives, scores = retrieval_rows.read_matches(row.fields, fields)
        if not (query and documents):
            return False
        found = [encode(query, prompts[0]), *(encode(t, prompts[1]) for t in documents + negatives)]
        anchor, *others = (text for text, _ in found)
        if not all(text.ids for text, _ in found):
            return False
        for number, match in enumerate(others[: len(documents)]):
            texts = [anchor, match, *others[len(documents) :]]
            record: Record = {"texts": texts, "score": scores[number] if scores else 1}
            store.add(record, anchor.key, *(text.ids for text in texts))
        most_texts = max(most_texts, 2 + len(negatives))
        store.cut_count += any(is_cut for _, is_cut in found)
        return True

    remarks = store.fill(data, add, "an empty text", fields.names, limit)
    examples = EmbeddingExamples(store, most_texts=most_texts, is_scored=bool(fields.score))
    return examples, store.summary(fields.describe(), encode.max_length) + remarks
