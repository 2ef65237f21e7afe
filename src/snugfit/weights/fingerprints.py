"""Hashes tensors, so that a checkpoint can identify its frozen base without storing it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from snugfit.devices.raw_bytes import bytes_of
from snugfit.weights.decoded_files import DecodedFile, is_decoded
from snugfit.weights.safetensors_io import stored_bytes
from snugfit.weights.storage import FileBytes, StoredBytes, WeightsFile, read_in_pieces, type_name
from snugfit.weights.stored_weight import StoredWeight, packed_of

_LINES_SHOWN = 12

# A file cannot change while it is in use, so its tensors are read once in a process.
_digests: dict[Hashable, str] = {}


class Fingerprint(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    digest: str


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    shape, dtype = tuple(tensor.shape), tensor.dtype
    if packed := packed_of(tensor):
        form = f"{type_name(dtype)} in {packed.packing}"
        return Fingerprint(form, shape, digest_of(packed.records, torch.uint8))
    if isinstance(tensor, StoredWeight) and is_decoded(stored := tensor.weight.stored):
        return Fingerprint(type_name(dtype), shape, _digest_of_parts(stored))
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return Fingerprint(type_name(dtype), shape, digest_of(stored_bytes(tensor), tensor.dtype))


def _digest_of_parts(stored: FileBytes) -> str:
    """Hash the bytes that a tensor is decoded from, which is far quicker than hashing its own."""
    checksum = xxhash.xxh3_128()
    for file, start, count in stored.stretches():
        if isinstance(file, DecodedFile):
            digests = [*map(_digest_of_parts, file.parts)]
            checksum.update(f"{file.form} {start} {count} {digests}".encode())
        else:
            part = FileBytes(file, start, stored.dtype, (count // stored.dtype.itemsize,))
            checksum.update(digest_of(part, part.dtype).encode())
    return checksum.hexdigest()


def digest_of(stored: StoredBytes, dtype: torch.dtype) -> str:
    """Hash the numbers as `dtype`. Widening them from 16 bits to 32 does not change the digest."""
    hashed = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    read = hashed if dtype in (stored.dtype, hashed) else dtype
    key = None
    if isinstance(stored, FileBytes):
        parts = [*stored.stretches()]
        places = [(f.identity, at, n) for f, at, n in parts if isinstance(f, WeightsFile)]
        key = (read, *places) if len(places) == len(parts) else None
    if key in _digests:
        return _digests[key]
    checksum = xxhash.xxh3_128()
    for piece in read_in_pieces(stored, read):
        wide = piece.to(hashed)
        checksum.update(bytes_of(wide))
    if key:
        _digests[key] = checksum.hexdigest()
    return checksum.hexdigest()


def differences(
    recorded: Mapping[str, Fingerprint], found: Mapping[str, Fingerprint]
) -> Iterator[str]:
    for name, wanted in recorded.items():
        if (actual := found.get(name)) is None:
            yield f"{name} is missing"
        elif actual.shape != wanted.shape:
            yield f"{name} has the shape {actual.shape}, and had {wanted.shape}"
        elif actual.dtype != wanted.dtype:
            yield f"{name} is {actual.dtype}, and was {wanted.dtype}"
        elif actual.digest != wanted.digest:
            yield f"{name} has other values"
    yield from (f"{name} is extra" for name in found if name not in recorded)


def indented_lines(lines: Sequence[str]) -> str:
    shown = [*lines[:_LINES_SHOWN]]
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown):,} more")
    return "".join(f"  {line}\n" for line in shown)
