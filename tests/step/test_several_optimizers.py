import copy

import pytest
import torch
from oracle import assert_same, squared
from tiny import blocks, noise

import snugfit


def optimizers(model):
    matrices, others = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    return torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)


def schedulers(several):
    return [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in several]


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_muon_and_adamw_take_eagers_steps(clip_norm):
    reference = copy.deepcopy(model := blocks(2).eval())
    ours, theirs = optimizers(model), optimizers(reference)
    step = snugfit.TrainStep(model, ours, loss_fn=squared, clip_norm=clip_norm, exact=True)
    both = schedulers([*ours, *theirs])
    for batch in noise(8, 16, count=3):
        step(batch)
        squared(reference, batch).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), clip_norm)
        for stepped in (*theirs, *both):
            stepped.step()
        reference.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())
    state_bytes = dict(step.plan(batch).outside)["optimizer state"]
    assert state_bytes >= sum(p.nbytes * (3 - p.dim()) for p in model.parameters())


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_run_resumes_with_the_optimizers_listed_or_as_state(tmp_path, is_listed):
    batches = noise(8, 16, count=4)

    def train(folder, stop):
        torch.manual_seed(0)
        muon, adamw = optimizers(model := blocks(2))
        step = snugfit.TrainStep(model, [muon, adamw], loss_fn=squared, budget="min")
        own, state = ([muon, adamw], {}) if is_listed else (muon, {"adamw": adamw})
        checkpoints = snugfit.Checkpointer(tmp_path / folder, model, own, state=state)
        for batch in batches[checkpoints.restore() : stop]:
            step(batch)
        checkpoints.save(stop)
        return model.state_dict()

    train("broken", 2)
    assert_same(train("broken", 4), train("whole", 4))


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ((), "must be a torch.optim.Optimizer, not a list"),
        ((torch.optim.SGD, list), "must be a torch.optim.Optimizer, not a list"),
        ((torch.optim.SGD, torch.optim.Adam), "in two of the optimizers"),
    ],
)
def test_a_list_that_cannot_be_stepped_is_refused(kinds, message):
    model = blocks(1)
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.TrainStep(model, [kind(model.parameters()) for kind in kinds])
