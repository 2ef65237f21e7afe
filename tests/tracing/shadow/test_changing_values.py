"""Each case reads a number in another way. When it changes between steps, the step must follow."""

import argparse
import copy
import dataclasses
import logging
import os
import tempfile
import threading
import time
from collections import UserDict
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from oracle import SMALLEST, adamw, assert_like_eager, assert_same, squared
from tiny import Function, blocks, noise
from tiny_hub import tiny_decoder
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.eager import fallback
from snugfit.tracing.shadow.call_log import Event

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


def far_down():
    options = inner = SimpleNamespace(scale=1.0)
    for _ in range(9):
        options = SimpleNamespace(inner=options)

    def innermost(node):
        return innermost(node.inner) if hasattr(node, "inner") else node

    return lambda m, x: m(x) * innermost(options).scale, lambda: setattr(inner, "scale", 2.0)


def in_a_long_list():
    scales = [1.0] * 20_000
    return lambda m, x: m(x) * torch.tensor(scales)[3], lambda: scales.__setitem__(3, 2.0)


def in_an_array_that_is_replaced():
    options = SimpleNamespace(scale=np.ones(1, "float32"))
    change = partial(setattr, options, "scale", np.full(1, 2, "float32"))
    return lambda m, x: m(x) * torch.from_numpy(options.scale), change


def in_a_tensor_that_is_replaced():
    options = SimpleNamespace(scale=torch.ones(1))
    return lambda m, x: m(x) * options.scale, lambda: setattr(options, "scale", torch.ones(1) * 2)


def in_the_environment():
    return lambda m, x: m(x) * float(os.getenv("SCALE", "1")), lambda: os.environ.update(SCALE="2")


def in_a_librarys_globals():
    return lambda m, x: m(x) * getattr(logging, "SCALE", 1), lambda: setattr(logging, "SCALE", 2)


def in_a_file():
    file = tempfile.SpooledTemporaryFile()  # noqa: SIM115
    file.write(b"1")
    return lambda m, x: m(x) * file.tell(), lambda: (file.write(b"2"), KEPT.append(file))


def by_the_clock():
    deadline = ContextVar("deadline", default=float("inf"))
    return lambda m, x: m(x) * (1 + (time.time() > deadline.get())), lambda: deadline.set(0)


def in_a_thread_local():
    local = threading.local()
    return lambda m, x: m(x) * getattr(local, "scale", 1.0), lambda: setattr(local, "scale", 2.0)


def hidden():
    """A number that no snapshot can see, and a function that doubles it."""
    variable = ContextVar("scale", default=1.0)
    return variable.get, lambda: variable.set(2.0)


def in_a_tensors_hook():
    scale, change = hidden()

    def loss_fn(m, x):
        (y := m(x)).register_hook(lambda gradient: gradient * scale())
        return y

    return loss_fn, change


def in_a_hook_that_did_nothing():
    scale, change = hidden()

    def loss_fn(m, x):
        (y := m(x)).register_hook(lambda gradient: None if scale() == 1 else gradient * 2)
        return y

    return loss_fn, change


def in_a_context():
    scale, change = hidden()

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(x, _scale):
            return x.view_as(x)

        @staticmethod
        def setup_context(context, inputs, output):
            context.scale = inputs[1]
            context.save_for_backward(output)

        @staticmethod
        def backward(context, gradient):
            (output,) = context.saved_tensors
            return gradient * context.scale + 0 * output, None

    apply = Scaled.apply
    return lambda m, x: apply(m(x), scale()), change


def as_a_choice_of_tensors():
    scale, change = hidden()
    return lambda m, x: [y := m(x), y + y][int(scale()) - 1], change


def as_a_mode():
    scale, change = hidden()

    def loss_fn(m, x):
        with torch.set_grad_enabled(scale() == 2):
            more = m(x)
        return m(x) + more

    return loss_fn, change


CASES = [
    *(by_closure, by_global, by_a_helper, behind_a_decorator, in_a_custom_backward),
    *(by_a_scheduler, in_slots, in_a_user_dict, in_a_class, in_a_default, in_an_array),
    *(by_a_method, far_down, in_a_long_list, in_an_array_that_is_replaced, in_the_environment),
    *(in_a_tensor_that_is_replaced, in_a_librarys_globals, in_a_file, by_the_clock),
    *(in_a_thread_local, in_a_tensors_hook, in_a_hook_that_did_nothing, in_a_context),
    *(as_a_choice_of_tensors, as_a_mode),
]
KEPT = []


@pytest.fixture(autouse=True)
def _reset():
    yield
    os.environ.pop("SCALE", None)
    vars(logging).pop("SCALE", None)
    while KEPT:
        KEPT.pop().close()


@pytest.mark.parametrize("case", CASES)
def test_a_number_that_changes_between_steps_is_followed(case):
    (loss_fn, change), model = case(), nn.Linear(1, 1)
    step = snugfit.TrainStep(model, loss_fn=loss_fn)
    step(torch.ones(1))
    step(torch.ones(1))
    change()
    step(torch.ones(1))
    assert model.bias.grad == 1 + 1 + 2


