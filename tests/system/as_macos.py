"""Runs a module on Linux as if on macOS: `python as_macos.py MODULE ARGUMENTS`.

Darwin's own calls are answered from /proc, in their documented layouts. That tests the code around
them, and says nothing of macOS.
"""

import ctypes
import fcntl
import os
import runpy
import struct
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import psutil  # noqa: F401

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_libc, _fcntl = ctypes.CDLL(None), fcntl.fcntl


class Usage(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_wakeups_and_sizes", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("up_to_logical_writes", ctypes.c_uint64 * 20),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("rest", ctypes.c_uint64 * 6),
    )


class Darwin:
    mmap, madvise = _libc.mmap, _libc.madvise

    def proc_pid_rusage(self, pid, flavour, words):
        assert (flavour, ctypes.sizeof(words)) == (4, ctypes.sizeof(Usage))
        usage, status = Usage.from_buffer(words), Path(f"/proc/{pid}/status").read_text()
        usage.phys_footprint, usage.lifetime_max_phys_footprint = (
            1024 * int(status.partition(name)[2].split()[0]) for name in ("VmRSS:", "VmHWM:")
        )
        return 0

    def malloc_zone_pressure_relief(self, zone, goal):
        _libc.malloc_trim(0)

    def sysctlbyname(self, key, answer, *_):
        answer.value = {b"machdep.cpu.brand_string": b"Apple M0"}[key]

    def mincore(self, start, nbytes, flags):
        count, place = nbytes.value // _PAGE_BYTES, start.value // _PAGE_BYTES * 8
        with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
            entries = np.frombuffer(os.pread(table.fileno(), 8 * count, place), np.uint64)
        found = (entries >> 63) | (~entries >> 61 & 1) << 7
        ctypes.memmove(flags.data, found.astype(np.uint8).tobytes(), count)
        return 0


def darwins_fcntl(descriptor, command, given=0):
    if command == 42:
        flags, mode, offset, nbytes, _ = struct.unpack("=Iiqqq", given)
        assert (flags, mode, offset) == (4, 3, 0)
        os.posix_fallocate(descriptor, 0, nbytes)
    elif command == 44:
        os.posix_fadvise(descriptor, *struct.unpack("=qi4x", given), os.POSIX_FADV_WILLNEED)
    elif command == 51:
        os.fsync(descriptor)
    else:
        return _fcntl(descriptor, command, given)
    return given


fcntl.fcntl = darwins_fcntl
with mock.patch("sys.platform", "darwin"), mock.patch("ctypes.CDLL", return_value=Darwin()):
    from snugfit import system

assert system.cpu_name() == "Apple M0"
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
