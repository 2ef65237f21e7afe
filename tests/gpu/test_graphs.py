"""The host is not the limit: CUDA graphs, and no waiting for the GPU or asking for its memory."""

import copy
import math
from contextlib import contextmanager

import peft
import pytest
import torch
from oracle import adamw, assert_like_eager, assert_same, squared, trainable
from tiny import Function, blocks, language_model, next_word_loss, noise, word_batches
from tiny_hub import save_model, tiny_decoder
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.devices.cuda_graphs import CudaGraphPool
from snugfit.devices.registry import device_at
from snugfit.runtime.arena import shared_arena
from snugfit.runtime.program import Program
from snugfit.tracing.pytree import moved_to

GPU = torch.device("cuda")


@pytest.fixture
def replays(monkeypatch):
    """Gains an item for each graph that is launched."""
    launched, replay = [], CudaGraphPool.replay

    def counted(pool, key):
        launched.extend([key] * (found := replay(pool, key)))
        return found

    monkeypatch.setattr(CudaGraphPool, "replay", counted)
    return launched


def on_gpu(batches):
    return [moved_to(GPU, batch) for batch in batches]


@pytest.mark.parametrize("optimizer", [None, adamw])
def test_replayed_steps_draw_and_compute_what_eager_does(optimizer, replays):
    batches = on_gpu(noise(2, 8, 16, count=5))
    plan = assert_like_eager(blocks().cuda(), batches, optimizer=optimizer, config=None)
    assert len(replays) == 4 * len(plan.segments) > 0
    assert sum(map(len, plan.segments)) > 0.7 * sum(not s.operation.effect for s in plan.steps)
    assert "CUDA graph" in str(plan)


def test_graphs_can_be_switched_off(replays):
    config = snugfit.MemoryOptimizationConfig(graph_replay=False)
    plan = assert_like_eager(blocks().cuda(), on_gpu(noise(8, 16, count=3)), config=config)
    assert not replays
    assert "CUDA graph" not in str(plan)


def test_each_length_has_graphs_of_its_own(replays):
    batches = [torch.randn(2, length, 16).cuda() for length in (8, 6, 12, 10, 12, 10, 12, 10)]
    assert_like_eager(blocks().cuda(), batches, optimizer=adamw, config=None)
    assert len(replays) == 2 * len(set(replays)) > 0


def every_kind(m, x):
    """Each kernel that may be in a graph, but for attention's."""
    images = m.pool(m.group(m.batch(m.convolution(x + 1))))
    rows = m.layer(F.avg_pool2d(images, 2).flatten(1))
    ids = rows.detach().sort().values.topk(4).indices
    square = torch.baddbmm(rows[None, :, :4], rows[None], rows.T[None]).tril()[0].triu(-2)
    rows = torch.cat([rows, m.table(ids)[:, 0], square.cumsum(1), rows.gather(1, ids)], 1)
    rows = F.pad(rows, (0, 2)).index_select(1, torch.arange(24, device=x.device))
    rows = rows.scatter(1, ids, 0.5).masked_fill(rows > 2, 0).softmax(1) + rows.amax(1, True)
    rows = F.dropout(rows) * torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return F.cross_entropy(rows, ids[:, 0]) + rows.mean(1)


def test_every_kernel_that_is_said_to_be_capturable_is(replays):
    layers = {
        **{"convolution": nn.Conv2d(3, 4, 3), "batch": nn.BatchNorm2d(4), "pool": nn.MaxPool2d(2)},
        **{"group": nn.GroupNorm(2, 4), "layer": nn.LayerNorm(16), "table": nn.Embedding(16, 4)},
    }
    model, batches = Function(every_kind, **layers).cuda(), on_gpu(noise(4, 3, 10, 10, count=4))
    assert_like_eager(model, batches, config=None, tolerance=1e-4)
    assert replays


def test_graphs_follow_a_weight_that_is_moved():
    model, batch = blocks().cuda().eval(), torch.randn(8, 16).cuda()
    step = snugfit.EvalStep(model, fn=squared, exact=True)
    for number in range(8):
        if number == 4:
            kept, model[0].up.weight.data = model[0].up.weight.data, model[0].up.weight.data * 2
            kept.fill_(math.nan)
        assert step(batch).equal(squared(model, batch))


