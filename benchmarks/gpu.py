"""Measures LoRA in bfloat16 on a GPU, on models of real shapes with random weights.

Each contestant has a process of its own, whose peak is all that PyTorch ever reserved in it.

    python benchmarks/gpu.py dense|quantized|mixture [--tiny] [--scratch DIR]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import gpu_models
import peft
import torch
import transformers

import snugfit
from snugfit.sizes import GIB, format_size

WARM_UPS, UPDATES = 3, 5
RANK, CLIP_NORM, LOSS_TOLERANCE = 16, 1.0, 1e-2
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@dataclass(frozen=True)
class Contestant:
    """An update has `batches` of so many `rows`. The peer is PEFT with gradient checkpointing."""

    folder: str
    length: int
    rows: int = 1
    batches: int = 1
    budget_bytes: int | None = None
    is_peer: bool = False
    adapts_only_attention: bool = False

    def __str__(self):
        budget = f"in {format_size(self.budget_bytes)}" if self.budget_bytes else "with no budget"
        name = "PEFT with gradient checkpointing" if self.is_peer else f"snugfit {budget}"
        return f"{name}, {self.batches} x {self.rows} x {self.length} tokens"


def loss_fn(model, batch):
    with torch.autocast("cuda", torch.bfloat16):
        return model(input_ids=batch, labels=batch).loss


def adapted(who):
    if who.is_peer:
        options = {"dtype": torch.bfloat16, "use_kernels": False, "device_map": "cuda"}
        model = transformers.AutoModelForCausalLM.from_pretrained(who.folder, **options)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        model = snugfit.load(who.folder, dtype=torch.bfloat16)
    torch.manual_seed(0)
    targets = ATTENTION if who.adapts_only_attention else "all-linear"
    adapter = peft.LoraConfig(r=RANK, target_modules=targets)
    return peft.get_peft_model(model, adapter).cuda().train()


def step_of(who, model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    if not who.is_peer:
        options = {"budget": who.budget_bytes, "loss_fn": loss_fn, "clip_norm": CLIP_NORM}
        return snugfit.TrainStep(model, optimizer, **options)

    def eager_step(batch, update, weight):
        ((loss := loss_fn(model, batch)) * weight).backward()
        if update:
            torch.nn.utils.clip_grad_norm_(trained, CLIP_NORM)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return eager_step


def contest(who):
    start, model = time.perf_counter(), adapted(who)
    step, generator = step_of(who, model), torch.Generator().manual_seed(0)
    shape = (who.batches, who.rows, who.length)
    batches = torch.randint(model.config.vocab_size, shape, generator=generator).cuda()
    if not who.is_peer:
        print(step.plan(batches[0], update=who.batches == 1), file=sys.stderr)
    losses, ends = [], []
    for _ in range(WARM_UPS + UPDATES):
        found = [
            step(batch, update=number == who.batches, weight=1 / who.batches)
            for number, batch in enumerate(batches, start=1)
        ]
        losses.append(torch.stack(found).mean().item())
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    seconds = [ends[i] - ends[i - 1] for i in range(WARM_UPS, len(ends))]
    return {
        "peak_bytes": torch.cuda.max_memory_reserved(),
        "first_seconds": ends[0] - start,
        "update_seconds": statistics.median(seconds),
        "range_seconds": [min(seconds), max(seconds)],
        "losses": losses,
    }


def run(who):
    command = [sys.executable, __file__, "--contestant", json.dumps(asdict(who))]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = json.loads(printed.splitlines()[-1])
    least, most = found["range_seconds"]
    print(
        f"{who}: {format_size(found['peak_bytes'])}, {found['update_seconds']:.3f} s an update "
        f"({least:.3f} to {most:.3f}), the first after {found['first_seconds']:.0f} s, loss "
        f"{found['losses'][0]:.4f} to {found['losses'][-1]:.4f}",
        flush=True,
    )
    if who.budget_bytes:
        judge("the budget holds", found["peak_bytes"] <= who.budget_bytes)
    return found


def judge(claim, is_met):
    print(f"  {'met' if is_met else 'MISSED'}: {claim}", flush=True)


def compare(found, reference, most_ratio=None):
    pairs = zip(found["losses"], reference["losses"], strict=True)
    error = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    judge(f"the losses agree, to {error:.1e}", error <= LOSS_TOLERANCE)
    if most_ratio:
        ratio = found["update_seconds"] / reference["update_seconds"]
        judge(f"an update takes {ratio:.2f} of the time, against {most_ratio}", ratio <= most_ratio)


def dense(who):
    peer = run(replace(who, is_peer=True))
    # A tiny model's peak is under what any plan keeps in reserve.
    compare(run(replace(who, budget_bytes=max(peer["peak_bytes"], GIB))), peer, 0.8)
    compare(run(replace(who, budget_bytes=4 * GIB)), peer)


def quantized(who):
    free = run(who := replace(who, batches=4))
    compare(run(replace(who, budget_bytes=6 * GIB)), free, 1.25)


def mixture(who):
    found = run(replace(who, budget_bytes=6 * GIB, adapts_only_attention=True))
    judge("the loss falls", found["losses"][-1] < found["losses"][0])


PARTS = {part.__name__: part for part in (dense, quantized, mixture)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=PARTS, default="dense")
    parser.add_argument("--tiny", action="store_true", help="only to try the benchmark itself")
    parser.add_argument("--scratch", help="a folder with room for 17 GiB of weights")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    if arguments.contestant:
        print(json.dumps(contest(Contestant(**json.loads(arguments.contestant)))))
        return
    shape = gpu_models.mixture if arguments.part == "mixture" else gpu_models.dense
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        in_4_bits = arguments.part != "dense"
        count = gpu_models.write_model(shape(arguments.tiny), Path(folder), in_4_bits)
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {count:,} parameters")
        PARTS[arguments.part](Contestant(folder, 32 if arguments.tiny else 2048))


if __name__ == "__main__":
    main()
