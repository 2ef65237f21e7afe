import pytest
import torch
from stored import store
from torch import nn

from snugfit.weights import rearranging
from snugfit.weights.rearranging import Rearranging
from snugfit.weights.storage import WeightsFile
from snugfit.weights.stored_weight import StoredWeight

VIEWS = {
    "stacked": lambda a, b: torch.stack([a, b, a]),
    "stacked inside": lambda a, b: torch.stack([a, b], -2),
    "stacked and joined": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
    "split": lambda a, _: a.chunk(2, 1)[1].contiguous(),
    "split and joined": lambda a, b: torch.cat([a[1:, 2:], b[:-1, :3]], 1),
}
COPIES = {
    "transposed": lambda a, _: a.transpose(1, 2).contiguous(),
    "outermost last": lambda a, _: a.permute(2, 1, 0).contiguous(),
    "interleaved": lambda a, b: torch.cat([a, b]).view(2, 4, 6, 10).transpose(0, 1).reshape(8, 60),
}


@pytest.mark.parametrize("name", VIEWS | COPIES)
def test_rearranged_weights_stay_in_files_and_have_eagers_numbers(tmp_path, monkeypatch, name):
    monkeypatch.setattr(rearranging, "_LEAST_FILED_BYTES", 0)
    monkeypatch.setattr(rearranging, "_SLICE_BYTES", 300)
    plain, change = torch.randn(2, 4, 6, 10).bfloat16().float(), (VIEWS | COPIES)[name]
    weights = [nn.Parameter(tensor.clone(), requires_grad=False) for tensor in plain]
    store(weights, tmp_path, torch.bfloat16)
    with Rearranging():
        found = change(*weights)
    assert isinstance(found, StoredWeight)
    assert found.decoded().equal(change(*plain))
    files = {type(part.file) for part in found.weight.stored.stretches()}
    assert (files == {WeightsFile}) == (name in VIEWS)
