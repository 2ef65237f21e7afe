"""One contestant of the race. It takes a step for each line that it reads, and answers in JSON.

It is a set-up of `peers`, or else "snugfit", with "-" before each lever that is to be off.
"snugfit+nhwc" is given the model and the images with channels last, as the peers with "nhwc" are.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import peers
import psutil
import torch
import transformers
from processes import answer
from workloads import adamw, build, import_for, of_many_lengths


def is_too_small_to_load(workload: str, budget: str) -> bool:
    """In the usual way. SmolLM2 is stored in 16 bits, and held in both types while it loads."""
    is_widened = workload in ("smollm2", "long", "smolvlm") and budget.endswith("MiB")
    return budget == "min" or (is_widened and int(budget.removesuffix("MiB")) < 1280)


def main(workload: str, contestant: str, budget: str = "", precision: str = "float32") -> None:
    import_for(workload)
    name, *off = contestant.replace("snugfit+nhwc", "snugfit").split("-")
    if "twister" in off:
        # As if there had been no compiler to build it with.
        off.remove("twister")
        sys.modules["snugfit.kernels.twister"] = None
    if name == "snugfit":
        from snugfit import BudgetError, MemoryOptimizationConfig, TrainStep
    imports_mib, start = psutil.Process().memory_info().rss / 2**20, time.perf_counter()
    in_files = name == "snugfit" and is_too_small_to_load(workload, budget)
    model, batch = build(workload, in_files)
    if "nhwc" in contestant and budget != "min":
        model.to(memory_format=torch.channels_last)
        batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
    batches = of_many_lengths(batch) if workload == "lengths" else [batch]
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16")
    loaded = time.perf_counter()
    step: Callable[[Any], torch.Tensor]
    if name == "snugfit":
        config = MemoryOptimizationConfig(**dict.fromkeys(off, False))
        step = TrainStep(model, adamw(model), budget=budget or None, config=config)
        try:
            with autocast:
                step.plan(batches[0])
        except BudgetError as error:
            return answer(refused=str(error))
    else:
        step = peers.make_step(model, contestant)
    ready = time.perf_counter()
    answer(imports_mib=imports_mib, load_seconds=loaded - start, ready_seconds=ready - loaded)
    for number, _ in enumerate(sys.stdin):
        # So that each draws the same masks, and drops the same layers.
        transformers.set_seed(number)
        start = time.perf_counter()
        with autocast:
            loss = step(batches[number % len(batches)]).item()
        answer(seconds=time.perf_counter() - start, loss=loss)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
