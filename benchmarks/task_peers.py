"""One job of `task_jobs.py` by its usual library, with the settings of a run of snugfit's.

Frozen weights are in bfloat16 where the run computed in that, and nothing is checkpointed.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import peft
import torch
import transformers
from job_peer import common_arguments
from torch.nn import functional as F

Rows = list[dict[str, Any]]


def opened(kind: Any, settings: Any, name: str | None = None) -> Any:
    return kind.from_pretrained(name or settings.model, dtype=getattr(torch, settings.precision))


def lora(settings: Any, targets: str = "all-linear") -> Any:
    return peft.LoraConfig(r=settings.lora, lora_alpha=settings.lora_alpha, target_modules=targets)


def preferences(settings: Any, rows: Rows, arguments: dict[str, Any]) -> Any:
    import trl

    model = opened(transformers.AutoModelForCausalLM, settings)
    data, config = datasets.Dataset.from_list(rows), trl.DPOConfig(**arguments)
    return trl.DPOTrainer(model, args=config, train_dataset=data, peft_config=lora(settings))


def distillation(settings: Any, rows: Rows, arguments: dict[str, Any]) -> Any:
    """Only the positions of the answers go through the heads."""
    kind = transformers.AutoModelForCausalLM
    teacher = opened(kind, settings, settings.teacher)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)

    def encoded(row: dict[str, str]) -> dict[str, list[int]]:
        talk = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(row["answer"]), tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    class Distiller(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, **_: Any) -> torch.Tensor:
            labels = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
            given = {
                "input_ids": inputs["input_ids"],
                "logits_to_keep": labels >= 0,
                "use_cache": False,
            }
            with torch.no_grad():
                taught = teacher(**given).logits.float().log_softmax(-1).flatten(0, -2)
            own = model(**given).logits.float().log_softmax(-1).flatten(0, -2)
            divergence = F.kl_div(own, taught, reduction="batchmean", log_target=True)
            return (divergence + F.nll_loss(own, labels[labels >= 0])) / 2

    return Distiller(
        peft.get_peft_model(opened(kind, settings), lora(settings)),
        transformers.TrainingArguments(
            **arguments | {"train_sampling_strategy": "group_by_length"},
            remove_unused_columns=False,
        ),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        datasets.Dataset.from_list([*map(encoded, rows)]),
    )


def digits(settings: Any, rows: Rows, arguments: dict[str, Any]) -> Any:
    import trl

    sizes = {"size": {"longest_edge": settings.image_size}, "do_image_splitting": False}
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    return trl.SFTTrainer(
        opened(transformers.AutoModelForImageTextToText, settings),
        trl.SFTConfig(**arguments, max_length=None),
        train_dataset=data,
        processing_class=transformers.AutoProcessor.from_pretrained(settings.model, **sizes),
        peft_config=lora(settings, r".*text_model.*_proj"),
    )


def speech(settings: Any, rows: Rows, arguments: dict[str, Any]) -> Any:
    import soundfile
    from scipy import signal

    processor = transformers.AutoProcessor.from_pretrained(
        settings.model, language="en", task="transcribe"
    )

    def collated(batch: Rows) -> dict[str, torch.Tensor]:
        sounds = (soundfile.read(row["audio"], dtype="float32") for row in batch)
        clips = [signal.resample_poly(samples, 16000, rate) for samples, rate in sounds]
        texts = processor.tokenizer(
            [f" {row['text']}" for row in batch], padding=True, return_tensors="pt"
        )
        labels = texts["input_ids"].where(texts["attention_mask"] > 0, -100)[:, 1:]
        return {
            **processor.feature_extractor(clips, sampling_rate=16000, return_tensors="pt"),
            "labels": labels,
        }

    model = peft.get_peft_model(
        opened(transformers.AutoModelForSpeechSeq2Seq, settings), lora(settings)
    )
    config = transformers.TrainingArguments(**arguments, remove_unused_columns=False)
    return transformers.Trainer(model, config, collated, rows)


def pairs(settings: Any, rows: Rows, arguments: dict[str, Any]) -> Any:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer(settings.model, device="cpu")
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=128)
    config = st.SentenceTransformerTrainingArguments(**arguments)
    return st.SentenceTransformerTrainer(model, config, datasets.Dataset.from_list(rows), loss=loss)


def main(name: str, recorded: str, data: str, out: str) -> None:
    settings = SimpleNamespace(**json.loads(recorded))
    rows = [*map(json.loads, Path(data).read_text(encoding="utf-8").splitlines())]
    trainer = globals()[name](settings, rows, common_arguments(settings, set(), out))
    trainer.train()
    trainer.save_model(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
