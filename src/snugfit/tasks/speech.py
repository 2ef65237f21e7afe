"""The task of writing down what is said in a clip: by Whisper, or by a CTC model like wav2vec2."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers

from snugfit.data import speech_examples
from snugfit.data.batches import COUNTED, Batch, Dataset
from snugfit.data.dataset_files import DataFiles, files_in
from snugfit.data.example_display import CLOSING, OPENING
from snugfit.data.field_detection import filled
from snugfit.data.media import MediaFiles
from snugfit.data.records import RecordStore
from snugfit.data.rows import RowError
from snugfit.data.speech_examples import (
    Clips,
    CtcExamples,
    SpeechExamples,
    Transcripts,
    WhisperExamples,
    speech_splits,
)
from snugfit.device_and_budget import Say, refusing
from snugfit.errors import BudgetError, UsageError
from snugfit.inference.forward_passes import Evaluates, ForwardPasses, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import export, model_files
from snugfit.models.generation.seq2seq import start_token
from snugfit.models.model_files import Source
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.options.model_and_data import CommonOptions
from snugfit.sizes import some
from snugfit.step.eval_step import EvalStep
from snugfit.tasks import held_out, speech_vocabulary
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
from snugfit.tasks.speech_vocabulary import WhisperTokens
from snugfit.tasks.transcribing import CtcTranscriber, Transcriber, WhisperTranscriber
from snugfit.tracing.model_call import LossFunction

_MOST_HELD_OUT, _DETECTED_CLIPS, _LONGEST_CTC_SECONDS, _PLANNED_CTC_SECONDS = 100, 3, 120, 10
_LORA_RATE, _FULL_RATE, _NEW_HEAD_RATE = 5e-4, 1e-5, 3e-3


@dataclass(frozen=True, eq=False)
class SpeechRecognition(Task):
    """This is for Whisper, and makes an instance of a subclass for a CTC model.

    The `tokenizer` and the `tokens` are there once the data has been read.
    """

    language: str | None = None
    tokenizer: Any = field(default=None, repr=False)
    tokens: WhisperTokens | None = None

    name, model_class = "speech-recognition", "AutoModelForSpeechSeq2Seq"
    data_description = "rows with audio and text"
    options = frozenset({"text_field", "language", "media_folder", "fetch_urls", "samples"})
    batch_size, holds_out, evaluation_cost, calibration_limit = 8, True, 2.0, 16
    layout: ClassVar[str] = "whisper"

    @classmethod
    def suits(cls, config: Any) -> bool:
        return _is_whisper(config) or model_files.has_class(config, CtcRecognition.auto_class())

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        return cls.suits(request.config)

    @classmethod
    def of_model(cls, config: Any) -> "SpeechRecognition | None":
        if _is_whisper(config):
            return SpeechRecognition()
        return CtcRecognition() if cls.suits(config) else None

    @classmethod
    def from_usage(cls, usage: Mapping[str, Any]) -> "SpeechRecognition":
        if usage.get("layout") == SpeechRecognition.layout:
            return SpeechRecognition(usage.get("language"))
        return NewCtc(letters=usage["letters"]) if "letters" in usage else CtcRecognition()

    def usage(self) -> dict[str, Any]:
        return {"task": self.name, "layout": self.layout, "language": self.language}

    @classmethod
    def learning_rates(cls, full: bool, width: int | None) -> tuple[float, float | None]:
        return _FULL_RATE if full else _LORA_RATE, None

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        options, source, task = request.options, request.reference.tokenizer, request.own_task
        assert isinstance(task, SpeechRecognition)
        if isinstance(resumed := request.resumed_task, SpeechRecognition):
            task = replace(task, language=resumed.language)
        task = task.for_training(request)
        extractor = _extractor_of(source)
        read = partial(task.examples_in, options, request.config, extractor)
        if options.data is None:
            examples = task.examples_of(RecordStore(), task.clips(options, extractor), extractor)
            return TaskData(task, examples, max_length=task.planned_length(request.config))
        examples, held = held_out.read_both(options, read, say, _MOST_HELD_OUT, speech_splits)
        files = {**export.pack_processor(source), **export.pack_tokenizer(task.tokenizer, source)}
        return TaskData(task, examples, held, max_length=int(examples.lengths().max()), files=files)

    def for_training(self, request: TrainingRequest) -> "SpeechRecognition":
        return self.loaded(request.reference.tokenizer, request.reference.whole, request.options)

    def loaded(
        self, source: Source, whole: Source, options: CommonOptions | None = None
    ) -> "SpeechRecognition":
        tokenizer = model_files.load_tokenizer(source)
        tokens = WhisperTokens.of(whole, tokenizer)
        language = (options and options.language) or self.language
        try:
            tokens.language_token(language or "en")
        except RowError as error:
            raise UsageError(f"--language: {error}") from None
        return replace(self, language=language, tokenizer=tokenizer, tokens=tokens)

    def clips(self, options: CommonOptions, extractor: Any) -> Clips:
        media = MediaFiles(options.scratch, options.media_folder, options.fetch_urls)
        return Clips(media, extractor.sampling_rate, self.longest_seconds(extractor))

    def longest_seconds(self, extractor: Any) -> int:
        return int(extractor.chunk_length)

    def planned_length(self, config: Any) -> int:
        return int(config.max_target_positions) // 4

    def transcripts(self, config: Any) -> Transcripts:
        assert self.tokens
        return self.tokens.transcripts(self.tokenizer, config.max_target_positions)

    def examples_of(self, store: RecordStore, clips: Clips, extractor: Any) -> SpeechExamples:
        assert self.tokens
        language = self.tokens.language_token(self.language) if self.language else None
        return WhisperExamples(store, clips, extractor, self.tokens.opening, language)

    def examples_in(
        self,
        options: CommonOptions,
        config: Any,
        extractor: Any,
        data: DataFiles,
        limit: int | None,
    ) -> tuple[SpeechExamples, str]:
        clips, transcripts = self.clips(options, extractor), self.transcripts(config)
        store, summary = speech_examples.read_speech(
            data, options.text_field, clips, transcripts, limit
        )
        if lacking := [sign for sign, _ in transcripts.unknown.most_common()]:
            summary += (
                f"\n  Warning: the model's vocabulary lacks {some(lacking)}, so they are left out "
                "of the transcripts. Spell them in its letters."
            )
        return self.examples_of(store, clips, extractor), summary

    def started(self, data: TaskData, start: JobStart) -> TaskData:
        """Where neither an option nor the rows name the language, the model hears which it is."""
        examples, held, tokens = data.examples, data.held_out, self.tokens
        if (
            not (isinstance(examples, WhisperExamples) and tokens and tokens.languages)
            or self.language
        ):
            return data
        unnamed = [row for row in range(len(examples)) if not examples[row]["language"]]
        if not unnamed:
            return data
        heard = unnamed[:: -(-len(unnamed) // _DETECTED_CLIPS)]
        language = (
            _language_in(examples, heard, tokens, start.runner) if start.has_weights else "en"
        )
        if start.has_weights:
            start.say(f"  The language seems to be {language!r}. --language names another.")
        examples = replace(examples, language=tokens.languages[language])
        held = (
            replace(held, language=examples.language) if isinstance(held, WhisperExamples) else None
        )
        return replace(
            data, task=replace(self, language=language), examples=examples, held_out=held
        )

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        return in_precision(precision, _loss)

    def peft_caveat(self) -> str:
        return f"With PEFT, open its base as transformers.{self.model_class}, and then add it."

    def forward_passes(self, runner: Runner) -> ForwardPasses:
        return _Passes(self, runner)

    def transcriber(
        self, runner: Runner, examples: Any, most_tokens: int | None = None
    ) -> Transcriber:
        assert self.tokens
        most = min(
            most_tokens or 2 * int(examples.lengths().max()),
            runner.model.config.max_target_positions - 1,
        )
        return WhisperTranscriber(runner, examples, self.tokenizer, self.tokens, most)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, SpeechExamples)
        for row in range(len(examples)):
            prefix = examples.prefix(row) if isinstance(examples, WhisperExamples) else []
            labels, clip = (
                prefix + examples[row]["ids"],
                examples.clips.media.title(examples[row]["clip"]),
            )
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
        examples, summary = task.examples_in(
            options, model.config, extractor, second or first, options.limit
        )
        say(f"Data: {summary}")
        return model.evaluator(task, examples)  # type: ignore[no-any-return]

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

    def length_unlabelled(self, seconds: float) -> int:
        """Room for the tokens before a transcript, and its end."""
        return 4

    def _for_inference(
        self, model: LoadedModel, options: InferenceOptions
    ) -> tuple["SpeechRecognition", Any]:
        source = model.reference.tokenizer
        return self.loaded(source, model.reference.whole, options), _extractor_of(source)


@dataclass(frozen=True, eq=False)
class CtcRecognition(SpeechRecognition):
    model_class, layout, length_unit, eval_unit = "AutoModelForCTC", "ctc", "second", "clip"
    may_split, groups_by_length, evaluation_cost = False, True, 1.0

    def for_training(self, request: TrainingRequest) -> SpeechRecognition:
        options, source = request.options, request.reference.tokenizer
        if model_files.file_of(source, "vocab.json", True) or model_files.file_of(
            source, "tokenizer.json", True
        ):
            return super().for_training(request)
        data = options.data and speech_splits(options.data, options.reading)[0]
        name = data and speech_examples.transcript_field(data, options.text_field)
        texts = (
            str(filled(row).get(name or "", "")) for row in (data.surveyed_rows() if data else ())
        )
        tokenizer = speech_vocabulary.new_ctc_tokenizer(texts)
        return NewCtc(tokenizer=tokenizer, letters=len(tokenizer))

    def loaded(
        self, source: Source, whole: Source, options: CommonOptions | None = None
    ) -> SpeechRecognition:
        if options and options.language:
            raise UsageError("--language is for Whisper, and this is a CTC model. Leave it out.")
        return replace(self, tokenizer=model_files.load_tokenizer(source))

    def longest_seconds(self, extractor: Any) -> int:
        return _LONGEST_CTC_SECONDS

    def planned_length(self, config: Any) -> int:
        return _PLANNED_CTC_SECONDS

    def length_unlabelled(self, seconds: float) -> int:
        return speech_examples.whole_seconds(seconds)

    def transcripts(self, config: Any) -> Transcripts:
        return speech_vocabulary.ctc_transcripts(self.tokenizer)

    def examples_of(self, store: RecordStore, clips: Clips, extractor: Any) -> SpeechExamples:
        return CtcExamples(store, clips, extractor, max(store.token_counts, default=1))

    def config_changes(self) -> dict[str, Any]:
        """Each clip counts alike, and one that is too short for its transcript for nothing."""
        return {"ctc_loss_reduction": "mean", "ctc_zero_infinity": True}

    def frozen_prefixes(self, model: Any) -> tuple[str, ...]:
        """The convolutions that read the samples are left alone, as in the models' own recipes."""
        with suppress(AttributeError):
            # Otherwise it asks for the samples' own gradient.
            model.freeze_feature_encoder()
        return (f"{model.base_model_prefix}.feature_extractor.",)

    def transcriber(
        self, runner: Runner, examples: Any, most_tokens: int | None = None
    ) -> Transcriber:
        return CtcTranscriber(runner, examples, self.tokenizer)


