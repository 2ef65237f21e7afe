"""A process that writes a tiny Llama with random weights, and texts for it, into a folder."""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

_WORDS, _TEXTS, _LENGTH = 8000, 16, 120


def main(folder: Path) -> None:
    words, draw = [f"w{number}" for number in range(_WORDS)], random.Random(0)
    ids = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, words[1]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=words[0])
    tokenizer.save_pretrained(folder / "model")
    sizes = {"vocab_size": _WORDS, "hidden_size": 64, "intermediate_size": 128, "eos_token_id": 0}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(sizes))
    model.save_pretrained(folder / "model")
    rows = ({"text": " ".join(draw.choices(words[100:200], k=_LENGTH))} for _ in range(_TEXTS))
    (folder / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
