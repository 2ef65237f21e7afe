"""Reinforcement learning by TRL's `GRPOTrainer` within a budget, generation included.

python examples/grpo_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct sums.jsonl

Each row has a question, and an answer that ends in a number.
"""

import re
import sys

import datasets
import peft
import transformers
import trl

import snugfit


def reward(completions, answer, **_):
    """1 for the right last number, and a little for any number at all."""
    numbers = [re.findall(r"\d+", turns[0]["content"])[-1:] for turns in completions]
    wanted = [re.findall(r"\d+", text)[-1:] for text in answer]
    return [1.0 if a == b else 0.1 * len(a) for a, b in zip(numbers, wanted, strict=True)]


name, path = sys.argv[1:]
transformers.set_seed(0)
rows = datasets.Dataset.from_json(path)
arguments = trl.GRPOConfig(
    "runs/grpo",
    max_steps=4,
    logging_steps=1,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=48,
    learning_rate=1e-4,
    bf16=False,
    use_cpu=True,
)
trainer = trl.GRPOTrainer(
    snugfit.load(name),
    reward,
    arguments,
    train_dataset=rows.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]}),
    peft_config=peft.LoraConfig(target_modules="all-linear"),
)
snugfit.set_budget(trainer, "1.25GiB", batch_generation=True)
trainer.train()
