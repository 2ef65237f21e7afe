"""Chooses which of a model's tensors a checkpoint stores, and restores them."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from snugfit.checkpoint import adapter_scales
from snugfit.checkpoint.contract import TrainableParameterContract as Contract
from snugfit.checkpoint.save_load import WEIGHTS, Checkpoint, Contents
from snugfit.checkpoint.tensor_names import NamedTensor, buffer_places, tensors_of
from snugfit.errors import ContractError, SnugfitWarning, UsageError
from snugfit.graph.values import Role
from snugfit.names import is_part_of
from snugfit.sizes import MIB
from snugfit.step.checkpoint_link import make_rooms
from snugfit.weights import fingerprints
from snugfit.weights.fingerprints import fingerprint
from snugfit.weights.safetensors_io import can_write, fill, stored_bytes
from snugfit.weights.storage import FileBytes, PlainBytes, type_name
from snugfit.weights.stored_weight import NEW_MARK, StoredWeight, replace_contents

Change = Callable[[], object]
_Places = Mapping[str, tuple[torch.nn.Module, str]]

_BUFFERS_COPIED_BYTES = 4 * MIB


class ModelState:
    """Remembers a model as it was before training, in order to detect what has changed."""

    def __init__(self, model: torch.nn.Module, include: Iterable[str]) -> None:
        self._model, held = model, tensors_of(model)
        if meta := next((name for name in held if held[name].tensor.is_meta), None):
            raise UsageError(f"{meta} is on the meta device. Load the model's weights first.")
        self._first_contract = Contract.capture(model)
        self._first_scales = adapter_scales.scales_of(model)
        self._stored = {name for wanted in include for name in _named(wanted, held)}
        self._stored.update(name for name in held if _is_always_stored(held[name]))
        frozen = {name: found for name, found in held.items() if name not in self._stored}
        self._first = {name: fingerprint(found.tensor) for name, found in frozen.items()}
        self._first_values, self._magnitudes = _first_values(frozen), _magnitudes(frozen)
        self._first_buffers = {n: weakref.ref(h.tensor) for n, h in held.items() if h.is_buffer}

    def gather(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return the tensors to store, and the model's fields of a checkpoint's `Contents`."""
        held = tensors_of(self._model)
        # Neither a flag nor a version counter shows every change, so the numbers are compared.
        self._stored.update(
            name
            for name in held.keys() - self._stored
            if _is_always_stored(held[name])
            or self._first.get(name) != fingerprint(held[name].tensor)
        )
        rest = [name for name in held if name not in self._stored]
        weights = {name: held[name].tensor for name in held if name in self._stored}
        return weights, {
            "contract": Contract.capture(self._model),
            "first_contract": self._first_contract,
            "base": {name: self._first[name] for name in rest if held[name].is_persistent},
            "scales": {
                name: (self._first_scales.get(name, number), number)
                for name, number in adapter_scales.scales_of(self._model).items()
            },
            "magnitudes": self._magnitudes,
            "rebound": list(self._rebound_buffers()),
        }

    def _rebound_buffers(self) -> Iterator[str]:
        """Yield the buffers that were set to None, or that are stored and were replaced."""
        for name, (module, attribute) in buffer_places(self._model).items():
            first, now = self._first_buffers.get(name), getattr(module, attribute)
            if (first and now is None) or (name in self._stored and now is not (first and first())):
                yield name

    def changes(self, checkpoint: Checkpoint) -> list[Change]:
        """Return the changes that would restore the model, or raise `ContractError`."""
        contents, weights = checkpoint.contents, checkpoint.tensors[WEIGHTS]
        held, places = tensors_of(self._model), buffer_places(self._model)
        # A program that freezes layers as it goes starts again from its first contract.
        if self._first_contract != contents.first_contract:
            contents.contract.validate_for(self._model)
        rebound = [name for name in contents.rebound if name in places]
        rest = {n: found for n, found in held.items() if n not in weights and n not in rebound}
        changes = self._changes_to_base(contents, rest, places)
        changes += [partial(_set_buffer, *places[name], weights.get(name)) for name in rebound]
        problems = adapter_scales.differences(contents.scales, self._first_scales, self._model)
        for name in (name for name in weights if name not in rebound):
            tensor, source = held[name].tensor if name in held else None, weights[name]
            if tensor is None:
                problems.append(f"{name} is missing")
            elif (tensor.shape, tensor.dtype) != (source.shape, source.dtype):
                now, then = (f"{type_name(t.dtype)} {tuple(t.shape)}" for t in (tensor, source))
                problems.append(f"{name} is {now}, and was {then}")
            else:
                changes.append(partial(restore_tensor, tensor, source))
        _refuse_base(problems)
        self._warn_of_buffers(checkpoint)
        trainable = contents.contract.names()
        retired = set(contents.first_contract.names()).difference(trainable).intersection(weights)
        changes.append(partial(self._read_in, [held[n].tensor for n in held if n in retired]))
        return [
            *changes,
            *(
                partial(found.tensor.requires_grad_, name in trainable)
                for name, found in held.items()
                if not found.is_buffer and found.tensor.requires_grad != (name in trainable)
            ),
            partial(adapter_scales.put_back, contents.scales, self._model),
            partial(self._stored.update, weights),
        ]

    def _read_in(self, retired: list[torch.Tensor]) -> None:
        """Load once-trained weights as training did: a streamed matmul rounds differently."""
        stored = [t for t in retired if isinstance(t, StoredWeight) and t.is_whole]
        wanted = [(tensor, torch.empty_like(tensor, device="meta")) for tensor in stored]
        for tensor, target in zip(
            stored, make_rooms(self._model, Role.FROZEN, wanted), strict=True
        ):
            fill(target, tensor.weight.stored)
            replace_contents(tensor, target)

    def _changes_to_base(
        self, contents: Contents, rest: Mapping[str, NamedTensor], places: _Places
    ) -> list[Change]:
        """Check that the tensors which are not stored have, or can get, their first values."""
        found, changes = {name: fingerprint(h.tensor) for name, h in rest.items()}, list[Change]()
        moved = [name for name in rest if found[name] != self._first.get(name, found[name])]
        for name in moved:
            if (first := self._first_values.get(name)) is not None:
                found[name] = self._first[name]
                changes.append(partial(_go_back, rest[name], places, first))
            elif self._first[name] == contents.base.get(name):
                raise ContractError(
                    f"{name} has changed since step {contents.step}, when it was frozen and so not "
                    "stored. Build the model again, and restore that."
                )
        persistent = {name: found[name] for name in rest if rest[name].is_persistent}
        _refuse_base(list(fingerprints.differences(contents.base, persistent)))
        return changes

    def _warn_of_buffers(self, checkpoint: Checkpoint) -> None:
        for title, magnitude in checkpoint.contents.magnitudes.items():
            if not math.isclose(self._magnitudes.get(title, magnitude), magnitude, rel_tol=1e-4):
                warnings.warn(
                    f"The buffer {title} is not as it was for {checkpoint.path}. If it follows "
                    "from the model's configuration, that has changed.",
                    SnugfitWarning,
                    stacklevel=4,
                )
                return


