"""A varied dozen of `benchmarks/zoo.py`, which has every architecture."""

import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore")

PLANNED = [
    *[("causal", name) for name in ("mamba", "mixtral", "gemma3_text", "opt", "rwkv")],
    *[("masked", name) for name in ("deberta-v2", "modernbert")],
    *[("seq2seq", name) for name in ("bart", "switch_transformers")],
    *[("image", name) for name in ("segformer", "poolformer")],
]


@pytest.fixture
def zoo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("zoo")


@pytest.mark.parametrize(("kind", "name"), [*PLANNED, ("causal", "jetmoe")])
def test_an_architecture_trains_as_in_eager_pytorch(zoo, kind, name):
    found = zoo.judge(kind, name, {})
    assert found["verdict"] == ("planned" if (kind, name) in PLANNED else "opaque"), found


def test_the_zoo_notices_a_wrong_gradient(zoo, monkeypatch):
    call = zoo.snugfit.TrainStep.__call__
    monkeypatch.setattr(zoo.snugfit.TrainStep, "__call__", lambda *a: call(*a, weight=1.01))
    assert zoo.judge("causal", "gpt2", {})["verdict"] == "wrong"
