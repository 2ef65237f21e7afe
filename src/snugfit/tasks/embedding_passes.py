"""Embeds texts outside the training step: to give a whole batch its negatives, and to evaluate.

A batch that is more than one chunk is first embedded with no gradients. The loss on those vectors
gives each its gradient, and the step then takes a chunk at a time (Gao et al., 2021).
"""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch.nn import functional as F

from snugfit.data.batches import Batch
from snugfit.data.embedding_examples import EmbeddingExamples, Text
from snugfit.data.token_store import DiskList
from snugfit.inference import ranking
from snugfit.inference.evaluator import Evaluation, InferenceTask, Progress, added
from snugfit.inference.forward_passes import ForwardPasses, LengthStep, Runner
from snugfit.models.embedder import Embedder
from snugfit.runtime.snapshot import Snapshot
from snugfit.step.eval_step import CommandEvalStep
from snugfit.tasks import embedding_losses
from snugfit.tracing.model_call import computing_in

_EVALUATED_AT_ONCE, _COMPARED_AT_ONCE, _SORTED_CHUNKS = 64, 512, 8


def embed(embedder: Embedder, precision: str, model: Any, batch: Batch) -> torch.Tensor:
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    with computing_in(precision, batch["input_ids"].device):
        return embedder(model(**inputs, **options)[0], batch["pooled"])


class ChunkStep(LengthStep):
    def __init__(
        self,
        runner: Runner,
        embedder: Embedder,
        examples: EmbeddingExamples,
        longest: int,
        **mode: bool,
    ) -> None:
        self._examples, size = examples, examples.chunk_size
        fn = partial(embed, embedder, runner.precision)
        super().__init__(runner, fn, lambda n: examples.inputs([], size, [n]), longest, **mode)

    def vectors(self, texts: Iterable[Text]) -> Iterator[torch.Tensor]:
        """Yields them in order. They are sorted by length only a few chunks at a time."""
        examples, coming = self._examples, iter(texts)
        while some := [*islice(coming, _SORTED_CHUNKS * examples.chunk_size)]:
            found = dict[int, torch.Tensor]()
            for places in examples.chunks(some):
                inputs = examples.inputs(
                    [some[n] for n in places], examples.chunk_size, self.lengths
                )
                found |= zip(places, self(inputs).cpu(), strict=False)
            yield from map(found.__getitem__, range(len(some)))


class EmbeddingPasses(ForwardPasses):
    def __init__(
        self,
        task: InferenceTask,
        runner: Runner,
        embedder: Embedder,
        examples: EmbeddingExamples,
        longest: int,
    ) -> None:
        super().__init__(task, runner)
        self._embedder, self._examples = embedder, examples
        self._first = ChunkStep(runner, embedder, examples, longest, keeps_mode=True)

    def evaluator(self, examples: Any, batch_tokens: int) -> "_RetrievalEvaluator":
        step = ChunkStep(self.runner, self._embedder, examples, int(examples.lengths().max()))
        return _RetrievalEvaluator(step, examples, self.runner)

    @cached_property
    def training_steps(self) -> Mapping[str, CommandEvalStep]:
        return {} if self._examples.is_direct else {"first": self._first.step}

    def plan(self) -> None:
        if self.training_steps:
            self._first.plan()

    def seconds(self, update: Sequence[Sequence[int]], is_repeat: bool) -> float:
        longest = self._first.lengths[-1]
        work = sum(self._examples.work(rows, len(rows), longest) for rows in update)
        return work * self._first.plan().step_seconds if self.training_steps else 0

    def batches(
        self,
        update: Sequence[Sequence[int]],
        lengths: Sequence[int],
        usual: Callable[[], list[Batch | None]],
    ) -> list[Batch | None]:
        """The step takes the chunks in this order too, so it draws the same dropout masks."""
        if self._examples.is_direct:
            return usual()
        snapshot = Snapshot(generators=self.runner.resources.device.generators)
        try:
            found = [self._chunks_of(rows, lengths) for rows in update]
        finally:
            snapshot.restore()
        examples = sum(map(len, update))
        loss = sum(part[0] * len(rows) for part, rows in zip(found, update, strict=True)) / examples
        # The step takes the mean over the chunks of all the workers.
        count = sum(chunk_count for _, chunk_count, _ in found)
        return [
            self._examples.chunk(inputs, gradients * (count * len(rows) / examples), loss)
            for rows, (_, _, chunks) in zip(update, found, strict=True)
            for inputs, gradients in chunks
        ]

    def _chunks_of(
        self, rows: Sequence[int], lengths: Sequence[int]
    ) -> tuple[float, int, list[tuple[Batch, torch.Tensor]]]:
        """A batch's loss, its number of chunks, and this worker's inputs with their gradients."""
        examples, workers = self._examples, self.runner.workers
        texts, scores = examples.gathered(rows)
        chunks = [*examples.chunks(texts)]
        own = chunks[workers.rank :: workers.size]
        inputs = [
            examples.inputs([texts[n] for n in at], examples.chunk_size, lengths) for at in own
        ]
        embeddings = torch.zeros(len(texts), examples.width)

        def embed_own() -> list[str]:
            for places, batch in zip(own, inputs, strict=True):
                embeddings[places] = self._first(batch)[: len(places)].cpu()
            sent = [] if workers.is_alone else own
            return [base64.b64encode(embeddings[at].numpy().tobytes()).decode() for at in sent]

        for rank, parts in enumerate(workers.run_on_all("embedding a batch", embed_own)):
            for places, part in zip(chunks[rank :: workers.size], parts, strict=False):
                embeddings[places] = _matrix([base64.b64decode(part)], examples.width)
        keys = torch.tensor([text.key for text in texts])
        loss, gradients = embedding_losses.loss_and_gradients(
            embeddings, keys, scores, examples.is_scored
        )
        return loss, len(chunks), [(b, gradients[at]) for b, at in zip(inputs, own, strict=True)]


