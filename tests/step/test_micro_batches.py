import copy

import pytest
import torch
from oracle import assert_same, gradients, squared
from tiny import Function, blocks, language_model, next_word_loss
from torch import nn
from torch.nn import functional as F

import snugfit


def by_labels(batch, count):
    rows = -(-len(batch["ids"]) // count)
    pairs = zip(batch["ids"].split(rows), batch["labels"].split(rows), strict=True)
    total = (batch["labels"] != -100).sum()
    return [({"ids": i, "labels": j}, (j != -100).sum() / total) for i, j in pairs]


def by_rows(batch, count):
    return [(micro_batch, len(micro_batch) / len(batch)) for micro_batch in batch.chunk(count)]


def labelled(*counts):
    labels = torch.randint(20, (len(counts), 64))
    labels[torch.arange(64) >= torch.tensor(counts)[:, None]] = -100
    return {"ids": torch.randint(20, labels.shape), "labels": labels}


def too_small_for(model, batch, loss_fn, share=0.99):
    """A limit that the whole batch cannot meet."""
    graph = snugfit.capture(model, batch, loss_fn)
    smallest = snugfit.MemoryOptimizationConfig(max_memory_usage="min")
    least_bytes = snugfit.MemoryOptimizer(smallest).optimize(graph).peak_bytes_after
    return snugfit.MemoryOptimizationConfig(max_memory_usage=int(least_bytes * share))


@pytest.mark.parametrize(
    ("counts", "share", "micro_batches"), [((1, 9, 0), 0.5, 3), ((1, 9, 0, 0, 4), 0.7, 2)]
)
def test_uneven_and_empty_micro_batches_give_the_whole_batchs_gradient(
    counts, share, micro_batches
):
    model, batch = language_model(20).eval(), labelled(*counts)
    reference, config = copy.deepcopy(model), too_small_for(model, batch, next_word_loss, share)
    step = snugfit.TrainStep(model, loss_fn=next_word_loss, config=config, split=by_labels)
    loss, expected = step(batch), next_word_loss(reference, batch)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same(gradients(model), gradients(reference), 1e-5)
    assert step.plan(batch).micro_batches == micro_batches
    assert f"into {micro_batches} micro-batches" in str(step.plan(batch))


def test_the_micro_batches_make_one_clipped_update_and_one_set_of_extras():
    def loss_fn(model, x):
        out = model(x)
        return out.pow(2).mean(), {"rows": out[:, 0], "mean": out.mean(), "count": (x > 0).sum()}

    model, batch = blocks().eval(), torch.randn(200, 16)
    reference, config = copy.deepcopy(model), too_small_for(model, batch, squared, 0.4)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (model, reference))
    step = snugfit.TrainStep(
        model, ours, loss_fn=loss_fn, clip_norm=0.1, config=config, split=by_rows
    )
    for _ in range(2):
        step(batch)
        loss, extras = loss_fn(reference, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        theirs.step()
        theirs.zero_grad()
    assert step.plan(batch).micro_batches == 4
    assert_same(model.state_dict(), reference.state_dict(), 1e-6)
    torch.testing.assert_close(step.extras, extras)
    assert not any(p.grad is not None for p in model.parameters())


def test_a_batch_that_fits_is_never_split():
    step = snugfit.TrainStep(blocks(), loss_fn=squared, split=lambda *_: pytest.fail("split"))
    step(torch.ones(8, 16))
    assert step.plan(torch.ones(8, 16)).micro_batches == 1


def test_other_dropout_masks_are_reported_and_never_drawn_with_exact():
    model, batch = blocks(), torch.randn(200, 16)
    options = {"loss_fn": squared, "config": too_small_for(model, batch, squared), "split": by_rows}
    with pytest.raises(snugfit.BudgetError):
        snugfit.TrainStep(model, exact=True, **options)(batch)
    with pytest.warns(snugfit.SnugfitWarning, match="other dropout masks"):
        snugfit.TrainStep(model, **options)(batch)


def contrastive(model, x):
    out = model(x)
    return F.cross_entropy(out @ out.T, torch.arange(len(x)))


def attending(_, x):
    rows = x.view(1, 1, *x.shape)
    return F.scaled_dot_product_attention(rows, rows, rows)[0, 0]


@pytest.mark.parametrize(
    ("layer", "loss_fn", "reason"),
    [
        (nn.BatchNorm1d(16), squared, "statistics of the whole batch"),
        (nn.Identity(), contrastive, "compares the examples"),
        (Function(lambda m, x: x - x.mean(0) * 2), squared, "mean in 1 pools the examples"),
        (nn.Identity(), lambda m, x: squared(m, x - x.mean(0)), "each then depends"),
        (Function(lambda m, x: x - x.roll(1, 0)), squared, "roll in 1 compares"),
        (Function(attending), squared, "in 1 compares"),
        (Function(lambda m, x: x[1:] - x[:-1]), squared, "sub in 1 compares"),
        (Function(lambda m, x: x.log_softmax(0)), squared, "softmax in 1 compares"),
        (Function(lambda m, x: x + x[torch.randperm(len(x))]), squared, "at random"),
        (Function(lambda m, x: x + x[x.argmax(1)]), squared, "picks examples"),
        (Function(lambda m, x: x + x[torch.arange(len(x)) - 1]), squared, "picks examples"),
        (Function(lambda m, x: x + x.index_select(0, x.argmax(1))), squared, "picks examples"),
        (Function(lambda m, x: x.gather(0, x.argsort(1))), squared, "picks examples"),
        (Function(lambda m, x: x.index_add(0, x.argmax(1), x)), squared, "picks examples"),
        (nn.Identity(), lambda m, x: squared(m, x).sqrt(), "not a sum over them"),
        (nn.Identity(), lambda m, x: m(x).std(0).mean(), "not a sum over them"),
        (nn.Identity(), lambda m, x: (m(x) * x).sum() / m(x).sum(), "not a sum over them"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), squared, "would change"),
    ],
)
def test_examples_that_interact_are_never_split(layer, loss_fn, reason):
    model, batch = nn.Sequential(blocks(1).eval(), layer), torch.randn(200, 16)
    config = too_small_for(model, batch, loss_fn)
    with pytest.raises(snugfit.BudgetError, match=f"cannot be split, because .*{reason}"):
        snugfit.TrainStep(model, loss_fn=loss_fn, config=config, split=by_rows)(batch)


