"""TRL's `DPOTrainer` with LoRA on SmolLM2-135M, as it is and under `set_budget`.

The pairs are made of GSM8K: a question's own answer is chosen over the next one's. The budget is
a third of the peak without it. Each run is a whole process, from its start to its exit.

    python benchmarks/preferences.py gsm8k.jsonl [--steps 20] [--float32]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

MODEL, PAIRS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4


def train(arguments):
    import datasets
    import peft
    import transformers
    import trl

    with Path(arguments.data).open() as file:
        rows = [*map(json.loads, islice(file, arguments.steps * PAIRS + 1))]
    pairs = [
        {"prompt": f"{a['question']}\n", "chosen": a["answer"], "rejected": b["answer"]}
        for a, b in pairwise(rows)
    ]
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "bf16": not arguments.float32, "save_strategy": "no"}
        options |= {"per_device_train_batch_size": PAIRS, "num_train_epochs": 1}
        config = trl.DPOConfig(folder, learning_rate=1e-4, disable_tqdm=True, **options)
        data = datasets.Dataset.from_list(pairs)
        trainer = trl.DPOTrainer(
            MODEL, None, config, train_dataset=data, peft_config=peft.LoraConfig()
        )
        if arguments.budget:
            import snugfit

            snugfit.set_budget(trainer, arguments.budget)
        print(trainer.train().training_loss)


def run(budget_bytes):
    """Returns the peak. The process's is its own, since this one imports no large library."""
    command, start = [sys.executable, *sys.argv, "--budget", str(budget_bytes)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        loss = float(process.stdout.read().splitlines()[-1])
        peak_bytes = os.wait4(process.pid, 0)[2].ru_maxrss * 2**10
    name = f"In {budget_bytes >> 20} MiB" if budget_bytes else "TRL"
    print(f"| {name} | {peak_bytes >> 20} | {time.perf_counter() - start:.0f} | {loss:.4f} |")
    return peak_bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--float32", action="store_true", help="in place of TRL's bfloat16")
    parser.add_argument("--budget", type=int, help=argparse.SUPPRESS)
    if (given := parser.parse_args()).budget is None:
        print("| | Peak, MiB | Seconds | Mean loss |")
        run(run(0) // 3)
    else:
        train(given)
