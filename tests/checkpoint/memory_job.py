"""Trains, saves and resumes 96 MiB of weights under a budget. Usage: memory_job.py FOLDER"""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import snugfit
from snugfit import system
from snugfit.weights.safetensors_io import Computed, open_tensors, write_tensors
from snugfit.weights.stored_weight import StoredWeight, Weight

warnings.simplefilter("error", snugfit.SnugfitWarning)
folder, like = Path(sys.argv[1]), torch.empty(1024, 1024, device="meta")
weights = {str(n): Computed(like, lambda: [torch.randn(1024, 1024) / 32]) for n in range(24)}
write_tensors(folder / "weights", weights)
torch.optim.AdamW([torch.ones(1)])
budget = system.resident_bytes() + 128 * 2**20
for _ in range(2):
    model = nn.Sequential()
    for stored in open_tensors(folder / "weights").values():
        model.append(nn.Linear(1024, 1024, bias=False, device="meta"))
        model[-1].weight = nn.Parameter(StoredWeight(Weight(stored, torch.float32)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    step = snugfit.TrainStep(model, optimizer, budget=budget, loss_fn=lambda m, x: m(x).std())
    checkpoints = snugfit.Checkpointer(folder / "checkpoints", model, optimizer)
    done = checkpoints.restore()
    step(torch.randn(4, 1024))
    checkpoints.save(done + 1)
    print(done, end=" ")
    del model, optimizer, step, checkpoints
print(budget)
