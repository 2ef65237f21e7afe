"""One LoRA step on a very long row, with the shape of Qwen3-0.6B and random weights.

`snugfit plan` forecasts the whole model, and `snugfit train` then runs a few of its layers.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import timed
from workloads import WORKLOADS

_SHAPE = {
    **{"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 40_960},
    **{"tie_word_embeddings": True, "dtype": "bfloat16", "architectures": ["Qwen3ForCausalLM"]},
}
_ALL_LAYERS = 28


def write_models(folder: Path, layers: int) -> None:
    import transformers

    whole, few = (
        transformers.Qwen3Config(**_SHAPE, num_hidden_layers=n) for n in (_ALL_LAYERS, layers)
    )
    whole.save_pretrained(folder / "whole")
    transformers.AutoModelForCausalLM.from_config(few).save_pretrained(folder / "few")
    tokenizer = transformers.AutoTokenizer.from_pretrained(WORKLOADS["smollm2"].model)
    for name in ("whole", "few"):
        tokenizer.save_pretrained(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--budget", default="2GiB")
    given, snugfit = parser.parse_args(), [sys.executable, "-m", "snugfit"]
    options = ["--batch-size", "1", "--max-length", str(given.tokens), "--budget", given.budget]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # A child's peak starts at its parent's, so this process must stay small.
        writer = multiprocessing.Process(target=write_models, args=(folder, given.layers))
        writer.start()
        writer.join()
        (data := folder / "words.txt").write_text(" word" * given.tokens)
        subprocess.run([*snugfit, "plan", folder / "whole", *options], check=False)
        job = [folder / "few", data, "--steps", "1", "--out", folder / "run"]
        print(timed([*snugfit, "train", *job, *options], {}))


if __name__ == "__main__":
    main()
