"""Turns a data file into token ids, marking those that the loss is taken on."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from snugfit.data import files
from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.data.layouts import RowError, detect, plain, read_row
from snugfit.data.tokens import tokenize
from snugfit.errors import UsageError
from snugfit.sizes import counted, some

_TEXT_CHUNK_CHARACTERS = 2**15


@dataclass
class Examples:
    """All the examples end to end, at five bytes a token. `dropped_lines` had nothing to learn."""

    description: str = ""
    layout: str = "text"
    cut_count: int = 0
    dropped_lines: list[int] = field(default_factory=list)
    unused_fields: list[str] = field(default_factory=list)
    _ids: "array[int]" = field(default_factory=lambda: array("i"))
    _labelled: bytearray = field(default_factory=bytearray)
    _ends: "array[int]" = field(default_factory=lambda: array("q", [0]))

    needs_room = False

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> tuple[list[int], list[bool]]:
        start, end = self._ends[index], self._ends[index + 1]
        return self._ids[start:end].tolist(), [bool(flag) for flag in self._labelled[start:end]]

    def add(self, ids: list[int], labelled: list[bool]) -> None:
        self._ids.extend(ids)
        self._labelled.extend(labelled)
        self._ends.append(len(self._ids))

    def digest(self) -> str:
        checksum = xxhash.xxh3_128()
        for part in (self._ids, self._labelled, self._ends):
            checksum.update(part)
        return checksum.hexdigest()

    def highest_id(self) -> int:
        return int(np.max(self._ids))

    def token_count(self, rows: Sequence[int]) -> int:
        return sum(self._ends[row + 1] - self._ends[row] for row in rows)

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._ends).astype(np.int64)

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        """Padding goes on the right, where a causal model never looks, so it needs no mask.

        A short batch is filled with rows that have no labels, so that it keeps its shape.
        """
        chosen = [self[row] for row in rows]
        batch = self.blank(size, fitting_length(lengths, max(len(ids) for ids, _ in chosen)))
        batch["labels"].fill_(IGNORED)
        for row, (ids, labelled) in enumerate(chosen):
            batch["input_ids"][row, : len(ids)] = tokens = torch.tensor(ids)
            batch["labels"][row, : len(ids)] = tokens.where(torch.tensor(labelled), IGNORED)
        return batch

    def blank(self, size: int, length: int) -> Batch:
        """A batch to plan with."""
        names = ("input_ids", "labels")
        return {name: torch.zeros((size, length), dtype=torch.int64) for name in names}

    def inputs_of(self, row: int) -> Batch:
        return {"input_ids": torch.tensor([self[row][0]])}

    def summary(self, max_length: int) -> str:
        text = (
            f"{counted(len(self), 'example')} of {self.description}.\n"
            f"  {len(self._ids):,} tokens; "
            f"{counted(self.cut_count, 'row')} cut short at {max_length}."
        )
        if self.dropped_lines:
            text += (
                f"\n  Dropped {counted(len(self.dropped_lines), 'row')} with no answer or text "
                f"within {max_length} tokens: line {some(self.dropped_lines)}."
            )
        if self.unused_fields:
            text += f"\n  Fields that are not used: {some(self.unused_fields)}."
        return text


def read_examples(
    path: Path,
    tokenizer: Any,
    max_length: int,
    prompt_field: str | None = None,
    answer_field: str | None = None,
    limit: int | None = None,
) -> Examples:
    """With a `limit`, only the first so many are read."""
    files.check_file(path)
    if files.is_table(path):
        raise UsageError(
            f"{path} is a table, which is read only to classify. To train or test a model that "
            "writes text, give JSONL or plain text."
        )
    if files.is_jsonl(path):
        examples = _read_rows(path, tokenizer, max_length, prompt_field, answer_field, limit)
    elif prompt_field or answer_field:
        raise UsageError(f"{path} is plain text, so it has no fields to name.")
    else:
        examples = _read_text(path, tokenizer, max_length, limit)
    if not len(examples):
        raise UsageError(
            f"{path} has nothing to take a loss on: no row has an answer or text within "
            f"{max_length} tokens. Check the answers (in a conversation their role is "
            "'assistant'), or raise --max-length."
        )
    return examples


def _read_text(path: Path, tokenizer: Any, max_length: int, limit: int | None) -> Examples:
    examples = Examples(f"plain text in windows of {max_length}, with the loss on every token")
    waiting: list[int] = []
    for number, chunk in enumerate(_chunks(path)):
        waiting += tokenizer(chunk, add_special_tokens=not number, verbose=False)["input_ids"]
        while len(waiting) >= max_length:
            examples.add(waiting[:max_length], [True] * max_length)
            del waiting[:max_length]
            if len(examples) == limit:
                return examples
    if len(waiting) > 1:
        examples.add(waiting, [True] * len(waiting))
    return examples


def _chunks(path: Path) -> Iterator[str]:
    """The text in pieces that end between words, for a tokenizer takes many times their size."""
    held = ""
    for _, line in files.lines(path):
        held += line
        while len(held) > _TEXT_CHUNK_CHARACTERS:
            head = held[:_TEXT_CHUNK_CHARACTERS]
            end = len(head[: head.rfind(" ") + 1].rstrip()) or len(head)
            yield held[:end]
            held = held[end:]
    yield held


def _read_rows(
    path: Path,
    tokenizer: Any,
    max_length: int,
    prompt_field: str | None,
    answer_field: str | None,
    limit: int | None,
) -> Examples:
    rows = files.records(path)
    number, first = next(rows)
    try:
        layout = detect(first, prompt_field, answer_field)
        templated = layout.kind != "text" and bool(tokenizer.chat_template)
        if layout.kind == "messages" and not templated:
            raise UsageError(
                f"{path} holds conversations, but this model has no chat template to write them "
                "with. Use an instruction-tuned model, or rows with a prompt and an answer."
            )
        examples, seen = Examples(layout=layout.kind), dict[str, None]()
        for number, row in chain([(number, first)], rows):  # noqa: B020
            seen.update(dict.fromkeys(map(plain, row)))
            ids, labelled = tokenize(read_row(row, layout), tokenizer, templated, max_length)
            # The first token is never predicted.
            if any(labelled[1:max_length]):
                examples.add(ids[:max_length], labelled[:max_length])
                examples.cut_count += len(ids) > max_length
            else:
                examples.dropped_lines.append(number)
            if len(examples) == limit:
                break
    except RowError as error:
        raise UsageError(f"{path}, line {number}: {error}") from None
    how = ", by the chat template" if templated else ""
    scope = "every token" if layout.kind == "text" else "the answers alone"
    examples.description = f"{layout.describe(seen)}{how}, with the loss on {scope}"
    examples.unused_fields = [n for n in seen if n not in (*layout.fields, *layout.optional)]
    return examples
