"""Repeats a finished LoRA run of `snugfit train` as a plain PEFT loop, and compares the losses.

Only the choice of examples and the learning rates come from the run. The model is loaded in
float32 by transformers, and each batch is padded to its longest row, with an attention mask.
"""

import argparse
import json
import sys
import warnings
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import snugfit
from snugfit.data.batches import BatchOrder
from snugfit.data.causal_examples import read_examples
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import Fields
from snugfit.data.formats.files import ReadOptions

TOLERANCE = 1e-3
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adamw-8bit": snugfit.AdamW8bit,
    "adafactor": partial(torch.optim.Adafactor, eps=(1e-15, 1.0)),
    "muon": partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


def modules_ending(model: torch.nn.Module, endings: list[str]) -> list[str]:
    wanted = tuple(f".{ending}" for ending in endings)
    return [name for name, _ in model.named_modules() if f".{name}".endswith(wanted)]


def loss_differences(run: Path) -> list[float]:
    settings = argparse.Namespace(**json.loads((run / "run.json").read_text())["settings"])
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    fields = settings.prompt_field, settings.answer_field
    examples = read_examples(
        DataFiles.at(Path(settings.data), ReadOptions()),
        tokenizer,
        settings.max_length,
        Fields(*fields),
    )
    order = BatchOrder(len(examples), settings.batch_size, settings.accumulate, settings.seed)

    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    torch.manual_seed(settings.seed)
    config = peft.LoraConfig(
        r=settings.lora,
        lora_alpha=settings.lora_alpha,
        target_modules=settings.lora_targets or "all-linear",
        use_dora=settings.dora,
        use_rslora=settings.rslora,
        modules_to_save=(whole := modules_ending(model, settings.train_whole)) or None,
        ensure_weight_tying={"model.embed_tokens", "lm_head"} <= {*whole},
    )
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = OPTIMIZERS[settings.optimizer](trained, weight_decay=settings.weight_decay)

    differences = []
    for logged, update in zip(metrics, order.updates(len(metrics)), strict=True):
        rows = [
            [torch.tensor(part) for part in examples.tokens[row]]
            for batch in update
            for row in batch
        ]
        loss = model(
            input_ids=pad_sequence([ids for ids, _ in rows], True),
            attention_mask=pad_sequence([torch.ones_like(ids) for ids, _ in rows], True),
            labels=pad_sequence([ids.where(marks > 0, -100) for ids, marks in rows], True, -100),
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.clip_norm or torch.inf)
        optimizer.param_groups[0]["lr"] = logged["learning_rate"]
        optimizer.step()
        optimizer.zero_grad()
        differences.append(abs(loss.item() - logged["loss"]))
    return differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder that `snugfit train` wrote")
    found = loss_differences(parser.parse_args().run)
    print(f"Over {len(found)} steps, the losses differ by at most {max(found):.1e}.")
    sys.exit(max(found) >= TOLERANCE)
