"""A tensor's memory as bytes, on any device."""

import ctypes

import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor. Unlike `.numpy()`, it leaves the storage resizable."""
    assert tensor.is_cpu
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def bytes_in(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor, viewed as bytes."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def new_storage(nbytes: int, place: torch.device) -> torch.UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=place).untyped_storage()


def part_of(whole: torch.Tensor, start: int, nbytes: int) -> torch.Tensor:
    """Some of a tensor's bytes, in a storage that keeps the tensor alive and cannot be resized."""
    if not nbytes:
        return whole.new_empty(0)
    return bytes_in(whole.untyped_storage()[start : start + nbytes])
