import copy
import dataclasses
import multiprocessing
import os
import signal
from collections import namedtuple
from functools import partial

import pytest
import torch
from oracle import (
    SMALLEST,
    adamw,
    assert_like_eager,
    assert_same,
    gradients,
    optimizer_state,
    squared,
)
from tiny import Function, blocks, language_model, next_word_loss, noise, word_batches
from torch import nn, optim

import snugfit
from snugfit.eager import fallback
from snugfit.runtime.arena import shared_arena
from snugfit.runtime.optimizers.updater import Updater

KINDS = {name for name in optim.__all__ if isinstance(getattr(optim, name), type)}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "sgd, dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "sgd, nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "adam": partial(optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
    "adamw": partial(optim.AdamW, betas=(0.8, 0.9), eps=1e-6),
    "adamw, fused": partial(optim.AdamW, fused=True),
    "rmsprop": partial(optim.RMSprop, momentum=0.5),
    "adafactor": optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("exact", "clip_norm"), [(True, None), (True, 0.1), (False, 0.1)])
def test_updates_are_the_optimizers_own(name, exact, clip_norm):
    batches, optimizer = noise(8, 16, count=3), OPTIMIZERS[name]
    plan = assert_like_eager(
        blocks(2), batches, optimizer=optimizer, clip_norm=clip_norm, exact=exact
    )
    assert ("its ordinary step" in str(plan)) == (name == "rmsprop")


@pytest.mark.parametrize("name", sorted(KINDS - {"Optimizer", "LBFGS", "SparseAdam"}))
def test_every_optimizer_of_pytorch_is_followed(name):
    model = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Dropout(), nn.Linear(8, 4, bias=False))
    assert_like_eager(model, noise(8, 16, count=3), optimizer=getattr(optim, name))


@pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")
def test_sparse_gradients_reach_an_optimizer_that_needs_them():
    batches = [torch.randint(9, (4, 3)) for _ in range(3)]
    assert_like_eager(nn.Embedding(9, 4, sparse=True), batches, optimizer=optim.SparseAdam)


def test_an_optimizer_that_takes_a_closure_gets_one():
    model, batch = blocks(1), torch.randn(8, 16)
    twin = copy.deepcopy(model)
    ours, theirs = (optim.LBFGS(m.parameters(), max_iter=3) for m in (model, twin))
    step = snugfit.TrainStep(model, ours, loss_fn=squared, exact=True)

    def closure():
        theirs.zero_grad()
        (loss := squared(twin, batch)).backward()
        return loss

    for _ in range(2):
        with torch.random.fork_rng():
            loss = step(batch)
        assert loss == theirs.step(closure)
        assert_same(model.state_dict(), twin.state_dict())
    with pytest.raises(snugfit.SnugfitError, match="LBFGS takes the gradients afresh"):
        step(batch, update=False)


def test_two_steps_for_two_models_take_turns():
    first, second = Pair(blocks(2)), Pair(language_model(), loss_fn=next_word_loss)
    for batch, words in zip(noise(8, 16, count=3), word_batches(count=3), strict=True):
        first.take(batch, update=False)
        second.take(words)
        first.take(batch)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_optimizers_state_is_counted_before_it_exists(name):
    model, batch = blocks(2), torch.randn(8, 16)
    optimizer = OPTIMIZERS[name](model.parameters())
    step = snugfit.TrainStep(model, optimizer, loss_fn=squared)
    planned_bytes = dict(step.plan(batch, update=False).outside)["optimizer state"]
    step(batch)
    state = optimizer_state(optimizer)
    real_bytes = sum(state[number, name].nbytes for number, name in state if name != "step")
    assert planned_bytes == pytest.approx(real_bytes, rel=0.01)


class Pair:
    """One model under TrainStep and its twin in eager PyTorch."""

    def __init__(
        self, model, optimizer=lambda model: adamw(model.parameters()), loss_fn=squared, **options
    ):
        self.models = [model, copy.deepcopy(model)]
        self.optimizers = [optimizer(m) for m in self.models]
        self.loss_fn, self.clip_norm = loss_fn, options.get("clip_norm")
        self.step = snugfit.TrainStep(
            model, self.optimizers[0], loss_fn=loss_fn, exact=True, config=SMALLEST, **options
        )

    def take(self, batch, update=True, weight=1.0):
        with torch.random.fork_rng():
            loss = self.step(batch, update=update, weight=weight)
        expected = self.loss_fn(self.models[1], batch)
        (expected * weight).backward()
        if update:
            if self.clip_norm:
                nn.utils.clip_grad_norm_(self.models[1].parameters(), self.clip_norm)
            self.optimizers[1].step()
            self.optimizers[1].zero_grad()
        assert (loss, loss.requires_grad) == (expected, False)
        assert_same(*(model.state_dict() for model in self.models))
        assert_same(*map(gradients, self.models))


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], fallback.trace
    monkeypatch.setattr(fallback, "trace", lambda *a, **k: made.append(1) or trace(*a, **k))
    return made


