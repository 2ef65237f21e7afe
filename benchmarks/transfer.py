"""The strategy `auto` beside full training and fixed splits, by the command with its defaults.

The texts are Banking77 (Casanueva et al., 2020), as `train.csv` and `test.csv`. The images are
the Sign Language Digits photographs (Mavi and Dikle), as `train/` and `val/`. A time is that of the
whole `train` command, from its imports to its report, with an empty plan cache. With `--threads=1
--clock=cpu`, runs can share a machine.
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

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"


def options_of(task: str, way: str) -> list[str]:
    """A number freezes the stem, and so many blocks of the encoder or stages of the ResNet."""
    if not way.isdecimal():
        return ["--full"] if way == "full" else [f"--strategy={way}"]
    stem, blocks = ("embeddings", "layer") if task == "text" else ("embedder", "stages")
    return ["--full", f"--freeze={','.join([stem, *(f'{blocks}.{n}' for n in range(int(way)))])}"]


def run(
    task: str, data: Path, way: str, seed: int, clock: str, more: list[str]
) -> dict[str, float]:
    model, train, test = TEXT_MODEL, data / "train.csv", data / "test.csv"
    if task == "images":
        model, train, test, more = IMAGE_MODEL, data, data / "val", [*more, "--budget=1GiB"]
    with tempfile.TemporaryDirectory() as folder:
        command, out = [sys.executable, "-m", "snugfit"], Path(folder, "run")
        options = [f"--out={out}", f"--seed={seed}", *options_of(task, way), *more]
        environment, start = os.environ | {"SNUGFIT_CACHE": folder}, time.monotonic()
        training = [*command, "train", model, train, *options]
        process = subprocess.Popen(training, stdout=subprocess.PIPE, text=True, env=environment)
        changes = [line.strip() for line in process.stdout if line.startswith(("After", "Warning"))]
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start if clock == "wall" else usage.ru_utime + usage.ru_stime
        if status:
            sys.exit(f"{way} failed.")
        if task == "images":
            accuracy = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])[
                "eval_accuracy"
            ]
        else:
            accuracy = json.loads(subprocess.check_output([*command, "eval", out, test, "--json"]))[
                "accuracy"
            ]
    found = {"accuracy": accuracy, "seconds": round(seconds), "peak_mib": usage.ru_maxrss // 1024}
    print(task, way, f"seed {seed}", found, *changes, flush=True)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["text", "images"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--ways", nargs="+", default=["full", "auto", "2", "3"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    given, more = parser.parse_known_args()
    results = {way: [] for way in given.ways}
    for seed in given.seeds:
        for way, runs in results.items():
            runs.append(run(given.task, given.data, way, seed, given.clock, more))
    print("| Way | Accuracy | By seed | Seconds | Against the first | Peak, MiB |")
    for way, runs in results.items():
        accuracies, pairs = (
            [x["accuracy"] for x in runs],
            zip(runs, results[given.ways[0]], strict=True),
        )
        print(
            f"| {way} | {statistics.mean(accuracies):.2%} | "
            f"{', '.join(f'{accuracy:.2%}' for accuracy in accuracies)} | "
            f"{statistics.median(x['seconds'] for x in runs):.0f} | "
            f"{statistics.median(x['seconds'] / first['seconds'] for x, first in pairs):.2f} | "
            f"{max(x['peak_mib'] for x in runs)} |"
        )
