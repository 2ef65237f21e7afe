"""Reads a paged tensor on all the threads, since one cannot copy as fast as they multiply."""

import torch

from snugfit.kernels import native
from snugfit.sizes import MIB
from snugfit.weights import storage
from snugfit.weights.scratch import ScratchFile
from snugfit.weights.storage import FileBytes, StoredBytes, WeightsFile

_LEAST_BYTES = MIB


def read_into(stored: StoredBytes, out: torch.Tensor) -> None:
    """The ordinary way takes whatever else there is, and explains a failure."""
    if (
        isinstance(stored, FileBytes)
        and isinstance(file := stored.file, WeightsFile | ScratchFile)
        and out.nbytes >= _LEAST_BYTES
        and (out.is_cpu and out.dtype == stored.dtype and out.is_contiguous())
        and native.instruction_sets()
        and native.read(file.descriptor, stored.offset_bytes, out)
    ):
        file.require_unchanged()
    else:
        storage.read_into(stored, out)
