"""A job made ready: its model, its data and the batches of each update."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snugfit.data import batches
from snugfit.data.batches import Order
from snugfit.data.examples import Examples, read_examples
from snugfit.errors import UsageError
from snugfit.models import loading
from snugfit.models.adapters import add_lora
from snugfit.training.settings import Settings

Batch = dict[str, torch.Tensor]


@dataclass
class Job:
    """`settings` has every default filled in. Batches are padded to one of `lengths`."""

    settings: Settings
    steps: int
    model: Any
    tokenizer: Any
    examples: Examples
    order: Order
    lengths: list[int]

    def batch(self, rows: list[int], lengths: list[int] | None = None) -> Batch:
        size = self.order.batch_size
        return batches.make_batch(self.examples, rows, size, lengths or self.lengths)

    def weighted_batches(self, update: list[list[int]]) -> list[tuple[Batch, float]]:
        """An update's batches, weighted so that its gradient is that of them all joined."""
        made = [self.batch(rows) for rows in update]
        counts = [batches.label_count(batch) for batch in made]
        return [(batch, count / sum(counts)) for batch, count in zip(made, counts, strict=True)]

    def token_count(self, update: list[list[int]]) -> int:
        return sum(len(self.examples[row][0]) for rows in update for row in rows)

    def save(self, folder: str) -> None:
        # PEFT would otherwise ask the hub whether the vocabulary has changed. It never has.
        options = {} if self.settings.full else {"save_embedding_layers": False}
        try:
            self.model.save_pretrained(folder, **options)
            self.tokenizer.save_pretrained(folder)
        except OSError:
            raise
        except Exception as error:
            # safetensors and tokenizers report a full disk with errors of their own.
            raise OSError(str(error)) from error

    def trained_bytes(self) -> int:
        return sum(p.nbytes for p in self.model.parameters() if p.requires_grad)


def prepare(settings: Settings, say: Callable[[str], None]) -> Job:
    """Everything that can be wrong with the data is found before any weight is fetched."""
    # An adapter names its base, and must find it from any directory.
    name = str(Path(settings.model).resolve()) if Path(settings.model).is_dir() else settings.model
    source = loading.Source(name, settings.revision)
    config = loading.load_config(source)
    settings = settings.for_model(
        getattr(config.get_text_config(), "max_position_embeddings", None)
    )
    max_length = settings.max_length
    assert max_length
    tokenizer = loading.load_tokenizer(source)
    examples = read_examples(
        settings.data, tokenizer, max_length, settings.prompt_field, settings.answer_field
    )
    say(f"Data: {examples.summary(max_length)}")
    order = Order(
        len(examples), min(settings.batch_size, len(examples)), settings.accumulate, settings.seed
    )
    settings = settings.for_data(order.steps_per_epoch)
    assert settings.steps
    lengths = batches.choose_lengths(examples, order, settings.steps, max_length)

    model = loading.load_model(source, config, frozen=not settings.full)
    words, highest = model.get_input_embeddings().weight.shape[0], examples.highest_id()
    if highest >= words:
        raise UsageError(
            f"The tokenizer of {settings.model} gives the id {highest}, but the model knows only "
            f"{words} tokens. Use the tokenizer that the model was trained with."
        )
    torch.manual_seed(settings.seed)
    method = "in full"
    if settings.lora and settings.lora_alpha:
        model = add_lora(
            model, settings.lora, settings.lora_alpha, settings.lora_dropout, settings.lora_targets
        )
        method = f"with LoRA of rank {settings.lora}"
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    say(
        f"Model: {settings.model} {method}, in {settings.precision}. Training {trained:,} of "
        f"{sum(p.numel() for p in model.parameters()):,} parameters."
    )
    return Job(settings, settings.steps, model, tokenizer, examples, order, lengths)
