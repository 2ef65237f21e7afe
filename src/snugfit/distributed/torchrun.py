"""Joins the process group that torchrun has prepared, if it has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from snugfit.devices.registry import DEVICES
from snugfit.distributed.process_group import Workers
from snugfit.errors import UsageError, WorkerError


@contextmanager
def joined(timeout_seconds: float, may_use_gpus: bool = False) -> Iterator[Workers]:
    """Join the group. No worker then waits longer than `timeout_seconds` for another."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or (dist.is_available() and dist.is_initialized()):
        yield Workers()
        return
    if not (dist.is_available() and dist.is_gloo_available()):
        raise UsageError("This build of PyTorch has no gloo, so it cannot train with workers.")
    timeout = timedelta(seconds=timeout_seconds)
    try:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
        # The store outlives a restart, and still has the addresses of the workers that ended.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(attempt, store)  # type: ignore[attr-defined]
        backend = _backend(may_use_gpus)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    except ValueError as error:
        raise UsageError(
            f"WORLD_SIZE is set, but the workers cannot meet: {error}. Start the command with "
            "torchrun, or unset WORLD_SIZE."
        ) from None
    except RuntimeError as error:
        raise WorkerError(
            f"The workers could not meet within {timeout_seconds:g} s: "
            f"{str(error).splitlines()[0].rstrip('.')}. Check that all have started, and that "
            "GLOO_SOCKET_IFNAME names the network between them."
        ) from None
    try:
        yield Workers()
    finally:
        dist.destroy_process_group()


def _backend(may_use_gpus: bool) -> str:
    usable = [
        f"{name}:{kind.collectives}"
        for name, kind in DEVICES.items()
        if kind.collectives and kind.is_available() and dist.is_backend_available(kind.collectives)
    ]
    return ",".join(usable) if may_use_gpus and len(usable) > 1 else "gloo"
