"""What a step may change before it touches a weight, kept so that a failed step can be undone."""

from collections.abc import Iterable

import torch

from snugfit.devices.raw_bytes import bytes_in


class Snapshot:
    """Copies tensors and generators' states, and notes which parameters have no `.grad` yet."""

    def __init__(
        self,
        tensors: Iterable[torch.Tensor] = (),
        generators: Iterable[torch.Generator] = (),
        parameters: Iterable[torch.Tensor] = (),
    ) -> None:
        self._contents: dict[torch.UntypedStorage, torch.Tensor] = {}
        self._generators = [(generator, generator.get_state()) for generator in generators]
        self._without_grad = [parameter for parameter in parameters if parameter.grad is None]
        for tensor in tensors:
            self.add(tensor.untyped_storage())

    def add(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._contents:
            self._contents[storage] = bytes_in(storage).clone()

    def restore_tensors(self) -> None:
        for storage, contents in self._contents.items():
            if storage.nbytes() != len(contents):
                storage.resize_(len(contents))
            bytes_in(storage).copy_(contents)
        for parameter in self._without_grad:
            parameter.grad = None

    def restore_generators(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)

    def restore(self) -> None:
        self.restore_tensors()
        self.restore_generators()
