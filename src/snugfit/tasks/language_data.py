"""Reads the data of a task whose model writes."""

import heapq
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from snugfit.data import example_display, stream_shards
from snugfit.data.batches import Dataset
from snugfit.data.causal_examples import CausalExamples, read_examples, require_some
from snugfit.data.chat.options import ChatOptions
from snugfit.data.dataset_files import SURVEYED_BYTES, DataFiles
from snugfit.data.packing import PackedExamples
from snugfit.data.rows import Row
from snugfit.data.stream_shards import Shards
from snugfit.data.streaming import Stream
from snugfit.device_and_budget import Say
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import export, model_files
from snugfit.options.inference import EvalOptions
from snugfit.options.model_and_data import MAX_LENGTH
from snugfit.options.training import HOLDOUT_SHARE
from snugfit.sizes import round_up
from snugfit.tasks.base import TaskData, TrainingRequest
from snugfit.tasks.chat_options import chat_for
from snugfit.tasks.held_out import divided, mixed, read_joined

if TYPE_CHECKING:
    from snugfit.tasks.language_base import LanguageModelling

_LENGTH_MULTIPLE = 64
_FEWEST_EVALUATED = 16
# For a model whose configuration and tokenizer name no limit.
_ENDLESS_CONTEXT = 2**17
# A stream's longest example is sought among so many of its largest rows, and is given some room.
_LARGEST_ROWS, _SURVEYED_ROOM, _UNSURVEYED_ROOM = 64, 1.25, 2


class Taught(Protocol):
    """What examples teach about how to prompt the model, and where it stops."""

    @property
    def layout(self) -> str: ...

    @property
    def stops(self) -> set[int]: ...

    @property
    def template_options(self) -> dict[str, Any]: ...


def length_for(request: TrainingRequest, tokenizer: Any) -> int:
    given = request.options.max_length or request.resumed_length
    with_rows = next((data for data in request.all_files if not data.is_text), request.files)
    return given or default_length(with_rows, request.config, tokenizer)


def evaluated_length(
    model: LoadedModel, options: EvalOptions, data: DataFiles, tokenizer: Any
) -> int:
    if options.max_length or model.usage.get("max_length"):
        return model.max_length(options.max_length)
    return default_length(data, model.config, tokenizer)


def default_length(data: DataFiles | None, config: Any, tokenizer: Any) -> int:
    """Rows are cut only at the model's context. Plain text has no rows, and goes in windows."""
    named = getattr(tokenizer, "model_max_length", _ENDLESS_CONTEXT)
    limit = model_files.longest_input(config) or int(min(named, _ENDLESS_CONTEXT))
    return min(limit, MAX_LENGTH) if data is None or data.is_text else limit