def test_a_model_that_was_split_in_evaluation_mode_is_judged_again_in_training():
    model, batch = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64)).eval(), torch.randn(200, 16)
    config = too_small_for(model, batch, squared)
    step = snugfit.TrainStep(model, loss_fn=squared, config=config, split=by_rows)
    assert step.plan(batch).micro_batches == 2
    model.train()
    with pytest.raises(snugfit.BudgetError, match="cannot be split"):
        step(batch)


def test_a_masked_mean_a_penalty_and_any_extras_do_not_stop_a_split():
    def loss_fn(model, batch):
        mask, out = batch["labels"] != -100, model(batch["ids"])
        losses = out.logsumexp(-1) * mask / mask.sum()
        return losses.sum() + 0.1 * model[0].weight.norm(), out.std().detach()

    model, batch = language_model(20).eval(), labelled(3, 5, 1, 2)
    config = too_small_for(model, batch, loss_fn)
    step = snugfit.TrainStep(model, loss_fn=loss_fn, config=config, split=by_labels)
    assert step(batch).item() == pytest.approx(loss_fn(model, batch)[0].item(), rel=1e-5)
    assert step.plan(batch).micro_batches == 2


def test_indices_within_an_example_do_not_stop_a_split():
    def loss_fn(model, x):
        out = model(x)
        return (out[torch.arange(len(x)), x.argmax(1)] + out.gather(1, x.argsort(1))[:, 0]).mean()

    model, batch = blocks(1).eval(), torch.randn(200, 16)
    config = too_small_for(model, batch, loss_fn)
    step = snugfit.TrainStep(model, loss_fn=loss_fn, config=config, split=by_rows)
    assert step(batch).item() == pytest.approx(loss_fn(model, batch).item(), rel=1e-5)
    assert step.plan(batch).micro_batches > 1


def test_norms_within_an_example_do_not_stop_a_split():
    norms = [nn.BatchNorm1d(8).eval(), nn.InstanceNorm1d(8), nn.GroupNorm(2, 8)]
    model, batch = nn.Sequential(nn.Conv1d(4, 8, 1), *norms), torch.randn(16, 4, 64)
    config = too_small_for(model, batch, squared)
    step = snugfit.TrainStep(model, loss_fn=squared, config=config, split=by_rows)
    assert step.plan(batch).micro_batches == 2


def test_the_minimum_that_a_refusal_names_is_that_of_the_smallest_micro_batches():
    model, batch = language_model(20).eval(), labelled(5, 5, 5, 5)

    def plan(limit):
        config = snugfit.MemoryOptimizationConfig(max_memory_usage=limit)
        return snugfit.TrainStep(
            model, loss_fn=next_word_loss, config=config, split=by_labels
        ).plan(batch)

    with pytest.raises(snugfit.BudgetError) as refusal:
        plan(64)
    assert plan(refusal.value.minimum_bytes).micro_batches == plan("min").micro_batches == 4


def test_a_micro_batch_that_is_not_finite_leaves_no_gradients():
    model, batch = blocks().eval(), torch.randn(200, 16)
    config, batch[-1] = too_small_for(model, batch, squared), torch.nan
    with pytest.raises(snugfit.NonFiniteError):
        snugfit.TrainStep(model, loss_fn=squared, config=config, split=by_rows)(batch)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda batch, n: batch.chunk(n), r"must give \(micro-batch, weight\) pairs"),
        (
            lambda batch, n: [(micro_batch, torch.nan) for micro_batch in batch.chunk(n)],
            "a finite number",
        ),
        (lambda batch, n: [(micro_batch, 0) for micro_batch in batch.chunk(n)], "has the weight 0"),
        ("rows", "split must be a function"),
    ],
)
def test_a_wrong_split_is_explained(split, message):
    model, batch = blocks().eval(), torch.randn(200, 16)
    config = too_small_for(model, batch, squared)
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.TrainStep(model, loss_fn=squared, config=config, split=split)(batch)
