"""Windows, where a budget counts the working set. Its calls are those of kernel32."""

import sys

assert sys.platform == "win32"

import ctypes
import gc
import mmap
import msvcrt
import os
import re
import secrets
import time
import weakref
import winreg
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_int64, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from snugfit.sizes import MIB
from snugfit.system.interface import IN_MEMORY, PAGE_BYTES, Pages, PageStates, Region, System

_COMMIT, _RESERVE, _DECOMMIT, _RELEASE, _READ_WRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4
_VALID, _SHARED = np.uint64(1), np.uint64(1 << 15)
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING = 0x80000000, 7, 3
_REPLACE_EXISTING, _WRITE_THROUGH = 1, 8
_END_OF_FILE_INFO, _ERROR_HANDLE_EOF = 6, 38
_DRIVE_REMOTE, _DRIVE_RAMDISK = 4, 6
_THIS_PROCESS = _INVALID_HANDLE = c_void_p(-1).value
# A larger call to a network drive may fail for want of the system's own memory.
_MOST_CALL_BYTES = 32 * MIB
_PAUSES_SECONDS = (0, 0.05, 0.2, 0.5, 1, 3)
_CPU_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _declared(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_kernel32, name)
    function.restype, function.argtypes = result, arguments
    return function


_allocate = _declared("VirtualAlloc", c_void_p, c_void_p, c_size_t, DWORD, DWORD)
_free = _declared("VirtualFree", BOOL, c_void_p, c_size_t, DWORD)
_unlock = _declared("VirtualUnlock", BOOL, c_void_p, c_size_t)
_query_pages = _declared("K32QueryWorkingSetEx", BOOL, HANDLE, c_void_p, DWORD)
_create = _declared("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
_read = _declared("ReadFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_write = _declared("WriteFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_set_information = _declared("SetFileInformationByHandle", BOOL, HANDLE, DWORD, c_void_p, DWORD)
_move = _declared("MoveFileExW", BOOL, LPCWSTR, LPCWSTR, DWORD)
_drive_type = _declared("GetDriveTypeW", DWORD, LPCWSTR)


class Windows(System):
    def __init__(self) -> None:
        self._process, self._runtime = psutil.Process(), ctypes.CDLL("ucrtbase")

    def cpu_name(self) -> str:
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _CPU_KEY) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        return super().cpu_name()

    def allocator_name(self) -> str:
        return "the Windows heap"

    def quoted(self, word: str) -> str:
        """Both cmd and PowerShell take double quotes, which no file's name has."""
        return word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"'

    def resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def high_water_bytes(self) -> int:
        return int(self._process.memory_info().peak_wset)

    def page_fault_bytes(self) -> int:
        return int(self._process.memory_info().num_page_faults) * PAGE_BYTES

    def trim_heap(self) -> None:
        self._runtime._heapmin()  # noqa: SLF001

    def map_memory(self, nbytes: int) -> Pages:
        """Python's `mmap` would give a section, whose pages cannot be decommitted."""
        address = _checked(_allocate(None, nbytes, _RESERVE | _COMMIT, _READ_WRITE))
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        weakref.finalize(memory, _free, address, 0, _RELEASE).atexit = False
        return memory

    def discard_pages(self, memory: Pages, start: int, stop: int) -> None:
        _checked(_free(address := _address_of(memory) + start, stop - start, _DECOMMIT))
        _checked(_allocate(address, stop - start, _COMMIT, _READ_WRITE))

    def release_mapping(self, mapping: mmap.mmap) -> None:
        self._evict(_address_of(mapping), len(mapping))

    def _evict(self, address: int, nbytes: int) -> None:
        """Unlocking pages that are not locked takes them out of the working set, and fails."""
        _unlock(address, nbytes)

    def _states(self, pages: range) -> PageStates:
        entries = np.zeros((len(pages), 2), np.uint64)
        entries[:, 0] = np.arange(pages.start, pages.stop) * PAGE_BYTES
        _checked(_query_pages(_THIS_PROCESS, entries.ctypes.data, entries.nbytes))
        valid, shared = entries[:, 1] & _VALID != 0, entries[:, 1] & _SHARED != 0
        return PageStates(valid, valid & shared)

    def _regions(self) -> Iterator[Region]:
        for found in self._process.memory_maps(grouped=False):
            # A region that is copied on writing has a "c".
            if rights := set(found.perms) & set("rwc"):
                yield Region(found.path, int(found.addr, 16), found.rss, rights != {"r"})

    def open_to_read(self, path: Path) -> int:
        handle = _create(str(path), _GENERIC_READ, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
        _checked(handle != _INVALID_HANDLE, path)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def nameless_file(self, folder: Path) -> IO[bytes]:
        """`tempfile` would try names without end in a folder that it may not write to."""
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED
        return os.fdopen(os.open(folder / f".snugfit-{secrets.token_hex(8)}", flags), "w+b")

    def read_at(self, descriptor: int, offset_bytes: int, target: memoryview) -> int:
        return _transfer(_read, descriptor, offset_bytes, target)

    def write_at(self, descriptor: int, offset_bytes: int, source: memoryview) -> int:
        return _transfer(_write, descriptor, offset_bytes, source)

    def reserve_file(self, descriptor: int, nbytes: int) -> None:
        """`ftruncate` would write all the zeros."""
        handle, end = msvcrt.get_osfhandle(descriptor), c_int64(nbytes)
        _checked(_set_information(handle, _END_OF_FILE_INFO, ctypes.byref(end), ctypes.sizeof(end)))

    def scratch_problem(self, folder: Path) -> str | None:
        kind = _drive_type(folder.resolve().anchor)
        if kind == _DRIVE_REMOTE:
            return "is on a network drive, where a mapped file may not show what was written to it"
        return IN_MEMORY if kind == _DRIVE_RAMDISK else None

    def flush(self, path: Path) -> None:
        """A folder needs nothing, since `move` writes through."""
        if not path.is_dir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def move(self, source: Path, target: Path) -> None:
        """An open file is in the way, as when a virus scanner reads it. So this waits a while."""
        for seconds in _PAUSES_SECONDS:
            with suppress(PermissionError):
                _moved(source, target)
                return
            # A file of our own may be open only as garbage.
            gc.collect()
            time.sleep(seconds)
        _moved(source, target)


def _checked(result: Any, path: Path | None = None) -> Any:
    if not result:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code).rstrip("."), path and str(path), code)
    return result


def _moved(source: Path, target: Path) -> None:
    _checked(_move(str(source), str(target), _REPLACE_EXISTING | _WRITE_THROUGH), target)


def _address_of(memory: Any) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def _transfer(call: Any, descriptor: int, offset_bytes: int, part: memoryview) -> int:
    """The offset is the third word of an `OVERLAPPED`. The call still waits for its end."""
    place, done = (c_int64 * 4)(0, 0, offset_bytes), DWORD()
    handle, count = msvcrt.get_osfhandle(descriptor), min(len(part), _MOST_CALL_BYTES)
    has_worked = call(handle, _address_of(part), count, ctypes.byref(done), place)
    _checked(has_worked or ctypes.get_last_error() == _ERROR_HANDLE_EOF)
    return done.value
