"""`snugfit doctor`."""

import json
from typing import Any

import typer

from snugfit.cli.flags import Json, with_options
from snugfit.display import output
from snugfit.options.model_and_data import CommonOptions


@with_options(CommonOptions, only=("device", "scratch"))
def doctor(as_json: Json = False, **given: Any) -> None:
    """Check that this machine trains as it should. It takes a minute, and no network."""
    from snugfit import system
    from snugfit.doctor import checks, machine, preflight
    from snugfit.doctor.command_check import check_command
    from snugfit.sizes import format_size

    def show(text: str) -> None:
        if not as_json:
            output.say(text)

    def noted(check: checks.CheckResult) -> checks.CheckResult:
        show(f"{'ok' if check.has_passed else 'FAILED':<7}{check.name}: {check.detail}")
        return check

    output.say_aside("Training a tiny model, which takes about a minute...")
    output.show_status("Checking")
    setting = checks.Setting(device=given["device"], scratch=given["scratch"])
    diagnosis = checks.check_step(setting)
    facts = machine.describe() | {"memory": f"{format_size(system.available_bytes())} available"}
    facts |= diagnosis.facts
    show("".join(f"{name:<18}{fact}\n" for name, fact in facts.items()))
    found, device = [*map(noted, diagnosis.checks)], facts.get("device")
    if device:
        preflight.remember(setting, device, diagnosis)
    if not diagnosis.failures(has_budget=False):
        found += map(noted, check_command(setting, diagnosis.scratch, device == preflight.CPU))
    remedy = checks.remedy_for(setting, diagnosis) if diagnosis.failures() else None
    has_passed = all(check.has_passed for check in found)
    verdict = "passes" if has_passed else "FAILS. Please put all of this in a bug report"
    show(f"\nThis machine {verdict}." + (f" A step passes with {remedy}." if remedy else ""))
    if as_json:
        listed = [{"name": c.name, "ok": c.has_passed, "detail": c.detail} for c in found]
        record = {"ok": has_passed, "machine": facts, "checks": listed, "remedy": remedy}
        output.show(json.dumps(record, indent=2))
    raise typer.Exit(int(not has_passed))
