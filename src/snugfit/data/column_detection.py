"""Recognises which of a file's columns hold the text, its pair and the label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snugfit.data.field_detection import ANSWERS, CONVERSATIONS, PROMPTS, SOURCES
from snugfit.data.rows import RowError, as_text, plain
from snugfit.sizes import some

LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")
_LABEL_NAMES = ("label_text", "label_name")
# These names are taken for the label only if none of the names above is present.
_SCORES = ("score", "rating", "similarity", "tags", "categories")
_TEXTS = (
    *("text", "sentence", "review", "content", "body", "document", "utterance", "message"),
    *("comment", "tweet", "question", "query"),
)
_PAIRS = (
    *[("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b")],
    *[("sentence1", "sentence2"), ("question1", "question2")],
    *[("premise", "hypothesis"), ("question", "sentence")],
)
_NUMBERINGS = ("id", "idx", "index")

KNOWN_NAMES = frozenset(
    {*LABELS, *_LABEL_NAMES, *_SCORES, *_TEXTS, *(name for pair in _PAIRS for name in pair)}
    | {*PROMPTS, *ANSWERS, *CONVERSATIONS, *SOURCES}
    | {"chosen", "rejected", "anchor", "positive", "negative", "passage", "tokens", "ner_tags"}
    | {"audio", "file_name", "transcription", "image"}
)


@dataclass(frozen=True)
class Columns:
    """The `plain` names of the columns. None means not yet detected, or absent.

    `label` may list several columns, separated by commas.
    """

    text: str | None = None
    pair: str | None = None
    label: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.text, self.pair, *self.labels) if name]

    @property
    def labels(self) -> list[str]:
        return [name for name in map(plain, (self.label or "").split(",")) if name]

    def describe(self) -> str:
        texts = (
            f"pairs in {self.text!r} and {self.pair!r}" if self.pair else f"texts in {self.text!r}"
        )
        return f"{texts} with labels in {some(self.labels)}"


def detect_columns(row: Mapping[str, Any], asked: Columns, labelled: bool = True) -> Columns:
    """Detect the columns from a row's field names. A label is required only if `labelled`."""
    names, listed = [plain(name) for name in row], ", ".join(map(repr, row)) or "none"
    text, pair = (name and plain(name) for name in (asked.text, asked.pair))
    label, given = ",".join(asked.labels), [*map(plain, asked.names)]
    if absent := [name for name in given if name not in names]:
        raise RowError(f"it has no column {absent[0]!r}. Its columns are {listed}.")
    if len(set(given)) < len(given):
        raise RowError("one column cannot be two of the text, its pair and the label.")
    free = [name for name in names if name not in (*given, *_NUMBERINGS)]
    labels = [label] if label else [name for name in free if name in (*LABELS, *_LABEL_NAMES)]
    labels = labels or [name for name in free if name in _SCORES]
    others = [name for name in free if name not in labels]
    texts = [text] if text else [name for name in others if name in _TEXTS]
    if not text and not pair and len(pairs := [p for p in _PAIRS if set(p) <= set(others)]) == 1:
        texts, pair = [pairs[0][0]], pairs[0][1]
    texts = texts or others
    labels = labels or [name for name in others if name not in (*texts, pair)]
    found = {"text": texts, **({"label": labels} if labelled else {})}
    if unclear := {part: names for part, names in found.items() if len(names) != 1}:
        raise RowError(_unclear(unclear, listed))
    return Columns(texts[0], pair, labels[0] if labelled else None)


def _unclear(candidates: Mapping[str, Sequence[str]], listed: str) -> str:
    options = " and ".join(f"--{part}-field" for part in candidates)
    doubts = "".join(
        f" The {part} could be {' or '.join(map(repr, names))}."
        for part, names in candidates.items()
        if names
    )
    pair = ", and a second text with --pair-field" if len(candidates.get("text", ())) > 1 else ""
    return (
        f"cannot tell which of its columns ({listed}) holds the {' or the '.join(candidates)}."
        f"{doubts} Name it with {options}{pair}. A table must have a line that names its columns."
    )


def read_texts(row: Mapping[str, Any], columns: Columns) -> list[str]:
    names = filter(None, (columns.text, columns.pair))
    return [as_text(cell_of(row, name), repr(name)).strip() for name in names]


def cell_of(row: Mapping[str, Any], wanted: str) -> Any:
    for name, cell in row.items():
        if plain(name) == wanted:
            return cell
    raise RowError(f"it has no field {wanted!r}. Its fields are {', '.join(map(repr, row))}.")
