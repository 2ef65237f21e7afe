"""Finds where the tensors of a `torch.save` file lie, without reading them."""

import zipfile
from pathlib import Path

import torch

from snugfit import private_torch
from snugfit.weights.storage import FileBytes, WeightsFile


def open_pickled(path: Path) -> dict[str, FileBytes] | None:
    """None unless each tensor is one stretch of the file, as it is not before PyTorch 1.6."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            return None
    file, tensors = WeightsFile(path), torch.load(path, map_location="meta", weights_only=True)
    if not all(type(t) is torch.Tensor and t.is_contiguous() for t in tensors.values()):
        return None
    return {
        name: FileBytes(file, private_torch.saved_offset_bytes(t), t.dtype, ()).window(
            t.dtype, int(t.storage_offset()), tuple(t.shape)
        )
        for name, t in tensors.items()
    }
