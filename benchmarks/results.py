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

MIB = 2**20
PROMPT = "Tom has 3 boxes of 12 pens. How many pens does he have?"

# Times each save that the command makes.
TIMED = """
import time
from snugfit.cli import app, libraries
libraries.quieten()
from snugfit.training.loop import _Training
save = _Training._save
def timed(self, *given):
    start, saved = time.perf_counter(), self._keeper.saved_step
    save(self, *given)
    if self._keeper.saved_step != saved:
        print("save_seconds", time.perf_counter() - start)
_Training._save = timed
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
    """The run's are those of its last checkpoint, on a base that transformers has loaded."""
    import peft
    import torch
    import transformers

    import snugfit

    transformers.logging.disable_progress_bar()
    ids = transformers.AutoTokenizer.from_pretrained(folder / "merged")(PROMPT, return_tensors="pt")
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    with torch.no_grad():
        untrained = base(**ids).logits
        expected = snugfit.load(max(folder.glob("run/checkpoints/step-*")))(**ids).logits
        print(f"Training moved the logits by up to {(expected - untrained).abs().max():.1e}")
        for name, opener in (
            ("peft", peft.AutoPeftModelForCausalLM),
            ("merged", transformers.AutoModelForCausalLM),
        ):
            found = opener.from_pretrained(folder / name, dtype="float32")(**ids).logits
            print(f"The {name} export's differ by up to {(found - expected).abs().max():.1e}")
        found = (
            peft.PeftModel.from_pretrained(base, folder / "peft").merge_and_unload()(**ids).logits
        )
        print(f"After PEFT's own merge, by up to {(found - expected).abs().max():.1e}")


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
