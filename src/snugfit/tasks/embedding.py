"""The task of giving each text a vector, which is near those of the texts that match it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from snugfit.data import retrieval_rows
from snugfit.data.batches import Batch, Dataset
from snugfit.data.dataset_files import DataFiles
from snugfit.data.embedding_examples import EmbeddingExamples, Text, TextEncoder, read_embedding
from snugfit.data.records import RecordStore
from snugfit.device_and_budget import Say, refusing
from snugfit.inference.forward_passes import Evaluates, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import embedder as embedders
from snugfit.models import export, model_files
from snugfit.models.embedder import Embedder
from snugfit.models.model_reference import ModelReference
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.options.model_and_data import CommonOptions, fitted_length
from snugfit.sizes import counted
from snugfit.tasks import embedding_losses, held_out
from snugfit.tasks.base import ExamplePreview, JobStart, Task, TaskData, TrainingRequest
from snugfit.tasks.classifier import Verdict
from snugfit.tasks.classifier_inputs import input_lines, pad_id_for
from snugfit.tasks.embedding_passes import ChunkStep, EmbeddingPasses, embed
from snugfit.tasks.head_task import HeadTask
from snugfit.tracing.model_call import LossFunction

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass(frozen=True, eq=False)
class Embedding(Task):
    """The `examples` are those that it trains on or runs. Their `longest` text has so many ids."""

    embedder: Embedder = field(default_factory=lambda: Embedder(("mean",)))
    examples: EmbeddingExamples | None = None
    longest: int = 0

    name, model_class = "embedding", "AutoModel"
    pipeline_tag = "sentence-similarity"
    data_description = "rows with anchor and positive"
    options = frozenset({"text_field", "pair_field", "label_field", "max_length", "query"})
    batch_size, eval_unit, holds_out, may_split = 64, "example", True, False

    @classmethod
    def suits(cls, config: Any) -> bool:
        return hasattr(config, "vocab_size") and super().suits(config)

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        """A model that was made to embed takes scored pairs too. Any other is to rank them."""
        fields, options, own = request.fields, request.options, request.own_task
        if isinstance(own, cls) and (options.data is None or request.reference.adapter):
            return True
        is_usual, is_bare = (
            retrieval_rows.has_usual_names(fields),
            retrieval_rows.has_bare_pairs(fields),
        )
        is_named = options.fields or options.columns.names
        if (
            is_named
            or isinstance(own, HeadTask)
            or not (cls.suits(request.config) and (is_usual or is_bare))
        ):
            return False
        if _files_of(request.reference):
            return True
        writes = model_files.is_causal(request.config)
        return is_usual and is_bare and ("anchor" in fields or not writes)

    @classmethod
    def of_use(cls, model: LoadedModel, options: InferenceOptions, own: Task) -> Task | None:
        is_free = not (model.usage or isinstance(own, HeadTask)) and cls.suits(model.config)
        return cls() if is_free and _files_of(model.reference) else None

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        options, source = request.options, request.reference.tokenizer
        files, embedder, length = _embedder_for(
            request.reference, request.config, options.max_length
        )
        if options.data is None:
            return TaskData(cls(embedder), EmbeddingExamples(RecordStore()), max_length=length)
        tokenizer = model_files.load_tokenizer(source)
        read = partial(_read, embedder, tokenizer, request.config, length, options)
        examples, held = held_out.read_both(options, read, say)
        return TaskData(
            cls(embedder),
            examples,
            held,
            max_length=length,
            files={**export.pack_tokenizer(tokenizer, source), **export.packed(files)},
            usage={"layout": "scored pairs" if examples.is_scored else "matches"},
        )

    def frozen_modules(self, model: Any) -> tuple[str, ...]:
        return ("pooler",)

    def describe_head(self, data: TaskData) -> str:
        assert isinstance(data.examples, EmbeddingExamples)
        loss = "CoSENT" if data.examples.is_scored else "in-batch negatives"
        has_dense = any(layer.weight is not None for layer in self.embedder.layers)
        dense = " and frozen dense layers" if has_dense else ""
        return f", by {loss}, with {' and '.join(self.embedder.poolings)} pooling{dense}"

    def opener(self, folder: str, is_whole: bool) -> str:
        return f"sentence_transformers.SentenceTransformer({folder!r})"

    def started(self, data: TaskData, start: JobStart) -> TaskData:
        examples, held = data.examples, data.held_out
        assert isinstance(examples, EmbeddingExamples)
        examples = replace(examples, batch_size=start.batch_size, worker_count=start.worker_count)
        task = self.fitted(examples, start.runner, data.max_length or 0)
        if isinstance(held, EmbeddingExamples):
            held = self.fitted(held, start.runner).examples
        assert task.examples is not None
        return replace(data, task=task, examples=task.examples, held_out=held)

    def fitted(self, examples: EmbeddingExamples, runner: Runner, limit: int = 0) -> "Embedding":
        """The task with these examples, which then know their chunks and their vectors' width."""
        longest = int(examples.lengths().max(initial=0)) or limit
        states = torch.zeros(1, 1, model_files.width_of(runner.model.config) or 0)
        width = self.embedder(states, torch.ones(1, 1)).shape[1]
        examples = replace(examples, width=width, chunk_size=examples.chunk_size_for(longest))
        return Embedding(self.embedder.on(runner.resources.device.place), examples, longest)

    def forward_passes(self, runner: Runner) -> EmbeddingPasses:
        assert self.examples is not None
        return EmbeddingPasses(self, runner, self.embedder, self.examples, self.longest)

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        assert self.examples is not None
        return partial(_loss, self.embedder, precision, self.examples.is_scored)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, EmbeddingExamples)
        for row in range(len(examples)):
            anchor, match, *negatives = (text.ids for text in examples.texts_of(row))
            record = {"anchor": anchor, "positive": match, "negatives": negatives}
            record |= {"score": examples[row]["score"]} if examples.is_scored else {}
            yield ExamplePreview(
                [n for ids in (anchor, match, *negatives) for n in ids], None, 0, record
            )

    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str:
        record = example.record or {}
        texts = [("Anchor", record["anchor"]), ("Match", record["positive"])]
        texts += [("Negative", ids) for ids in record["negatives"]]
        lines = [f"{title}: {tokenizer.decode(ids)}" for title, ids in texts]
        return "\n".join(lines + ([f"Score: {record['score']:g}"] if "score" in record else []))

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        asked = options.max_length or model.usage.get("max_length")
        _, embedder, length = _embedder_for(model.reference, model.config, asked)
        data = DataFiles.at(options.data, options.reading, held_out=True)
        tokenizer = model_files.load_tokenizer(model.reference.tokenizer)
        examples, summary = _read(
            embedder, tokenizer, model.config, length, options, data, options.limit
        )
        say(f"Data: {summary}")
        runner = model.runner(self, examples.highest_id())
        task = Embedding(embedder).fitted(examples, runner)
        assert task.examples is not None
        return model.evaluator(task, task.examples, runner)

    def predict(self, model: LoadedModel, options: PredictOptions, say: Say) -> Iterator[Verdict]:
        _, embedder, length = _embedder_for(
            model.reference, model.config, model.usage.get("max_length")
        )
        tokenizer = model_files.load_tokenizer(model.reference.tokenizer)
        encode, store = _encoder(embedder, tokenizer, length), RecordStore(options.scratch)
        prompt = embedder.prompt_for(*(["query"] if options.query else _DOCUMENT_PROMPTS))
        for line in input_lines(options, options.file, say):
            text, is_cut = encode(line.text.strip(), prompt)
            store.add({"text": text, "input": line.text}, 0, text.ids)
            store.cut_count += is_cut
        if store.cut_count:
            say(f"Cut {counted(store.cut_count, 'text')} short at {length} tokens.")
        runner = model.runner(self, store.highest_id)
        blank = EmbeddingExamples(store, pad_id_for(model.config, {}, tokenizer))
        task = Embedding(embedder).fitted(blank, runner)
        assert task.examples is not None
        examples = replace(task.examples, chunk_size=min(task.examples.chunk_size, len(store)))
        step = ChunkStep(runner, task.embedder, examples, task.longest)
        with refusing(model.resources, "model"):
            step.plan()
        texts = (Text(*store[row]["text"]) for row in range(len(store)))
        for row, vector in enumerate(step.vectors(texts)):
            numbers = [f"{number:.7g}" for number in vector.tolist()]
            record = {"input": store[row]["input"], "embedding": [*map(float, numbers)]}
            yield Verdict(numbers, record)


