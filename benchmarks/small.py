"""Steps of a few milliseconds, where Python's own cost decides. Eager has a fused AdamW."""

import copy
import statistics
import time

import torch
import transformers
from torch import nn

import snugfit
from snugfit.system import cpu_name

ROUNDS, STEPS = 15, 20


def classified(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def jobs() -> dict[str, tuple]:
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    filters = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU()]
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    ids = torch.randint(256, (2, 32))
    return {
        "Three linear layers, 256 rows": (
            nn.Sequential(*layers),
            (torch.randn(256, 784), torch.randint(10, (256,))),
            classified,
        ),
        "Two convolutions, 48 images": (
            nn.Sequential(*filters, nn.Flatten(), nn.Linear(16 * 11 * 11, 10)),
            (torch.randn(48, 1, 28, 28), torch.randint(10, (48,))),
            classified,
        ),
        "A Llama of two blocks, 2 x 32": (
            transformers.LlamaForCausalLM(config),
            {"input_ids": ids, "labels": ids},
            lambda model, batch: model(**batch).loss,
        ),
    }


def compare(title: str, model: nn.Module, batch: object, loss_fn: object) -> None:
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(m.parameters(), 1e-5, fused=True) for m in (model, twin))
    planned = snugfit.TrainStep(model, ours, loss_fn=loss_fn)

    def eager(batch: object) -> None:
        loss_fn(twin, batch).backward()
        theirs.step()
        theirs.zero_grad()

    def seconds(step: object) -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            step(batch)
        return (time.perf_counter() - start) / STEPS

    rounds = [(seconds(eager), seconds(planned)) for _ in range(ROUNDS + 1)][1:]
    low, middle, high = statistics.quantiles(b / a for a, b in rounds)
    eager_ms = 1e3 * statistics.median(a for a, _ in rounds)
    print(f"| {title} | {eager_ms:.1f} | {middle:.2f} ({low:.2f} to {high:.2f}) |")


if __name__ == "__main__":
    print(f"{cpu_name()}\n| Model | Eager, ms | snugfit against it, with quartiles |")
    for title, job in jobs().items():
        compare(title, *job)
