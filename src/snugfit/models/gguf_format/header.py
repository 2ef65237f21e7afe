"""Reads a GGUF file's metadata and its table of tensors, and checks every size against the file's.

The gguf package's own reader makes several arrays for each token, which takes seconds and more
memory than a small budget has, and it trusts the counts that a file claims.
"""

import functools
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType as ValueType

from snugfit.errors import StorageError
from snugfit.sizes import MIB, round_up
from snugfit.weights.gguf_blocks import GgufBlocks
from snugfit.weights.storage import FileBytes, WeightsFile

PLAIN_TYPES = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}

_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_VERSIONS, _MOST_DIMENSIONS = (2, 3), 4
_MOST_HEADER_BYTES, _MOST_ITEMS = 128 * MIB, 2**22
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


@dataclass(frozen=True)
class Entry:
    """A tensor, with a row of `stored` for each of its own. `shape` is in PyTorch's order."""

    kind: Kind
    shape: tuple[int, ...]
    stored: FileBytes

    def numbers(self) -> FileBytes:
        if self.kind in PLAIN_TYPES:
            return replace(self.stored, dtype=PLAIN_TYPES[self.kind], shape=self.shape)
        return GgufBlocks(self.stored, self.kind).tensor(self.shape)


@dataclass(frozen=True)
class GgufHeader:
    """An array of strings is only its length, unless the header was read `with_strings`."""

    metadata: dict[str, Any]
    tensors: dict[str, Entry]


def shard_names(name: str) -> list[str]:
    """All the files of the model that this one is a part of, in order."""
    if not (found := _SHARD.search(name)):
        return [name]
    count, stem = int(found[1]), name[: found.start()]
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, max(count, 1) + 1)]


def read_header(paths: list[Path], with_strings: bool = False) -> GgufHeader:
    first, *rest = (_read_one(path, with_strings) for path in paths)
    if first.metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 0) not in (0, len(paths)):
        raise StorageError(
            f"{paths[0]} is one part of a split model. Give each part its own name again, such as "
            "model-00001-of-00002.gguf."
        )
    return GgufHeader(first.metadata, {n: t for h in (first, *rest) for n, t in h.tensors.items()})


def _read_one(path: Path, with_strings: bool) -> GgufHeader:
    file = WeightsFile(path)
    try:
        with path.open("rb") as stream:
            return _Reader(stream, file, with_strings).header()
    except (ValueError, OSError) as error:
        raise StorageError(f"{path} is not a whole GGUF file: {error}. Fetch it again.") from None


class _Reader:
    def __init__(self, stream: BinaryIO, file: WeightsFile, with_strings: bool) -> None:
        self._stream, self._file, self._with_strings = stream, file, with_strings
        self._left_bytes = min(file.nbytes, _MOST_HEADER_BYTES)

    def header(self) -> GgufHeader:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not begin as one")
        if (version := self._number("I")) not in _VERSIONS:
            raise ValueError(f"it has the unknown version {version}")
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        entries = list(self._entries(tensor_count))
        alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0:
            raise ValueError(f"it has the alignment {alignment!r}")
        start, tensors = round_up(self._stream.tell(), alignment), {}
        for name, entry in entries:
            stored = entry.stored.window(torch.uint8, start, entry.stored.shape)
            if stored.offset_bytes + stored.nbytes > self._file.nbytes:
                raise ValueError(f"it ends before its tensor {name!r} does")
            tensors[name] = replace(entry, stored=stored)
        return GgufHeader(metadata, tensors)

    def _entries(self, count: int) -> Iterator[tuple[str, Entry]]:
        for _ in range(count):
            name = self._string()
            if not 0 < (rank := self._number("I")) <= _MOST_DIMENSIONS:
                raise ValueError(f"its tensor {name!r} claims {rank:,} dimensions")
            shape = tuple([self._number("Q") for _ in range(rank)][::-1])
            number, offset_bytes = self._number("I"), self._number("Q")
            if not _can_decode(number):
                named = next((kind.name for kind in Kind if kind == number), f"number {number}")
                raise StorageError(
                    f"{name!r} in {self._file.title} has the type {named}, which snugfit cannot "
                    "read. Use another quantization of the model, such as Q4_K_M."
                )
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind := Kind(number)]
            if not all(shape) or shape[-1] % block_size:
                raise ValueError(f"its tensor {name!r} claims the shape {shape}")
            rows = (math.prod(shape[:-1]), shape[-1] // block_size * block_bytes)
            yield name, Entry(kind, shape, FileBytes(self._file, offset_bytes, torch.uint8, rows))

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == ValueType.STRING:
            return self._string()
        if kind == ValueType.ARRAY:
            kind, count = self._number("I"), self._count()
            if kind in _NUMBERS:
                dtype = np.dtype(f"<{_NUMBERS[kind]}")
                return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)
            if kind == ValueType.STRING:
                strings = (self._string() for _ in range(count))
                return list(strings) if self._with_strings else sum(1 for _ in strings)
        raise ValueError(f"its metadata has a value of the unknown type {kind}")

    def _bytes(self, count: int) -> bytes:
        self._left_bytes -= count
        if self._left_bytes < 0 or len(found := self._stream.read(count)) < count:
            raise ValueError("its header is cut short, or claims more than a header can hold")
        return found

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > min(self._left_bytes, _MOST_ITEMS):
            raise ValueError(f"its header claims {count:,} items")
        return count

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")


@functools.lru_cache
def _can_decode(number: int) -> bool:
    try:
        if (kind := Kind(number)) not in PLAIN_TYPES:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return False
    return True
