"""How long a job takes to start, and how planning and the smallest budget grow with a model.

Every measurement has a new process. Only a repeated job finds anything in the plan cache.
"""

import statistics
import sys
import tempfile
import time

from processes import Contestant, answer
from workloads import WORKLOADS, adamw

from snugfit.system import cpu_name

ROUNDS = 3
# About 40% of eager PyTorch's peak.
BUDGETS_MIB = {"smollm2": 1500, "gpt2": 2000, "distilbert": 1000, "resnet": 1000, "long": 2500}


def start_seconds(workload: str) -> list[float]:
    """To load the model, and then to the first step: of a new job, and of the same one again."""
    found = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            arguments = ["contestant.py", workload, "snugfit", f"{BUDGETS_MIB[workload]}MiB"]
            contestant = Contestant(workload, arguments, {"SNUGFIT_CACHE": cache})
            contestant.finish()
            found.append(contestant.opening["ready_seconds"])
    return [contestant.opening["load_seconds"], *found]


def random_model(kind: str, layers: str, length: str) -> None:
    """In a process of its own: all weights of a model 256 wide take one step under "min"."""
    import psutil
    import torch
    import transformers

    from snugfit import TrainStep

    config = transformers.AutoConfig.for_model(
        kind, vocab_size=8192, hidden_size=256, intermediate_size=1024, num_attention_heads=4,
        num_hidden_layers=int(layers), max_position_embeddings=8192, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    imports_mib = psutil.Process().memory_info().rss / 2**20
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    ids = torch.randint(8192, (1, int(length)))
    start, batch = time.perf_counter(), {"input_ids": ids, "labels": ids}
    step = TrainStep(model, adamw(model), budget="min")
    plan = step.plan(batch)
    seconds = time.perf_counter() - start
    step(batch)
    answer(seconds=seconds, arena_mib=plan.arena_bytes / 2**20, imports_mib=imports_mib)


def measured(kind: str, layers: int, length: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        arguments = ["scaling.py", kind, str(layers), str(length)]
        contestant = Contestant(kind, arguments, {"SNUGFIT_CACHE": cache})
        return contestant.opening | {"mib": contestant.finish() - contestant.opening["imports_mib"]}


def main() -> None:
    print(f"{cpu_name()}\n\n| Workload | Loading, s | New, s | Repeated, s |")
    for name, workload in WORKLOADS.items():
        rounds = zip(*(start_seconds(name) for _ in range(ROUNDS)), strict=True)
        figures = " | ".join(f"{statistics.median(seconds):.1f}" for seconds in rounds)
        print(f"| {workload.title} | {figures} |", flush=True)
    print("\n| Model | Layers | Length | Planning, s | Arena, MiB | Peak above the imports, MiB |")
    for kind in ("llama", "gpt2"):
        for layers, length in ((12, 512), (120, 512), (12, 5120)):
            found = measured(kind, layers, length)
            figures = f"{found['seconds']:.1f} | {found['arena_mib']:.1f} | {found['mib']:.0f}"
            print(f"| {kind} | {layers} | {length} | {figures} |", flush=True)


if __name__ == "__main__":
    random_model(*sys.argv[1:]) if sys.argv[1:] else main()
