"""Opens and writes safetensors files without holding their tensors.

The safetensors library checks a file. It does not tell where a tensor lies, and it writes only
what is in memory, so those two things are done here.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from snugfit.devices.raw_bytes import bytes_of
from snugfit.errors import StorageError
from snugfit.weights.scratch import locate
from snugfit.weights.storage import (
    FileBytes,
    StoredBytes,
    WeightsFile,
    flattened,
    read_in_pieces,
    read_into,
    write_to,
)
from snugfit.weights.stored_weight import StoredWeight, packed_of

_TYPES = {
    **{f"I{8 * t.itemsize}": t for t in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{f"U{8 * t.itemsize}": t for t in (torch.uint8, torch.uint16, torch.uint32, torch.uint64)},
    **{f"F{8 * t.itemsize}": t for t in (torch.float16, torch.float32, torch.float64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_LENGTH_BYTES = 8


def open_tensors(path: Path) -> dict[str, FileBytes]:
    file = WeightsFile(path)
    try:
        safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        problem = f"is not a whole safetensors file ({str(error).rpartition(': ')[2]})"
        raise StorageError(f"{path} {problem}. It may be cut short: fetch it again.") from None
    length = bytearray(_LENGTH_BYTES)
    file.read(0, memoryview(length))
    header = bytearray(int.from_bytes(length, "little"))
    file.read(_LENGTH_BYTES, memoryview(header))
    found = {}
    for name, entry in json.loads(header).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in _TYPES:
            raise StorageError(
                f"{name} in {path} has the type {entry['dtype']}, which snugfit cannot read. "
                "Use the model's unquantized weights."
            )
        offset = _LENGTH_BYTES + len(header) + entry["data_offsets"][0]
        found[name] = FileBytes(file, offset, _TYPES[entry["dtype"]], tuple(entry["shape"]))
    return found


@dataclass(frozen=True)
class Computed:
    """A tensor with the shape and type of `like`, whose numbers are made as they are written."""

    like: torch.Tensor
    pieces: Callable[[], Iterable[torch.Tensor]]


def can_write(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _TYPES.values() and tensor.layout is torch.strided and not tensor.is_meta


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor | Computed]) -> None:
    """Write a file. Stored and paged tensors pass through memory a piece at a time."""
    names = {dtype: name for name, dtype in _TYPES.items()}
    likes = {name: t.like if isinstance(t, Computed) else t for name, t in tensors.items()}
    # The widest types come first, so that each tensor is aligned.
    ordered = sorted(likes, key=lambda name: (-likes[name].element_size(), name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in ordered:
        like = likes[name]
        offsets = [start, start + like.nbytes]
        start += like.nbytes
        header[name] = {"dtype": names[like.dtype], "shape": like.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in ordered:
            tensor = tensors[name]
            for piece in tensor.pieces() if isinstance(tensor, Computed) else in_pieces(tensor):
                converted = piece.to("cpu", likes[name].dtype).contiguous()
                file.write(bytes_of(converted))


def stored_bytes(tensor: torch.Tensor) -> StoredBytes:
    """Say where to read a tensor's numbers in order, without making a paged tensor resident."""
    tensor = tensor.detach()
    if isinstance(tensor, StoredWeight):
        if isinstance(stored := tensor.weight.stored, FileBytes) and tensor.is_contiguous():
            return stored.window(stored.dtype, int(tensor.storage_offset()), tuple(tensor.shape))
        return stored if tensor.is_whole else tensor.decoded().contiguous()
    return _paged(tensor) or tensor.resolve_conj().resolve_neg().contiguous()


def stored_nbytes(tensor: torch.Tensor) -> int:
    """Return a tensor's size as it is stored, with any scales."""
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return sparse.indices().nbytes + sparse.values().nbytes
    stored = tensor.weight.stored if isinstance(tensor, StoredWeight) else tensor
    return stored.stored_nbytes if isinstance(stored, FileBytes) else stored.nbytes


def in_pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    is_turned = isinstance(tensor, StoredWeight) and tensor.dim() > 2 and not tensor.is_whole
    is_turned = is_turned and not packed_of(tensor)
    for part in tensor.detach() if is_turned else [tensor]:
        yield from read_in_pieces(stored_bytes(part), tensor.dtype)


def fill(target: torch.Tensor, source: StoredBytes) -> None:
    """Copy `source` into a plain tensor. A paged tensor does not become resident."""
    target = target.detach()
    if not target.is_contiguous():
        target.copy_(read_into(source, torch.empty(target.shape, dtype=target.dtype)))
        return
    vector, done = flattened(_paged(target) or target), 0
    for piece in read_in_pieces(source, target.dtype):
        write_to(vector[done : done + len(piece)], piece)
        done += len(piece)


def _paged(tensor: torch.Tensor) -> FileBytes | None:
    if tensor.is_contiguous() and (found := locate(tensor)):
        return found.window(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape))
    return None
