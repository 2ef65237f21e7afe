"""What quantizing costs in quality, beside bitsandbytes and torchao, and in the time of a step.

Perplexity is on the first 16 windows of 512 tokens of the test text. The KL divergence from the
original is on the first 8 windows of the questions and answers. Peers that are not installed
(`pip install ".[peers]"`) are named and left out.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from results import MIB, measured

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
WINDOW = 512


def by_command(name: str, folder: Path, given: argparse.Namespace) -> dict[str, Path]:
    data = f"--data={given.calibration}"
    jobs = {"snugfit, 4 bits": ["--bits=4", data], "snugfit, 8 bits, no data": ["--bits=8"]}
    if given.more:
        jobs["snugfit, 4 bits, no data"] = ["--bits=4"]
        jobs["snugfit, 3 bits"] = ["--bits=3", data]
    folders = {title: folder / str(number) for number, title in enumerate(jobs)}
    for title, options in jobs.items():
        measured(f"{name}, {title}", "quantize", name, f"--out={folders[title]}", *options)
    return folders


def by_bitsandbytes(name: str) -> tuple[Any, int]:
    import bitsandbytes
    import torch
    import transformers

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )
    packed = [p for p in model.parameters() if isinstance(p, bitsandbytes.nn.Params4bit)]
    rest = sum(p.numel() for p in model.parameters() if p.is_floating_point())
    return model, 2 * rest + sum(p.nbytes + p.quant_state.absmax.nbytes for p in packed)


def by_torchao(name: str) -> tuple[Any, int]:
    """Its size is what 4-bit codes with 16-bit scales and 4-bit zero points would take."""
    import torch
    import transformers
    from torchao import quantization as ao

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = ao.IntxWeightOnlyConfig(
        weight_dtype=torch.int4,
        granularity=ao.PerGroup(32),
        mapping_type=ao.MappingType.ASYMMETRIC,
    )
    layers = [m for n, m in model.named_modules() if type(m) is torch.nn.Linear and n != "lm_head"]
    count, everything = sum(m.weight.numel() for m in layers), model.num_parameters()
    ao.quantize_(model, config, lambda module, _: module in layers)
    print(f"torchao quantized {len(layers)} layers of {name}.")
    return model, int(2 * (everything - count) + count * (4 + 20 / 32) / 8)


def compare(name: str, folders: dict[str, Path], given: argparse.Namespace) -> None:
    import torch
    import transformers

    import snugfit

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def windows(text: str, count: int) -> torch.Tensor:
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        return torch.tensor(ids[: count * WINDOW]).view(count, 1, WINDOW)

    rows = map(json.loads, given.questions.read_text().splitlines())
    other = windows("\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows), 8)
    test, original = windows(given.test.read_text(), 16), snugfit.load(name)
    expected = [original(ids).logits[0].log_softmax(1) for ids in other]

    def show(title: str, model: Any, nbytes: int) -> None:
        loss = statistics.mean(model(ids, labels=ids).loss.item() for ids in test)
        divergence = statistics.mean(
            (wanted.exp() * (wanted - model(ids).logits[0].log_softmax(1))).sum().item() / WINDOW
            for ids, wanted in zip(other, expected, strict=True)
        )
        figures = f"{math.exp(loss):.2f} | {divergence:.4f} | {nbytes / MIB:.1f}"
        print(f"| {name} | {title} | {figures} |", flush=True)

    print("| Model | Weights | Perplexity | KL divergence | MiB |")
    show("original", original, snugfit.ModelSummary.from_module(original).actual_bytes)
    for title, folder in folders.items():
        show(title, snugfit.load(folder), (folder / "quantized.safetensors").stat().st_size)
    for title, peer in {"bitsandbytes NF4": by_bitsandbytes, "torchao int4": by_torchao}.items():
        try:
            show(title, *peer(name))
        except ImportError as error:
            print(f"{title} is left out: {error}")


def time_steps(name: str, folder: Path, rounds: int) -> None:
    """The two take LoRA steps in turn, in one process, with the same choice of kernels."""
    import torch

    import snugfit
    from snugfit.models.adapters import add_lora

    models = [add_lora(snugfit.load(base), 8, 16, 0.0, ()).train() for base in (name, folder)]
    steps = [snugfit.TrainStep(m, torch.optim.AdamW(m.parameters()), clip_norm=1.0) for m in models]
    for shape in ((2, 512), (2, 128)):
        ids, seconds = torch.randint(1000, shape), [[], []]
        for number in range(rounds + 1):
            for side in (0, 1) if number % 2 else (1, 0):
                start = time.perf_counter()
                steps[side]({"input_ids": ids, "labels": ids})
                seconds[side] += [time.perf_counter() - start] * bool(number)
        ratios = [packed / plain for plain, packed in zip(*seconds, strict=True)]
        print(
            f"{name}, {shape}: {statistics.median(seconds[0]):.2f} s unquantized. In 4 bits, "
            f"{statistics.median(ratios):.2f} x that ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="text to calibrate on")
    parser.add_argument("test", type=Path, help="text for the perplexity")
    parser.add_argument("questions", type=Path, help="JSONL with a question and an answer")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--more", action="store_true", help="also 3 bits, and 4 with no data")
    parser.add_argument("--rounds", type=int, default=7, help="timed steps of each")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        # Before PyTorch is imported, for a child's peak starts at its parent's size.
        made = {
            m: by_command(m, Path(temporary, str(i)), given) for i, m in enumerate(given.models)
        }
        time_steps(given.models[0], made[given.models[0]]["snugfit, 4 bits"], given.rounds)
        for model, folders in made.items():
            compare(model, folders, given)
