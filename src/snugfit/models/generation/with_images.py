"""Scores the next token of one text that has images in it.

The prompt is read whole, since an image's tokens may see those after them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from snugfit.devices.registry import device_of
from snugfit.errors import CaptureError
from snugfit.models import vision
from snugfit.models.generation import kv_cache
from snugfit.models.generation.kv_cache import KeyValues
from snugfit.models.generation.sampling import DecoderSize
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import computing_in

Inputs = dict[str, torch.Tensor]
"""What `vision.call` takes, for the tokens of one text."""


class _ForwardWithImages:
    """The function that is planned. With no `layers` there is no cache."""

    def __init__(self, model: Any, length: int, precision: str, layers: int) -> None:
        self.layers, self.length, self.precision = layers, length, precision
        self.held: KeyValues = []
        self._cache_name = kv_cache.argument_for(model)

    def __call__(self, model: Any, batch: Any) -> tuple[torch.Tensor, KeyValues]:
        inputs, place, last = batch
        ids = inputs["input_ids"]
        positions = place + torch.arange(ids.shape[1], device=ids.device)
        options: dict[str, Any] = {"use_cache": bool(self.layers), "logits_to_keep": last}
        if self.layers:
            cache = kv_cache.cache_for(self.held, self.layers, positions, self.length)
            seen = torch.arange(self.length, device=ids.device) <= place + last
            options |= {self._cache_name: cache, "attention_mask": seen[None].long()}
            options["position_ids"] = positions[None]
        with computing_in(self.precision, ids.device):
            logits = vision.call(model, inputs, **options).logits
        return logits[0, 0].float(), kv_cache.made_by(cache) if self.layers else []


class DecoderWithImages:
    """A "prompt" is whatever `inputs_of` takes. The cache is checked on the `first` of them."""

    first_token: int | None = None
    rows = 1

    def __init__(
        self,
        model: Any,
        size: DecoderSize,
        inputs_of: Callable[[Sequence[int]], Inputs],
        first: Sequence[int],
        precision: str,
        **limits: Any,
    ) -> None:
        self._inputs_of, self._size = inputs_of, size
        layers = kv_cache.layer_count(model)
        plain, cached = (
            _ForwardWithImages(model, size.tokens, precision, count) for count in (0, layers)
        )
        steps = [EvalStep(model, fn=fn, dynamic=False, **limits) for fn in (plain, cached)]
        self._forward, self._step = plain, steps[0]
        self.start(0, first)
        answer = [int(self._prompt["input_ids"][-1])]
        wanted = self.scores({0: answer})[0]
        try:
            likes = kv_cache.likes(
                model, cached, self._batch(self._after(answer), 0, 1), size.tokens
            )
            room_bytes = kv_cache.spare_bytes(limits.get("budget"), device := device_of(model))
            cached.held = kv_cache.allocate(likes, room_bytes, limits.get("scratch"), device)
            self._forward, self._step = cached, steps[1]
            if kv_cache.is_misread(self.scores({0: answer})[0], wanted, precision):
                raise CaptureError("its results with one differ")
        except CaptureError as error:
            kv_cache.warn_of_none(kv_cache.reason_of(error))
            self._forward, self._step = plain, steps[0]

    def start(self, row: int, prompt: Sequence[int]) -> None:
        self._prompt, self._cached = self._inputs_of(prompt), 0

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[int, torch.Tensor]:
        answer, count = self._after(answers[0]), len(self._prompt["input_ids"])
        if not self._forward.layers:
            whole = {name: torch.cat([t, answer[name]]) for name, t in self._prompt.items()}
            return {0: self._step(self._batch(whole, 0, self._size.tokens))[0]}
        if not self._cached:
            logits = self._read(self._prompt, self._size.width)
        while (done := self._cached - count) < len(answers[0]):
            logits = self._read({name: t[done : done + 1] for name, t in answer.items()}, 1)
        return {0: logits}

    def _after(self, tokens: Sequence[int]) -> Inputs:
        """The inputs of text that follows the prompt."""
        found = {name: t.new_zeros((len(tokens), *t.shape[1:])) for name, t in self._prompt.items()}
        if vision.POSITIONS in found:
            first = self._prompt[vision.POSITIONS].max() + 1
            found[vision.POSITIONS] += first + torch.arange(len(tokens))[:, None]
        return found | {"input_ids": torch.tensor(tokens, dtype=torch.int64)}

    def _read(self, inputs: Inputs, width: int) -> torch.Tensor:
        logits, made = self._step(self._batch(inputs, self._cached, width))
        end = self._cached + len(inputs["input_ids"])
        kv_cache.store(self._forward.held, made, torch.arange(self._cached, end))
        self._cached = end
        result: torch.Tensor = logits
        return result

    def _batch(self, inputs: Inputs, place: int, width: int) -> Any:
        count = len(inputs["input_ids"])
        padded = {
            name: torch.cat([t, t.new_zeros((width - count, *t.shape[1:]))])[None]
            for name, t in inputs.items()
        }
        return padded, torch.tensor(place), torch.tensor([count - 1])
