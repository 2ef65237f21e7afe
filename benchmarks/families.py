"""Current families at their real widths with a few layers, through each command, in one budget.

The weights are random, and are stored as on the hub. `eval`'s loss on the result is compared with
that of transformers and PEFT, which hold the whole model.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple


class Family(NamedTuple):
    kind: str
    template: str
    markers: list[str]
    text: dict[str, Any]


def sizes(width: int, inner: int, heads: int, key_heads: int, layers: int = 2) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    found = dict(zip(names, (width, inner, heads, key_heads), strict=True))
    return found | {"num_hidden_layers": layers}


_QWEN = ["<think>", "</think>", "<|im_end|>"]
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
_INDEXED = _HYBRID | {"layer_types": ["linear_attention", "indexed_attention"]}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = ["<|turn>", "<|channel>", "<channel|>", "<turn|>"]
_GEMMA4_EXPERTS = {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_MAMBA = {"mamba_n_heads": 48, "mamba_d_state": 128, "vocab_size": 100352}
FAMILIES = {
    "Qwen3-8B": Family("qwen3", "qwen3", _QWEN, sizes(4096, 12288, 32, 8)),
    "Qwen3-30B-A3B": Family(
        "qwen3_moe",
        "qwen3",
        _QWEN,
        sizes(2048, 6144, 32, 4) | {"head_dim": 128, "norm_topk_prob": True},
    ),
    "Qwen3.5-9B": Family("qwen3_5", "qwen3_5_think", _QWEN, _HYBRID),
    "Qwen3.5-35B-A3B": Family("qwen3_5_moe", "qwen3_5_think", _QWEN, _HYBRID),
    "Qwen4": Family("qwen4", "qwen3_8", _QWEN, _INDEXED),
    "Qwen4-MoE": Family("qwen4_moe", "qwen3_8", _QWEN, _INDEXED),
    "Gemma-3-4B": Family(
        "gemma3",
        "gemma3",
        ["<start_of_turn>", "<end_of_turn>"],
        sizes(2560, 10240, 8, 4) | _WINDOWED | {"sliding_window": 1024},
    ),
    "Gemma-4-E4B": Family(
        "gemma4",
        "gemma4",
        _GEMMA4,
        sizes(2560, 10240, 8, 2) | _WINDOWED | {"final_logit_softcapping": 30.0},
    ),
    "Gemma-4-26B-A4B": Family(
        "gemma4",
        "gemma4",
        _GEMMA4,
        sizes(2816, 2112, 16, 8)
        | _WINDOWED
        | _GEMMA4_EXPERTS
        | {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss-20b": Family(
        "gpt_oss",
        "gptoss",
        ["<|start|>", "<|message|>", "<|channel|>", "<|end|>", "<|return|>"],
        {"num_hidden_layers": 2, "num_local_experts": 32},
    ),
    "Llama-4-Scout": Family(
        "llama4",
        "llama3",
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        {"num_hidden_layers": 1},
    ),
    "Granite-4.0-H-Tiny": Family(
        "granitemoehybrid",
        "smollm2",
        ["<|im_end|>"],
        sizes(1536, 512, 12, 4)
        | _HYBRID
        | _MAMBA
        | {"num_local_experts": 64, "num_experts_per_tok": 6},
    ),
}
# transformers needs over 24 GiB to load this shape in float32. The others do load in float32, since
# bfloat16 would round Gemma's embedding scale.
_WIDENED_AFTER_LOADING = {"Qwen4-MoE"}
_SMALL_TOWER = {"num_hidden_layers": 1, "depth": 1}


def write(name: str, folder: Path, **changes: Any) -> None:
    import transformers
    from random_checkpoints import write_checkpoint

    kind, template, markers, text = FAMILIES[name]
    settings = text | changes
    if "text_config" in transformers.CONFIG_MAPPING[kind].sub_configs:
        settings = {"text_config": settings, "vision_config": _SMALL_TOWER}
    write_checkpoint(folder, transformers.AutoConfig.for_model(kind, **settings), template, markers)


def eager_loss(name: str, run: Path, data: Path) -> float:
    import peft
    import torch

    command = [sys.executable, "-m", "snugfit", "preview", run, data, "--json"]
    dtype = torch.bfloat16 if name in _WIDENED_AFTER_LOADING else torch.float32
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run, dtype=dtype).float()
    total = count = 0
    for line in subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines():
        example = {key: torch.tensor([value]) for key, value in json.loads(line).items()}
        labels = int((example["labels"][:, 1:] >= 0).sum())
        with torch.no_grad():
            loss = model(input_ids=example["input_ids"], labels=example["labels"]).loss
        total, count = total + labels * loss.item(), count + labels
    return total / count


class Outcome(NamedTuple):
    """`output` is None if the command failed."""

    seconds: float
    peak_bytes: int
    output: str | None

    def __str__(self) -> str:
        figures = f"{self.seconds:.0f} s, {self.peak_bytes / 2**20:.0f} MiB"
        return "failed" if self.output is None else figures


def measured(*arguments: Any) -> Outcome:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryDirectory() as cache:
        start, command = time.perf_counter(), [sys.executable, "-m", "snugfit", *arguments]
        environment = os.environ | {"SNUGFIT_CACHE": cache}
        process = subprocess.Popen(command, stdout=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        printed = None if status else output.read()
        return Outcome(time.perf_counter() - start, usage.ru_maxrss * 2**10, printed)


def forecast_errors(planned: Outcome, trained: Outcome) -> str:
    if not (planned.output and trained.output is not None):
        return "failed"
    forecast = json.loads(planned.output)
    peak, seconds = forecast["peak_bytes"], forecast["job_seconds"]
    return f"{peak / trained.peak_bytes - 1:+.0%}, {seconds / trained.seconds - 1:+.0%}"


def try_family(name: str, folder: Path, rows: list[str], budget: str) -> list[str]:
    model, run, data, test = (folder / end for end in ("model", "run", "a.jsonl", "b.jsonl"))
    data.write_text("".join(rows), encoding="utf-8")
    test.write_text(rows[0], encoding="utf-8")
    # A child's peak starts from its parent's, which must stay small.
    subprocess.run([sys.executable, __file__, "--write", name, model], check=True)
    limit = ("--budget", budget)
    planned = measured("plan", model, data, "--json", *limit)
    trained = measured("train", model, data, "--out", run, *limit)
    evaluated = measured("eval", run, test, "--json", "--precision", "float32", *limit)
    predicted = measured("predict", run, "2 + 2?", "--max-new-tokens", "8", *limit)
    exporting = ("--format", "merged", "--dtype", "bfloat16", "--out", folder / "merged")
    exported = measured("export", run, *exporting, *limit)
    cells = [
        *map(str, (trained, evaluated, predicted, exported)),
        forecast_errors(planned, trained),
    ]
    shutil.rmtree(folder / "merged", ignore_errors=True)
    oracle = subprocess.run(
        [sys.executable, __file__, "--eager", name, run, test], stdout=subprocess.PIPE
    )
    if oracle.returncode or not evaluated.output:
        return [*cells, "no result"]
    return [*cells, f"{abs(json.loads(evaluated.output)['loss'] - float(oracle.stdout)):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--budget", default="1536MiB")
    given = parser.parse_args()
    with given.data.open(encoding="utf-8") as lines:
        rows = list(islice(lines, 4))
    print("| Shape | `train` | `eval` | `predict` | `export` | `plan`'s errors | Loss's error |")
    print("|---" * 7 + "|")
    for name in given.only:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join([name, *try_family(name, Path(folder), rows, given.budget)]), "|")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write(sys.argv[2], Path(sys.argv[3]))
    elif sys.argv[1:2] == ["--eager"]:
        print(eager_loss(sys.argv[2], *map(Path, sys.argv[3:])))
    else:
        main()
