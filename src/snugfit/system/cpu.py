"""Names the machine's CPU."""

import functools
import platform
from contextlib import suppress
from pathlib import Path


@functools.cache
def cpu_name() -> str:
    with suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        facts = {key.strip(): text.strip() for key, _, text in (x.partition(":") for x in lines)}
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()
