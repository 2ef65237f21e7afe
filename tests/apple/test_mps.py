"""Steps and commands on Apple's GPU, against eager PyTorch there and the CPU."""

import json
import re
from pathlib import Path

import pytest
import torch
from commands import invoke, workplace  # noqa: F401
from oracle import adamw, assert_like_eager
from outside import run_measured
from tiny import blocks, language_model, next_word_loss, word_batches
from tiny_classifiers import save_resnet, write_images
from tiny_hub import save_model, sums, tiny_decoder, write_rows
from tiny_jobs import dpo, embedding, whisper

import snugfit
from snugfit import private_torch
from snugfit.devices.cpu import CPU
from snugfit.devices.registry import device_named
from snugfit.errors import UsageError
from snugfit.graph.values import Role
from snugfit.tracing.pytree import moved_to

pytestmark = pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")
SHORT = ("--steps", "4", "--batch-size", "4", "--lr", "3e-3", "--holdout", "0", "--skip-doctor")


def losses(run):
    return [json.loads(x)["loss"] for x in Path(run, "metrics.jsonl").read_text().splitlines()]


def generation(*options):
    save_model(Path("model"), tiny_decoder())
    return "model", write_rows(Path("sums.jsonl"), sums()).name, *options


def paged_whole():
    return generation("--full", "--budget", "min", "--accumulate", "2")


def quantized():
    return generation("--quantize", "4", "--budget", "min")


def texts():
    return "encoder", "words.csv"


def images():
    save_resnet(Path("resnet"))
    write_images(Path("images"))
    return "resnet", "images"


def test_it_is_used_only_when_asked_for():
    assert device_named(None) is CPU
    assert device_named("mps").place.type == "mps"
    with pytest.raises(UsageError, match="There is no mps:1"):
        device_named("mps:1")
    with pytest.raises(UsageError, match="--host-budget is for a job on a GPU with memory of its"):
        invoke("train", *texts(), *SHORT, "--out=run", "--device=mps", "--host-budget=1GiB")


def test_it_has_no_float64():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1, device="mps").double()


def test_its_generator_is_the_one_that_it_draws_from():
    state, drawn = private_torch.mps_generator().get_state(), torch.rand(3, device="mps")
    private_torch.mps_generator().set_state(state)
    assert torch.equal(torch.rand(3, device="mps"), drawn)


@pytest.mark.parametrize("exact", [False, True])
def test_the_smallest_step_is_eagers_and_pages_no_weight_that_is_trained(exact):
    device_named("mps")
    model = language_model(8000, 64).to("mps")
    batches = [moved_to(torch.device("mps"), b) for b in word_batches(3, (4, 128), 8000)]
    options = {"optimizer": adamw, "clip_norm": 1.0, "exact": exact, "budget": "min"}
    plan = assert_like_eager(model, batches, next_word_loss, config=None, tolerance=1e-4, **options)
    assert {v.role for v in plan.graph.values if v.tier.is_paged} == {Role.OPTIMIZER_STATE}
    assert (plan.pooled, plan.pinned_bytes) == (False, 0)
    assert any(step.tiling for step in plan.steps) != exact
    assert "GPU memory" not in str(plan)


def test_a_host_budget_is_refused():
    with pytest.raises(UsageError, match="host budget is for a model on a GPU with memory"):
        snugfit.TrainStep(blocks().to("mps"), host_budget="1GiB")


@pytest.mark.parametrize(
    "task", [generation, paged_whole, quantized, texts, images, dpo, embedding, whisper]
)
def test_a_job_has_the_cpus_losses(task):
    model, data, *options = task()
    for place in ("cpu", "mps"):
        job = (model, data, *options, *SHORT, "--precision=float32", f"--device={place}")
        said = invoke("train", *job, "--out", place)
    assert "--budget is the memory of the whole process. Apple's GPU is untested" in said
    if task is not texts:
        assert losses("mps") == pytest.approx(losses("cpu"), abs=2e-3)
    scored = ("eval", "mps", data, "--json", "--skip-doctor", "--device")
    found, expected = (json.loads(invoke(*scored, place))["loss"] for place in ("mps", "cpu"))
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_run_in_bfloat16_resumes_with_its_dropout_and_answers():
    job = ("train", *generation(), *SHORT, "--device=mps", "--precision=bfloat16")
    job = (*job, "--lora-dropout=0.3")
    invoke(*job, "--out=whole")
    invoke(*job, "--out=halves", "--max-minutes=1e-9")
    torch.manual_seed(1)
    assert "from step 1" in invoke(*job, "--out=halves")
    assert losses("halves") == pytest.approx(losses("whole"), rel=1e-5)
    asked = ("predict", "whole", "1 + 2", "--max-new-tokens=4", "--precision=float32")
    answers = {invoke(*asked, "--skip-doctor", "--device", place) for place in ("cpu", "mps")}
    assert len(answers) == 1


def test_the_whole_process_keeps_the_budget_that_a_refusal_names():
    job = ("-m", "snugfit", "train", *generation(), *SHORT[:-1], "--device=mps", "--out=run")
    save_model(Path("model"), tiny_decoder(vocab_size=100_000))
    refusal = run_measured(*job, "--budget=100MiB").stderr
    assert "untested on this machine (Apple's GPU), so it checks a step" in refusal
    budget = int(re.search(r"Try --budget (\d+)MiB", refusal)[1])
    finished = run_measured(*job, f"--budget={budget}MiB")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.peak_bytes <= budget * 2**20
