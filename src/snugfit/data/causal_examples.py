"""Reads examples for a causal language model: token ids, and which of them get the loss."""

import copy
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.data.chat.options import ChatOptions, give_standard_template
from snugfit.data.conversations import Conversation
from snugfit.data.dataset_files import DataFiles, until_changed
from snugfit.data.field_detection import Fields, RowLayout, detect, read_row
from snugfit.data.formats.file_reader import GOES_ON, TEXT
from snugfit.data.holdout import key_of
from snugfit.data.rows import Row, RowError, RowLog, plain
from snugfit.data.token_store import TokenStore
from snugfit.data.tokenization import RowEncoder
from snugfit.errors import UsageError
from snugfit.sizes import counted, some


class CausalExamples:
    """Tokenized examples, made from `row_count` rows.

    Examples that have the same prompt have the same `keys`.
    `left_out` is the part of `remarks` about dropped or changed rows. The answers end with the stop
    tokens in `stops`, and the trained model should be prompted with `template_options`.
    """

    making_bytes = 0

    def __init__(self, scratch: Path | None = None) -> None:
        self.description, self.layout, self.cut_count = "", "text", 0
        self.remarks = self.left_out = ""
        self.row_count = self.split_count = 0
        self.stops, self.learned_ids = set[int](), set[int]()
        self.template_options: dict[str, Any] = {}
        self.tokens, self.keys, self._scratch = TokenStore(scratch), array("Q"), scratch

    def __len__(self) -> int:
        return len(self.tokens)

    def only(self, rows: NDArray[np.int64]) -> Self:
        chosen = copy.copy(self)
        chosen.tokens = TokenStore(self._scratch)
        chosen.keys = array("Q", [self.keys[row] for row in rows])
        for row in rows:
            chosen.tokens.add(*self.tokens[row])
        return chosen

    def joined(self, other: Self) -> Self:
        """These examples and then the `other` ones. These are spoilt."""
        for row in range(len(other)):
            self.tokens.add(*other.tokens[row])
        self.keys += other.keys
        self.stops, self.learned_ids = (
            self.stops | other.stops,
            self.learned_ids | other.learned_ids,
        )
        self.template_options = other.template_options | self.template_options
        # The run is later prompted in this layout.
        self.layout = min(self.layout, other.layout)
        return self

    def last_answer(self, row: int) -> tuple[list[int], list[int]]:
        """The tokens before the last run of those that are learned, and that run."""
        return split_at_answer(*self.tokens[row])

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

    def examples_in(self, rows: Sequence[int]) -> list[tuple[list[int], list[int]]]:
        return [self.tokens[row] for row in rows]

    def blank(self, size: int, length: int) -> Batch:
        """Return a batch of zeros, which is enough for planning."""
        names = ("input_ids", "labels")
        return {name: torch.zeros((size, length), dtype=torch.int64) for name in names}

    def pad_for_any_row(self) -> None:
        """Called on a stream's first shard, whose batches' shapes must suit the later shards."""

    def pad_like(self, first_shard: Self) -> None:
        """Called on each later shard."""

    def inputs_of(self, row: int) -> Batch:
        return {"input_ids": torch.tensor([self.tokens[row][0]])}

    def summary(self, max_length: int) -> str:
        return (
            f"{counted(len(self), 'example')} of {self.description}.\n"
            f"  {self.tokens.total:,} tokens; "
            f"{counted(self.cut_count, 'row')} cut short at {max_length}.{self.remarks}"
        )

    def encoder_for(
        self, data: DataFiles, layout: RowLayout, tokenizer: Any, max_length: int, chat: ChatOptions
    ) -> tuple[RowEncoder, str]:
        """Return an encoder for this layout and a description of it, or raise `UsageError`."""
        if layout.kind == "text":
            return RowEncoder(tokenizer, max_length), ", with the loss on every token"
        how = ", by the chat template" if tokenizer.chat_template else ""
        if not how and _has_conversations(data, layout):
            give_standard_template(tokenizer)
            how = ", by a standard chat template since the model has none"
        encoder = RowEncoder(tokenizer, max_length, chat.writer(tokenizer))
        return encoder, f"{how}, with the loss on the answers alone"

    def add_row(self, content: str | Conversation, encoder: RowEncoder) -> bool:
        """Return False if nothing is left to take a loss on. A refused row adds nothing."""
        most, found = encoder.max_length, list(encoder.examples(content))
        # The first token is never predicted.
        kept = [(ids, labelled) for ids, labelled in found if any(labelled[1:most])]
        for ids, labelled in kept:
            self.tokens.add(ids[:most], labelled[:most])
            self.learned_ids.update(compress(ids[:most], labelled))
        if kept and any(len(ids) > most or not marks[-1] for ids, marks in found):
            self.cut_count += 1
        self.split_count += len(kept) > 1
        return bool(kept)


