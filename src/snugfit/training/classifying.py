"""Trying a classifier: what `snugfit eval` and `snugfit predict` do with one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugfit.data import labelled_examples, prompts, unlabelled_rows
from snugfit.data.column_detection import read_texts
from snugfit.data.dataset_files import DataFiles, on_outputs
from snugfit.data.field_detection import Fields
from snugfit.data.image_inputs import images_in
from snugfit.data.labelled_examples import Inputs, LabelledExamples
from snugfit.data.rows import RowError
from snugfit.data.terminal_escaping import escaped
from snugfit.errors import UsageError
from snugfit.sizes import counted, some
from snugfit.training.evaluation import Evaluation, Evaluator, Progress
from snugfit.training.reader import Asked, Reader, summary_of
from snugfit.training.settings import budget_in_bytes
from snugfit.training.trials import Subject

Say = Callable[[str], None]

_TOKENS, _IMAGES = 1024, 8


@dataclass(frozen=True)
class Verdict:
    """`given` is a text, a pair of them, or an image's path.

    `ranking` has each label's probability, from the likeliest, or else the one number.
    """

    given: str | list[str]
    ranking: list[tuple[str, float]]
    is_found: bool


def evaluate(
    subject: Subject,
    path: Path,
    max_length: int | None,
    limit: int | None,
    say: Say,
    progress: Progress,
) -> Evaluation:
    reader, task = _reader(subject, max_length), subject.task
    found = reader.read(given := reader.held_out_of(path))
    unlabelled_rows.leave_out_unless_listed(found, task.labels, path)
    say(f"Data: {summary_of(found, given, path)}")
    owner = f"the training of {subject.trial.model}"
    examples = labelled_examples.classified(found, task.labels, task.name, owner).spread(limit)
    return _evaluator(subject, reader, examples)(progress)


def classify(
    subject: Subject, inputs: Sequence[str], file: Path | None, pair: str | None, say: Say
) -> Iterator[Verdict]:
    """Every input is checked, and the budget, before the first verdict."""
    reader, task = _reader(subject, None), subject.task
    held: Inputs
    given: list[Any]
    if reader.sees:
        named = [prompt.text for prompt in _lines(subject, inputs, file, say)]
        held = images = reader.images()
        for path in _image_paths(named, say):
            images.add(path)
        given = [*map(images.path_of, range(len(images)))]
        asked = {str(Path(name)) for name in named}
    else:
        held = texts = reader.texts()
        given, asked = [], set()
        for place, parts in _texts(subject, reader, inputs, file, pair, say):
            if not any(parts) or not reader.add_text(texts, parts):
                raise UsageError(f"{place} has no text. Give it some, or leave it out.")
            given.append(parts if len(parts) > 1 else parts[0])
        if texts.cut_count:
            say(f"Cut {counted(texts.cut_count, 'text')} short, as in training.")
    examples = LabelledExamples.unlabelled(held, task.labels, task.name)
    waiting, shown = dict[int, Any](), 0
    for chosen, _, scores in _evaluator(subject, reader, examples).results():
        if not scores.isfinite().all():
            raise UsageError(
                "The scores are not finite. Check the model's weights and --precision."
            )
        shares = scores.sigmoid() if examples.classes.ndim > 1 else scores.softmax(1)
        waiting |= zip(chosen, scores if task.name == "regression" else shares, strict=False)
        # Batches go by length, and verdicts by their inputs' order.
        while shown in waiting:
            pairs = zip(task.labels, waiting.pop(shown).tolist(), strict=True)
            is_found = reader.sees and given[shown] not in asked
            yield Verdict(given[shown], sorted(pairs, key=lambda pair: -pair[1]), is_found)
            shown += 1


def _reader(subject: Subject, max_length: int | None) -> Reader:
    trial, reference, length = subject.trial, subject.reference, subject.max_length(max_length)
    asked = Asked(trial.columns, trial.reading, length, budget_in_bytes(trial.process_budget))
    return Reader(
        subject.task.name, reference.tokenizer, subject.config, asked, reference.manifest.usage
    )


def _evaluator(subject: Subject, reader: Reader, examples: LabelledExamples) -> Evaluator:
    padded = replace(subject, task=replace(subject.task, pad_id=reader.pad_id))
    return padded.evaluator(examples, _IMAGES if reader.sees else _TOKENS)


def _lines(
    subject: Subject, inputs: Sequence[str], file: Path | None, say: Say
) -> list[prompts.Prompt]:
    return prompts.read_prompts(inputs, file, subject.trial.reading, lambda _: Fields(), say)


def _image_paths(names: Sequence[str], say: Say) -> list[Path]:
    paths, strays, outputs = list[Path](), list[str](), list[Path]()
    for path in map(Path, names):
        if not path.exists():
            raise UsageError(
                f"{escaped(path)} does not exist. This model takes the paths of images."
            )
        paths += images_in(path, strays, outputs) if path.is_dir() else [path]
    if not paths:
        raise UsageError(f"There is no image in {names[0]}. Check the path.")
    if strays:
        say(f"Left out {counted(len(strays), 'file')} not named as an image: {some(strays)}.")
    if outputs:
        say(on_outputs(outputs).strip())
    return paths


def _texts(
    subject: Subject,
    reader: Reader,
    inputs: Sequence[str],
    file: Path | None,
    pair: str | None,
    say: Say,
) -> Iterator[tuple[str, list[str]]]:
    data = DataFiles.at(file, subject.trial.reading, True) if file and str(file) != "-" else None
    data = None if data and data.is_text else data
    if inputs or data is None:
        if reader.used.pair and pair is None:
            raise UsageError(
                "This model classifies pairs of texts. Give the second with --pair, or both in a "
                "table or JSONL with --file."
            )
        for prompt in _lines(subject, inputs, None if data else file, say):
            yield prompt.place, [prompt.text.strip(), *([] if pair is None else [pair.strip()])]
    if data is None:
        return
    columns, row_log = reader.columns_for(data, labelled=False), data.row_log()
    for row in data.rows():
        with row_log.guarding(row.place):
            if not any(parts := read_texts(row.fields, columns)):
                raise RowError("it has no text. Give it some, or leave it out.")
            yield str(row.place), parts
    if remarks := row_log.remarks("") + data.remarks():
        say(f"Inputs:{remarks}")
