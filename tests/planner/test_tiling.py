import pytest
import torch
from oracle import SMALLEST, assert_like_eager
from tiny import language_model, next_word_loss, word_batches
from torch.nn import functional as F

import snugfit
from snugfit.runtime.program import Program

CLASS_WEIGHTS = torch.linspace(0.5, 2, 200)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


TILED = {
    "plain": entropy,
    "sum": lambda x, y: entropy(x, y, reduction="sum") / 7,
    "weights for classes": lambda x, y: entropy(x, y, weight=CLASS_WEIGHTS),
    "weights for tokens": lambda x, y: (entropy(x, y, reduction="none") * y.flatten()).mean(),
    "smoothing": lambda x, y: entropy(x, y, label_smoothing=0.1),
    "another ignored label": lambda x, y: entropy(x, y.clamp(min=0), ignore_index=0),
    "scaled in place": lambda x, y: entropy(x.div_(3), y),
    "banned words": lambda x, y: entropy(x + CLASS_WEIGHTS.log(), y),
    "a scale for each token": lambda x, y: entropy(x * y[..., None].abs().log1p(), y),
    "with a penalty": lambda x, y: entropy(x, y) + x.square().sum(-1).mean() / 1000,
    "shifted": lambda x, y: entropy(x[..., :-1, :].contiguous(), y[:, 1:]),
    "shifted the other way": lambda x, y: entropy(x[:, 2:], y[:, :-2]),
}

# Their gradients depend on the finished loss.
TILED_TWICE = {
    "squared": lambda x, y: entropy(x, y) ** 2,
    "by sequence": lambda x, y: (
        entropy(x, y, reduction="none").view(len(y), -1).mean(1).logsumexp(0)
    ),
}

UNTILED = {
    "classes second": (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), "flatten them"),
    "centred over rows": (lambda x, y: entropy(x - x.mean(1, keepdim=True), y), "whole"),
    "every other token": (lambda x, y: entropy(x[:, ::2], y[:, ::2]), "whole"),
}


def planned(loss, batch_size=2, **model):
    def loss_fn(model, batch):
        return loss(model(batch["ids"]), batch["labels"])

    batches = word_batches(shape=(batch_size, 23))
    return assert_like_eager(
        language_model(depth=1, **model), batches, loss_fn, exact=False, tolerance=1e-5
    )


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("name", TILED | TILED_TWICE)
def test_a_tiled_loss_equals_the_whole(name, batch_size):
    plan = planned((TILED | TILED_TWICE)[name], batch_size)
    assert (plan.counts["tile"], plan.graph.notes) == (1 + (name in TILED_TWICE), ())


@pytest.mark.parametrize("width", [200, 46])
def test_a_hidden_width_equal_to_the_vocabulary_or_the_rows_is_not_taken_for_them(width):
    assert any(step.tiling for step in planned(entropy, width=width).steps)


@pytest.mark.parametrize("name", UNTILED)
def test_a_loss_that_cannot_be_tiled_is_still_right_and_the_plan_says_why(name):
    loss, reason = UNTILED[name]
    plan = planned(loss)
    assert plan.counts["tile"] == 0
    assert reason in str(plan)


def test_extras_may_use_the_logits_row_by_row_or_whole():
    model, (batch,) = language_model().eval(), word_batches(1)
    for summarise, tiled in ((lambda x: x.argmax(-1), True), (lambda x: x, False)):

        def loss_fn(model, batch, summarise=summarise):
            logits = model(batch["ids"])
            return entropy(logits, batch["labels"]), summarise(logits)

        step = snugfit.TrainStep(model, loss_fn=loss_fn, config=SMALLEST)
        step(batch)
        torch.testing.assert_close(step.extras, loss_fn(model, batch)[1])
        assert ("among the extras" not in str(step.plan(batch))) == tiled


def test_rows_with_no_label_are_not_computed(monkeypatch):
    config = snugfit.MemoryOptimizationConfig(max_memory_usage="min")
    step = snugfit.TrainStep(language_model(), loss_fn=next_word_loss, config=config)
    batch = {"ids": torch.ones(2, 24).long(), "labels": torch.full((2, 24), -100)}
    batch["labels"][1, 5] = 3
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    step(batch)
    assert step.plan(batch).counts["tile"] == 1
    assert len(runs) == 2  # the step, and one tile
