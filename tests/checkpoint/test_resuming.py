"""A job that is stopped and resumed ends with the bits of one that was not."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import adamw, assert_same, optimizer_state, squared
from outside import run_measured
from stored import store
from tiny import blocks, language_model, next_word_loss, noise, word_batches
from torch import nn
from torch.optim import lr_scheduler as schedulers

import snugfit
from snugfit.checkpoint import save_load
from snugfit.compiler import autotuning
from snugfit.step.checkpoint_link import numerics_of
from snugfit.weights.scratch import locate

HERE = Path(__file__).parent


def test_stopped_after_each_step_and_resumed_in_a_new_process(tmp_path):
    subprocess.run([sys.executable, HERE / "resume_job.py", tmp_path], check=True)
    for loop in ("plain", "planned"):
        assert_same(
            *(torch.load(tmp_path / loop / run / "final.bin") for run in ("broken", "unbroken"))
        )


@pytest.mark.skipif(sys.platform != "linux", reason="the meter is tested on Linux")
def test_saving_and_restoring_twice_the_spare_memory_stay_within_the_budget(tmp_path):
    finished = run_measured(HERE / "memory_job.py", tmp_path)
    assert finished.returncode == 0, finished.stderr
    first, second, budget_bytes = map(int, finished.stdout.split())
    assert (first, second) == (0, 1)
    assert finished.peak_bytes <= budget_bytes


def assert_resumes(folder, start, steps=4, stop=2):
    """`start()` gives a model, an optimizer, a scheduler, and a function that takes a step."""
    ends = []
    for run, stops in (("unbroken", [steps]), ("broken", [stop, steps])):
        for last in stops:
            torch.manual_seed(0)
            model, optimizer, scheduler, advance = start()
            checkpoints = snugfit.Checkpointer(folder / run, model, optimizer, scheduler)
            for number in range(checkpoints.restore(), last):
                advance(number)
            checkpoints.save(last)
        ends.append(model.state_dict() | optimizer_state(optimizer))
    assert_same(*ends)
    return model, optimizer


@pytest.mark.parametrize(
    ("kind", "schedule"),
    [
        (torch.optim.Adam, lambda o: schedulers.MultiStepLR(o, [1, 3])),
        (torch.optim.NAdam, lambda o: schedulers.LambdaLR(o, lambda n: 1 / (n + 1))),
        (torch.optim.Adafactor, lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3)),
        (torch.optim.RMSprop, lambda o: schedulers.CyclicLR(o, 1e-3, 1e-2, 2)),
        (torch.optim.Adagrad, lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o)])),
    ],
)
def test_optimizers_and_schedulers_in_a_plain_loop(tmp_path, kind, schedule):
    def start():
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout()).to(
            memory_format=torch.channels_last
        )
        optimizer = kind(model.parameters())
        scheduler = schedule(optimizer)

        def advance(_):
            squared(model, torch.randn(2, 3, 5, 5)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        return model, optimizer, scheduler, advance

    model, optimizer = assert_resumes(tmp_path, start)
    like_the_weight = (
        t for t in optimizer.state[model[0].weight].values() if t.shape == (4, 3, 3, 3)
    )
    assert all(t.stride() == model[0].weight.stride() for t in like_the_weight)


@pytest.mark.parametrize("filed", [False, True])
def test_paged_weights_and_state_stopped_in_the_middle_of_an_accumulation(tmp_path, filed):
    def start():
        model, batches = language_model(2000, 64), word_batches(4, words=2000)
        if filed:
            (home := tmp_path / f"home{len(list(tmp_path.iterdir()))}").mkdir()
            store(model.parameters(), home)
        optimizer = adamw(model.parameters())
        step = snugfit.TrainStep(
            model, optimizer, budget="min", loss_fn=next_word_loss, clip_norm=0.1
        )
        return model, optimizer, None, lambda n: step(batches[n], update=n % 2 == 1)

    model, optimizer = assert_resumes(tmp_path, start, stop=3)
    assert locate(optimizer.state[model[0].weight]["exp_avg"])


def test_what_is_paged_or_recomputed_changes_no_bit(tmp_path):
    """That is why only the other choices need recording."""
    ends = []
    for budget in ("min", "64GiB"):
        torch.manual_seed(0)
        model, batches = blocks(2, 300), noise(8, 300, count=4)
        optimizer = adamw(model.parameters())
        step = snugfit.TrainStep(model, optimizer, budget=budget, loss_fn=squared, clip_norm=0.01)
        for number, batch in enumerate(batches):
            step(batch, update=number != 1)
        ends.append(model.state_dict() | optimizer_state(optimizer))
        assert bool(locate(model[0].up.weight)) == (budget == "min")
    assert_same(*ends)


def kernels_and_tiles(plan):
    tiles = [step.tiling.rows for step in plan.steps if step.tiling]
    return {step.cost.kernel for step in plan.all_steps()}, tiles


@pytest.mark.parametrize("step_comes_first", [False, True])
def test_the_recorded_kernels_and_tiles_are_kept_whatever_timing_says(
    tmp_path, monkeypatch, step_comes_first, without_compiler
):
    model, (batch,) = language_model(1500, 64, 1), word_batches(1, (2, 128), 1500)

    def make_step(favourite, tiles):
        monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / favourite))
        monkeypatch.setattr(autotuning, "_measured", {})
        monkeypatch.setattr(autotuning, "_score", lambda cost: cost.kernel != favourite)
        step = snugfit.TrainStep(model, loss_fn=next_word_loss)
        step._runner.context.current_numerics()
        if tiles:
            step.plan(batch)
            numerics = numerics_of(model)
            numerics.tiles, numerics.generation = dict.fromkeys(numerics.tiles, tiles), 1
        return step

    recorded = kernels_and_tiles(make_step("onednn", 3).plan(batch))
    snugfit.Checkpointer(tmp_path / "saved", model).save(1)
    assert ("onednn" in recorded[0], recorded[1]) == (True, [32])

    step = make_step("plain", None)
    free = kernels_and_tiles(step.plan(batch))
    assert free[0] == {"plain"}
    if not step_comes_first:
        del step
    snugfit.Checkpointer(tmp_path / "saved", model).restore()
    step = step if step_comes_first else make_step("plain", None)
    assert kernels_and_tiles(step.plan(batch)) == recorded
    assert not any("rounding" in note for note in step.plan(batch).notes)


def test_restored_micro_batches_are_kept_and_still_reported_and_checked(tmp_path):
    model, batch = blocks(1), torch.randn(8, 16)

    def restored(loss_fn):
        def split(batch, count):
            return [(piece, len(piece) / len(batch)) for piece in batch.chunk(count)]

        step = snugfit.TrainStep(model, loss_fn=loss_fn, split=split)
        snugfit.Checkpointer(tmp_path, model).restore()
        return step.plan(batch)

    assert restored(squared).micro_batches == 1
    numerics_of(model).micro_batches = dict.fromkeys(numerics_of(model).micro_batches, 4)
    snugfit.Checkpointer(tmp_path, model).save(1)
    with pytest.warns(snugfit.SnugfitWarning, match="other dropout masks"):
        assert restored(squared).micro_batches == 4
    assert restored(lambda model, x: model(x).std()).micro_batches == 1


def test_another_budget_or_processor_is_reported(tmp_path):
    model, batch = blocks(1), torch.ones(2, 16)
    snugfit.TrainStep(model, budget="64GiB", loss_fn=squared)(batch)
    path = snugfit.Checkpointer(tmp_path, model).save(1) / "checkpoint.json"
    record = save_load.FORMAT.read(path)
    record["state"]["choices"]["conditions"]["the processor"] = "an abacus"
    save_load.FORMAT.write(path, json.loads(json.dumps(record)))
    step = snugfit.TrainStep(model, budget="32GiB", loss_fn=squared)
    snugfit.Checkpointer(tmp_path, model).restore()
    shown = str(step.plan(batch))
    assert "to rounding, not bit for bit: the CPU was an abacus" in shown
    assert "the budget was 65536 MiB, and is 32768 MiB" in shown
