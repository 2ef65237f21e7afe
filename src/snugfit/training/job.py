"""A job made ready: its model, its data and the batches of each update."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from snugfit.checkpoint.fingerprints import fingerprint
from snugfit.data import batches
from snugfit.data.batches import Batch, Order
from snugfit.data.examples import Examples, read_examples
from snugfit.errors import UsageError
from snugfit.models import loading, sources
from snugfit.models.adapters import add_lora, with_same_adapter
from snugfit.models.exporting import TokenizerFiles, pack_tokenizer
from snugfit.models.references import Reference, resolve
from snugfit.models.sources import Source
from snugfit.quantization.pipeline import Progress, quantize_shapes
from snugfit.quantization.scheme import Scheme
from snugfit.runtime import system
from snugfit.step.choices import digest
from snugfit.tracing.tracer import LossFunction, default_loss
from snugfit.training.course import Course
from snugfit.training.evaluation import Evaluator
from snugfit.training.quantizing import quantized_base
from snugfit.training.settings import Settings

_AUTO_CLASS = transformers.AutoModelForCausalLM


@dataclass
class Job:
    """`settings` has every default filled in. Batches are padded to one of `lengths`.

    `absent_bytes` is what an adapter would take that has been given no numbers. `original` is the
    whole model that was named, which --quantize replaces in the `reference`.
    """

    settings: Settings
    reference: Reference
    original: Source
    steps: int
    model: Any
    tokenizer_files: TokenizerFiles
    examples: Examples
    held_out: Examples | None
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

    def evaluator(self, budget: str | None) -> Evaluator | None:
        """Its batches are no larger than one row of training's, so they fit where that does."""
        if self.held_out is None:
            return None
        settings, tokens = self.settings, self.lengths[-1]
        loss_fn = loss_function(settings)
        return Evaluator(
            self.model, self.held_out, loss_fn, tokens, budget, settings.scratch, settings.exact
        )

    def usage(self) -> dict[str, Any]:
        names = ("max_length", "precision", "prompt_field", "answer_field")
        return {"layout": self.examples.layout} | {n: getattr(self.settings, n) for n in names}

    def adapter_digest(self) -> str | None:
        """Of the adapter that the job starts from, if it does, before any training."""
        if self.reference.adapter is None:
            return None
        return digest([fingerprint(p).digest for p in self.model.parameters() if p.requires_grad])

    def without_weights(self, config: Any) -> Any:
        """The job's model for another configuration, which can only be planned."""
        model = loading.without_weights(self.reference.whole, config, _AUTO_CLASS)
        if self.reference.adapter:
            return with_same_adapter(model, self.model).train()
        return _made_trainable(model, self.settings, filled=False)

    def trained_bytes(self) -> int:
        return sum(p.nbytes for p in self.model.parameters() if p.requires_grad)


def _bfloat16_loss(model: Any, batch: Batch) -> Any:
    with torch.autocast("cpu", torch.bfloat16):
        return model(**batch).loss


LOSS_FUNCTIONS: dict[str, LossFunction] = {"float32": default_loss, "bfloat16": _bfloat16_loss}


def loss_function(settings: Settings) -> LossFunction:
    return LOSS_FUNCTIONS[settings.precision]


