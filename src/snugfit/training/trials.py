"""Trying a model: the jobs behind `snugfit eval` and `snugfit predict`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.data import files
from snugfit.data.examples import read_examples
from snugfit.data.layouts import plain
from snugfit.data.prompts import Prompt, encode_prompt, pieces_of_text, read_prompts
from snugfit.errors import UsageError
from snugfit.models import loading, sources
from snugfit.models.generation import Generation, Sampling, spare_bytes
from snugfit.models.references import Reference, resolve
from snugfit.models.sources import longest_input
from snugfit.runtime import system
from snugfit.training.evaluation import Evaluation, Evaluator, Progress
from snugfit.training.job import LOSS_FUNCTIONS
from snugfit.training.refusals import refusing
from snugfit.training.settings import MAX_LENGTH, Trial, fitted_length

_BATCH_TOKENS = 1024


def _resolve(trial: Trial, say: Callable[[str], None]) -> tuple[Reference, Any]:
    if trial.threads:
        torch.set_num_threads(trial.threads)
    reference = resolve(trial.model, trial.revision, best=trial.best, base=trial.base)
    config = sources.load_config(reference.whole)
    sources.require_causal(reference.whole, config)
    if reference.seal.step is not None:
        say(f"Model: step {reference.seal.step:,} of {trial.model}.")
    return reference, config


def _if_in(path: Path, field: str | None) -> str | None:
    """A run's field applies to a file that has it."""
    if field is None or not files.is_jsonl(path):
        return None
    with closing(files.records(path)) as rows:
        return field if plain(field) in map(plain, next(rows, (0, {}))[1]) else None


def _open(reference: Reference) -> Any:
    model = loading.open_reference(reference, transformers.AutoModelForCausalLM)
    loading.require_whole(model, reference)
    return model


def evaluate(
    trial: Trial,
    data: Path,
    max_length: int | None,
    limit: int | None,
    fields: tuple[str | None, str | None],
    say: Callable[[str], None],
    progress: Progress,
) -> Evaluation:
    """A run's rows are cut, and its precision is taken, as in its training."""
    reference, config = _resolve(trial, say)
    usage = reference.seal.usage
    max_length = fitted_length(
        max_length or usage.get("max_length"), longest_input(config), trial.model
    )
    if not any(fields):
        fields = _if_in(data, usage.get("prompt_field")), _if_in(data, usage.get("answer_field"))
    tokenizer = sources.load_tokenizer(reference.tokenizer)
    examples = read_examples(data, tokenizer, max_length, *fields, limit=limit)
    say(f"Data: {examples.summary(max_length)}")
    del tokenizer
    system.trim_heap()
    model = _open(reference)
    loading.require_known_ids(model, examples.highest_id(), trial.model)
    loss_fn = LOSS_FUNCTIONS[trial.precision or usage.get("precision", "float32")]
    tokens = _BATCH_TOKENS if trial.budget is None else MAX_LENGTH
    evaluator = Evaluator(model, examples, loss_fn, tokens, trial.budget, trial.scratch)
    with refusing(trial.budget, "--max-length"):
        evaluator.plan()
        # Later plans make the process larger, and the earlier ones must still fit.
        evaluator.plan()
    return evaluator(progress)


@dataclass(frozen=True)
class Request:
    """With `chat` None, a prompt is written as the model's training data was."""

    inputs: Sequence[str]
    file: Path | None
    prompt_field: str | None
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


def predict(
    trial: Trial, request: Request, say: Callable[[str], None]
) -> Iterator[tuple[Prompt, Answer]]:
    """Every prompt is checked, and the budget, before the first answer."""
    reference, config = _resolve(trial, say)
    usage, longest = reference.seal.usage, longest_input(config)
    prompts = read_prompts(
        request.inputs,
        request.file,
        lambda path: request.prompt_field or _if_in(path, usage.get("prompt_field")),
    )
    tokenizer = sources.load_tokenizer(reference.tokenizer)
    encoded = [
        encode_prompt(prompt, tokenizer, request.system, request.chat, usage.get("layout"))
        for prompt in prompts
    ]
    for prompt, ids in zip(prompts, encoded, strict=True):
        if longest and len(ids) >= longest:
            raise UsageError(
                f"{prompt.place} has {len(ids):,} tokens, and {trial.model} takes {longest:,} with "
                "its answer. Shorten it."
            )
    model = _open(reference)
    loading.require_known_ids(model, max(map(max, encoded)), trial.model)
    tokens = max(map(len, encoded)) + request.max_new_tokens
    tokens = min(tokens, longest or tokens)
    probe = tokenizer("The river runs past the old mill and on to the sea.")["input_ids"]
    bfloat16 = (trial.precision or usage.get("precision")) == "bfloat16"
    # Each token uses every weight, so reading them is most of its time.
    loading.read_into_memory(model, spare_bytes(trial.budget))
    with refusing(trial.budget, "--max-new-tokens"):
        generation = Generation(model, tokens, probe, trial.budget, bfloat16, trial.scratch)
    ends = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if request.seed is None else request.seed)
    for prompt, ids in zip(prompts, encoded, strict=True):
        most = min(request.max_new_tokens, tokens - len(ids))
        made = generation.tokens(ids, most, stops, request.sampling, generator)
        yield prompt, Answer(tokenizer, ids, made, most)
