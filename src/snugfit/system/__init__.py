"""All that is specific to an operating system. `interface.py` describes each of these calls."""

import sys

from snugfit.system.interface import PAGE_BYTES as PAGE_BYTES
from snugfit.system.interface import Pages as Pages
from snugfit.system.interface import System
from snugfit.system.peaks import Peaks

_own: System
if sys.platform == "win32":
    from snugfit.system.windows import Windows

    _own = Windows()
elif sys.platform == "darwin":
    from snugfit.system.macos import MacOS

    _own = MacOS()
else:
    from snugfit.system.linux import Linux

    _own = Linux()

IS_TESTED, HAS_ZERO_PAGE, DISK_FOLDERS = _own.is_tested, _own.has_zero_page, _own.disk_folders
cpu_name, allocator_name, quoted = _own.cpu_name, _own.allocator_name, _own.quoted

_peaks = Peaks(_own)
resident_bytes = _own.resident_bytes
high_water_bytes, peak_from_now = _peaks.high_water_bytes, _peaks.from_now
children_bytes, available_bytes = _own.children_bytes, _own.available_bytes
page_fault_bytes, absent_bytes = _own.page_fault_bytes, _own.absent_bytes
trim_heap, steady_heap = _own.trim_heap, _own.steady_heap
heap_problem, restart_for_heap = _own.heap_problem, _own.restart_for_heap
map_memory, map_zeros, discard_pages = _own.map_memory, _own.map_zeros, _own.discard_pages
release_mapping, drop_file_pages = _own.release_mapping, _own.drop_file_pages
drop_library_pages, drop_pages_of = _own.drop_library_pages, _own.drop_pages_of
library_regions = _own.library_regions

open_to_read, nameless_file = _own.open_to_read, _own.nameless_file
read_at, write_at, read_ahead = _own.read_at, _own.write_at, _own.read_ahead
reserve_file, scratch_problem = _own.reserve_file, _own.scratch_problem
flush, move = _own.flush, _own.move
