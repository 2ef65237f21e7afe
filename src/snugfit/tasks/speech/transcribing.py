"""Transcribes clips within a budget, and measures the word error rate."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from rapidfuzz.distance import Levenshtein
from torch.nn import functional as F

from snugfit.data.batches import COUNTED, IGNORED, Batch, label_count
from snugfit.data.speech_examples import CtcExamples, SpeechExamples, WhisperExamples
from snugfit.inference.evaluator import Evaluation, Progress, added
from snugfit.inference.forward_passes import Runner
from snugfit.models.generation.batched_seq2seq import BatchedSeq2SeqDecoder, EncodedSource
from snugfit.models.generation.sampling import Decoder, DecoderSize, Request, Sampling, generate
from snugfit.step.eval_step import EvalStep
from snugfit.tasks.base import in_precision
from snugfit.tasks.speech.vocabulary import WhisperTokens

_CLIPS_AT_ONCE = 8

Transcribed = tuple[float, int, str]
"""A clip's mean loss, the number of labels that it is the mean over, and what the model heard."""


def words_of(text: str) -> list[str]:
    """Case and punctuation do not count."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = re.sub(r"(?<=\w)['\N{RIGHT SINGLE QUOTATION MARK}](?=\w)", "", text)
    return "".join(" " if unicodedata.category(s)[0] in "PS" else s for s in text).split()


class Transcriber(ABC):
    """As an evaluator, it takes each clip alone, so the results do not depend on any batch."""

    def __init__(self, runner: Runner, examples: SpeechExamples, tokenizer: Any) -> None:
        self._runner, self._examples, self._tokenizer = runner, examples, tokenizer

    @abstractmethod
    def plan(self) -> None: ...

    @abstractmethod
    def transcribed(self, rows: Sequence[int]) -> Iterator[Transcribed]: ...

    def __call__(self, progress: Progress) -> Evaluation:
        parts = self._runner.workers.run_on_all("evaluating", partial(self._own_sums, progress))
        total, labels, errors, words = added(parts)
        return Evaluation(
            total / labels, len(self._examples), int(labels), {"wer": errors / max(words, 1)}
        )

    def _own_sums(self, progress: Progress) -> list[float]:
        workers, examples, sums = self._runner.workers, self._examples, list[float]()
        rows = range(workers.rank, len(examples), workers.size)
        for row, (loss, count, heard) in zip(rows, self.transcribed(rows), strict=True):
            said = words_of(examples[row]["text"])
            errors = Levenshtein.distance(said, words_of(heard))
            sums = added([sums, [loss * count, count, errors, len(said)]])
            progress(row + 1, len(examples))
        return sums

    def _step_for(self, fn: Any, dynamic: bool) -> EvalStep:
        runner, limits = self._runner, self._runner.resources.limits()
        fn = in_precision(runner.precision, fn)
        return EvalStep(runner.model, fn=fn, exact=runner.exact, dynamic=dynamic, **limits)


class CtcTranscriber(Transcriber):
    def __init__(self, runner: Runner, examples: CtcExamples, tokenizer: Any) -> None:
        super().__init__(runner, examples, tokenizer)
        self._step = self._step_for(_ctc_scores, runner.shares_traces)

    def plan(self) -> None:
        self._step.plan(_heard_in(self._examples.blank(1, int(self._examples.lengths().max()))))

    def transcribed(self, rows: Sequence[int]) -> Iterator[Transcribed]:
        model: Any = self._runner.model
        for row in rows:
            batch = self._examples.batch([row], 1, ())
            scores, labels = self._step(_heard_in(batch))[0].cpu(), batch["labels"][0]
            if (mask := batch.get("attention_mask")) is not None:
                scores = scores[: int(model._get_feat_extract_output_lengths(mask.sum()))]  # noqa: SLF001
            labels, blank = labels[labels != IGNORED], model.config.pad_token_id
            sizes = (torch.tensor(len(scores)), torch.tensor(len(labels)))
            loss = F.ctc_loss(scores, labels, *sizes, blank, zero_infinity=True)
            ids = scores.argmax(1).unique_consecutive()
            heard = self._tokenizer.decode(
                ids[ids != blank], group_tokens=False, skip_special_tokens=True
            )
            yield loss.item(), 1, heard


def _heard_in(batch: Batch) -> Batch:
    return {name: tensor for name, tensor in batch.items() if name not in ("labels", COUNTED)}


def _ctc_scores(model: Any, batch: Batch) -> Any:
    return model(**batch).logits.float().log_softmax(2)


class WhisperTranscriber(Transcriber):
    """The encoder runs once for a clip, for its loss and its transcript. Decoding is greedy."""

    def __init__(
        self,
        runner: Runner,
        examples: WhisperExamples,
        tokenizer: Any,
        tokens: WhisperTokens,
        most_tokens: int,
    ) -> None:
        super().__init__(runner, examples, tokenizer)
        self._clips, self._tokens, self._most_tokens = examples, tokens, most_tokens
        self._step, self._length = (
            self._step_for(_loss_and_states, False),
            int(examples.lengths().max()),
        )
        self._decoder: BatchedSeq2SeqDecoder | None = None
        self._source = EncodedSource(
            runner.model.config.max_source_positions, runner.model.config.d_model
        )

    def plan(self) -> None:
        """The caches are paged, so that they take none of training's memory."""
        runner = self._runner
        self._step.plan(self._examples.blank(1, self._length))
        if self._decoder is None:
            size = DecoderSize(
                min(len(self._examples), _CLIPS_AT_ONCE),
                self._source.width,
                self._most_tokens,
                is_paged=True,
            )
            probe = [
                *self._tokens.opening,
                *self._tokenizer.encode(" The river", add_special_tokens=False),
            ]
            self._decoder = BatchedSeq2SeqDecoder(
                runner.model,
                size,
                probe,
                runner.precision,
                self._source,
                **runner.resources.limits(),
            )

    def transcribed(self, rows: Sequence[int]) -> Iterator[Transcribed]:
        assert self._decoder is not None
        losses = deque[tuple[float, int]]()

        def request(row: int) -> Request:
            loss, states = self._step(batch := self._examples.batch([row], 1, [self._length]))
            self._source.states = states.cpu()
            losses.append((loss.item(), label_count(batch)))
            return Request(self._clips.prefix(row), self._most_tokens)

        decoder = _WithOpening(self._decoder, self._tokens, self._tokenizer.eos_token_id)
        for tokens in generate(
            decoder, map(request, rows), {self._tokenizer.eos_token_id}, Sampling(), 0
        ):
            heard = self._tokenizer.decode([*tokens], skip_special_tokens=True).strip()
            yield *losses.popleft(), heard


