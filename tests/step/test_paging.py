"""A budget of "min" pages all but the smallest tensors, even of a tiny model."""

import copy
import errno
import gc
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from oracle import (
    adamw,
    assert_like_eager,
    assert_same,
    gradients,
    optimizer_state,
    squared,
    trainable,
)
from stored import store
from tiny import Adapted, blocks, language_model, next_word_loss, noise, word_batches
from torch import nn

import snugfit
from snugfit import system
from snugfit.graph import operations as ops
from snugfit.graph.values import Role, Tier
from snugfit.planner.passes import paging
from snugfit.runtime import chunking
from snugfit.sizes import MIB
from snugfit.weights import scratch
from snugfit.weights.storage import File

OPTIMIZERS = {
    "adamw": adamw,
    "amsgrad": partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "none": None,
}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def paged_roles(plan):
    return {role for role in Role if plan.graph.bytes_of(role, Tier.FILE)}


def smallest_step(model, optimizer=None, loss_fn=squared, **options):
    return snugfit.TrainStep(model, optimizer, budget="min", loss_fn=loss_fn, **options)


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a tiny model's tensors are updated in pieces, and its matrices taken in blocks."""
    monkeypatch.setattr(chunking, "PIECE_BYTES", 1000)
    monkeypatch.setattr(paging, "LARGEST_WHOLE_BYTES", 2000)
    monkeypatch.setattr(paging, "BLOCK_BYTES", 1500)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_paging_everything_gives_eagers_results(small_pieces, optimizer, exact):
    model, make = language_model(), OPTIMIZERS[optimizer]
    model[1][0].requires_grad_(False)
    options = {"optimizer": make, "clip_norm": make and 0.5, "exact": exact, "budget": "min"}
    plan = assert_like_eager(model, word_batches(3), next_word_loss, **options)
    persistent = {"none": {Role.GRADIENT}, "sgd": set()}.get(optimizer, {Role.OPTIMIZER_STATE})
    assert paged_roles(plan) == {Role.FROZEN, Role.TRAINABLE, *persistent}
    assert plan.spill_bytes > 0
    assert any(step.operation.name == ops.STREAMED for step in plan.all_steps()) != exact


@pytest.mark.parametrize("stored_type", [None, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_large_matrix_is_taken_in_blocks(small_pieces, tmp_path, stored_type, autocast):
    model = nn.Sequential(Adapted(30, 70), nn.Tanh(), Adapted(70, 45)).bfloat16().float()
    reference = copy.deepcopy(model)
    store([p for p in model.parameters() if not p.requires_grad], tmp_path, stored_type)
    plan = assert_like_eager(
        model,
        noise(9, 30),
        exact=False,
        reference=reference,
        context=partial(torch.autocast, "cpu", enabled=autocast),
        tolerance=2e-2 if autocast else 1e-5,
    )
    transposed = {s.operation.args[3] for s in plan.steps if s.operation.name == ops.STREAMED}
    assert transposed == {True, False}


def test_an_embedding_is_read_by_row(tmp_path):
    model = nn.Sequential(nn.Embedding(50_000, 16).requires_grad_(False), nn.Linear(16, 4))
    store([model[0].weight], tmp_path)
    step = snugfit.TrainStep(model, loss_fn=squared)
    assert step.plan(torch.tensor([3, 49_999])).read_bytes == 2 * 16 * 4
    with pytest.raises(snugfit.SnugfitError, match="index out of range"):
        step(torch.tensor([3, 50_000]))


@pytest.mark.parametrize("exact", [True, False])
def test_channels_last_convolutions_are_paged(small_pieces, exact):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3))
    model = model.to(memory_format=torch.channels_last)
    optimizer = OPTIMIZERS["nesterov"]
    assert_like_eager(model, noise(2, 3, 9, 9), optimizer=optimizer, exact=exact, budget="min")
    assert scratch.locate(model[2].weight)


@pytest.mark.parametrize("exact", [True, False])
def test_paged_gradients_accumulate_into_one_clipped_update(small_pieces, exact):
    model, batches = blocks(), noise(8, 16, count=4)
    reference = copy.deepcopy(model)
    ours, theirs = (OPTIMIZERS["nesterov"](m.parameters()) for m in (model, reference))
    step = smallest_step(model, ours, clip_norm=0.1, exact=exact)
    for number, batch in enumerate(batches):
        torch.manual_seed(number)
        step(batch, update=number % 2 == 1)
        torch.manual_seed(number)
        squared(reference, batch).backward()
        if number % 2:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
            theirs.step()
            theirs.zero_grad()
        else:
            assert scratch.locate(model[0].up.weight.grad)
    assert_same(model.state_dict(), reference.state_dict(), 0 if exact else 1e-5)


