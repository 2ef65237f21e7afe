import copy

import pytest
import torch
import transformers
from oracle import adamw, assert_like_eager, assert_same, squared, trainable
from tiny import Adapted, Block, Function, noise
from torch import nn

import snugfit

AMPLE = snugfit.MemoryOptimizationConfig()


def reading(ending, **members):
    def forward(m, x):
        return ending(m, m.first(x).cumsum(1))

    return Function(forward, first=nn.Linear(8, 8), a=nn.Linear(8, 8), block=Block(8), **members)


def rows_of_products(plan, source):
    products = (
        s.operation for s in plan.steps if s.operation.kind in ("mm", "addmm", "product_sum")
    )
    return {side for op in products if source in op.source for v in op.inputs() for side in v.shape}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_classifier_runs_its_last_layer_on_one_token(attention):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        num_attention_heads=2, attn_implementation=attention,
    )  # fmt: skip
    batches = [
        {"input_ids": torch.randint(50, (3, length)), "labels": torch.randint(2, (3,))}
        for length in (7, 9, 12, 5, 10)
    ]
    model = transformers.BertForSequenceClassification(config).train()
    plan = assert_like_eager(model, batches, None, exact=False, tolerance=1e-5)
    assert rows_of_products(plan, "layer.1.output") == {3, 16, 24}
    assert max(rows_of_products(plan, "layer.0.output")) >= 30
    assert "on the one position that reaches the loss" in str(plan)


@pytest.mark.parametrize("position", [0, 2, -1])
@pytest.mark.parametrize("sequences", [1, 2, 3])
def test_any_position_is_followed_at_sizes_that_look_alike(position, sequences):
    model = reading(lambda m, x: m.a(m.block(x)[:, position]))
    plan = assert_like_eager(model, noise(sequences, 4, 8), exact=False, tolerance=1e-5)
    assert rows_of_products(plan, "block") == {sequences, 8, 32}


def test_the_last_position_is_followed_as_the_length_changes():
    model = reading(lambda m, x: m.a(m.block(x)[:, -1]))
    batches = [torch.randn(shape) for shape in [(2, 5, 8), (3, 7, 8), (2, 9, 8), (3, 3, 8)]]
    assert assert_like_eager(model, batches, exact=False, tolerance=1e-5).pruned


def changed_in_place(m, x):
    y = m.a(x)
    return m.block(y * 2).relu_()[:, 1] + y.mul_(2)[:, 1]


def also_read_whole(m, x):
    y = m.block(x)
    return m.a(y[:, 0]) + y.detach().mean(1)


@pytest.mark.parametrize(
    "ending",
    [
        changed_in_place,
        also_read_whole,
        lambda m, x: (y := m.block(x))[:, 0] * y[:, 1],
        lambda m, x: (y := m.block(x))[:, 0] + y.mean(1),
        lambda m, x: m.block(x.transpose(0, 1))[:, 1],
        lambda m, x: m.block(x).transpose(0, 1)[:, 1],
        lambda m, x: m.block(x)[:, 2, :4],
        lambda m, x: m.a(x).softmax(1)[:, 2] + m.a(x).softmax(2)[:, 2],
        lambda m, x: (m.a(x) + m.a(x).mean(1, keepdim=True) + m.a(x).sum(0))[:, 0],
        lambda m, x: (1 / (m.a(x).exp() + 1) / (m.a(x).abs() + 1))[:, 0],
        lambda m, x: nn.functional.layer_norm(m.a(x), x.shape[1:])[:, 3],
        lambda m, x: nn.functional.rms_norm(m.a(x), (8,), m.a.bias)[:, 3],
        lambda m, x: m.a(x.reshape(4, 2, 8)).view(x.shape).double().tanh()[:, 1],
        lambda m, x: (x.flatten(0, 1) @ m.a(x).flatten(0, 1).T).view(x.shape)[:, 1],
        lambda m, x: (x.flatten(0, 1).T @ m.a(x).flatten(0, 1)).view(x.shape)[:, 1],
        lambda m, x: m.adapted(x)[:, 0].T @ m.a(x)[:, 0],
    ],
)
def test_no_result_changes(ending):
    model = reading(ending, adapted=Adapted(8, 8))
    plan = assert_like_eager(model, noise(2, 4, 8), exact=False, tolerance=1e-5, config=AMPLE)
    assert "opaque_forward" not in {step.operation.kind for step in plan.steps}


def test_exact_steps_compute_every_position():
    assert not assert_like_eager(reading(lambda m, x: m.block(x)[:, 0]), noise(2, 4, 8)).pruned


def test_a_monitor_sees_every_position_and_changes_no_bit():
    model = reading(lambda m, x: m.a(m.block(x)[:, 0])).eval()
    monitored, (batch,) = copy.deepcopy(model), noise(3, 40, 8, count=1)
    variance = model.block(model.first(batch).cumsum(1)).var(correction=0).item()
    for each in (model, monitored):
        optimizer = adamw(trainable(each))
        monitor = snugfit.LayerMonitor(each, optimizer, ["block"]) if each is monitored else None
        snugfit.TrainStep(each, optimizer, loss_fn=squared, monitor=monitor)(batch)
    assert_same(dict(model.named_parameters()), dict(monitored.named_parameters()))
    assert monitor.statistics()["block"].activation_variance == pytest.approx(variance, rel=1e-5)
