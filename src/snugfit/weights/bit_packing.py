"""Packs the rows of a quantized matrix into bytes, and unpacks them.

A number is `(code - zero) * scale`. A scale has five significant bits and a zero point eight, so
the product is exact in float32, and every CPU unpacks the same bits.
"""

import torch

from snugfit.graph.quantized_layout import PLANES, Packing

_EXPONENT_SHIFT, _SCALE_SHIFT = 23, 19
_OCTAVES = 16
# This floor on the exponent keeps every unpacked number from being subnormal.
_LEAST_EXPONENT = 16


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack each row's codes. A byte holds codes from far apart, so that unpacking is by runs."""
    planes, done_bits = [], 0
    for width in PLANES[bits]:
        length = -(-codes.shape[1] * width // 8)
        plane = codes.new_zeros((len(codes), length))
        for number, run in enumerate((codes >> done_bits & 2**width - 1).split(length, 1)):
            plane[:, : run.shape[1]] |= run << number * width
        planes.append(plane)
        done_bits += width
    return torch.cat(planes, 1)


def unpack_codes(packed: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    if bits == 8:
        return packed[:, :columns]
    low_width, *high_widths = PLANES[bits]
    codes, start = _unpack_plane(packed, low_width, columns), -(-columns * low_width // 8)
    for width in high_widths:
        codes.add_(_unpack_plane(packed[:, start:], width, columns), alpha=2**low_width)
    return codes


def _unpack_plane(packed: torch.Tensor, width: int, columns: int) -> torch.Tensor:
    codes, length = packed.new_empty((len(packed), columns)), -(-columns * width // 8)
    for number, run in enumerate(codes.split(length, 1)):
        source, shift = packed[:, : run.shape[1]], number * width
        if shift:
            source = torch.bitwise_right_shift(source, shift, out=run)
        if shift + width < 8:
            torch.bitwise_and(source, 2**width - 1, out=run)
    return codes


def storable_scales(scales: torch.Tensor) -> torch.Tensor:
    """Round a (rows, groups) matrix of scales up to the nearest that a packed row can hold."""
    patterns = scales.contiguous().view(torch.int32)
    patterns = patterns + (2**_SCALE_SHIFT - 1) >> _SCALE_SHIFT << _SCALE_SHIFT
    least = _least_exponents(patterns) << _EXPONENT_SHIFT
    return torch.maximum(patterns, least).view(torch.float32)


def storable_zeros(zeros: torch.Tensor, bits: int) -> torch.Tensor:
    """Round zero points to one byte, in which the bits that a code does not need are a fraction."""
    steps: int = 2 ** (8 - bits)
    return (zeros * steps).round().clamp(0, 255).div(steps)


def _least_exponents(patterns: torch.Tensor) -> torch.Tensor:
    largest = patterns.amax(1, keepdim=True) >> _EXPONENT_SHIFT
    return (largest - (_OCTAVES - 1)).clamp(min=_LEAST_EXPONENT)


def pack(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, packing: Packing
) -> torch.Tensor:
    """`scales` and `zeros` must come from `storable_scales` and `storable_zeros`."""
    patterns = scales.contiguous().view(torch.int32)
    exponents = _least_exponents(patterns)
    parts = [
        pack_codes(codes.to(torch.uint8), packing.bits),
        patterns - (exponents << _EXPONENT_SHIFT) >> _SCALE_SHIFT,
        *([] if packing.symmetric else [zeros * 2 ** (8 - packing.bits)]),
        exponents,
    ]
    return torch.cat([part.to(torch.uint8) for part in parts], 1)


def scratch_bytes_of_a_row(packing: Packing) -> int:
    """Unpacking holds the packed row, two planes of codes, and six words for each group."""
    return packing.row_bytes + 2 * packing.columns + 24 * packing.groups


def unpack(packed: torch.Tensor, packing: Packing, out: torch.Tensor) -> torch.Tensor:
    """Unpack rows into `out`, which is a float32 matrix."""
    bits, size, groups = packing.bits, packing.group_size, packing.groups
    tail = packed[:, packing.code_bytes :].int()
    patterns = (tail[:, :groups] << _SCALE_SHIFT).add_(tail[:, -1:], alpha=2**_EXPONENT_SHIFT)
    scales = patterns.view(torch.float32)
    if packing.symmetric:
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    else:
        zeros = tail[:, groups:-1].float().mul_(2.0 ** (bits - 8))
    out.copy_(unpack_codes(packed, bits, packing.columns))
    if whole := packing.columns // size:
        grouped = out[:, : whole * size].unflatten(1, (whole, size))
        grouped.sub_(zeros[:, :whole, None]).mul_(scales[:, :whole, None])
    if whole < groups:
        out[:, whole * size :].sub_(zeros[:, whole:]).mul_(scales[:, whole:])
    return out
