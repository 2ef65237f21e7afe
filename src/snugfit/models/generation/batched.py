"""Scores the next tokens of many texts at once, with continuous batching (Yu et al., 2022).

A step reads a row of tokens that lie end to end: the newest of each answer, and parts of prompts.
Each text has a stretch of one key-value cache. What a prompt shares with a text that is there, such
as a system prompt, is copied and not computed again.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from snugfit import native
from snugfit.devices.registry import device_of
from snugfit.kernels.span_attention import cached_attention
from snugfit.models import end_to_end
from snugfit.models.generation import kv_cache
from snugfit.models.generation.kv_cache import KeyValues
from snugfit.models.generation.sampling import DecoderSize
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import NO_AUTOCAST, autocasting, computing_in

_CHUNK_TOKENS = 128
_COLUMNS = ("input_ids", "position_ids", "starts", "shared", "bases")


class _RowForward:
    """The function that is planned. With nothing `held`, it serves to find the cache's shapes."""

    def __init__(self, precision: str, length: int) -> None:
        self._precision, self._length = precision, length
        self.held: KeyValues = []

    def __call__(self, model: Any, batch: Any) -> tuple[torch.Tensor, KeyValues]:
        made: KeyValues = []

        def attend(query: Any, key: Any, value: Any, spans: Any, scale: float) -> Any:
            is_narrow = not query.is_cpu or native.attends_in(self._precision)
            dtype = value.dtype if is_narrow else torch.float32
            new = key.to(dtype), value.to(dtype)
            keys, values = zip(self.held[len(made)] if self.held else new, new, strict=True)
            made.append(new)
            # The heads that share a key's are queries side by side, so that it is read once.
            count, group = query.shape[2], query.shape[1] // key.shape[1]
            query = query.to(dtype).unflatten(1, (-1, group)).transpose(2, 3).flatten(2, 3)
            spans = spans[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)
            with autocasting(NO_AUTOCAST):
                out = cached_attention(query, keys, values, spans, scale, self._length)
            return out.unflatten(2, (count, group)).transpose(2, 3).flatten(1, 2).to(value.dtype)

        with computing_in(self._precision, batch["input_ids"].device):
            logits = end_to_end.call(model, batch, attend).logits[0]
        return logits.float(), made


class BatchedDecoder:
    """Has as many `rows` as the cache has room for within `EvalStep`'s `limits`, and at least 1."""

    first_token: int | None = None

    def __init__(
        self, model: Any, size: DecoderSize, precision: str = "float32", **limits: Any
    ) -> None:
        device, self._length, self.rows = device_of(model), size.tokens, 1
        self._forward = forward = _RowForward(precision, size.tokens)
        likes = kv_cache.likes(model, forward, self._batch([], 2), size.tokens)
        room_bytes, self.rows = kv_cache.room_and_rows(limits.get("budget"), device, likes, size)
        likes = [like.repeat(1, 1, self.rows, 1) for like in likes]
        forward.held = kv_cache.allocate(likes, room_bytes, limits.get("scratch"), device)
        self._prompts: list[Sequence[int]] = [[] for _ in range(self.rows)]
        self._cached: list[list[int]] = [[] for _ in range(self.rows)]
        self._step = EvalStep(model, fn=forward, dynamic=False, **limits)
        for width in (_CHUNK_TOKENS, self.rows):
            self._step.plan(self._batch([], width))

    def forget(self) -> None:
        """Call when the weights have changed, for then no cached text can be reused."""
        self._cached = [[] for _ in range(self.rows)]

    def start(self, row: int, prompt: Sequence[int]) -> None:
        self._prompts[row] = prompt
        del self._cached[row][self._reusable(self._cached[row], row) :]

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[int, torch.Tensor]:
        texts = {row: [*self._prompts[row], *answer] for row, answer in answers.items()}
        found: dict[int, torch.Tensor] = {}
        while waiting := [row for row in texts if row not in found]:
            parts, room = list[tuple[int, list[int]]](), _CHUNK_TOKENS
            for row in waiting:
                if room:
                    if not answers[row]:
                        self._copy_prefix(row)
                    parts.append((row, texts[row][len(self._cached[row]) :][:room]))
                    room -= len(parts[-1][1])
            width = self.rows if _CHUNK_TOKENS - room <= self.rows else _CHUNK_TOKENS
            for (row, _), logits in zip(parts, self._read(parts, width), strict=False):
                if len(self._cached[row]) == len(texts[row]):
                    found[row] = logits
        return found

    def _reusable(self, cached: list[int], row: int) -> int:
        """How much of the row's prompt is in a cached text. Its last token is always read."""
        return len(os.path.commonprefix([cached, list(self._prompts[row][:-1])]))  # noqa: RUF071

    def _copy_prefix(self, row: int) -> None:
        lengths = [self._reusable(cached, row) for cached in self._cached]
        if (count := max(lengths)) > len(self._cached[row]):
            source = lengths.index(count) * self._length
            for held in (tensor for pair in self._forward.held for tensor in pair):
                held.narrow(2, row * self._length, count).copy_(held.narrow(2, source, count))
            self._cached[row] = list(self._prompts[row][:count])

    def _read(self, parts: list[tuple[int, list[int]]], width: int) -> torch.Tensor:
        """Returns the scores that follow each part, which the cache then holds."""
        batch = self._batch(parts, width)
        logits, made = self._step(batch)
        count = sum(len(tokens) for _, tokens in parts)
        kv_cache.store(
            self._forward.held, made, (batch["bases"] + batch["position_ids"])[0, :count]
        )
        for row, tokens in parts:
            self._cached[row] += tokens
        result: torch.Tensor = logits
        return result

    def _batch(self, parts: list[tuple[int, list[int]]], width: int) -> dict[str, torch.Tensor]:
        """Each part has a row's next tokens. The batch is filled with tokens that stand alone."""
        columns, cache_size = np.zeros((len(_COLUMNS), width), np.int64), self.rows * self._length
        columns[2], last, end = cache_size + np.arange(width), np.zeros(self.rows, np.int64), 0
        for number, (row, tokens) in enumerate(parts):
            done = len(self._cached[row])
            positions = np.arange(done, done + len(tokens))
            own = (tokens, positions, cache_size + end - done, done, row * self._length)
            columns[:, end : end + len(tokens)] = np.broadcast_arrays(*own)
            end += len(tokens)
            last[number] = end - 1
        batch = {
            name: torch.tensor(found[None]) for name, found in zip(_COLUMNS, columns, strict=True)
        }
        return batch | {"logits_to_keep": torch.from_numpy(last)}
