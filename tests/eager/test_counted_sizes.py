"""A size that depends on the batch's values is counted before the step, which is planned."""

import pytest
import torch
from oracle import adamw, assert_like_eager
from tiny import Function
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.graph import operations as ops


def labelled(m, hidden, labels):
    keep = labels != -100
    return F.cross_entropy(m.head(hidden[keep]), labels[keep])


def by_places(m, hidden, labels):
    rows, columns = torch.where(labels > 3)
    return m.head(hidden[rows, columns]).square().sum() / (1 + rows.shape[0])


def by_selection(m, hidden, labels):
    return m.head(hidden).masked_select(labels[..., None] > 3).sin().sum()


def by_columns(m, hidden, labels):
    return m.head(hidden[:, labels[0] > 3]).sin().sum()


def by_classes(m, hidden, labels):
    classes, counts = labels.clamp(min=0).unique(return_counts=True)
    return (m.head(hidden)[..., classes] / counts).sin().sum()


def by_repeats(m, hidden, labels):
    repeated = hidden[:, 0].repeat_interleave((labels > 3).sum(1), dim=0)
    return m.head(repeated).sin().sum() / torch.bincount(labels.clamp(min=0).flatten()).max()


def by_assignment(m, hidden, labels):
    keep, merged = labels > 3, hidden.clone()
    merged[keep] = m.body(hidden[keep])
    return m.head(merged).sin().sum()


LOSSES = [by_assignment, labelled, by_places, by_selection, by_columns, by_classes, by_repeats]


def model():
    members = {"table": nn.Embedding(20, 8), "body": nn.Linear(8, 8), "head": nn.Linear(8, 12)}
    return Function(lambda m, ids: m.body(m.table(ids)).tanh(), **members)


def batch(length, labelled_count):
    labels = torch.randint(12, (3, length))
    labels.view(-1)[labelled_count:] = -100
    return torch.randint(20, (3, length)), labels


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("lengths", [[9] * 8, [9, 7, 12, 5, 11, 6, 12, 8]])
def test_the_results_are_eagers_bit_for_bit(loss, lengths):
    batches = [*map(batch, lengths, (9, 14, 5, 11, 1, 15, 7, 9))]
    plan = assert_like_eager(
        model(), batches, lambda m, b: loss(m, m(b[0]), b[1]), optimizer=adamw, config=None
    )
    assert ops.COUNT in {step.operation.name for step in plan.steps}


def test_many_counts_share_a_few_plans_with_the_head_tiled(plans):
    batches = [batch(40, count) for count in range(120, 60, -2)]
    plan = assert_like_eager(model(), batches, lambda m, b: labelled(m, m(b[0]), b[1]), exact=False)
    assert len(plans) <= 4
    assert "rows at a time" in str(plan)


def test_a_mask_that_nearly_always_keeps_all_is_assumed_to():
    def loss_fn(m, ids):
        scores = m(ids).sum((1, 2)) / ids[:, 0]
        return scores[scores.isfinite()].clamp(-9, 9).mean() + m.head.bias.sum()

    network, ids = model(), torch.randint(1, 20, (3, 5))
    step = snugfit.TrainStep(network, loss_fn=loss_fn, exact=True)
    assert step(ids) == loss_fn(network, ids)
    ids[1, 0] = 0
    with pytest.warns(snugfit.SnugfitWarning, match="a shape depends on a tensor's values"):
        assert step(ids) == loss_fn(network, ids)
