"""Runs the job behind `snugfit train` in this process."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

from tiny_hub import save_model, sums, write_rows

from snugfit.commands.train import train
from snugfit.device_and_budget import resources_for
from snugfit.options.training import TrainOptions
from snugfit.training import job_setup


def settings_in(folder):
    model, data = save_model(folder / "model"), write_rows(folder / "sums.jsonl", sums())
    usual = {"model": str(model), "data": data, "out": folder / "run"}
    return lambda **given: TrainOptions(**usual | given)


def prepare(options, say):
    return job_setup.prepare(options, resources_for(options, say), say)


def run(settings, progress=lambda *_: None, evaluating=lambda *_: None):
    """Returns the lines of its metrics, and what it said."""
    said = []
    callbacks = {"progress": progress, "evaluating": evaluating, "working": lambda *_: None}
    train(settings, SimpleNamespace(say=said.append, making_way=nullcontext, **callbacks))
    lines = (settings.out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], "\n".join(said)


def contents(folder):
    files = filter(lambda path: path.is_file() and path.name != ".lock", folder.rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in files}