def patch_a_method(model, scale, monkeypatch):
    forward = type(model.model.norm).forward
    monkeypatch.setattr(type(model.model.norm), "forward", lambda m, x: forward(m, x) * scale())


def register_attention(model, scale, monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    sdpa = functions["sdpa"]
    monkeypatch.setitem(functions, "sdpa", lambda m, q, *a, **k: sdpa(m, q * scale(), *a, **k))


def add_a_hook(model, scale, _monkeypatch):
    layer = model.model.layers[0].mlp
    layer.register_forward_hook(lambda _m, _args, y: None if scale() == 1 else y * 50)


@pytest.mark.parametrize("change", [patch_a_method, register_attention, add_a_hook])
@pytest.mark.parametrize("loss_fn", [None, lambda m, batch: m(**batch).loss])
def test_the_users_code_inside_a_librarys_model_is_followed(change, loss_fn, monkeypatch):
    model, (scale, double) = tiny_decoder(), hidden()
    change(model, scale, monkeypatch)
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(100, (2, 8)))
    step, losses = snugfit.TrainStep(model, loss_fn=loss_fn, exact=True), []
    for _ in range(2):
        losses += [step(batch), step(batch)]
        assert losses[-1] == losses[-2] == model(**batch).loss
        double()
    assert losses[0] != losses[-1]


def test_a_librarys_model_needs_no_shadow_run_or_is_one_call_of_it():
    def calls_of(loss_fn):
        step = snugfit.TrainStep(model, loss_fn=loss_fn)
        log = step._runner.compiler.trace_of(batch).calls
        return log and [call.callee for call in log.calls if not isinstance(call.callee, Event)]

    model = peft.get_peft_model(tiny_decoder(), peft.LoraConfig())
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(100, (2, 8)))
    assert calls_of(None) is None
    assert calls_of(lambda m, batch: m(**batch).loss) == [model]


def test_a_setting_that_lasts_only_for_one_call_is_followed():
    model, (scale, double) = nn.Sequential(nn.Linear(4, 4), nn.Softplus()), hidden()

    def loss_fn(m, x):
        m[1].beta = scale()
        try:
            return m(x).sum()
        finally:
            m[1].beta = 1.0

    step, x = snugfit.TrainStep(model, loss_fn=loss_fn, exact=True), torch.randn(4)
    step(x)
    double()
    assert step(x) == loss_fn(model, x)


