"""Reads and writes a quantized model: packed rows in safetensors, and their layout in JSON.

The weights file has a name of its own, so that transformers refuses the folder instead of filling
the packed tensors with random numbers.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from snugfit.checkpoint import atomic_files, versioned_json
from snugfit.errors import CheckpointError, DamageError
from snugfit.graph.quantized_layout import PLANES, Packing
from snugfit.models import model_files
from snugfit.models.model_files import Source
from snugfit.paths import QUANTIZATION_NAME, QUANTIZED_WEIGHTS_NAME
from snugfit.weights.safetensors_io import write_tensors
from snugfit.weights.storage import FileBytes, PackedBytes, plain_bytes
from snugfit.weights.stored_weight import StoredWeight, Weight, packed_of, packed_weight

FORMAT = versioned_json.JsonFormat("snugfit quantization", 1)


def write_quantized(
    folder: Path, tensors: Mapping[str, torch.Tensor], origin: Source | None, **more: Any
) -> None:
    """`origin` is the model that the tensors were made from. `more` goes into the JSON record."""
    layouts, written = {}, dict(tensors)
    for name, tensor in tensors.items():
        if not isinstance(tensor, StoredWeight):
            continue
        if packed := packed_of(tensor):
            layout = {"shape": packed.shape, "transposed": not tensor.is_whole}
            layouts[name] = layout | asdict(packed.packing)
        if packed or (tensor.is_whole and isinstance(tensor.weight.stored, FileBytes)):
            # Write the bytes as they are stored, so that a 16-bit tensor does not grow.
            plain = plain_bytes(tensor.weight.stored)
            written[name] = StoredWeight(Weight(plain, plain.dtype))
    with atomic_files.replacing(folder / QUANTIZED_WEIGHTS_NAME) as partial:
        write_tensors(partial, written)
    contents = {"origin": origin and asdict(origin), "tensors": layouts, **more}
    FORMAT.write(folder / QUANTIZATION_NAME, contents, indent=1)


def read_record(source: Source) -> dict[str, Any]:
    with model_files.opening(source, "quantization"):
        path = model_files.file_of(source, QUANTIZATION_NAME, fetch=True)
    try:
        return FORMAT.read(path or Path(source.name, QUANTIZATION_NAME))
    except DamageError as error:
        raise _damaged(error) from None


def origin_of(source: Source) -> Source | None:
    """Return the model that a quantized model was made from, if that is known."""
    with versioned_json.parsing(Path(source.name, QUANTIZATION_NAME)):
        found = read_record(source)["origin"]
        return Source.from_record(found) if found else None


def packed_weights(
    source: Source, tensors: Mapping[str, FileBytes], dtype: torch.dtype
) -> dict[str, StoredWeight]:
    """Make a stored weight for each of the file's `tensors` that is packed."""
    record = read_record(source)
    path = Path(source.name, QUANTIZATION_NAME)
    try:
        with versioned_json.parsing(path):
            layouts = dict(record["tensors"])
            for name, stored in tensors.items():
                if stored.dtype is torch.uint8 and len(stored.shape) == 2 and name not in layouts:
                    raise DamageError(f"{path} does not describe {name}")
            return {
                name: _packed_weight(name, layout, tensors.get(name), dtype)
                for name, layout in layouts.items()
            }
    except DamageError as error:
        raise _damaged(error) from None


def _packed_weight(
    name: str, layout: Mapping[str, Any], stored: FileBytes | None, dtype: torch.dtype
) -> StoredWeight:
    shape = tuple(layout["shape"])
    bits, columns, group_size = layout["bits"], layout["columns"], layout["group_size"]
    if not all(type(size) is int and size > 0 for size in (*shape, bits, columns, group_size)):
        raise ValueError(f"{name} has a size that is not a positive whole number")
    packing = Packing(bits, columns, group_size, bool(layout["symmetric"]))
    tails = [math.prod(shape[axis:]) for axis in range(1, len(shape))]
    if bits not in PLANES or group_size > columns or columns not in tails:
        raise ValueError(f"{name} has an unknown packing")
    wanted = (math.prod(shape) // columns, packing.row_bytes)
    if stored is None or (stored.dtype, stored.shape) != (torch.uint8, wanted):
        raise DamageError(
            f"{name} is not in {QUANTIZED_WEIGHTS_NAME} as {QUANTIZATION_NAME} describes it"
        )
    return packed_weight(PackedBytes(stored, packing, shape), dtype, bool(layout["transposed"]))


def _damaged(error: DamageError) -> CheckpointError:
    return CheckpointError(f"{error}. Put it back from a copy, or quantize the model again.")
