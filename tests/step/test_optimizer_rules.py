"""Adafactor, Muon and the 8-bit AdamW, in chunks and paged, against their references."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from oracle import assert_like_eager, assert_same, optimizer_state, relative_error, squared
from tiny import noise
from torch import nn

import snugfit
from snugfit.devices.cpu import CpuDevice
from snugfit.graph.values import Role, Tier
from snugfit.runtime import chunking
from snugfit.runtime.optimizers.adam_8bit import BLOCK, DynamicCode
from snugfit.runtime.optimizers.muon import MuonWithAdamW

OPTIMIZERS = {
    "adafactor": partial(torch.optim.Adafactor, weight_decay=0.1, maximize=True),
    "8-bit": partial(snugfit.AdamW8bit, lr=0.01),
    "muon": partial(torch.optim.Muon, lr=0.02),
    "muon, plain": partial(torch.optim.Muon, nesterov=False, adjust_lr_fn="match_rms_adamw"),
}


class Shapes(nn.Module):
    """It has a vector, matrices, a stack of them, and a kernel that is not contiguous."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(48, 101), nn.Linear(101, 48)
        self.stack = nn.Parameter(torch.randn(5, 48, 24) / 7)
        self.kernel = nn.Conv2d(5, 100, 3).to(memory_format=torch.channels_last)

    def forward(self, rows):
        return self.kernel((self.last(self.first(rows).tanh()) @ self.stack)[None])


def model_for(name):
    matrices = nn.Linear(48, 101, bias=False), nn.Tanh(), nn.Linear(101, 48, bias=False)
    return nn.Sequential(*matrices) if "muon" in name else Shapes()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(chunking, "PIECE_BYTES", 5000)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_everything_paged_the_updates_are_the_optimizers_own(name, exact):
    # Muon computes in bfloat16, and a moment's code is about as coarse.
    tolerance = None if exact or name == "adafactor" else torch.finfo(torch.bfloat16).eps
    options = {"clip_norm": 0.05, "exact": exact, "budget": "min", "tolerance": tolerance}
    batches = noise(8, 48, count=3)
    plan = assert_like_eager(model_for(name), batches, optimizer=OPTIMIZERS[name], **options)
    assert "ordinary step" not in str(plan)
    assert plan.graph.bytes_of(Role.OPTIMIZER_STATE, Tier.FILE) > 0


def test_adafactor_reads_paged_sums_of_gradients_three_times_and_clips_them_once():
    reference = copy.deepcopy(model := Shapes())
    ours, theirs = (torch.optim.Adafactor(m.parameters()) for m in (model, reference))
    step = snugfit.TrainStep(model, ours, loss_fn=squared, clip_norm=0.01, budget="min")
    for number, batch in enumerate(noise(8, 48, count=4)):
        step(batch, update=bool(number % 2))
        squared(reference, batch).backward()
        if number % 2:
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
            assert step.grad_norm == pytest.approx(float(norm), rel=1e-5)
            theirs.step(), theirs.zero_grad()
    assert_same(optimizer_state(ours), optimizer_state(theirs), 1e-5)
    assert_same(model.state_dict(), reference.state_dict(), 1e-6)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_muon_beside_adamw_is_pytorchs_two_optimizers(monkeypatch, has_bfloat16):
    monkeypatch.setattr(CpuDevice, "is_fast_in_bfloat16", has_bfloat16)
    models = [model := nn.Sequential(nn.Linear(48, 30), nn.Tanh(), nn.Linear(30, 9))]
    models += [copy.deepcopy(model), copy.deepcopy(model)]
    start = copy.deepcopy(model.state_dict())

    def groups(model):
        others = [*model.parameters()][1:]
        return {"params": [model[0].weight], "muon": True}, {"params": others}

    planned, plain = (MuonWithAdamW(groups(model), 0.01) for model in models[:2])
    matrix, others = groups(models[2])
    muon = torch.optim.Muon([matrix], 0.01, adjust_lr_fn="match_rms_adamw")
    step, adamw = (
        snugfit.TrainStep(model, planned, loss_fn=squared),
        torch.optim.AdamW([others], 0.01),
    )
    for batch in noise(64, 48, count=3):
        step(batch)
        for other in models[1:]:
            squared(other, batch).backward()
        for optimizer in (plain, muon, adamw):
            optimizer.step(), optimizer.zero_grad()
    moves = [{k: v - start[k] for k, v in model.state_dict().items()} for model in models]
    assert_same(moves[1], moves[2])
    assert_same(moves[0], moves[2], 2e-2)


