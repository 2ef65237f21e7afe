"""Run by three workers. Each compares with eager PyTorch on the joined batches."""

import copy
import json
import sys
import time
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import SMALLEST, adamw, assert_same, optimizer_state, poison_arena, squared, trainable
from tiny import Function, language_model, next_word_loss, noise, word_batches
from torch import nn

import snugfit
from snugfit.data.batches import split_batch
from snugfit.distributed import sharding
from snugfit.distributed.process_group import Workers
from snugfit.graph import operations as ops
from snugfit.graph.values import Role, Tier

SCENARIOS = []


def scenario(run):
    SCENARIOS.append(run)
    return run


def rows_of(batch, sizes):
    rank = dist.get_rank()
    start, stop = sum(sizes[:rank]), sum(sizes[: rank + 1])
    if isinstance(batch, dict):
        return {name: tensor[start:stop] for name, tensor in batch.items()}
    return batch[start:stop]


def words():
    return language_model().eval()


def weights(model):
    return dict(model.named_parameters())


def eager_step(model, optimizer, batches, loss_fn, clip_norm=None):
    losses = [loss_fn(model, batch) for batch in batches]
    (sum(losses) / len(losses)).backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    optimizer.zero_grad()
    return losses[-1]


def assert_identical_everywhere(item):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, item)
    assert found == [item] * len(found)


def assert_like_one(model, batches, cuts, loss_fn, make=adamw, accumulate=1, **options):
    reference = copy.deepcopy(model)
    ours, theirs = (make(trainable(m)) for m in (model, reference))
    step = snugfit.TrainStep(model, ours, loss_fn=loss_fn, **options)
    for start in range(0, len(batches), accumulate):
        window = batches[start : start + accumulate]
        expected = eager_step(reference, theirs, window, loss_fn, options.get("clip_norm"))
        for number, batch in enumerate(window, start=1):
            poison_arena()
            own = rows_of(batch, cuts[(start + number - 1) % len(cuts)])
            loss = step(own, update=number == accumulate, weight=1 / accumulate)
        assert_same({"loss": loss}, {"loss": expected}, 1e-5)
        assert_same(weights(model), weights(reference), 1e-5)
        assert all(parameter.grad is None for parameter in model.parameters())
        assert_identical_everywhere([t.tolist() for t in model.state_dict().values()])
    return step, ours, theirs


