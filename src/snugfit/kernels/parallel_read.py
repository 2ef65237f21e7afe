"""Reads a paged tensor on all the threads, since one cannot copy as fast as they multiply."""

import torch

from snugfit.devices.raw_bytes import as_bytes
from snugfit.kernels import native
from snugfit.sizes import MIB
from snugfit.weights import storage
from snugfit.weights.scratch import ScratchFile
from snugfit.weights.storage import FileBytes, StoredBytes, WeightsFile

_LEAST_BYTES = MIB


def read_into(stored: StoredBytes, out: torch.Tensor) -> None:
    """The ordinary way takes whatever else there is, and explains a failure."""
    is_plain = out.is_cpu and out.dtype == stored.dtype and out.is_contiguous()
    is_worthwhile = is_plain and out.nbytes >= _LEAST_BYTES and native.instruction_sets()
    if not (is_worthwhile and isinstance(stored, FileBytes) and _read(stored, as_bytes(out))):
        storage.read_into(stored, out)


def _read(stored: FileBytes, rest: torch.Tensor) -> bool:
    for file, offset_bytes, nbytes in stored.stretches():
        is_real = isinstance(file, WeightsFile | ScratchFile)
        if not (is_real and native.read(file.descriptor, offset_bytes, rest[:nbytes])):
            return False
        file.require_unchanged()
        rest = rest[nbytes:]
    return True