def _files_of(reference: ModelReference) -> dict[str, bytes]:
    return embedders.files_of(reference.tokenizer) or embedders.files_of(reference.whole)


def _embedder_for(
    reference: ModelReference, config: Any, asked: int | None
) -> tuple[dict[str, bytes], Embedder, int]:
    """The files that say how the model embeds, what they say, and the length to cut texts at."""
    longest = model_files.longest_input(config)
    length = fitted_length(asked, longest, reference.name)
    files = _files_of(reference) or embedders.usual_files(config, length)
    embedder = embedders.embedder_in(files, reference.whole)
    own = embedder.max_length or length
    return files, embedder, asked or min(own, longest or own)


def _encoder(embedder: Embedder, tokenizer: Any, length: int) -> TextEncoder:
    return TextEncoder(tokenizer, length, embedder.is_lower_case, not embedder.includes_prompt)


def _read(
    embedder: Embedder,
    tokenizer: Any,
    config: Any,
    length: int,
    options: CommonOptions,
    data: DataFiles,
    limit: int | None,
) -> tuple[EmbeddingExamples, str]:
    fields = retrieval_rows.fields_of(data, options.suiting(data).columns)
    prompts = (embedder.prompt_for("query"), embedder.prompt_for(*_DOCUMENT_PROMPTS))
    prompts = (embedder.usual_prompt, embedder.usual_prompt) if fields.is_symmetric else prompts
    examples, summary = read_embedding(
        data, fields, _encoder(embedder, tokenizer, length), prompts, limit
    )
    if any(prompts):
        summary += "\n  The model's own prompts go before them: {!r} and {!r}.".format(*prompts)
    return replace(examples, pad_id=pad_id_for(config, {}, tokenizer)), summary


def _loss(embedder: Embedder, precision: str, is_scored: bool, model: Any, batch: Batch) -> Any:
    embeddings = embed(embedder, precision, model, batch)
    if "gradients" not in batch:
        return embedding_losses.loss_of(embeddings, batch["keys"], batch["scores"], is_scored)
    # This has the gradient of the whole batch's loss, and is given its value.
    stand_in = (embeddings * batch["gradients"]).sum()
    return batch["loss"] + (stand_in - stand_in.detach())
