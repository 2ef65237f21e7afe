"""Small random models and batches."""

import torch
from torch import nn
from torch.nn import functional as F


class Function(nn.Module):
    """A model written as `forward(self, x)`, with the given members."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def eagerly(forward):
    """No trace can follow code that takes a tensor's address."""
    return lambda m, x: forward(m, x) if x.data_ptr() else None


class Adapted(nn.Module):
    """A frozen linear layer with a low-rank adapter whose factors are both non-zero."""

    def __init__(self, inputs, outputs, bias=True):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias).requires_grad_(False)
        self.down = nn.Linear(inputs, 2, bias=False)
        self.up = nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 2.0


class Block(nn.Module):
    def __init__(self, width, dropout=0.1):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))


def blocks(depth=4, width=16):
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def language_model(words=200, width=16, depth=3):
    model = nn.Sequential(nn.Embedding(words, width), blocks(depth, width), nn.Linear(width, words))
    model[2].weight = model[0].weight
    return model


def next_word_loss(model, batch):
    logits = model(batch["ids"])
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def word_batches(count=2, shape=(2, 24), words=200):
    batches = []
    for _ in range(count):
        labels = torch.randint(words, shape)
        labels[torch.rand(shape) < 0.4] = -100
        labels[0, 0] = 1
        batches.append({"ids": torch.randint(words, shape), "labels": labels})
    return batches


def noise(*shape, count=2):
    return [torch.randn(shape) for _ in range(count)]
