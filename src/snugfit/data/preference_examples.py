"""Examples of preferences, and their batches: padded, or end to end with each prompt only once.

A batch's `labels` are the tokens that follow its positions. Its `roles` say to which of an
example's three sums each adds: the first answer, the second, and the first with its prompt.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data import preference_rows
from snugfit.data.batches import COUNTED, IGNORED, Batch, fitting_length
from snugfit.data.causal_examples import prompt_key, split_at_answer
from snugfit.data.chat.options import ChatOptions, give_standard_template
from snugfit.data.conversations import Conversation
from snugfit.data.dataset_files import DataFiles
from snugfit.data.preference_rows import PreferenceFields
from snugfit.data.records import Records, RecordStore
from snugfit.data.rows import Row, RowError, UnusableRow
from snugfit.data.token_rows import Example
from snugfit.data.tokenization import RowEncoder

Item = Sequence[Example]
"""A prompt with one answer, or with each of two."""

MOST_IN_A_ROW = 64
_ROLES = 3
_COLUMNS = ("input_ids", "labels", "position_ids", "starts", "shared", "bases", "slots")


@dataclass(frozen=True, eq=False)
class PreferenceExamples(Records):
    """`scores_prompts` says whether the third sum is needed."""

    is_paired: bool = True
    scores_prompts: bool = False
    is_end_to_end: bool = False
    layout: str = "pairs"
    stops: set[int] = field(default_factory=set)
    template_options: dict[str, Any] = field(default_factory=dict)

    def joined(self, other: Self) -> Self:
        return replace(
            super().joined(other),
            layout=min(self.layout, other.layout),
            stops=self.stops | other.stops,
            template_options=other.template_options | self.template_options,
        )

    def item(self, row: int) -> Item:
        return [(ids, marks) for ids, marks in self[row]["answers"]]

    def is_desirable(self, row: int) -> bool:
        return bool(self[row]["desirable"])

    def last_answer(self, row: int) -> tuple[list[int], list[int]]:
        return split_at_answer(*self.item(row)[0])

    def lengths(self) -> NDArray[np.int64]:
        return self._own(self.store.token_counts) if self.is_end_to_end else super().lengths()

    def inputs_of(self, row: int) -> Batch:
        return {"input_ids": torch.tensor([self.item(row)[0][0]])}

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        return self.padded([*map(self.item, rows)], size, lengths) | {"rows": torch.tensor(rows)}

    def blank(self, size: int, length: int) -> Batch:
        return self.padded([], size, [length])

    def padded(self, items: Sequence[Item], size: int, lengths: Sequence[int]) -> Batch:
        longest = max((len(ids) - 1 for item in items for ids, _ in item), default=1)
        shape = (size, 1 + self.is_paired, fitting_length(lengths, longest))
        ids, roles = torch.zeros(shape, dtype=torch.int64), torch.zeros((*shape, _ROLES))
        labels = torch.full_like(ids, IGNORED)
        for slot, item in enumerate(items):
            for side, (own, marks) in enumerate(item):
                place = (slot, side, slice(len(own) - 1))
                ids[place], labels[place] = torch.tensor(own[:-1]), torch.tensor(own[1:])
                roles[place][:, side] = torch.tensor(marks[1:])
                roles[place][:, 2] = self.scores_prompts and not side
        batch = {"input_ids": ids, "labels": labels.where(roles.any(-1), IGNORED), "roles": roles}
        return batch | _terms(size, len(items))

    def end_to_end(self, items: Sequence[Item], lengths: Sequence[int]) -> Batch:
        """A second answer's tokens look back into the first's for as far as the two agree."""
        columns, roles, end = [], [], 0
        for slot, item in enumerate(items):
            base, shared = end, _shared_count(item)
            for side, (ids, marks) in enumerate(item):
                skipped, own = shared * side, np.zeros((len(ids) - 1, _ROLES), np.float32)
                own[:, side], own[:, 2] = marks[1:], self.scores_prompts and not side
                if not side:
                    own[:shared, 1] = item[-1][1][1 : shared + 1]
                places = (np.arange(len(own)), end - skipped, skipped, base * side, slot)
                columns.append(
                    np.stack(np.broadcast_arrays(ids[:-1], ids[1:], *places))[:, skipped:]
                )
                roles.append(own[skipped:])
                end += len(own) - skipped
        filling = np.arange(end, fitting_length(lengths, end))
        columns.append(np.stack(np.broadcast_arrays(0, 0, 0, filling, 0, 0, 0)))
        roles.append(np.zeros((len(filling), _ROLES), np.float32))
        table = np.concatenate(columns, axis=1, dtype=np.int64)
        batch = {name: torch.tensor(row[None]) for name, row in zip(_COLUMNS, table, strict=True)}
        batch["roles"] = torch.from_numpy(np.concatenate(roles))
        batch["labels"].masked_fill_(~batch["roles"].any(-1), IGNORED)
        return batch | _terms(MOST_IN_A_ROW, len(items))


def _terms(size: int, count: int) -> Batch:
    """What a loss needs to know of each example. The task fills in all but the count."""
    counted = (torch.arange(size) < count).float()
    others = {"reference": torch.zeros(size, 2), "weights": torch.ones(size)}
    return {COUNTED: counted, "offsets": torch.zeros(size), **others}


def _shared_count(item: Item) -> int:
    """The positions of a pair that have the same token, and the same one next."""
    common = os.path.commonprefix([ids for ids, _ in item]) if item[1:] else ()  # noqa: RUF071
    return max(len(common) - 1, 0)


def size_of(item: Item) -> int:
    """Its positions, when it lies end to end."""
    return sum(len(ids) - 1 for ids, _ in item) - _shared_count(item)


def in_rows(items: Sequence[Item], most_tokens: int) -> Iterator[range]:
    start = total = 0
    for number, size in enumerate(map(size_of, items)):
        if number > start and (total + size > most_tokens or number - start == MOST_IN_A_ROW):
            yield range(start, number)
            start, total = number, 0
        total += size
    if items:
        yield range(start, len(items))


def read_preferences(
    data: DataFiles,
    fields: PreferenceFields,
    tokenizer: Any,
    chat: ChatOptions,
    max_length: int,
    limit: int | None,
) -> tuple[PreferenceExamples, str]:
    """Also returns a summary. A model with no chat template gets one if the rows have turns."""
    if not tokenizer.chat_template and _has_turns(data, fields):
        give_standard_template(tokenizer)
    encoder = RowEncoder(tokenizer, max_length, chat.writer(tokenizer))
    store, layouts = RecordStore(data.reading.scratch), set[str]()

    def add(row: Row) -> bool:
        answers = preference_rows.read_answers(row.fields, fields)
        desirable = not fields.verdict or preference_rows.is_desirable(row.fields, fields.verdict)
        whole = _encoded(answers, encoder)
        item = [(ids[:max_length], marks[:max_length]) for ids, marks in whole]
        is_told_apart = len(item) == 1 or (len(item) == 2 and item[0][0] != item[1][0])
        if len(item) < len(answers) or not (is_told_apart and all(any(m[1:]) for _, m in item)):
            return False
        layouts.add("text" if isinstance(answers[0], str) else "pairs")
        key = prompt_key(repr(split_at_answer(*item[0])[0]))
        store.add({"answers": item, "desirable": desirable}, key, *(ids for ids, _ in item))
        store.token_counts[-1] = size_of(item)
        store.cut_count += item != whole
        return True

    lacking = f"no answer, or no difference between the answers, within {max_length} tokens"
    remarks = store.fill(data, add, lacking, fields.names, limit)
    writer = encoder.writer
    examples = PreferenceExamples(
        store,
        is_paired=not fields.verdict,
        layout=min(layouts),
        stops=writer.taught_stops if writer else set(),
        template_options=dict(writer.usual_options) if writer else {},
    )
    return examples, store.summary(fields.describe(), max_length) + remarks


def _has_turns(data: DataFiles, fields: PreferenceFields) -> bool:
    for row in data.surveyed_rows():
        try:
            answers = preference_rows.read_answers(row, fields)
        except RowError:
            continue
        talks = (talk for talk in answers if isinstance(talk, Conversation))
        if any(t.tools or any(m.role == "assistant" for m in t.messages[:-1]) for t in talks):
            return True
    return False


def _encoded(answers: Sequence[Conversation | str], encoder: RowEncoder) -> list[Example]:
    """An answer that is empty is left out. Of two plain texts, the prompt is what they share."""
    found: list[Example] = []
    for answer in answers:
        if len(examples := [*encoder.examples(answer)]) > 1:
            raise UnusableRow(
                "an answer has several turns, and the chat template writes a turn differently "
                "once another follows. Keep only the last turn in the answer."
            )
        found += [(ids, [*map(int, marks)]) for ids, marks in examples]
    if len(found) == 2 and isinstance(answers[0], str):
        start = _shared_count(found) + 1
        found = [(ids, [0] * len(ids[:start]) + marks[start:]) for ids, marks in found]
    return found
