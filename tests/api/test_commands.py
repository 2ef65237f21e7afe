"""The commands as functions."""

import gc
import json
import sys
import weakref
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from commands import invoke, workplace  # noqa: F401
from PIL import Image
from tiny_classifiers import COLOURS, save_resnet, words, write_images
from tiny_hub import save_model, sums, write_rows
from tiny_jobs import vision_language

import snugfit
from snugfit import system
from snugfit.api import commands
from snugfit.sizes import GIB, MIB
from snugfit.training.job import Job

ROWS = [{"text": text, "label": label} for text, label in words()[1:]]


def examples_of(model, data, **options):
    """The digest of what would be trained on, and of what would be held out."""
    from snugfit.device_and_budget import Resources
    from snugfit.training.job_setup import read_job

    (folder := Path(f"rows-{len([*Path().iterdir()])}")).mkdir()
    found = read_job(commands._job("", folder, model, data, None, options), Resources(), print).data
    return found.examples.digest(), found.held_out and found.held_out.digest()


def test_rows_train_as_the_command_trains_their_file_and_the_figures_come_back(capsys):
    threads = torch.get_num_threads()
    state = torch.get_rng_state()
    run = snugfit.train("encoder", ROWS, out="a", learning_rate=1e-2, epochs=2, threads=threads + 1)
    assert "Saved the adapter" in capsys.readouterr().out
    assert (torch.get_num_threads(), torch.equal(state, torch.get_rng_state())) == (threads, True)
    invoke("train", "encoder", "words.csv", "--out", "b", "--lr", "1e-2", "--epochs", "2")
    lines = [*map(json.loads, Path("b/metrics.jsonl").read_text().splitlines())]
    assert [x["loss"] for x in run.history] == pytest.approx([x["loss"] for x in lines], abs=1e-5)
    assert (run.step, run.loss) == (len(lines), run.history[-1]["loss"])
    assert run.metrics["loss"] == run.history[-1]["eval_loss"] != run.start["loss"]
    assert run.peak_bytes >= max(line["peak_bytes"] for line in run.history)
    assert "data" not in json.loads(Path("a/run.json").read_text())["options"]

    capsys.readouterr()
    scores = snugfit.evaluate(run, ROWS, quiet=True)
    answers = snugfit.predict(run, [row["text"] for row in ROWS], quiet=True)
    assert capsys.readouterr().out == ""
    right = [answer["label"] == row["label"] for answer, row in zip(answers, ROWS, strict=True)]
    assert scores["accuracy"] == pytest.approx(np.mean(right))
    assert snugfit.predict(run, ROWS[:1])[0]["label"] == answers[0]["label"]
    assert snugfit.export(run, out="whole", format="merged").out == Path("whole")
    assert snugfit.predict("whole", ROWS[0]["text"])[0]["label"] == answers[0]["label"]


def test_each_kind_of_table_gives_the_same_examples():
    table, expected = datasets.Dataset.from_list(ROWS), examples_of("encoder", "words.csv")
    kinds = (
        ROWS,
        iter(ROWS),
        table,
        table.class_encode_column("label").with_format("numpy"),
        table.to_iterable_dataset(),
        pd.DataFrame(ROWS),
        [ROWS[:20], table.select(range(20, len(ROWS)))],
    )
    assert [examples_of("encoder", kind) for kind in kinds] == [expected] * len(kinds)
    both = datasets.DatasetDict(train=table, test=table.select(range(5)))
    assert examples_of("encoder", both) == examples_of("encoder", "words.csv", eval=ROWS[:5])


def test_rows_may_hold_images():
    model, path = vision_language()
    rows = [*map(json.loads, Path(path).read_text().splitlines())]
    rows = [row | {"image": Image.new("RGB", (40, 20), COLOURS[row["completion"]])} for row in rows]
    losses = [
        snugfit.evaluate(model, data, quiet=True)["loss"]
        for data in (path, rows, datasets.Dataset.from_list(rows))
    ]
    assert losses == [losses[0]] * 3


def test_rows_of_images_and_labels_train_a_classifier():
    save_resnet(Path("resnet")), write_images(Path("photos"), 2)
    paths = sorted(Path("photos").glob("*/*"))
    for cells in (paths, [*map(Path.read_bytes, paths)]):
        rows = [{"label": p.parent.name, "image": c} for p, c in zip(paths, cells, strict=True)]
        assert examples_of("resnet", rows) == examples_of("resnet", "photos")


def test_a_missing_cell_of_a_frame_is_a_bad_row():
    frame = pd.DataFrame([*ROWS, {"text": "a"}]).convert_dtypes()
    assert examples_of("encoder", frame, skip_bad_rows=True) == examples_of("encoder", ROWS)


def test_an_earlier_peak_is_not_held_against_a_job_and_a_refusal_keeps_nothing(monkeypatch):
    save_model(Path("model"))
    monkeypatch.setattr(system._own, "high_water_bytes", lambda: 100 * GIB)
    models, started = [], Job.choose_lengths
    monkeypatch.setattr(
        Job, "choose_lengths", lambda job: (models.append(weakref.ref(job.model)), started(job))[1]
    )
    with pytest.raises(snugfit.BudgetError) as caught:
        snugfit.train("model", sums(), out="run", budget="64MiB", steps=1)
    gc.collect()
    assert (models[0](), caught.value.minimum_bytes < 100 * GIB) == (None, True)
    budget = caught.value.minimum_bytes + 200 * MIB
    assert snugfit.train("model", sums(), out="run", budget=budget, steps=1).peak_bytes < budget


def test_a_job_file_is_taken_too():
    save_model(Path("model")), write_rows(Path("sums.jsonl"), sums())
    Path("job.yaml").write_text("model: model\ndata: sums.jsonl\nepochs: 9")
    assert snugfit.plan(config="job.yaml", steps=3)["steps"] == 3


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (torch.nn.Linear(1, 1), ROWS, {}, "not a Linear. Save it .* snugfit.TrainStep"),
        (
            "encoder",
            ROWS,
            {"bugdet": 1},
            "snugfit.train: there is no option 'bugdet'. Did you mean",
        ),
        ("encoder", ROWS, {"epochs": "many"}, "epochs must be a number"),
        ("encoder", ROWS, {"steps": True}, "steps must be a whole number"),
        ("encoder", [], {}, "data has no rows"),
        ("encoder", {"text": ["a"]}, {}, "data is a dict. Give a path"),
        ("encoder", [*ROWS, "a"], {}, "data, row 37 is a str"),
        ("encoder", [{"text": sys}], {}, "data, row 1: it holds a module"),
        ("encoder", [*ROWS, {"text": "a"}], {}, "^data.jsonl, line 37: it has no field 'label'"),
        ("encoder", ["A text. " * 99], {}, "list of texts is taken for paths"),
        ("encoder", ROWS, {"scratch": []}, "scratch must be a path"),
        ("encoder", None, {}, "needs data and a folder"),
    ],
)
def test_a_bad_argument_is_named(model, data, options, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.train(model, data, out="run", **options)
    assert not Path("run").exists()
