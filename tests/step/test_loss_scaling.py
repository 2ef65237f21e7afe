import copy
from functools import partial

import pytest
import torch
from oracle import assert_same, optimizer_state, squared
from tiny import blocks, noise

import snugfit
from snugfit.errors import UsageError

OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    torch.optim.AdamW,
    torch.optim.RMSprop,
]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(("clip_norm", "batches"), [(None, 1), (0.1, 1), (0.1, 2)])
def test_a_step_does_what_a_grad_scaler_does_in_a_plain_loop(make, clip_norm, batches):
    model = blocks(2).eval()
    reference = copy.deepcopy(model)
    ours, theirs = make(model.parameters()), make(reference.parameters())
    own, scaler = (torch.amp.GradScaler("cpu", 2.0**23, growth_interval=2) for _ in range(2))
    options = {"loss_fn": squared, "clip_norm": clip_norm, "exact": True}
    step, skipped = snugfit.TrainStep(model, ours, scaler=own, **options), []
    schedule = torch.optim.lr_scheduler.ConstantLR(ours, 1.0)
    for _ in range(12):
        for number, batch in enumerate(noise(8, 16, count=batches), start=1):
            with torch.autocast("cpu", torch.float16):
                found = step(batch, update=number == batches, weight=1 / batches)
                loss = squared(reference, batch)
            assert found == loss
            scaler.scale(loss / batches).backward()
        scaler.unscale_(theirs)
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), clip_norm)
        before = scaler.get_scale()
        scaler.step(theirs)
        scaler.update()
        theirs.zero_grad()
        schedule.step()
        skipped.append(step.skipped)
        assert (step.skipped, own.state_dict()) == (
            scaler.get_scale() < before,
            scaler.state_dict(),
        )
        assert all(parameter.grad is None for parameter in model.parameters())
    assert set(skipped) == {True, False}
    assert_same(dict(model.named_parameters()), dict(reference.named_parameters()))
    assert_same(optimizer_state(ours), optimizer_state(theirs))


def test_a_monitor_sees_unscaled_gradients_and_no_skipped_step():
    def gradients(scaler):
        torch.manual_seed(0)
        model, batch = blocks(2).eval(), torch.randn(8, 16)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        monitor = snugfit.LayerMonitor(model, optimizer)
        step = snugfit.TrainStep(model, optimizer, loss_fn=squared, monitor=monitor, scaler=scaler)
        with torch.autocast("cpu", torch.float16):
            while step(batch) and step.skipped:
                assert not monitor.history
        return [layer.avg_gradient_magnitude for layer in monitor.statistics().values()]

    assert gradients(torch.amp.GradScaler("cpu", 2.0**23)) == pytest.approx(gradients(None), 1e-2)


def test_what_a_scaler_cannot_serve_is_refused():
    model, scaler = blocks(1), torch.amp.GradScaler("cpu")
    with pytest.raises(UsageError, match="scaler needs an optimizer"):
        snugfit.TrainStep(model, scaler=scaler)
    with pytest.raises(UsageError, match="GradScaler, not a bool"):
        snugfit.TrainStep(model, torch.optim.SGD(model.parameters()), scaler=True)
    with pytest.raises(UsageError, match="LBFGS cannot be used with a scaler"):
        snugfit.TrainStep(model, torch.optim.LBFGS(model.parameters()), scaler=scaler)
    with pytest.raises(UsageError, match="trainable weights cannot be float16"):
        snugfit.TrainStep(model.half(), torch.optim.SGD(model.parameters()), scaler=scaler)


def test_updates_that_are_made_together_are_unscaled_too():
    def moments(scaler):
        torch.manual_seed(0)
        model = blocks(2).eval()
        optimizer = torch.optim.AdamW(model.parameters())
        step = snugfit.TrainStep(model, optimizer, loss_fn=squared, scaler=scaler)
        for batch in noise(8, 16, count=3):
            step(batch)
        return {key: t for key, t in optimizer_state(optimizer).items() if key[1] == "exp_avg"}

    assert_same(moments(torch.amp.GradScaler("cpu", 64.0)), moments(None), 1e-4)
