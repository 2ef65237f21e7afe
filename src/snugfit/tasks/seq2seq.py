"""The task of an encoder-decoder, such as T5: to write a target text for a source text."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from snugfit.data.batches import Dataset
from snugfit.data.chat.options import ChatOptions
from snugfit.data.example_display import CLOSING, OPENING
from snugfit.data.predict_inputs import Prompt
from snugfit.data.seq2seq_examples import Seq2SeqExamples, source_of
from snugfit.errors import CaptureError
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import model_files
from snugfit.models.generation import kv_cache
from snugfit.models.generation.batched_seq2seq import BatchedSeq2SeqDecoder
from snugfit.models.generation.sampling import PROBE, Decoder, DecoderSize
from snugfit.models.generation.seq2seq import Seq2SeqDecoder
from snugfit.tasks.base import ExamplePreview, TrainingRequest
from snugfit.tasks.language_base import LanguageModelling

# T5 was trained with Adafactor, which leaves large weights.
_LORA_RATE, _FULL_RATE = 1e-3, 1e-4


class Seq2Seq(LanguageModelling):
    name, model_class, batch_size = "sequence-to-sequence", "AutoModelForSeq2SeqLM", 8
    continues_prompt = False

    @classmethod
    def suits(cls, config: Any) -> bool:
        return bool(config.is_encoder_decoder) and model_files.has_class(config, cls.auto_class())

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        return cls.suits(request.config)

    @classmethod
    def of_model(cls, config: Any) -> Self | None:
        """A model that was saved as a classifier, such as BART for MNLI, is not for this task."""
        classifies = any(
            name.endswith("SequenceClassification") for name in config.architectures or ()
        )
        return cls() if cls.suits(config) and not classifies else None

    @classmethod
    def learning_rates(cls, full: bool, width: int | None) -> tuple[float, float | None]:
        return _FULL_RATE if full else _LORA_RATE, None

    def empty_examples(self, max_length: int, scratch: Path | None) -> Seq2SeqExamples:
        return Seq2SeqExamples(max_length, scratch)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, Seq2SeqExamples)
        for source, target in map(examples.parts, range(len(examples))):
            yield ExamplePreview(source, target, len(target))

    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str:
        source, target = tokenizer.decode(example.ids), tokenizer.decode(example.labels)
        return f"{source}\n{OPENING}{target}{CLOSING}"

    def prompt_encoder(
        self, model: LoadedModel, chat: ChatOptions, tokenizer: Any, as_chat: bool | None
    ) -> Callable[[Prompt], list[int]]:
        return lambda prompt: tokenizer(source_of(prompt.talk.messages), verbose=False).input_ids

    def decoder(
        self, model: LoadedModel, opened: Any, tokenizer: Any, size: DecoderSize
    ) -> Decoder:
        probe, limits = tokenizer(PROBE)["input_ids"], model.resources.limits()
        try:
            return BatchedSeq2SeqDecoder(opened, size, probe, model.precision, **limits)
        except CaptureError as error:
            kv_cache.warn_of_none(kv_cache.reason_of(error))
        return Seq2SeqDecoder(opened, size.width, size.tokens, model.precision, **limits)
