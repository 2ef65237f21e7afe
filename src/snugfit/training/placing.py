"""Settles which device a command computes on, and what follows from that."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from snugfit.devices.registry import device_named
from snugfit.errors import UsageError
from snugfit.training.settings import Opening, Precision, Settings

_O = TypeVar("_O", bound=Opening)


def placed(opening: _O, say: Callable[[str], None]) -> _O:
    """With its `device` filled in."""
    device = device_named(opening.device)
    if not device.is_host:
        say(
            f"Device: {device.place} ({device.name}). --budget is the memory that PyTorch reserves "
            f"on it, and --host-budget that of the process. {' '.join(device.caveats())} "
            "--device cpu avoids it."
        )
    elif opening.host_budget:
        raise UsageError(
            "--host-budget is for a job on a GPU. On the CPU, --budget is the memory of the "
            "process. Leave it out."
        )
    return replace(opening, device=str(device.place))


def placed_job(settings: Settings, say: Callable[[str], None]) -> Settings:
    settings = placed(settings, say)
    return replace(settings, precision=precision_on(settings.device, settings.precision, say))


def precision_on(device: str | None, asked: Precision, say: Callable[[str], object]) -> Precision:
    if asked != "bfloat16" or device_named(device).has_bfloat16:
        return asked
    say("This GPU has no bfloat16, so it computes in float16, and trains with loss scaling.")
    return "float16"
