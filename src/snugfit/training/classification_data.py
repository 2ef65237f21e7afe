"""Reads the data of a job that classifies or scores."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data import classes, shards
from snugfit.data.classes import Classified, Labelled
from snugfit.data.labels import read_label
from snugfit.data.rows import Row
from snugfit.data.shards import Shards
from snugfit.data.sources import Data, image_parts_of, parts_of
from snugfit.errors import UsageError
from snugfit.models.references import Reference
from snugfit.models.tasks import Task
from snugfit.sizes import counted, some
from snugfit.training.material import Material, Say
from snugfit.training.reader import Asked, Reader, require_folder, require_texts, summary_of
from snugfit.training.settings import HOLDOUT_SHARE, MOST_HELD_OUT, Settings, budget_in_bytes
from snugfit.training.streams import Dataset, Stream


def read_labelled(settings: Settings, reference: Reference, config: Any, say: Say) -> Material:
    name, usage, budget_bytes = (
        settings.task,
        reference.seal.usage,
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
        return Material(task, Classified.unlabelled(inputs, task.labels, name), None)
    if reader.sees:
        require_folder(settings.data)
    data, beside = (
        image_parts_of(settings.data) if reader.sees else parts_of(settings.data, reading)
    )
    title = data if isinstance(data, Path) else data.path

    def read_shard(rows: Iterable[Row]) -> tuple[Dataset, str]:
        assert isinstance(data, Data)
        later = open_reader().read_rows(data, rows)
        owner = "--labels" if settings.labels else "the first shard (--labels can list them all)"
        return classes.classified(later, task.labels, name, owner), later.left_out

    stream = None
    if isinstance(data, Data) and shards.is_large(data):
        stream = Stream(Shards(data, settings.seed), read_shard)
        found = _first_shard(reader, data, stream.shards, settings)
        found.remarks += data.remarks() + stream.summary(len(found.labels))
    else:
        found = reader.read(data)
    say(f"Data: {summary_of(found, data, settings.data)}{classes.doubts_about(found)}")
    fields = asdict(reader.used)
    task, keeps_head = _task_for(settings, reference, own, found, reader, title)
    owner = "--labels" if settings.labels else str(title)
    examples, held_out = classes.classified(found, task.labels, name, owner), None
    if settings.eval or (beside and settings.holdout is None):
        given = reader.held_out_of(settings.eval or settings.data)
        say(f"Evaluation: {summary_of(found := reader.read(given), given, settings.eval)}")
        held_out = classes.classified(found, task.labels, name, f"the training data, {title}")
    elif settings.holdout != 0:
        examples, held_out = _hold_out(examples, settings, say)
    held_out = held_out.spread(settings.eval_limit) if held_out else None
    used = {"layout": examples.layout} | {
        f"{part}_field": column for part, column in fields.items()
    }
    return Material(task, examples, held_out, reader.files(), used, keeps_head, stream)


def _first_shard(reader: Reader, data: Data, parts: Shards, settings: Settings) -> Labelled:
    """Its classes are those of all the data, if that is not too large to look through."""
    assert settings.task
    found = reader.read_rows(data, next(iter(parts)))
    require_texts(found, data, reader.used)
    if parts.is_surveyed and settings.task != "regression":
        found.counts.clear()
        ledger = data.ledger()
        for row in data.rows():
            with ledger.guarding(row.place):
                found.note(read_label(row.fields, reader.used, settings.task), row.place)
    return found


def _task_for(
    settings: Settings,
    reference: Reference,
    own: Task,
    found: Labelled,
    reader: Reader,
    title: Path,
) -> tuple[Task, bool]:
    """With whether the model keeps its head."""
    name, is_run = settings.task, bool(reference.seal.usage.get("labels"))
    assert name
    if name == "regression":
        if not (spread := float(f"{np.std(np.array(found.labels)):.3g}")):
            raise UsageError(f"All the labels of {title} are one number. Check --label-field.")
        keeps_head = own.name == name and len(own.labels) == 1
        task = Task(name, tuple(reader.used.labels), reader.pad_id, spread)
        return replace(own, pad_id=reader.pad_id) if keeps_head and is_run else task, keeps_head
    columns = reader.used.labels if len(reader.used.labels) > 1 else ()
    names = settings.labels or columns or classes.label_names(found, title)
    # A run that is trained on keeps its classes, even if some have no new examples.
    is_known = set(names) <= set(own.labels) and (is_run or len(names) == len(own.labels))
    keeps_head = own.name == name and is_known
    if reference.adapter and not keeps_head:
        raise UsageError(
            f"{settings.model} is an adapter for other classes: {some(own.labels)}. For these, "
            "start from its base, or from `snugfit export --format merged`."
        )
    return Task(name, own.labels if keeps_head else tuple(names), reader.pad_id), keeps_head


def _hold_out(examples: Classified, settings: Settings, say: Say) -> tuple[Classified, Classified]:
    share = settings.holdout or min(HOLDOUT_SHARE, MOST_HELD_OUT / len(examples))
    rest, held = examples.divided(share, settings.seed)
    if held:
        how = ", a like share of each class" * (examples.classes.ndim == 1)
        say(
            f"Evaluation: {counted(len(held), 'example')} held out of the data{how}. "
            "--holdout 0 trains on them too."
        )
    else:
        say("Evaluation: none, for there are too few examples to hold any out.")
    return rest, held
