"""Predicted peak and step time against measured ones: six models, each at three budgets.

The first budget is the reported minimum. Language models are forecast by `snugfit plan` and run by
`snugfit train`; the others go through `snugfit.load` and `TrainStep.plan`. Peaks are read from the
kernel, and times are medians of the steps after the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import adamw, write_words

from snugfit.system import cpu_name

MIB = 2**20
EXTRA_MIB = (0, 150, 800)
STEPS = 4
COMMANDS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "--lora=8"),
    "gpt2": ("openai-community/gpt2", "--full"),
    "distilgpt2": ("distilbert/distilgpt2", "--lora=8"),
}
LIBRARY = {
    "distilbert": "distilbert/distilbert-base-uncased",
    "resnet": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
}


def python(*arguments: object) -> tuple[str, int]:
    """What it prints, and its peak in bytes."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    printed = process.stdout.read()
    return printed, os.wait4(process.pid, 0)[2].ru_maxrss * 1024


def by_command(name: str, folder: Path, budget: int) -> dict[str, Any]:
    model, method = COMMANDS[name]
    job = [model, folder / "words.txt", method, "--batch-size=2", "--max-length=256"]
    job += [f"--budget={budget}", f"--steps={STEPS}", f"--out={folder / f'{name}{budget}'}"]
    facts = json.loads(python("-m", "snugfit", "plan", *job, "--json")[0])
    if facts["fits"]:
        facts["measured_bytes"] = python("-m", "snugfit", "train", *job)[1]
        lines = (folder / f"{name}{budget}" / "metrics.jsonl").read_text().splitlines()
        facts["seconds"] = [json.loads(line)["step_seconds"] for line in lines]
    return facts


def by_library(name: str, _folder: Path, budget: int) -> dict[str, Any]:
    printed, peak_bytes = python(__file__, "--child", name, budget)
    return json.loads(printed) | {"measured_bytes": peak_bytes}


def child(name: str, budget: str) -> dict[str, Any]:
    import torch

    import snugfit

    model = snugfit.load(LIBRARY[name], num_labels=10).requires_grad_().train()
    batch = {"pixel_values": torch.randn(4, 3, 224, 224), "labels": torch.randint(10, (4,))}
    if name == "distilbert":
        batch = {"input_ids": torch.randint(1, 30000, (8, 128)), "labels": torch.randint(2, (8,))}
    step = snugfit.TrainStep(model, adamw(model), budget=budget, clip_norm=1.0)
    try:
        plan, seconds = step.plan(batch), []
    except snugfit.BudgetError as error:
        return {"minimum_bytes": error.minimum_bytes}
    for _ in range(STEPS):
        start = time.perf_counter()
        step(batch)
        seconds.append(time.perf_counter() - start)
    return {"peak_bytes": plan.peak_bytes, "step_seconds": plan.step_seconds, "seconds": seconds}


def compare(name: str, folder: Path) -> None:
    run = by_command if name in COMMANDS else by_library
    minimum = run(name, folder, 10 * MIB)["minimum_bytes"]
    for budget in (minimum + extra * MIB for extra in EXTRA_MIB):
        facts = run(name, folder, budget)
        peak, seconds = facts["measured_bytes"], statistics.median(facts["seconds"][1:])
        print(
            f"{name:11}{budget / MIB:7.0f}{facts['peak_bytes'] / MIB:10.0f}{peak / MIB:9.0f}"
            f"{facts['peak_bytes'] / peak - 1:+7.1%}{facts['step_seconds']:10.2f}{seconds:9.2f}"
            f"{facts['step_seconds'] / seconds - 1:+7.0%}{'  OVER BUDGET' * (peak > budget)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMMANDS | LIBRARY, default=COMMANDS | LIBRARY)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(child(*arguments.child)))
        return
    print(f"{cpu_name()}, {os.cpu_count()} cores; MiB and seconds")
    print(f"{'':11} budget{' predicted measured  error' * 2}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SNUGFIT_CACHE"] = folder
        write_words(Path(folder, "words.txt"))
        for name in arguments.only:
            compare(name, Path(folder))


if __name__ == "__main__":
    main()
