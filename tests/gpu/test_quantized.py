import pytest
import torch
from oracle import adamw, assert_like_eager
from tiny import Adapted, noise
from torch import nn

import snugfit


def frozen_layers():
    return nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 8)).requires_grad_(False)


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_a_tensor_on_a_gpu_gets_the_same_codes_and_stays_there(bits):
    tensor, options = torch.randn(7, 50), {"symmetric": False, "group_size": 16}
    expected = snugfit.quantize_tensor(tensor, bits, **options)
    found = snugfit.quantize_tensor(tensor.cuda(), bits, **options)
    assert found.dequantize().is_cuda
    assert torch.equal(found.codes().cpu(), expected.codes())
    assert torch.equal(found.dequantize().cpu(), expected.dequantize())


def test_a_quantized_model_moves_to_a_gpu_and_stays_packed():
    model, inputs = frozen_layers(), torch.randn(4, 64)
    snugfit.quantize(model, 4)
    weight, expected = model[0].weight.clone(), model(inputs)
    nbytes = snugfit.ModelSummary.from_module(model).actual_bytes
    model.cuda()
    assert snugfit.ModelSummary.from_module(model).actual_bytes == nbytes
    assert torch.equal(model[0].weight.cpu(), weight)
    torch.testing.assert_close(model(inputs.cuda()).cpu(), expected)


def test_a_model_on_a_gpu_is_refused_by_name():
    with pytest.raises(snugfit.SnugfitError, match=r"0\.weight is on cuda:0"):
        snugfit.quantize(frozen_layers().cuda(), 4)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_quantized_model_trains_as_in_eager_pytorch(budget):
    model = nn.Sequential(Adapted(64, 96), nn.GELU(), Adapted(96, 8))
    snugfit.quantize(model, 4)
    batches = [batch.cuda() for batch in noise(4, 64)]
    plan = assert_like_eager(model.cuda(), batches, optimizer=adamw, budget=budget)
    assert "Unpacks 2 quantized weights" in str(plan)
    assert bool(plan.pinned_bytes) == bool(budget)
