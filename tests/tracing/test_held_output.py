import csv
import itertools
import json
import logging
import os
import subprocess
import sys
import types

import pytest
import torch
from oracle import squared
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import Function, blocks, eagerly
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import snugfit
from snugfit.tracing.python_state import PythonState

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")


def reporting(loss):
    print(f"loss {loss:.6f}")
    logging.getLogger("training").warning("loss %.6f", loss)
    return loss


STEPS = {
    "a read": lambda m, x: reporting(squared(m, x)),
    "an eager loss": eagerly(lambda m, x: reporting(squared(m, x))),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("exact", [False, True])
def test_each_step_prints_and_logs_once_with_its_real_values(name, exact, capsys, caplog):
    step = snugfit.TrainStep(blocks(2), loss_fn=STEPS[name], exact=exact)
    step.plan(torch.ones(3, 16))
    expected = [f"loss {step(torch.randn(rows, 16)):.6f}" for rows in (3, 3, 4, 5, 6)]
    assert capsys.readouterr().out.splitlines() == expected
    assert [r.message for r in caplog.records if r.name == "training"] == expected


def test_a_step_that_is_only_traced_prints_once_and_so_does_an_eager_module(capsys):
    inner = Function(eagerly(lambda m, x: print("inner") or m.a(x)), a=nn.Linear(4, 4))
    for model in (nn.Linear(4, 4), nn.Sequential(inner)):
        step = snugfit.TrainStep(model, loss_fn=lambda m, x: print("loss") or squared(m, x))
        for rows in (3, 3, 4):
            step(torch.ones(rows, 4))
    assert capsys.readouterr().out.split() == ["loss"] * 3 + ["loss", "inner"] * 3


def test_what_a_failing_step_printed_comes_out(capsys):
    step = snugfit.TrainStep(nn.Linear(4, 4), loss_fn=lambda m, x: print("here") or m(x).sum())
    with pytest.raises(snugfit.SnugfitError, match="fails in plain PyTorch too"):
        step(torch.ones(5))
    assert capsys.readouterr().out == "here\n"
    assert type(sys.stdout).__name__ != "_Stream"


def appending(path, _file):
    def write(text):
        is_new = not path.exists()
        with path.open("a") as file:
            file.write("header\n" * is_new + text + "\n")

    return write


def reading_back(path, _file):
    def write(text):
        for part in (text, "\n"):
            with path.open("a+") as file:
                file.write("header\n" * (not file.tell()) + part)
        assert path.read_text().split()[-1] == text

    return write


def flagged(path, _file):
    state = {"header": "header\n"}

    def write(text):
        with path.open("a") as file:
            file.write(state.pop("header", "") + text + "\n")

    return write


def by_csv(_path, file):
    writer = csv.DictWriter(file, ["header"], lineterminator="\n")
    writer.writeheader()
    return lambda text: writer.writerow({"header": text})


def by_print(_path, file):
    print("header", file=file)
    return lambda text: print(text, file=file, flush=True)


def by_json(_path, file):
    file.write("header\n")
    files = {"loss": file}
    return lambda text: (json.dump(float(text), files["loss"]), files["loss"].write("\n"))


@pytest.mark.parametrize("writer", [appending, reading_back, flagged, by_csv, by_print, by_json])
@pytest.mark.parametrize("wrap", [lambda loss_fn: loss_fn, eagerly])
def test_each_step_adds_one_line_to_a_file(writer, wrap, tmp_path):
    with (tmp_path / "open").open("w") as file:
        write = writer(tmp_path / "new", file)

        def loss_fn(model, x):
            write(f"{(loss := squared(model, x)).item():.6f}")
            return loss

        step = snugfit.TrainStep(blocks(2), loss_fn=wrap(loss_fn))
        step.plan(torch.ones(3, 16))
        expected = [float(f"{step(torch.randn(rows, 16)):.6f}") for rows in (3, 3, 4, 5, 6)]
    header, *lines = "".join(path.read_text() for path in tmp_path.iterdir()).split()
    assert (header, [*map(float, lines)]) == ("header", expected)


@pytest.mark.parametrize("mode", "aw")
@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_file_that_the_step_opens_and_keeps_has_each_line_once(
    mode, is_planned, is_hidden, tmp_path
):
    model, path, opened = blocks(2), tmp_path / "log", []
    # No snapshot can reach what a generator holds.
    hidden = (item for item in [{}] for _ in itertools.count())

    def loss_fn(model, x):
        state = next(hidden) if is_hidden else vars(model)
        if "log" not in state:
            opened.append(state.setdefault("log", path.open(mode)))
            print("header", file=state["log"])
        print(len(x), file=state["log"])
        return squared(model, x)

    step = snugfit.TrainStep(model, loss_fn=loss_fn)
    if is_planned:
        step.plan(torch.ones(3, 16))
    for rows in (3, 4, 5):
        step(torch.ones(rows, 16))
    opened[-1].close()
    assert path.read_text().split() == ["header", "3", "4", "5"]


@pytest.mark.parametrize("wrap", [lambda loss_fn: loss_fn, eagerly])
def test_tensorboard_gets_one_point_for_each_step(wrap, tmp_path):
    with SummaryWriter(tmp_path) as writer:

        def loss_fn(model, x):
            writer.add_scalar("loss", loss := squared(model, x), len(x))
            return loss

        step = snugfit.TrainStep(blocks(2), loss_fn=wrap(loss_fn))
        step.plan(torch.ones(3, 16))
        expected = [(rows, step(torch.randn(rows, 16)).item()) for rows in (3, 3, 4, 5, 6)]
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == expected


def test_a_tracker_that_is_handed_tensors_gets_their_values_once(monkeypatch, tmp_path):
    class Run:
        def log(self, metrics, step=None):
            assert "torch" not in str(type(metrics["loss"]))
            with (tmp_path / "run").open("ab") as file:
                file.write(b"%d %.6f %d\n" % (step, metrics["loss"], metrics["rows"].sum()))

    monkeypatch.setitem(sys.modules, "trackio.run", types.SimpleNamespace(Run=Run))
    run = Run()

    def loss_fn(model, x):
        run.log({"loss": (loss := squared(model, x)), "rows": x[:, 0] == x[:, 0]}, step=len(x))
        assert "torch" in str(type(loss))
        return loss

    step = snugfit.TrainStep(blocks(2), loss_fn=loss_fn)
    expected = [f"{n} {step(torch.randn(n, 16)):.6f} {n}" for n in (3, 3, 4, 5)]
    assert (tmp_path / "run").read_text().splitlines() == expected


def test_a_package_installed_for_the_user_alone_is_a_library(tmp_path):
    folder = tmp_path / "site-packages"
    check = f"from snugfit.tracing.bytecode import *; exit(is_users_file({str(folder / 'a.py')!r}))"
    paths = os.pathsep.join([str(folder), *sys.path])
    subprocess.run(
        [sys.executable, "-c", check], env=os.environ | {"PYTHONPATH": paths}, check=True
    )


def test_a_trackers_own_state_is_never_rolled_back(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        state = PythonState({"a loss": lambda: writer.log_dir})
        writer.log_dir = "changed by its thread"
        assert state.first_change() is None
