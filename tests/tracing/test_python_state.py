"""Each case reads a number in another way. When it changes between steps, the step must follow."""

import argparse
import dataclasses
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn

import snugfit
from snugfit.eager import fallback

SCALE = 1.0
loss = None


class Reversal(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * Reversal.scale


def scaled(options, x):
    return x * options.scale


def by_closure():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 2.0

    return lambda m, x: m(x) * scale, change


def by_global():
    return lambda m, x: m(x) * SCALE, lambda: globals().update(SCALE=2.0)


def by_a_helper():
    options = argparse.Namespace(scale=1.0)
    return lambda m, x: scaled(options, m(x)), lambda: setattr(options, "scale", 2.0)


def behind_a_decorator():
    loss_fn, change = by_closure()
    return torch.autocast("cpu", enabled=False)(loss_fn), change


def in_a_custom_backward():
    return lambda m, x: Reversal.apply(m(x)), lambda: setattr(Reversal, "scale", 2.0)


def by_a_scheduler():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 2.0)
    return lambda m, x: m(x) * scheduler.get_last_lr()[0], lambda: (
        optimizer.step(),
        scheduler.step(),
    )


def in_slots():
    options = dataclasses.make_dataclass("Options", ["scale"], slots=True)(1.0)
    return lambda m, x: m(x) * options.scale, lambda: setattr(options, "scale", 2.0)


def in_a_user_dict():
    options = UserDict(scale=1.0)
    return lambda m, x: m(x) * options["scale"], lambda: options.update(scale=2.0)


def in_a_class():
    class Options:
        scale = 1.0

    return lambda m, x: m(x) * Options.scale, lambda: setattr(Options, "scale", 2.0)


def in_a_default():
    scales = [1.0]
    return lambda m, x, *, held=scales: m(x) * held[0], lambda: scales.insert(0, 2.0)


def in_an_array():
    table = np.ones(300_000)
    return lambda m, x: m(x) * float(table[7]), lambda: table.fill(2)


class Trainer:
    def __init__(self):
        self.scale, self.steps_taken = 1.0, 0

    def compute(self, model, batch):
        return self.weighted(model(batch))

    def weighted(self, value):
        return value * self.scale


def by_a_method():
    trainer = Trainer()
    return trainer.compute, lambda: setattr(trainer, "scale", 2.0)


@pytest.mark.parametrize(
    "case",
    [
        *(by_closure, by_global, by_a_helper, behind_a_decorator, in_a_custom_backward),
        *(by_a_scheduler, in_slots, in_a_user_dict, in_a_class, in_a_default, in_an_array),
        by_a_method,
    ],
)
def test_a_number_that_changes_between_steps_is_followed(case):
    (loss_fn, change), model = case(), nn.Linear(1, 1)
    step = snugfit.TrainStep(model, loss_fn=loss_fn)
    step(torch.ones(1))
    change()
    step(torch.ones(1))
    assert model.bias.grad == 1 + 2


def test_what_the_step_cannot_read_causes_no_new_trace(monkeypatch):
    global loss
    traces, trace = [], fallback.trace
    monkeypatch.setattr(fallback, "trace", lambda *a, **k: traces.append(1) or trace(*a, **k))
    trainer = Trainer()
    step = snugfit.TrainStep(
        nn.Linear(1, 1), loss_fn=lambda m, x: argparse.Namespace(loss=trainer.compute(m, x)).loss
    )
    for _ in range(3):
        trainer.steps_taken += 1
        loss = step(torch.ones(1))
    assert len(traces) == 1
