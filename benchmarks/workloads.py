"""The benchmarks' jobs: real weights, float32, and batches of random full-length rows."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    budget_mib: int | None = None


WORKLOADS = {
    "smollm2": Workload("SmolLM2-135M, LoRA, 2 x 512", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": Workload("gpt2, full, 2 x 512", "openai-community/gpt2"),
    "distilbert": Workload("distilbert, full, 16 x 128", "distilbert/distilbert-base-uncased"),
    "resnet": Workload("resnet-50, full, 16 x 224 x 224", "microsoft/resnet-50"),
    "long": Workload("SmolLM2-135M, LoRA, 1 x 2048", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
_WITH_ADAPTERS = ("smollm2", "long", "lengths", "smolvlm")

BREADTH = {
    "bert": Workload("bert-base, 16 x 256", "google-bert/bert-base-uncased"),
    "t5": Workload("t5-small, 16 x 256 in and out", "google-t5/t5-small"),
    "vit": Workload("vit-base, 16 images", "google/vit-base-patch16-224"),
    "whisper": Workload("whisper-tiny, 8 x 30 s", "openai/whisper-tiny"),
    "wav2vec2": Workload("wav2vec2-base, 4 x 10 s", "facebook/wav2vec2-base-960h"),
    "smolvlm": Workload(
        "SmolVLM-256M, LoRA, one image", "HuggingFaceTB/SmolVLM-256M-Instruct", 1024
    ),
    "lengths": Workload("SmolLM2-135M, LoRA, 2 x 32 to 512", WORKLOADS["smollm2"].model),
}


def import_for(name: str) -> None:
    """All that `build` would import."""
    import transformers

    config = transformers.AutoConfig.from_pretrained((WORKLOADS | BREADTH)[name].model)
    transformers.MODEL_MAPPING[type(config)]
    if name in _WITH_ADAPTERS:
        import peft  # noqa: F401


def build(name: str, in_files: bool = False) -> tuple[Any, dict[str, Any]]:
    """The model and a batch. It is loaded as any user would, or `in_files` by snugfit."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name in ("resnet", "vit"):
        loader = transformers.AutoModelForImageClassification
        batch = {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.randint(1000, (16,))}
    elif name in ("distilbert", "bert"):
        loader = transformers.AutoModelForSequenceClassification
        ids = torch.randint(1, 30000, (16, 256 if name == "bert" else 128))
        batch = {"input_ids": ids, "labels": torch.randint(2, (16,))}
    elif name == "t5":
        loader = transformers.AutoModelForSeq2SeqLM
        batch = {key: torch.randint(2, 30000, (16, 256)) for key in ("input_ids", "labels")}
    elif name == "whisper":
        loader, labels = transformers.AutoModelForSpeechSeq2Seq, torch.randint(50000, (8, 64))
        batch = {"input_features": torch.randn(8, 80, 3000), "labels": labels}
    elif name == "wav2vec2":
        loader = transformers.AutoModelForCTC
        batch = {"input_values": torch.randn(4, 160_000), "labels": torch.randint(4, 32, (4, 100))}
    elif name == "smolvlm":
        loader, batch = (
            transformers.AutoModelForImageTextToText,
            _image_and_text(BREADTH[name].model),
        )
    else:
        loader = transformers.AutoModelForCausalLM
        ids = torch.randint(40000, (1, 2048) if name == "long" else (2, 512))
        batch = {"input_ids": ids, "labels": ids}
    source = (WORKLOADS | BREADTH)[name].model
    if in_files:
        import snugfit

        model = snugfit.load(source, auto_class=loader).requires_grad_(name not in _WITH_ADAPTERS)
    else:
        model = loader.from_pretrained(source, dtype=torch.float32)
    if name in _WITH_ADAPTERS:
        import peft

        targets = r".*text_model.*_proj" if name == "smolvlm" else "all-linear"
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=targets)
        model = peft.get_peft_model(model, config)
    return model.train(), batch


def _image_and_text(model: str) -> dict[str, Any]:
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(model, do_image_splitting=False)
    image = Image.effect_noise((512, 512), 64).convert("RGB")
    batch = dict(processor(text="<image>" + " word" * 64, images=[image], return_tensors="pt"))
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, :-64] = -100
    return batch


def of_many_lengths(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """The batch cut to 100 different lengths, in a random order."""
    lengths = [32 + round(n * 480 / 99) for n in range(100)]
    random.Random(0).shuffle(lengths)
    return [{key: tensor[:, :n].clone() for key, tensor in batch.items()} for n in lengths]


def adamw(model: Any) -> Any:
    import torch

    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)


def write_words(path: Path) -> None:
    """Plain text, which the command cuts into full-length rows."""
    draw = random.Random(0)
    path.write_text(" ".join("".join(draw.choices("etaoinshrdlu", k=4)) for _ in range(20_000)))