def _matrix(rows: Iterable[bytes], width: int) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(rows), dtype=torch.float32).view(-1, width)


class _RetrievalEvaluator:
    """Each anchor seeks its matches among all the held-out documents, whose vectors are on disk.

    The loss is for batches of a fixed size, so that it does not depend on the job's.
    """

    def __init__(self, step: ChunkStep, examples: EmbeddingExamples, runner: Runner) -> None:
        self._step, self._examples, self._runner = step, examples, runner

    def plan(self) -> None:
        self._step.plan()

    def __call__(self, progress: Progress) -> Evaluation:
        loss, metrics = self._runner.workers.run_on_leader(partial(self._measured, progress))
        return Evaluation(loss, len(self._examples), len(self._examples), metrics)

    def _measured(self, progress: Progress) -> tuple[float, dict[str, float]]:
        examples, vectors = self._examples, DiskList(self._runner.resources.scratch)
        # An anchor may have another prompt than the same text has as a document.
        anchors, documents = dict[int, int](), dict[int, int]()

        def distinct() -> Iterator[Text]:
            for row in range(len(examples)):
                for side, text in enumerate(examples.texts_of(row)):
                    if text.key not in (places := documents if side else anchors):
                        places[text.key] = len(anchors) + len(documents)
                        yield text
                progress(row + 1, len(examples))

        def read(places: Iterable[int]) -> torch.Tensor:
            return _matrix(map(vectors.__getitem__, places), examples.width)

        for vector in self._step.vectors(distinct()):
            vectors.add(F.normalize(vector, dim=0).numpy().tobytes())
        total, alike, every_score, matches = 0.0, [], [], defaultdict[int, set[int]](set)
        for start in range(0, len(examples), _EVALUATED_AT_ONCE):
            texts, scores = examples.gathered(
                range(len(examples))[start : start + _EVALUATED_AT_ONCE]
            )
            count, keys = len(scores), [text.key for text in texts]
            found = read(
                [*map(anchors.__getitem__, keys[:count]), *map(documents.__getitem__, keys[count:])]
            )
            loss = embedding_losses.loss_of(found, torch.tensor(keys), scores, examples.is_scored)
            total += count * loss.item()
            alike += (found[:count] * found[count : 2 * count]).sum(1).tolist()
            every_score += scores.tolist()
            for anchor, match in zip(keys[:count], keys[count:], strict=False):
                matches[anchor].add(match)
        if not examples.is_scored:
            return total / len(examples), _retrieval(read, anchors, documents, matches)
        varies = min(np.ptp(alike), np.ptp(every_score)) > 0
        correlation = float(stats.spearmanr(alike, every_score).statistic) if varies else 0.0
        return total / len(examples), {"spearman": correlation}


def _retrieval(
    read: Callable[[Iterable[int]], torch.Tensor],
    anchors: Mapping[int, int],
    documents: Mapping[int, int],
    matches: Mapping[int, set[int]],
) -> dict[str, float]:
    """A copy of an anchor among the documents is passed over, unless it is the match."""
    queries, corpus, totals = [*anchors], [*documents], list[float]()
    for start in range(0, len(queries), _COMPARED_AT_ONCE):
        own = queries[start : start + _COMPARED_AT_ONCE]
        vectors = read(map(anchors.__getitem__, own))
        best, keys = torch.zeros(len(own), 0), torch.zeros(len(own), 0, dtype=torch.int64)
        for first in range(0, len(corpus), _COMPARED_AT_ONCE):
            some = corpus[first : first + _COMPARED_AT_ONCE]
            scores = torch.cat([best, vectors @ read(map(documents.__getitem__, some)).T], 1)
            best, places = scores.topk(min(ranking.DEPTH + 1, scores.shape[1]))
            keys = torch.cat([keys, torch.tensor(some).expand(len(own), -1)], 1).gather(1, places)
        for query, found in zip(own, keys.tolist(), strict=True):
            wanted = matches[query]
            gains = [float(key in wanted) for key in found if key != query or key in wanted]
            totals = added([totals, ranking.ranking_scores(gains, [1.0] * len(wanted))])
    return {name: total / len(queries) for name, total in zip(ranking.NAMES, totals, strict=True)}
