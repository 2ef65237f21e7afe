"""Trying a classifier: what `snugfit eval` and `snugfit predict` do with one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data import classes, files, prompts, tables
from snugfit.data.classes import Classified, Inputs
from snugfit.data.columns import Columns, detect_columns, read_texts
from snugfit.data.images import images_in
from snugfit.data.layouts import RowError
from snugfit.errors import UsageError
from snugfit.sizes import counted, some
from snugfit.training.evaluation import Evaluation, Evaluator, Progress
from snugfit.training.material import Reader, summary_of
from snugfit.training.trials import Subject

_TOKENS, _IMAGES = 1024, 8


@dataclass(frozen=True)
class Verdict:
    """`given` is a text, a pair of them, or an image's path. The likeliest label is first."""

    given: str | list[str]
    ranking: list[tuple[str, float]]
    is_found: bool


def evaluate(
    subject: Subject,
    data: Path,
    max_length: int | None,
    limit: int | None,
    columns: Columns,
    say: Callable[[str], None],
    progress: Progress,
) -> Evaluation:
    path = files.parts_of(data)[1] or data
    found = (reader := _reader(subject, max_length, columns)).read(path)
    say(f"Data: {f'{path} has ' * (path != data)}{summary_of(found)}")
    owner = f"the training of {subject.trial.model}"
    examples = classes.classified(found, subject.task.labels, owner).spread(limit)
    return _evaluator(subject, reader, examples)(progress)


def classify(
    subject: Subject,
    inputs: Sequence[str],
    file: Path | None,
    pair: str | None,
    columns: Columns,
    most: int,
    say: Callable[[str], None],
) -> Iterator[Verdict]:
    """Every input is checked, and the budget, before the first verdict."""
    reader, labels = _reader(subject, None, columns), subject.task.labels
    held: Inputs
    given: list[Any]
    if reader.sees:
        named = [prompt.text for prompt in _lines(inputs, file)]
        held = images = reader.images()
        for path in _image_paths(named, say):
            images.add(path)
        given, asked = images.paths, {str(Path(name)) for name in named}
    else:
        held = texts = reader.texts()
        given, asked = [], set()
        for place, parts in _texts(reader, inputs, file, pair):
            if not any(parts) or not reader.add_text(texts, parts):
                raise UsageError(f"{place} has no text. Give it some, or leave it out.")
            given.append(parts if len(parts) > 1 else parts[0])
        if texts.cut_count:
            say(f"Cut {counted(texts.cut_count, 'text')} short, as in training.")
    rows = np.arange(len(held))
    examples = Classified(
        held, rows, np.zeros_like(rows), labels, "images" if reader.sees else "texts"
    )
    rankings, shown = dict[int, list[tuple[str, float]]](), 0
    for chosen, _, scores in _evaluator(subject, reader, examples).results():
        if not scores.isfinite().all():
            raise UsageError(
                "The scores are not finite. Check the model's weights and --precision."
            )
        shares, numbers = scores.softmax(1).topk(min(most, len(labels)))
        for row, own, best in zip(chosen, shares.tolist(), numbers.tolist(), strict=False):
            rankings[row] = [
                (labels[number], share) for number, share in zip(best, own, strict=True)
            ]
        # Batches go by length, and verdicts by their inputs' order.
        while shown in rankings:
            is_found = reader.sees and given[shown] not in asked
            yield Verdict(given[shown], rankings.pop(shown), is_found)
            shown += 1


def _reader(subject: Subject, max_length: int | None, columns: Columns) -> Reader:
    source, usage = subject.reference.tokenizer, subject.reference.seal.usage
    length = subject.max_length(max_length)
    return Reader(subject.task.name, source, subject.config, length, columns, usage)


def _evaluator(subject: Subject, reader: Reader, examples: Classified) -> Evaluator:
    padded = replace(subject, task=replace(subject.task, pad_id=reader.pad_id))
    return padded.evaluator(examples, _IMAGES if reader.sees else _TOKENS)


def _lines(inputs: Sequence[str], file: Path | None) -> list[prompts.Prompt]:
    return prompts.read_prompts(inputs, file, lambda _: None)


def _image_paths(names: Sequence[str], say: Callable[[str], None]) -> list[Path]:
    paths, strays = list[Path](), list[str]()
    for path in map(Path, names):
        if not path.exists():
            raise UsageError(f"{path} does not exist. This model takes the paths of images.")
        paths += images_in(path, strays) if path.is_dir() else [path]
    if not paths:
        raise UsageError(f"There is no image in {names[0]}. Check the path.")
    if strays:
        say(f"Left out {counted(len(strays), 'file')} not named as an image: {some(strays)}.")
    return paths


def _texts(
    reader: Reader, inputs: Sequence[str], file: Path | None, pair: str | None
) -> Iterator[tuple[str, list[str]]]:
    has_rows = (
        file is not None and file.is_file() and (files.is_table(file) or files.is_jsonl(file))
    )
    if inputs or not has_rows:
        if reader.used.pair and pair is None:
            raise UsageError(
                "This model classifies pairs of texts. Give the second with --pair, or both in a "
                "table or JSONL with --file."
            )
        for prompt in _lines(inputs, None if has_rows else file):
            yield prompt.place, [prompt.text.strip(), *([] if pair is None else [pair.strip()])]
    if file is None or not has_rows:
        return
    files.check_file(file)
    rows = tables.rows_of(file)
    number, first = next(rows, (0, None))
    if first is None:
        raise UsageError(f"{file} has a header and no rows. Check the path, or fill it.")
    try:
        columns = detect_columns(first, reader.columns_for(file, labelled=False), labelled=False)
        for number, row in chain([(number, first)], rows):  # noqa: B020
            yield f"{file}, line {number}", read_texts(row, columns)
    except RowError as error:
        raise UsageError(f"{file}, line {number}: {error}") from None
