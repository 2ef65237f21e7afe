"""transformers' `Trainer` within a budget. The two lines that name snugfit are all that is new.

python examples/trainer.py distilbert/distilbert-base-uncased reviews.csv
"""

import csv
import sys
from pathlib import Path

import transformers

import snugfit

name, path = sys.argv[1:]
transformers.set_seed(0)
with Path(path).open(newline="") as file:
    rows = list(csv.reader(file))[1:]
classes = sorted({label for _, label in rows})
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
examples = [{**tokenizer(text), "label": classes.index(label)} for text, label in rows]
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    name, num_labels=len(classes)
)
arguments = transformers.TrainingArguments(
    "runs/trainer", max_steps=8, logging_steps=1, gradient_accumulation_steps=2, use_cpu=True
)
trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
snugfit.set_budget(trainer, "1.25GiB")
trainer.train()