def read_language(task: "LanguageModelling", request: TrainingRequest, say: Say) -> TaskData:
    options, source, data = request.options, request.reference.tokenizer, request.files
    chat = chat_for(options, request.reference, request.config)

    def read(data: DataFiles, tokenizer: Any, **which: Any) -> CausalExamples:
        into = task.empty_examples(length, options.scratch)
        # Beside rows, which are cut only at the model's context, plain text keeps its windows.
        is_windowed = options.more_data and data.is_text and not options.max_length
        most, fields = (
            min(length, MAX_LENGTH) if is_windowed else length,
            options.suiting(data).fields,
        )
        return read_examples(data, tokenizer, most, fields, into=into, chat=chat, **which)

    def summarized(data: DataFiles, limit: int | None) -> tuple[CausalExamples, str]:
        found = read(data, tokenizer, limit=limit)
        return found, found.summary(length)

    def packed(examples: CausalExamples) -> CausalExamples:
        return PackedExamples(examples, length, options.seed) if options.pack else examples

    def read_shard(rows: Iterable[Row]) -> tuple[Dataset, str]:
        assert data is not None
        later = read(data, chat.installed_in(model_files.load_tokenizer(source)), rows=rows)
        later.pad_like(examples)
        if held_keys:
            later = later.only(np.flatnonzero(~np.isin(later.keys, held_keys)))
        return packed(later), later.left_out

    has_rows = data is not None or options.eval is not None
    tokenizer: Any = chat.installed_in(model_files.load_tokenizer(source)) if has_rows else None
    given_length = options.max_length or request.resumed_length
    length = length_for(request, tokenizer)
    examples = task.empty_examples(length, options.scratch)
    held_out, stream, remarks, counts = None, None, "", list[int]()
    if not has_rows:
        return TaskData(task, packed(examples), max_length=length)
    if options.more_data:
        examples, counts = read_joined(request.all_files, summarized, None, "Data", say)
    elif data and stream_shards.is_large(data):
        stream = Stream(Shards(data, options.seed), read_shard)
        with stream.shards.unchanged():
            if not (given_length or data.is_text):
                # Each batch must have a plan, so the length is settled before most rows are read.
                largest, room = _largest_rows(data, stream.shards)
                length = _rounded_length(read(data, tokenizer, rows=largest), room, length)
            examples = read(data, tokenizer, rows=next(iter(stream.shards)))
        require_some(examples, data, length)
        remarks = data.remarks() + stream.summary(len(examples))
        examples.pad_for_any_row()
    elif data:
        examples = read(data, tokenizer)
    if data and not stream and options.pack and not given_length:
        length = _rounded_length(examples, 1, length)
    held_keys, notices, rest = array("Q"), list[str](), np.arange(len(examples))
    is_asked = options.holdout or task.holds_out
    if data and not options.eval and (is_asked or request.needs_held_out):
        rest, held = divided(examples.keys, options, notices.append)
        most = None if is_asked or options.eval_limit else _most_evaluated(request, task.batch_size)
        if most and most < len(held):
            notices.append(f"  So short a run evaluates on {most:,}. --eval-limit changes that.")
        if len(held := held[: options.eval_limit or most]):
            examples, held_out = examples.only(rest), examples.only(held)
            held_keys = held_out.keys
    examples = packed(mixed(examples, rest, counts, options, notices.append))
    if data:
        whole = [] if options.more_data else [f"Data: {examples.summary(length)}{remarks}"]
        say("\n".join([*whole, *notices]))
    files = export.pack_tokenizer(tokenizer, source)
    if options.eval:
        given = DataFiles.at(options.eval, options.reading, held_out=True)
        held_out = read(given, tokenizer, limit=options.eval_limit)
        say(f"Evaluation: {held_out.summary(length)}")
    return TaskData(
        task,
        examples,
        held_out,
        max_length=length,
        files=files,
        usage=usage_of(request, examples, chat),
        stream=stream,
        special_tokens={n: str(token) for n, token in tokenizer.added_tokens_decoder.items()},
        learned_ids=frozenset(examples.learned_ids),
        stops=frozenset(examples.stops),
        sample=example_display.on_one_line(tokenizer, *examples.tokens[0]) if data else "",
    )


def _most_evaluated(request: TrainingRequest, usual_batch_size: int) -> int | None:
    """A share of all the data may take so long that a few steps get no evaluation between them."""
    options = request.options
    if request.resumed_evaluated or not options.steps:
        return request.resumed_evaluated
    trained = options.steps * (options.batch_size or usual_batch_size) * options.accumulate
    return max(round(HOLDOUT_SHARE * trained), _FEWEST_EVALUATED)


def usage_of(request: TrainingRequest, examples: Taught, chat: ChatOptions) -> dict[str, Any]:
    """A run that is trained further keeps the stop tokens that it was taught."""
    options, earlier = request.options, request.reference.manifest.usage.get("stops", ())
    stops = sorted({*(examples.stops - chat.stops), *earlier})
    taught = {"stops": stops, "template_options": examples.template_options}
    usage = {"layout": examples.layout, "max_length": options.max_length} | options.fields.usage()
    return usage | {name: found for name, found in taught.items() if found}


def _largest_rows(data: DataFiles, parts: Shards) -> tuple[list[Row], float]:
    """The largest rows, of all the data if it is small enough, and the room to leave for others."""
    is_surveyed = parts.nbytes <= SURVEYED_BYTES
    rows = data.rows() if is_surveyed else next(iter(parts))
    largest = heapq.nlargest(_LARGEST_ROWS, rows, key=lambda row: len(str(row.content)))
    return largest, _SURVEYED_ROOM if is_surveyed else _UNSURVEYED_ROOM


def _rounded_length(examples: CausalExamples, room: float, limit: int) -> int:
    longest = int(examples.tokens.lengths().max(initial=0) * room)
    return min(max(round_up(longest, _LENGTH_MULTIPLE), MAX_LENGTH), limit)
