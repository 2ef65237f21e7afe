import csv
import json
import logging
import sys

import pytest
import torch
from oracle import squared
from tiny import Function, blocks, eagerly
from torch import nn

import snugfit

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


def test_a_file_that_the_step_opens_and_keeps_loses_no_line(tmp_path):
    model, path = blocks(2), tmp_path / "log"
    model.log = None

    def loss_fn(model, x):
        if model.log is None:
            model.log = path.open("a")
            print("header", file=model.log)
        print(len(x), file=model.log)
        return squared(model, x)

    step = snugfit.TrainStep(model, loss_fn=loss_fn)
    for rows in (3, 4, 5):
        step(torch.ones(rows, 16))
    model.log.close()
    assert [*dict.fromkeys(path.read_text().split())] == ["header", "3", "4", "5"]
