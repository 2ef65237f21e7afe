"""A CTC model, such as wav2vec2, gives a letter or a blank for each moment of a clip."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from snugfit.data import speech_examples
from snugfit.data.field_detection import filled
from snugfit.data.records import RecordStore
from snugfit.data.speech_examples import (
    Clips,
    CtcExamples,
    SpeechExamples,
    Transcripts,
    speech_splits,
)
from snugfit.errors import UsageError
from snugfit.inference.forward_passes import Runner
from snugfit.models import model_files
from snugfit.models.model_files import Source
from snugfit.options.model_and_data import CommonOptions
from snugfit.tasks.base import TaskData, TrainingRequest
from snugfit.tasks.speech import vocabulary
from snugfit.tasks.speech.base import LORA_RATE, SpeechTask
from snugfit.tasks.speech.transcribing import CtcTranscriber, Transcriber

_LONGEST_SECONDS, _PLANNED_SECONDS, _NEW_HEAD_RATE = 120, 10, 3e-3


@dataclass(frozen=True, eq=False)
class CtcRecognition(SpeechTask):
    model_class, layout, length_unit, eval_unit = "AutoModelForCTC", "ctc", "second", "clip"
    may_split, groups_by_length = False, True

    @classmethod
    def suits(cls, config: Any) -> bool:
        return model_files.has_class(config, cls.auto_class())

    def for_training(self, request: TrainingRequest) -> SpeechTask:
        options, source = request.options, request.reference.tokenizer
        if any(
            model_files.file_of(source, n, fetch=True) for n in ("vocab.json", "tokenizer.json")
        ):
            return super().for_training(request)
        texts = (
            str(filled(row).get(name, ""))
            for data, _ in (speech_splits(path, options.reading) for path in options.sources)
            for name in [speech_examples.transcript_field(data, options.suiting(data).text_field)]
            for row in data.surveyed_rows()
        )
        tokenizer = vocabulary.new_ctc_tokenizer(texts)
        return NewCtc(tokenizer=tokenizer, letters=len(tokenizer))

    def loaded(self, source: Source, whole: Source, options: CommonOptions) -> SpeechTask:
        if options.language:
            raise UsageError("--language is for Whisper, and this is a CTC model. Leave it out.")
        return replace(self, tokenizer=model_files.load_tokenizer(source))

    def longest_seconds(self, extractor: Any) -> int:
        return _LONGEST_SECONDS

    def planned_length(self, config: Any) -> int:
        return _PLANNED_SECONDS

    def length_unlabelled(self, seconds: float) -> int:
        return speech_examples.whole_seconds(seconds)

    def transcripts(self, config: Any) -> Transcripts:
        return vocabulary.ctc_transcripts(self.tokenizer)

    def examples_of(self, store: RecordStore, clips: Clips, extractor: Any) -> SpeechExamples:
        return CtcExamples(store, clips, extractor, max(store.token_counts, default=1))

    def config_changes(self) -> dict[str, Any]:
        """Each clip counts alike, and one that is too short for its transcript for nothing."""
        return {"ctc_loss_reduction": "mean", "ctc_zero_infinity": True}

    def frozen_modules(self, model: Any) -> tuple[str, ...]:
        """The convolutions that read the samples are left alone, as in the models' own recipes."""
        with suppress(AttributeError):
            # Otherwise it asks for the samples' own gradient.
            model.freeze_feature_encoder()
        return (f"{model.base_model_prefix}.feature_extractor",)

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
        return _NEW_HEAD_RATE / LORA_RATE

    def describe_head(self, data: TaskData) -> str:
        return f", with a new head for the data's {self.letters} letters and marks"

    def peft_caveat(self) -> str:
        return "Plain PEFT lacks its head. `snugfit export --format merged` makes a whole model."
