"""The memory under tensors."""

import ctypes

import torch
import torch.utils.checkpoint

from snugfit.errors import StorageError


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Swap the memory of two storages of one size, under every tensor that uses either."""
    if hasattr(first, "_swap_data_ptr_"):
        first._swap_data_ptr_(second)
        return
    # PyTorch 2.11 has no call for this. These seven words of its `StorageImpl` are the pointer, its
    # owner, its deleter, the device, the size, some flags and the allocator.
    ours, theirs = ((ctypes.c_uint64 * 7).from_address(s._cdata + 16) for s in (first, second))
    for words, storage in ((ours, first), (theirs, second)):
        if (words[0], words[4]) != (storage.data_ptr(), storage.nbytes()):
            raise StorageError(f"PyTorch {torch.__version__} cannot page tensors. Install 2.13.")
    ours[:], theirs[:] = [*theirs], [*ours]


def has_other_users(tensor: torch.Tensor) -> bool:
    """Whether another tensor, or an array, lies on this one's storage."""
    # The storage's Python object counts too.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) > 2


def saved_offset_bytes(tensor: torch.Tensor) -> int:
    """Where its storage is in the file, once `torch.load` has put it on the meta device."""
    return int(tensor.untyped_storage()._checkpoint_offset)  # type: ignore[arg-type]
