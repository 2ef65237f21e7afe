"""Writes a model, or a LoRA adapter, as a GGUF file, a few rows at a time."""

import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from snugfit.devices.raw_bytes import as_bytes
from snugfit.errors import UsageError
from snugfit.models.gguf_format import rounding
from snugfit.models.gguf_format.header import PLAIN_TYPES, Entry
from snugfit.models.gguf_format.placements import Placement
from snugfit.weights.safetensors_io import stored_bytes
from snugfit.weights.storage import read_as, read_in_pieces

_NUMBERS_IN_A_PIECE = 2**18
# For rows that are not whole blocks.
_FALLBACKS = {Kind.Q4_K: Kind.Q5_0, Kind.Q5_K: Kind.Q5_1, Kind.Q6_K: Kind.Q8_0}
_UNROUNDED = re.compile(r"\.bias$|\.scale$|gate_inp|ssm_conv1d|norm|ssm_[ad]$")


@dataclass(frozen=True)
class Written:
    """One tensor of the file. `pieces` gives its bytes in order, once."""

    name: str
    shape: tuple[int, ...]
    kind: Kind
    pieces: Iterable[torch.Tensor]

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block_size * block_bytes


def whole(name: str, tensor: torch.Tensor) -> Written:
    return Written(name, tuple(tensor.shape), Kind.F32, [tensor.float()])


def copied(name: str, entry: Entry) -> Written:
    return Written(name, entry.shape, entry.kind, read_in_pieces(entry.stored, torch.uint8))


def placed(
    place: Placement, tensor: Callable[[], torch.Tensor], kind: Kind, was_rounded_so: bool
) -> Written:
    """`tensor` gives the model's, and is called only when its turn comes.

    If its base `was_rounded_so`, the nearest codes are the base's own, and would erase an adapter's
    small changes. It is then rounded at random.
    """
    seed = zlib.crc32(place.name.encode())
    random = torch.Generator().manual_seed(seed) if was_rounded_so else None
    pieces = (encoded(rows, kind, place.name, random) for rows in _rows(place, tensor))
    return Written(place.name, place.shape, kind, pieces)


def _rows(place: Placement, tensor: Callable[[], torch.Tensor]) -> Iterator[torch.Tensor]:
    for matrix in place.as_matrices(tensor().detach()):
        stored, (count, columns) = stored_bytes(matrix), matrix.shape
        order = torch.arange(count) if place.rows is None else place.rows
        height = place.period if place.period > 1 else max(_NUMBERS_IN_A_PIECE // columns, 1)
        for wanted in order.split(height):
            first, last = map(int, wanted.aminmax())
            rows = read_as(stored[first : last + 1], torch.float32)[wanted - first]
            if place.runs is not None:
                rows = rows.view(len(rows), -1, place.period)[:, place.runs].flatten(1)
            yield rows.exp().neg() if place.is_rate else rows + float(place.is_shifted)


def kind_for(place: Placement, quantization: str, block_count: int, has_head: bool) -> Kind:
    """As in llama.cpp, the head has 6 bits or more, and a medium mix gives those to some layers."""
    if len(place.shape) < 2 or _UNROUNDED.search(place.name):
        return Kind.F32
    kind = Kind[quantization.removesuffix("_M")]
    is_richer = place.name == ("output.weight" if has_head else "token_embd.weight")
    block = re.match(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down)", place.name)
    if block and quantization.endswith("_M"):
        number, edge = int(block[1]), block_count // 8
        is_richer = not edge <= number < 7 * block_count // 8 or (number - edge) % 3 == 2
    if is_richer and kind not in (*PLAIN_TYPES, Kind.Q8_0):
        kind = Kind.Q6_K
    choices = (kind, _FALLBACKS.get(kind, kind), Kind.F16)
    return next(k for k in choices if not place.shape[-1] % gguf.GGML_QUANT_SIZES[k][0])


def write_file(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: list[Written]
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f"), tensor.nbytes, tensor.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The writer would take each tensor only whole.
    with path.open("ab") as file:
        for tensor in tensors:
            writer.write_padding(file, file.tell())
            for piece in tensor.pieces:
                file.write(as_bytes(piece.contiguous()).numpy().data)
        writer.write_padding(file, file.tell())


def encoded(
    rows: torch.Tensor, kind: Kind, name: str, random: torch.Generator | None = None
) -> torch.Tensor:
    if kind is Kind.F16 and (rows.abs() > torch.finfo(torch.float16).max).any():
        raise UsageError(f"{name} has numbers too large for F16. Use --quantization BF16.")
    if kind in PLAIN_TYPES:
        return rows.to(PLAIN_TYPES[kind])
    if kind in rounding.BITS:
        return rounding.quantize(rows, kind, random)
    return torch.from_numpy(gguf.quantize(rows.numpy(), kind))
