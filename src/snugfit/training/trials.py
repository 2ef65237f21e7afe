"""Trying a model: the jobs behind `snugfit eval` and `snugfit predict`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snugfit import system
from snugfit.data.causal_examples import read_examples
from snugfit.data.chat.options import ChatOptions
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import Fields
from snugfit.data.prompts import Prompt, encode_prompt, pieces_of_text, read_prompts, with_system
from snugfit.data.rows import plain
from snugfit.data.seq2seq_examples import source_of
from snugfit.data.tokenization import RowEncoder
from snugfit.devices.interface import Device
from snugfit.devices.registry import device_named
from snugfit.errors import UsageError
from snugfit.models import loading, model_files
from snugfit.models.generation.causal import Generation, Sampling, spare_bytes
from snugfit.models.generation.seq2seq import Decoding
from snugfit.models.model_files import longest_input
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.models.stop_tokens import listed
from snugfit.models.tasks import Task
from snugfit.training.chat_choice import chat_for
from snugfit.training.evaluation import Evaluation, Evaluator, Progress
from snugfit.training.language_data import default_length, no_examples
from snugfit.training.placing import placed, precision_on
from snugfit.training.refusals import refusing
from snugfit.training.settings import Trial, fitted_length
from snugfit.training.streams import Dataset

_BATCH_TOKENS = 1024
_ONE_LABEL = "single_label_classification"


@dataclass(frozen=True)
class Subject:
    """A model that is to be tried. A run's rows are cut, and its precision taken, as it trained."""

    trial: Trial
    reference: ModelReference
    config: Any
    task: Task

    @classmethod
    def of(cls, trial: Trial, say: Callable[[str], None]) -> "Subject":
        trial = placed(trial, say)
        if trial.threads:
            torch.set_num_threads(trial.threads)
        model_files.TRUSTS_REMOTE_CODE.set(trial.trust_remote_code)
        reference = resolve(trial.model, trial.revision, best=trial.best, base=trial.base)
        config = model_files.load_config(reference.whole)
        task = Task.of(config, reference.manifest.usage)
        if task.name == "generation":
            model_files.require_causal(reference.whole, config)
        elif (task.name == "regression" and len(task.labels) > 1) or (
            task.name == "image-classification"
            and (len(task.labels) < 2 or config.problem_type not in (None, _ONE_LABEL))
        ):
            raise UsageError(
                f"{trial.model} gives scores of a kind that the command cannot try. "
                "Use the library from Python."
            )
        trial.require_suits(task.name)
        if reference.manifest.step is not None:
            say(f"Model: step {reference.manifest.step:,} of {trial.model}.")
        asked = trial.precision or reference.manifest.usage.get("precision", "float32")
        trial = replace(trial, precision=precision_on(trial.device, asked, say))
        return cls(trial, reference, config, task)

    @property
    def precision(self) -> str:
        return str(self.trial.precision)

    @property
    def device(self) -> Device:
        return device_named(self.trial.device)

    def max_length(self, asked: int | None) -> int:
        asked = asked or self.reference.manifest.usage.get("max_length")
        return fitted_length(asked, longest_input(self.config), self.trial.model)

    def open(self, highest_id: int) -> Any:
        model = loading.open_reference(self.reference, self.task.auto_class, **self.task.changes())
        loading.require_whole(model, self.reference)
        loading.require_known_ids(model, highest_id, self.trial.model)
        return model.to(self.device.place)

    def evaluator(self, examples: Dataset, batch_tokens: int) -> Evaluator:
        """Planned. Under a budget its batches are half as large."""
        system.trim_heap()
        trial, model = self.trial, self.open(examples.highest_id())
        tokens = batch_tokens if trial.budget is None else batch_tokens // 2
        evaluator = Evaluator(
            model,
            examples,
            self.task,
            self.precision,
            tokens,
            trial.budget,
            trial.scratch,
            host_budget=trial.host_budget,
        )
        lever = "model" if examples.layout == "images" else "--max-length"
        with refusing(trial.budget, lever, self.device):
            evaluator.plan()
            # Later plans make the process larger, and the earlier ones must still fit.
            evaluator.plan()
        return evaluator


def _fields_for(subject: Subject, data: DataFiles) -> Fields:
    """The user's, or else those of the run's that the data has."""
    usage, names = subject.reference.manifest.usage, {*map(plain, data.usual_fields)}
    own = (usage.get(f"{part}_field") for part in vars(Fields()))
    found = (
        name if name and names & {plain(name), plain(name).partition(".")[0]} else None
        for name in own
    )
    return subject.trial.fields or Fields(*found)


def _chat_and_tokenizer(subject: Subject) -> tuple[ChatOptions, Any]:
    chat = chat_for(subject.trial, subject.reference, subject.config)
    return chat, chat.installed_in(model_files.load_tokenizer(subject.reference.tokenizer))


