import pytest
import torch
from commands import invoke, workplace  # noqa: F401
from tiny import blocks

import snugfit
from snugfit.devices.cpu import CPU
from snugfit.devices.registry import device_at, device_named
from snugfit.errors import UsageError


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda", "--device cuda: PyTorch .* (was built without CUDA|finds no GPU).*--device cpu"),
        ("mps", "--device mps: PyTorch .* finds no Apple GPU"),
        ("gpu", "The device 'gpu' is not supported.*cpu, cuda, mps"),
        ("cuda:one", "The device 'cuda:one' is not supported"),
    ],
)
def test_a_device_that_is_missing_or_unsupported_is_named(name, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        invoke("train", "encoder", "words.csv", "--out", "run", "--device", name)
    assert not (tmp_path / "run").exists()


def test_with_no_gpu_the_processor_is_the_default():
    assert device_named(None) is CPU


def test_a_model_on_another_device_is_refused():
    with pytest.raises(UsageError, match=r"'xpu' is not supported.* Move the model"):
        device_at(torch.device("xpu"))


def test_a_host_budget_is_for_a_gpu_alone():
    with pytest.raises(UsageError, match="host budget is for a model on a GPU"):
        snugfit.TrainStep(blocks(), host_budget="1GiB")
    with pytest.raises(UsageError, match="--host-budget is for a job on a GPU"):
        invoke("eval", "encoder", "words.csv", "--host-budget", "1GiB")
