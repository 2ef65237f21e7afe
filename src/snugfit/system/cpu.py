"""Names the machine's CPU, and its features."""

import functools
import platform
from contextlib import suppress
from pathlib import Path


@functools.cache
def _facts() -> dict[str, str]:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        return {key.strip(): text.strip() for key, _, text in (x.partition(":") for x in lines)}
    return {}


def cpu_name() -> str:
    with suppress(KeyError):
        facts = _facts()
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def cpu_flags() -> set[str]:
    """The features that the system lists for the CPU, by Linux's names."""
    return set(_facts().get("flags", _facts().get("Features", "")).split())
