"""Counters, logs and Python's random numbers act once in each step, and the step stays planned."""

import copy
import queue
import random

import numpy as np
import peft
import pytest
import torch
import torchmetrics
import transformers
from oracle import adamw, assert_like_eager, assert_same, squared
from tiny import Block, Function, blocks, language_model, next_word_loss, noise, word_batches
from tiny_hub import tiny_decoder
from torch import nn
from torch.nn import functional as F

import snugfit


def warm_up(m, x):
    m.steps += 1
    return m.a(x) * min(m.steps / 4, 1)


def keep_an_average(m, x):
    y = m.a(x)
    m.average = 0.9 * m.average + 0.1 * y.detach().mean(0)
    return y - m.average


def keep_tensors(m, x):
    m.log.append((y := m.a(x)).detach().norm())
    return y


def log_numbers(m, x):
    y = m.a(x)
    m.log += [y.mean().item(), f"{y.std():.4f}", int(y.argmax()), y[0, :2].tolist()]
    m.log += [repr(y.detach()[0]), y.detach().numpy().sum()]
    return y


def log_now_and_then(m, x):
    m.steps += 1
    y = m.a(x)
    if m.steps == 4:
        m.log.append(y.sum().item())
    return y


def scale_by_values(m, x):
    y = m.n(F.dropout(m.a(x)))
    scale = y.abs().max().item() / 7
    return y + ((y / scale).round() * scale - y).detach()


def mix(m, x):
    share, order = np.random.beta(1, 1), torch.from_numpy(np.random.permutation(len(x)))
    return m.a(share * x + (1 - share) * x[order]) * random.random()


def make_a_table(m, x):
    if m.steps < len(x):
        m.steps, m.table = len(x), torch.arange(len(x)).sin()[:, None]
    return m.a(x) * m.table


FORWARDS = [
    *(warm_up, keep_an_average, keep_tensors, log_numbers, log_now_and_then, scale_by_values, mix),
    make_a_table,
]


def part(forward):
    members = {"a": nn.Linear(4, 4), "n": nn.BatchNorm1d(4), "average": torch.zeros(4)}
    return Function(forward, steps=0, log=[], **members)


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("optimizer", [None, adamw])
def test_a_side_effect_is_eagers_and_the_step_is_planned(forward, optimizer, plans):
    model = nn.Sequential(Block(4), part(forward), Block(4))
    reference = copy.deepcopy(model)
    assert_like_eager(model, noise(3, 4, count=9), optimizer=optimizer, reference=reference)
    assert (model[1].steps, model[1].log) == (reference[1].steps, reference[1].log)
    assert all(type(found) is type(reference[1].log[i]) for i, found in enumerate(model[1].log))
    assert len(plans) <= 3


@pytest.mark.parametrize("forward", [warm_up, keep_an_average, keep_tensors, log_numbers])
def test_batches_of_many_shapes_still_share_a_trace(forward):
    model, batches = part(forward), [torch.randn(rows, 4) for rows in (3, 4, 5, 6, 7, 8, 7, 5)]
    reference = copy.deepcopy(model)
    plan = assert_like_eager(model, batches, optimizer=adamw, reference=reference)
    assert (model.steps, model.log) == (reference.steps, reference.log)
    assert "runs smaller ones" in str(plan)


@pytest.mark.parametrize("forward", FORWARDS)
def test_planning_has_no_side_effect(forward):
    model, x = part(forward), torch.randn(3, 4)
    step = snugfit.TrainStep(model, loss_fn=squared)
    for _ in range(2):
        before = copy.deepcopy(model.state_dict()) | {"random": torch.get_rng_state()}
        python = (model.steps, len(model.log), random.getstate(), np.random.get_state()[2])
        step.plan(x)
        assert_same(model.state_dict() | {"random": torch.get_rng_state()}, before)
        assert python == (model.steps, len(model.log), random.getstate(), np.random.get_state()[2])
        step(x)


def test_a_step_that_needs_no_trace_prints_once(capsys):
    def loss_fn(m, x):
        print("loss", (loss := squared(m, x)).item())
        return loss

    model = blocks(2)
    step = snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=loss_fn, exact=True)
    first = step(torch.randn(3, 16)).item()
    assert set(capsys.readouterr().out.splitlines()) == {f"loss {first}"}
    losses = [step(x).item() for x in noise(3, 16, count=3)]
    assert capsys.readouterr().out.splitlines() == [f"loss {loss}" for loss in losses]


def test_logging_the_loss_leaves_the_head_tiled():
    def loss_fn(m, batch):
        history.append((loss := next_word_loss(m, batch)).item())
        return loss

    history = []
    plan = assert_like_eager(language_model(), word_batches(), loss_fn, exact=False)
    assert "rows at a time" in str(plan)
    assert history[1::2] == pytest.approx(history[::2], rel=1e-5)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_librarys_model_may_be_logged_and_hooked(is_adapted):
    def loss_fn(m, batch):
        loss = m(**batch).loss + m.features["mlp"].square().mean()
        m.features["losses"].append(loss.item())
        return loss

    def made():
        torch.manual_seed(0)
        model, features = tiny_decoder(), {"losses": []}
        model.model.layers[0].mlp.register_forward_hook(
            lambda *given: features.update(mlp=given[2])
        )
        model = peft.get_peft_model(model, peft.LoraConfig()) if is_adapted else model
        model.features = features
        return model

    model, reference = made(), made()
    batches = [dict.fromkeys(["input_ids", "labels"], x) for x in torch.randint(99, (3, 2, 8))]
    assert_like_eager(model, batches, loss_fn, optimizer=adamw, reference=reference)
    assert model.features["losses"] == reference.features["losses"]
    assert model.features["mlp"].equal(reference.features["mlp"])


