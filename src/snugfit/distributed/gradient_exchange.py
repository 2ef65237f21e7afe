"""Sends gradients to their owners during the backward pass, and the updated weights back.

Buckets go through a ring of buffers. One buffer is filled while the others are in flight, and the
step waits only when the ring is full. Even if a step fails, every bucket is sent once, in order.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, zip_longest

import torch

from snugfit.distributed.process_group import Wait, Workers
from snugfit.distributed.sharding import (
    BUCKETS_IN_FLIGHT,
    Bucket,
    ParameterShards,
    Stretch,
    buckets_of,
)
from snugfit.errors import UsageError
from snugfit.runtime import chunking
from snugfit.weights.stored_weight import StoredWeight, replace_contents

_Arrival = Callable[[Bucket, torch.Tensor], None]


class _Ring:
    """A ring of buffers. `arrive` is called for each finished bucket, in the order of sending."""

    def __init__(self, memory: torch.Tensor, arrive: _Arrival) -> None:
        self._slots, self._arrive = memory, arrive
        self._count = 0
        self._in_flight: deque[tuple[Bucket, torch.Tensor, Wait]] = deque()

    def buffer_for(self, bucket: Bucket) -> torch.Tensor:
        """Return the next free buffer, which stays the same until the bucket is launched."""
        if len(self._in_flight) == len(self._slots):
            self._finish_oldest()
        return self._slots[self._count % len(self._slots), : bucket.nbytes].view(bucket.dtype)

    def launch(self, bucket: Bucket, start: Callable[[torch.Tensor, int], Wait]) -> None:
        vector = self.buffer_for(bucket)
        self._in_flight.append((bucket, vector, start(vector, bucket.owner)))
        self._count += 1

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        bucket, vector, wait = self._in_flight.popleft()
        wait()
        self._arrive(bucket, vector)


class GradientExchange:
    """Sums gradients on their owners, through buffers on the `carrier` device.

    `new_gradient` allocates a gradient for a weight that has no `.grad`. `used` holds the weights
    for which this worker had a gradient in the last exchange.
    """

    def __init__(
        self,
        workers: Workers,
        shards: ParameterShards,
        new_gradient: Callable[[torch.Tensor], torch.Tensor],
        carrier: torch.device,
    ) -> None:
        self.used: set[torch.Tensor] = set()
        self._workers, self._shards, self._new_gradient = workers, shards, new_gradient
        self._memory = torch.empty((BUCKETS_IN_FLIGHT, 0), dtype=torch.uint8, device=carrier)
        self._awaited: set[torch.Tensor] | None = None
        self._start_over()

    @property
    def resident_bytes(self) -> int:
        return self._memory.nbytes

    def expect(self, parameters: Iterable[torch.Tensor]) -> None:
        """Call this before an update's last backward pass, which will `offer` `parameters`."""
        self._awaited = set(parameters)

    def offer(self, parameter: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
        """Mark a gradient as final. A given `gradient` must be next in order, and is sent now."""
        if self._awaited is None:
            return
        self._awaited.discard(parameter)
        while self._waiting and (tensor := self._waiting[0][1].tensor) not in self._awaited:
            is_given = tensor is parameter and gradient is not None
            self._send_next(gradient if is_given else tensor.grad)

    def finish_sums(self) -> None:
        """Send the rest, so that each owner has the sum in `.grad`, and no other worker has one."""
        while self._waiting:
            self._send_next(self._waiting[0][1].tensor.grad)
        self._ring.drain()

    def abandon_sums(self) -> None:
        """Send zeros after a failure, because the other workers are waiting for the buckets."""
        self._is_abandoned = True
        while self._waiting:
            self._send_next(None)
        self._ring.drain()

    def begin(self) -> None:
        """Call this before any gradient of an update is sent."""
        slot_bytes = self._shards.slot_bytes
        if slot_bytes != self._memory.shape[1]:
            self._memory = self._memory[:, :0].clone()
            self._memory = self._memory.new_zeros((BUCKETS_IN_FLIGHT, slot_bytes))
        self._start_over()
        for bucket in self._shards.buckets:
            self._waiting += ((bucket, stretch, start) for stretch, start in _placed(bucket))

    def end(self) -> None:
        self._awaited = None

    def spread(self, buffers: Sequence[torch.Tensor]) -> None:
        """Send every worker each weight from its owner, and `buffers` from the leader."""
        rank, weights = self._workers.rank, self._shards.buckets
        # Owners take turns, so that each link carries both ways at once.
        by_owner = ([b for b in weights if b.owner == r] for r in range(self._workers.size))
        in_turn = filter(None, chain.from_iterable(zip_longest(*by_owner)))
        others = buckets_of(((buffer, 0) for buffer in buffers), self._memory.shape[1])

        def arrive(bucket: Bucket, vector: torch.Tensor) -> None:
            for stretch, part in _parts(bucket, vector) if bucket.owner != rank else ():
                if isinstance(stretch.tensor, StoredWeight):
                    replace_contents(stretch.tensor, stretch.tensor.decoded())
                _write(stretch.tensor, stretch, part)
                torch.autograd.graph.increment_version(stretch.tensor)

        ring = _Ring(self._memory, arrive)
        for bucket in chain(in_turn, others):
            for stretch, part in _parts(bucket, ring.buffer_for(bucket)):
                if bucket.owner == rank:
                    _read(stretch.tensor, stretch, part)
            ring.launch(bucket, self._workers.start_copy)
        ring.drain()

    def _start_over(self) -> None:
        self.used, self._is_abandoned = set(), False
        self._waiting: deque[tuple[Bucket, Stretch, int]] = deque()
        self._ring = _Ring(self._memory, self._take_sum)

    def _send_next(self, gradient: torch.Tensor | None) -> None:
        bucket, stretch, start = self._waiting[0]
        parameter, is_owned = stretch.tensor, bucket.owner == self._workers.rank
        part = self._ring.buffer_for(bucket)[start : start + stretch.stop - stretch.start]
        if gradient is not None and gradient.is_sparse:
            raise UsageError(
                "Workers cannot share sparse gradients. Make the embeddings with sparse=False."
            )
        if not stretch.start and gradient is not None:
            self.used.add(parameter)
        # The first sums of a large weight may have arrived in a `.grad` that it did not have.
        if gradient is None or parameter not in self.used:
            part.zero_()
        else:
            _read(gradient, stretch, part)
        if stretch.stop == parameter.numel() and not is_owned:
            parameter.grad = None
        if stretch is bucket.stretches[-1]:
            self._ring.launch(bucket, self._workers.start_sum)
        self._waiting.popleft()

    def _take_sum(self, bucket: Bucket, vector: torch.Tensor) -> None:
        if bucket.owner != self._workers.rank or self._is_abandoned:
            return
        for stretch, part in _parts(bucket, vector):
            parameter = stretch.tensor
            if isinstance(parameter, StoredWeight):
                # The weight is still stored, because none of this worker's plans has used it.
                replace_contents(parameter, parameter.decoded())
            if parameter.grad is None:
                parameter.grad = self._new_gradient(parameter)
            _write(parameter.grad, stretch, part)


def _placed(bucket: Bucket) -> Iterator[tuple[Stretch, int]]:
    start = 0
    for stretch in bucket.stretches:
        yield stretch, start
        start += stretch.stop - stretch.start


def _parts(bucket: Bucket, vector: torch.Tensor) -> Iterator[tuple[Stretch, torch.Tensor]]:
    return ((s, vector[start : start + s.stop - s.start]) for s, start in _placed(bucket))


def _ordered(tensor: torch.Tensor, stretch: Stretch) -> torch.Tensor:
    """Permute `tensor` into the memory order of the stretch's own tensor."""
    return tensor.detach().permute(chunking.memory_order(stretch.tensor))


def _read(tensor: torch.Tensor, stretch: Stretch, part: torch.Tensor) -> None:
    source = _ordered(tensor, stretch).reshape(-1)[stretch.start : stretch.stop]
    if in_file := chunking.stretch_of(source):
        in_file.read_into(part)
    else:
        part.copy_(source)


def _write(tensor: torch.Tensor, stretch: Stretch, part: torch.Tensor) -> None:
    ordered = _ordered(tensor, stretch)
    dense = ordered.contiguous()
    target = dense.view(-1)[stretch.start : stretch.stop]
    if in_file := chunking.stretch_of(target):
        in_file.write(part)
    else:
        target.copy_(part)
    if dense is not ordered:
        ordered.copy_(dense)
