"""Reads the data of a job that classifies or scores."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.data import labelled_examples, sharding, unlabelled_rows
from snugfit.data.column_detection import read_texts
from snugfit.data.dataset_files import DataFiles, image_parts_of, parts_of
from snugfit.data.label_parsing import DecimalMarks, read_label
from snugfit.data.label_survey import survey_of
from snugfit.data.labelled_examples import LabelledExamples, LabelledRows
from snugfit.data.rows import Row
from snugfit.data.sharding import Shards
from snugfit.errors import UsageError
from snugfit.models.model_reference import ModelReference
from snugfit.models.tasks import Task
from snugfit.sizes import counted, some
from snugfit.training.material import Say, TaskData
from snugfit.training.reader import Asked, Reader, require_folder, require_texts, summary_of
from snugfit.training.resumed_task import resumed_task
from snugfit.training.settings import HOLDOUT_SHARE, MOST_HELD_OUT, Settings, budget_in_bytes
from snugfit.training.streams import Dataset, Stream


def read_labelled(settings: Settings, reference: ModelReference, config: Any, say: Say) -> TaskData:
    name, usage, budget_bytes = (
        settings.task,
        reference.manifest.usage,
        budget_in_bytes(settings.process_budget),
    )
    assert name
    own, reading = Task.of(config, usage), settings.reading
    asked = Asked(settings.columns, reading, settings.max_length, budget_bytes, settings.image_size)

    def open_reader() -> Reader:
        # A model that is trained on may meet other columns, so only its padding carries over.
        padding = {key: usage[key] for key in usage.keys() & {"pad_id"}}
        return Reader(name, reference.tokenizer, config, asked, padding)

    reader = open_reader()
    if settings.data is None:
        names = own.labels if own.name == name else ("0",) if name == "regression" else ("0", "1")
        task = Task(name, settings.labels or names, reader.pad_id)
        inputs = reader.images() if reader.sees else reader.texts()
        return TaskData(task, LabelledExamples.unlabelled(inputs, task.labels, name), None)
    if reader.sees:
        require_folder(settings.data)
    data, beside = (
        image_parts_of(settings.data) if reader.sees else parts_of(settings.data, reading)
    )
    title = data if isinstance(data, Path) else data.path

    def read_shard(rows: Iterable[Row]) -> tuple[Dataset, str]:
        assert isinstance(data, DataFiles)
        later = open_reader().read_rows(data, rows)
        # These were reported before training, for all the data.
        later.ignore(ignored & later.places.keys(), "")
        shard = labelled_examples.classified(later, task.labels, name, owner)
        is_copy = np.isin(_keys_of(shard, later), held_keys)
        if count := int(is_copy.sum()):
            later.left_out += f"\n  Dropped {counted(count, 'row')} with a text that is held out."
        return shard.only(np.flatnonzero(~is_copy)), later.left_out

    stream = None
    if isinstance(data, DataFiles) and sharding.is_large(data):
        stream = Stream(Shards(data, settings.seed), read_shard)
        with stream.shards.unchanged():
            found = _first_shard(reader, data, stream.shards, settings)
        found.remarks += data.remarks() + stream.summary(len(found.labels))
    else:
        found = reader.read(data)
    listed = _listed_classes(settings, found, stream is not None, title)
    say(f"Data: {summary_of(found, data, settings.data)}{labelled_examples.doubts_about(found)}")
    fields, ignored = asdict(reader.used), found.ignored
    task, keeps_head = _task_for(settings, listed, reference, own, found, reader, title)
    owner = "--labels" if settings.labels else str(title)
    examples, held_out = labelled_examples.classified(found, task.labels, name, owner), None
    held_keys = np.zeros(0, np.uint64)
    if settings.eval or (beside and settings.holdout is None):
        given = reader.held_out_of(settings.eval or settings.data)
        tested = reader.read(given)
        unlabelled_rows.leave_out_unless_listed(tested, task.labels, settings.eval or settings.data)
        if count := int(np.isin(tested.keys, found.keys).sum()):
            tested.remarks += f"\n  Warning: the training data has copies of {count:,} of them."
        say(f"Evaluation: {summary_of(tested, given, settings.eval)}")
        held_out = labelled_examples.classified(
            tested, task.labels, name, f"the training data, {title}"
        )
    elif settings.holdout != 0:
        examples, held_out = _hold_out(examples, _keys_of(examples, found), settings, say)
        held_keys = _keys_of(held_out, found)
    held_out = held_out.spread(settings.eval_limit) if held_out else None
    used = {"layout": examples.layout} | {
        f"{part}_field": column for part, column in fields.items()
    }
    return TaskData(task, examples, held_out, reader.files(), used, keeps_head, stream)


def _first_shard(
    reader: Reader, data: DataFiles, parts: Shards, settings: Settings
) -> LabelledRows:
    """Its classes are those of all the data, so that no later label can stop the run."""
    assert settings.task
    found = reader.read_rows(data, next(iter(parts)))
    require_texts(found, data, columns := reader.used)
    found.forget_counts()
    row_log, marks = data.row_log(), DecimalMarks(columns.labels[0])
    for row in survey_of(data, columns).examples_among(data.rows()):
        with row_log.guarding(row.place):
            if not any(read_texts(row.fields, columns)):
                continue
            found.note(read_label(row.fields, columns, settings.task), row.place)
            if settings.task == "regression":
                marks.note(row)
    return found


def _listed_classes(
    settings: Settings, found: LabelledRows, is_stream: bool, title: Path
) -> tuple[str, ...]:
    """The classes that are settled before the data has its say, if any. Others may be left out."""
    if settings.task == "regression":
        found.remarks += unlabelled_rows.doubt_among_numbers(found, title)
        return ()
    listed, resumed = settings.labels, resumed_task(settings.out)
    # A head that has been trained cannot gain or lose a class.
    if resumed and resumed.name == settings.task:
        others = [name for name in found.places if name not in resumed.labels]
        if is_stream or others in ([], [labelled_examples.UNLABELLED]):
            listed = listed or resumed.labels
            unlabelled_rows.leave_out_unless_listed(found, listed, title)
            others = [name for name in others if name in found.places]
        if is_stream and 0 < len(others) < len(found.places):
            rows = counted(sum(found.counts[name] for name in others), "row")
            found.ignore(
                others,
                f"\n  Dropped {rows} with a class that this run's head lacks: {some(others)}. A "
                "new run, with another --out, can learn them.",
            )
    if listed:
        unlabelled_rows.leave_out_unless_listed(found, listed, title)
    else:
        unlabelled_rows.leave_out_if_rare(found, title)
    return listed


def _keys_of(examples: LabelledExamples, found: LabelledRows) -> NDArray[np.uint64]:
    return np.asarray(found.keys, np.uint64)[examples.rows]


def _task_for(
    settings: Settings,
    listed: tuple[str, ...],
    reference: ModelReference,
    own: Task,
    found: LabelledRows,
    reader: Reader,
    title: Path,
) -> tuple[Task, bool]:
    """With whether the model keeps its head."""
    name, is_run = settings.task, bool(reference.manifest.usage.get("labels"))
    assert name
    if name == "regression":
        if not (spread := float(f"{np.std(np.array(found.labels)):.3g}")):
            raise UsageError(f"All the labels of {title} are one number. Check --label-field.")
        keeps_head = own.name == name and len(own.labels) == 1
        task = Task(name, tuple(reader.used.labels), reader.pad_id, spread)
        return replace(own, pad_id=reader.pad_id) if keeps_head and is_run else task, keeps_head
    columns = reader.used.labels if len(reader.used.labels) > 1 else ()
    names = listed or columns or labelled_examples.label_names(found, title)
    # A run that is trained on keeps its classes, even if some have no new examples.
    is_known = set(names) <= set(own.labels) and (is_run or len(names) == len(own.labels))
    keeps_head = own.name == name and is_known
    if reference.adapter and not keeps_head:
        raise UsageError(
            f"{settings.model} is an adapter for other classes: {some(own.labels)}. For these, "
            "start from its base, or from `snugfit export --format merged`."
        )
    return Task(name, own.labels if keeps_head else tuple(names), reader.pad_id), keeps_head


def _hold_out(
    examples: LabelledExamples, keys: NDArray[np.uint64], settings: Settings, say: Say
) -> tuple[LabelledExamples, LabelledExamples]:
    share = settings.holdout or min(HOLDOUT_SHARE, MOST_HELD_OUT / len(examples))
    rest, held = examples.divided(share, settings.seed, keys)
    if held:
        how = ", a like share of each class" * (examples.classes.ndim == 1)
        if count := len(keys) - len(np.unique(keys)):
            how += f". Copies of an input stay on one side, and the data has {count:,}"
        say(
            f"Evaluation: {counted(len(held), 'example')} held out of the data{how}. "
            "--holdout 0 trains on them too."
        )
    else:
        say("Evaluation: none, for there are too few different examples to hold any out.")
    return rest, held
