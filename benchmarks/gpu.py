"""Races snugfit against PEFT with gradient checkpointing on a GPU.

The model is a Llama with random weights, so no network is needed. It trains with LoRA on one row in
bfloat16. Each contestant has a process of its own, whose peak is what PyTorch has reserved.

    python benchmarks/gpu.py [--shape 7b|tiny] [--scratch DIR]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import snugfit
from snugfit.sizes import GIB, MIB, format_size
from snugfit.weights.tensor_files import Computed, write_tensors

_TINY = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
# The configuration, the row's length, and the small budget.
SHAPES = {
    "7b": (transformers.LlamaConfig(), 2048, 6 * GIB),
    "tiny": (transformers.LlamaConfig(**_TINY, num_attention_heads=4), 32, 160 * MIB),
}
WARM_UPS, STEPS = 2, 5
TIME_TARGET, LOSS_TOLERANCE = 0.85, 1e-2


def write_model(config, folder):
    def random_like(like):
        scale, mean = (0.02, 0) if like.dim() > 1 else (0, 1)
        return Computed(like, lambda: [torch.randn(like.shape, device="cuda") * scale + mean])

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = {name: random_like(like) for name, like in model.state_dict().items()}
    write_tensors(folder / "model.safetensors", tensors)


def contest(folder, length, budget):
    """With no budget, it is PEFT's turn."""
    if budget:
        model = snugfit.load(folder, dtype=torch.bfloat16)
    else:
        options = {"dtype": torch.bfloat16, "use_kernels": False}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    model.cuda().train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, length)).cuda()

    def loss_fn(model, batch):
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=batch, labels=batch, use_cache=False).loss

    def eager_step(batch):
        (loss := loss_fn(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step = eager_step
    if budget:
        step = snugfit.TrainStep(model, optimizer, budget=budget, loss_fn=loss_fn)
        print(step.plan(ids), file=sys.stderr)
    losses, seconds = [], []
    for _ in range(WARM_UPS + STEPS):
        start = time.perf_counter()
        losses.append(step(ids).item())
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "peak_bytes": torch.cuda.max_memory_reserved(),
        "step_seconds": statistics.median(seconds[WARM_UPS:]),
        "losses": losses,
    }


def run(name, folder, length, budget):
    command = [sys.executable, __file__, "--contest", str(folder), str(length), str(budget)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = json.loads(printed.splitlines()[-1])
    print(f"{name}: {format_size(found['peak_bytes'])}, {found['step_seconds']:.3f} s a step")
    return found


def race(shape, scratch):
    config, length, small_bytes = SHAPES[shape]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, 1 x {length} tokens")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_model(config, Path(folder))
        torch.cuda.empty_cache()
        peer = run("PEFT with gradient checkpointing", folder, length, 0)
        # A tiny model's peak is under what any plan keeps in reserve.
        level_bytes = max(peer["peak_bytes"], small_bytes)
        level = run(f"snugfit in {format_size(level_bytes)}", folder, length, level_bytes)
        small = run(f"snugfit in {format_size(small_bytes)}", folder, length, small_bytes)
    ratio = level["step_seconds"] / peer["step_seconds"]
    pairs = (zip(found["losses"], peer["losses"], strict=True) for found in (level, small))
    error = max(abs(ours / theirs - 1) for pair in pairs for ours, theirs in pair)
    holds = level["peak_bytes"] <= level_bytes and small["peak_bytes"] <= small_bytes
    verdicts = {
        "both budgets hold": holds,
        f"the losses are PEFT's, to {error:.1e}": error <= LOSS_TOLERANCE,
        f"a step takes {ratio:.2f} of its time, against {TIME_TARGET}": ratio <= TIME_TARGET,
    }
    for claim, is_met in verdicts.items():
        print(f"{'met' if is_met else 'MISSED'}: {claim}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--scratch", help="a folder with room for the weights: 13 GiB for 7b")
    parser.add_argument("--contest", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    if arguments.contest:
        folder, *numbers = arguments.contest
        print(json.dumps(contest(folder, *map(int, numbers))))
    else:
        race(arguments.shape, arguments.scratch)


if __name__ == "__main__":
    main()
