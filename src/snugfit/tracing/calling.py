"""Calls a model on a batch in the usual way."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


def call_on(model: Any, batch: Any) -> Any:
    """A dict is the model's keyword arguments, and a tuple or a list its positional ones."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    if any(training for _, training in modes):
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                # From the top down, and by its own method, which may do more than set the flag.
                module.train(training)
