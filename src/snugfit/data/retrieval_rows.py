"""Reads rows that match a query with documents: relevant ones, irrelevant ones, or scored ones."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from snugfit.data.column_detection import Columns, cell_of
from snugfit.data.conversations import as_switch, unquoted
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import filled
from snugfit.data.label_parsing import LabelKind, read_label
from snugfit.data.records import field_among, first_field
from snugfit.data.rows import RowError, as_text, plain
from snugfit.sizes import counted, some

QUERIES = ("anchor", "query")
DOCUMENTS = ("positive", "pos", "positives", "document", "documents", "docs", "passage", "passages")
# These names are as usual in other tasks, so they never decide which task it is.
_ALIKE = ("sentence1", "text1", "sentence_a", "text_a", "question1")
_OTHER_QUERIES = ("question", *_ALIKE)
_OTHER_DOCUMENTS = ("answer", "context", "sentence2", "text2", "sentence_b", "text_b", "question2")
_SCORES = ("label", "labels", "score", "scores", "relevance", "similarity")
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_?\d+)?")


@dataclass(frozen=True)
class RetrievalFields:
    query: str
    document: str
    negatives: tuple[str, ...] = ()
    score: str | None = None

    @property
    def names(self) -> list[str | None]:
        return [self.query, self.document, *self.negatives, self.score]

    @property
    def is_symmetric(self) -> bool:
        """Whether the two texts are of one kind, and so neither is a query."""
        return self.query in _ALIKE

    def describe(self) -> str:
        text = f"texts in {self.query!r} and their matches in {self.document!r}"
        text += f", with negatives in {some(self.negatives)}" if self.negatives else ""
        return text + (f", scored in {self.score!r}" if self.score else "")


class Matches(NamedTuple):
    """`scores` has one for each of the `documents`, or none if they are all simply relevant."""

    query: str
    documents: list[str]
    negatives: list[str]
    scores: list[float]


def has_usual_names(fields: Mapping[str, Any]) -> bool:
    return bool(first_field(fields, QUERIES) and first_field(fields, DOCUMENTS))


def has_bare_pairs(fields: Mapping[str, Any]) -> bool:
    """Whether rows have two texts and no label, which no classifier could learn from."""
    sides = ((*QUERIES, *_OTHER_QUERIES), (*DOCUMENTS, *_OTHER_DOCUMENTS))
    return all(first_field(fields, names) for names in sides) and not has_scores(fields)


def has_scores(fields: Mapping[str, Any]) -> bool:
    return first_field(fields, _SCORES) is not None


def fields_of(data: DataFiles, asked: Columns) -> RetrievalFields:
    query = field_among(data, asked.text, (*QUERIES, *_OTHER_QUERIES), "a query", "--text-field")
    usual = [name for name in (*DOCUMENTS, *_OTHER_DOCUMENTS, "text") if name != query]
    document = field_among(data, asked.pair, usual, "a document", "--pair-field")
    negatives = tuple(filter(_NEGATIVE.fullmatch, map(plain, data.usual_fields)))
    if asked.label:
        score = field_among(data, asked.label, (), "a score", "--label-field")
        return RetrievalFields(query, document, (), score)
    return RetrievalFields(
        query, document, negatives, None if negatives else first_field(data.usual_fields, _SCORES)
    )


def read_matches(row: Mapping[str, Any], fields: RetrievalFields) -> Matches:
    query = as_text(cell_of(row, fields.query), repr(fields.query)).strip()
    documents, given = _texts(cell_of(row, fields.document), fields.document), filled(row)
    negatives = [text for name in fields.negatives for text in _texts(given.get(name, []), name)]
    if fields.score is None:
        return Matches(query, [*filter(None, documents)], [*filter(None, negatives)], [])
    cells = _listed(cell_of(row, fields.score), fields.score)
    if len(cells) != len(documents):
        raise RowError(
            f"it has {counted(len(documents), 'document')} and {counted(len(cells), 'score')}. "
            "Give each document one."
        )
    scores = [_score(cell, fields.score) for cell in cells]
    kept = [(text, score) for text, score in zip(documents, scores, strict=True) if text]
    return Matches(query, [text for text, _ in kept], [], [score for _, score in kept])


def _score(cell: Any, name: str) -> float:
    if (switch := as_switch(cell)) in (0, 1):
        return float(switch)
    return float(read_label({name: cell}, Columns(label=name), LabelKind.NUMBER))  # type: ignore[arg-type]


def _listed(cell: Any, name: str) -> list[Any]:
    if isinstance(cell, str) and re.fullmatch(
        r'\s*\[\s*(".*"|[-\d.,\s]+)\s*\]\s*', cell, re.DOTALL
    ):
        cell = unquoted(cell, repr(name))
    return cell if isinstance(cell, list) else [cell]


def _texts(cell: Any, name: str) -> list[str]:
    return [as_text(item, repr(name)).strip() for item in _listed(cell, name)]
