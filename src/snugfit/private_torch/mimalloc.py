"""The copy of mimalloc with which PyTorch allocates on Windows and on Arm Linux.

It is linked into c10 with no call exported, and reads its environment variables as that loads.
"""

import ctypes
import struct
from collections.abc import Sequence

# An option is its value as a C long, two numbers, and then the address of its name.
_OPTION, _NAME_OFFSET = b"purge_delay\0", 16
_LONGEST_DELAY_MILLISECONDS = 60_000


def mimalloc_purge_delay(regions: Sequence[tuple[int, int, bool]]) -> ctypes.c_long | None:
    """The milliseconds for which it keeps freed memory. None if PyTorch has no mimalloc.

    `regions` are c10's, each with its address, its length and whether it is writable. Raises
    `LookupError` if the option is not laid out as in mimalloc 2 and 3.
    """
    parts = [(address, ctypes.string_at(address, n), writable) for address, n, writable in regions]
    names = [address + at for address, held, _ in parts if (at := held.find(_OPTION)) >= 0]
    if not names:
        return None
    for address, held, is_writable in parts:
        if is_writable and (at := held.find(struct.pack("P", names[0]), _NAME_OFFSET)) >= 0:
            delay = ctypes.c_long.from_address(address + at - _NAME_OFFSET)
            if -1 <= delay.value <= _LONGEST_DELAY_MILLISECONDS:
                return delay
    raise LookupError("mimalloc's options were not found")