USES = {
    "product": lambda y, w: (w * y).square().mean() + y.mean() * w,
    "sum": lambda y, w: ((y + w) * (w - y)).mean() - w,
    "quotient": lambda y, w: (y / (w + 1) + w / (y.exp() + 1)).mean() / (w + 2),
    "in place": lambda y, w: y.clone().mul_(w).add_(w).square().mean(),
    "comparison": lambda y, w: (y * (y > w)).mean(),
    "whole numbers": lambda y, w: (y * (torch.arange(16) * int(w * 10) / 7)).mean(),
    "one number": lambda y, w: (w - (y[0, 0] + w)) * w,
    "data": lambda y, w: (y * torch.tensor(w) + torch.full((16,), w)).mean(),
    "bounds": lambda y, w: (y.clamp(-1, w) + y.clamp(min=-w)).square().mean(),
    "filling": lambda y, w: (y.masked_fill(y < 0, w) * torch.where(y > 1, y, w)).mean(),
    "full": lambda y, w: (y * torch.full_like(y, w) + y.new_full((16,), w)).square().mean(),
    "new tensor": lambda y, w: (y[:, :2] * y.new_tensor([w, 1 - w])).mean(),
    "dropout": lambda y, w: F.dropout(y.T, min(w * 1.5, 1)).square().mean() + y.mean(),
    "array": lambda y, w: (y * torch.as_tensor(np.full(16, w, "float32"))).mean(),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_schedule_gives_eagers_bits_with_one_more_plan(name, dtype, plans):
    weight = ContextVar("weight")

    def batches():
        for number, batch in enumerate(noise(8, 16, count=6)):
            weight.set(number / 7 or 0)
            yield batch

    class Batches(list):
        __iter__ = staticmethod(batches)

    assert_like_eager(
        blocks(2),
        Batches(noise(8, 16)),
        lambda m, x: USES[name](m[1].up(m(x))[:, :16], weight.get()),
        optimizer=adamw,
        context=partial(torch.autocast, "cpu", dtype, enabled=dtype is not None),
    )
    assert len(plans) <= (3 if name in ("data", "full") else 2)


ROUNDED_USES = {
    "power": lambda y, w: (y.sigmoid() ** (1 + w)).mean(),
    "interpolation": lambda y, w: y.lerp(y.square(), w).mean(),
    "alpha": lambda y, w: y.add(y.square(), alpha=w).mean(),
    "smoothing": lambda y, w: F.cross_entropy(y, torch.arange(8), label_smoothing=w),
}


@pytest.mark.parametrize("name", ROUNDED_USES)
def test_a_schedule_gives_eagers_results_with_one_more_plan(name, plans):
    batches = [(x, number / 7) for number, x in enumerate(noise(8, 16, count=6))]

    def loss_fn(m, batch):
        return ROUNDED_USES[name](m(batch[0]), batch[1])

    assert_like_eager(blocks(2), batches, loss_fn, exact=False, tolerance=1e-5)
    assert len(plans) == 2


def test_a_share_that_leaves_its_range_raises_eagers_error():
    step = snugfit.TrainStep(blocks(1), loss_fn=lambda m, b: F.dropout(m(b[0]), b[1]).sum())
    for share in (0.1, 0.2):
        step((torch.ones(2, 16), share))
    with pytest.raises(snugfit.SnugfitError, match="between 0 and 1"):
        step((torch.ones(2, 16), 1.5))


def scale_adapters(model, number):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"] = 1 + number / 3


def drop_more(model, number):
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.1 + number / 20


def freeze_in_turn(model, number):
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" + "AB"[number % 2] in name)


@pytest.mark.parametrize(
    "change", [scale_adapters, drop_more, freeze_in_turn, lambda m, n: m.train(bool(n % 2))]
)
@pytest.mark.parametrize("loss_fn", [None, lambda m, batch: m(**batch).loss])
def test_a_librarys_model_that_changes_at_each_step_soon_needs_no_new_plans(change, loss_fn, plans):
    config = peft.LoraConfig(lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(tiny_decoder(), config).train()
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(100, (2, 8)))
    step = snugfit.TrainStep(model, loss_fn=loss_fn, exact=True)
    for number in range(9):
        change(model, number)
        torch.manual_seed(number)
        expected = model(**batch).loss
        torch.manual_seed(number)
        assert step(batch) == expected
    assert len(plans) <= 4


def test_a_number_in_the_extras_is_each_steps_own(plans):
    options = SimpleNamespace(stage=0)
    step = snugfit.TrainStep(blocks(1), loss_fn=lambda m, x: (squared(m, x), [options.stage]))
    for options.stage in range(3):
        step(torch.ones(2, 16))
        assert step.extras == [options.stage]
    assert len(plans) == 1


def test_a_number_that_no_graph_can_take_is_followed_and_named():
    model, options = nn.Linear(4, 9), SimpleNamespace(smoothing=0)
    x, labels = torch.randn(3, 4), torch.arange(3)

    def loss_fn(m, x):
        return F.cross_entropy(m(x), labels, label_smoothing=options.smoothing)

    step, found, expected = snugfit.TrainStep(model, loss_fn=loss_fn, exact=True), [], []
    with pytest.warns(snugfit.SnugfitWarning, match=r"options\.smoothing keeps changing"):  # noqa: PT031
        for options.smoothing in (0, 0.1, 0.2, 0.3):
            found.append(step(x))
            expected.append(loss_fn(model, x))
    assert found == expected


def test_a_replaced_tensor_that_the_step_writes_to_is_not_copied():
    model = Function(lambda m, x: m.a(x) + m.total.view(1).add_(1), a=nn.Linear(1, 1))
    step = snugfit.TrainStep(model, loss_fn=squared)
    for start in (0.0, 5.0):
        model.total = torch.tensor(start)
        step(torch.ones(1))
        assert model.total == start + 1


def test_micro_batches_end_when_the_examples_begin_to_interact():
    model, (scale, double) = blocks(2, 64).eval(), hidden()
    reference, x = copy.deepcopy(model), torch.randn(256, 64)

    def loss_fn(m, x):
        y = m(x)
        return y.square().mean() if scale() == 1 else (y @ y.T).softmax(0).square().sum()

    def split(x, count):
        return [(part, len(part) / len(x)) for part in x.chunk(count)]

    step = snugfit.TrainStep(model, loss_fn=loss_fn, config=SMALLEST, split=split)
    step(x)
    assert step.plan(x).micro_batches > 1
    double()
    assert_same({"loss": step(x)}, {"loss": loss_fn(reference, x)}, 1e-5)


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


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor, _anything):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None, None


def with_lent_weights(m, x, w):
    lent = {name: weight * w for name, weight in m.named_parameters()}
    return torch.func.functional_call(m, lent, x)


CALLS = {
    "a custom function": lambda m, x, w: Scaling.apply(m(x), -w, lambda: w),
    "vmap": lambda m, x, w: torch.vmap(lambda row: row.dot(row.sin()) * w)(m(x)),
    "lent weights": with_lent_weights,
    "a variable": lambda m, x, w: m(torch.autograd.Variable(x)) * w,
}


@pytest.mark.parametrize("name", CALLS)
def test_other_ways_into_pytorch_are_planned_once(name, plans):
    def loss_fn(m, batch):
        return CALLS[name](m, *batch).square().mean()

    batches = [(x, 1 + number / 7) for number, x in enumerate(noise(3, 4, count=5))]
    assert_like_eager(nn.Sequential(nn.Linear(4, 4)), batches, loss_fn, optimizer=adamw)
    assert len(plans) == 2
