"""Kills `snugfit train` with SIGKILL again and again, and compares the end with an unbroken run's.

Each command is a fork of this process, which has only imported the libraries, so that no kill is
spent on that. A third of the kills come at any moment, a third during the steps, and a third while
a checkpoint is being written. The model is a tiny random Llama, with dropout in its adapter.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from snugfit.cli import app
from snugfit.display import libraries

with libraries.loading():
    import snugfit.commands.train  # noqa: F401

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny_hub

STEPS_FOR_EACH_KILL = 4


def forked(work: Callable[[], object], log: Path) -> int:
    if pid := os.fork():
        return pid
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    try:
        work()
    except SystemExit as ending:
        print(ending.code or "", flush=True)
        os._exit(bool(ending.code))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def finish(pid: int, log: Path) -> None:
    if os.waitpid(pid, 0)[1]:
        sys.exit(log.read_text())


def wait_until(condition: Callable[[], object], pid: int) -> None:
    """Or until the process has ended."""
    while not condition() and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        time.sleep(0.0005)


def lines_of(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def main(kills: int, seed: int, options: list[str], folder: Path) -> None:
    os.environ["SNUGFIT_CACHE"] = str(folder / "cache")
    log, chance, steps = folder / "log.txt", random.Random(seed), STEPS_FOR_EACH_KILL * kills
    finish(forked(lambda: tiny_hub.save_model(folder / "model"), log), log)
    data = str(tiny_hub.write_rows(folder / "sums.jsonl", tiny_hub.sums()))

    def start(run: Path) -> int:
        job = [str(folder / "model"), data, f"--out={run}", f"--steps={steps}", "--lr=0.01"]
        job += ["--save-every=2", f"--eval={data}", "--eval-every=5"]
        sys.argv[1:] = ["train", *job, *(options or ["--lora-dropout=0.1"])]
        return forked(app.main, log)

    def is_stepping() -> bool:
        return "  loss " in log.read_text()

    def is_saving(since_ns: int) -> bool:
        """What an earlier kill left does not count."""
        with suppress(FileNotFoundError):
            return any(
                p.stat().st_mtime_ns > since_ns for p in broken.glob("checkpoints/.saving-*")
            )
        return False

    unbroken, broken = folder / "unbroken", folder / "broken"
    began, pid = time.monotonic(), start(unbroken)
    wait_until(is_stepping, pid)
    start_seconds = time.monotonic() - began
    finish(pid, log)
    step_seconds = (time.monotonic() - began - start_seconds) / steps

    killed = in_a_save = 0
    for number in range(kills):
        log.write_text("")
        is_saving_now, pid = partial(is_saving, time.time_ns()), start(broken)
        if number % 3 == 0:
            time.sleep(chance.uniform(0, start_seconds + 3 * step_seconds))
        else:
            wait_until(is_stepping, pid)
            time.sleep(chance.uniform(0, 3 * step_seconds))
        if number % 3 == 2:
            wait_until(is_saving_now, pid)
            time.sleep(chance.uniform(0, 0.01))
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        if os.WIFEXITED(status) and os.WEXITSTATUS(status):
            sys.exit(log.read_text())
        killed += os.WIFSIGNALED(status)
        in_a_save += is_saving_now()
    finish(start(broken), log)

    weights = [next(run.glob("*model.safetensors")).read_bytes() for run in (unbroken, broken)]
    losses = [
        [(line["step"], line["loss"], line.get("eval_loss")) for line in lines_of(run)]
        for run in (unbroken, broken)
    ]
    checks = {
        "the weights are bit-identical": weights[0] == weights[1],
        "each step is logged once": [step for step, *_ in losses[1]] == [*range(1, steps + 1)],
        "the losses are the same": losses[0] == losses[1],
    }
    print(f"{steps} steps, {killed} kills, {in_a_save} of them in the middle of a save.")
    for claim, holds in checks.items():
        print(f"{'Yes' if holds else 'NO'}: {claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to train.")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.kills, arguments.seed, rest, Path(temporary))
