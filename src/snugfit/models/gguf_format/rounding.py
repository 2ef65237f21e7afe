"""Rounds numbers to GGUF's blocks of under 8 bits. The gguf package can only read the K-quants.

A K-quant's block of 256 numbers has groups, whose own scales are codes too. Each group tries a few
ranges, fits its scale to the codes by least squares, and keeps the best.
"""

import torch
from gguf import GGMLQuantizationType as Kind

BITS = {Kind.Q4_0: 4, Kind.Q5_0: 5, Kind.Q4_K: 4, Kind.Q5_K: 5, Kind.Q6_K: 6}

_SLACKS = (-0.5, 0.0, 0.5, 1.0, 1.5)


def quantize(rows: torch.Tensor, kind: Kind, random: torch.Generator | None = None) -> torch.Tensor:
    """The bytes of a float32 matrix whose rows are whole blocks.

    With `random`, a number goes to either neighbouring code, by a chance that keeps its mean.
    """
    noise = torch.rand(rows.shape, generator=random) - 0.5 if random else torch.zeros_like(rows)
    shape = {Kind.Q4_0: (1, 32), Kind.Q5_0: (1, 32), Kind.Q6_K: (16, 16)}.get(kind, (8, 32))
    encode = {1: _small, 16: _symmetric, 8: _affine}[shape[0]]
    parts = encode(rows.reshape(-1, *shape), noise.reshape(-1, *shape), BITS[kind])
    return torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1).view(len(rows), -1)


def _codes(numbers: torch.Tensor, step: torch.Tensor, least: int, most: int) -> torch.Tensor:
    return (numbers * step.reciprocal().nan_to_num(0, 0, 0)).round_().clamp_(least, most)


def _best(errors: list[torch.Tensor], candidates: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(candidates).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def _as_codes(scales: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A block's float16 scale, and each group's multiple of that."""
    own = (scales.abs().amax(1, keepdim=True) / most).half()
    return own, _codes(scales, own.float(), -most, most)


def _planes(codes: torch.Tensor, width: int) -> torch.Tensor:
    """Packs the codes along the last dimension but one into bytes, the first lowest."""
    shifts = width * torch.arange(codes.shape[-2], dtype=torch.uint8)
    return torch.sum((codes & 2**width - 1) << shifts[:, None], -2, dtype=torch.uint8)


def _small(groups: torch.Tensor, noise: torch.Tensor, bits: int) -> list[torch.Tensor]:
    half = 2 ** (bits - 1)
    scale = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -half).half()
    codes = (_codes(groups + noise * scale, scale.float(), -half, half - 1) + half).byte()
    fifths = [_planes(codes.view(-1, 4, 8, 1) >> 4, 1)] if bits == 5 else []
    return [scale, *fifths, _planes(codes.view(-1, 2, 16), 4)]


def _symmetric(groups: torch.Tensor, noise: torch.Tensor, _bits: int) -> list[torch.Tensor]:
    peak, steps, errors = groups.gather(2, groups.abs().argmax(2, keepdim=True)), [], []
    for slack in _SLACKS:
        codes = _codes(groups, peak / (slack - 32.5), -32, 31)
        fit, norm = (groups * codes).sum(2, True), codes.square().sum(2, True).clamp_(min=1)
        steps.append(fit / norm)
        errors.append(-fit * fit / norm)
    scale, own = _as_codes(_best(errors, steps), 127)
    codes = (_codes(groups + noise * scale * own, scale * own, -32, 31) + 32).byte()
    low, high = _planes(codes.view(-1, 2, 2, 64), 4), _planes(codes.view(-1, 2, 4, 32) >> 4, 2)
    return [low, high, own.char(), scale]


def _affine(groups: torch.Tensor, noise: torch.Tensor, bits: int) -> list[torch.Tensor]:
    top, least, mean = 2**bits - 1, groups.amin(2, True).clamp_(max=0), groups.mean(2, True)
    spread, centred = groups.amax(2, True) - least, groups - mean
    steps, offsets, errors = [], [], []
    for slack in _SLACKS:
        codes = _codes(groups - least, plain := spread / (top + slack), 0, top)
        variance = (codes - codes.mean(2, True)).square_().sum(2, True)
        step = ((centred * codes).sum(2, True) / variance).where(variance > 0, plain)
        offset = (step * codes.mean(2, True) - mean).clamp_(min=0)
        errors.append((step * codes - offset - groups).square_().sum(2, True))
        steps.append(step)
        offsets.append(offset)
    (scale, own), (floor, lift) = (_as_codes(_best(errors, c), 63) for c in (steps, offsets))
    codes = _codes(groups + floor * lift + noise * scale * own, scale * own, 0, top).byte()
    (first, rest), (first_lifts, other_lifts) = (
        c.byte().flatten(1).chunk(2, 1) for c in (own, lift)
    )
    sixes = [
        first | rest >> 4 << 6,
        first_lifts | other_lifts >> 4 << 6,
        rest & 15 | other_lifts << 4,
    ]
    fifths = [_planes(codes >> 4, 1)] if bits == 5 else []
    return [scale, floor, *sixes, *fifths, _planes(codes.view(-1, 4, 2, 32), 4)]
