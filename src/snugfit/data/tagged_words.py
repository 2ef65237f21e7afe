"""Reads sentences whose words each have a tag, from rows or from CoNLL's columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Self

import torch

from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.data.column_detection import Columns, cell_of
from snugfit.data.conversations import unquoted
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats import files
from snugfit.data.formats.files import ReadOptions
from snugfit.data.holdout import key_of
from snugfit.data.records import Records, RecordStore, field_among, first_field, padded_texts
from snugfit.data.rows import LONGEST_ROW, TOO_LONG, Place, Row, RowError, as_text
from snugfit.sizes import counted

WORDS, TAGS = ("tokens", "words"), ("ner_tags", "labels", "tags", "ner", "pos_tags", "upos")
_LOOKED_AT_LINES = 200
_TAGGED_LINE = re.compile(r"\S+(\s+\S+)*\s+(O|[BIESLU]-\S+)\s*")
_NOT_A_WORD = re.compile(r"-DOCSTART-|# \S+ =")


@dataclass(frozen=True, eq=False)
class TaggedExamples(Records):
    """A record has a tag for each word's first token. `places` says where each tag first occurs."""

    pad_id: int = 0
    places: dict[str, str] = field(default_factory=dict)
    numbers: Mapping[str, int] = field(default_factory=dict)

    def joined(self, other: Self) -> Self:
        return replace(super().joined(other), places=other.places | self.places)

    def labels_of(self, row: int) -> list[int]:
        return [IGNORED if tag is None else self.numbers[tag] for tag in self[row]["tags"]]

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        ids = [self[row]["ids"] for row in rows]
        batch = padded_texts(ids, size, fitting_length(lengths, max(map(len, ids))), self.pad_id)
        labels = torch.full_like(batch["input_ids"], IGNORED)
        for place, own in enumerate(map(self.labels_of, rows)):
            labels[place, : len(own)] = torch.tensor(own)
        return batch | {"labels": labels}

    def blank(self, size: int, length: int) -> Batch:
        batch = padded_texts([], size, length, self.pad_id)
        return batch | {"labels": torch.zeros_like(batch["input_ids"])}

    def inputs_of(self, row: int) -> Batch:
        return {"input_ids": torch.tensor([self[row]["ids"]])}


def has_tagged_words(data: DataFiles) -> bool:
    if data.is_text or _is_conll(data.files[0]):
        lines = islice(files.lines(data.files[0], data.reading), _LOOKED_AT_LINES)
        marks = [bool(_TAGGED_LINE.fullmatch(line)) for _, line in lines if line.strip()]
        return _is_conll(data.files[0]) or sum(marks) > 0.9 * len(marks)
    return all(first_field(data.usual_fields, names) for names in (WORDS, TAGS))


def _is_conll(path: Path) -> bool:
    return files.suffix_of(path) in files.CONLL_SUFFIXES


def windows(
    words: Sequence[str], tokenizer: Any, max_length: int
) -> Iterator[tuple[list[int], list[int | None]]]:
    """Yields runs of up to `max_length` ids, and for each id the word that it begins, if any."""
    found = tokenizer(
        list(words),
        is_split_into_words=True,
        truncation=True,
        max_length=max_length,
        return_overflowing_tokens=True,
    )
    last = None
    for number, ids in enumerate(found["input_ids"]):
        starts = []
        for word in found.word_ids(number):
            starts.append(None if word == last else word)
            last = last if word is None else word
        yield ids, starts


