"""What the tasks that write text share: reading their data, evaluating, and answering prompts."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from snugfit.data.batches import Dataset
from snugfit.data.causal_examples import CausalExamples, read_examples
from snugfit.data.chat.options import ChatOptions
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import Fields
from snugfit.data.predict_inputs import Prompt, decode_stream, read_prompts, with_system
from snugfit.data.rows import plain
from snugfit.data.token_store import DiskList, TokenStore
from snugfit.device_and_budget import Say, refusing
from snugfit.errors import UsageError
from snugfit.inference.forward_passes import Evaluates
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import loading, model_files, stop_tokens
from snugfit.models.generation.kv_cache import spare_bytes
from snugfit.models.generation.sampling import Decoder, DecoderSize, Request, Sampling, generate
from snugfit.models.stop_tokens import token_ids
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.sizes import counted
from snugfit.tasks.answer_scoring import evaluator_for
from snugfit.tasks.base import Answered, Task, TaskData, TrainingRequest
from snugfit.tasks.chat_options import chat_for
from snugfit.tasks.language_data import evaluated_length, read_language

_LARGEST_EXPONENT = 709


@dataclass
class Answer:
    """A generated text, which follows the tokens of `context`. `limit` is what set `most`."""

    prompt: str
    tokenizer: Any
    context: list[int]
    tokens: Iterator[int]
    most: int
    limit: str
    count: int = 0
    is_paragraph: bool = True

    def pieces(self) -> Iterator[str]:
        return decode_stream(self.tokenizer, self.context, self._counted())

    def record(self) -> dict[str, Any]:
        record = {"input": self.prompt, "output": "".join(self.pieces())}
        return record | {"tokens": self.count, "cut": self.count == self.most}

    def remark(self) -> str:
        if self.count < self.most:
            return ""
        return f"[Cut short at {counted(self.count, 'token')}, by {self.limit}.]"

    def _counted(self) -> Iterator[int]:
        for token in self.tokens:
            self.count += 1
            yield token


class LanguageModelling(Task):
    """If the task `continues_prompt`, an answer shares the model's context with its prompt."""

    continues_prompt: ClassVar[bool]
    options = frozenset(
        {"prompt_field", "answer_field", "messages_field", "max_length"}
        | {"temperature", "top_k", "system", "generate", "samples"}
    )

    @abstractmethod
    def empty_examples(self, max_length: int, scratch: Path | None) -> CausalExamples: ...

    @abstractmethod
    def prompt_encoder(
        self, model: LoadedModel, chat: ChatOptions, tokenizer: Any, as_chat: bool | None
    ) -> Callable[[Prompt], list[int]]: ...

    @abstractmethod
    def decoder(
        self, model: LoadedModel, opened: Any, tokenizer: Any, size: DecoderSize
    ) -> Decoder: ...

    def usage(self) -> dict[str, Any]:
        """The model's configuration says which of these tasks it is for."""
        return {}

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        return read_language(cls(), request, say)

    def metrics_of_loss(self, loss: float) -> dict[str, float]:
        return {"perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        data = DataFiles.at(options.data, options.reading, held_out=True)
        chat, tokenizer = chat_and_tokenizer(model, options)
        length = evaluated_length(model, options, data, tokenizer)
        into = self.empty_examples(length, options.scratch)
        fields = fields_for(model, options, data)
        examples = read_examples(
            data, tokenizer, length, fields, options.limit, into=into, chat=chat
        )
        say(f"Data: {examples.summary(length)}")
        del tokenizer
        if options.generate and examples.layout == "text":
            raise UsageError(f"{data.path} has no prompts to answer. Leave out --generate.")
        return evaluator_for(self, model, examples, options)

    def predict(self, model: LoadedModel, options: PredictOptions, say: Say) -> Iterator[Answer]:
        sampling, seed = sampling_for(options, say)
        fields = partial(fields_for, model, options)
        prompts = read_prompts(options.inputs, options.file, options.reading, fields, say)
        chat, tokenizer = chat_and_tokenizer(model, options)
        encode = self.prompt_encoder(model, chat, tokenizer, options.chat)
        longest = model_files.longest_input(model.config) or sys.maxsize
        texts, encoded = DiskList(options.reading.scratch), TokenStore(options.reading.scratch)
        for prompt in prompts:
            ids = encode(with_system(prompt, options.system))
            if len(ids) >= longest:
                raise UsageError(
                    f"{prompt.place} has {len(ids):,} tokens, and {model.name} takes {longest:,} "
                    "with its answer. Shorten it."
                )
            texts.add(prompt.text.encode())
            encoded.add(ids, bytes(len(ids)))
        made = self.generated(model, tokenizer, encoded, options.max_new_tokens, sampling, seed)
        for index, (tokens, most) in enumerate(made):
            context = encoded[index][0] if self.continues_prompt else []
            limit = "--max-new-tokens" if most == options.max_new_tokens else "the model's limit"
            yield Answer(texts[index].decode(), tokenizer, context, tokens, most, limit)

    def answers(
        self, model: LoadedModel, examples: Dataset, most_tokens: int
    ) -> Iterator[Answered]:
        tokenizer = model_files.load_tokenizer(model.reference.tokenizer)
        prompts = TokenStore(model.resources.scratch)
        for row in range(len(examples)):
            ids, _ = examples.last_answer(row)  # type: ignore[attr-defined]
            prompts.add(ids, bytes(len(ids)))
        made = self.generated(model, tokenizer, prompts, most_tokens, Sampling(), 0)
        for row, (tokens, _) in enumerate(made):
            parts = (*examples.last_answer(row), [*tokens])  # type: ignore[attr-defined]
            yield Answered(*(tokenizer.decode(ids, skip_special_tokens=True) for ids in parts))

    def planned_decoder(
        self, model: LoadedModel, opened: Any, tokenizer: Any, size: DecoderSize, lever: str
    ) -> Decoder:
        """A refusal names the `lever` as the option to lower."""
        if (resources := model.resources).device.is_host:
            # Each token uses every weight, so reading them is most of its time.
            loading.read_into_memory(opened, spare_bytes(resources.budget, resources.device))
        with refusing(resources, lever):
            return self.decoder(model, opened, tokenizer, size)

    def generated(
        self,
        model: LoadedModel,
        tokenizer: Any,
        prompts: TokenStore,
        most_tokens: int,
        sampling: Sampling,
        seed: int,
    ) -> Iterator[tuple[Iterator[int], int]]:
        """Yields each answer's tokens as they are made, and the most that it may have."""
        opened, width = model.open(self, prompts.highest_id), int(prompts.lengths().max())
        longest = model_files.longest_input(model.config) or sys.maxsize
        tokens = min(width * self.continues_prompt + most_tokens, longest)
        size = DecoderSize(len(prompts), width, tokens)
        decoder = self.planned_decoder(model, opened, tokenizer, size, "--max-new-tokens")

        def request(index: int) -> Request:
            ids, _ = prompts[index]
            return Request(ids, min(most_tokens, tokens - len(ids) * self.continues_prompt))

        requests, stops = map(request, range(len(prompts))), stops_of(model, opened, tokenizer)
        for index, made in enumerate(generate(decoder, requests, stops, sampling, seed)):
            yield made, request(index).most_tokens


def sampling_for(options: PredictOptions, say: Say) -> tuple[Sampling, int]:
    """Also returns the seed."""
    if not options.temperature and (options.top_k or options.top_p < 1):
        say("Warning: --top-k and --top-p have no effect without a --temperature.")
    seed = torch.Generator().seed() if options.seed is None else options.seed
    return Sampling(options.temperature, options.top_k, options.top_p), seed


def stops_of(model: LoadedModel, opened: Any, tokenizer: Any) -> set[int]:
    own = stop_tokens.stops_of(model.reference.whole, model.config)
    configured = token_ids(opened.generation_config.eos_token_id)
    return {tokenizer.eos_token_id, *own, *model.usage.get("stops", ()), *configured}


def fields_for(model: LoadedModel, options: InferenceOptions, data: DataFiles) -> Fields:
    """The fields that the user named, or else those of the run's that the data has."""
    names = {*map(plain, data.usual_fields)}
    own = (model.usage.get(f"{part}_field") for part in vars(Fields()))
    found = (n if n and names & {plain(n), plain(n).partition(".")[0]} else None for n in own)
    return options.fields or Fields(*found)


def chat_and_tokenizer(model: LoadedModel, options: InferenceOptions) -> tuple[ChatOptions, Any]:
    chat = chat_for(options, model.reference, model.config)
    return chat, chat.installed_in(model_files.load_tokenizer(model.reference.tokenizer))