def test_groups_and_schedulers_are_followed_without_a_new_trace(traces):
    def grouped(model):
        groups = [
            {"params": model[0].parameters(), "weight_decay": 0.5},
            {"params": model[1].parameters()},
        ]
        return optim.AdamW(groups)

    pair = Pair(blocks(2), grouped)
    schedulers = [
        optim.lr_scheduler.OneCycleLR(o, [0.01, 0.1], total_steps=9) for o in pair.optimizers
    ]
    for batch in noise(8, 16, count=4):
        pair.take(batch)
        for scheduler in schedulers:
            scheduler.step()
    assert len(traces) == 1


@pytest.mark.parametrize("name", ["adamw", "sgd, dampened", "rmsprop"])
def test_weighted_batches_accumulate_into_one_clipped_update(name, traces):
    pair = Pair(blocks(2), lambda model: OPTIMIZERS[name](model.parameters()), clip_norm=0.1)
    for weights in ([0.1, 0.7, 0.2], [1.0], [0.5, 0.5]):
        for number, weight in enumerate(weights, start=1):
            pair.take(torch.randn(8, 16), update=number == len(weights), weight=weight)
    assert len(traces) == 1


def test_each_shape_is_planned_once_and_all_share_one_arena(traces):
    pair, other = Pair(blocks(2)), Pair(blocks(1))
    for rows in (8, 20000, 8, 20000, 3):
        pair.take(torch.randn(rows, 16))
        other.take(torch.randn(4, 16))
    assert len(traces) == 4
    assert pair.step._runner.context.arena is other.step._runner.context.arena is shared_arena()


def load_weights(model, optimizer):
    model.load_state_dict({name: tensor * 0.5 for name, tensor in model.state_dict().items()})


