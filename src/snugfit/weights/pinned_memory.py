"""Pinned host memory with a file's interface. GPU tensors are paged here before the disk.

The GPU can address pinned memory, so a tensor that lives in it is an ordinary GPU tensor, which any
code can use at the speed of the bus.
"""

import torch

from snugfit.devices.interface import Device
from snugfit.devices.raw_bytes import as_bytes, bytes_of
from snugfit.weights import scratch
from snugfit.weights.storage import File, FileBytes


class PinnedFile(File):
    """The file starts as zeros. Copies to and from the GPU are queued on the current stream."""

    title = "pinned host memory"

    def __init__(self, gpu: Device, nbytes: int) -> None:
        self._gpu, self.nbytes = gpu, nbytes
        self._used_bytes = 0
        self._memory = gpu.pinned(nbytes)
        self.address = self._memory.address

    @property
    def file(self) -> File:
        return self

    def take(self, nbytes: int) -> torch.Tensor:
        """Allocate the next bytes, as a GPU tensor with a storage of its own."""
        scratch.register(self)
        return self._memory.on_gpu(self._next(nbytes), nbytes, self)

    def copy_of(self, source: FileBytes) -> FileBytes:
        """Allocate the next bytes, and copy `source` into them."""
        offset = self._next(source.nbytes)
        source.file.read(source.offset_bytes, bytes_of(self._part(offset, source.nbytes)))
        return FileBytes(self, offset, source.dtype, source.shape)

    def read(self, offset_bytes: int, target: memoryview) -> None:
        self._gpu.synchronize()
        target[:] = bytes_of(self._part(offset_bytes, len(target)))

    def write(self, offset_bytes: int, source: memoryview) -> None:
        self._gpu.synchronize()
        bytes_of(self._part(offset_bytes, len(source)))[:] = source

    def load(self, offset_bytes: int, out: torch.Tensor) -> None:
        if out.is_cpu:
            super().load(offset_bytes, out)
        else:
            as_bytes(out).copy_(self._part(offset_bytes, out.nbytes), non_blocking=True)

    def store(self, offset_bytes: int, source: torch.Tensor) -> None:
        if source.is_cpu:
            super().store(offset_bytes, source)
        else:
            self._part(offset_bytes, source.nbytes).copy_(as_bytes(source), non_blocking=True)

    def view(self, offset_bytes: int, nbytes: int, place: torch.device) -> torch.Tensor | None:
        is_addressable = place == self._gpu.place
        return self._memory.on_gpu(offset_bytes, nbytes, self) if is_addressable else None

    def prefetch(self, offset_bytes: int, nbytes: int) -> None:
        """There is nothing to do, because the bytes are already in memory."""

    def _next(self, nbytes: int) -> int:
        offset = self._used_bytes
        self._used_bytes += scratch.space_for(nbytes)
        return offset

    def _part(self, offset_bytes: int, nbytes: int) -> torch.Tensor:
        return self._memory.on_host[offset_bytes : offset_bytes + nbytes]


def is_pinned(stretch: FileBytes | None) -> bool:
    return stretch is not None and isinstance(stretch.file, PinnedFile)
