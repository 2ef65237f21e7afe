"""One whole job by TRL's or transformers' trainer, with the settings of a run of snugfit's.

The set-up is a list of `peers.TRICKS`. Weights are in bfloat16 where the run computed in that.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import torch
import transformers


def common_arguments(settings: Any, tricks: set[str], out: str) -> dict[str, Any]:
    pieces = settings.batch_size if "single" in tricks else 1
    return {
        "output_dir": out,
        "max_steps": settings.steps,
        "per_device_train_batch_size": settings.batch_size // pieces,
        "gradient_accumulation_steps": pieces,
        "learning_rate": settings.lr,
        "lr_scheduler_type": settings.schedule,
        "warmup_steps": settings.warmup_steps,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": settings.clip_norm,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "group_by_length" if "grouped" in tricks else "random",
        "gradient_checkpointing": "checkpointing" in tricks,
        "bf16": settings.precision == "bfloat16",
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def language_trainer(settings: Any, tricks: set[str], data: str, out: str) -> Any:
    import peft
    import trl

    dtype, options = getattr(torch, settings.precision), {}
    if "nf4" in tricks:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=dtype, **options
    )
    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in map(json.loads, Path(data).read_text(encoding="utf-8").splitlines())
    ]
    adapter = peft.LoraConfig(
        r=settings.lora,
        lora_alpha=settings.lora_alpha,
        # The same layers as snugfit's default, which has no experts among them.
        target_modules=[
            name
            for name, layer in model.model.named_modules(prefix="model")
            if isinstance(layer, torch.nn.Linear)
        ],
        task_type="CAUSAL_LM",
    )
    config = trl.SFTConfig(**common_arguments(settings, tricks, out))
    rows = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, peft_config=adapter)
    # Block by block compiles far sooner than the whole model.
    for block in model.model.layers if "compile" in tricks else ():
        block.compile(dynamic=True)
    return trainer


def classifier_trainer(settings: Any, tricks: set[str], data: str, out: str) -> Any:
    rows = datasets.Dataset.from_csv(data, keep_in_memory=True).class_encode_column("category")
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        settings.model, id2label=dict(enumerate(rows.features["category"].names))
    )
    rows = rows.rename_column("category", "label").map(
        lambda batch: tokenizer(batch["text"]), batched=True, keep_in_memory=True
    )
    groups = [
        {"params": model.base_model.parameters()},
        {"params": model.classifier.parameters(), "lr": settings.head_lr},
    ]
    optimizer = torch.optim.AdamW(
        groups, settings.lr, weight_decay=settings.weight_decay, fused=True
    )
    config = transformers.TrainingArguments(
        **common_arguments(settings, tricks, out), label_smoothing_factor=settings.label_smoothing
    )
    return transformers.Trainer(
        model, config, train_dataset=rows, processing_class=tokenizer, optimizers=(optimizer, None)
    )


def main(set_up: str, recorded: str, data: str, out: str) -> None:
    settings = SimpleNamespace(**json.loads(recorded))
    make = language_trainer if settings.task == "generation" else classifier_trainer
    trainer = make(settings, set(set_up.split("+")), data, out)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