def load_optimizer(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    state["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(state)


CHANGES = {
    "eval": lambda model, _: model.eval(),
    "dropout": lambda model, _: setattr(model[0].dropout, "p", 0.7),
    "freezing": lambda model, _: model[0].requires_grad_(False),
    "hook": lambda model, _: model[1].register_forward_hook(lambda m, a, out: out * 2),
    "replaced module": lambda model, _: setattr(model[1], "norm", nn.Tanh()),
    "replaced data": lambda model, _: setattr(model[0].up.bias, "data", torch.ones(64)),
    "double": lambda model, optimizer: (model.double(), optimizer.state.clear()),
    "loaded weights": load_weights,
    "loaded optimizer": load_optimizer,
    "hook on the optimizer": lambda model, optimizer: optimizer.register_step_pre_hook(
        lambda *_: model[0].up.weight.grad.zero_() is None or None
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_followed(name):
    pair = Pair(blocks(2), loss_fn=lambda m, x: squared(m, x.to(m[0].up.weight.dtype)))
    pair.take(torch.randn(8, 16))
    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        CHANGES[name](model, optimizer)
    pair.take(torch.randn(8, 16))


def test_a_number_or_a_text_in_the_batch_may_change_in_every_step(traces):
    pair = Pair(blocks(1), loss_fn=lambda m, b: squared(m, b["x"]) * b["scale"])
    for scale in range(1, 7):
        pair.take({"x": torch.randn(8, 16), "scale": scale, "file": f"{scale}.png"})
    assert len(traces) == 2


def test_a_text_in_the_batch_that_picks_a_branch_has_a_trace_for_each(traces):
    pair = Pair(blocks(2), loss_fn=lambda m, b: squared(m[b["task"] == "second"], b["x"]))
    for task in ("first", "second") * 4:
        pair.take({"x": torch.randn(8, 16), "task": task})
    assert len(traces) == 2


def test_a_batch_is_any_tree_and_its_tensors_may_be_slices(traces):
    Point = namedtuple("Point", "x shift")

    @dataclasses.dataclass
    class Batch:
        parts: dict

        def __post_init__(self):
            self.parts["a"].append(self.parts["a"][0])
            self.parts["a"][0] = self.parts["a"][0]._replace(shift=len(self.parts["a"]))

    data = torch.randn(40, 20)
    pair = Pair(
        blocks(1), loss_fn=lambda m, b: squared(m, b.parts["a"][0].x + b.parts["a"][0].shift)
    )
    for start in (0, 8, 31):
        pair.take(Batch({"a": [Point(data[start : start + 8, 2:18], 1.5)], "b": None}))
    assert len(traces) == 1


def test_extras_are_copies_that_outlast_the_next_step():
    def loss_fn(model, batch):
        output = model(batch)
        return output.square().mean(), {"output": output, "kind": "test"}

    model, (first, second) = blocks(1).eval(), noise(8, 16)
    step = snugfit.TrainStep(model, loss_fn=loss_fn, exact=True)
    step(first)
    kept = step.extras
    step(second)
    assert (kept["kind"], kept["output"].requires_grad) == ("test", False)
    assert torch.equal(kept["output"], model(first))


def test_a_parameter_outside_the_model_is_trained_and_one_outside_the_optimizer_is_noted():
    model, scale = nn.Linear(4, 1), nn.Parameter(torch.ones(()))
    optimizer, batch = optim.SGD([scale, model.weight], lr=1), torch.randn(3, 4)
    step = snugfit.TrainStep(model, optimizer, loss_fn=lambda m, x: squared(m, x) * scale)
    with pytest.warns(snugfit.SnugfitWarning, match="such as bias, are not in the optimizer"):
        loss = step(batch)
    assert scale == 1 - loss
    assert "such as bias, are not in the optimizer" in str(step.plan(batch))


@pytest.mark.parametrize("update", [True, False])
def test_a_loss_that_is_not_finite_changes_nothing_and_training_can_go_on(update):
    pair = Pair(nn.Sequential(blocks(2).eval(), nn.BatchNorm1d(16)))
    pair.take(torch.randn(8, 16), update=update)
    with pytest.raises(snugfit.NonFiniteError, match="loss is nan"):
        pair.step(torch.full((8, 16), torch.nan))
    pair.take(torch.randn(8, 16))


@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
def test_gradients_that_cannot_be_clipped_change_no_weight(name):
    model = Function(lambda m, x: (m.weight * x).sqrt(), weight=nn.Parameter(torch.ones(3)))
    step = snugfit.TrainStep(
        model, OPTIMIZERS[name](model.parameters()), loss_fn=squared, clip_norm=1
    )
    with pytest.raises(snugfit.NonFiniteError, match="norm is nan"):
        step(torch.zeros(3))
    assert (model.weight.tolist(), model.weight.grad) == ([1, 1, 1], None)


@pytest.mark.parametrize("field", ["ids", "labels"])
def test_an_index_out_of_range_is_explained(field):
    model, (batch,) = language_model(), word_batches(1)
    batch[field][0, 0] = 200
    with pytest.raises(snugfit.SnugfitError, match=r"failed in .*Nothing changed"):
        snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=next_word_loss)(batch)


def test_changing_an_input_that_another_shares_is_refused():
    step, x = (
        snugfit.TrainStep(blocks(1), loss_fn=lambda m, b: squared(m, b[0].mul_(2) + b[1])),
        torch.ones(2, 16),
    )
    with pytest.raises(snugfit.SnugfitError, match=r"changes batch\[0\] in place"):
        step((x, x))


def test_a_batch_that_is_a_weight_is_refused():
    model = nn.Linear(4, 4)
    with pytest.raises(snugfit.SnugfitError, match="shares its memory with a weight"):
        snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=squared)(model.weight.detach())


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    model, update = blocks(2), Updater.update
    optimizer = adamw(model.parameters())
    monkeypatch.setattr(
        Updater, "update", lambda *a: (os.kill(os.getpid(), signal.SIGINT), update(*a))
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        snugfit.TrainStep(model, optimizer, loss_fn=squared)(torch.randn(8, 16))
    signal.signal(signal.SIGINT, previous)
    assert len(optimizer.state) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": "1 gig"}, "unknown unit"),
        ({"clip_norm": 1.0}, "needs an optimizer"),
        ({"clip_norm": -1}, "above zero"),
        ({"optimizer": "adamw"}, "must be a torch.optim.Optimizer"),
        ({"config": {"tile": False}}, "must be a MemoryOptimizationConfig"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.TrainStep(nn.Linear(1, 1), **arguments)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_go_on_stepping():
    step, batch = snugfit.TrainStep(blocks(1).eval(), loss_fn=squared), torch.ones(2, 16)
    loss = step(batch)

    def go_on():
        torch.set_num_threads(1)
        assert step(batch) == loss

    child = multiprocessing.get_context("fork").Process(target=go_on)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_change_of_the_default_type_is_followed():
    def loss_fn(model, batch):
        return squared(model, batch) + torch.ones(1)

    step = snugfit.TrainStep(blocks(1), loss_fn=loss_fn)
    assert step(torch.ones(2, 16)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert step(torch.ones(2, 16, dtype=torch.float32)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