def evaluate(
    subject: Subject,
    path: Path,
    max_length: int | None,
    limit: int | None,
    say: Callable[[str], None],
    progress: Progress,
) -> Evaluation:
    """Of a model that writes text."""
    data, (chat, tokenizer) = (
        DataFiles.at(path, subject.trial.reading, True),
        _chat_and_tokenizer(subject),
    )
    is_set = max_length or subject.reference.manifest.usage.get("max_length")
    length = (
        subject.max_length(max_length)
        if is_set
        else default_length(data, subject.config, tokenizer)
    )
    into = no_examples(subject.task, length, subject.trial.scratch)
    fields = _fields_for(subject, data)
    examples = read_examples(data, tokenizer, length, fields, limit, into=into, chat=chat)
    say(f"Data: {examples.summary(length)}")
    del tokenizer
    return subject.evaluator(examples, _BATCH_TOKENS)(progress)


@dataclass(frozen=True)
class Request:
    """With `chat` None, a prompt is written as the model's training data was."""

    inputs: Sequence[str]
    file: Path | None
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    system: str | None
    chat: bool | None


class Answer:
    """Its text a piece at a time. Afterwards, `is_cut` says whether it ran out of tokens."""

    def __init__(self, tokenizer: Any, prompt: list[int], tokens: Iterator[int], most: int) -> None:
        self._tokenizer, self._prompt, self._tokens, self._most = tokenizer, prompt, tokens, most
        self.token_count = 0

    def __iter__(self) -> Iterator[str]:
        return pieces_of_text(self._tokenizer, self._prompt, self._counted())

    @property
    def is_cut(self) -> bool:
        return self.token_count == self._most

    def _counted(self) -> Iterator[int]:
        for token in self._tokens:
            self.token_count += 1
            yield token


def _encoded(
    subject: Subject, prompts: list[Prompt], chat: ChatOptions, tokenizer: Any, as_chat: bool | None
) -> list[list[int]]:
    if subject.task.name != "generation":
        return [tokenizer(source_of(p.talk.messages), verbose=False).input_ids for p in prompts]
    usage, writer = subject.reference.manifest.usage, chat.writer(tokenizer)
    encoder = RowEncoder(tokenizer, longest_input(subject.config) or sys.maxsize, writer)
    usual = {k: v for k, v in usage.get("template_options", {}).items() if k not in chat.options}
    asked = (replace(p, talk=replace(p.talk, options={**usual, **p.talk.options})) for p in prompts)
    return [encode_prompt(prompt, encoder, as_chat, usage.get("layout")) for prompt in asked]


def predict(
    subject: Subject, request: Request, say: Callable[[str], None]
) -> Iterator[tuple[Prompt, Answer]]:
    """Every prompt is checked, and the budget, before the first answer."""
    trial, longest = subject.trial, longest_input(subject.config)
    prompts = read_prompts(
        request.inputs, request.file, trial.reading, partial(_fields_for, subject), say
    )
    prompts = [with_system(prompt, request.system) for prompt in prompts]
    (chat, tokenizer), is_causal = _chat_and_tokenizer(subject), subject.task.name == "generation"
    encoded = _encoded(subject, prompts, chat, tokenizer, request.chat)
    for prompt, ids in zip(prompts, encoded, strict=True):
        if longest and len(ids) >= longest:
            raise UsageError(
                f"{prompt.place} has {len(ids):,} tokens, and {trial.model} takes {longest:,} with "
                "its answer. Shorten it."
            )
    model = subject.open(max(map(max, encoded)))
    width = max(map(len, encoded))
    tokens = width * is_causal + request.max_new_tokens
    tokens = min(tokens, longest or tokens)
    probe = tokenizer("The river runs past the old mill and on to the sea.")["input_ids"]
    if not trial.is_on_gpu:
        # Each token uses every weight, so reading them is most of its time.
        loading.read_into_memory(model, spare_bytes(trial.budget, subject.device))
    with refusing(trial.budget, "--max-new-tokens", subject.device):
        options = (trial.budget, subject.precision, trial.scratch, trial.host_budget)
        generation = (
            Generation(model, tokens, probe, *options)
            if is_causal
            else Decoding(model, width, tokens, *options)
        )
    stops = {tokenizer.eos_token_id, *chat.stops, *listed(model.generation_config.eos_token_id)}
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if request.seed is None else request.seed)
    for prompt, ids in zip(prompts, encoded, strict=True):
        most = min(request.max_new_tokens, tokens - len(ids) * is_causal)
        made = generation.tokens(ids, most, stops, request.sampling, generator)
        yield prompt, Answer(tokenizer, ids * is_causal, made, most)
