"""Checks a step once, before the first job on a device or a system that the project has not tested.

A pass is remembered as an empty file in the cache, named for the machine and the setting.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock

from snugfit.doctor import checks, machine
from snugfit.doctor.checks import Diagnosis, Setting
from snugfit.errors import UsageError
from snugfit.paths import cache_folder


def _mark(setting: Setting, device_name: str, has_budget: bool) -> Path:
    facts = (machine.describe(), device_name, setting.precision, setting.exact, has_budget)
    return cache_folder() / "doctor" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def remember(setting: Setting, device_name: str, diagnosis: Diagnosis) -> None:
    for has_budget in (False, True):
        mark = _mark(setting, device_name, has_budget)
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.unlink(missing_ok=True) if diagnosis.failures(has_budget) else mark.touch()


def require_pass(
    setting: Setting, device_name: str, has_exact: bool, say: Callable[[str], None]
) -> None:
    """Raises `UsageError` if the check fails. The command `has_exact` if it takes that option."""
    if (mark := _mark(setting, device_name, setting.has_budget)).exists():
        return
    with ExitStack() as stack:
        # Of a machine's workers, one checks and the others wait.
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(mark.with_name("lock")))
        if mark.exists():
            return
        say(f"snugfit is untested on this machine ({device_name}), so it checks a step, once...")
        remember(setting, device_name, diagnosis := checks.check_step(setting))
    if not (failures := diagnosis.failures(setting.has_budget)):
        return
    say("That failed. Looking for a setting that passes...")
    remedy = checks.remedy_for(setting, diagnosis, has_exact)
    raise UsageError(
        f"The job was not started, for this machine ({device_name}) fails snugfit's check:\n"
        + "".join(f"  {check.name}: {check.detail}\n" for check in failures)
        + (f"It passes with {remedy}. " if remedy else "No other setting passes. ")
        + "Please report what `snugfit doctor` prints. --skip-doctor runs the job regardless."
    )
