"""Whole jobs on a GPU, against the same jobs with eager PyTorch taking each step."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from commands import invoke, workplace  # noqa: F401
from launching import torchrun
from tiny_classifiers import save_resnet, write_images
from tiny_hub import save_model, sums, tiny_decoder, write_rows
from tiny_jobs import JOBS

from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.step.step_runner import StepRunner
from snugfit.tracing.pytree import moved_to

pytestmark = pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")

COMMON = ("--steps", "6", "--batch-size", "4", "--lr", "3e-3")
KILLED_AFTER_STEP_5 = """
import os, signal
from snugfit.cli import app
from snugfit.training.train_state import TrainState

end_step = TrainState.end_step
TrainState.end_step = lambda self, step: (
    os.kill(os.getpid(), signal.SIGKILL) if step == 5 else end_step(self, step)
)
app.main()
"""
# One worker would otherwise skip all that passes between workers.
AS_ONE_OF_SEVERAL = """
import os, sys, torch
from snugfit.cli import app
from snugfit.distributed.process_group import Workers

torch.distributed.init_process_group(sys.argv.pop(1))
begin, start_sum = Workers.__init__, Workers.start_sum

def joining(self, group=None):
    self.has_company = group is not False
    begin(self, group)

def summing(self, vector, owner):
    print("summed on", vector.device.type)
    return start_sum(self, vector, owner)

Workers.__init__, Workers.start_sum = joining, summing
Workers.is_alone = property(lambda self: not getattr(self, "has_company", False))
try:
    app.main()
finally:
    torch.distributed.destroy_process_group()
"""


def losses(run):
    return [json.loads(x)["loss"] for x in Path(run, "metrics.jsonl").read_text().splitlines()]


def generation():
    save_model(Path("model"), tiny_decoder(hidden_size=32, head_dim=16))
    return "model", write_rows(Path("sums.jsonl"), sums()).name


def sequence_to_sequence():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=300, decoder_start_token_id=0, **sizes)
    save_model(Path("model"), transformers.T5ForConditionalGeneration(config))
    return "model", write_rows(Path("sums.jsonl"), sums()).name


def text_classification():
    return "encoder", "words.csv"


def multi_label_classification():
    rows = [{"text": text, "labels": [*{text[0], text[-1]}]} for text in ("ab", "bb", "ac") * 4]
    return "encoder", write_rows(Path("tags.jsonl"), rows).name


def regression():
    rows = [{"text": "a" * n, "score": n / 7} for n in range(1, 25)]
    return "encoder", write_rows(Path("scores.jsonl"), rows).name, "--task", "regression"


def image_classification():
    save_resnet(Path("resnet"))
    write_images(Path("images"))
    return "resnet", "images"


def eagerly(monkeypatch):
    def take(step, batch, update, weight):
        context = step.context
        loss = step.compiler._traces.job.loss_fn(step._model, moved_to(context.device.place, batch))
        (loss * weight).backward()
        if update:
            optimizer = context.updater.optimizer
            torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), context.options.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    monkeypatch.setattr(StepRunner, "_run_batch", take)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
@pytest.mark.parametrize(
    "task",
    [
        *(generation, sequence_to_sequence, text_classification),
        *(multi_label_classification, regression, image_classification),
    ],
)
def test_each_task_gives_eagers_losses(task, precision, tolerance, monkeypatch):
    model, data, *options = task()
    job = ("train", model, data, *options, *COMMON, "--precision", precision)
    invoke(*job, "--out", "planned")
    eagerly(monkeypatch)
    invoke(*job, "--out", "eager")
    assert losses("planned") == pytest.approx(losses("eager"), rel=tolerance)
    scored = ("eval", "planned", data, "--json", "--device")
    found, expected = (json.loads(invoke(*scored, place))["loss"] for place in ("cuda", "cpu"))
    assert found == pytest.approx(expected, rel=max(tolerance, 2e-3))


@pytest.mark.parametrize("task", JOBS)
def test_each_task_with_other_passes_gives_the_cpus_losses(task):
    model, data, *options = task()
    job = ("train", model, data, *options, *COMMON, "--precision", "float32", "--holdout", "0")
    for place in ("cuda", "cpu"):
        invoke(*job, "--device", place, "--out", place)
    assert losses("cuda") == pytest.approx(losses("cpu"), abs=1e-3)
    scored = ("eval", "cuda", data, "--json", "--device")
    found, expected = (json.loads(invoke(*scored, place))["loss"] for place in ("cuda", "cpu"))
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_killed_run_resumes_with_eagers_losses(monkeypatch):
    job = ("train", *generation(), *COMMON, "--lora-dropout", "0.1", "--save-every", "3")
    command = [sys.executable, "-c", KILLED_AFTER_STEP_5, *job, "--out", "killed"]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "step 3" in invoke(*job, "--out", "killed")
    eagerly(monkeypatch)
    invoke(*job, "--out", "eager")
    assert losses("killed") == pytest.approx(losses("eager"), rel=1e-4)


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:nccl", "nccl", "gloo"])
def test_one_worker_that_sends_its_gradients_has_eagers_losses(backend, monkeypatch):
    if "nccl" in backend and not torch.distributed.is_nccl_available():
        pytest.skip("needs NCCL")
    job = ("train", *generation(), *COMMON, "--full")
    Path("worker.py").write_text(AS_ONE_OF_SEVERAL)
    finished = torchrun(1, "worker.py", backend, *job, "--out", "worker")
    assert finished.returncode == 0, finished.stderr
    assert f"summed on {'cuda' if 'nccl' in backend else 'cpu'}" in finished.stdout
    eagerly(monkeypatch)
    invoke(*job, "--out", "eager")
    assert losses("worker") == pytest.approx(losses("eager"), rel=1e-4)
