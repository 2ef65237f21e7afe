"""The simulated GPU must catch what a real one would get wrong only now and then."""

import pytest
import torch
from oracle import squared
from tiny import blocks

import snugfit
from snugfit.devices.registry import device_named
from snugfit.runtime.program import Program


@pytest.fixture(autouse=True)
def only_simulated(empty_gpu):
    if torch.cuda.get_device_name() != "Simulated GPU":
        pytest.skip("is for the simulated GPU")


def test_tensors_of_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2).cuda() + torch.ones(2)


def test_a_step_that_does_not_await_its_copies_is_caught(monkeypatch):
    model, batch = blocks(6, 256).cuda(), torch.randn(512, 256)
    config = snugfit.MemoryOptimizationConfig(max_memory_usage="12MiB", recompute=False)
    step = snugfit.TrainStep(model, loss_fn=squared, config=config)
    assert "while the GPU computes" in str(step.plan(batch))
    monkeypatch.setattr(Program, "_await", lambda *_: None)
    with pytest.raises(snugfit.SnugfitError, match="race: streams"):
        step(batch)


def test_the_host_may_not_touch_pinned_memory_under_a_copy():
    pinned, tensor = device_named("cuda").pinned(4096), torch.ones(4096, dtype=torch.uint8).cuda()
    pinned.on_host.copy_(tensor, non_blocking=True)
    assert not pinned.on_host.eq(1).any()
    torch.cuda.synchronize()
    assert pinned.on_host.eq(1).all()
    tensor.copy_(pinned.on_host, non_blocking=True)
    pinned.on_host.zero_()
    with pytest.raises(RuntimeError, match="race: the host touched pinned memory"):
        torch.cuda.synchronize()
