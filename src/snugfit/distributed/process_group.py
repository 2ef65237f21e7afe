"""The workers of a job, and the collective calls between them.

Every worker makes the same calls in the same order. A failure on one worker is held until the next
collective, and is then raised on all, so none is left waiting. A lone worker just does the work.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from snugfit import errors
from snugfit.devices.registry import DEVICES
from snugfit.errors import SnugfitError, UsageError, WorkerError

_T = TypeVar("_T")

Group = Any
"""A `ProcessGroup`, None for the default one if there is one, or False to work alone."""
Wait = Callable[[], None]

# Every gather starts with a message of this size, so that workers at different calls can still
# report the mismatch.
_FIRST_BYTES, _LENGTH_BYTES = 512, 4
_HEARTBEAT_SECONDS = 1.0
_LEADING = "waiting for worker 0"
_HOST = torch.device("cpu")


class Workers:
    """This process is worker `rank` of `size`. `have_failed` says that all have raised an error."""

    def __init__(self, group: Group = None) -> None:
        is_given = dist.is_available() and isinstance(group, dist.ProcessGroup)
        if not (is_given or group is None or group is False):
            raise UsageError(
                f"group must be a process group that this worker is in, or False, not {group!r}."
            )
        self._group: Any = group if is_given else None
        self.rank, self.size = 0, 1
        self.have_failed = False
        if is_given or (group is None and dist.is_available() and dist.is_initialized()):
            self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)
        self._backend = "" if self.is_alone else str(dist.get_backend(self._group))
        self._failure: str | None = None
        self._lock = threading.RLock()

    @property
    def is_alone(self) -> bool:
        return self.size == 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def carrier_for(self, place: torch.device) -> torch.device:
        """Choose the device to send a tensor from: the CPU for gloo, and a GPU for NCCL."""
        if place.type != "cpu":
            own = DEVICES[place.type].collectives
            return place if own and own in self._backend else _HOST
        for name, kind in DEVICES.items():
            if name != "cpu" and self._backend.removeprefix(f"{name}:") == kind.collectives:
                return kind.at(None).place
        return place

    def gather(self, doing: str, item: Any) -> list[Any]:
        """Return each worker's JSON `item`. `doing` names the call, as in "taking a step"."""
        if self.is_alone:
            return [item]
        text = json.dumps([doing, item]).encode()
        framed = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        found = self._all_bytes(framed[:_FIRST_BYTES], _FIRST_BYTES)
        ends = [_LENGTH_BYTES + int.from_bytes(f[:_LENGTH_BYTES], "little") for f in found]
        if max(ends) > _FIRST_BYTES:
            found = self._all_bytes(framed, max(ends))
        said = [json.loads(f[_LENGTH_BYTES:end]) for f, end in zip(found, ends, strict=True)]
        for rank, (other, _) in enumerate(said):
            if other != said[0][0]:
                self._failure = (
                    f"The workers are out of step: worker 0 is {said[0][0]}, and worker {rank} is "
                    f"{other}. All must make the same calls, in the same order."
                )
                raise WorkerError(self._failure)
        return [item for _, item in said]

    def run_on_all(self, doing: str, work: Callable[[], _T]) -> list[_T]:
        """Return each worker's result of `work`. If it fails on any worker, it fails on all."""
        if self.is_alone:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._raise_first(self.gather(doing, {"error": _described(error)}), error)
            raise
        outcomes = self.gather(doing, {"result": result})
        self._raise_first(outcomes, None)
        return [outcome["result"] for outcome in outcomes]

    def own(self, doing: str, work: Callable[[], _T]) -> _T:
        """Like `run_on_all`, but return only this worker's result, which is not sent."""
        results: list[_T] = []
        self.run_on_all(doing, lambda: results.append(work()))
        return results[0]

    def run_on_leader(
        self, work: Callable[[], _T], serve: Callable[[Any], None] = lambda _: None
    ) -> _T:
        """Run `work` on the leader with no timeout, and give every worker its result or error.

        Meanwhile the other workers call `serve` for each request that the leader makes with `ask`.
        """
        if self.is_alone:
            return work()
        if not self.is_leader:
            while not {"result", "error"} & (said := self.gather(_LEADING, None)[0]).keys():
                if "request" in said:
                    serve(said["request"])
            self._raise_first([said], None)
            found: _T = said["result"]
            return found
        try:
            with self._heartbeats():
                result = work()
        except Exception as error:
            self.gather(_LEADING, {"error": _described(error)})
            self.have_failed = True
            raise
        self.gather(_LEADING, {"result": result})
        return result

    def ask(self, request: Any, sender: int, answer: torch.Tensor) -> torch.Tensor:
        """From the leader's work, ask worker `sender` to `send` a tensor shaped like `answer`."""
        with self._lock:
            self.gather(_LEADING, {"request": request})
            with self._translating_errors():
                carried = answer.to(self.carrier_for(answer.device))
                dist.recv(carried, group=self._group, group_src=sender)
        return carried.to(answer.device)

    def send(self, answer: torch.Tensor) -> None:
        with self._translating_errors():
            dist.send(answer.to(self.carrier_for(_HOST)), group=self._group, group_dst=0)

    def start_sum(self, vector: torch.Tensor, owner: int) -> Wait:
        """Start summing all the vectors into the owner's. The other workers' are overwritten."""
        with self._translating_errors():
            options = {"group": self._group, "group_dst": owner, "async_op": True}
            return self._waiter(dist.reduce(_real(vector), **options))

    def start_copy(self, vector: torch.Tensor, owner: int) -> Wait:
        """Start copying the owner's vector to every worker.

        The CPU uses sends, because gloo's broadcasts hardly use a link both ways at once and take
        up to twice as long.
        """
        sent, group = vector.view(torch.uint8), self._group
        with self._translating_errors():
            if not sent.is_cpu:
                options = {"group": group, "group_src": owner, "async_op": True}
                return self._waiter(dist.broadcast(sent, **options))
            if owner != self.rank:
                return self._waiter(dist.irecv(sent, group=group, group_src=owner))
            others = (rank for rank in range(self.size) if rank != owner)
            return self._waiter(*(dist.isend(sent, group=group, group_dst=r) for r in others))

    def _waiter(self, *works: Any) -> Wait:
        def wait() -> None:
            with self._translating_errors():
                for work in works:
                    work.wait()

        return wait

    def _all_bytes(self, own: bytes, count: int) -> list[bytes]:
        sent = torch.frombuffer(bytearray(own.ljust(count, b"\0")), dtype=torch.uint8)
        sent = sent.to(self.carrier_for(_HOST))
        received = [torch.empty_like(sent) for _ in range(self.size)]
        with self._translating_errors():
            dist.all_gather(received, sent, group=self._group)
        return [part.cpu().numpy().tobytes() for part in received]

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raise a lost connection as `WorkerError`, and never wait on a failed group again."""
        if self._failure:
            raise WorkerError(self._failure)
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            how = "A worker has ended, or its connection has broken"
            if "timed out" in str(error).lower():
                how = f"A worker has given no answer for {time.monotonic() - start:.0f} s"
            self._failure = f"{how}. Start them all again, to go on from the last checkpoint."
            raise WorkerError(self._failure) from error

    @contextmanager
    def _heartbeats(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not (done.wait(_HEARTBEAT_SECONDS) or self._failure):
                try:
                    with self._lock:
                        self.gather(_LEADING, {})
                except WorkerError:
                    # The leader raises this error at its next collective.
                    return

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _raise_first(self, outcomes: list[Mapping[str, Any]], own: Exception | None) -> None:
        """Raise the first worker's error, unless the caller should re-raise `own` as it is."""
        failed = {rank: found["error"] for rank, found in enumerate(outcomes) if "error" in found}
        if not failed:
            return
        self.have_failed = True
        rank, (kind, text, others) = next(iter(failed.items()))
        is_common = all(found.get("error") == failed[rank] for found in outcomes)
        if own and (is_common or not isinstance(own, SnugfitError)):
            return
        message = text if is_common else f"Worker {rank}: {text}"
        raise getattr(errors, kind)(message, *others) from own


ALONE = Workers(False)


def workers_of(group: Group) -> Workers:
    """Wrap a process group. snugfit's own callers may pass the `Workers` that they have."""
    return group if isinstance(group, Workers) else Workers(group)


def _described(error: Exception) -> list[Any]:
    """Describe an error by the name of a class in `errors`, and that class's arguments."""
    if not isinstance(error, SnugfitError):
        return [WorkerError.__name__, f"{type(error).__name__}: {error}", []]
    kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
    text, *others = error.fields()
    return [kind.__name__, text, others]


def _real(vector: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(vector) if vector.is_complex() else vector
