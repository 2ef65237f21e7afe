"""The task of giving each word of a text a tag, as in named-entity recognition."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional as F

from snugfit.data import tagged_words
from snugfit.data.batches import IGNORED, Batch, Dataset
from snugfit.data.dataset_files import DataFiles
from snugfit.data.example_display import CLOSING, OPENING
from snugfit.data.records import RecordStore
from snugfit.data.tagged_words import TaggedExamples, entities
from snugfit.data.token_store import DiskList
from snugfit.device_and_budget import Say
from snugfit.errors import UsageError
from snugfit.inference.evaluator import BatchMetrics, Evaluator
from snugfit.inference.forward_passes import Evaluates
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import export, model_files
from snugfit.models.model_files import Source
from snugfit.options.inference import EvalOptions, PredictOptions
from snugfit.options.model_and_data import fitted_length
from snugfit.sizes import some
from snugfit.tasks import held_out
from snugfit.tasks.base import ExamplePreview, TaskData, TrainingRequest, in_precision
from snugfit.tasks.classifier import Verdict, scores_of
from snugfit.tasks.classifier_inputs import input_lines, pad_id_for
from snugfit.tasks.head_task import HeadTask
from snugfit.tracing.model_call import LossFunction

_WORD = re.compile(r"\w+(?:[-.]\w+)*|'\w+|\S")
_MOST_TAGS, _WAITING_ROWS = 10_000, 512


class TokenClassification(HeadTask):
    name, model_class = "token-classification", "AutoModelForTokenClassification"
    pipeline_tag = "token-classification"
    data_description = "rows with tokens and ner_tags"
    options = frozenset({"text_field", "label_field", "max_length", "labels"})
    batch_size, eval_unit = 16, "word"

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        """A model that writes may be meant to learn a text that only looks like CoNLL's."""
        data = request.files if cls.suits(request.config) else None
        if data is None or (data.is_text and model_files.is_causal(request.config)):
            return isinstance(request.own_task, cls)
        return tagged_words.has_tagged_words(data)

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        options, source = request.options, request.reference.tokenizer
        longest = model_files.longest_input(request.config)
        length = fitted_length(options.max_length, longest, options.model)
        if options.data is None:
            task = cls(options.labels or ("O", "B", "I"))
            return TaskData(task, TaggedExamples(RecordStore()), max_length=length)
        tokenizer = _tokenizer_for(source)
        pad_id = pad_id_for(request.config, request.reference.manifest.usage, tokenizer)

        def read(data: DataFiles, limit: int | None) -> tuple[TaggedExamples, str]:
            columns = options.suiting(data).columns
            return tagged_words.read_tagged(data, columns, tokenizer, length, pad_id, limit)

        examples, held = held_out.read_both(options, read, say)
        task, keeps_head = cls.with_labels(request, cls._names_for(request, [*examples.places]))
        task, owner = replace(task, pad_id=pad_id), "--labels" if options.labels else "the data"
        return TaskData(
            task,
            task.numbered(examples, owner),
            held and task.numbered(held, "the training data"),
            max_length=length,
            files=export.pack_tokenizer(tokenizer, source),
            usage={"layout": "words"},
            keeps_head=keeps_head,
        )

    @classmethod
    def _names_for(cls, request: TrainingRequest, tags: list[str]) -> Sequence[str]:
        if request.options.labels:
            return request.options.labels
        if not 1 < len(tags) <= _MOST_TAGS:
            raise UsageError(
                f"{request.options.data} has {len(tags):,} different tags, such as {some(tags)}. "
                f"A tagger needs from 2 to {_MOST_TAGS:,}. Check --label-field."
            )
        if all(map(str.isdecimal, tags)):
            raise UsageError(
                f"The tags of {request.options.data} are numbers, which do not say where an entity "
                "starts. Name them in their order, as in --labels O,B-PER,I-PER."
            )
        own = request.own_task
        if isinstance(own, cls) and {*tags} <= {*own.labels}:
            return own.labels
        return sorted(tags, key=lambda tag: (tag != "O", tag[2:], tag))

    def numbered(self, examples: TaggedExamples, owner: str) -> TaggedExamples:
        """A tag may be the number of a label, too."""
        numbers = {str(number): number for number in range(len(self.labels))}
        numbers |= {name: number for number, name in enumerate(self.labels)}
        for tag, place in examples.places.items():
            if tag not in numbers:
                raise UsageError(
                    f"{place}: the tag {tag!r} is not among those of {owner}, which are "
                    f"{some(self.labels)}. Correct it, or train on examples of it."
                )
        return replace(examples, numbers=numbers)

    def head_purpose(self) -> str:
        return f"{len(self.labels):,} tags"

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, TaggedExamples)
        for row, labels in enumerate(map(examples.labels_of, range(len(examples)))):
            yield ExamplePreview(examples[row]["ids"], labels, len(labels) - labels.count(IGNORED))

    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str:
        tags = (
            "" if n == IGNORED else f"{OPENING}{self.labels[n]}{CLOSING}" for n in example.labels
        )
        return " ".join(map(str.__add__, tokenizer.convert_ids_to_tokens(example.ids), tags))

    def eval_function(self, precision: str) -> LossFunction:
        return in_precision(precision, scores_of)

    def batch_metrics(self, output: torch.Tensor, batch: Batch) -> BatchMetrics:
        sums, outcomes = [0, 0, 0], list[tuple[str, str]]()
        for guesses, labels in zip(output.argmax(2), batch["labels"], strict=True):
            true, found = (
                [self.labels[n] for n in x[labels != IGNORED]] for x in (labels, guesses)
            )
            wanted, given = entities(true), entities(found)
            sums = [a + len(b) for a, b in zip(sums, (wanted & given, given, wanted), strict=True)]
            outcomes += zip(true, found, strict=True)
        loss = F.cross_entropy(output.flatten(0, 1), batch["labels"].flatten())
        return BatchMetrics(loss.item(), sums, outcomes)

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        right, given, wanted = means
        found = {"f1": (given + wanted) / 2, "precision": given, "recall": wanted}
        return {name: right / whole if whole else 0.0 for name, whole in found.items()}

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        tokenizer = _tokenizer_for(model.reference.tokenizer)
        examples, summary = tagged_words.read_tagged(
            DataFiles.at(options.data, options.reading, held_out=True),
            options.columns,
            tokenizer,
            model.max_length(options.max_length),
            pad_id_for(model.config, model.usage, tokenizer),
            options.limit,
        )
        say(f"Data: {summary}")
        return model.evaluator(self, self.numbered(examples, model.name))

    def predict(self, model: LoadedModel, options: PredictOptions, say: Say) -> Iterator[Verdict]:
        tokenizer, length = _tokenizer_for(model.reference.tokenizer), model.max_length(None)
        store, texts = RecordStore(options.scratch), DiskList(options.scratch)
        for line in input_lines(options, options.file, say):
            words = _WORD.findall(line.text)
            for ids, starts in tagged_words.windows(words, tokenizer, length):
                record = {"ids": ids, "tags": [None] * len(ids), "starts": starts}
                store.add(record, len(texts), ids)
            texts.add(line.text.encode())
        examples = TaggedExamples(store, pad_id_for(model.config, model.usage, tokenizer))
        waiting, done, tags = dict[int, list[int]](), 0, dict[int, str]()
        evaluator = model.evaluator(self, examples)
        assert isinstance(evaluator, Evaluator)
        for rows, _, scores in evaluator.results(_WAITING_ROWS):
            waiting |= zip(rows, scores.argmax(2).tolist(), strict=False)
            # Batches go by length, and a text is whole once its last part is here.
            while done in waiting:
                pairs = zip(store[done]["starts"], waiting.pop(done), strict=False)
                tags |= {word: self.labels[n] for word, n in pairs if word is not None}
                done += 1
                if done == len(store) or store.keys[done] != store.keys[done - 1]:
                    yield _verdict(texts[store.keys[done - 1]].decode(), tags)
                    tags = {}


def _verdict(text: str, tags: dict[int, str]) -> Verdict:
    words = [*_WORD.finditer(text)]
    spans = sorted(entities([tags.get(number, "O") for number in range(len(words))]))
    found = [
        {"text": text[start:end], "type": kind, "start": start, "end": end}
        for first, stop, kind in spans
        for start, end in [(words[first].start(), words[stop - 1].end())]
    ]
    cells = [f"{entity['text']} ({entity['type']})" for entity in found]
    return Verdict(cells, {"input": text, "entities": found})


def _tokenizer_for(source: Source) -> Any:
    """A word that is tokenized alone must have the space that it would have in a text."""
    tokenizer = model_files.load_tokenizer(source)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"The tokenizer of {source.name} cannot tell which word a token is from. Choose a "
            "model that has a tokenizer.json."
        )
    if "ByteLevel" in repr(tokenizer.backend_tokenizer.pre_tokenizer) and not source.is_gguf:
        return model_files.load_tokenizer(source, add_prefix_space=True)
    return tokenizer
