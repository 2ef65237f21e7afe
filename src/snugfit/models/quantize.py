"""`snugfit.quantize`, and the loss on held-out data that its report gives."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress as Bar

from snugfit.compiler.capture import check_arguments
from snugfit.errors import CaptureError, SnugfitError, UsageError
from snugfit.quantization.calibration_examples import IGNORED, batches_in, examples_of
from snugfit.quantization.calibration_methods import Calibration, calibration_named
from snugfit.quantization.pipeline import (
    Progress,
    QuantizationInputs,
    model_failure,
    quantize_weights,
)
from snugfit.quantization.report import QuantizationReport
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import counted, parse_size
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import call_on

Function = Callable[[Any, Any], Any]

_HELD_OUT_DIVISOR, _MOST_HELD_OUT = 8, 4


def quantize(
    model: torch.nn.Module,
    bits: int = 4,
    *,
    calibration: Calibration | None = None,
    group_size: int | str | None = 32,
    data: Iterable[Any] | None = None,
    budget: int | str | None = None,
    symmetric: bool = False,
    embedding_bits: int | None = None,
    size: int | str | None = None,
    skip: Sequence[str] = (),
    held_out: Iterable[Any] | None = None,
    fn: Function | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> QuantizationReport:
    """Pack the model's frozen weights in place, a block at a time. If it fails, nothing changes.

    Args:
        bits: 2, 3, 4, 6 or 8.
        calibration: By default GPTQ if there is data, and otherwise MSE.
        group_size: How many inputs of a row share a scale. "row" gives one scale for each row,
            and None one for each tensor.
        data: Batches to run the model on, all of which are used. Padding is left out.
        budget: The peak resident memory of the whole process. It changes no result.
        symmetric: Store no zero points.
        embedding_bits: For embeddings, and heads tied to them. By default `bits`, but at least 6.
        size: In place of `bits`, the most that the weights may take. Each tensor's bits are then
            chosen by what it does to the model's output on the data.
        skip: Layers to leave as they are, by any part of their names, with wildcards.
        held_out: Batches on which to measure the loss. By default, up to four are taken from the
            data, if that has labels or is a language model's, and has at least eight.
        fn: `fn(model, batch)` runs a batch. By default a dict is the model's keyword arguments,
            and a tuple its positional ones. The loss is its result, or that result's `loss`.
        scratch: A folder on a disk, for what the budget has no room for.

    Example:
        model = snugfit.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(snugfit.quantize(model, 4, data=batches))
        model.save_pretrained("small")
    """
    check_arguments(model, None, None, None)
    if fn is not None and not callable(fn):
        raise UsageError("fn must be a function of (model, batch) that runs the model.")
    scheme = Scheme(
        bits=bits,
        calibration=None if calibration is None else calibration_named(calibration),
        group_size=group_size,
        symmetric=symmetric,
        embedding_bits=embedding_bits,
        size_bytes=None if size is None else size_in_bytes(size),
        skip=[skip] if isinstance(skip, str) else list(skip),
    )
    batches = [] if data is None else batches_in(data, "data")
    notes = []
    if held_out is not None:
        held = [_labelled(model, batch) for batch in batches_in(held_out, "held_out")]
    elif held := _held_out_of(model, batches):
        notes.append(f"Held out: the last {len(held)} of the {len(batches)} batches.")
        del batches[-len(held) :]
    with _progress_bar() as progress:
        report = quantize_on(
            model, scheme, batches, held, budget=budget, scratch=scratch, progress=progress, fn=fn
        )
    if held and report.loss_before is None:
        notes.append("The loss was not measured, for the model gave none.")
    if _is_pretrained(model):
        # This import is here so that a plain PyTorch model does not load transformers.
        from snugfit.models.saving import save_pretrained

        vars(model)["save_pretrained"] = partial(save_pretrained, model)
    return replace(report, notes=[*notes, *report.notes])


def size_in_bytes(size: int | str) -> int:
    if (nbytes := parse_size(size)) == "min":
        raise UsageError("The size must be one such as 64MiB. For the smallest, ask for 2 bits.")
    return nbytes


def quantize_on(
    model: Any,
    scheme: Scheme,
    batches: Sequence[Any],
    held_out: Sequence[Any],
    *,
    budget: int | str | None,
    scratch: str | os.PathLike[str] | None,
    progress: Progress,
    fn: Function | None = None,
) -> QuantizationReport:
    has_decoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
    fn = fn or _without_cache
    loss = _HeldOutLoss(model, held_out, fn, budget, scratch)
    inputs = QuantizationInputs(
        examples=examples_of(batches, has_decoder) if batches else (),
        fn=fn,
        held_out_loss=loss,
        budget=None if budget is None else parse_size(budget),
        scratch=scratch,
        progress=progress,
    )
    report = quantize_weights(model, scheme, inputs)
    notes = [*report.notes, loss.note] if loss.note else [*report.notes]
    if batches and not (scheme.for_data(True).method.needs_data or scheme.size_bytes):
        notes.append(f"{report.calibration} uses no data: {counted(len(batches), 'input')} unused.")
    return replace(report, notes=notes)


def _is_pretrained(model: Any) -> bool:
    # If transformers has not been imported, the model cannot be one of its classes.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def _without_cache(model: Any, batch: Any) -> Any:
    uses_cache = getattr(getattr(model, "config", None), "use_cache", False)
    if uses_cache and isinstance(batch, Mapping) and any(map(_is_pretrained, model.modules())):
        return model(**{"use_cache": False, **batch})
    return call_on(model, batch)


def _labelled(model: Any, batch: Any) -> Any:
    """Give a causal language model's batch its inputs as labels, if it has none."""
    is_causal = (
        _is_pretrained(model) and model.can_generate() and not model.config.is_encoder_decoder
    )
    if not (is_causal and isinstance(batch, Mapping) and "input_ids" in batch) or "labels" in batch:
        return batch
    labels, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is not None and mask.shape == labels.shape:
        # After left padding, the first real token has nothing to be predicted from.
        labels = labels.where((mask * mask.roll(1, 1)) != 0, IGNORED)
    return {**batch, "labels": labels}


