"""Saves one checkpoint from several workers, and restores it on any number of workers.

Only the leader writes. It fetches the other workers' optimizer state a piece at a time as it
writes, so the checkpoint is the one that a single worker would save, plus each worker's objects.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from snugfit.checkpoint import state_encoding
from snugfit.checkpoint.model_state import Change
from snugfit.checkpoint.save_load import Checkpoint
from snugfit.distributed.consistency import require_same
from snugfit.distributed.process_group import Workers
from snugfit.distributed.sharding import in_sending_order, shards_of
from snugfit.errors import UsageError
from snugfit.graph.costs import PIECE_BYTES
from snugfit.weights.safetensors_io import Computed, in_pieces
from snugfit.weights.storage import type_name

_T = TypeVar("_T")

WORKERS = "workers"
"""The key that a checkpoint's state has if several workers saved it."""


@dataclass(frozen=True)
class _RemoteTensor(Computed):
    """A tensor that another worker holds."""

    def read(self) -> torch.Tensor:
        parts = [torch.empty(0, dtype=self.like.dtype), *self.pieces()]
        return torch.cat(parts).view(self.like.shape)


class DistributedCheckpoint:
    """A `Checkpointer`'s communication with the other workers, if there are any."""

    def __init__(
        self, workers: Workers, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self._workers, self._model, self._shares = workers, model, None
        if optimizer and not workers.is_alone:
            self._shares = shards_of(optimizer, workers.rank, workers.size)

    def with_others(self, own: Callable[[], Any], write: Callable[[list[Any]], _T]) -> _T:
        """Call `write` on the leader, with what `own` returns on each other worker."""
        workers, tensors = self._workers, dict[str, torch.Tensor]()
        sending: dict[str, Iterator[torch.Tensor]] = {}

        def describe() -> Any:
            if not workers.is_alone and any(p.grad is not None for p in self._model.parameters()):
                raise UsageError(
                    "Workers cannot save gradients that wait for an update. Save after the update."
                )
            if workers.is_leader:
                return None
            record = state_encoding.encode(own(), f"the state of worker {workers.rank}", tensors)
            return record, {key: (type_name(t.dtype), t.shape) for key, t in tensors.items()}

        def serve(request: tuple[int, str, int]) -> None:
            rank, key, start = request
            if rank == workers.rank:
                if not start:
                    sending.clear()
                    sending[key] = in_pieces(tensors[key])
                workers.send(next(sending[key]).view(torch.uint8))

        said = workers.run_on_all("saving", describe)
        others = range(1, workers.size)
        return workers.run_on_leader(
            lambda: write([self._decoded(r, *said[r]) for r in others]), serve
        )

    def record(self, others: list[Any], named: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        owners = self._shares.owners if self._shares else {}
        return {"others": others, "owners": {n: owners[p] for n, p in named.items() if p in owners}}

    def require_same(self, checkpoint: Checkpoint | None, directory: Path) -> None:
        facts = {"the checkpoint to restore": checkpoint.path.name if checkpoint else "none"}
        advice = f"Put {directory} on storage that all the workers share."
        require_same(self._workers, facts, "the checkpoints", advice)

    def own_part(self, state: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[Change]]:
        """Return this worker's saved state, or the leader's if the worker count has changed."""
        rank = self._workers.rank
        if rank and self._is_as_before(state):
            return state[WORKERS]["others"][rank - 1], []
        return state, [partial(reseed_worker, rank)]

    def divide(
        self,
        state: Mapping[str, Any],
        named: Mapping[str, torch.Tensor],
        parameters: list[torch.Tensor],
    ) -> list[bool]:
        """Tell which parameters this worker owns. Saved owners keep the order of summation."""
        if (shares := self._shares) is None:
            return [True] * len(parameters)
        if self._is_as_before(state):
            owners = state[WORKERS]["owners"].items()
            shares.reassign(
                {named[name]: int(r) % shares.size for name, r in owners if name in named}
            )
        shares.assign(in_sending_order(self._model, parameters))
        return [*map(shares.owns, parameters)]

    def _is_as_before(self, state: Mapping[str, Any]) -> bool:
        return WORKERS in state and len(state[WORKERS]["others"]) + 1 == self._workers.size

    def _decoded(self, rank: int, record: Any, kinds: Mapping[str, Any]) -> Any:
        remote: Any = {}
        for key, (dtype, shape) in kinds.items():
            like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            remote[key] = _RemoteTensor(like, partial(self._fetched, rank, key, like))
        return state_encoding.decode(record, remote, lazy=True)

    def _fetched(self, rank: int, key: str, like: torch.Tensor) -> Iterator[torch.Tensor]:
        for start in range(0, like.nbytes, PIECE_BYTES):
            buffer = torch.empty(min(PIECE_BYTES, like.nbytes - start), dtype=torch.uint8)
            yield self._workers.ask((rank, key, start), rank, buffer).view(like.dtype)


def joined_state(own: Mapping[str, Any], others: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Merge the workers' optimizer state dicts, each of which covers different parameters."""
    if not others:
        return own
    if not {"state", "param_groups"} <= own.keys():
        raise UsageError(
            "The optimizer's state dict has a layout of its own, so the workers' parts of it "
            "cannot be joined. Use another optimizer."
        )
    states = {number: state for part in (*others, own) for number, state in part["state"].items()}
    return {**own, "state": dict(sorted(states.items()))}


def reseed_worker(rank: int) -> None:
    """Reseed a worker that has the leader's random state, so that their streams differ."""
    if rank:
        seed = (int(torch.randint(2**31, ())) + rank) % 2**31
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
