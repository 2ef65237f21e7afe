"""Greedy generation for a batch of prompts: `snugfit predict` against transformers' `generate`.

Each is timed as a whole process, and again from its first prompt to its last token.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def by_transformers(name: str, prompts: list[str], most: int) -> tuple[list[str], int, float]:
    import torch
    import transformers

    if is_seq2seq := transformers.AutoConfig.from_pretrained(name).is_encoder_decoder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        talks = [[{"role": "user", "content": prompt}] for prompt in prompts]
        batch = tokenizer.apply_chat_template(
            talks, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
    start = time.perf_counter()
    made = model.generate(**batch, max_new_tokens=most, do_sample=False)
    seconds = time.perf_counter() - start
    made = made[:, 1 if is_seq2seq else batch["input_ids"].shape[1] :]
    count = int(((made != tokenizer.eos_token_id) & (made != tokenizer.pad_token_id)).sum())
    return tokenizer.batch_decode(made, skip_special_tokens=True), count, seconds


def by_snugfit(name: str, prompts: list[str], most: int) -> tuple[list[str], int, float]:
    from snugfit.display import libraries

    with libraries.loading():
        from snugfit.commands import inference
        from snugfit.options.inference import PredictOptions

    options = PredictOptions(
        model=name, inputs=tuple(prompts), max_new_tokens=most, precision="float32"
    )
    answers = inference.predict(options, lambda _: None)
    first, start = next(answers), time.perf_counter()
    records = [first.record(), *(answer.record() for answer in answers)]
    seconds = time.perf_counter() - start
    return [r["output"] for r in records], sum(r["tokens"] for r in records), seconds


CONTESTANTS = {"snugfit": by_snugfit, "transformers": by_transformers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file of GSM8K's")
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    parser.add_argument("--contestant", choices=CONTESTANTS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contestant:
        with given.data.open(encoding="utf-8") as lines:
            prompts = [json.loads(line)["question"] for line in islice(lines, given.prompts)]
        print(json.dumps(CONTESTANTS[given.contestant](given.model, prompts, given.tokens)))
        return
    answers = []
    for name in CONTESTANTS:
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, *sys.argv, "--contestant", name])
        (texts, count, seconds), whole = json.loads(output), time.perf_counter() - start
        print(f"{name}: {count} tokens, {count / seconds:.0f} a second, {whole:.0f} s in all")
        answers.append(texts)
    same = sum(ours == theirs for ours, theirs in zip(*answers, strict=True))
    print(f"{same} of {given.prompts} answers are the same.")


if __name__ == "__main__":
    main()
