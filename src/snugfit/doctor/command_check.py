"""Runs `snugfit train` on a tiny model in its smallest budget, and kills and resumes it."""

import json
import math
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from snugfit.doctor.checks import TIMEOUT_SECONDS, CheckResult, Setting, ending_of, finished, python
from snugfit.paths import CHECKPOINTS
from snugfit.sizes import parse_size

_STEPS, _SAVE_EVERY, _POLL_SECONDS = 12, 3, 0.005
# Some of a GPU's kernels sum in an order that changes from run to run.
_GPU_ROUNDING = 1e-3


class _CommandFailed(Exception):
    """The message says how a command that should have worked has ended."""


def check_command(setting: Setting, scratch: str | None, is_on_cpu: bool) -> Iterator[CheckResult]:
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        try:
            yield from _Commands(setting, Path(folder)).checks(is_on_cpu)
        except _CommandFailed as error:
            yield CheckResult("the command", False, str(error))


class _Commands:
    def __init__(self, setting: Setting, folder: Path) -> None:
        self._folder, self._scratch = folder, folder / "scratch"
        self._environment = setting.environment() | {"SNUGFIT_CACHE": str(folder / "cache")}
        self._train = [
            *python("snugfit", "train", folder / "model", folder / "texts.jsonl", "--full"),
            *(f"--steps={_STEPS}", f"--save-every={_SAVE_EVERY}", "--lr=3e-3", "--holdout=0"),
            *(f"--scratch={self._scratch}", "--skip-doctor"),
            *([f"--device={setting.device}"] if setting.device else []),
        ]

    def checks(self, is_on_cpu: bool) -> Iterator[CheckResult]:
        self._output_of(python("snugfit.doctor.tiny_job", self._folder))
        whole, broken = self._folder / "whole", self._folder / "broken"
        refusal = finished([*self._train, f"--out={whole}", "--budget=1MiB"], self._environment)
        budget = _found(r"Try --budget (\w+)", refusal.stderr, ending_of(refusal))
        train = [*self._train, f"--budget={budget}"]
        said = self._output_of([*train, f"--out={whole}"])
        peak = _found(r"at a peak of ([\d.]+ \w+)", said, "it did not give its peak")
        is_within = int(parse_size(peak)) <= int(parse_size(budget))
        yield CheckResult("the command's peak", is_within, f"{peak}, with --budget {budget}", True)
        first, *_, last = _losses(whole)
        yield CheckResult("learning", last < first, f"the loss went from {first:.2f} to {last:.2f}")

        self._kill_after_a_save([*train, f"--out={broken}"], broken)
        left = len([*self._scratch.iterdir()])
        yield CheckResult("scratch files", not left, f"a kill left {left or 'none'}")
        said = self._output_of([*train, f"--out={broken}"])
        step = _found(r"Resuming .* from step (\d+)", said, "it did not resume after a kill")
        is_same, likeness = _weights(whole) == _weights(broken), "the same weights, bit for bit"
        if not (is_same or is_on_cpu):
            pairs = zip(_losses(whole), _losses(broken), strict=True)
            is_same = all(math.isclose(*pair, rel_tol=_GPU_ROUNDING) for pair in pairs)
            likeness = "the same losses, to rounding"
        likeness = likeness if is_same else "another result"
        yield CheckResult(
            "resuming", is_same, f"killed after step {step}, it ended with {likeness}"
        )

    def _output_of(self, command: list[str]) -> str:
        if (process := finished(command, self._environment)).returncode:
            raise _CommandFailed(ending_of(process))
        return process.stdout

    def _kill_after_a_save(self, command: list[str], run: Path) -> None:
        nowhere, deadline = subprocess.DEVNULL, time.monotonic() + TIMEOUT_SECONDS
        process = psutil.Popen(command, env=self._environment, stdout=nowhere, stderr=nowhere)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                if any(run.glob(f"{CHECKPOINTS}/step-*")):
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            # In a virtual environment on Windows, Python is a child of the command.
            with suppress(psutil.NoSuchProcess):
                members = [*process.children(recursive=True), process]
                for member in members:
                    member.kill()
                psutil.wait_procs(members)


def _found(pattern: str, text: str, otherwise: str) -> str:
    if not (match := re.search(pattern, text)):
        raise _CommandFailed(otherwise)
    return match[1]


def _losses(run: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_bytes().splitlines()]


def _weights(run: Path) -> bytes:
    return (run / "model.safetensors").read_bytes()
