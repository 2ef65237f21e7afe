"""Copies of the weights that have files of their own: in memory, or pinned for a GPU."""

import weakref

import torch

from snugfit.devices.interface import Device
from snugfit.weights.storage import FileBytes


class WeightCopies:
    """The `evicted` are those that some plan has found no room for."""

    def __init__(self) -> None:
        self.resident = weakref.WeakKeyDictionary[FileBytes, torch.Tensor]()
        self.pinned = weakref.WeakKeyDictionary[FileBytes, FileBytes]()
        self.evicted = weakref.WeakSet[FileBytes]()


_shared = weakref.WeakValueDictionary[Device, WeightCopies]()


def copies_on(device: Device) -> WeightCopies:
    """A GPU's steps share them. On the CPU, the page cache serves evaluation as well."""
    return WeightCopies() if device.is_host else _shared.setdefault(device, WeightCopies())
