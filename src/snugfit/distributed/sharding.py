"""Assigns each weight to a worker, and groups gradients and weights into buckets for sending.

A weight's owner gets the sum of its gradients, alone keeps its optimizer state, and sends the
updated weight back. That is the second stage of ZeRO (Rajbhandari et al., 2020), by whole tensors.
The assignment follows from the model and the optimizer, and not from any plan, so workers with
different budgets agree on it without communicating.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from snugfit.planner.plan import Sharing
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.sizes import KIB, MIB, round_up

BUCKET_BYTES, BUCKETS_IN_FLIGHT = 4 * MIB, 6
# Neighbouring small tensors go to one owner as a parcel. Each worker gets at least this many.
_PARCELS = 8
# gloo allocates this much for itself when two sums run at once.
_TRANSPORT_BYTES = 4 * MIB


@dataclass(frozen=True, eq=False)
class Stretch:
    """Elements of a tensor, counted in the order in which they lie in memory."""

    tensor: torch.Tensor
    start: int
    stop: int


@dataclass(frozen=True)
class Bucket:
    owner: int
    stretches: tuple[Stretch, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.stretches[0].tensor.dtype

    @property
    def nbytes(self) -> int:
        return sum(part.stop - part.start for part in self.stretches) * self.dtype.itemsize


class ParameterShards:
    """`order` and `buckets` have the weights that are being trained, the model's last first.

    A backward pass makes their gradients in about that order. A weight keeps its owner when other
    weights are frozen or unfrozen.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.owners: dict[torch.Tensor, int] = {}
        self.order: dict[torch.Tensor, int] = {}
        self.buckets: list[Bucket] = []

    def owns(self, parameter: torch.Tensor) -> bool:
        return self.owners.get(parameter) == self.rank

    def follow(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        trained = in_sending_order(model, (p for p in parameters_of(optimizer) if p.requires_grad))
        if [*map(id, trained)] != [*map(id, self.order)]:
            self.assign(trained)
            self.order = {parameter: place for place, parameter in enumerate(trained)}
            self.buckets = list(buckets_of((p, self.owners[p]) for p in trained))

    def assign(self, parameters: Sequence[torch.Tensor]) -> None:
        """Assign the weights with no owner: each parcel, largest first, to the least loaded."""
        loads = [0] * self.size
        for parameter in filter(self.owners.__contains__, parameters):
            loads[self.owners[parameter]] += parameter.nbytes
        fresh = [parameter for parameter in parameters if parameter not in self.owners]
        for parcel in sorted(_parcels(fresh, self.size), key=_total_bytes, reverse=True):
            owner = loads.index(min(loads))
            loads[owner] += _total_bytes(parcel)
            self.owners |= dict.fromkeys(parcel, owner)

    def reassign(self, owners: Mapping[torch.Tensor, int]) -> None:
        self.owners, self.order = dict(owners), {}

    def sharing(self) -> Sharing:
        owned = (parameter for parameter in self.order if self.owns(parameter))
        return Sharing(
            workers=self.size,
            buckets=len(self.buckets),
            trained_bytes=_total_bytes(self.order),
            owned_bytes=_total_bytes(owned),
            in_flight_bytes=self.slot_bytes * BUCKETS_IN_FLIGHT,
        )

    @property
    def slot_bytes(self) -> int:
        """The size of the buffer for one bucket in flight."""
        return round_up(max([1, *(bucket.nbytes for bucket in self.buckets)]), 64 * KIB)

    @property
    def buffer_bytes(self) -> int:
        transport_bytes = min(_TRANSPORT_BYTES, self.slot_bytes)
        return self.slot_bytes * BUCKETS_IN_FLIGHT + transport_bytes


_shards: "weakref.WeakKeyDictionary[torch.optim.Optimizer, ParameterShards]" = (
    weakref.WeakKeyDictionary()
)


def shards_of(optimizer: torch.optim.Optimizer, rank: int, size: int) -> ParameterShards:
    """Return the optimizer's shards, which a step and a checkpointer share."""
    found = _shards.get(optimizer)
    if found is None or (found.rank, found.size) != (rank, size):
        found = _shards[optimizer] = ParameterShards(rank, size)
    return found


def in_sending_order(
    model: torch.nn.Module, parameters: Iterable[torch.Tensor]
) -> list[torch.Tensor]:
    places: dict[torch.Tensor, int] = {p: place for place, p in enumerate(model.parameters())}
    return sorted(dict.fromkeys(parameters), key=lambda p: places.get(p, len(places)))[::-1]


def buckets_of(
    owned: Iterable[tuple[torch.Tensor, int]], most_bytes: int | None = None
) -> Iterator[Bucket]:
    """Cut tensors into buckets of one owner and one type. A large tensor fills several."""
    stretches: list[Stretch] = []
    kind, free = None, 0
    for tensor, owner in owned:
        start = 0
        while start < tensor.numel():
            if not free or kind != (owner, tensor.dtype):
                if kind:
                    yield Bucket(kind[0], tuple(stretches))
                stretches, kind = [], (owner, tensor.dtype)
                free = (most_bytes or BUCKET_BYTES) // tensor.dtype.itemsize
            stop = min(start + free, tensor.numel())
            stretches.append(Stretch(tensor, start, stop))
            free -= stop - start
            start = stop
    if kind:
        yield Bucket(kind[0], tuple(stretches))


def _parcels(parameters: Sequence[torch.Tensor], size: int) -> Iterator[list[torch.Tensor]]:
    most_bytes = min(BUCKET_BYTES, _total_bytes(parameters) // (_PARCELS * size))
    parcel: list[torch.Tensor] = []
    held_bytes = 0
    for parameter in parameters:
        if parcel and held_bytes + parameter.nbytes > most_bytes:
            yield parcel
            parcel, held_bytes = [], 0
        parcel.append(parameter)
        held_bytes += parameter.nbytes
    if parcel:
        yield parcel


def _total_bytes(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.nbytes for parameter in parameters)
