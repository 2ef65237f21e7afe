"""Whether memory creeps: 2,000 steps of varying lengths, with evaluation and saves.

It runs the library and then the command, on a small Llama with random weights. This process samples
their resident memory, and gives the largest sample in each fifth of the steps. It needs Linux.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STEPS, EVERY, PARTS, BUDGET = 2000, 50, 5, "640MiB"
WORDS = [a + b for a in "bdfgklmnprst" for b in ("a", "e", "i", "o", "u", "an", "or")]


def prepare(folder: Path) -> None:
    import transformers

    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randrange(4, 120))) for _ in range(600)]
    for name, chosen in (("train", texts[8:]), ("eval", texts[:8])):
        lines = (json.dumps({"text": text}) + "\n" for text in chosen)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.train_new_from_iterator([texts], 500).save_pretrained(folder / "model")
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")


def library(folder: Path) -> None:
    import torch

    import snugfit

    def batch() -> dict[str, torch.Tensor]:
        shape = (random.randrange(2, 5), random.randrange(8, 200))
        return dict.fromkeys(["input_ids", "labels"], torch.randint(512, shape))

    random.seed(0)
    model = snugfit.load(folder / "model").requires_grad_(True).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    evaluate = snugfit.EvalStep(model, budget=BUDGET)
    step = snugfit.TrainStep(model, optimizer, budget=BUDGET, clip_norm=1.0)
    checkpoints = snugfit.Checkpointer(folder / "library", model, optimizer)
    with (folder / "library.jsonl").open("w", buffering=1) as log:
        for number in range(1, STEPS + 1):
            print(step(batch()).item(), file=log)
            if not number % EVERY:
                checkpoints.save(number, loss=evaluate(batch()).item())


def collector(name: str, command: list[str], log: Path) -> None:
    process, peaks = psutil.Popen(command, stdout=subprocess.DEVNULL), [0] * PARTS
    while process.poll() is None:
        done = log.read_bytes().count(b"\n") if log.exists() else 0
        if done < STEPS:
            part = done * PARTS // STEPS
            peaks[part] = max(peaks[part], process.memory_info().rss)
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"The {name} failed; its error is above.")
    print(f"| {name} | {' | '.join(f'{peak / 2**20:.0f}' for peak in peaks)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--library", type=Path, help=argparse.SUPPRESS)
    if folder := parser.parse_args().library:
        library(folder)
        return
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        print(f"MiB in each {STEPS // PARTS} steps, under a budget of {BUDGET}")
        collector(
            "library", [sys.executable, __file__, "--library", name], folder / "library.jsonl"
        )
        options = [f"--eval={folder}/eval.jsonl", f"--out={folder}/run", f"--budget={BUDGET}"]
        options += [f"--steps={STEPS}", f"--eval-every={EVERY}", f"--save-every={EVERY}"]
        command = ["-m", "snugfit", "train", f"{folder}/model", f"{folder}/train.jsonl", *options]
        collector(
            "command", [sys.executable, *command, "--batch-size=2"], folder / "run/metrics.jsonl"
        )


if __name__ == "__main__":
    main()
