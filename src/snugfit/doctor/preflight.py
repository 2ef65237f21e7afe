"""Checks a step once, before the first job on a device or a system that the project has not tested.

A pass is remembered as an empty file in the cache, named for the machine and the setting.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from snugfit import system
from snugfit.doctor import checks, machine
from snugfit.doctor.checks import Diagnosis, Setting
from snugfit.errors import UsageError
from snugfit.options.model_and_data import CommonOptions
from snugfit.paths import cache_folder

Say = Callable[[str], None]
CPU, _APPLE = "CPU", "Apple's GPU"


def _mark(setting: Setting, device_name: str, has_budget: bool) -> Path:
    facts = (machine.describe(), device_name, setting.precision, setting.exact, has_budget)
    return cache_folder() / "doctor" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def remember(setting: Setting, device_name: str, diagnosis: Diagnosis) -> None:
    for has_budget in (False, True):
        mark = _mark(setting, device_name, has_budget)
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.unlink(missing_ok=True) if diagnosis.failures(has_budget) else mark.touch()


def require_pass(setting: Setting, device_name: str, has_exact: bool, say: Say) -> None:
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


@contextmanager
def checking_the_machine(options: CommonOptions, say: Say) -> Iterator[None]:
    """Surrounds a command's imports.

    Where a budget counts the whole process, the check comes first, so that its memory is not added
    to theirs. Another GPU is known only afterwards.
    """
    if (options.device or "").startswith("mps"):
        _require_for(options, options.device, _APPLE, say)
    elif not system.IS_TESTED:
        _require_for(options, "cpu", CPU, say)
    yield
    from snugfit.devices.registry import device_named

    if not (device := device_named(options.device)).shares_host_memory:
        _require_for(options, str(device.place), device.name, say)


def _require_for(options: CommonOptions, device: str | None, name: str, say: Say) -> None:
    if options.skip_doctor:
        return
    exact = getattr(options, "exact", None)
    setting = Setting(
        device=device,
        precision=getattr(options, "precision", None),
        exact=bool(exact),
        has_budget=options.budget is not None,
        scratch=options.scratch,
    )
    require_pass(setting, name, exact is not None, say)
