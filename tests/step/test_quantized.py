"""Training through packed weights, against eager PyTorch on the unpacked ones."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from oracle import adamw, assert_like_eager, assert_same, gradients, squared
from tiny import Adapted, Function, language_model, next_word_loss, noise, word_batches
from torch import nn

import snugfit
from snugfit.graph import operations as ops
from snugfit.graph.values import Role, Tier
from snugfit.planner.passes import paging
from snugfit.weights.stored_weight import packed_of, replace_contents


def unpacked(model):
    twin = copy.deepcopy(model)
    for parameter in filter(packed_of, twin.parameters()):
        replace_contents(parameter, parameter.decoded())
    return twin


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("place", [None, "min"])
def test_a_step_gives_eagers_results(monkeypatch, exact, budget, place):
    monkeypatch.setattr(paging, "LARGEST_WHOLE_BYTES", 2000)
    monkeypatch.setattr(paging, "BLOCK_BYTES", 1500)
    model = language_model().requires_grad_(False)
    model[1][0].requires_grad_()
    snugfit.quantize(model, 3, group_size=12, budget=place)
    options = {"exact": exact, "budget": budget, "reference": unpacked(model), "optimizer": adamw}
    plan = assert_like_eager(model, word_batches(), next_word_loss, **options)
    assert bool(plan.graph.bytes_of(Role.FROZEN, Tier.FILE)) == bool(budget or place)
    names = {
        s.operation.name for s in plan.all_steps() if any(v.packing for v in s.operation.inputs())
    }
    assert names == {ops.READ_ROWS, *([ops.READ] if exact else [ops.STREAMED, ops.LOOP])}
    assert "Unpacks 5 quantized weights" in str(plan)


def test_convolutions_transposes_slices_and_autocast():
    def forward(m, x):
        hidden = m.turned(m.convolution(m.adapted(x)))
        return hidden @ m.experts[1] + hidden @ m.experts[2, :, 3:4] + m.experts.flatten()[30:54]

    model = Function(
        forward,
        adapted=Adapted(20, 20),
        convolution=nn.Conv1d(6, 6, 3, padding=1).requires_grad_(False),
        turned=transformers.Conv1D(12, 20).requires_grad_(False),
        experts=nn.Parameter(torch.randn(3, 12, 24), requires_grad=False),
    )
    assert len(snugfit.quantize(model).tensors) == 4
    for context in (torch.enable_grad, partial(torch.autocast, "cpu", torch.bfloat16)):
        assert_like_eager(model, noise(2, 6, 20), context=context, reference=unpacked(model))
        model.zero_grad()


def test_train_evaluate_and_train_again():
    model = nn.Sequential(Adapted(16, 32), nn.GELU(), Adapted(32, 16))
    snugfit.quantize(model)
    reference = unpacked(model)
    step, evaluate = snugfit.TrainStep(model, loss_fn=squared), snugfit.EvalStep(model, fn=squared)
    for batch in noise(8, 16):
        step(batch)
        squared(reference, batch).backward()
        assert_same(gradients(model), gradients(reference), 1e-5)
        assert torch.allclose(evaluate(batch), squared(reference, batch))
        with torch.inference_mode():
            assert torch.equal(model.eval()(batch), reference(batch))
        model.train()
        inputs = batch.clone().requires_grad_()
        found, expected = (
            torch.autograd.grad(squared(m, inputs), inputs) for m in (model, reference)
        )
        assert torch.equal(*found, *expected)
    assert packed_of(model[0].base.weight)


@pytest.mark.parametrize("make", [nn.Linear, transformers.Conv1D])
def test_a_weight_stays_packed_until_it_is_written(make):
    model, other = (make(32, 32).requires_grad_(False) for _ in range(2))
    snugfit.quantize(model), snugfit.quantize(other)
    model.load_state_dict(other.state_dict())
    assert packed_of(model.bfloat16().float().weight) is packed_of(other.weight)
    reference = unpacked(model.requires_grad_())
    assert_like_eager(model, noise(4, 32), optimizer=adamw, reference=reference)
    assert not packed_of(model.weight)


def test_peft_merges_an_update_far_below_a_step():
    model = nn.Sequential(nn.Linear(32, 32)).requires_grad_(False)
    snugfit.quantize(model)
    base = model[0].weight.clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], lora_alpha=8))
    nn.init.normal_(model[0].lora_B.default.weight, std=0.005)
    update = model[0].get_delta_weight("default")
    assert torch.equal(adapted.merge_and_unload()[0].weight, base + update)


def test_a_summary_shows_the_scales_apart():
    model = nn.Linear(64, 64, bias=False).requires_grad_(False)
    snugfit.quantize(model, 4)
    summary = snugfit.ModelSummary.from_module(model, torch.ones(1, 64))
    assert (summary.frozen_params, summary.actual_bytes, summary.scale_bytes) == (4096, 2048, 320)
    assert "Linear, 4 bits" in str(summary)
    assert "2048 B, as stored, and 320 B of scales" in str(summary)
