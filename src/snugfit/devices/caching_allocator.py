"""How PyTorch's caching allocators for GPUs pack tensors into the segments that they reserve."""

from snugfit.sizes import MIB, round_up

OWN_SEGMENT_BYTES = 10 * MIB
"""A tensor of this size or more shares its segment with no other."""

_LEAST_BYTES, _SMALL_BYTES, _UNIT_BYTES = 512, MIB, 2 * MIB


def taken_in_segments(nbytes: int, small_segment_bytes: int, shared_segment_bytes: int) -> int:
    """What a tensor takes among many like it."""
    nbytes = round_up(nbytes, _LEAST_BYTES)
    if not 0 < nbytes < OWN_SEGMENT_BYTES:
        return round_up(nbytes, _UNIT_BYTES)
    segment_bytes = small_segment_bytes if nbytes <= _SMALL_BYTES else shared_segment_bytes
    return segment_bytes // (segment_bytes // nbytes)
