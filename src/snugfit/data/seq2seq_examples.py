"""Builds examples for an encoder-decoder model: a source, and a target that gets the loss."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.data.causal_examples import CausalExamples
from snugfit.data.chat.options import ChatOptions
from snugfit.data.conversations import Conversation, Message
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import RowLayout
from snugfit.data.rows import UnusableRow
from snugfit.data.tokenization import RowEncoder, cut_for
from snugfit.errors import UsageError


@dataclass(frozen=True)
class SideLengths:
    """Maps one padded length to the source's and the target's, so that a few plans serve.

    Each side gets its share of that length. At `max_length`, each side gets its `longest` instead.
    """

    shares: tuple[float, float]
    longest: tuple[int, int]


class Seq2SeqExamples(CausalExamples):
    """`sides` is computed from the examples, unless it has been set."""

    def __init__(self, max_length: int, scratch: Path | None = None) -> None:
        super().__init__(scratch)
        self.sides: SideLengths | None = None
        self._max_length, self._sources = max_length, array("q")

    def only(self, rows: NDArray[np.int64]) -> Self:
        chosen = super().only(rows)
        chosen._sources = array("q", [self._sources[row] for row in rows])  # noqa: SLF001
        return chosen

    def joined(self, other: Self) -> Self:
        self._sources += other._sources
        return super().joined(other)

    def settled_sides(self) -> SideLengths:
        if self.sides is None and len(self):
            both = self._both()
            totals, longest = both.sum(1), both.max(1).tolist()
            source, target = (totals / totals.max()).tolist()
            self.sides = SideLengths((source, target), (longest[0], longest[1]))
        return self.sides or SideLengths((1, 1), (self._max_length, self._max_length))

    def lengths(self) -> NDArray[np.int64]:
        needed = np.ceil(self._both() / np.array(self.settled_sides().shares)[:, None])
        found: NDArray[np.int64] = needed.max(0, initial=0).clip(max=self._max_length)
        return found.astype(np.int64)

    def _both(self) -> NDArray[np.int64]:
        return np.stack([sources := np.array(self._sources), self.tokens.lengths() - sources])

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        """A short batch is filled with repeats that have no labels."""
        shares, chosen = self.settled_sides().shares, [*map(self.parts, np.resize(rows, size))]
        needed = (
            len(ids) / share for pair in chosen for ids, share in zip(pair, shares, strict=True)
        )
        length = fitting_length(lengths, min(math.ceil(max(needed)), self._max_length))
        batch = self.blank(size, length)
        batch["labels"].fill_(IGNORED)
        for row, (source, target) in enumerate(chosen):
            batch["input_ids"][row, : len(source)] = torch.tensor(source)
            batch["attention_mask"][row, : len(source)] = 1
            batch["labels"][row, : len(target)] = torch.tensor(target)
        batch["labels"][len(rows) :] = IGNORED
        return batch

    def blank(self, size: int, length: int) -> Batch:
        sides = self.settled_sides()
        source, target = (
            min(math.ceil(length * share), longest) if length < self._max_length else longest
            for share, longest in zip(sides.shares, sides.longest, strict=True)
        )
        widths = {"input_ids": source, "attention_mask": source, "labels": target}
        return {name: torch.zeros((size, n), dtype=torch.int64) for name, n in widths.items()}

    def pad_for_any_row(self) -> None:
        self.sides = SideLengths(self.settled_sides().shares, (self._max_length, self._max_length))

    def pad_like(self, first_shard: Self) -> None:
        self.sides = first_shard.sides

    def inputs_of(self, row: int) -> Batch:
        source, target = self.parts(row)
        return {"input_ids": torch.tensor([source]), "labels": torch.tensor([target])}

    def parts(self, row: int) -> tuple[list[int], list[int]]:
        ids, count = self.tokens[row][0], self._sources[row]
        return ids[:count], ids[count:]

    def encoder_for(
        self, data: DataFiles, layout: RowLayout, tokenizer: Any, max_length: int, chat: ChatOptions
    ) -> tuple[RowEncoder, str]:
        if layout.kind == "text":
            raise UsageError(
                f"{data.path} has texts alone, and this model learns from an input and its answer. "
                "Give rows with both, and name them with --prompt-field and --answer-field."
            )
        return RowEncoder(tokenizer, max_length), ", for an encoder and a decoder"

    def add_row(self, content: str | Conversation, encoder: RowEncoder) -> bool:
        """Each answer of a conversation is an example, whose source is all that comes before it."""
        assert isinstance(content, Conversation)
        messages = content.messages
        if content.tools or any(message.calls for message in messages):
            raise UnusableRow(
                "it has tools, and an encoder and a decoder have no way to write them. Choose a "
                "model with a chat template."
            )
        answers = (number for number, message in enumerate(messages) if message.is_answer)
        added = [self._add([source_of(messages[:n]), messages[n].text], encoder) for n in answers]
        return any(added)

    def _add(self, texts: list[str], encoder: RowEncoder) -> bool:
        tokenizer, max_length = encoder.tokenizer, encoder.max_length
        if not all(map(str.strip, texts)):
            return False
        found, is_cut = [], False
        for key, text in zip(("text", "text_target"), texts, strict=True):
            given = {key: cut_for(text, max_length), "verbose": False}
            ids = tokenizer(**given)["input_ids"]
            if len(ids) > max_length or given[key] != text:
                is_cut = True
                ids = tokenizer(**given, truncation=True, max_length=max_length).input_ids
            found.append(ids)
        source, target = found
        if not source or not target:
            return False
        if tokenizer.eos_token_id not in (None, *target[-2:]) and len(target) < max_length:
            target.append(tokenizer.eos_token_id)
        encoder.note_unknown(texts[1], target)
        self.tokens.add([*source, *target], [False] * len(source) + [True] * len(target))
        self._sources.append(len(source))
        self.cut_count += is_cut
        return True


def source_of(messages: Sequence[Message]) -> str:
    return "\n".join(message.text for message in messages)
