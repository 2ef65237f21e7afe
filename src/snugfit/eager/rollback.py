"""Undoes what eager code has done, after a trial run or a step that has to start again."""

import random
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from snugfit.devices.raw_bytes import bytes_in
from snugfit.devices.registry import DEVICES
from snugfit.runtime.snapshot import Snapshot
from snugfit.sizes import MIB
from snugfit.tracing.python_state import PythonState

_SMALL_BYTES = MIB


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is dense, and has a storage of its own on the CPU or a GPU."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and tensor.device.type in DEVICES
    )


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is plain, and of no subclass."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain(tensor)


class Rollback(Snapshot):
    """A snapshot that also covers Python `states`, their tensors, and any given to `save`."""

    def __init__(self, *states: PythonState, generators: Sequence[torch.Generator]) -> None:
        self._states = states
        super().__init__(generators=[*generators, *(g for s in states for g in s.generators)])
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._wrapped: dict[torch.Tensor, torch.Tensor] = {}
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        held = {t for state in states for t in state.tensors() if is_plain(t) and t.is_leaf}
        self._aliases = [(tensor, tensor.data, tensor.requires_grad) for tensor in held]
        # No operation shows a write through NumPy.
        self.save(
            tensor
            for tensor in held
            if not isinstance(tensor, torch.nn.Parameter)
            and tensor.untyped_storage().nbytes() <= _SMALL_BYTES
        )

    @property
    def nbytes(self) -> int:
        return sum(len(copy) for copy in self._contents.values())

    def save(self, tensors: Iterable[torch.Tensor]) -> None:
        """Copy the tensors' contents. Call this before they are written."""
        for tensor in tensors:
            if not is_plain(tensor):
                if tensor not in self._wrapped and not torch.nn.parameter.is_lazy(tensor):
                    self._wrapped[tensor] = tensor.detach().clone()
            else:
                self.add(tensor.untyped_storage())

    def set_aside_gradient(self, leaf: torch.Tensor) -> None:
        if leaf not in self._gradients:
            self._gradients[leaf], leaf.grad = leaf.grad, None

    def any_changed(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether one of the tensors has other contents or other memory than it had."""
        aliases = {tensor: alias for tensor, alias, _ in self._aliases}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor in aliases and aliases[tensor].untyped_storage() is not storage:
                return True
            saved = self._contents.get(storage)
            if saved is not None and not torch.equal(bytes_in(storage), saved):
                return True
        return False

    def restore_tensors(self) -> None:
        super().restore_tensors()
        with torch.no_grad():
            for tensor, contents in self._wrapped.items():
                tensor.copy_(contents)
        for tensor, alias, requires_grad in self._aliases:
            if not tensor.is_leaf:
                tensor.detach_()
            tensor.data, tensor.requires_grad = alias, requires_grad
        for leaf, gradient in self._gradients.items():
            leaf.grad = gradient

    def restore(self) -> None:
        for state in self._states:
            state.restore()
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
