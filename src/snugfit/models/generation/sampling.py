"""The loop that generates an answer, and how it chooses each token."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from snugfit.errors import NonFiniteError

NextScores = Callable[[Sequence[int]], torch.Tensor]
"""Gives the scores of the token after the answer so far, which grows by one at each call."""


class Decoder(Protocol):
    """`first_token` is forced at the start of every answer."""

    first_token: int | None

    def start(self, prompt: Sequence[int]) -> NextScores: ...


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def choose(self, logits: torch.Tensor, generator: torch.Generator) -> int:
        if logits.isnan().any():
            raise NonFiniteError("The model's scores are NaN. Check its weights and --precision.")
        if not self.temperature:
            return int(logits.argmax())
        scores, tokens = logits.cpu().double().sort(descending=True, stable=True)
        chances = ((scores[: self.top_k] - scores[0]) / self.temperature).softmax(0)
        chances[1:][chances.cumsum(0)[:-1] >= self.top_p] = 0
        return int(tokens[torch.multinomial(chances, 1, generator=generator)])


def generate(
    decoder: Decoder,
    prompt: Sequence[int],
    count: int,
    stops: Collection[int],
    sampling: Sampling,
    generator: torch.Generator,
) -> Iterator[int]:
    """Yields up to `count` tokens. The token that stops the answer is not among them."""
    next_scores, answer = decoder.start(prompt), list[int]()
    for _ in range(count):
        token = None if answer else decoder.first_token
        if token is None:
            token = sampling.choose(next_scores(answer), generator)
        if token in stops:
            return
        answer.append(token)
        yield token
