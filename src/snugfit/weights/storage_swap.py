"""Moves a tensor's contents to other memory, while it stays the same tensor."""

from collections.abc import Iterable

import torch

from snugfit import private_torch, system
from snugfit.devices.raw_bytes import bytes_in
from snugfit.weights.safetensors_io import fill
from snugfit.weights.scratch import locate
from snugfit.weights.stored_weight import StoredWeight, replace_contents


def make_resident(tensors: Iterable[torch.Tensor]) -> None:
    """Make tensors resident, if they are mapped from a file that is not a scratch file."""
    for tensor in tensors:
        if tensor.is_cpu and locate(tensor) is None:
            bytes_in(tensor.untyped_storage())[:: system.PAGE_BYTES].sum()


def has_layout_of(memory: torch.Tensor, parameter: torch.Tensor) -> bool:
    wanted = (parameter.dtype, parameter.shape, _strides_like(parameter))
    return (memory.dtype, memory.shape, memory.stride()) == wanted


def _strides_like(parameter: torch.Tensor) -> tuple[int, ...]:
    return torch.empty_like(parameter, device="meta").stride()


def view_like(memory: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    empty = memory.new_empty(0, dtype=parameter.dtype)
    return empty.set_(memory.untyped_storage(), 0, parameter.shape, _strides_like(parameter))


def decode_into(parameter: StoredWeight, vector: torch.Tensor) -> None:
    """Decode a stored weight into `vector`, and make the parameter a plain tensor over that."""
    fill(vector, parameter.weight.stored)
    # Views that were taken earlier, as by `state_dict`, go on following the parameter.
    parameter.weight.stored = vector.view(parameter.weight.shape)
    replace_contents(parameter, parameter.decoded())


def swap_storage(tensor: torch.Tensor, memory: torch.Tensor) -> None:
    """Swap the tensor's storage with `memory`, which holds a copy of it."""
    storage, former = tensor.untyped_storage(), memory.untyped_storage()
    if memory.device != tensor.device:
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        moved = memory.new_empty(0, dtype=tensor.dtype).set_(former, *layout)
        torch.utils.swap_tensors(tensor, moved)
        return
    if not tensor.is_cpu:
        private_torch.swap_memory(storage, former)
        return
    # A NumPy array holds a bare pointer, which must not be left to dangle.
    exported = not storage.resizable() and private_torch.has_other_users(tensor)
    private_torch.swap_memory(storage, former)
    system.drop_file_pages(former.data_ptr(), former.nbytes())
    if exported:
        vars(storage).setdefault("former_memory", []).append(former)
