"""Runs the check of a step, and finds a setting in which it passes. It imports no PyTorch."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.errors import UsageError

TIMEOUT_SECONDS = 1800
_PRELOAD = "LD_PRELOAD"


class CheckResult(NamedTuple):
    """One that `is_of_budget` matters only to a job that has a budget."""

    name: str
    has_passed: bool
    detail: str
    is_of_budget: bool = False


@dataclass(frozen=True)
class Setting:
    """What a user can change of how a job computes. None is the default."""

    device: str | None = None
    precision: str | None = None
    exact: bool = False
    has_budget: bool = True
    keeps_preloads: bool = True
    scratch: Path | str | None = None

    def environment(self) -> dict[str, str]:
        kept = {k: v for k, v in os.environ.items() if self.keeps_preloads or k != _PRELOAD}
        return kept | {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}


@dataclass(frozen=True)
class Diagnosis:
    """`facts` describe the device, and are empty if the check did not get so far."""

    checks: list[CheckResult]
    facts: dict[str, str] = field(default_factory=dict)
    scratch: str | None = None

    def failures(self, has_budget: bool = True) -> list[CheckResult]:
        return [c for c in self.checks if not c.has_passed and (has_budget or not c.is_of_budget)]


def python(module: str, *arguments: object) -> list[str]:
    """With -P, no file in the user's folder can stand in for a library."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def finished(command: list[str], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no end in {TIMEOUT_SECONDS} s")


def ending_of(process: subprocess.CompletedProcess[str]) -> str:
    last = process.stderr.strip().rpartition("\n")[2][:300]
    return f"it ended with status {process.returncode}{': ' if last else ''}{last}"


def check_step(setting: Setting) -> Diagnosis:
    """Raises `UsageError` for a device or a folder that cannot be used."""
    command = python("snugfit.doctor.step_check", json.dumps(asdict(setting), default=str))
    process, found = finished(command, setting.environment()), dict[str, Any]()
    for line in process.stdout.splitlines():
        if line.startswith('{"'):
            found |= json.loads(line)
    if "refusal" in found:
        raise UsageError(found["refusal"])
    checks = [CheckResult(*fields) for fields in found.get("checks", ())]
    checks = checks or [CheckResult("a step", False, ending_of(process))]
    return Diagnosis(checks, found.get("facts", {}), found.get("scratch"))


def remedy_for(setting: Setting, diagnosis: Diagnosis, has_exact: bool = True) -> str | None:
    """Names the least change with which the check passes."""
    for name, other in _others(setting, diagnosis, has_exact):
        if not check_step(other).failures(other.has_budget):
            return name
    return None if diagnosis.failures(has_budget=False) else "no --budget"


def _others(
    setting: Setting, diagnosis: Diagnosis, has_exact: bool
) -> Iterator[tuple[str, Setting]]:
    if os.environ.get(_PRELOAD):
        yield f"{_PRELOAD} unset", replace(setting, keeps_preloads=False)
    if setting.precision != "float32" and diagnosis.facts.get("precision") != "float32":
        yield "--precision float32", replace(setting, precision="float32")
    if has_exact and not setting.exact:
        yield "--exact --precision float32", replace(setting, precision="float32", exact=True)
    if setting.device != "cpu" and diagnosis.facts.get("device") != "CPU":
        yield "--device cpu", replace(setting, device="cpu")
