"""Which of a model's tensors a checkpoint stores, and how they are put back."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from snugfit.checkpoint import fingerprints
from snugfit.checkpoint.contract import TrainableParameterContract as Contract
from snugfit.checkpoint.fingerprints import Fingerprint, fingerprint
from snugfit.checkpoint.inventory import Held, buffer_places, tensors_of
from snugfit.checkpoint.stored import WEIGHTS, Checkpoint
from snugfit.errors import ContractError, UsageError
from snugfit.sizes import MIB
from snugfit.tracing.recorder import type_name
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import StoredWeight
from snugfit.weights.tensor_files import fill

NEW_MARK = "snugfit_is_new"
"""An attribute of each parameter whose values are not in the model's files.

It is True if they were made at random, and False if an adapter brought them.
"""

Change = Callable[[], object]

_BUFFERS_COPIED_BYTES = 4 * MIB


class ModelState:
    """Remembers a model as it was before training, so that what has changed can be told."""

    def __init__(self, model: torch.nn.Module, include: Iterable[str]) -> None:
        self._model, held = model, tensors_of(model)
        if meta := next((name for name in held if held[name].tensor.is_meta), None):
            raise UsageError(f"{meta} is on the meta device. Load the model's weights first.")
        self.first_contract, self.scales = Contract.capture(model), fingerprints.scales_of(model)
        self._stored = {name for wanted in include for name in _named(wanted, held)}
        self._stored.update(name for name in held if _is_always_stored(held[name]))
        self._first = {n: fingerprint(h.tensor) for n, h in held.items() if n not in self._stored}
        # With these, a step from before a buffer first changed can be gone back to.
        buffers = {name: held[name].tensor for name in self._first if held[name].is_buffer}
        is_small = (
            sum(t.numel() * t.element_size() for t in buffers.values()) <= _BUFFERS_COPIED_BYTES
        )
        self._first_buffers = {n: t.detach().clone() for n, t in buffers.items() if is_small}

    def divide(self) -> tuple[dict[str, torch.Tensor], dict[str, Fingerprint]]:
        """The tensors to store, and the fingerprints of the rest."""
        held = tensors_of(self._model)
        # Neither a flag nor a version counter shows every change, so the numbers are compared.
        self._stored.update(
            name
            for name in held.keys() - self._stored
            if _is_always_stored(held[name])
            or self._first.get(name) != fingerprint(held[name].tensor)
        )
        base = {n: self._first[n] for n in held if n not in self._stored and held[n].is_persistent}
        return {name: held[name].tensor for name in held if name in self._stored}, base

    def changes(self, checkpoint: Checkpoint) -> list[Change]:
        """What would restore the model. Raises `ContractError` if the checkpoint is not for it."""
        contents, weights = checkpoint.contents, checkpoint.tensors[WEIGHTS]
        held, places = tensors_of(self._model), buffer_places(self._model)
        # A program that freezes layers as it goes starts again from its first contract.
        if self.first_contract != contents.first_contract:
            try:
                contents.contract.validate_for(self._model)
            except ContractError as error:
                raise ContractError(f"Cannot restore {checkpoint.path}. {error}") from None
        changes: list[Change] = [partial(self._stored.update, weights)]
        base = {n: fingerprint(h.tensor) for n, h in held.items() if n not in weights}
        for name, first in self._first_buffers.items():
            if base.get(name, self._first[name]) != self._first[name]:
                base[name] = self._first[name]
                changes.append(partial(_replace, held[name], places, first.clone()))
        base = {name: found for name, found in base.items() if held[name].is_persistent}
        problems = [
            *fingerprints.scale_differences(contents.scales, self.scales),
            *fingerprints.differences(contents.base, base),
        ]
        for name, source in weights.items():
            tensor = held[name].tensor if name in held else None
            if tensor is not None and (tensor.shape, tensor.dtype) == (source.shape, source.dtype):
                changes.append(partial(put_back, tensor, source))
            elif name in places and (tensor is None or tensor.dtype == source.dtype):
                # A buffer may be made, or grow, in training.
                changes.append(partial(_set_buffer, *places[name], source))
            elif tensor is None:
                problems.append(f"{name} is missing")
            else:
                now, then = (f"{type_name(t.dtype)} {tuple(t.shape)}" for t in (tensor, source))
                problems.append(f"{name} is {now}, and was {then}")
        if problems:
            raise ContractError(
                f"Cannot restore {checkpoint.path}, which was trained on another base:\n"
                f"{fingerprints.listed(problems)}"
                "Build the model as it was. A frozen tensor that is made at random must be named "
                "in `include` before it is saved."
            )
        trainable = contents.contract.names()
        return changes + [
            partial(h.tensor.requires_grad_, name in trainable)
            for name, h in held.items()
            if not h.is_buffer and h.tensor.requires_grad != (name in trainable)
        ]


def _is_always_stored(held: Held) -> bool:
    return not held.is_buffer and (held.tensor.requires_grad or hasattr(held.tensor, NEW_MARK))


def _named(wanted: str, held: Mapping[str, Held]) -> list[str]:
    """The tensor of that name, or all those in the module of that name."""
    found = [
        name
        for name in held
        if any(alias == wanted or alias.startswith(f"{wanted}.") for alias in held[name].names)
    ]
    if not found:
        raise UsageError(
            f"include: the model has no tensor or module called {wanted!r}. Use names as in its "
            f"state_dict, such as {next(iter(held), 'weight')!r}."
        )
    return found


def put_back(tensor: torch.Tensor, source: FileBytes) -> None:
    """A weight that is read from a file is read from the checkpoint's from now on."""
    if not isinstance(tensor, StoredWeight):
        fill(tensor, source)
    elif tensor.is_whole:
        tensor.weight.stored = source
    else:
        tensor.detach().copy_(source.read())


def _set_buffer(module: torch.nn.Module, name: str, source: FileBytes) -> None:
    old = getattr(module, name)
    setattr(module, name, source.read().to("cpu" if old is None else old.device))


def _replace(
    held: Held, places: Mapping[str, tuple[torch.nn.Module, str]], tensor: torch.Tensor
) -> None:
    if (held.tensor.shape, held.tensor.dtype) == (tensor.shape, tensor.dtype):
        held.tensor.detach().copy_(tensor)
    else:
        setattr(*places[held.names[0]], tensor)
