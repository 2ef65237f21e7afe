"""TRL's `SFTTrainer` within a budget. The three lines that name snugfit are all that is new.

python examples/sft_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct chat.jsonl
"""

import sys

import datasets
import peft
import transformers
import trl

import snugfit

name, path = sys.argv[1:]
transformers.set_seed(0)
arguments = trl.SFTConfig(
    "runs/sft",
    max_steps=8,
    logging_steps=1,
    per_device_train_batch_size=2,
    max_length=512,
    learning_rate=2e-4,
    bf16=False,
    use_cpu=True,
)
trainer = trl.SFTTrainer(
    snugfit.load(name),
    arguments,
    train_dataset=datasets.Dataset.from_json(path),
    peft_config=peft.LoraConfig(target_modules="all-linear"),
)
snugfit.set_budget(trainer, "1.25GiB")
trainer.train()
