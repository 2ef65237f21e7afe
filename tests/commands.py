"""Runs the command in this process, in a folder that has an encoder and a table."""

from pathlib import Path

import pytest
import torch
from tiny_classifiers import save_encoder, words, write_table
from tiny_hub import byte_tokenizer
from typer.testing import CliRunner

from snugfit.cli import app
from snugfit.display import libraries
from snugfit.options.training import TrainOptions


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(libraries, "quieten", lambda: None)
    save_encoder(tmp_path / "encoder")
    write_table(tmp_path / "words.csv", words())


def invoke(*arguments, **options):
    return CliRunner().invoke(app.app, arguments, catch_exceptions=False, **options).stdout


def job(model="encoder", data="words.csv", out="run", **given):
    return TrainOptions(model=model, data=Path(data), out=Path(out), **{"batch_size": 8} | given)


def scores_of(model, texts):
    with torch.no_grad():
        return torch.cat([model(**byte_tokenizer()(t, return_tensors="pt")).logits for t in texts])
