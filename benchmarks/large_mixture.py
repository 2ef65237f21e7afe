"""LoRA on the shape of Qwen3-30B-A3B in 4-bit GGUF, against the time of its active arithmetic.

The weights are random, and small enough that each token keeps its own route, so the experts get
about even shares. The file takes 17 GiB, and is written once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

_SIZES = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_ROWS_IN_AN_UPDATE = 20


def configuration(layers: int) -> Any:
    import transformers

    return transformers.Qwen3MoeConfig(**_SIZES, num_hidden_layers=layers, norm_topk_prob=True)


def write(path: Path, layers: int) -> None:
    import torch
    import transformers

    from snugfit.models.gguf_format import configuration as gguf_configuration
    from snugfit.models.gguf_format import placements, vocabulary, writing

    config = configuration(layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    architecture = gguf_configuration.architecture_for(config, "it")
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    stops = [tokenizer.eos_token_id]
    metadata = gguf_configuration.metadata_for(config, "it")[0]
    metadata |= vocabulary.metadata_for(
        tokenizer, config.vocab_size, stops, architecture.name, "it"
    )
    encoded: dict[Any, torch.Tensor] = {}

    def pieces(shape: tuple[int, ...], kind: Any, name: str) -> Any:
        """Rounding is slow, so a large tensor repeats some rows."""
        rows, size = int(torch.Size(shape[:-1]).numel()), 1 if "embd" in name else 0.002
        if (key := (shape[-1], kind, size)) not in encoded:
            encoded[key] = writing.encoded(torch.randn(8192, shape[-1]) * size, kind, name)
        for start in range(0, rows, 4096):
            yield encoded[key][torch.randperm(8192)[: min(4096, rows - start)]]

    tensors = []
    for places in placements.placements_of(architecture, config, shapes).values():
        for place in places:
            kind = writing.kind_for(place, "Q4_K_M", layers, has_head=True)
            made = writing.Written(
                place.name, place.shape, kind, pieces(place.shape, kind, place.name)
            )
            tensors.append(
                made if place.shape[1:] else writing.whole(place.name, torch.ones(place.shape))
            )
    writing.write_file(path, architecture.name, metadata, tensors)


def seconds_for_a_token(layers: int) -> float:
    """Frozen weights take a product in each pass. Attention's scores are left out."""
    import limit
    import torch

    from snugfit.devices.cpu import CPU

    config = configuration(layers)
    attention = 2 * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
    experts = 3 * config.moe_intermediate_size * config.num_experts_per_tok + config.num_experts
    active = config.hidden_size * (layers * (attention + experts) + config.vocab_size)
    dtype = torch.bfloat16 if CPU.is_fast_in_bfloat16 else torch.float32
    return 4 * active / limit.best_rate(dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where the GGUF file is to be kept")
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--budget", default="4GiB")
    parser.add_argument("--steps", type=int, default=2)
    given = parser.parse_args()
    if not given.file.exists():
        # A child's peak starts from its parent's, which must stay small.
        command = [sys.executable, __file__, "--write", given.file, str(given.layers)]
        subprocess.run(command, check=True)
    with tempfile.TemporaryDirectory() as folder, given.data.open(encoding="utf-8") as lines:
        data, run = Path(folder, "rows.jsonl"), Path(folder, "run")
        data.write_text("".join(islice(lines, _ROWS_IN_AN_UPDATE * given.steps)), encoding="utf-8")
        job = [given.file, data, "--budget", given.budget, "--batch-size", str(_ROWS_IN_AN_UPDATE)]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "snugfit", "train", *job, "--out", run])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The run failed; its error is above.")
        print(f"{time.perf_counter() - start:.0f} s in all, at {usage.ru_maxrss / 2**10:.0f} MiB")
        least = seconds_for_a_token(given.layers)
        for step in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
            seconds, tokens = step["step_seconds"], step["tokens"]
            print(f"{tokens} tokens: {seconds:.0f} s, {seconds / tokens / least:.2f} of the bound")


if __name__ == "__main__":
    write(Path(sys.argv[2]), int(sys.argv[3])) if sys.argv[1:2] == ["--write"] else main()
