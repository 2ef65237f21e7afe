"""A job made ready: its model, its data and the batches of each update."""

import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.data import batches
from snugfit.data.batches import Batch, Order
from snugfit.data.examples import Examples, read_examples
from snugfit.errors import UsageError
from snugfit.models import loading, sources
from snugfit.models.adapters import add_lora
from snugfit.models.sources import Source
from snugfit.runtime import system
from snugfit.sizes import MIB
from snugfit.tracing.tracer import LossFunction, default_loss
from snugfit.training.settings import Settings

LOADING_MARGIN_BYTES = 16 * MIB

_AUTO_CLASS = transformers.AutoModelForCausalLM


@dataclass
class Job:
    """`settings` has every default filled in. Batches are padded to one of `lengths`.

    A tokenizer takes many times the memory of its files, so only those are kept, compressed.
    `absent_bytes` is what an adapter would take that has been given no numbers.
    """

    settings: Settings
    steps: int
    model: Any
    tokenizer_files: dict[Path, bytes]
    examples: Examples
    order: Order
    lengths: list[int]
    absent_bytes: int

    @property
    def batch_size(self) -> int:
        return self.order.batch_size

    def weighted_batches(self, update: list[list[int]]) -> list[tuple[Batch, float]]:
        """An update's batches, weighted so that its gradient is that of them all joined."""
        made = (
            batches.make_batch(self.examples, rows, self.batch_size, self.lengths)
            for rows in update
        )
        return batches.weighted(list(made))

    def token_count(self, update: list[list[int]]) -> int:
        return sum(len(self.examples[row][0]) for rows in update for row in rows)

    def save(self, folder: str) -> None:
        # PEFT would otherwise ask the hub whether the vocabulary has changed. It never has.
        options = {} if self.settings.full else {"save_embedding_layers": False}
        try:
            self.model.save_pretrained(folder, **options)
        except OSError:
            raise
        except Exception as error:
            # safetensors reports a full disk with an error of its own.
            raise OSError(str(error)) from error
        for path, packed in self.tokenizer_files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(zlib.decompress(packed))

    def without_weights(self, config: Any) -> Any:
        """The job's model for another configuration, which can only be planned."""
        model = loading.without_weights(Source(self.settings.model), config, _AUTO_CLASS)
        return _made_trainable(model, self.settings, filled=False)

    def trained_bytes(self) -> int:
        return sum(p.nbytes for p in self.model.parameters() if p.requires_grad)


def _bfloat16_loss(model: Any, batch: Batch) -> Any:
    with torch.autocast("cpu", torch.bfloat16):
        return model(**batch).loss


def loss_function(settings: Settings) -> LossFunction:
    return _bfloat16_loss if settings.precision == "bfloat16" else default_loss


def prepare(settings: Settings, say: Callable[[str], None], fetch: bool = True) -> Job:
    """Everything that can be wrong with the data is found before any weight is fetched.

    Unless `fetch`, the job can only be planned: no weight is fetched, and no adapter is filled.
    """
    if settings.threads:
        torch.set_num_threads(settings.threads)
    # An adapter names its base, and must find it from any directory.
    name = str(Path(settings.model).resolve()) if Path(settings.model).is_dir() else settings.model
    source = Source(name, settings.revision)
    config = sources.load_config(source)
    sources.require_causal(source, config)
    settings = settings.for_model(
        getattr(config.get_text_config(), "max_position_embeddings", None)
    )
    max_length = settings.max_length
    assert max_length
    examples, tokenizer_files = _read_data(settings, source, max_length, say)
    system.trim_heap()
    count = len(examples) or settings.batch_size
    order = Order(count, min(settings.batch_size, count), settings.accumulate, settings.seed)
    settings = settings.for_data(order.steps_per_epoch)
    assert settings.steps
    lengths = [max_length]
    if examples:
        lengths = batches.choose_lengths(examples, order, settings.steps, max_length)

    model = _open_model(settings, source, config, fetch)
    words = model.get_input_embeddings().weight.shape[0]
    if examples and (highest := examples.highest_id()) >= words:
        raise UsageError(
            f"The tokenizer of {settings.model} gives the id {highest}, but the model knows only "
            f"{words} tokens. Use the tokenizer that the model was trained with."
        )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    method = "in full" if settings.full else f"with LoRA of rank {settings.lora}"
    say(
        f"Model: {settings.model} {method}, in {settings.precision}. Training "
        f"{sum(p.numel() for p in trained):,} of {sum(p.numel() for p in model.parameters()):,} "
        "parameters."
    )
    absent_bytes = 0 if fetch or settings.full else sum(p.nbytes for p in trained)
    return Job(
        settings, settings.steps, model, tokenizer_files, examples, order, lengths, absent_bytes
    )


def _read_data(
    settings: Settings, source: Source, max_length: int, say: Callable[[str], None]
) -> tuple[Examples, dict[Path, bytes]]:
    if settings.data is None:
        return Examples(), {}
    tokenizer = sources.load_tokenizer(source)
    examples = read_examples(
        settings.data, tokenizer, max_length, settings.prompt_field, settings.answer_field
    )
    say(f"Data: {examples.summary(max_length)}")
    with sources.opening(source, "tokenizer"), tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return examples, {p.relative_to(folder): zlib.compress(p.read_bytes(), 1) for p in paths}


def _open_model(settings: Settings, source: Source, config: Any, fetch: bool) -> Any:
    model = loading.open_model(source, config, _AUTO_CLASS, fetch=fetch)
    if missing := loading.new_parameters(model):
        raise UsageError(
            f"{source.name} lacks {len(missing)} of a causal language model's weights, such as "
            f"{missing[0]}. Use a checkpoint that has them all."
        )
    return _made_trainable(model, settings, filled=fetch)


def _made_trainable(model: Any, settings: Settings, filled: bool) -> Any:
    model.requires_grad_(settings.full).train()
    torch.manual_seed(settings.seed)
    if not (settings.lora and settings.lora_alpha):
        return model
    options = (settings.lora, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)
    return add_lora(model, *options, filled=filled)
