"""Copies of the weights that have files of their own: in memory, or pinned for a card."""

import weakref

import torch

from snugfit.devices.interface import Device
from snugfit.weights.storage import FileBytes


class Copies:
    """The `evicted` are those that some plan has found no room for."""

    def __init__(self) -> None:
        self.resident = weakref.WeakKeyDictionary[FileBytes, torch.Tensor]()
        self.pinned = weakref.WeakKeyDictionary[FileBytes, FileBytes]()
        self.evicted = weakref.WeakSet[FileBytes]()


_shared = weakref.WeakValueDictionary[Device, Copies]()


def copies_on(device: Device) -> Copies:
    """A card's steps share them. On the processor, the page cache serves evaluation as well."""
    return Copies() if device.is_host else _shared.setdefault(device, Copies())