def test_a_gradient_that_the_user_keeps_is_not_overwritten():
    model, (first, second) = blocks(), noise(8, 16)
    step = smallest_step(model)
    step(first)
    kept, expected = gradients(model), copy.deepcopy(gradients(model))
    model.zero_grad()
    step(second)
    assert_same(kept, expected)


def test_between_steps_the_model_and_the_optimizer_are_ordinary(tmp_path):
    model, batches = blocks().eval(), noise(8, 16, count=3)
    reference, view = copy.deepcopy(model), model[0].up.weight.detach()[1]
    ours, theirs = adamw(model.parameters()), adamw(reference.parameters())
    step = smallest_step(model, ours, exact=True)

    def eagerly(model, optimizer, batch):
        squared(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in batches:
        step(batch)
        eagerly(model, ours, batch)
        torch.save([model.state_dict(), ours.state_dict()], tmp_path / "saved")
        weights, state = torch.load(tmp_path / "saved")
        model.load_state_dict(weights)
        ours.load_state_dict(state)
        for _ in range(2):
            eagerly(reference, theirs, batch)
    step.plan(batches[0])
    assert scratch.locate(ours.state[model[0].up.weight]["exp_avg"])
    del step
    gc.collect()
    assert_same(model.state_dict(), reference.state_dict())
    assert_same(optimizer_state(ours), optimizer_state(theirs))
    assert torch.equal(view, reference[0].up.weight[1])


def test_a_step_with_room_brings_the_weights_back():
    model, batches = blocks(), noise(8, 16)
    smallest_step(model).plan(batches[0])
    assert scratch.locate(model[0].up.weight)
    assert_like_eager(model, batches, optimizer=adamw, config=None)
    assert not any(map(scratch.locate, model.parameters()))


def test_two_steps_that_page_differently_can_take_turns_on_one_model():
    model, batch = blocks().eval(), torch.randn(8, 16)
    ours = adamw(model.parameters())
    steps = [
        smallest_step(model, ours, exact=True),
        snugfit.TrainStep(model, ours, loss_fn=squared, exact=True),
    ]
    for step in steps * 3:
        expected = squared(copy.deepcopy(model), batch)
        assert step(batch) == expected


def test_room_that_was_reserved_for_another_type_is_not_used():
    model = blocks().bfloat16()
    optimizer = OPTIMIZERS["nesterov"](model.parameters())
    step = smallest_step(model, optimizer)
    step.plan(torch.ones(8, 16).bfloat16())
    model.float()
    step(torch.ones(8, 16))
    assert {state.dtype for state in optimizer_state(optimizer).values()} == {torch.float32}


def test_an_array_on_a_paged_weight_is_never_left_dangling():
    model = nn.Linear(4096, 4096)
    array, expected = model.weight.detach().numpy(), model.weight.detach().clone()
    smallest_step(model).plan(torch.ones(1, 4096))
    assert scratch.locate(model.weight)
    assert torch.equal(torch.from_numpy(array), expected)


def test_another_optimizer_keeps_its_weights_in_memory_and_says_so():
    model = nn.Sequential(Adapted(16, 16), Adapted(16, 16))
    plan = assert_like_eager(model, noise(8, 16), optimizer=torch.optim.RMSprop, budget="min")
    assert paged_roles(plan) == {Role.FROZEN}
    assert "only frozen weights can be paged" in str(plan)


def test_with_paging_off_stored_weights_are_read_once(tmp_path):
    model = nn.Sequential(Adapted(16, 16), Adapted(16, 16))
    store([model[0].base.weight], tmp_path)
    config = snugfit.MemoryOptimizationConfig(page=False)
    plan = assert_like_eager(model, noise(8, 16), optimizer=adamw, config=config, budget="min")
    assert (plan.counts["page"], plan.read_bytes, plan.scratch_bytes) == (0, 0, 0)


def test_the_plan_tells_what_a_step_reads_and_writes_and_reads_are_announced(monkeypatch):
    model, (batch,) = language_model(), word_batches(1)
    step = smallest_step(model, adamw(trainable(model)), next_word_loss, clip_norm=1.0, exact=True)
    step(batch)
    events = []
    for name, real in {n: getattr(File, n) for n in ("read", "write", "prefetch")}.items():

        def spy(file, offset, extent, name=name, real=real):
            events.append((name, file, offset, extent if name == "prefetch" else len(extent)))
            real(file, offset, extent)

        monkeypatch.setattr(File, name, spy)
    step(batch)
    plan = step.plan(batch)
    # A plan counts a row of the embeddings for each token, and a step reads a repeated one once.
    repeats = batch["ids"].numel() - len(batch["ids"].unique())
    saved_bytes = repeats * model[0].embedding_dim * torch.float32.itemsize
    assert saved_bytes > 0
    assert sum(event[3] for event in events if event[0] == "read") == plan.read_bytes - saved_bytes
    assert sum(event[3] for event in events if event[0] == "write") == plan.written_bytes
    weight = scratch.locate(model[1][2].up.weight)
    names = [event[0] for event in events if event[1:3] == (weight.file, weight.offset_bytes)]
    assert names[0] == "prefetch"


@linux_only
def test_a_model_in_memory_that_is_larger_than_the_budget_is_paged_out():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40)))
    optimizer, batch = adamw(model.parameters()), torch.randn(8, 1024)
    snugfit.TrainStep(blocks(), loss_fn=squared)(torch.ones(8, 16))
    gc.collect()
    system.trim_heap()
    budget = system.resident_bytes() - 60 * MIB
    step = snugfit.TrainStep(model, optimizer, budget=budget, loss_fn=squared, clip_norm=1.0)
    step.plan(batch)
    assert system.resident_bytes() < budget
    for _ in range(2):
        step(batch)
        assert step.peak_bytes <= budget
        model.state_dict()["3.weight"].sum()