def read_tagged(
    data: DataFiles, asked: Columns, tokenizer: Any, max_length: int, pad_id: int, limit: int | None
) -> tuple[TaggedExamples, str]:
    """A sentence that is too long becomes several examples. Also returns a summary."""
    is_conll = data.is_text or _is_conll(data.files[0])
    names, description = (WORDS[0], TAGS[0]), "words and their tags, in CoNLL's columns"
    if not is_conll:
        names = (
            field_among(data, asked.text, WORDS, "the words", "--text-field"),
            field_among(data, asked.label, TAGS, "their tags", "--label-field"),
        )
        description = "words in {!r} with tags in {!r}".format(*names)
    examples, divided = TaggedExamples(store := RecordStore(data.reading.scratch), pad_id), 0

    def add(row: Row) -> bool:
        nonlocal divided
        words, tags = (_listed(cell_of(row.fields, name), name) for name in names)
        if len(words) != len(tags):
            raise RowError(
                f"it has {counted(len(words), 'word')} and {counted(len(tags), 'tag')}. Give each "
                "word one tag."
            )
        before = len(store)
        for ids, starts in windows(words, tokenizer, max_length) if words else ():
            own = [None if word is None else tags[word].strip() for word in starts]
            if any(own):
                store.add({"ids": ids, "tags": own}, key_of(words), ids)
            for tag in filter(None, own):
                examples.places.setdefault(tag, str(row.place))
        divided += len(store) > before + 1
        return len(store) > before

    def checked(row: Row) -> bool:
        if not all(map(str.strip, _listed(cell_of(row.fields, names[1]), names[1]))):
            raise RowError("one of its tags is empty. Use O for a word that is no entity.")
        return add(row)

    rows = (row for path in data.files for row in _sentences(path, data.reading))
    remarks = store.fill(data, checked, "no words", names, limit, rows if is_conll else None)
    if divided:
        remarks += f"\n  {counted(divided, 'sentence')} of over {max_length} tokens were divided."
    return examples, store.summary(description, None) + remarks


def _listed(cell: Any, name: str) -> list[str]:
    """A table's cell has a list as JSON, or with spaces between its items."""
    if isinstance(cell, str):
        cell = unquoted(cell, repr(name)) if re.match(r"""\s*\[["'\d]""", cell) else cell.split()
    if not isinstance(cell, list):
        raise RowError(f"{name!r} must be a list.")
    return [as_text(item, f"each item of {name!r}") for item in cell]


def _sentences(path: Path, reading: ReadOptions) -> Iterator[Row]:
    """A line has a word first and its tag last, and an empty line ends a sentence."""
    lines = (pair for pair in files.lines(path, reading) if not _NOT_A_WORD.match(pair[1]))
    for has_words, run in groupby(lines, lambda pair: bool(pair[1].strip())):
        words, tags, fault, first, size = [], [], None, None, 0
        for number, line in run if has_words else ():
            cells = line.strip().split("\t" if "\t" in line.strip() else None)
            first, size = first or Place(path, number), size + len(line)
            own = files.fault_in(line, reading) or (
                RowError(TOO_LONG) if size > LONGEST_ROW else None
            )
            own = own or (RowError("it has a word with no tag.") if len(cells) < 2 else None)
            fault = fault or (own and Row(Place(path, number), own))
            if not fault:
                words.append(cells[0])
                tags.append(cells[-1])
        if first:
            yield fault or Row(first, {WORDS[0]: words, TAGS[0]: tags})


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """The start, the end and the type of each, by CoNLL's rules, for IOB, BIOES and BILOU.

    A tag with no such prefix, as for a part of speech, makes each word an entity.
    """
    found, start, kind = set[tuple[int, int, str]](), 0, None
    for place, tag in enumerate([*tags, "O"]):
        prefix, own = (tag[0], tag[2:]) if re.match("[BIESLU]-", tag) else ("S", tag)
        prefix = tag if tag in ("B", "I", "O") else prefix
        own = "" if tag in ("B", "I") else own
        if kind is not None and (prefix not in "IEL" or own != kind):
            found.add((start, place, kind))
            kind = None
        if kind is None and prefix != "O":
            start, kind = place, own
        if kind is not None and prefix in "ESLU":
            found.add((start, place + 1, kind))
            kind = None
    return found
