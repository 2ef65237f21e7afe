"""Measures a command's peak memory from outside its process."""

import subprocess
import sys

# A child's high-water mark starts at its parent's size, so a small process stands in between.
_METER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def run_measured(*arguments):
    """Runs Python with the arguments. Returns the finished process, with `peak_bytes` added."""
    command = [sys.executable, "-c", _METER, sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    finished.stdout, _, peak = finished.stdout.rstrip().rpartition("\n")
    finished.peak_bytes = int(peak)
    return finished
