"""Two ways to take the same LoRA step in bfloat16, in turn, and the ratio of their times.

`gguf FILE MODEL` compares a quantized file with the model that it was made from, at 2 x 512.
`hybrid` compares snugfit with eager PyTorch on the shape of Qwen3.5-0.8B, at 1 x 2048.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import families
import peft
import torch
import transformers

import snugfit
from snugfit.models.adapters import add_lora


def planned(name: Any, batch: Any, budget: str) -> Callable[[], object]:
    base = snugfit.load(name, auto_class=transformers.AutoModelForCausalLM)
    model = add_lora(base, 8, 16, 0.0, []).train()
    step = snugfit.TrainStep(model, adamw(model), budget=budget)
    return lambda: step(batch)


def eager(name: Any, batch: Any) -> Callable[[], object]:
    """With its weights in bfloat16, as TRL has them."""
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()
    optimizer = adamw(model)
    return lambda: (model(**batch).loss.backward(), optimizer.step(), optimizer.zero_grad())


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)


def compare(steps: list[Callable[[], object]], rounds: int) -> None:
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            with torch.autocast("cpu", torch.bfloat16):
                step()
            own.append(time.perf_counter() - start)
    ratios = [first / second for first, second in zip(*times, strict=True)][1:]
    first, second = (statistics.median(own[1:]) for own in times)
    print(f"{first:.2f} s against {second:.2f} s: {statistics.median(ratios):.2f}", end=" ")
    print(f"({min(ratios):.2f} to {max(ratios):.2f})")


def batch_of(rows: int, length: int) -> dict[str, Any]:
    ids = torch.randint(49152, (rows, length))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def main(kind: str, *names: str) -> None:
    if kind == "gguf":
        compare([planned(name, batch_of(2, 512), "4GiB") for name in names], rounds=15)
        return
    with tempfile.TemporaryDirectory() as folder:
        sizes = families.sizes(1024, 3584, 8, 2, layers=24) | {"linear_num_value_heads": 16}
        families.write("Qwen3.5-9B", Path(folder), **sizes, layer_types=None)
        ours = planned(folder, batch := batch_of(1, 2048), "8GiB")
        release = snugfit.TrainStep(torch.nn.Identity()).release
        compare([lambda: (ours(), release()), eager(folder, batch)], rounds=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
