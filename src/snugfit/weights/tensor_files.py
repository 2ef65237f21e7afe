"""Opens and writes safetensors files without holding their tensors.

The safetensors library checks a file. It does not tell where a tensor lies, and it writes only
what is in memory, so those two things are done here.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from snugfit.errors import StorageError
from snugfit.weights.scratch import locate
from snugfit.weights.storage import (
    FileBytes,
    StoredBytes,
    WeightsFile,
    bytes_of,
    read_in_pieces,
)
from snugfit.weights.stored_weight import StoredWeight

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


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Stored and paged tensors pass through memory a piece at a time."""
    names = {dtype: name for name, dtype in _TYPES.items()}
    # The widest first, so that each is aligned.
    ordered = sorted(tensors.items(), key=lambda pair: (-pair[1].element_size(), pair[0]))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in ordered:
        offsets = [start, start := start + tensor.nbytes]
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for _, tensor in ordered:
            for piece in _pieces(tensor.detach()):
                file.write(bytes_of(piece))


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    source: StoredBytes
    if isinstance(tensor, StoredWeight):
        source = tensor.weight.stored if tensor.is_whole else tensor.decoded().contiguous()
    elif tensor.is_contiguous() and (found := locate(tensor)):
        source = found.window(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape))
    else:
        source = tensor.cpu().contiguous()
    return read_in_pieces(source, tensor.dtype)
