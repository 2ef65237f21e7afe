"""Lets a trainer load its own checkpoint within the budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config

from snugfit import system
from snugfit.compiler import trial_room
from snugfit.compiler.budget import PLANNING_BYTES
from snugfit.compiler.context import make_context
from snugfit.compiler.options import user_options
from snugfit.devices.registry import device_of
from snugfit.weights import scratch


def is_tight(model: torch.nn.Module, path: Path, options: dict[str, Any]) -> bool:
    """Whether reading the checkpoint into memory might leave too little room to plan."""
    budget, device = user_options(**options).budget, device_of(model)
    if budget is None or not device.is_host:
        return False
    # The weights are there twice for a while.
    nbytes = 2 * sum(file.stat().st_size for file in _files_in(path))
    return budget == "min" or device.held_bytes() + nbytes + PLANNING_BYTES > budget


@contextmanager
def mapped(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    path: Path,
    options: dict[str, Any],
) -> Iterator[None]:
    """Inside, the checkpoint's files are mapped, and each page is let go soon after it is read.

    The weights and the optimizer's state end up paged, until a plan brings them in.
    """
    context = make_context(device_of(model), user_options(**options), optimizer)
    let_go = partial(system.drop_pages_of, _files_in(path))
    with scratch.releasing(let_go), config.patch("load.mmap", True):  # type: ignore[attr-defined]
        trial_room.page_out(model, context)
        yield
        trial_room.page_out(model, context)
    for state in optimizer.state.values() if optimizer else ():
        # Nothing may stay in the checkpoint's file, which the trainer may write again.
        left = {k: t for k, t in state.items() if torch.is_tensor(t) and not scratch.locate(t)}
        state.update({key: tensor.clone() for key, tensor in left.items()})
        let_go()


def _files_in(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]
