"""`snugfit doctor`, and the short form of it that other commands begin with."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from snugfit.cli import libraries
from snugfit.cli.flags import Json, with_options
from snugfit.options.model_and_data import CommonOptions

_CPU, _APPLE = "CPU", "Apple's GPU"


@with_options(CommonOptions, only=("device", "scratch"))
def doctor(as_json: Json = False, **given: Any) -> None:
    """Check that this machine trains as it should. It takes a minute, and no network."""
    from snugfit import system
    from snugfit.doctor import checks, machine, preflight
    from snugfit.doctor.command_check import check_command
    from snugfit.sizes import format_size

    def show(text: str) -> None:
        if not as_json:
            libraries.say(text)

    def noted(check: checks.CheckResult) -> checks.CheckResult:
        show(f"{'ok' if check.has_passed else 'FAILED':<7}{check.name}: {check.detail}")
        return check

    libraries.say_aside("Training a tiny model, which takes about a minute...")
    setting = checks.Setting(**given)
    diagnosis = checks.check_step(setting)
    facts = machine.describe() | {"memory": f"{format_size(system.available_bytes())} available"}
    facts |= diagnosis.facts
    show("".join(f"{name:<18}{fact}\n" for name, fact in facts.items()))
    found, device = [*map(noted, diagnosis.checks)], facts.get("device")
    if device:
        preflight.remember(setting, device, diagnosis)
    if not diagnosis.failures(has_budget=False):
        found += map(noted, check_command(setting, diagnosis.scratch, device == _CPU))
    remedy = checks.remedy_for(setting, diagnosis) if diagnosis.failures() else None
    has_passed = all(check.has_passed for check in found)
    verdict = "passes" if has_passed else "FAILS. Please put all of this in a bug report"
    show(f"\nThis machine {verdict}." + (f" A step passes with {remedy}." if remedy else ""))
    if as_json:
        listed = [{"name": c.name, "ok": c.has_passed, "detail": c.detail} for c in found]
        record = {"ok": has_passed, "machine": facts, "checks": listed, "remedy": remedy}
        print(json.dumps(record, indent=2))
    raise typer.Exit(int(not has_passed))


@contextmanager
def checking_the_machine(options: CommonOptions) -> Iterator[None]:
    """Surrounds a command's imports.

    Where a budget counts the whole process, the check comes first, so that its memory is not added
    to theirs. Another GPU is known only afterwards.
    """
    from snugfit import system

    if (options.device or "").startswith("mps"):
        _require_pass(options, options.device, _APPLE)
    elif not system.IS_TESTED:
        _require_pass(options, "cpu", _CPU)
    yield
    from snugfit.devices.registry import device_named

    if not (device := device_named(options.device)).shares_host_memory:
        _require_pass(options, str(device.place), device.name)


def _require_pass(options: CommonOptions, device: str | None, name: str) -> None:
    if options.skip_doctor:
        return
    from snugfit.doctor import checks, preflight

    exact = getattr(options, "exact", None)
    setting = checks.Setting(
        device=device,
        precision=getattr(options, "precision", None),
        exact=bool(exact),
        has_budget=options.budget is not None,
        scratch=options.scratch,
    )
    preflight.require_pass(setting, name, exact is not None, libraries.say_aside)
