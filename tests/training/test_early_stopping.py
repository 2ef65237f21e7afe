"""Runs whose held-out loss is scripted: early stopping, and the strategy that thaws."""

import json
from dataclasses import replace

import pytest
import torch
from runs import run, settings_in
from tiny_hub import save_model, tiny_decoder

import snugfit
from snugfit.commands.verify import verify
from snugfit.models.model_reference import resolve
from snugfit.training.loop import TrainingLoop

IDS = torch.arange(3, 20)[None]


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Takes the held-out loss at each step that has one, and the job's options."""

    def job(losses, **options):
        evaluation = TrainingLoop._evaluation
        monkeypatch.setattr(
            TrainingLoop,
            "_evaluation",
            lambda self: replace(evaluation(self), loss=losses[self._done]),
        )
        return settings(**{"lr": 0.02, "eval_every": 2, "keep": 1} | options)

    settings = settings_in(tmp_path)
    return job


def scores(*place, **options):
    return snugfit.load(*place, **options)(IDS).logits


@pytest.mark.parametrize(
    "options", [{}, {"full": True}, {"lora": 4, "strategy": "gradual"}], ids=str
)
def test_it_stops_and_leaves_the_best_step_and_can_be_told_to_go_on(scripted, tmp_path, options):
    losses = {0: 9, 2: 3, 4: 4, 6: 3, 8: 2, 10: 2.5}
    job = scripted(losses, steps=10, early_stopping=2, **options)
    metrics, said = run(job)
    assert len(metrics) == 6
    assert "held out of the data" in said
    assert "Step 2 had the lowest evaluation loss, 3.0000, and is the result." in said
    assert "goes on from here" not in said
    assert (resolve(str(job.out)).manifest.step, resolve(str(job.out)).checkpoint) == (2, None)
    assert torch.equal(scores(job.out), scores(job.out, best=True))
    assert not torch.equal(scores(job.out), scores(job.out / "checkpoints/step-000006"))
    assert {finding.verdict for finding in verify(job.out, None)} == {"ok"}
    metrics, said = run(job)
    assert (len(metrics), "It has stopped early" in said) == (6, True)

    found, _ = run(replace(job, early_stopping=3))
    expected, _ = run(replace(job, early_stopping=3, out=tmp_path / "unbroken"))
    assert [line["loss"] for line in found] == [line["loss"] for line in expected]
    assert resolve(str(job.out)).manifest.step == 8
    run(replace(job, early_stopping=None, holdout=None, eval_every=None))
    assert resolve(str(job.out)).manifest.step == 10


def test_a_result_that_is_worse_than_the_start_is_named(scripted):
    _, said = run(scripted({0: 1, 2: 3}, steps=2, early_stopping=1))
    assert "no evaluation has beaten the loss from before training, 1.0000" in said


def test_it_needs_something_to_evaluate_on(scripted, tmp_path):
    with pytest.raises(snugfit.SnugfitError, match=r"needs held-out data. Leave out --holdout 0"):
        scripted({}, early_stopping=1, holdout=0)
    (data := tmp_path / "one.jsonl").write_text('{"text": "Only this."}')
    with pytest.raises(snugfit.SnugfitError, match=r"there is none. Give --eval"):
        run(scripted({}, early_stopping=1, data=data))


def test_a_short_run_on_much_data_evaluates_between_its_steps_and_can_be_extended(tmp_path):
    data = tmp_path / "many.jsonl"
    data.write_text("".join(json.dumps({"text": f"This is {n}."}) + "\n" for n in range(900)))
    job = settings_in(tmp_path)(data=data, steps=10, batch_size=20, early_stopping=9)
    metrics, said = run(job)
    assert "So short a run evaluates on 20." in said
    assert [line["step"] for line in metrics if "eval_loss" in line] == [2, 4, 6, 8, 10]
    metrics, said = run(replace(job, steps=12))
    assert (len(metrics), "evaluates on 20." in said) == (12, True)
    for name, given in {"holdout": 0.1, "eval_limit": 50}.items():
        assert "So short" not in run(replace(job, steps=1, out=tmp_path / name, **{name: given}))[1]


def test_auto_thaws_when_the_loss_stalls_and_a_resume_does_the_same(scripted, tmp_path):
    job = scripted(
        {0: 9, 2: 8, 4: 7.9, 6: 7.85, 8: 7}, steps=8, strategy="auto", schedule="constant"
    )
    job = replace(
        job, model=str(save_model(tmp_path / "deep", tiny_decoder(num_hidden_layers=5))), lora=4
    )
    expected, said = run(job)
    lines = map(json.loads, (job.out / "layers.jsonl").read_text().splitlines())
    changes = {line["step"]: line["change"] for line in lines if "change" in line}
    assert [*changes] == [1, 4, 6]
    assert changes[1]["frozen"] == changes[4]["unfrozen"] == changes[6]["frozen"] != []
    is_raised = [line["learning_rate"] > 0.02 for line in expected]
    assert is_raised == [False, True, True, True, False, False, True, True]
    assert "After step 4: unfroze" in said

    def stop_at_5(metrics, *_):
        if metrics.step == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(broken := replace(job, out=tmp_path / "broken"), stop_at_5)
    assert [line["loss"] for line in run(broken)[0]] == [line["loss"] for line in expected]
