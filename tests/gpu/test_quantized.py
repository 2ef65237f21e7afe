import pytest
import torch
from oracle import adamw, assert_like_eager
from tiny import Adapted, noise
from torch import nn

import snugfit
from snugfit.devices import cuda_unpack
from snugfit.graph.quantized_layout import Packing
from snugfit.weights.storage import PackedBytes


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_the_gpus_own_kernel_unpacks_the_same_bits(bits, dtype):
    for columns, group_size, symmetric in ((1280, 32, False), (192, 192, True), (1031, 20, False)):
        packing = Packing(bits, columns, group_size, symmetric)
        records = torch.randint(256, (5, packing.row_bytes), dtype=torch.uint8)
        records[:, -1] = torch.tensor([16, 90, 100, 110, 118])
        expected = torch.empty(5, columns, dtype=dtype)
        PackedBytes.matrix(records, packing).read_into(expected)
        found = torch.empty(5, columns, dtype=dtype, device="cuda")
        assert cuda_unpack.try_unpacking(records.cuda(), packing, found)
        assert torch.equal(found.cpu(), expected)


def test_without_nvrtc_pytorch_unpacks_and_the_plan_says_so(monkeypatch):
    def missing(*_):
        raise OSError("Could not find any NVRTC library")

    monkeypatch.setattr(torch.cuda, "_compile_kernel", missing)
    monkeypatch.setattr(cuda_unpack, "_failures", [])
    monkeypatch.setattr(cuda_unpack, "_kernel", cuda_unpack._kernel.__wrapped__)
    model = nn.Sequential(Adapted(64, 96), nn.GELU(), Adapted(96, 8))
    snugfit.quantize(model, 4)
    plan = assert_like_eager(model.cuda(), [batch.cuda() for batch in noise(4, 64, count=3)])
    assert "slower kernels, for NVRTC failed: Could not find any NVRTC library." in str(plan)
