"""Scores the next token of one text, for a causal model that cannot read several end to end.

There are two graphs: one reads the prompt a chunk at a time, and one makes each further token.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit.devices.registry import device_of
from snugfit.errors import CaptureError
from snugfit.models.generation import kv_cache
from snugfit.models.generation.kv_cache import KeyValues
from snugfit.models.generation.sampling import padded
from snugfit.models.model_files import longest_input
from snugfit.sizes import round_up
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import computing_in

_CHUNK_TOKENS = 64
_PROBE_TOKENS = 8


class _Forward:
    """The function that is planned. With no `layers` there is no cache."""

    def __init__(self, model: Any, length: int, precision: str, cached: bool) -> None:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.accepted = frozenset(inspect.signature(base.forward).parameters)
        if base is not model and model.active_peft_config.is_prompt_learning:
            # A learned prompt goes before the tokens on every call, and shifts their scores.
            self.accepted = frozenset()
        self.cache_name = kv_cache.argument_for(model)
        config = model.config.get_text_config(decoder=True)
        shared = getattr(config, "num_kv_shared_layers", 0)
        self.layers = config.num_hidden_layers - shared if cached else 0
        self.last_position = (longest_input(config) or length) - 1
        self.length, self.precision = length, precision
        self.held: KeyValues = []

    def __call__(self, model: Any, batch: Any) -> tuple[torch.Tensor, KeyValues]:
        ids, start, last = batch
        positions = start + torch.arange(ids.shape[1], device=ids.device)
        options: dict[str, Any] = {"use_cache": bool(self.layers)}
        if self.layers:
            cache = kv_cache.cache_for(self.held, self.layers, positions, self.length)
            seen = torch.arange(self.length, device=ids.device) <= positions[-1]
            options |= {self.cache_name: cache, "attention_mask": seen[None].long()}
            if "position_ids" in self.accepted:
                # The padding of a last chunk may lie beyond the model's last position.
                options["position_ids"] = positions.clamp(max=self.last_position)[None]
        if "logits_to_keep" in self.accepted:
            options["logits_to_keep"] = last
        with computing_in(self.precision, ids.device):
            logits = model(input_ids=ids, **options).logits[0]
        if "logits_to_keep" not in options:
            logits = logits.index_select(0, last + len(logits) - ids.shape[1])
        return logits[0].float(), kv_cache.made_by(cache) if self.layers else []


def _batch(ids: Sequence[int], start: int, width: int) -> tuple[torch.Tensor, ...]:
    """Padding follows the tokens, where they never look."""
    return padded(ids, width), torch.tensor(start), torch.tensor([len(ids) - 1])


class CausalDecoder:
    """Plans for a prompt and its answer of up to `tokens` in all, within `EvalStep`'s `limits`.

    The cache is checked on the first few tokens of the `probe`.
    """

    first_token: int | None = None
    rows = 1

    def __init__(
        self,
        model: Any,
        tokens: int,
        probe: Sequence[int],
        precision: str = "float32",
        **limits: Any,
    ) -> None:
        self._model, self._device, self._limits = model, device_of(model), limits
        self._use(_Forward(model, round_up(tokens, _CHUNK_TOKENS), precision, cached=True))
        if reason := self._try_the_cache(list(probe[:_PROBE_TOKENS])):
            kv_cache.warn_of_none(reason)
            self._use(_Forward(model, tokens, precision, cached=False))
        self._plan()

    def _use(self, forward: _Forward) -> None:
        self._forward, self._step = forward, self._step_for(forward)

    def _step_for(self, forward: _Forward) -> EvalStep:
        return EvalStep(self._model, fn=forward, dynamic=False, **self._limits)

    def _plan(self) -> None:
        for width in (_CHUNK_TOKENS, 1) if self._forward.layers else (self._forward.length,):
            self._step.plan(_batch([0], 0, width))

    def _try_the_cache(self, text: list[int]) -> str | None:
        """Why the model cannot use the key-value cache, if it cannot."""
        forward, model = self._forward, self._model
        if forward.cache_name not in forward.accepted:
            return "it is recurrent, or has a learned prompt"
        try:
            likes = kv_cache.likes(model, forward, _batch([0], 0, 1), forward.length)
            room_bytes = kv_cache.spare_bytes(self._limits.get("budget"), self._device)
            forward.held = kv_cache.allocate(
                likes, room_bytes, self._limits.get("scratch"), self._device
            )
            self._plan()
        except CaptureError as error:
            return kv_cache.reason_of(error)
        # Some models take the newest token to be the last in the cache, and then mask wrongly.
        self._read(text[:-1], 0)
        found = self._read(text, len(text) - 1)
        plain = _Forward(model, len(text), forward.precision, cached=False)
        wanted, _ = self._step_for(plain)(_batch(text, 0, len(text)))
        is_wrong = kv_cache.is_misread(found, wanted, forward.precision)
        return "its results with one differ" if is_wrong else None

    def start(self, row: int, prompt: Sequence[int]) -> None:
        self._prompt = prompt

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[int, torch.Tensor]:
        text = [*self._prompt, *answers[0]]
        return {0: self._read(text, len(text) - 1 if answers[0] else 0)}

    def _read(self, text: list[int], done: int) -> torch.Tensor:
        """The scores of the next token, where the cache holds the first `done` already."""
        forward, logits = self._forward, torch.empty(0)
        width = 1 if done else _CHUNK_TOKENS
        if not forward.layers:
            done, width = 0, forward.length
        for start in range(done, len(text), width):
            logits, made = self._step(_batch(text[start : start + width], start, width))
            kv_cache.store(forward.held, made, torch.arange(start, start + width))
        return logits
