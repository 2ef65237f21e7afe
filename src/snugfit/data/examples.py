"""Examples for a model that writes: token ids, with those marked that the loss is taken on."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.data.layouts import Fields, Layout, detect, read_row
from snugfit.data.readers import GOES_ON, TEXT
from snugfit.data.rows import Ledger, Row, plain
from snugfit.data.sources import Data
from snugfit.data.spools import Tokens
from snugfit.data.tokens import tokenize
from snugfit.errors import UsageError
from snugfit.sizes import counted, some


class Examples:
    """For a causal model. Of its `remarks`, `left_out` tells of the rows that were dropped."""

    making_bytes = 0

    def __init__(self, scratch: Path | None = None) -> None:
        self.description, self.layout, self.cut_count = "", "text", 0
        self.remarks = self.left_out = ""
        self.tokens = Tokens(scratch)

    def __len__(self) -> int:
        return len(self.tokens)

    def digest(self) -> str:
        return self.tokens.digest().hex()

    def highest_id(self) -> int:
        return self.tokens.highest_id

    def token_count(self, rows: Sequence[int]) -> int:
        return sum(map(self.tokens.length_of, rows))

    def lengths(self) -> NDArray[np.int64]:
        return self.tokens.lengths()

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        """Padding goes on the right, where a causal model never looks, so it needs no mask.

        A short batch is filled with rows that have no labels, so that it keeps its shape.
        """
        chosen = [self.tokens[row] for row in rows]
        batch = self.blank(size, fitting_length(lengths, max(len(ids) for ids, _ in chosen)))
        batch["labels"].fill_(IGNORED)
        for row, (ids, labelled) in enumerate(chosen):
            batch["input_ids"][row, : len(ids)] = tokens = torch.tensor(ids)
            batch["labels"][row, : len(ids)] = tokens.where(torch.tensor(labelled) > 0, IGNORED)
        return batch

    def blank(self, size: int, length: int) -> Batch:
        """A batch to plan with."""
        names = ("input_ids", "labels")
        return {name: torch.zeros((size, length), dtype=torch.int64) for name in names}

    def inputs_of(self, row: int) -> Batch:
        return {"input_ids": torch.tensor([self.tokens[row][0]])}

    def summary(self, max_length: int) -> str:
        return (
            f"{counted(len(self), 'example')} of {self.description}.\n"
            f"  {self.tokens.total:,} tokens; "
            f"{counted(self.cut_count, 'row')} cut short at {max_length}.{self.remarks}"
        )

    def how_read(self, data: Data, layout: Layout, tokenizer: Any) -> str:
        """Raises `UsageError` unless rows of this layout can be added."""
        if layout.kind == "text":
            return ", with the loss on every token"
        if layout.kind == "messages" and not tokenizer.chat_template:
            raise UsageError(
                f"{data.path} holds conversations, but this model has no chat template to write "
                "them with. Use an instruction-tuned model, or rows with a prompt and an answer."
            )
        how = ", by the chat template" if tokenizer.chat_template else ""
        return f"{how}, with the loss on the answers alone"

    def add_row(self, content: Any, tokenizer: Any, max_length: int) -> bool:
        """False if nothing is left to take a loss on."""
        templated = not isinstance(content, str) and bool(tokenizer.chat_template)
        ids, labelled = tokenize(content, tokenizer, templated, max_length)
        # The first token is never predicted.
        if not any(labelled[1:max_length]):
            return False
        self.tokens.add(ids[:max_length], labelled[:max_length])
        self.cut_count += len(ids) > max_length
        return True


def read_examples(
    data: Data,
    tokenizer: Any,
    max_length: int,
    fields: Fields | None = None,
    limit: int | None = None,
    rows: Iterable[Row] | None = None,
    into: Examples | None = None,
) -> Examples:
    """All the data's rows, or only these `rows`, which may leave none. At most `limit` are kept."""
    examples, ledger = Examples(data.reading.scratch) if into is None else into, data.ledger()
    given = data.rows() if rows is None else rows
    if data.is_text and fields:
        raise UsageError(f"{data.path} is plain text, so it has no fields to name.")
    if data.is_text:
        how = examples.how_read(data, Layout("text", (TEXT,)), tokenizer)
        examples.description = f"plain text in windows of {max_length}{how}"
        _read_text(given, examples.tokens, ledger, tokenizer, max_length, limit)
    else:
        layout, seen = ledger.detected(data.head, partial(detect, asked=fields or Fields())), {}
        how = examples.how_read(data, layout, tokenizer)
        for row in given:
            with ledger.guarding(row.place):
                seen.update(dict.fromkeys(map(plain, row.fields)))
                content = read_row(row.fields, layout)
                is_unasked = layout.kind == "pairs" and _lacks_a_prompt(content)
                if is_unasked or not examples.add_row(content, tokenizer, max_length):
                    ledger.dropped.add(row.place)
            if len(examples) == limit:
                break
        examples.layout, examples.description = layout.kind, layout.describe(seen) + how
        if unused := layout.unused(seen):
            examples.remarks = f"\n  Fields that are not used: {some(unused)}."
    examples.left_out = ledger.remarks(
        f"no prompt, or no answer or text within {max_length} tokens"
    )
    examples.remarks = examples.left_out + examples.remarks
    if rows is None:
        require_some(examples, data, max_length)
        examples.remarks += data.remarks()
    return examples


def _lacks_a_prompt(messages: Any) -> bool:
    return not any(m["content"].strip() for m in messages if m["role"] != "assistant")


def require_some(examples: Examples, data: Data, max_length: int) -> None:
    if not len(examples):
        raise UsageError(
            f"{data.path} has nothing to take a loss on: no row has an answer or text within "
            f"{max_length} tokens. Check the prompts and the answers (in a conversation "
            f"their role is 'assistant'), or raise --max-length.{examples.left_out}"
        )


def _read_text(
    rows: Iterable[Row],
    tokens: Tokens,
    ledger: Ledger,
    tokenizer: Any,
    max_length: int,
    limit: int | None,
) -> None:
    waiting: list[int] = []

    def keep(least: int) -> None:
        while len(waiting) >= least and len(tokens) != limit:
            tokens.add(window := waiting[:max_length], [True] * len(window))
            del waiting[:max_length]

    for row in rows:
        with ledger.guarding(row.place):
            if is_first := not row.fields[GOES_ON]:
                keep(2)
                waiting.clear()
            encoded = tokenizer(row.fields[TEXT], add_special_tokens=is_first, verbose=False)
            waiting += encoded["input_ids"]
        keep(max_length)
        if len(tokens) == limit:
            return
    keep(2)
