"""Decodes the quantized formats that keep their codes and their scales in tensors apart.

In each, a number is `(table[code] - zero) * scale`, with a scale for each group of a row's columns.
The classes take tensors that have been checked against each other.
"""

import math
from dataclasses import dataclass, replace

import torch

from snugfit import native
from snugfit.weights.decoded_files import DecodedFile
from snugfit.weights.storage import FileBytes, read_as

_INTEGERS = torch.arange(256.0)
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_MXFP4_GROUP, _E8M0_BIAS = 32, 127
# Which nibble of an AWQ word has each of its eight outputs.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_NUMBERS_FOR_TORCH = 2**17


@dataclass(frozen=True)
class ScaledCodes:
    """Some rows. A byte of `codes` may hold two. `group_of` has each column's group."""

    codes: torch.Tensor
    table: torch.Tensor
    scales: torch.Tensor
    group_size: int
    zeros: torch.Tensor | None = None
    group_of: torch.Tensor | None = None
    is_high_first: bool = False

    def unpack(self, out: torch.Tensor) -> None:
        if not native.instruction_sets():
            self._unpack_by_torch(out)
            return
        bits = 8 * self.codes.numel() // out.numel()
        sizes = (*out.shape, bits, self.is_high_first, self.group_size, self.scales.shape[1])
        given = (self.codes, self.table, self.scales, self.zeros, self.group_of, out)
        held = [None if tensor is None else tensor.contiguous() for tensor in given]
        places = (0 if tensor is None else tensor.data_ptr() for tensor in held)
        fields = [*sizes, native.TYPES[out.dtype], *places]
        native.run(native.set_for(None), native.Routine.LOOKUP, fields)

    def _unpack_by_torch(self, out: torch.Tensor) -> None:
        columns, groups = out.shape[1], self.group_of
        groups = torch.arange(columns) // self.group_size if groups is None else groups
        height = max(_NUMBERS_FOR_TORCH // columns, 1)
        for rows in (slice(start, start + height) for start in range(0, len(out), height)):
            codes = self.codes.reshape(len(out), -1)[rows]
            codes = codes if codes.shape[1] == columns else _nibbles(codes, self.is_high_first)
            numbers = self.table[codes.int()]
            if self.zeros is not None:
                numbers -= self.zeros[rows][:, groups]
            out[rows] = numbers * self.scales[rows][:, groups]


def _nibbles(codes: torch.Tensor, is_high_first: bool = False) -> torch.Tensor:
    halves = [codes & 15, codes >> 4]
    return torch.stack(halves[::-1] if is_high_first else halves, -1).flatten(-2)


def _as_bytes(stored: FileBytes, rows: int) -> FileBytes:
    return replace(stored, dtype=torch.uint8, shape=(rows, stored.nbytes // rows))


class Float8(DecodedFile):
    """`scales` is a matrix, with one for each `block` of the weight's rows and columns."""

    def __init__(self, weight: FileBytes, scales: FileBytes, block: tuple[int, int]) -> None:
        rows = math.prod(weight.shape[:-1])
        super().__init__("FP8", [_as_bytes(weight, rows), scales], rows, weight.shape[-1])
        self._block = block
        self._table = torch.arange(256, dtype=torch.uint8).view(weight.dtype).float()

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        (codes, scales), (height, width) = self.parts, self._block
        first, last = rows.start // height, (rows.stop - 1) // height
        own = torch.arange(rows.start, rows.stop) // height - first
        found = read_as(scales[first : last + 1], torch.float32)[own]
        ScaledCodes(codes[rows].read(), self._table, found, width).unpack(out)


class Mxfp4(DecodedFile):
    """Each 32 numbers are 16 bytes of `blocks`, and have a power of two in `scales`."""

    def __init__(self, blocks: FileBytes, scales: FileBytes) -> None:
        rows = math.prod(scales.shape[:-1])
        parts = [_as_bytes(blocks, rows), _as_bytes(scales, rows)]
        super().__init__("MXFP4", parts, rows, scales.shape[-1] * _MXFP4_GROUP)
        self._powers = torch.ldexp(torch.ones(256), torch.arange(256) - _E8M0_BIAS)

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        codes, exponents = (part[rows].read() for part in self.parts)
        scales = self._powers.index_select(0, exponents.view(-1).int()).view(len(out), -1)
        ScaledCodes(codes, _E2M1, scales, _MXFP4_GROUP).unpack(out)


@dataclass(frozen=True)
class NestedScales:
    """bitsandbytes' scales as codes themselves: `table[code] * scale + offset`, in groups."""

    table: FileBytes
    scales: FileBytes
    group_size: int
    offset: float


class Bitsandbytes(DecodedFile):
    """NF4 or FP4. Its groups run through the whole weight, so rows here are whole groups."""

    def __init__(
        self,
        codes: FileBytes,
        table: FileBytes,
        scales: FileBytes,
        group_size: int,
        nested: NestedScales | None,
    ) -> None:
        count = 2 * codes.nbytes
        columns = count if count % group_size else math.gcd(count, 64 * group_size)
        more = [nested.table, nested.scales] if nested else []
        parts = [_as_bytes(codes, count // columns), scales, table, *more]
        super().__init__("bitsandbytes' 4 bits", parts, count // columns, columns)
        self._table, self._group_size = read_as(table, torch.float32), group_size
        self._nested = nested

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        groups = -(-self.columns // self._group_size)
        start, stop = rows.start * groups, rows.stop * groups
        scales = self.parts[1][start:stop].read()
        if nested := self._nested:
            first, skipped = divmod(start, size := nested.group_size)
            outer = read_as(nested.scales[first : -(-stop // size)], torch.float32)
            factors = outer.repeat_interleave(size)[skipped : skipped + len(scales)]
            scales = read_as(nested.table, torch.float32)[scales.int()] * factors + nested.offset
        codes, scales = self.parts[0][rows].read(), scales.float().view(len(out), -1)
        ScaledCodes(codes, self._table, scales, self._group_size, is_high_first=True).unpack(out)


class _ByOutputs(DecodedFile):
    """GPTQ and AWQ, whose tensors have a column for each of the weight's rows."""

    def __init__(self, form: str, parts: list[FileBytes], columns: int) -> None:
        super().__init__(form, parts, parts[1].shape[1], columns)
        # The longer the stretches, the fewer the reads.
        self.height = -(-self.height // 8) * 16

    def prefetch(self, offset_bytes: int, nbytes: int) -> None:
        if not offset_bytes:
            super().prefetch(0, 4 * self.rows * self.columns)

    def _scales(self, rows: slice) -> torch.Tensor:
        return self.parts[1].read_columns(rows).T.float()


class Gptq(_ByOutputs):
    """`parts` are `qweight`, `scales`, `qzeros` and any `g_idx`. Zeros are stored less `bias`."""

    def __init__(self, parts: list[FileBytes], bits: int, group_size: int, bias: int) -> None:
        super().__init__(f"GPTQ's {bits} bits", parts, parts[0].shape[0] * 32 // bits)
        self._bits, self._group_size, self._bias = bits, group_size, bias
        in_order = torch.arange(self.columns, dtype=torch.int32) // group_size
        self._is_mixed = any(not torch.equal(read_as(p, torch.int32), in_order) for p in parts[3:])

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        codes = self.parts[0].read_columns(rows).T.clone(memory_format=torch.contiguous_format)
        first, skipped = divmod(rows.start, count := 32 // self._bits)
        zeros = self.parts[2].read_columns(slice(first, -(-rows.stop // count))).view(torch.uint8)
        zeros = (_nibbles(zeros) if self._bits == 4 else zeros)[:, skipped : skipped + len(out)]
        zeros = (zeros + self._bias & 2**self._bits - 1).T.float()
        group_of = read_as(self.parts[3], torch.int32) if self._is_mixed else None
        given = (_INTEGERS, self._scales(rows), self._group_size, zeros, group_of)
        ScaledCodes(codes.view(torch.uint8), *given).unpack(out)


class Awq(_ByOutputs):
    """`parts` are `qweight`, `scales` and `qzeros`, in 4 bits and the GEMM layout."""

    def __init__(self, parts: list[FileBytes]) -> None:
        super().__init__("AWQ's 4 bits", parts, parts[0].shape[0])
        self.height = max(self.height // 32 * 8, 8)

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        codes, zeros = (self._codes(part, rows) for part in self.parts[::2])
        group_size = self.columns // zeros.shape[1]
        ScaledCodes(codes, _INTEGERS, self._scales(rows), group_size, zeros.float()).unpack(out)

    def _codes(self, part: FileBytes, rows: slice) -> torch.Tensor:
        first, skipped = divmod(rows.start, 8)
        words = part.read_columns(slice(first, -(-rows.stop // 8))).T.contiguous()
        codes = torch.empty((len(words), 8, words.shape[1]), dtype=torch.uint8)
        for output, nibble in enumerate(_AWQ_NIBBLES):
            codes[:, output] = words >> 4 * nibble
        return codes.bitwise_and_(15).flatten(0, 1)[skipped : skipped + rows.stop - rows.start]
