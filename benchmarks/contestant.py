"""One contestant of the race. It takes a step for each line that it reads, and answers in JSON."""

import json
import sys
import time
import warnings

import torch
import transformers
from workloads import WORKLOADS, adamw, build, of_many_lengths


def answer(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def main(workload: str, contestant: str, budget_mib: str = "") -> None:
    model, batch = build(workload)
    batches = of_many_lengths(batch) if workload == "lengths" else [batch]
    optimizer = adamw(model)

    def eager_step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step, start = eager_step, time.perf_counter()
    if contestant == "checkpointing":
        if not model.supports_gradient_checkpointing:
            answer(unsupported=True)
            return
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable()
    elif contestant.startswith("snugfit"):
        import snugfit

        config = snugfit.MemoryOptimizationConfig(choose_kernels=contestant == "snugfit")
        budget = f"{budget_mib or WORKLOADS[workload].budget_mib}MiB"
        step = snugfit.TrainStep(model, optimizer, budget=budget, config=config)
        step.plan(batches[0])
    answer(ready_seconds=time.perf_counter() - start)
    for number, _ in enumerate(sys.stdin):
        # So that each draws the same masks, and drops the same layers.
        transformers.set_seed(number)
        start = time.perf_counter()
        loss = step(batches[number % len(batches)]).item()
        answer(seconds=time.perf_counter() - start, loss=loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
