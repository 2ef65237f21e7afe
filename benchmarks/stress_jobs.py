"""The seeded jobs of `stress.py`. A seed decides the model, its batches and every option."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import nn
from transformers import (
    BertForSequenceClassification,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    ResNetForImageClassification,
    T5ForConditionalGeneration,
    ViTForImageClassification,
)

import snugfit
from snugfit.planner.config import LEVERS
from snugfit.tracing.model_call import default_loss

IN_FILES = ("llama from files", "llama in 4 bits")
MODELS = ("llama", *IN_FILES, "gpt2", "bert", "t5", "vit", "resnet", "lstm")
OPTIMIZERS = {
    "none": lambda _: None,
    "SGD": lambda weights: torch.optim.SGD(weights, lr=1e-4, momentum=0.9),
    "AdamW": lambda weights: torch.optim.AdamW(weights, lr=1e-6),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, lr=1e-7),
}
LOSSES = ("plain", "plain", "logged", "masked", "beside an eager part", "eager", "dropping")
LOOPS = ("own", "own", "Trainer", "Lightning")
STEPS = 4


@dataclass(frozen=True)
class Job:
    """Its budget is `room` times its minimum."""

    seed: int
    model: str
    width: int
    depth: int
    words: int
    rows: int
    lengths: tuple[int, ...]
    bfloat16: bool
    exact: bool
    off: tuple[str, ...]
    optimizer: str
    clips: bool
    accumulates: bool
    room: float
    loss: str
    loop: str

    @classmethod
    def of(cls, seed: int) -> "Job":
        draw = random.Random(seed)
        model, optimizer = MODELS[seed % len(MODELS)], draw.choice([*OPTIMIZERS, "AdamW"])
        longest, varies = draw.choice([48, 100, 160, 256]), draw.random() < 0.25
        shorter = [draw.randrange(8, longest) if varies else longest for _ in range(STEPS - 1)]
        return cls(
            seed=seed,
            model=model,
            width=draw.choice([64, 128, 192, 256]),
            depth=draw.choice([1, 2, 3]),
            words=draw.choice([500, 3000, 9000]),
            rows=draw.choice([2, 3, 4]),
            lengths=(longest, *shorter),
            bfloat16=draw.random() < 0.25,
            exact=draw.random() < 0.4,
            off=tuple(x for x in LEVERS if x != "graph_replay" and draw.random() < 0.12),
            optimizer=optimizer,
            clips=optimizer != "none" and draw.random() < 0.5,
            accumulates=draw.random() < 0.25,
            room=draw.choice([1, 1, 1, 1.02, 1.05, 1.1, 1.3]),
            loss=draw.choice(LOSSES),
            loop="own" if optimizer == "none" else draw.choice(LOOPS),
        )

    def autocast(self) -> Any:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16)

    def loss_fn(self) -> Any:
        """A new one, since it may have state of its own."""
        history: list[float] = []

        def logged(model: nn.Module, batch: Any) -> torch.Tensor:
            history.append((loss := model(**batch)["loss"]).item())
            return loss * (1 + 1 / len(history))

        def masked(model: nn.Module, batch: Any) -> torch.Tensor:
            output = model(**batch)
            return output["loss"] + output["logits"][batch["labels"] > 0].tanh().sum() / 1e4

        def eager(model: nn.Module, batch: Any) -> torch.Tensor:
            loss = model(**batch)["loss"]
            return loss.sqrt() if loss.data_ptr() and loss > 5 else loss

        return {"logged": logged, "masked": masked, "eager": eager}.get(self.loss, default_loss)

    def updates_at(self, number: int) -> bool:
        return not self.accumulates or number % 2 == 1

    def build(self, folder: Path) -> tuple[nn.Module, Any]:
        """The model and its optimizer. Files are written to the folder once."""
        torch.manual_seed(self.seed)
        if self.model in IN_FILES:
            if not (folder / "config.json").exists():
                model = self._fresh().bfloat16().requires_grad_(False)
                model.save_pretrained(folder)
            model = snugfit.load(folder)
            if self.model == "llama in 4 bits":
                snugfit.quantize(model, 4, calibration=snugfit.Calibration.MIN_MAX)
        else:
            model = self._fresh()
        if self.model.startswith("llama"):
            torch.manual_seed(self.seed)
            options = {"target_modules": "all-linear", "init_lora_weights": False}
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, **options))
        if self.loss == "beside an eager part":
            layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
            layers[len(layers) // 2].register_forward_pre_hook(
                lambda _, x: x[0].data_ptr() and None
            )
        if self.loss == "dropping":
            parent = next(m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d))
            parent.extra = Dropping()
            parent.register_forward_hook(lambda module, _, y: module.extra(y))
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return model.train(), OPTIMIZERS[self.optimizer](weights)

    def batch(self, number: int) -> dict[str, torch.Tensor]:
        source, length = torch.Generator().manual_seed(number), self.lengths[number]
        classes = torch.randint(2, (self.rows,), generator=source)
        if self.model in ("vit", "resnet"):
            side = 96 if self.model == "vit" else 32 + length // 2
            pixels = torch.randn(self.rows, 3, side, side, generator=source)
            return {"pixel_values": pixels, "labels": classes}
        ids = torch.randint(1, self.words, (self.rows, length), generator=source)
        labels = ids.masked_fill(torch.arange(length) < length // 3, -100)
        return {"input_ids": ids, "labels": classes if self.model == "bert" else labels}

    def _fresh(self) -> nn.Module:
        width, depth, words = self.width, self.depth, self.words
        sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": 4}
        wide = sizes | {"intermediate_size": 3 * width}
        if self.model == "lstm":
            return Recurrent(words, width, depth)
        if self.model == "gpt2":
            ends = {"bos_token_id": 0, "eos_token_id": 0}
            return GPT2LMHeadModel(transformers.GPT2Config(vocab_size=words, **sizes, **ends))
        if self.model == "bert":
            return BertForSequenceClassification(transformers.BertConfig(vocab_size=words, **wide))
        if self.model == "t5":
            own = {"d_model": width, "d_ff": 2 * width, "num_layers": depth, "num_heads": 2}
            config = transformers.T5Config(vocab_size=words, decoder_start_token_id=0, **own)
            return T5ForConditionalGeneration(config)
        if self.model == "vit":
            config = transformers.ViTConfig(image_size=96, patch_size=8, **wide)
            return ViTForImageClassification(config)
        if self.model == "resnet":
            stages = {"hidden_sizes": [width, 2 * width], "depths": [depth, depth]}
            return ResNetForImageClassification(transformers.ResNetConfig(**stages))
        config = transformers.LlamaConfig(vocab_size=words, num_key_value_heads=2, **wide)
        return LlamaForCausalLM(config)


class Dropping(nn.Module):
    """Small layers along the last dimension's first few entries, under LayerDrop."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        front = x[..., :8]
        for layer in self.layers:
            front = front if torch.rand([]) < 0.3 else layer(front)
        return torch.cat([front, x[..., 8:]], -1)


class Recurrent(nn.Module):
    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, depth, batch_first=True)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.head(self.lstm(self.table(input_ids))[0])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}
