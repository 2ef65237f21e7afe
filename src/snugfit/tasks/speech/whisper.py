"""Whisper writes a transcript token by token, after tokens for its language and its task."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from snugfit.data.batches import Batch
from snugfit.data.records import RecordStore
from snugfit.data.rows import RowError
from snugfit.data.speech_examples import Clips, SpeechExamples, Transcripts, WhisperExamples
from snugfit.device_and_budget import Say
from snugfit.errors import BudgetError, UsageError
from snugfit.inference.forward_passes import Runner
from snugfit.models import model_files
from snugfit.models.generation.seq2seq import start_token
from snugfit.models.model_files import Source
from snugfit.options.model_and_data import CommonOptions
from snugfit.step.eval_step import EvalStep
from snugfit.tasks.base import in_precision
from snugfit.tasks.speech.base import SpeechTask
from snugfit.tasks.speech.transcribing import Transcriber, WhisperTranscriber
from snugfit.tasks.speech.vocabulary import WhisperTokens

_DETECTED_CLIPS = 3


@dataclass(frozen=True, eq=False)
class WhisperRecognition(SpeechTask):
    """The `tokens` are there once the data has been read."""

    tokens: WhisperTokens | None = None

    model_class, layout, evaluation_cost = "AutoModelForSpeechSeq2Seq", "whisper", 2.0

    @classmethod
    def suits(cls, config: Any) -> bool:
        """Any model will do that takes a window of fixed size, as Whisper does."""
        has_window = hasattr(config, "max_target_positions") and hasattr(config, "num_mel_bins")
        return has_window and model_files.has_class(config, cls.auto_class())

    def loaded(self, source: Source, whole: Source, options: CommonOptions) -> SpeechTask:
        tokenizer = model_files.load_tokenizer(source)
        tokens = WhisperTokens.of(whole, tokenizer)
        language = options.language or self.language
        try:
            tokens.language_token(language or "en")
        except RowError as error:
            raise UsageError(f"--language: {error}") from None
        return replace(self, language=language, tokenizer=tokenizer, tokens=tokens)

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

    def with_language(
        self, examples: SpeechExamples, runner: Runner | None, say: Say
    ) -> tuple[SpeechTask, SpeechExamples]:
        assert isinstance(examples, WhisperExamples)
        if self.language or not (self.tokens and self.tokens.languages):
            return self, examples
        unnamed = [row for row in range(len(examples)) if not examples[row]["language"]]
        if not unnamed:
            return self, examples
        language, heard = "en", unnamed[:: -(-len(unnamed) // _DETECTED_CLIPS)]
        if runner:
            language = _language_in(examples, heard, self.tokens, runner)
            say(f"  The language seems to be {language!r}. --language names another.")
        token = self.tokens.languages[language]
        return replace(self, language=language), replace(examples, language=token)

    def transcriber(
        self, runner: Runner, examples: Any, most_tokens: int | None = None
    ) -> Transcriber:
        assert self.tokens
        most = min(
            most_tokens or 2 * int(examples.lengths().max()),
            runner.model.config.max_target_positions - 1,
        )
        return WhisperTranscriber(runner, examples, self.tokenizer, self.tokens, most)

    def length_unlabelled(self, seconds: float) -> int:
        """Room for the tokens before a transcript, and its end."""
        return 4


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
