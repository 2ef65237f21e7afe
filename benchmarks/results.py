"""What a run keeps, and what is made of it: checkpoints, evaluation, generation and exports.

It trains a LoRA adapter for a few steps with the command, and then runs each other command on the
run, all under one budget. Peaks are read from the kernel.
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

MIB = 2**20
PROMPT = "Tom has 3 boxes of 12 pens. How many pens does he have?"

# Times each save that the command makes.
TIMED = """
import time
from snugfit.cli import app
from snugfit.display import libraries
libraries.quieten()
from snugfit.training.loop import TrainingLoop
save = TrainingLoop._save
def timed(self, *given):
    start, saved = time.perf_counter(), self._manager.saved_step
    save(self, *given)
    if self._manager.saved_step != saved:
        print("save_seconds", time.perf_counter() - start)
TrainingLoop._save = timed
app.main()
"""


def measured(title: str, *arguments: object, start: tuple[str, ...] = ("-m", "snugfit")) -> str:
    began, command = time.monotonic(), [sys.executable, *start, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed.")
    print(f"{title}: peak {usage.ru_maxrss / 1024:.0f} MiB, {time.monotonic() - began:.0f} s")
    return printed


def compare_logits(model: str, folder: Path) -> None:
    """The run's are those of its last checkpoint. Float64 tells an export's error from rounding."""
    import peft
    import torch
    import transformers

    import snugfit

    transformers.logging.disable_progress_bar()
    ids = transformers.AutoTokenizer.from_pretrained(folder / "merged")(PROMPT, return_tensors="pt")

    def logits(opener: Any, name: object, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return opener.from_pretrained(name, dtype=dtype).to(dtype)(**ids).logits

    def show(title: str, found: torch.Tensor, expected: torch.Tensor) -> None:
        print(f"{title}: {(found - expected).abs().max():.1e}")

    whole, adapted = transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM
    with torch.no_grad():
        run = snugfit.load(max(folder.glob("run/checkpoints/step-*")))(**ids).logits
        print(
            f"The largest logit is {run.abs().max():.0f}. The largest differences from the run's:"
        )
        show("  the base", logits(whole, model), run)
        show("  the peft export", logits(adapted, folder / "peft"), run)
        show("  the merged export", logits(whole, folder / "merged"), run)
        own = adapted.from_pretrained(folder / "peft", dtype="float32").merge_and_unload()
        show("  PEFT's own merge", own(**ids).logits, run)
        precise = logits(adapted, folder / "peft", torch.float64)
        show("  the run itself, computed in float64", precise, run)
        show(
            "Merged, with both in float64", logits(whole, folder / "merged", torch.float64), precise
        )


def main(model: str, data: Path, held_out: Path, budget: str, folder: Path) -> None:
    run, limit = folder / "run", f"--budget={budget}"
    job = ["--batch-size=2", "--max-length=256", "--steps=4", "--lr=1e-3", "--save-every=1"]
    printed = measured(
        "train", "train", model, data, f"--out={run}", limit, *job, start=("-c", TIMED)
    )
    saves = [float(line.split()[1]) for line in printed.splitlines() if line.startswith("save_")]
    steps = [json.loads(line)["step_seconds"] for line in (run / "metrics.jsonl").open()]
    print(f"A save takes at most {max(saves):.2f} s, and a step {statistics.median(steps):.2f} s")
    checkpoint = max(run.glob("checkpoints/step-*"))
    contract = json.loads((checkpoint / "checkpoint.json").read_text())["contract"]
    numbers = sum(
        rows * columns for rows, columns in (t["shape"] for t in contract["tensors"].values())
    )
    nbytes = sum(path.stat().st_size for path in checkpoint.iterdir())
    print(f"A checkpoint has {nbytes / MIB:.1f} MiB: {nbytes / (12 * numbers):.3f} of its numbers")

    print(measured("eval", "eval", run, held_out, "--limit=20", "--json", limit), end="")
    print(measured("predict", "predict", run, PROMPT, "--max-tokens=32", "--json", limit), end="")
    for kind in ("peft", "merged"):
        measured(
            f"export {kind}", "export", run, f"--out={folder / kind}", f"--format={kind}", limit
        )
    compare_logits(model, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--budget", default="768MiB")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(given.model, given.data, given.held_out, given.budget, Path(temporary))