@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize("update", [True, False])
def test_a_loss_that_is_not_finite_changes_nothing(clip_norm, update):
    model = nn.Sequential(nn.BatchNorm1d(16), blocks()).cuda()
    step = snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=squared, clip_norm=clip_norm)
    for batch in noise(8, 16, count=3):
        step(batch, update=update)
    before = copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()]])
    with pytest.raises(snugfit.NonFiniteError, match="The loss is nan"):
        step(torch.full((8, 16), math.nan), update=update)
    assert_same(model.state_dict(), before[0])
    assert_same(dict(enumerate(p.grad for p in model.parameters())), dict(enumerate(before[1])))


def test_graphs_give_their_memory_back():
    model, batch = blocks(2, 512).cuda(), torch.randn(2048, 512).cuda()
    step = snugfit.EvalStep(model, fn=squared)
    step(batch)
    step.release()
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        step(batch)
    assert shared_arena(device_at(GPU)).graphs
    step.release()
    assert torch.cuda.memory_reserved() == before


def test_with_no_room_for_graphs_a_step_says_so_and_goes_on(monkeypatch, replays):
    model, batches = blocks().cuda(), on_gpu(noise(8, 16, count=5))
    capture = CudaGraphPool.capture

    def too_large(pool, key, work):
        capture(pool, key, lambda: (work(), step._runner.context.meter.make_room(2**50)))

    monkeypatch.setattr(CudaGraphPool, "capture", too_large)
    step, reference = snugfit.TrainStep(model, loss_fn=squared, exact=True), copy.deepcopy(model)
    with pytest.warns(snugfit.SnugfitWarning, match="without CUDA graphs, because the budget"):  # noqa: PT031
        for number, batch in enumerate(batches):
            torch.manual_seed(number)
            found = step(batch)
            torch.manual_seed(number)
            assert found.equal(squared(reference, batch))
    assert not replays


@contextmanager
def never_waiting_or_asking(monkeypatch):
    """While a program runs."""
    run = Program.run

    def watched(program, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.delattr(torch.cuda, "memory_stats_as_nested_dict")
            patch.delattr(torch.cuda, "synchronize")
            patch.setattr(Program, "run", run)
            torch.cuda.set_sync_debug_mode("error")
            try:
                run(program, *arguments, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    with monkeypatch.context() as patch:
        patch.setattr(Program, "run", watched)
        yield


def assert_never_waits(step, batch, monkeypatch):
    for _ in range(4):
        step(batch)
    with never_waiting_or_asking(monkeypatch):
        assert step(batch).isfinite()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("has_monitor", [False, True])
def test_a_tiled_head_and_a_tied_embedding_do_not_wait(has_monitor, monkeypatch):
    model, (batch,) = language_model().cuda(), on_gpu(word_batches(1))
    optimizer, config = (
        adamw(model.parameters()),
        snugfit.MemoryOptimizationConfig(max_memory_usage="min", page=False),
    )
    monitor = snugfit.LayerMonitor(model, optimizer, interval=100) if has_monitor else None
    options = {"loss_fn": next_word_loss, "config": config, "monitor": monitor}
    step = snugfit.TrainStep(model, optimizer, **options)
    assert "rows at a time" in str(step.plan(batch))
    assert_never_waits(step, batch, monkeypatch)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("exact", [False, True])
def test_a_model_in_pinned_memory_does_not_wait(bits, exact, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
    model = snugfit.load(save_model(tmp_path, tiny_decoder(**sizes).bfloat16()))
    if bits:
        snugfit.quantize(model, bits)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).cuda()
    step = snugfit.TrainStep(model, adamw(trainable(model)), budget="min", exact=exact)
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(257, (2, 32)).cuda())
    kinds = {step.operation.kind for step in step.plan(batch).steps}
    assert "read_rows" in kinds
    assert ("_safe_softmax" in kinds) == exact
    assert_never_waits(step, batch, monkeypatch)