def _held_out_of(model: Any, batches: list[Any]) -> list[Any]:
    count = min(len(batches) // _HELD_OUT_DIVISOR, _MOST_HELD_OUT)
    held = [_labelled(model, batch) for batch in batches[len(batches) - count :]]
    return held if all(isinstance(batch, Mapping) and "labels" in batch for batch in held) else []


class _NoLoss(SnugfitError):
    pass


class _HeldOutLoss:
    """The mean loss, weighted by each batch's labels. Under a budget it tries `EvalStep` first."""

    def __init__(
        self,
        model: Any,
        batches: Sequence[Any],
        fn: Function,
        budget: int | str | None,
        scratch: str | os.PathLike[str] | None,
    ) -> None:
        self._model, self._batches, self._budget, self._scratch = model, batches, budget, scratch
        self.note: str | None = None

        def loss_of(model: Any, batch: Any) -> torch.Tensor:
            loss = fn(model, batch)
            if isinstance(loss, Mapping):
                loss = loss.get("loss")
            elif not isinstance(loss, torch.Tensor):
                loss = getattr(loss, "loss", None)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise _NoLoss
            return loss

        self._loss_of = loss_of

    def __call__(self) -> float | None:
        if not self._batches:
            return None
        try:
            if self._budget is not None and self.note is None:
                step = EvalStep(
                    self._model, budget=self._budget, fn=self._loss_of, scratch=self._scratch
                )
                try:
                    return self._mean(step)
                except CaptureError:
                    self.note = "The loss was measured outside the budget: its step has no trace."
                finally:
                    step.release()
            return self._mean(partial(self._loss_of, self._model))
        except _NoLoss:
            return None
        except SnugfitError:
            raise
        except Exception as error:
            raise model_failure(error, "the held-out data") from error

    def _mean(self, loss_on: Callable[[Any], torch.Tensor]) -> float | None:
        total = count = 0.0
        for batch in self._batches:
            labels = batch.get("labels") if isinstance(batch, Mapping) else None
            if weight := int((labels != IGNORED).sum()) if torch.is_tensor(labels) else 1:
                total += weight * float(loss_on(batch))
                count += weight
        return total / count if count else None


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    """The bar is shown only on a terminal or in a notebook."""
    console = Console(stderr=True)
    is_seen = console.is_terminal or console.is_jupyter
    with Bar(console=console, transient=True, disable=not is_seen, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda what, share: bar.update(task, description=what, completed=share)
