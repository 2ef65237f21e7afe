"""Reads the data of a job whose model writes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snugfit.data import shards
from snugfit.data.examples import Examples, read_examples, require_some
from snugfit.data.exchanges import Exchanges, Sides
from snugfit.data.packing import Packed
from snugfit.data.rows import Row
from snugfit.data.shards import Shards
from snugfit.data.sources import Data
from snugfit.models import exporting, sources
from snugfit.models.sources import Source
from snugfit.models.tasks import Task
from snugfit.training.material import Material, Say
from snugfit.training.settings import Settings
from snugfit.training.streams import Dataset, Stream


def no_examples(task: Task, max_length: int, scratch: Path | None) -> Examples:
    """For a model that writes."""
    is_causal = task.name == "generation"
    return Examples(scratch) if is_causal else Exchanges(max_length, scratch)


def read_language(settings: Settings, source: Source, say: Say) -> Material:
    length, fields, reading = settings.max_length, settings.fields, settings.reading
    assert settings.task
    assert length
    task = Task(settings.task)

    def read(data: Data, tokenizer: Any, **which: Any) -> Examples:
        into = no_examples(task, length, settings.scratch)
        return read_examples(data, tokenizer, length, fields, into=into, **which)

    def packed(examples: Examples) -> Examples:
        return Packed(examples, length, settings.seed) if settings.pack else examples

    def read_shard(rows: Iterable[Row]) -> tuple[Dataset, str]:
        later = read(data, sources.load_tokenizer(source), rows=rows)
        if isinstance(later, Exchanges) and isinstance(examples, Exchanges):
            later.sides = examples.sides
        return packed(later), later.left_out

    examples, held_out, stream = no_examples(task, length, settings.scratch), None, None
    if settings.data is None and settings.eval is None:
        return Material(task, packed(examples), None)
    tokenizer, remarks = sources.load_tokenizer(source), ""
    if settings.data and shards.is_large(data := Data.at(settings.data, reading)):
        stream = Stream(Shards(data, settings.seed), read_shard)
        require_some(
            examples := read(data, tokenizer, rows=next(iter(stream.shards))), data, length
        )
        remarks = data.remarks() + stream.summary(len(examples))
        if isinstance(examples, Exchanges):
            examples.sides = Sides(examples.settled_sides().shares, (length, length))
    elif settings.data:
        examples = read(data, tokenizer)
    examples = packed(examples)
    if settings.data:
        say(f"Data: {examples.summary(length)}{remarks}")
    if settings.eval:
        given = Data.at(settings.eval, reading, held_out=True)
        held_out = read(given, tokenizer, limit=settings.eval_limit)
        say(f"Evaluation: {held_out.summary(length)}")
    usage = {"layout": examples.layout} | fields.usage()
    files = exporting.pack_tokenizer(tokenizer, source)
    return Material(task, examples, held_out, files, usage, stream=stream)