def _refuse_base(problems: list[str]) -> None:
    if problems:
        raise ContractError(
            f"It was trained on another base:\n{fingerprints.indented_lines(problems)}"
            "Build the model as it was. A frozen tensor that is made at random must be named in "
            "`include` before it is saved."
        )


def _first_values(frozen: Mapping[str, NamedTensor]) -> dict[str, PlainBytes]:
    """Return the first values that are cheap to keep, for restoring a step before they changed."""
    found: dict[str, PlainBytes] = {}
    for name, held in frozen.items():
        is_stored = isinstance(held.tensor, StoredWeight) and held.tensor.is_whole
        if is_stored and isinstance(source := stored_bytes(held.tensor), FileBytes):
            found[name] = source
    buffers = {name: held.tensor for name, held in frozen.items() if held.is_buffer}
    if sum(t.numel() * t.element_size() for t in buffers.values()) <= _BUFFERS_COPIED_BYTES:
        found |= {name: tensor.detach().clone() for name, tensor in buffers.items()}
    return found


def _magnitudes(frozen: Mapping[str, NamedTensor]) -> dict[str, float]:
    """Measure non-persistent buffers by their norms: they round differently on another CPU."""
    sizes = {
        f"{name} {tuple(held.tensor.shape)}": float(torch.linalg.vector_norm(held.tensor, 1))
        for name, held in frozen.items()
        if not held.is_persistent and held.tensor.is_floating_point() and can_write(held.tensor)
    }
    return {title: size for title, size in sizes.items() if math.isfinite(size)}


def _is_always_stored(held: NamedTensor) -> bool:
    return not held.is_buffer and (held.tensor.requires_grad or hasattr(held.tensor, NEW_MARK))


def _named(wanted: str, held: Mapping[str, NamedTensor]) -> list[str]:
    """Return the tensor of that name, or all the tensors in the module of that name."""
    found = [
        name for name in held if any(is_part_of(alias, [wanted]) for alias in held[name].names)
    ]
    if not found:
        raise UsageError(
            f"include: the model has no tensor or module called {wanted!r}. Use names as in its "
            f"state_dict, such as {next(iter(held), 'weight')!r}."
        )
    return found


def restore_tensor(tensor: torch.Tensor, source: FileBytes) -> None:
    """Restore a tensor from `source`. A file-backed weight is pointed at `source` instead."""
    if not isinstance(tensor, StoredWeight):
        fill(tensor, source)
        torch.autograd.graph.increment_version(tensor)
    elif tensor.is_whole:
        tensor.weight.stored = source
    else:
        tensor.detach().copy_(source.read())


def _set_buffer(module: torch.nn.Module, name: str, source: FileBytes | None) -> None:
    old = getattr(module, name)
    setattr(module, name, source and source.read().to("cpu" if old is None else old.device))


def _go_back(held: NamedTensor, places: _Places, first: PlainBytes) -> None:
    if isinstance(first, FileBytes):
        restore_tensor(held.tensor, first)
    elif (held.tensor.shape, held.tensor.dtype) == (first.shape, first.dtype):
        held.tensor.detach().copy_(first)
    else:
        setattr(*places[held.names[0]], first.clone())
