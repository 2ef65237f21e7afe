"""What the two kinds of speech model share: their data, evaluation and prediction."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import transformers

from snugfit.data import speech_examples
from snugfit.data.batches import COUNTED, Batch, Dataset
from snugfit.data.dataset_files import DataFiles, files_in
from snugfit.data.example_display import CLOSING, OPENING
from snugfit.data.media import MediaFiles
from snugfit.data.records import RecordStore
from snugfit.data.rows import RowError
from snugfit.data.speech_examples import (
    Clips,
    SpeechExamples,
    Transcripts,
    WhisperExamples,
    speech_splits,
)
from snugfit.device_and_budget import Say, refusing
from snugfit.errors import UsageError
from snugfit.inference.forward_passes import Evaluates, ForwardPasses, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import export, model_files
from snugfit.models.model_files import Source
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.options.model_and_data import CommonOptions
from snugfit.sizes import some
from snugfit.tasks import held_out
from snugfit.tasks.base import (
    Answered,
    ExamplePreview,
    JobStart,
    Task,
    TaskData,
    TrainingRequest,
    in_precision,
)
from snugfit.tasks.classifier import Verdict
from snugfit.tasks.classifier_inputs import input_lines
from snugfit.tasks.speech.transcribing import Transcriber
from snugfit.tracing.model_call import LossFunction

LORA_RATE, _FULL_RATE, _MOST_HELD_OUT = 5e-4, 1e-5, 100


@dataclass(frozen=True, eq=False)
class SpeechTask(Task):
    """The `tokenizer` is there once the data has been read."""

    language: str | None = None
    tokenizer: Any = field(default=None, repr=False)

    name, data_description = "speech-recognition", "rows with audio and text"
    pipeline_tag = "automatic-speech-recognition"
    options = frozenset({"text_field", "language", "media_folder", "fetch_urls", "samples"})
    batch_size, examples_at_once, holds_out, calibration_limit = 8, 2, True, 16
    layout: ClassVar[str]

    @abstractmethod
    def loaded(self, source: Source, whole: Source, options: CommonOptions) -> "SpeechTask":
        """The task with the model's tokenizer."""

    @abstractmethod
    def longest_seconds(self, extractor: Any) -> int: ...

    @abstractmethod
    def planned_length(self, config: Any) -> int:
        """The length of an example in a job with no data."""

    @abstractmethod
    def length_unlabelled(self, seconds: float) -> int:
        """The length of an example that has no transcript."""

    @abstractmethod
    def transcripts(self, config: Any) -> Transcripts: ...

    @abstractmethod
    def examples_of(self, store: RecordStore, clips: Clips, extractor: Any) -> SpeechExamples: ...

    @abstractmethod
    def transcriber(
        self, runner: Runner, examples: Any, most_tokens: int | None = None
    ) -> Transcriber: ...

    def usage(self) -> dict[str, Any]:
        return {"task": self.name, "layout": self.layout, "language": self.language}

    @classmethod
    def learning_rates(cls, full: bool, width: int | None) -> tuple[float, float | None]:
        return _FULL_RATE if full else LORA_RATE, None

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        options, source, task = request.options, request.reference.tokenizer, request.own_task
        assert isinstance(task, SpeechTask)
        if isinstance(resumed := request.resumed_task, SpeechTask):
            task = replace(task, language=resumed.language)
        task = task.for_training(request)
        extractor = _extractor_of(source)
        clips = task.clips(options, extractor)
        read = partial(task.examples_in, options, request.config, extractor, clips)
        if options.data is None:
            examples = task.examples_of(RecordStore(), clips, extractor)
            return TaskData(task, examples, max_length=task.planned_length(request.config))
        examples, held = held_out.read_both(options, read, say, _MOST_HELD_OUT, speech_splits)
        files = {**export.pack_processor(source), **export.pack_preprocessor(extractor)}
        files |= export.pack_tokenizer(task.tokenizer, source)
        return TaskData(task, examples, held, max_length=int(examples.lengths().max()), files=files)

    def for_training(self, request: TrainingRequest) -> "SpeechTask":
        return self.loaded(request.reference.tokenizer, request.reference.whole, request.options)

    def clips(self, options: CommonOptions, extractor: Any) -> Clips:
        media = MediaFiles(options.scratch, options.media_folder, options.fetch_urls)
        return Clips(media, extractor.sampling_rate, self.longest_seconds(extractor))

    def examples_in(
        self,
        options: CommonOptions,
        config: Any,
        extractor: Any,
        clips: Clips,
        data: DataFiles,
        limit: int | None,
    ) -> tuple[SpeechExamples, str]:
        transcripts, name = self.transcripts(config), options.suiting(data).text_field
        store, summary = speech_examples.read_speech(data, name, clips, transcripts, limit)
        if lacking := [sign for sign, _ in transcripts.unknown.most_common()]:
            summary += (
                f"\n  Warning: the model's vocabulary lacks {some(lacking)}, so they are left out "
                "of the transcripts. Spell them in its letters."
            )
        return self.examples_of(store, clips, extractor), summary

    def with_language(
        self, examples: SpeechExamples, runner: Runner | None, say: Say
    ) -> tuple["SpeechTask", SpeechExamples]:
        """Where the model needs a language and nothing names it, the model hears which it is.

        With no `runner`, the job is only planned.
        """
        return self, examples

    def started(self, data: TaskData, start: JobStart) -> TaskData:
        examples, held = data.examples, data.held_out
        assert isinstance(examples, SpeechExamples)
        runner = start.runner if start.has_weights else None
        task, examples = self.with_language(examples, runner, start.say)
        if isinstance(held, WhisperExamples) and isinstance(examples, WhisperExamples):
            held = replace(held, language=examples.language)
        return replace(data, task=task, examples=examples, held_out=held)

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        return in_precision(precision, _loss)

    def peft_caveat(self) -> str:
        return f"With PEFT, open its base as transformers.{self.model_class}, and then add it."

    def forward_passes(self, runner: Runner) -> ForwardPasses:
        return _SpeechPasses(self, runner)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, SpeechExamples)
        for row in range(len(examples)):
            prefix = examples.prefix(row) if isinstance(examples, WhisperExamples) else []
            labels = prefix + examples[row]["ids"]
            clip = examples.clips.media.title(examples[row]["clip"])
            yield ExamplePreview([], labels, len(labels), {"clip": clip, "labels": labels})

    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str:
        said = self.tokenizer.decode(example.labels, group_tokens=False)
        return f"The clip {(example.record or {})['clip']}\n{OPENING}{said}{CLOSING}"

    def answers(self, model: LoadedModel, examples: Any, most_tokens: int) -> Iterator[Answered]:
        transcriber = self.transcriber(model.runner(self, 0), examples)
        transcriber.plan()
        for row, (_, _, heard) in enumerate(transcriber.transcribed(range(len(examples)))):
            yield Answered(
                examples.clips.media.title(examples[row]["clip"]), examples[row]["text"], heard
            )

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        task, extractor = self._for_inference(model, options)
        first, second = speech_splits(options.data, options.reading)
        clips = task.clips(options, extractor)
        examples, summary = task.examples_in(
            options, model.config, extractor, clips, second or first, options.limit
        )
        say(f"Data: {summary}")
        runner = model.runner(task, 0)
        return model.evaluator(*task.with_language(examples, runner, say), runner)

    def predict(self, model: LoadedModel, options: PredictOptions, say: Say) -> Iterator[Verdict]:
        task, extractor = self._for_inference(model, options)
        clips, store = task.clips(options, extractor), RecordStore(options.scratch)
        for line in input_lines(options, options.file, say):
            for name, is_found in _clips_at(line.text):
                try:
                    number, key, seconds = clips.add(name, Path())
                except RowError as error:
                    raise UsageError(f"{line.place}: {error}") from None
                record = {"clip": number, "name": name, "is_found": is_found, "language": None}
                length = task.length_unlabelled(seconds)
                store.add(
                    record | {"ids": [task.tokenizer.eos_token_id or 0]}, key, [0], length=length
                )
        transcriber = task.transcriber(
            model.runner(task, 0),
            task.examples_of(store, clips, extractor),
            options.max_new_tokens + 3,
        )
        with refusing(model.resources, "model"):
            transcriber.plan()
        for row, (_, _, heard) in enumerate(transcriber.transcribed(range(len(store)))):
            name = store[row]["name"]
            yield Verdict(
                [heard, name] if store[row]["is_found"] else [heard],
                {"input": name, "output": heard},
            )

    def _for_inference(
        self, model: LoadedModel, options: InferenceOptions
    ) -> tuple["SpeechTask", Any]:
        source = model.reference.tokenizer
        return self.loaded(source, model.reference.whole, options), _extractor_of(source)


class _SpeechPasses(ForwardPasses):
    def evaluator(self, examples: Dataset, batch_tokens: int) -> Evaluates:
        assert isinstance(self.task, SpeechTask)
        return self.task.transcriber(self.runner, examples)


def _extractor_of(source: Source) -> Any:
    with model_files.opening(source, "feature extractor"):
        return transformers.AutoFeatureExtractor.from_pretrained(source.name, **source.options)


def _clips_at(name: str) -> Iterator[tuple[str, bool]]:
    """Yields each clip's name, and whether it was found in a folder."""
    if not os.path.isdir(name):  # noqa: PTH112
        yield name, False
        return
    found = [str(p) for p in files_in(Path(name)) if p.suffix.lower() in speech_examples.SUFFIXES]
    if not found:
        raise UsageError(f"There is no clip in {name}. Check the path.")
    yield from ((path, True) for path in found)


def _loss(model: Any, batch: Batch) -> Any:
    inputs = {name: tensor for name, tensor in batch.items() if name != COUNTED}
    return model(**inputs, **({} if COUNTED in batch else {"use_cache": False})).loss
