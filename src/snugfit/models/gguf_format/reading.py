"""Presents a GGUF file's tensors as the weights that transformers expects, without reading them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.models.gguf_format import rope
from snugfit.models.gguf_format.configuration import architecture_of
from snugfit.models.gguf_format.header import Entry, GgufHeader
from snugfit.models.gguf_format.placements import Placement, placements_of
from snugfit.weights.decoded_files import InterleavedRows, ReorderedColumns, ReorderedRows
from snugfit.weights.storage import FileBytes, FileRange, JoinedFile, read_as
from snugfit.weights.stored_weight import StoredWeight, Weight

# Newer files join the rows of some matrices that take the same input.
_JOINED = dict.fromkeys(("attn_qkv", "attn_gate"), "attn_qkv_gate")
_JOINED |= dict.fromkeys(("ssm_beta", "ssm_alpha"), "ssm_beta_alpha")
_FIRST_ROWS = ("attn_qkv", "ssm_beta")


def weights_of(header: GgufHeader, blank: Any, title: str) -> dict[str, torch.Tensor]:
    """By the names of the `blank` model. Any tensor that it has no place for is an error."""
    shapes = {name: tuple(tensor.shape) for name, tensor in blank.state_dict().items()}
    config, tensors = blank.config, header.tensors
    placements = placements_of(architecture_of(header, title), config, shapes, tensors)
    found, rest = {}, tensors.keys() - {rope.DIVISORS}
    for name, places in placements.items():
        holders = [_holder_of(place.name, tensors) for place in places]
        rest -= set(holders)
        if tensors.keys() >= set(holders):
            parts = [_part(tensors, *pair, title) for pair in zip(holders, places, strict=True)]
            found[name] = _weight(parts, places, shapes[name])
    # Later blocks predict further tokens, and a block that shares its keys may have its own too.
    used_blocks = config.num_hidden_layers
    own_blocks = used_blocks - getattr(config, "num_kv_shared_layers", 0)
    for name in sorted(rest):
        block = re.match(r"blk\.(\d+)\.(attn_[kv])?", name)
        if not block or int(block[1]) < (own_blocks if block[2] else used_blocks):
            raise UsageError(
                f"{title} has the tensor {name!r}, which the model would be run without. Use the "
                "model's safetensors."
            )
    return found


def _holder_of(name: str, present: Collection[str]) -> str:
    joined = (name.replace(f".{kind}.", f".{holder}.") for kind, holder in _JOINED.items())
    return next((found for found in (name, *joined) if found in present), name)


def _part(tensors: Mapping[str, Entry], holder: str, place: Placement, title: str) -> FileBytes:
    stored, rows = tensors[holder].numbers(), place.shape[0]
    if holder != place.name:
        stored = stored[:rows] if place.name.split(".")[2] in _FIRST_ROWS else stored[-rows:]
    if [n for n in stored.shape if n != 1] != [n for n in place.shape if n != 1]:
        raise UsageError(
            f"{place.name} has the shape {stored.shape} in {title}, but its metadata asks for "
            f"{place.shape}. Fetch it again."
        )
    return replace(stored, shape=place.shape)


def _weight(
    parts: Sequence[FileBytes], places: Sequence[Placement], shape: tuple[int, ...]
) -> torch.Tensor:
    place, stored = places[0], parts[0]
    is_matrix = len(shape) == len(place.shape) > 1 and place.name.endswith(".weight")
    if not is_matrix:
        return _small(parts, places, shape)
    if len(parts) > 1:
        stored = _joined(parts, places)
    elif place.rows is not None:
        stored = ReorderedRows(stored, place.rows.argsort(), place.period).tensor(shape)
    elif place.runs is not None:
        stored = ReorderedColumns(stored, place.runs.argsort(), place.period).tensor(shape)
    weight = StoredWeight(Weight(stored, stored.dtype))
    return weight.mT if place.is_turned else weight


def _joined(parts: Sequence[FileBytes], places: Sequence[Placement]) -> FileBytes:
    """The gates' rows and the others', of each expert."""
    *stack, rows, columns = places[0].shape
    count, shape = math.prod(stack), (*stack, 2 * rows, columns)
    flat = [replace(part, shape=(count * rows, columns)) for part in parts]
    if places[1].rows is not None and places[1].rows[0] == 1:
        return InterleavedRows(flat).tensor(shape)
    if flat[0].dtype != flat[1].dtype:
        flat = [InterleavedRows([part]).tensor(part.shape) for part in flat]
    pieces = (part[n * rows : (n + 1) * rows] for n in range(count) for part in flat)
    file = JoinedFile([FileRange(p.file, p.offset_bytes, p.nbytes) for p in pieces])
    return FileBytes(file, 0, flat[0].dtype, shape)


def _small(
    parts: Sequence[FileBytes], places: Sequence[Placement], shape: tuple[int, ...]
) -> torch.Tensor:
    found = torch.empty(shape)
    for stored, place in zip(parts, places, strict=True):
        numbers, target = read_as(stored, found.dtype), place.as_matrices(found)
        numbers = numbers.neg().log() if place.is_rate else numbers - float(place.is_shifted)
        rows = slice(None) if place.rows is None else place.rows
        target[:, rows] = numbers.view(len(target), -1, target.shape[2])
    return StoredWeight(Weight(found, found.dtype))


def stored_tensors(header: GgufHeader) -> Mapping[str, FileBytes]:
    """The bytes that identify the model."""
    return {name: entry.stored for name, entry in header.tensors.items()}
