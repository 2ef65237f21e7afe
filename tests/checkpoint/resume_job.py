"""Stops a job after each step in turn, and goes on in a new process. Usage: resume_job.py FOLDER"""

import os
import sys
import traceback
from itertools import islice
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which each process would otherwise wait for.
from torch import nn

from snugfit import Checkpointer, TrainStep

STEPS_IN_AN_EPOCH, STEPS = 4, 8


def loss_fn(model, batch):
    return model(batch).pow(2).mean()


def job(folder, planned, stop):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16).requires_grad_(False), nn.BatchNorm1d(16), nn.Dropout(0.3)]
    model, data = nn.Sequential(*layers, nn.Linear(16, 2)), torch.randn(16, 8)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS)
    step = TrainStep(model, optimizer, loss_fn=loss_fn)
    checkpoints = Checkpointer(folder, model, optimizer, scheduler)
    for number in range(checkpoints.restore(), stop):
        epoch, place = divmod(number, STEPS_IN_AN_EPOCH)
        shuffle = torch.Generator().manual_seed(epoch)
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True, generator=shuffle)
        batch = next(islice(loader, place, None))
        if planned:
            step(batch)
        else:
            loss_fn(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    checkpoints.save(stop)
    torch.save(model.state_dict(), folder / "final.bin")


def in_a_new_process(*arguments):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    try:
        job(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


for planned in (False, True):
    root = Path(sys.argv[1], "planned" if planned else "plain")
    in_a_new_process(root / "unbroken", planned, STEPS)
    for stop in range(1, STEPS + 1):
        in_a_new_process(root / "broken", planned, stop)
