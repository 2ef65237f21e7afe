"""The loop that generates answers, several at a time, and how it chooses each token."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from snugfit.errors import NonFiniteError

PROBE = "The river runs past the old mill and on to the sea."
"""Ordinary text, on which rounding is tame, for checking how a model uses a cache."""

# For each row, so many answers may be finished and wait for an earlier one.
_MOST_WAITING = 8
# With a step of 1, the next seed would give the same answers, moved along by one.
_SEED_STEP = 0x9E3779B97F4A7C15


class DecoderSize(NamedTuple):
    """For so many `prompts` of up to `width` tokens. The decoder's text has up to `tokens`.

    A cache that `is_paged` is in a file whatever the budget, and so takes no memory from training.
    """

    prompts: int
    width: int
    tokens: int
    is_paged: bool = False


class Request(NamedTuple):
    prompt: Sequence[int]
    most_tokens: int


class Decoder(Protocol):
    """Writes an answer in each of its `rows`. `first_token` is forced at the start of every one."""

    first_token: int | None
    rows: int

    def start(self, row: int, prompt: Sequence[int]) -> None: ...

    def scores(self, answers: Mapping[int, Sequence[int]]) -> Mapping[int, torch.Tensor]:
        """The scores of the token after each row's answer, which then grows by one.

        It may leave some rows out, for a later call.
        """


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def choose(self, logits: torch.Tensor, generator: torch.Generator) -> int:
        best, likeliest = logits.max(0)
        if best.isnan():
            raise NonFiniteError("The model's scores are NaN. Check its weights and --precision.")
        if not self.temperature:
            return int(likeliest)
        scores, tokens = logits.cpu().double().sort(descending=True, stable=True)
        chances = ((scores[: self.top_k] - scores[0]) / self.temperature).softmax(0)
        chances[1:][chances.cumsum(0)[:-1] >= self.top_p] = 0
        return int(tokens[torch.multinomial(chances, 1, generator=generator)])


@dataclass(eq=False)
class _Writing:
    most_tokens: int
    generator: torch.Generator
    tokens: list[int] = field(default_factory=list)


def generate(
    decoder: Decoder,
    requests: Iterable[Request],
    stops: Collection[int],
    sampling: Sampling,
    seed: int,
    keeps_stop: bool = False,
) -> Iterator[Iterator[int]]:
    """Yields the tokens of each answer, in order, and the one that stops it if it `keeps_stop`.

    A row takes the next request as soon as it is free. Each answer draws from a generator of its
    own, so it does not depend on the others or on the number of rows.
    """
    coming, waiting, writing = enumerate(requests), deque[_Writing](), dict[int, _Writing]()

    def add(row: int, token: int) -> None:
        answer = writing[row]
        answer.tokens += [] if token in stops and not keeps_stop else [token]
        if token in stops or len(answer.tokens) == answer.most_tokens:
            del writing[row]

    def fill_rows() -> None:
        for row in range(decoder.rows):
            has_room = len(waiting) < _MOST_WAITING * decoder.rows
            if row not in writing and has_room and (found := next(coming, None)):
                number, (prompt, most_tokens) = found
                generator = torch.Generator().manual_seed((seed + number * _SEED_STEP) % 2**64)
                waiting.append(writing.setdefault(row, _Writing(most_tokens, generator)))
                decoder.start(row, prompt)
                if decoder.first_token is not None:
                    add(row, decoder.first_token)

    def tokens_of(answer: _Writing) -> Iterator[int]:
        done = 0
        while done < len(answer.tokens) or answer in writing.values():
            if done < len(answer.tokens):
                yield answer.tokens[done]
                done += 1
                continue
            fill_rows()
            for row, scores in decoder.scores({r: a.tokens for r, a in writing.items()}).items():
                add(row, sampling.choose(scores, writing[row].generator))

    fill_rows()
    while waiting:
        yield (tokens := tokens_of(waiting.popleft()))
        deque(tokens, maxlen=0)
        fill_rows()


def padded(ids: Sequence[int], width: int) -> torch.Tensor:
    return torch.tensor([[*ids, *[0] * (width - len(ids))]])