def prepare(
    settings: Settings,
    say: Callable[[str], None],
    fetch: bool = True,
    recorded: Course | None = None,
    progress: Progress = lambda _what, _share: None,
) -> Job:
    """Everything that can be wrong with the data is found before any weight is fetched.

    Unless `fetch`, the job can only be planned: no weight is fetched, and no adapter is filled.
    A run that resumes takes its warm-up, and its model's commit, from what is `recorded`.
    """
    if settings.threads:
        torch.set_num_threads(settings.threads)
    reference = _pinned_reference(settings, recorded)
    config = sources.load_config(reference.whole)
    sources.require_causal(reference.whole, config)
    if sources.is_quantized(original := reference.whole) and (settings.full or settings.quantize):
        raise UsageError(
            f"{original.name} is already quantized, so its weights stay as they are. Leave out "
            f"{'--full' if settings.full else '--quantize'}, or start from the original model."
        )
    settings = settings.for_model(sources.longest_input(config), reference.adapter is not None)
    if recorded and settings.warmup_steps is None:
        settings = replace(settings, warmup_steps=recorded.rates.warmup_steps)
    max_length = settings.max_length
    assert max_length
    examples, held_out, tokenizer_files = _read_data(settings, reference.tokenizer, max_length, say)
    system.trim_heap()
    count = len(examples) or settings.batch_size
    order = Order(count, min(settings.batch_size, count), settings.accumulate, settings.seed)
    settings = settings.for_data(order.steps_per_epoch, len(held_out or ()))
    assert settings.steps
    lengths = [max_length]
    if examples:
        lengths = batches.choose_lengths(examples, order, settings.steps, max_length)

    # A run that --quantize would change is refused, with no need to quantize first.
    is_same = recorded is None or recorded.settings.get("quantize") == settings.quantize
    if settings.quantize and fetch and is_same:
        reference = quantized_base(settings, reference, examples, tokenizer_files, say, progress)
        system.trim_heap()
    model = loading.open_reference(reference, _AUTO_CLASS, fetch=fetch, trainable=True)
    loading.require_whole(model, reference)
    if settings.quantize and not fetch:
        quantize_shapes(model, Scheme(bits=settings.quantize))
    torch.manual_seed(settings.seed)
    model = model.train() if reference.adapter else _made_trainable(model, settings, filled=fetch)
    for read in filter(None, (examples, held_out)):
        loading.require_known_ids(model, read.highest_id(), settings.model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    method = f"with LoRA of rank {settings.lora}" if settings.lora else "with its own adapter"
    say(
        f"Model: {settings.model} {'in full' if settings.full else method}, in "
        f"{settings.precision}. Training {sum(p.numel() for p in trained):,} of "
        f"{sum(p.numel() for p in model.parameters()):,} parameters."
    )
    return Job(
        settings=settings,
        reference=reference,
        original=original,
        steps=settings.steps,
        model=model,
        tokenizer_files=tokenizer_files,
        examples=examples,
        held_out=held_out,
        order=order,
        lengths=lengths,
        absent_bytes=sum(p.nbytes for p in trained) if settings.lora and not fetch else 0,
    )


def _pinned_reference(settings: Settings, recorded: Course | None) -> Reference:
    reference = resolve(settings.model, settings.revision, base=settings.base)
    if reference.checkpoint and not reference.adapter:
        raise UsageError(
            f"{settings.model} stands for a checkpoint, which may be removed as its run goes on. "
            "Make a model of it with `snugfit export`, and train that."
        )
    whole = reference.whole
    if recorded and (recorded.model["base"], recorded.model["asked_revision"]) == (
        whole.name,
        settings.revision,
    ):
        whole = Source(whole.name, recorded.model["revision"])
    whole = sources.pinned(whole)
    tokenizer = whole if reference.tokenizer == reference.whole else reference.tokenizer
    return replace(reference, whole=whole, tokenizer=tokenizer)


def _read_data(
    settings: Settings, source: Source, max_length: int, say: Callable[[str], None]
) -> tuple[Examples, Examples | None, TokenizerFiles]:
    if settings.data is None and settings.eval is None:
        return Examples(), None, {}
    tokenizer, found = sources.load_tokenizer(source), dict[str, Examples]()
    fields = settings.prompt_field, settings.answer_field
    wanted = {"Data": (settings.data, None), "Evaluation": (settings.eval, settings.eval_limit)}
    for title, (path, limit) in wanted.items():
        if path is not None:
            found[title] = read_examples(path, tokenizer, max_length, *fields, limit=limit)
            say(f"{title}: {found[title].summary(max_length)}")
    return found.get("Data", Examples()), found.get("Evaluation"), pack_tokenizer(tokenizer, source)


def _made_trainable(model: Any, settings: Settings, filled: bool) -> Any:
    model.requires_grad_(settings.full).train()
    if not (settings.lora and settings.lora_alpha):
        return model
    options = (settings.lora, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)
    return add_lora(model, *options, filled=filled)