def read_examples(
    data: DataFiles,
    tokenizer: Any,
    max_length: int,
    fields: Fields | None = None,
    limit: int | None = None,
    rows: Iterable[Row] | None = None,
    into: CausalExamples | None = None,
    chat: ChatOptions | None = None,
) -> CausalExamples:
    """Read up to `limit` examples from the data, or from `rows`, which are allowed to give none.

    A tokenizer that needs a chat template, and has none, is given the standard one.
    """
    examples = CausalExamples(data.reading.scratch) if into is None else into
    row_log = data.row_log()
    given = data.rows() if rows is None else rows
    if fields:
        data.require_fields()
    layout = RowLayout("text", (TEXT,)) if data.is_text else usual_layout(data, fields or Fields())
    encoder, how = examples.encoder_for(data, layout, tokenizer, max_length, chat or ChatOptions())
    unused: list[str] = []
    if data.is_text:
        examples.description = f"plain text in windows of {max_length}{how}"
        _read_text(given, examples.tokens, row_log, encoder, limit)
        windows = (repr(examples.tokens[row][0]).encode() for row in range(len(examples)))
        examples.keys.extend(map(xxhash.xxh3_64_intdigest, windows))
    else:
        seen = _read_rows(given, examples, row_log, encoder, layout, limit)
        examples.layout, examples.description = layout.kind, layout.describe(seen) + how
        unused = layout.unused(seen, is_judged=bool(row_log.unwanted.count))
    reason = f"no prompt, or no answer or text to learn within {max_length} tokens"
    changes = "".join(f"\n  {remark}" for remark in _remarks_on(encoder, examples))
    examples.remarks = examples.left_out = row_log.remarks(reason) + changes
    if unused:
        examples.remarks += f"\n  Fields that are not used: {some(unused)}."
    if writer := encoder.writer:
        examples.stops, examples.template_options = writer.taught_stops, dict(writer.usual_options)
    if rows is None:
        require_some(examples, data, max_length)
        examples.remarks += data.remarks()
    return examples


def split_at_answer(ids: list[int], marks: Sequence[int]) -> tuple[list[int], list[int]]:
    end = max(place for place, mark in enumerate(marks, start=1) if mark)
    start = max((place for place, mark in enumerate(marks[:end], start=1) if not mark), default=1)
    return ids[:start], ids[start:end]


def prompt_key(content: str | Conversation) -> int:
    if isinstance(content, str):
        return key_of([content])
    asked = takewhile(lambda message: not message.is_answer, content.messages)
    return key_of([message.content for message in asked])


def usual_layout(data: DataFiles, asked: Fields) -> RowLayout:
    """Return the layout that most rows show, so that the order of the rows does not matter."""
    votes = Counter[RowLayout]()
    for fields, count in data.field_sets:
        with suppress(RowError):
            votes[detect(fields, asked)] += count
    if not votes:
        return data.row_log().detected(data.head, partial(detect, asked=asked))
    return max(votes, key=lambda layout: (votes[layout], layout.kind, layout.fields))


@until_changed
def _has_conversations(data: DataFiles, layout: RowLayout) -> bool:
    return layout.kind == "messages" or any(map(layout.has_turns, data.surveyed_rows()))


def _read_rows(
    rows: Iterable[Row],
    examples: CausalExamples,
    row_log: RowLog,
    encoder: RowEncoder,
    layout: RowLayout,
    limit: int | None,
) -> dict[str, None]:
    """Add the rows to `examples`, and return the names of all their fields."""
    seen: dict[str, None] = {}
    for row in rows:
        with row_log.guarding(row.place):
            seen.update(dict.fromkeys(map(plain, row.fields)))
            content = read_row(row.fields, layout)
            is_unasked = layout.kind == "pairs" and _lacks_a_prompt(content)
            if _is_unwanted(content):
                row_log.unwanted.add(row.place)
            elif is_unasked or not examples.add_row(content, encoder):
                row_log.dropped.add(row.place)
            else:
                examples.row_count += 1
                examples.keys.extend([prompt_key(content)] * (len(examples) - len(examples.keys)))
        if limit and len(examples) >= limit:
            break
    return seen


def _remarks_on(encoder: RowEncoder, examples: CausalExamples) -> Iterator[str]:
    if examples.split_count:
        yield (
            f"{counted(examples.split_count, 'conversation')} became several examples, since the "
            "template writes an answer differently once another turn follows."
        )
    for change, count in sorted(encoder.writer.changes.items()) if encoder.writer else ():
        yield f"In {counted(count, 'row')}: {change}."
    if lost := encoder.unknown:
        texts = some([text for text, _ in lost.most_common()])
        places = counted(lost.total(), "place")
        yield (
            f"Warning: the model's vocabulary lacks {texts}, so {encoder.tokenizer.unk_token} is "
            f"learned in {places}, and it can never write them. Replace them, or choose another "
            "model."
        )


def _is_unwanted(content: str | Conversation) -> bool:
    messages = () if isinstance(content, str) else content.messages
    answers = [message for message in messages if message.role == "assistant"]
    return bool(answers) and not any(message.is_learned for message in answers)


def _lacks_a_prompt(talk: Any) -> bool:
    return not any(m.content.strip() for m in talk.messages if m.role != "assistant")


def require_some(examples: CausalExamples, data: DataFiles, max_length: int) -> None:
    if not len(examples):
        raise UsageError(
            f"{data.path} has nothing to take a loss on: no row has an answer or text within "
            f"{max_length} tokens. Check the prompts and the answers (in a conversation "
            f"their role is 'assistant'), or raise --max-length.{examples.left_out}"
        )


def _read_text(
    rows: Iterable[Row], tokens: TokenStore, row_log: RowLog, encoder: RowEncoder, limit: int | None
) -> None:
    """Cut plain text into windows, each of which starts with the tokenizer's leading tokens."""
    leading, waiting = encoder.leading[: encoder.max_length - 1], list[int]()
    room = encoder.max_length - len(leading)

    def keep(least: int) -> None:
        while len(waiting) >= least and len(tokens) != limit:
            tokens.add(window := leading + waiting[:room], [True] * len(window))
            del waiting[:room]

    shortest = 1 if leading else 2
    for row in rows:
        with row_log.guarding(row.place):
            text = row.fields[TEXT]
            ids = encoder.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            encoder.note_unknown(text, ids)
            if not row.fields[GOES_ON]:
                keep(shortest)
                waiting.clear()
                ids = encoder.without_leading(ids)
            waiting += ids
        keep(room)
        if len(tokens) == limit:
            return
    keep(shortest)