@pytest.mark.parametrize(
    "metric",
    [
        lambda: torchmetrics.Accuracy("multiclass", num_classes=5),
        lambda: torchmetrics.F1Score("multiclass", num_classes=5, average="macro"),
    ],
)
def test_torchmetrics_count_each_batch_once(metric, plans):
    def loss_fn(m, batch):
        m.seen.append(m.metric(logits := m(batch[0]), batch[1]))
        return F.cross_entropy(logits, batch[1])

    model = Function(lambda m, x: m.a(x), a=nn.Linear(4, 5), metric=metric(), seen=[])
    reference = copy.deepcopy(model)
    batches = [(torch.randn(6, 4), torch.randint(5, (6,))) for _ in range(20)]
    assert_like_eager(model, batches, loss_fn, optimizer=adamw, reference=reference)
    assert (model.seen, model.metric.compute()) == (reference.seen, reference.metric.compute())
    assert len(plans) <= 8


def test_a_loss_that_is_not_finite_leaves_no_stand_in():
    model = part(keep_tensors)
    step = snugfit.TrainStep(model, loss_fn=squared)
    step(torch.randn(3, 4))
    with pytest.raises(snugfit.NonFiniteError):
        step(torch.full((3, 4), torch.nan))
    assert [type(kept) for kept in model.log] == [torch.Tensor]


def test_a_tensor_that_is_stored_out_of_sight_makes_the_step_eager():
    def loss_fn(m, x):
        losses.put((loss := squared(m, x)).detach())
        return loss

    losses, x = queue.SimpleQueue(), torch.randn(3, 16)
    step = snugfit.TrainStep(blocks(1).eval(), loss_fn=loss_fn)
    with pytest.warns(snugfit.SnugfitWarning, match="stores a tensor where snugfit cannot see it"):  # noqa: PT031
        step(x)
        loss = step(x)
    assert [losses.get() for _ in range(losses.qsize())][-1] == loss


def test_a_batch_with_side_effects_is_not_split():
    model = nn.Sequential(blocks(2, 64), nn.Linear(64, 4), part(warm_up)).eval()
    step = snugfit.TrainStep(
        model,
        loss_fn=squared,
        config=snugfit.MemoryOptimizationConfig(max_memory_usage="64KiB"),
        split=lambda x, n: [(piece, len(piece) / len(x)) for piece in x.chunk(n)],
    )
    with pytest.raises(snugfit.BudgetError, match="would change Python's state"):
        step(torch.randn(512, 64))
    assert model[2].steps == 0


def test_an_adapter_may_be_switched_off_for_a_reference():
    def loss_fn(m, batch):
        with torch.no_grad(), m.disable_adapter():
            reference = m(**batch).logits
        return (m(**batch).logits - reference).square().mean()

    model = peft.get_peft_model(tiny_decoder(), peft.LoraConfig(init_lora_weights=False))
    batches = [{"input_ids": ids} for ids in torch.randint(99, (3, 2, 8))]
    assert_like_eager(model, batches, loss_fn, optimizer=adamw)


def test_a_weight_may_be_read_before_anything_else():
    def forward(m, x):
        m.log += [m.scale.item(), m.scale.detach().numpy().copy()]
        return x * m.scale

    model = Function(forward, scale=nn.Parameter(torch.tensor(3.0)), log=[])
    reference = copy.deepcopy(model)
    assert_like_eager(model, noise(3, count=3), optimizer=adamw, reference=reference)
    assert model.log == reference.log


def test_a_cached_prefix_follows_a_schedule_in_a_step_that_reads():
    def loss_fn(m, x):
        log.append((loss := squared(m, x * len(log))).item())
        return loss

    model, x, log = blocks(12, 512).eval(), torch.randn(2, 64, 512), [None]
    model[:11].requires_grad_(False)
    step = snugfit.TrainStep(model, loss_fn=loss_fn, cache_prefix=True, exact=True)
    for scale in range(1, 6):
        assert step(x) == squared(model, x * scale)
    assert "Caches on disk" in str(step.plan(x))


def test_a_model_that_settles_on_its_first_call_is_planned_from_that_call():
    def loss_fn(m, batch):
        history.append((loss := m(**batch).loss).item())
        return loss

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
    model, history = (
        transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)),
        [],
    )
    batch = {"input_ids": torch.randint(99, (2, 8)), "labels": torch.arange(2)}
    step = snugfit.TrainStep(model, loss_fn=loss_fn)
    assert "eagerly" not in str(step.plan(batch))
    assert [step(batch).item() for _ in range(2)] == history


@pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")
def test_stored_views_of_one_tensor_still_share_their_memory():
    model, kept = torch.nn.Linear(4, 4), {}

    def loss_fn(m, x):
        kept["all"] = (y := m(x)).detach()
        kept["first"] = kept["all"][0]
        return y.sum()

    snugfit.TrainStep(model, loss_fn=loss_fn)(torch.ones(3, 4))
    kept["all"].zero_()
    assert not kept["first"].any()
