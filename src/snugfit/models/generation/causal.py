"""Scores the next tokens of some texts, for a causal model that cannot read them end to end.

They go in waves, padded on the left. There are two graphs: one reads the prompts a chunk at a time,
and one makes each further token.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit.devices.registry import device_of
from snugfit.errors import CaptureError
from snugfit.models.adapters import base_of
from snugfit.models.generation import kv_cache
from snugfit.models.generation.kv_cache import KeyValues
from snugfit.models.generation.sampling import DecoderSize, padded
from snugfit.models.model_files import longest_input
from snugfit.sizes import round_up
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import computing_in

_CHUNK_TOKENS = 64
_PROBE_TOKENS, _PROBE_REPEATS = 8, 3


class _Forward:
    """The function that is planned. With no `layers` there is no cache."""

    def __init__(self, model: Any, length: int, precision: str, cached: bool) -> None:
        base = base_of(model)
        self.accepted = frozenset(inspect.signature(base.forward).parameters)
        if base is not model and model.active_peft_config.is_prompt_learning:
            # A learned prompt goes before the tokens on every call, and shifts their scores.
            self.accepted = frozenset()
        self.cache_name = kv_cache.argument_for(model)
        config = model.config.get_text_config(decoder=True)
        self.layers = kv_cache.layer_count(model) if cached else 0
        self.last_position = (longest_input(config) or length) - 1
        self.length, self.precision = length, precision
        self.held: KeyValues = []
        # Padding would move the chunks, and the positions of a model that counts them itself.
        is_chunked = (getattr(config, "attention_chunk_size", None) or length) < length
        self.takes_padding = "position_ids" in self.accepted and not is_chunked

    def __call__(self, model: Any, batch: Any) -> tuple[torch.Tensor, KeyValues]:
        ids, place, last, starts = batch
        positions = place + torch.arange(ids.shape[1], device=ids.device)
        options: dict[str, Any] = {"use_cache": bool(self.layers)}
        if self.layers:
            cache = kv_cache.cache_for(self.held, self.layers, positions, self.length)
            places = torch.arange(self.length, device=ids.device)
            seen = (places >= starts) & (places <= positions[-1])
            options |= {self.cache_name: cache, "attention_mask": seen.long()}
            if "position_ids" in self.accepted:
                # The padding of a last chunk may lie beyond the model's last position.
                options["position_ids"] = (positions - starts).clamp(0, self.last_position)
        if "logits_to_keep" in self.accepted:
            options["logits_to_keep"] = last
        with computing_in(self.precision, ids.device):
            logits = model(input_ids=ids, **options).logits
        if "logits_to_keep" not in options:
            logits = logits.index_select(1, last + logits.shape[1] - ids.shape[1])
        return logits[:, 0].float(), kv_cache.made_by(cache) if self.layers else []


class CausalDecoder:
    """Has as many `rows` as the cache has room for within `EvalStep`'s `limits`, and at least 1.

    The cache, and then padding, are checked on the first few tokens of the `probe`.
    """

    first_token: int | None = None

    def __init__(
        self,
        model: Any,
        size: DecoderSize,
        probe: Sequence[int],
        precision: str = "float32",
        **limits: Any,
    ) -> None:
        self._model, self._device, self._limits = model, device_of(model), limits
        self._size = size
        self._prompts, self._wave = dict[int, Sequence[int]](), set[int]()
        self._starts, self._end, self.rows = list[int](), 0, 1
        # Such a model would see the padding, so each length of text has a plan of its own.
        self._looks_ahead = False
        length, text = round_up(size.tokens, _CHUNK_TOKENS), list(probe[:_PROBE_TOKENS])
        reason = self._try_the_cache(_Forward(model, length, precision, True), text, size.prompts)
        if reason and self.rows > 1:
            reason = self._try_the_cache(_Forward(model, length, precision, True), text, 1)
        if reason:
            kv_cache.warn_of_none(reason)
            self._use(_Forward(model, size.tokens, precision, cached=False))
            self._plan()
            text = text[: size.tokens]
            self._looks_ahead = self._misreads(self._begin({0: text})[0], text)
        self._plan()

    def _use(self, forward: _Forward) -> None:
        self._forward, self._step, self.rows = forward, self._step_for(forward), 1

    def _step_for(self, forward: _Forward) -> EvalStep:
        return EvalStep(self._model, fn=forward, dynamic=False, **self._limits)

    def _plan(self) -> None:
        for width in (_CHUNK_TOKENS, 1) if self._forward.layers else (self._forward.length,):
            self._step.plan(_batch([[0]] * self.rows, 0, width, [0] * self.rows))

    def _try_the_cache(self, forward: _Forward, text: list[int], most_rows: int) -> str | None:
        """Why the model cannot use the key-value cache with so many rows, if it cannot."""
        self._use(forward)
        if forward.cache_name not in forward.accepted or not forward.layers:
            return "it is recurrent, or has a learned prompt"
        try:
            self._allocate(most_rows if forward.takes_padding else 1)
            self._plan()
        except CaptureError as error:
            return kv_cache.reason_of(error)
        # Some models take the newest token to be the last in the cache, and then mask wrongly.
        self._begin({0: text[:-1]} | ({1: text * _PROBE_REPEATS} if self.rows > 1 else {}))
        is_wrong = self._misreads(self._go_on({0: text})[0], text)
        return "its results with one differ" if is_wrong else None

    def _misreads(self, found: torch.Tensor, text: list[int]) -> bool:
        """Whether these are not the scores that follow the text alone."""
        plain = _Forward(self._model, len(text), self._forward.precision, cached=False)
        wanted, _ = self._step_for(plain)(_batch([text], 0, len(text), [0]))
        return kv_cache.is_misread(found, wanted[0], plain.precision) or bool(found.isnan().any())

    def _allocate(self, most_rows: int) -> None:
        forward, device = self._forward, self._device
        likes = kv_cache.likes(self._model, forward, _batch([[0]], 0, 1, [0]), forward.length)
        budget, size = self._limits.get("budget"), self._size._replace(prompts=most_rows)
        # A step copies each layer's cache, to put its own keys there.
        room_bytes, self.rows = kv_cache.room_and_rows(budget, device, likes, size, copies=2)
        likes = [like.repeat(self.rows, 1, 1, 1) for like in likes]
        forward.held = kv_cache.allocate(likes, room_bytes, self._limits.get("scratch"), device)

    def start(self, row: int, prompt: Sequence[int]) -> None:
        self._prompts[row] = prompt
        self._wave.discard(row)

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[int, torch.Tensor]:
        texts = {row: [*self._prompts[row], *answer] for row, answer in answers.items()}
        going = {row: text for row, text in texts.items() if row in self._wave}
        if going and self._forward.layers and self._end < self._forward.length:
            return self._go_on(going)
        return self._begin(texts)

    def _begin(self, texts: Mapping[int, list[int]]) -> dict[int, torch.Tensor]:
        """Starts a wave, in which all the texts end at one place in the cache."""
        self._wave, end = set(texts), max(map(len, texts.values()))
        rows = [texts.get(row, [0]) for row in range(self.rows)]
        self._starts, self._end = [end - len(text) for text in rows], 0
        rows = [[*[0] * start, *text] for start, text in zip(self._starts, rows, strict=True)]
        width = _CHUNK_TOKENS if self._forward.layers else self._forward.length
        width = end if self._looks_ahead else width
        for start in range(0, end, width):
            logits = self._read([text[start : start + width] for text in rows], width)
        return {row: logits[row] for row in texts}

    def _go_on(self, texts: Mapping[int, list[int]]) -> dict[int, torch.Tensor]:
        logits = self._read([texts.get(row, [0])[-1:] for row in range(self.rows)], 1)
        return {row: logits[row] for row in texts}

    def _read(self, rows: list[list[int]], width: int) -> torch.Tensor:
        """Returns the scores that follow each row's tokens, which the cache then holds."""
        logits, made = self._step(_batch(rows, self._end, width, self._starts))
        kv_cache.store(self._forward.held, made, torch.arange(self._end, self._end + width))
        self._end += len(rows[0])
        result: torch.Tensor = logits
        return result


def _batch(
    rows: list[list[int]], place: int, width: int, starts: list[int]
) -> tuple[torch.Tensor, ...]:
    """The rows are for the cache from `place` on. They never look at the padding after them."""
    ids = torch.cat([padded(row, width) for row in rows])
    return ids, torch.tensor(place), torch.tensor([len(rows[0]) - 1]), torch.tensor(starts)[:, None]