def sgd(parameters):
    """Unlike Adam, it shows a gradient's scale."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


CUTS = [(2, 2, 2), (1, 4, 1), (5, 1, 0), (0, 0, 6)]


@scenario
def uneven_and_empty_shards_are_weighted_by_their_labels(group, folder):
    assert_like_one(words(), word_batches(4, (6, 8)), CUTS, next_word_loss, sgd)


@scenario
def clipping_is_by_the_norm_of_all_and_each_holds_a_third_of_the_state(group, folder):
    batches = word_batches(2, (6, 8))
    options = {"clip_norm": 0.01, "group": group}
    assert_like_one(words(), batches, CUTS, next_word_loss, sgd, **options)
    model = nn.Sequential(*(nn.Linear(30, 30) for _ in range(6)))
    _, ours, theirs = assert_like_one(model, noise(6, 30), CUTS, squared, **options)
    own, whole = optimizer_state(ours), optimizer_state(theirs)
    assert sum(map(torch.numel, own.values())) == pytest.approx(2 * 6 * 930 / 3, rel=0.02)
    assert_same(own, {key: whole[key] for key in own}, 1e-4)


@scenario
def workers_may_recompute_page_and_split_as_their_own_budgets_ask(group, folder):
    options = [{}, {"config": SMALLEST}, {"budget": "min"}][dist.get_rank()]
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(4)))
    # Some gradients are near the default epsilon, where Adam magnifies their rounding.
    options |= {"group": group, "make": partial(torch.optim.AdamW, lr=1e-2, eps=1e-6)}
    step, *_ = assert_like_one(model, noise(6, 200, count=3), CUTS, squared, **options)
    if dist.get_rank() == 2:
        assert step.plan(torch.ones(2, 200)).graph.bytes_of(Role.GRADIENT, Tier.FILE)

    def split(batch, count):
        pieces = [piece for piece, _ in split_batch(batch, count)]
        return [(p, float((p["labels"] >= 0).sum() / (batch["labels"] >= 0).sum())) for p in pieces]

    options = {"config": SMALLEST, "split": split} if dist.get_rank() == 1 else {}
    batches = word_batches(2, (6, 40))
    step, *_ = assert_like_one(
        words(), batches, [(1, 4, 1)], next_word_loss, sgd, group=group, **options
    )
    assert (step.plan(rows_of(batches[0], (1, 4, 1))).micro_batches > 1) == bool(options)


@scenario
def gradients_are_sent_during_the_backward_pass_and_accumulate_before(group, folder):
    batches = word_batches(6, (6, 8))
    step, *_ = assert_like_one(words(), batches, CUTS, next_word_loss, sgd, 3, group=group)
    plan = step.plan(batches[0])
    kinds = [step.operation.kind for step in plan.steps]
    assert "mm" in kinds[kinds.index(ops.SEND.split(".")[1]) :]
    assert dict(plan.parts())["buffers for the workers"] > 0
    assert "over 3 workers" in str(plan)


@scenario
def any_optimizer_layout_and_type_will_do(group, folder):
    model = nn.Sequential(nn.Conv2d(3, 9, 3), nn.Tanh(), nn.Conv2d(9, 40, 3)).double()
    model.to(memory_format=torch.channels_last)
    batches = [x.double() for x in noise(6, 3, 7, 7, count=3)]
    assert_like_one(model, batches, CUTS, squared, torch.optim.RMSprop, group=group, clip_norm=0.1)


@scenario
def a_weight_that_only_some_use_is_updated_and_one_that_none_use_is_not(group, folder):
    def loss_fn(model, batch):
        losses = [(model.a if row[0] > 0 else model.b)(row).square().mean() for row in batch]
        return torch.stack(losses).mean()

    model = Function(None, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4))
    batches = [torch.rand(3, 4) * torch.tensor(signs)[:, None] for signs in [(1, -1, 1), (1, 1, 1)]]
    assert_like_one(model, batches, [(1, 1, 1)], loss_fn, sgd, group=group)


@scenario
def each_worker_adds_one_line_a_step_to_a_file_that_they_share(group, folder):
    model, path, rank = nn.Linear(4, 4), folder.with_suffix(".log"), dist.get_rank()

    def loss_fn(model, x):
        with path.open("a") as file:
            file.write(f"{rank}:{len(x)}\n")
        return squared(model, x)

    step = snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=loss_fn)
    for rows in (3, 4, 5):
        step(torch.ones(rows, 4))
    dist.barrier()
    assert sorted(path.read_text().split()) == [f"{r}:{n}" for r in range(3) for n in (3, 4, 5)]


@scenario
def buffers_follow_the_leader(group, folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    reference, (batch,) = copy.deepcopy(model), noise(9, 4, count=1)
    snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=squared)(rows_of(batch, (3, 3, 3)))
    reference(batch[:3])
    assert_same(dict(model.named_buffers()), dict(reference.named_buffers()), 1e-6)


@scenario
def statistics_are_of_the_joined_batch_and_freezing_follows_them(group, folder):
    model, batches = words(), word_batches(3, (6, 8))
    reference = copy.deepcopy(model)
    ours, theirs = (sgd(trainable(m)) for m in (model, reference))
    monitor, expected = snugfit.LayerMonitor(model, ours), snugfit.LayerMonitor(reference, theirs)
    step = snugfit.TrainStep(model, ours, loss_fn=next_word_loss, monitor=monitor, group=group)
    for number, (batch, sizes) in enumerate(zip(batches, CUTS, strict=False)):
        for each in (model, reference):
            each[1][0].requires_grad_(number != 1)
        step(rows_of(batch, sizes))
        eager_step(reference, theirs, [batch], next_word_loss)
        for name, found in monitor.statistics().items():
            assert vars(found) == pytest.approx(vars(expected.statistics()[name]), rel=1e-4)
        assert_identical_everywhere(monitor.statistics())
    assert_same(weights(model), weights(reference), 1e-5)


@scenario
def a_failure_on_one_is_raised_on_all_and_changes_nothing(group, folder):
    model, (batch,) = words(), word_batches(1, (6, 8))
    reference = copy.deepcopy(model)
    ours, theirs = (sgd(trainable(m)) for m in (model, reference))

    def loss_fn(model, batch):
        return next_word_loss(model, batch) * batch["scale"].mean()

    batch["scale"] = torch.ones(6)
    step = snugfit.TrainStep(model, ours, loss_fn=loss_fn, group=group)
    faults = [("scale", torch.nan, snugfit.NonFiniteError), ("ids", 999, ValueError)]
    for name, wrong, kind in faults:
        bad = copy.deepcopy(batch)
        bad[name][3] = wrong
        with pytest.raises(kind, match=r"^Worker 1: "):
            step(rows_of(bad, (2, 2, 2)))
    with pytest.raises(snugfit.NonFiniteError, match="No worker has an example"):
        step(None)
    assert_same(weights(model), weights(reference))
    step(rows_of(batch, (2, 2, 2)))
    eager_step(reference, theirs, [batch], loss_fn)
    assert_same(weights(model), weights(reference), 1e-5)


@scenario
def a_budget_that_is_too_small_on_one_is_refused_on_all(group, folder):
    model, budget = nn.Linear(4, 4), "20MiB" if dist.get_rank() == 2 else None
    step = snugfit.TrainStep(model, sgd(trainable(model)), loss_fn=squared, budget=budget)
    with pytest.raises(snugfit.BudgetError, match="Worker 2: A budget of 20 MiB") as caught:
        step(torch.ones(2, 4))
    assert caught.value.minimum_bytes > 2**27


@scenario
def workers_that_disagree_name_the_difference(group, folder):
    def fails(change, pattern):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = sgd(trainable(model))
        if dist.get_rank() == 2:
            change(model, optimizer)
        with pytest.raises(snugfit.WorkerError, match=pattern):
            snugfit.TrainStep(model, optimizer, loss_fn=squared, group=group)(torch.ones(2, 4))

    fails(
        lambda m, _: m[1].bias.data.zero_(), r"the model:\n  1\.bias is float32 .* worker 2\n[^ ]"
    )
    fails(lambda _, o: o.param_groups[0].update(lr=1), r"lr of group 0 is 0.1 on worker 0, and 1 ")
    fails(
        lambda m, _: m[0].bias.requires_grad_(False), r"0\.bias is trained .* missing on worker 2"
    )


@scenario
def what_workers_cannot_share_is_refused(group, folder):
    model = nn.Embedding(5, 4, sparse=True)
    with pytest.raises(ValueError, match="needs the optimizer"):
        snugfit.TrainStep(model)
    with pytest.raises(ValueError, match="without DistributedDataParallel"):
        snugfit.TrainStep(nn.parallel.DistributedDataParallel(model), sgd(trainable(model)))
    with pytest.raises(ValueError, match="LBFGS needs all"):
        snugfit.TrainStep(model, torch.optim.LBFGS(model.parameters()))
    step = snugfit.TrainStep(model, torch.optim.SGD(model.parameters()), loss_fn=squared)
    with pytest.raises(ValueError, match="sparse"):
        step(torch.tensor([1]))
    snugfit.TrainStep(model, loss_fn=squared, group=False)(torch.tensor([dist.get_rank()]))
    assert model.weight.grad.to_dense().any(1).nonzero().tolist() == [[dist.get_rank()]]


def job(folder, group):
    torch.manual_seed(0)
    model = language_model()
    optimizer, own = adamw(trainable(model)), torch.Generator().manual_seed(dist.get_rank())
    torch.manual_seed(dist.get_rank())
    step = snugfit.TrainStep(model, optimizer, loss_fn=next_word_loss, group=group)
    state = {"own": own}
    return (
        model,
        optimizer,
        own,
        step,
        snugfit.Checkpointer(folder, model, optimizer, state=state, group=group),
    )


@scenario
def the_same_workers_resume_bit_for_bit(group, folder):
    batches = [rows_of(batch, (2, 2, 2)) for batch in word_batches(4, (6, 8))]
    model, _, own, step, checkpoints = job(folder, group)
    for number, batch in enumerate(batches, start=1):
        step(batch)
        if number == 2:
            assert checkpoints.save(2) == folder / "step-000002"
    again, _, own_again, step, checkpoints = job(folder, group)
    own_again.manual_seed(99)
    for batch in batches[checkpoints.restore() :]:
        step(batch)
    assert_same(weights(again), weights(model))
    assert own_again.get_state().equal(own.get_state())
    step(batches[0], update=False)
    with pytest.raises(ValueError, match="Save after the update"):
        checkpoints.save(5)


@scenario
def any_number_of_workers_resume_what_any_number_saved(group, folder):
    rank, pair = dist.get_rank(), dist.new_group([0, 1])
    reference = job(folder, False)[0].eval()
    theirs, draws = adamw(trainable(reference)), []
    stages = [(group, (2, 2, 2)), (False, (6,)), (pair, (4, 2)), (group, (1, 2, 3))]
    for number, (members, sizes) in enumerate(stages):
        torch.manual_seed(number)
        (batch,) = word_batches(1, (6, 8))
        eager_step(reference, theirs, [batch], next_word_loss)
        if rank < len(sizes):
            model, ours, _, step, checkpoints = job(folder, members)
            assert checkpoints.restore() == number
            draws, _ = torch.rand(2).tolist(), model.eval()
            step(rows_of(batch, sizes))
            checkpoints.save(number + 1)
            assert_same(weights(model), weights(reference), 1e-4)
            assert (len(ours.state) == len(theirs.state)) == (len(sizes) == 1)
        dist.barrier()
    found = [None] * 3
    dist.all_gather_object(found, tuple(draws))
    assert len(set(found)) == 3


@scenario
def gradients_that_one_process_saved_are_restored_to_one_worker(group, folder):
    if not dist.get_rank():
        *_, step, checkpoints = job(folder, False)
        step(word_batches(1)[0], update=False)
        checkpoints.save(1)
    dist.barrier()
    model, *_, checkpoints = job(folder, group)
    assert checkpoints.restore() == 1
    assert any(p.grad is not None for p in model.parameters()) == (not dist.get_rank())


@scenario
def checkpoints_that_are_not_shared_are_noticed(group, folder):
    checkpoints = job(folder / str(dist.get_rank()), group)[-1]
    checkpoints.save(1)
    with pytest.raises(snugfit.WorkerError, match=r"none on worker 1(.|\n)*storage that all"):
        checkpoints.restore()


@scenario
def workers_at_different_calls_say_so(group, folder):
    *_, step, checkpoints = job(folder, group)
    with pytest.raises(snugfit.WorkerError, match=r"worker 0 is saving, and worker 1 is looking"):
        step(None) if dist.get_rank() else checkpoints.save(1)


@scenario
def a_silent_worker_is_given_up_but_a_busy_leader_is_not(group, folder):
    workers = Workers(dist.new_group(timeout=timedelta(seconds=3)))
    assert workers.run_on_leader(lambda: time.sleep(4) or "done") == "done"
    if dist.get_rank() < 2:
        with pytest.raises(snugfit.WorkerError, match=r"no answer for 3 s|connection has broken"):
            workers.gather("waiting", None)


def main(folder, first="0"):
    warnings.simplefilter("ignore", snugfit.SnugfitWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    # So that a large weight fills many, and the ring goes round.
    sharding.BUCKET_BYTES = 4096
    passed = []
    for run in SCENARIOS[int(first) :]:
        torch.manual_seed(0)
        run(dist.new_group(timeout=timedelta(seconds=60)), folder / run.__name__)
        passed.append(run.__name__)
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(passed))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
