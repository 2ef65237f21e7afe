"""The whole command on models larger than their budgets, beside eager PyTorch.

The command runs twice: with a warm page cache, and with a cold one, in which pages are evicted
after every read, and all that was written is flushed and evicted between steps. The contestants
take their steps in turn. `--large` runs a Llama of 7B shape instead, which takes 14 GB of disk.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from processes import Contestant
from workloads import write_words

from snugfit.system import cpu_name

JOBS = {
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", "--lora=8", 768),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M", "--lora=8", 768),
    "gpt2": ("openai-community/gpt2", "--full", 1024),
}
LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
LARGE_TOKENS = 256


def contestant(name: str, *arguments: object) -> Contestant:
    return Contestant(name, ["paging_contestant.py", name, *map(str, arguments)])


def command(name: str, model: object, folder: Path, steps: int, *options: str) -> Contestant:
    out = tempfile.mkdtemp(dir=folder)
    return contestant(
        name, model, folder / "words.txt", f"--out={out}", f"--steps={steps}", *options
    )


def report(runner: Contestant, ratios: list[float], budget_mib: int) -> bool:
    peak_mib, written = runner.finish(), runner.opening.get("written_bytes", 0) / 2**20
    print(
        f"  {runner.name:6} peak {peak_mib:5.0f} MiB"
        f"  {statistics.median(runner.seconds[1:]):6.2f} s"
        f"  {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        f"  writes {written:.0f} MiB a step",
        flush=True,
    )
    return peak_mib <= budget_mib or runner.name == "eager"


def race(name: str, folder: Path, steps: int) -> bool:
    model, method, budget_mib = JOBS[name]
    options = (method, f"--budget={budget_mib}MiB", "--batch-size=2", "--max-length=512")
    everyone = [
        contestant("eager", model, method),
        *(command(cache, model, folder, steps + 1, *options) for cache in ("warm", "cold")),
    ]
    for _ in range(steps + 1):
        for runner in everyone:
            runner.step()
    print(f"\n{model} {method}, 2 x 512; budget {budget_mib} MiB")
    eager = everyone[0].seconds[1:]
    ratios = [[a / b for a, b in zip(r.seconds[1:], eager, strict=True)] for r in everyone]
    return all([report(*pair, budget_mib) for pair in zip(everyone, ratios, strict=True)])  # noqa: C419


def write_llama(folder: Path) -> int:
    """Random weights, a shard for each block. Returns the size of the matrices that multiply."""
    import tokenizers
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(
        **LLAMA_7B, dtype="bfloat16", architectures=["LlamaForCausalLM"]
    )
    with torch.device("meta"):
        shapes = {
            name: p.shape for name, p in transformers.LlamaForCausalLM(config).named_parameters()
        }
    shards = {name: f"{'.'.join(name.split('.')[:3])}.safetensors" for name in shapes}
    for shard in set(shards.values()):
        tensors = {
            name: (torch.randn(shape) * 0.02 if len(shape) > 1 else torch.ones(shape)).bfloat16()
            for name, shape in shapes.items()
            if shards[name] == shard
        }
        save_file(tensors, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    config.save_pretrained(folder)
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(folder)
    return sum(s.numel() for name, s in shapes.items() if len(s) > 1 and "embed" not in name)


def best_flops() -> float:
    """The best rate at which any kernel here multiplies matrices of the model's size."""
    import torch

    rates = []
    for dtype in (torch.float32, torch.bfloat16):
        x, weight = torch.randn(1024, 4096, dtype=dtype), torch.randn(4096, 4096, dtype=dtype)
        kernels = [lambda x=x, weight=weight: x @ weight.T]
        if dtype is torch.float32 and torch.backends.mkldnn.is_available():
            packed = x.to_mkldnn(), weight.to_mkldnn()
            kernels.append(lambda packed=packed: torch.nn.functional.linear(*packed))
        for kernel in kernels * (8 if dtype is torch.float32 else 2):
            start = time.perf_counter()
            kernel()
            rates.append(2 * len(x) * weight.numel() / (time.perf_counter() - start))
    return max(rates)


def in_a_process(function: Callable[..., Any], *arguments: object) -> Any:
    """A child's peak starts at its parent's size, so this one must stay small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def large(folder: Path, weights: int) -> bool:
    print(f"\nA Llama of 7B shape, LoRA, 1 x {LARGE_TOKENS}, bfloat16; budget 1024 MiB")
    options = ["--budget=1024MiB", "--batch-size=1", "--precision=bfloat16"]
    for path in (folder / "llama").iterdir():
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    kept = True
    for cache in ("warm", "cold"):
        runner = command(
            cache, folder / "llama", folder, 2, *options, f"--max-length={LARGE_TOKENS}"
        )
        ratios = []
        for _ in range(2):
            # Forward, and backward to the inputs. Attention's own products are 1% more.
            flops = in_a_process(best_flops)
            runner.step()
            ratios.append(runner.seconds[-1] / (4 * weights * LARGE_TOKENS / flops))
            print(f"  {runner.seconds[-1]:.1f} s; the best rate is {flops / 1e9:.0f} GFLOP/s")
        kept &= report(runner, ratios, 1024)
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=5, help="timed steps for each contestant")
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        (folder / "llama").mkdir()
        write_words(folder / "words.txt")
        if arguments.large:
            kept = [large(folder, in_a_process(write_llama, folder / "llama"))]
        else:
            kept = [race(job, folder, arguments.steps) for job in arguments.only]
    if not all(kept):
        sys.exit("Over budget.")


if __name__ == "__main__":
    main()
