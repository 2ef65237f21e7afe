"""Reads the data of a job whose model writes."""

import heapq
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snugfit.data import example_display, sharding
from snugfit.data.causal_examples import CausalExamples, read_examples, require_some
from snugfit.data.chat.options import ChatOptions
from snugfit.data.dataset_files import SURVEYED_BYTES, DataFiles
from snugfit.data.packing import PackedExamples
from snugfit.data.rows import Row
from snugfit.data.seq2seq_examples import Seq2SeqExamples, SideLengths
from snugfit.data.sharding import Shards
from snugfit.models import export, model_files
from snugfit.models.model_reference import ModelReference
from snugfit.models.tasks import Task
from snugfit.sizes import round_up
from snugfit.training.chat_choice import chat_for
from snugfit.training.material import Say, TaskData
from snugfit.training.settings import MAX_LENGTH, Settings
from snugfit.training.streams import Dataset, Stream

_LENGTH_MULTIPLE = 64
# For a model whose configuration and tokenizer name no limit.
_ENDLESS_CONTEXT = 2**17
# A stream's longest example is sought among so many of its largest rows, and is given some room.
_LARGEST_ROWS, _SURVEYED_ROOM, _UNSURVEYED_ROOM = 64, 1.25, 2


def no_examples(task: Task, max_length: int, scratch: Path | None) -> CausalExamples:
    """For a model that writes."""
    is_causal = task.name == "generation"
    return CausalExamples(scratch) if is_causal else Seq2SeqExamples(max_length, scratch)


def default_length(data: DataFiles | None, config: Any, tokenizer: Any) -> int:
    """Rows are cut only at the model's context. Plain text has no rows, and goes in windows."""
    named = getattr(tokenizer, "model_max_length", _ENDLESS_CONTEXT)
    limit = model_files.longest_input(config) or int(min(named, _ENDLESS_CONTEXT))
    return min(limit, MAX_LENGTH) if data is None or data.is_text else limit


def read_language(
    settings: Settings,
    reference: ModelReference,
    config: Any,
    say: Say,
    recorded_length: int | None,
) -> TaskData:
    """A run that resumes keeps its `recorded_length`, unless another is asked for."""
    assert settings.task
    task, source = Task(settings.task), reference.tokenizer
    chat = chat_for(settings, reference, config)

    def read(data: DataFiles, tokenizer: Any, **which: Any) -> CausalExamples:
        into = no_examples(task, length, settings.scratch)
        return read_examples(
            data, tokenizer, length, settings.fields, into=into, chat=chat, **which
        )

    def packed(examples: CausalExamples) -> CausalExamples:
        return PackedExamples(examples, length, settings.seed) if settings.pack else examples

    def read_shard(rows: Iterable[Row]) -> tuple[Dataset, str]:
        assert data is not None
        later = read(data, chat.installed_in(model_files.load_tokenizer(source)), rows=rows)
        if isinstance(later, Seq2SeqExamples) and isinstance(examples, Seq2SeqExamples):
            later.sides = examples.sides
        return packed(later), later.left_out

    data = DataFiles.at(settings.data, settings.reading) if settings.data else None
    has_rows = data is not None or settings.eval is not None
    tokenizer: Any = chat.installed_in(model_files.load_tokenizer(source)) if has_rows else None
    given_length = settings.max_length or recorded_length
    length = given_length or default_length(data, config, tokenizer)
    examples = no_examples(task, length, settings.scratch)
    held_out, stream, remarks = None, None, ""
    if not has_rows:
        return TaskData(task, packed(examples), None, max_length=length)
    if data and sharding.is_large(data):
        stream = Stream(Shards(data, settings.seed), read_shard)
        with stream.shards.unchanged():
            if not (given_length or data.is_text):
                # Each batch must have a plan, so the length is settled before most rows are read.
                largest, room = _largest_rows(data, stream.shards)
                length = _length_for(read(data, tokenizer, rows=largest), room, length)
            examples = read(data, tokenizer, rows=next(iter(stream.shards)))
        require_some(examples, data, length)
        remarks = data.remarks() + stream.summary(len(examples))
        if isinstance(examples, Seq2SeqExamples):
            examples.sides = SideLengths(examples.settled_sides().shares, (length, length))
    elif data:
        examples = read(data, tokenizer)
        if settings.pack and not given_length:
            length = _length_for(examples, 1, length)
    examples = packed(examples)
    if data:
        say(f"Data: {examples.summary(length)}{remarks}")
    files = export.pack_tokenizer(tokenizer, source)
    if settings.eval:
        given = DataFiles.at(settings.eval, settings.reading, held_out=True)
        held_out = read(given, tokenizer, limit=settings.eval_limit)
        say(f"Evaluation: {held_out.summary(length)}")
    marks = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    sample = example_display.on_one_line(tokenizer, *examples.tokens[0]) if data else ""
    usage = _usage(settings, examples, reference, chat)
    return TaskData(
        task,
        examples,
        held_out,
        files,
        usage,
        stream=stream,
        max_length=length,
        marks=marks,
        sample=sample,
    )


def _usage(
    settings: Settings, examples: CausalExamples, reference: ModelReference, chat: ChatOptions
) -> dict[str, Any]:
    """A run that is trained on keeps the stops that it was taught."""
    new = examples.stops - chat.stops
    stops = sorted({*new, *reference.manifest.usage.get("stops", ())})
    taught = {"stops": stops, "template_options": examples.template_options}
    usage = {"layout": examples.layout, "max_length": settings.max_length} | settings.fields.usage()
    return usage | {name: found for name, found in taught.items() if found}


def _largest_rows(data: DataFiles, parts: Shards) -> tuple[list[Row], float]:
    """Of all the data if it can be looked through, with how much longer another might be."""
    is_surveyed = parts.nbytes <= SURVEYED_BYTES
    rows = data.rows() if is_surveyed else next(iter(parts))
    largest = heapq.nlargest(_LARGEST_ROWS, rows, key=lambda row: len(str(row.content)))
    return largest, _SURVEYED_ROOM if is_surveyed else _UNSURVEYED_ROOM


def _length_for(examples: CausalExamples, room: float, limit: int) -> int:
    longest = int(examples.tokens.lengths().max(initial=0) * room)
    return min(max(round_up(longest, _LENGTH_MULTIPLE), MAX_LENGTH), limit)
