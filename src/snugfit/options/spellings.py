"""Finds the option that a name means, be it a flag, a key of a job file or a keyword in Python.

Hyphens and underscores are alike, and the names that TRL and Unsloth use are understood.
"""

import difflib
from collections.abc import Collection

from snugfit.errors import UsageError

SYNONYMS = {
    "model_name_or_path": "model",
    "model_name": "model",
    "model_revision": "revision",
    "dataset_name": "data",
    "dataset_train_split": "split",
    "dataset_test_split": "eval_split",
    "dataset_text_field": "text_field",
    "train_dataset": "data",
    "eval_dataset": "eval",
    "eval_data": "eval",
    "output_dir": "out",
    "max_seq_length": "max_length",
    "packing": "pack",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulate",
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "max_grad_norm": "clip_norm",
    "optim": "optimizer",
    "lora_r": "lora",
    "r": "lora",
    "lora_target_modules": "lora_targets",
    "target_modules": "lora_targets",
    "lora_modules_to_save": "train_whole",
    "modules_to_save": "train_whole",
    "use_dora": "dora",
    "use_rslora": "rslora",
    "full_finetuning": "full",
    "eval_steps": "eval_every",
    "save_steps": "save_every",
    "save_total_limit": "keep",
    "early_stopping_patience": "early_stopping",
    "max_tokens": "max_new_tokens",
    "delimiter": "separator",
}
"""Other names for an option, which mean just what it does."""

VALUE_SYNONYMS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw-8bit"),
}
"""Other names for one of an option's choices."""
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_LEAVE_IT_OUT = "Leave it out"
_ADVICE = {
    ("gradient_checkpointing", "use_gradient_checkpointing", "activation_offloading"): (
        "snugfit recomputes and offloads whatever it must to fit. Give --budget"
    ),
    ("bf16", "fp16"): "Give --precision. The default is bfloat16 where the hardware has it",
    ("load_in_4bit", "load_in_8bit"): "Give --quantize 4 or 8. A model fits a budget without it",
    ("use_peft",): f"LoRA is the default, and --full turns it off. {_LEAVE_IT_OUT}",
    (
        "per_device_eval_batch_size",
    ): f"Evaluation's batches follow from the budget. {_LEAVE_IT_OUT}",
    ("logging_steps",): f"Every step is logged. {_LEAVE_IT_OUT}",
    ("eval_strategy", "save_strategy"): "Give --eval-every or --save-every, in steps",
    ("warmup_ratio",): "Give --warmup-steps. The default is 5% of the steps",
    ("push_to_hub", "hub_model_id"): "After training, run `snugfit export RUN --push REPO`",
    ("resume_from_checkpoint",): f"The same command resumes a run. {_LEAVE_IT_OUT}",
    ("load_best_model_at_end",): "Give --early-stopping, or add --best when you use the run",
    ("save_pretrained_merged", "save_pretrained_gguf"): "Use `snugfit export RUN --format`",
    (
        "assistant_only_loss",
        "completion_only_loss",
        "train_on_responses_only",
    ): f"That is the default. {_LEAVE_IT_OUT}",
    ("padding_free", "use_liger_kernel"): f"snugfit does the like by itself. {_LEAVE_IT_OUT}",
}


def key_of(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def meant(name: str, known: Collection[str]) -> str | None:
    """Which of the `known` keys the name is, if any."""
    key = key_of(name)
    return next((found for found in (key, SYNONYMS.get(key)) if found in known), None)


def advice_on(name: str) -> str | None:
    """What to do about another tool's option that has no counterpart."""
    return next((text for names, text in _ADVICE.items() if key_of(name) in names), None)


def required(name: str, known: Collection[str], where: str) -> str:
    """As `meant`, but a name that is unknown is an error, which gives the nearest."""
    if found := meant(name, known):
        return found
    others = [other for other, own in SYNONYMS.items() if own in known]
    nearest = difflib.get_close_matches(key_of(name), [*known, *others], n=1, cutoff=0.5)
    advice = advice_on(name)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "The command's --help lists them all."
    raise UsageError(f"{where}: there is no option {name!r}. {f'{advice}.' if advice else hint}")
