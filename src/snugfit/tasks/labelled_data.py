"""Reads the data of a task that classifies or scores, and settles its classes and held-out part."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snugfit.data import labelled_examples, stream_shards, unlabelled_rows
from snugfit.data.batches import Dataset
from snugfit.data.column_detection import read_texts
from snugfit.data.dataset_files import DataFiles
from snugfit.data.label_parsing import DecimalMarks, LabelKind, read_label
from snugfit.data.label_survey import survey_of
from snugfit.data.labelled_examples import LabelledExamples, LabelledRows, classified
from snugfit.data.rows import Row
from snugfit.data.stream_shards import Shards
from snugfit.data.streaming import Stream
from snugfit.device_and_budget import Say
from snugfit.models import model_files
from snugfit.options.model_and_data import fitted_length
from snugfit.options.training import HOLDOUT_SHARE, MOST_HELD_OUT, TrainOptions
from snugfit.sizes import counted
from snugfit.tasks.base import TaskData, TrainingRequest
from snugfit.tasks.classifier_inputs import InputReader, ReaderSetup, TextReader, summary_of
from snugfit.tasks.held_out import mixed

if TYPE_CHECKING:
    from snugfit.tasks.classifier import Classifier


def read_labelled(kind: "type[Classifier]", request: TrainingRequest, say: Say) -> TaskData:
    options, usage = request.options, request.reference.manifest.usage
    longest = model_files.longest_input(request.config)
    length = fitted_length(options.max_length, longest, options.model) if kind.has_tokens else None
    setup = ReaderSetup(
        options,
        request.reference.tokenizer,
        request.config,
        # A model that is trained further may meet other columns, so only its padding carries over.
        usage={key: usage[key] for key in usage.keys() & {"pad_id"}},
        max_length=length,
        budget_bytes=request.resources.on_host.budget_bytes,
        image_size=options.image_size,
    )
    reader = kind.reader(setup)
    if options.data is None:
        task = kind(options.labels or kind.sample_labels(request.own_task), reader.pad_id)
        examples = LabelledExamples.unlabelled(reader.empty(), task.labels, kind.label_kind)
        return TaskData(task, examples, max_length=length)
    data, beside = reader.parts(options.data)
    title = data if isinstance(data, Path) else data.path
    more = [reader.parts(path) for path in options.more_data]

    def read_shard(rows: Iterable[Row]) -> tuple[Dataset, str]:
        later = TextReader(setup, kind.label_kind).read_rows(data, rows)
        # These were reported before training, for all the data.
        later.ignore(ignored & later.places.keys(), "")
        shard = classified(later, task.labels, kind.label_kind, owner)
        is_copy = np.isin(_keys_of(shard, later), held_keys)
        if count := int(is_copy.sum()):
            later.left_out += f"\n  Dropped {counted(count, 'row')} with a text that is held out."
        return shard.only(np.flatnonzero(~is_copy)), later.left_out

    stream = None
    if isinstance(reader, TextReader) and not more and stream_shards.is_large(data):
        stream = Stream(Shards(data, options.seed), read_shard)
        with stream.shards.unchanged():
            found = _first_shard(reader, data, stream.shards, kind.label_kind)
        found.remarks += data.remarks() + stream.summary(len(found.labels))
    else:
        found = reader.read(data)
    columns, counts = reader.used, [len(found.labels)]
    if more:
        counts = _read_more(reader, found, options.sources, [own for own, _ in more], say)
    listed = kind.listed_labels(request, found, stream is not None, title)
    say(f"Data: {summary_of(found, data, options.data)}{labelled_examples.label_warnings(found)}")
    ignored = found.ignored
    task, keeps_head = kind.for_data(request, found, listed, columns.labels, title)
    task, owner = replace(task, pad_id=reader.pad_id), "--labels" if options.labels else str(title)
    examples = classified(found, task.labels, kind.label_kind, owner)
    held_out, held_keys = None, np.zeros(0, np.uint64)
    besides = [beside, *(own for _, own in more)]
    if options.eval or (all(besides) and options.holdout is None):
        given = reader.held_out_of(options.eval or options.data)
        tested = reader.read(given)
        if more and not options.eval:
            _read_more(reader, tested, options.sources, besides[1:], lambda _text: None)
        unlabelled_rows.leave_out_unless_listed(tested, task.labels, options.eval or options.data)
        if count := int(np.isin(tested.keys, found.keys).sum()):
            tested.remarks += f"\n  Warning: the training data has copies of {count:,} of them."
        say(f"Evaluation: {summary_of(tested, given, options.eval)}")
        held_out = classified(tested, task.labels, kind.label_kind, f"the training data, {title}")
    elif options.holdout != 0:
        examples, held_out = _hold_out(examples, _keys_of(examples, found), options, say)
        held_keys = _keys_of(held_out, found)
    if more:
        examples = mixed(examples, examples.rows, counts, options, say)
    fields = {f"{part}_field": column for part, column in asdict(columns).items()}
    return TaskData(
        task,
        examples,
        held_out.spread(options.eval_limit) if held_out else None,
        max_length=length,
        files=reader.files(),
        usage={"layout": examples.layout} | fields,
        stream=stream,
        keeps_head=keeps_head,
    )


def _read_more(
    reader: InputReader, found: LabelledRows, paths: Sequence[Path], parts: list[Any], say: Say
) -> list[int]:
    """Adds the other sources to the first, which was `found`. Returns how many rows each gave."""
    counts = [len(found.labels)]
    say(f"Data in {paths[0]}: {summary_of(found, paths[0], paths[0])}")
    for path, part in zip(paths[1:], parts, strict=True):
        counts.append(len((other := reader.read(part, found.inputs)).labels))
        say(f"Data in {path}: {summary_of(other, path, path)}")
        found.extend(other)
    found.description, found.remarks = f"those of {counted(len(paths), 'source')}", ""
    return counts


def _first_shard(
    reader: TextReader, data: DataFiles, parts: Shards, kind: LabelKind
) -> LabelledRows:
    """Reads the first shard and the classes of all the data, so no later label can stop the run."""
    found = reader.read_rows(data, next(iter(parts)))
    reader.require_texts(found, data)
    found.forget_counts()
    columns, row_log = reader.used, data.row_log()
    marks = DecimalMarks(columns.labels[0])
    for row in survey_of(data, columns).examples_among(data.rows()):
        with row_log.guarding(row.place):
            if not any(read_texts(row.fields, columns)):
                continue
            found.note(read_label(row.fields, columns, kind), row.place)
            if kind is LabelKind.NUMBER:
                marks.note(row)
    return found


def _keys_of(examples: LabelledExamples, found: LabelledRows) -> NDArray[np.uint64]:
    return np.asarray(found.keys, np.uint64)[examples.rows]


def _hold_out(
    examples: LabelledExamples, keys: NDArray[np.uint64], options: TrainOptions, say: Say
) -> tuple[LabelledExamples, LabelledExamples]:
    share = options.holdout or min(HOLDOUT_SHARE, MOST_HELD_OUT / len(examples))
    rest, held = examples.divided(share, options.seed, keys)
    if held:
        how = ", a like share of each class" if examples.classes.ndim == 1 else ""
        if count := len(keys) - len(np.unique(keys)):
            how += f". Copies of an input stay on one side, and the data has {count:,}"
        say(
            f"Evaluation: {counted(len(held), 'example')} held out of the data{how}. "
            "--holdout 0 trains on them too."
        )
    else:
        say("Evaluation: none, for there are too few different examples to hold any out.")
    return rest, held