def _loss_and_states(model: Any, batch: Batch) -> Any:
    output = model(**batch, use_cache=False)
    return output.loss, output.encoder_last_hidden_state.float()


class _WithOpening:
    """Has each answer begin with its "prompt". Where that lacks a language, the model picks one."""

    first_token: int | None = None

    def __init__(self, decoder: Decoder, tokens: WhisperTokens, end: int) -> None:
        self.rows, self._decoder, self._tokens, self._end = decoder.rows, decoder, tokens, end
        self._choices: dict[int, list[list[int]]] = {}

    def start(self, row: int, prompt: Sequence[int]) -> None:
        languages = [*self._tokens.languages.values()]
        is_open = languages and len(prompt) == len(self._tokens.opening)
        self._choices[row] = ([languages] if is_open else []) + [[token] for token in prompt]
        self._decoder.start(row, prompt)

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[int, torch.Tensor]:
        found = {}
        for row, scores in self._decoder.scores(answers).items():
            is_allowed = torch.zeros(len(scores), dtype=torch.bool)
            if choices := self._choices[row][len(answers[row]) :]:
                is_allowed[choices[0]] = True
            else:
                # All the tokens after the end of text are for control, or are times.
                is_allowed[: self._end + 1] = True
                is_allowed[list(self._tokens.suppressed)] = False
            found[row] = scores.cpu().where(is_allowed, -torch.inf)
        return found