@pytest.mark.parametrize("name", ["adafactor", "8-bit", "muon"])
def test_paged_state_resumes_bit_for_bit(name, tmp_path):
    batches = noise(8, 48, count=4)

    def train(folder, stop):
        torch.manual_seed(0)
        optimizer = OPTIMIZERS[name]((model := model_for(name)).parameters())
        step = snugfit.TrainStep(model, optimizer, loss_fn=squared, budget="min")
        checkpoints = snugfit.Checkpointer(tmp_path / folder, model, optimizer)
        for batch in batches[checkpoints.restore() : stop]:
            step(batch)
        checkpoints.save(stop)
        return model.state_dict() | optimizer_state(optimizer)

    train("broken", 2)
    found, expected = train("broken", 4), train("whole", 4)
    assert_same(found, expected)
    assert all(found[key].dtype == expected[key].dtype for key in expected)


@pytest.mark.parametrize("is_signed", [False, True])
def test_each_moment_gets_the_nearest_code(is_signed):
    code = DynamicCode(is_signed, torch.device("cpu"))
    numbers = 10 ** (-6 * torch.rand(40, BLOCK)) * (
        torch.randn(40, BLOCK).sign() if is_signed else 1
    )
    numbers[:, 0], codes, scales = 1, torch.empty(40, BLOCK, dtype=torch.uint8), torch.empty(40)
    code.pack(3 * numbers, codes, scales)
    nearest = (numbers[..., None] - code.values).abs().amin(-1)
    assert ((code.unpacked(codes, scales) / 3 - numbers).abs() <= nearest + 1e-7).all()


def test_a_tiny_second_moment_never_becomes_zero():
    code, numbers = DynamicCode(False, torch.device("cpu")), torch.full((1, BLOCK), 1e-12)
    numbers[0, 0], codes, scales = 1, torch.empty(BLOCK, dtype=torch.uint8), torch.empty(1)
    code.pack(numbers, codes, scales)
    assert code.unpacked(codes, scales).min() > 0


BY_BITSANDBYTES = """
import sys, bitsandbytes, torch
weight, gradients = torch.load(sys.argv[1])
optimizer = bitsandbytes.optim.AdamW8bit([weight], lr=0.01, weight_decay=0.1)
for weight.grad in gradients:
    optimizer.step()
torch.save((weight, optimizer.state[weight]), sys.argv[1])
"""


def test_the_8_bit_adamw_follows_bitsandbytes_in_a_quarter_of_the_state(tmp_path, monkeypatch):
    """It runs apart, since an import of it changes what PEFT does."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    start, gradients = torch.randn(50, 333) / 100, [*torch.randn(20, 50, 333) + torch.randn(333)]
    torch.save((start.clone().requires_grad_(), gradients), path := tmp_path / "job.pt")
    subprocess.run([sys.executable, "-c", BY_BITSANDBYTES, path], check=True, capture_output=True)
    theirs, their_state = torch.load(path)
    weights = [start.clone().requires_grad_() for _ in range(2)]
    for weight, kind in zip(weights, (torch.optim.AdamW, snugfit.AdamW8bit), strict=True):
        optimizer = kind([weight], lr=0.01, weight_decay=0.1)
        for gradient in gradients:
            weight.grad = gradient
            optimizer.step()
    exact, ours = (weight - start for weight in weights)
    assert relative_error([ours], [theirs - start]) < 0.01
    assert relative_error([ours], [exact]) <= 1.05 * relative_error([theirs - start], [exact])
    for is_signed, name in ((True, "qmap1"), (False, "qmap2")):
        assert torch.equal(DynamicCode(is_signed, torch.device("cpu")).values, their_state[name])
    assert sum(t.nbytes for t in optimizer.state[weights[1]].values()) < 2.04 * start.numel()
