"""Trains by the command, and takes the same updates in a plain loop with an oracle's loss."""

import json
from pathlib import Path

import pytest
import torch
from commands import invoke
from runs import prepare, run

from snugfit.options.training import TrainOptions

STEPS = 20


def options_for(model, data, **given):
    """At a constant rate, with every row trained on."""
    usual = {"full": True, "steps": STEPS, "lr": 1e-3, "schedule": "constant", "warmup_steps": 0}
    usual |= {"holdout": 0.0, "batch_size": 4, "out": Path("run")}
    return TrainOptions(model=str(model), data=Path(data), **usual | given)


def assert_follows(options, model, loss_of, tolerance=1e-3):
    """`loss_of` takes the numbers of a batch's rows. Returns what the command said."""
    order = prepare(options, lambda _text: None).order
    lines, said = run(options)
    weights, wanted = [p for p in model.parameters() if p.requires_grad], []
    optimizer = torch.optim.AdamW(weights, options.lr, weight_decay=0)
    for update in order.updates(options.steps):
        count = sum(map(len, update))
        loss = sum(loss_of(rows) * len(rows) / count for rows in update)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        wanted.append(loss.item())
    assert [line["loss"] for line in lines] == pytest.approx(wanted, abs=tolerance)
    assert max(wanted) - min(wanted) > 20 * tolerance
    return said


def assert_resumes(*arguments, steps=4):
    """A run that is stopped ends with the bits of one that is not."""
    usual = ("train", *arguments, "--steps", str(steps))
    invoke(*usual, "--out", "whole")
    invoke(*usual, "--out", "halves", "--max-minutes", "1e-9")
    assert "Resuming halves from step 1" in invoke(*usual, "--out", "halves")
    whole, halves = (next(Path(run).glob("*model.safetensors")) for run in ("whole", "halves"))
    assert whole.read_bytes() == halves.read_bytes()


def records(*arguments):
    return [json.loads(line) for line in invoke(*arguments, "--json").splitlines()]


def evaluated(*arguments):
    return records("eval", *arguments)[-1]
