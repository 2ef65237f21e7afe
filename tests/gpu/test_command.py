"""The command on a GPU, against the same command on the CPU."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from commands import invoke, workplace  # noqa: F401
from launching import torchrun
from tiny_classifiers import save_resnet, write_images
from tiny_hub import save_model, sums, write_rows
from typer.testing import CliRunner

from snugfit.cli import app
from snugfit.devices.registry import device_named
from snugfit.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")


def losses(run, name="loss"):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


@pytest.fixture
def job(tmp_path):
    save_model(tmp_path / "model")
    write_rows(tmp_path / "sums.jsonl", sums())
    return ("train", "model", "sums.jsonl", "--lr", "1e-2", "--batch-size", "3", "--steps", "4")


@pytest.mark.parametrize(
    "options",
    [
        ("--eval", "sums.jsonl", "--eval-every", "2", "--pack"),
        ("--full", "--budget", "min", "--accumulate", "2"),
        ("--quantize", "8"),
    ],
)
def test_a_gpu_is_the_default_and_learns_what_the_processor_does(job, options):
    said = invoke(*job, *options, "--out", "gpu")
    assert "--budget is the memory that PyTorch reserves on it" in said
    assert "The GPU path is untested" in said
    assert "of GPU memory" in said
    invoke(*job, *options, "--out", "host", "--device", "cpu")
    for name in ("loss", "eval_loss"):
        assert losses("gpu", name) == pytest.approx(losses("host", name), rel=2e-3)
    answers = [
        invoke("predict", "gpu", "1 + 2", "--max-new-tokens", "4", "--device", device)
        for device in ("cuda", "cpu")
    ]
    assert answers[0] == answers[1]


def test_a_gpu_without_bfloat16_scales_its_loss_and_resumes(job, monkeypatch):
    monkeypatch.setattr(device_named("cuda"), "has_bfloat16", False)
    job = (*job, "--precision", "bfloat16", "--lora-dropout", "0.1", "--schedule", "constant")
    said = invoke(*job, "--out", "whole")
    assert "no bfloat16, so it computes in float16, and trains with loss scaling" in said
    invoke(*job, "--out", "broken", "--steps", "2")
    invoke(*job, "--out", "broken")
    assert losses("broken") == pytest.approx(losses("whole"), rel=1e-5)
    assert "_growth_tracker" in Path("whole/checkpoints/step-000004/checkpoint.json").read_text()


def test_a_run_goes_on_on_another_device_and_says_so(job):
    job = (*job, "--schedule", "constant")
    invoke(*job, "--out", "run", "--steps", "2", "--device", "cpu")
    assert "to rounding, not bit for bit: the GPU was none, and is" in invoke(*job, "--out", "run")
    assert ", and is none" in invoke(*job, "--out", "run", "--steps", "5", "--device", "cpu")


def test_classifiers_train_and_answer(tmp_path):
    save_resnet(tmp_path / "resnet")
    write_images(tmp_path / "images")
    for model, data, given in (("encoder", "words.csv", "aa"), ("resnet", "images", "images")):
        invoke("train", model, data, "--out", f"{model}-run", "--steps", "2", "--batch-size", "4")
        found = [
            json.loads(invoke("eval", f"{model}-run", data, "--json", "--device", device))["loss"]
            for device in ("cuda", "cpu")
        ]
        assert found[0] == pytest.approx(found[1], rel=1e-2)
        assert invoke("predict", f"{model}-run", given)


def test_an_encoder_and_a_decoder_answer(job, tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=300, decoder_start_token_id=0, **sizes)
    save_model(tmp_path / "t5", transformers.T5ForConditionalGeneration(config))
    invoke("train", "t5", *job[2:], "--out", "run")
    asked = ("predict", "run", "1 + 2", "--max-new-tokens", "3", "--device")
    assert invoke(*asked, "cuda") == invoke(*asked, "cpu")


def test_a_plan_is_for_the_gpus_memory(job):
    found = json.loads(invoke("plan", *job[1:], "--json"))
    assert "other tensors and workspaces" in found["memory"]
    invoke(*job, "--out", "run", "--budget", f"{found['minimum_bytes']}")
    assert max(losses("run", "peak_bytes")) <= found["minimum_bytes"]


def test_a_missing_gpu_is_named(job):
    with pytest.raises(UsageError, match=r"There is no cuda:99: this machine has cuda:0"):
        invoke(*job, "--out", "run", "--device", "cuda:99")


def test_two_workers_give_the_losses_of_one(job):
    """With one GPU they share it, which NCCL refuses, so their tensors go by gloo."""
    Path("shared.py").write_text(
        "import torch\nfrom snugfit.cli import app\n"
        "torch.distributed.is_nccl_available = lambda: False\napp.main()"
    )
    command = ("-m", "snugfit", *job)
    if torch.cuda.device_count() < 2:
        command = ("shared.py", *job, "--device", "cuda:0")
    finished = torchrun(2, *command, "--full", "--out", "two")
    assert finished.returncode == 0, finished.stderr
    assert "of GPU memory" in finished.stdout
    invoke(*job, "--full", "--out", "one")
    assert losses("two") == pytest.approx(losses("one"), rel=1e-4)


def test_a_step_is_checked_before_the_first_job(job, monkeypatch, tmp_path):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "new"))
    first, second = (CliRunner().invoke(app.app, [*job, "--out", run]) for run in "ab")
    assert (first.exit_code, second.exit_code) == (0, 0), first.exception
    assert f"({torch.cuda.get_device_name()}), so it checks a step" in first.stderr
    assert "checks a step" not in second.stderr
