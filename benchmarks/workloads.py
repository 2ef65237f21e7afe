"""The benchmark's four jobs: real weights, float32, and batches of random full-length rows."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    budget_mib: int


WORKLOADS = {
    "smollm2": Workload("SmolLM2-135M, LoRA, 2 x 512", "HuggingFaceTB/SmolLM2-135M-Instruct", 1280),
    "gpt2": Workload("gpt2, full, 2 x 512", "openai-community/gpt2", 2560),
    "distilbert": Workload(
        "distilbert, full, 16 x 128", "distilbert/distilbert-base-uncased", 1600
    ),
    "resnet": Workload("resnet-50, full, 16 x 224 x 224", "microsoft/resnet-50", 1500),
}


def build(name: str) -> tuple[Any, dict[str, Any]]:
    """The model, loaded as any user would load it, and a batch."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name == "resnet":
        loader = transformers.AutoModelForImageClassification
        batch = {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.randint(1000, (16,))}
    elif name == "distilbert":
        loader = transformers.AutoModelForSequenceClassification
        batch = {"input_ids": torch.randint(1, 30000, (16, 128)), "labels": torch.randint(2, (16,))}
    else:
        loader = transformers.AutoModelForCausalLM
        ids = torch.randint(40000, (2, 512))
        batch = {"input_ids": ids, "labels": ids}
    model = loader.from_pretrained(WORKLOADS[name].model, dtype=torch.float32)
    if name == "smollm2":
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    return model.train(), batch


def adamw(model: Any) -> Any:
    import torch

    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)


def write_words(path: Path) -> None:
    """Plain text, which the command cuts into full-length rows."""
    draw = random.Random(0)
    path.write_text(" ".join("".join(draw.choices("etaoinshrdlu", k=4)) for _ in range(20_000)))