def with_free_bytes(monkeypatch, nbytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=nbytes))


def test_too_little_disk_is_refused_with_the_bytes_needed(monkeypatch):
    model = blocks()
    before = copy.deepcopy(model.state_dict())
    with_free_bytes(monkeypatch, 100)
    with pytest.raises(snugfit.StorageError, match=r"needs \d+ KiB of scratch space.* only 100 B"):
        smallest_step(model, adamw(model.parameters()))(torch.ones(8, 16))
    assert_same(model.state_dict(), before)


def test_with_no_disk_a_step_recomputes_what_it_would_have_written(monkeypatch):
    model, batch = blocks(8, 512), torch.randn(256, 512)
    free = snugfit.MemoryOptimizationConfig(max_memory_usage="min", page=False)
    limit = snugfit.TrainStep(model, loss_fn=squared, config=free).plan(batch).arena_bytes + MIB
    config = snugfit.MemoryOptimizationConfig(max_memory_usage=limit)
    assert snugfit.TrainStep(model, loss_fn=squared, config=config).plan(batch).written_bytes
    with_free_bytes(monkeypatch, 0)
    plan = snugfit.TrainStep(model, loss_fn=squared, config=config).plan(batch)
    assert plan.written_bytes == 0
    assert "little or no scratch space" in str(plan)


@pytest.mark.parametrize("call", ["posix_fallocate", "pwrite"])
def test_a_disk_that_fills_gives_a_clear_error_and_loses_no_weight(monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = blocks()
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(os, call, full, raising=False)
    with pytest.raises(snugfit.StorageError, match=r"No space left on device\. Make room"):
        smallest_step(model)(torch.ones(8, 16))
    assert_same(model.state_dict(), before)


def test_a_scratch_folder_in_memory_is_refused_or_passed_over(tmp_path, monkeypatch):
    mount = SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="tmpfs", device="tmpfs")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    with pytest.raises(snugfit.StorageError, match="lives in memory"):
        smallest_step(blocks(), scratch=tmp_path / "inside")
    monkeypatch.setattr(scratch.tempfile, "gettempdir", lambda: str(tmp_path))
    assert scratch.scratch_folder(None) == Path(os.environ["SNUGFIT_CACHE"])


KILLED = """
import sys, torch, snugfit
model = torch.nn.Linear(64, 64)
step = snugfit.TrainStep(model, budget="min", loss_fn=lambda m, x: m(x).sum(), scratch=sys.argv[1])
step(torch.ones(2, 64))
print(flush=True)
input()
"""


@linux_only
def test_scratch_files_are_gone_after_a_kill(tmp_path):
    folder = scratch.scratch_folder(None) / f"snugfit-test-{os.getpid()}"
    command, pipe = [sys.executable, "-c", KILLED, folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        opened = [path.readlink() for path in Path(f"/proc/{process.pid}/fd").iterdir()]
        process.kill()
    assert any(path.parent == folder.resolve() for path in opened)
    assert list(folder.iterdir()) == []
    folder.rmdir()