@dataclass(frozen=True, eq=False)
class NewCtc(CtcRecognition):
    """A model that was only pretrained gets a head for so many `letters`, which are the data's."""

    letters: int = 0

    has_head = True

    def usage(self) -> dict[str, Any]:
        return super().usage() | {"letters": self.letters}

    def config_changes(self) -> dict[str, Any]:
        return super().config_changes() | {"vocab_size": self.letters, "pad_token_id": 0}

    @property
    def head_rate_scale(self) -> float:
        return _NEW_HEAD_RATE / _LORA_RATE

    def describe_head(self, data: TaskData) -> str:
        return f", with a new head for the data's {self.letters} letters and marks"

    def peft_caveat(self) -> str:
        return "Plain PEFT lacks its head. `snugfit export --format merged` makes a whole model."


class _Passes(ForwardPasses):
    def evaluator(self, examples: Dataset, batch_tokens: int) -> Evaluates:
        assert isinstance(self.task, SpeechRecognition)
        return self.task.transcriber(self.runner, examples)


def _is_whisper(config: Any) -> bool:
    """Or any model that takes a window of fixed size as it does."""
    has_window = hasattr(config, "max_target_positions") and hasattr(config, "num_mel_bins")
    return has_window and model_files.has_class(config, SpeechRecognition.auto_class())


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


def _language_in(
    examples: WhisperExamples, rows: list[int], tokens: WhisperTokens, runner: Runner
) -> str:
    fn = in_precision(runner.precision, partial(_first_scores, start_token(runner.model)))
    step = EvalStep(runner.model, fn=fn, dynamic=False, **runner.resources.limits())
    names, votes = [*tokens.languages], Counter[str]()
    try:
        for row in rows:
            scores = step(examples.features(examples.samples_of([row])))
            votes[names[int(scores[[*tokens.languages.values()]].argmax())]] += 1
    except BudgetError:
        # Planning the job will name a budget that is enough for all of it.
        return names[0]
    return votes.most_common(1)[0][0]


def _first_scores(start: int, model: Any, batch: Batch) -> Any:
    ids = torch.full((1, 1), start, device=batch["input_features"].device)
    return model(
        input_features=batch["input_features"], decoder_input_ids=ids, use_cache=False
    ).logits[0, 0]


def _loss(model: Any, batch: Batch) -> Any:
    inputs = {name: tensor for name, tensor in batch.items() if name != COUNTED}
    return model(**inputs, **({} if COUNTED in batch else {"use_cache": False})).loss
