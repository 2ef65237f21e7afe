"""Describes the machine and its libraries, with no path or name of the user's."""

import platform
from importlib import metadata

from snugfit import system
from snugfit.version import VERSION


def describe() -> dict[str, str]:
    """All that is known without importing PyTorch, and that stays the same from day to day."""
    versions = (f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "peft"))
    return {
        "versions": f"snugfit {VERSION}, Python {platform.python_version()}, {', '.join(versions)}",
        "system": platform.platform(),
        "allocator": system.allocator_name(),
        "CPU": system.cpu_name(),
    }
