"""The task of a causal language model: to continue a text, or to answer in a conversation."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugfit.data import example_display, token_rows
from snugfit.data.batches import IGNORED, Batch, Dataset
from snugfit.data.causal_examples import CausalExamples
from snugfit.data.chat.options import ChatOptions
from snugfit.data.column_detection import LABELS
from snugfit.data.field_detection import has_answers
from snugfit.data.predict_inputs import Prompt, encode_prompt
from snugfit.data.rows import plain
from snugfit.data.tokenization import RowEncoder
from snugfit.errors import CaptureError
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import end_to_end, model_files, stop_tokens
from snugfit.models.generation.batched import BatchedDecoder
from snugfit.models.generation.causal import CausalDecoder
from snugfit.models.generation.sampling import PROBE, Decoder, DecoderSize
from snugfit.tasks import end_to_end_check
from snugfit.tasks.base import (
    ExamplePreview,
    TaskData,
    TrainingRequest,
    Unpadded,
    in_precision,
)
from snugfit.tasks.language_base import LanguageModelling
from snugfit.tracing.model_call import LossFunction, default_loss


class Generation(LanguageModelling):
    name, model_class, continues_prompt = "generation", "AutoModelForCausalLM", True
    pipeline_tag = "text-generation"
    options = LanguageModelling.options | {
        *("text_field", "pack", "chat_template", "template_option", "omit", "chat"),
    }

    @classmethod
    def suits(cls, config: Any) -> bool:
        return model_files.is_causal(config)

    @classmethod
    def can_train(cls, request: TrainingRequest) -> bool:
        model_files.require_causal(request.reference.whole, request.config)
        return True

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        is_own = isinstance(request.own_task, cls) and cls.suits(request.config)
        return is_own and not _looks_labelled(request)

    def empty_examples(self, max_length: int, scratch: Path | None) -> CausalExamples:
        return CausalExamples(scratch)

    def untrained_tokens(self, model: Any, data: TaskData) -> list[int]:
        special, head = sorted(data.special_tokens), model.get_output_embeddings()
        learned = [token for token in special if token in data.learned_ids]
        if not (learned and head is not None and learned[-1] < len(head.weight)):
            return []
        return stop_tokens.untrained(head.weight, learned, special)

    def unpadded(self, model: Any, data: TaskData, has_weights: bool) -> Unpadded | str | None:
        assert isinstance(data.examples, CausalExamples)
        text = data.examples.tokens[0][0] if has_weights else None
        if reason := end_to_end_check.obstacle(model, text):
            return reason
        lengths = data.examples.tokens.lengths()
        # A token of a long example sees more keys.
        typical = int((lengths**2).sum() // lengths.sum()) if len(lengths) else data.max_length
        shares, tokens = not end_to_end_check.has_dropout(model), data.examples.tokens
        every = (tokens[row] for row in range(len(tokens)) if shares)
        return EndToEnd(shares, token_rows.shared_count(every), typical or 1)

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        return in_precision(precision, _loss)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        """A packed row is shown as its separate examples."""
        assert isinstance(examples, CausalExamples)
        for row in range(len(examples.tokens)):
            ids, labelled = examples.tokens[row]
            labels = [n if mark else IGNORED for n, mark in zip(ids, labelled, strict=True)]
            # Nothing comes before the first token, so it is never predicted.
            yield ExamplePreview(ids, [IGNORED, *labels[1:]], sum(labelled[1:]))

    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str:
        learned = [label != IGNORED for label in example.labels]
        return example_display.marked(tokenizer, example.ids, learned)

    def check_for_inference(self, model: LoadedModel) -> None:
        model_files.require_causal(model.reference.whole, model.config)

    def prompt_encoder(
        self, model: LoadedModel, chat: ChatOptions, tokenizer: Any, as_chat: bool | None
    ) -> Callable[[Prompt], list[int]]:
        longest = model_files.longest_input(model.config) or sys.maxsize
        encoder = RowEncoder(tokenizer, longest, chat.writer(tokenizer))
        trained_with = model.usage.get("template_options", {})
        usual = {name: given for name, given in trained_with.items() if name not in chat.options}

        def encode(prompt: Prompt) -> list[int]:
            talk = replace(prompt.talk, options={**usual, **prompt.talk.options})
            asked = replace(prompt, talk=talk)
            return encode_prompt(asked, encoder, as_chat, model.usage.get("layout"))

        return encode

    def decoder(
        self, model: LoadedModel, opened: Any, tokenizer: Any, size: DecoderSize
    ) -> Decoder:
        return decoder_for(opened, tokenizer, size, model.precision, **model.resources.limits())


def decoder_for(
    model: Any, tokenizer: Any, size: DecoderSize, precision: str, **limits: Any
) -> Decoder:
    probe = tokenizer(PROBE)["input_ids"]
    if not end_to_end_check.obstacle(model, probe):
        # The other decoder says why a model cannot be traced.
        with suppress(CaptureError):
            return BatchedDecoder(model, size, precision, **limits)
    return CausalDecoder(model, size, probe, precision, **limits)


@dataclass(frozen=True)
class EndToEnd:
    """The loss is the model's, unless there is an `own_loss`."""

    shares_prefix: bool
    shared_tokens: int
    typical_length: int
    own_loss: LossFunction | None = None

    def batches(
        self, examples: Dataset, rows: Sequence[int], most_tokens: int, lengths: Sequence[int]
    ) -> list[Batch]:
        assert isinstance(examples, CausalExamples)
        own = examples.examples_in(rows)
        shared = token_rows.shared_count(own) if self.shares_prefix else 0
        divided = token_rows.in_rows(own, most_tokens, shared)
        return [token_rows.batch_of(row, self.shares_prefix, lengths) for row in divided]

    def blank(self, length: int) -> Batch:
        return token_rows.blank(length)

    def loss(self, model: Any, batch: Batch) -> Any:
        if self.own_loss:
            return self.own_loss(model, batch)
        return end_to_end.call(model, batch, end_to_end.within_row(self.typical_length)).loss


def _loss(model: Any, batch: Batch) -> Any:
    # With a cache, transformers takes a packed row for one text.
    caches = "position_ids" in batch or getattr(model.config.get_text_config(), "use_cache", False)
    return default_loss(model, {**batch, "use_cache": False} if caches else batch)


def _looks_labelled(request: TrainingRequest) -> bool:
    options, data = request.options, request.files
    if options.pair_field or options.label_field:
        return True
    if data is None or options.prompt_field or options.answer_field or options.messages_field:
        return False
    names = {*map(plain, data.usual_fields)}
    if has_answers(data.usual_fields) or len(names) < 2:
        return False
    is_table = data.readers[0].kind in ("table", "excel")
    return bool(names & {*LABELS}) if is_table else bool(names & {"label", "labels"})
