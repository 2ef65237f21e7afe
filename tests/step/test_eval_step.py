import copy

import pytest
import torch
from oracle import SMALLEST, adamw, assert_same, poison_arena, squared
from stored import store
from tiny import blocks, language_model, next_word_loss, noise, word_batches
from tiny_hub import tiny_decoder
from torch import nn

import snugfit
from snugfit.weights.scratch import locate
from snugfit.weights.stored_weight import StoredWeight


def eagerly(model, fn, batch):
    with torch.no_grad():
        return fn(copy.deepcopy(model).eval(), batch)


@pytest.mark.parametrize("budget", [None, "min"])
def test_it_gives_eagers_bits_in_evaluation_mode_and_changes_nothing(budget):
    model = nn.Sequential(blocks(), nn.BatchNorm1d(16), nn.Dropout().eval())
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]

    def fn(model, batch):
        return {"scores": (scores := model(batch)), "best": scores.argmax(1), "input": batch}

    evaluate, batches = snugfit.EvalStep(model, budget=budget, fn=fn, exact=True), noise(8, 16)
    expected, random_state, found = (
        [eagerly(model, fn, b) for b in batches],
        torch.get_rng_state(),
        [],
    )
    for batch in batches:
        poison_arena()
        found.append(evaluate(batch))
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)
    assert_same(model.state_dict(), before)
    assert [m.training for m in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.grad is None for p in model.parameters())


def test_the_default_is_the_loss_and_its_head_is_tiled():
    model, ids = tiny_decoder(vocab_size=5000), torch.randint(5000, (4, 64))
    evaluate, batch = snugfit.EvalStep(model, config=SMALLEST), {"input_ids": ids, "labels": ids}
    expected = eagerly(model, lambda m, b: m(**b).loss, batch)
    assert evaluate(batch).item() == pytest.approx(expected.item(), rel=1e-6)
    assert evaluate.plan(batch).arena_bytes < 4 * 64 * 5000
    assert evaluate.peak_bytes > 2**27


@pytest.mark.parametrize("budget", [None, "min"])
def test_it_follows_training_and_neither_is_planned_again(budget):
    model, batches = language_model(2000, 64), word_batches(3, words=2000)
    step = snugfit.TrainStep(
        model, adamw(model.parameters()), budget=budget, loss_fn=next_word_loss
    )
    evaluate = snugfit.EvalStep(model, fn=next_word_loss, exact=True)
    evaluate(batches[0])
    plans = set()
    for batch in batches:
        step(batch)
        assert torch.equal(evaluate(batch), eagerly(model, next_word_loss, batch))
        assert bool(locate(model[0].weight)) == (budget == "min")
        plans |= {id(step.plan(batch)), id(evaluate.plan(batch))}
    assert len(plans) == 2
    assert evaluate._context.arena is step._runner.context.arena


def test_weights_in_files_stay_there_even_if_they_are_trainable(tmp_path):
    model, batch = blocks(), torch.ones(2, 16)
    expected = eagerly(model, squared, batch)
    store(model.parameters(), tmp_path)
    assert torch.equal(
        snugfit.EvalStep(model, budget="64GiB", fn=squared, exact=True)(batch), expected
    )
    assert all(isinstance(p, StoredWeight) and p.requires_grad for p in model.parameters())


def test_a_modules_own_train_method_is_called_on_the_way_back():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(2, 2), Merging(2, 2).eval())
    snugfit.EvalStep(model, fn=squared)(torch.ones(2))
    assert [layer.is_merged for layer in model] == [False, True]


def test_an_encoder_with_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    batch = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])

    def fn(model, batch):
        return model(batch[0], src_key_padding_mask=batch[1])

    found = snugfit.EvalStep(model, fn=fn)(batch)
    assert torch.allclose(found, fn(model.eval(), batch), atol=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_loss_that_is_not_finite_is_returned():
    assert snugfit.EvalStep(blocks(1), fn=squared)(torch.full((2, 16), torch.nan)).isnan()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": squared, "budget": "10MiB"}, "needs at least"),
        ({}, "With no fn the step calls"),
        ({"fn": lambda model, batch: None}, "at least one tensor"),
        ({"fn": "loss"}, "fn must be a function"),
    ],
)
def test_what_cannot_be_done_is_refused_and_the_mode_is_put_back(options, message):
    model = blocks(1)
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.EvalStep(model, **options)(torch.ones(2, 16))
    assert all(module.training for module in model.modules())
