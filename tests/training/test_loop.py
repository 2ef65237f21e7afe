import json
import math
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from runs import prepare, run, settings_in
from tiny_hub import save_model, tiny_decoder

from snugfit import NonFiniteError, SnugfitError
from snugfit.data import batches
from snugfit.devices.cpu import CPU
from snugfit.graph.operations import Phase
from snugfit.step import micro_batches
from snugfit.step.micro_batches import MicroBatcher
from snugfit.tasks import end_to_end_check
from snugfit.training.hyperparameters import duration_for
from snugfit.training.optimization import Rates
from snugfit.training.run_folder import read_run

ROOT = Path(__file__).parents[2]


@pytest.fixture
def settings(tmp_path):
    return settings_in(tmp_path)


@pytest.mark.parametrize(
    "options", [{"batch_size": 4}, {"batch_size": 2, "accumulate": 3}, {"exact": True}]
)
def test_the_losses_are_those_of_a_plain_peft_loop(settings, options):
    job = settings(epochs=3, lr=0.02, weight_decay=0.1, **options)
    metrics, _ = run(job)
    differences = runpy.run_path(ROOT / "benchmarks/follow_peft.py")["loss_differences"](job.out)
    assert max(differences) < 1e-5
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 0.1


def test_padded_batches_of_an_update_run_as_one_with_the_same_losses(settings, monkeypatch):
    monkeypatch.setattr(end_to_end_check, "obstacle", lambda *_: "it is told to")
    monkeypatch.setattr(batches, "count_to_join", lambda *_: 3)
    job = settings(epochs=3, lr=0.02, batch_size=2, accumulate=3)
    assert "the largest batch, of 6 x" in run(job)[1]
    differences = runpy.run_path(ROOT / "benchmarks/follow_peft.py")["loss_differences"](job.out)
    assert max(differences) < 1e-5


@pytest.mark.parametrize("is_padded", [False, True])
def test_paging_and_micro_batches_change_no_loss(settings, monkeypatch, is_padded):
    # In so small a model, no piece saves enough to be chosen.
    monkeypatch.setattr(MicroBatcher, "_fewest", lambda *_: 4)
    if is_padded:
        monkeypatch.setattr(end_to_end_check, "obstacle", lambda *_: "it is told to")
    job = settings(epochs=2, lr=0.02, batch_size=5, budget="min", verbose=True)
    _, said = run(job)
    assert ("into 3 micro-batches" if is_padded else "an update runs as rows of up to") in said
    assert "of optimizer state" in said
    differences = runpy.run_path(ROOT / "benchmarks/follow_peft.py")["loss_differences"](job.out)
    assert max(differences) < 1e-5


def test_weights_that_change_during_a_run_stop_it_and_the_adapter_is_saved(settings, tmp_path):
    weights, job = tmp_path / "model/model.safetensors", settings(steps=3)
    with pytest.raises(SnugfitError, match=r"Step 2: .*model\.safetensors changed while"):
        run(job, progress=lambda *_: weights.write_bytes(weights.read_bytes() + b" "))
    assert (job.out / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_saved_result_is_what_was_trained(settings, tmp_path, full, precision):
    """With all the data in each batch, a run's fourth loss is that of the model after three."""
    options = {
        "full": full,
        "precision": precision,
        "batch_size": 13,
        "lr": 0.02,
        "schedule": "constant",
    }
    three, four = (settings(steps=n, out=tmp_path / f"run{n}", **options) for n in (3, 4))
    run(three)
    losses = [line["loss"] for line in run(four)[0]]

    opener = transformers.AutoModelForCausalLM if full else peft.AutoPeftModelForCausalLM
    model = opener.from_pretrained(three.out, dtype="float32")
    job = prepare(three, print)
    batch = job.examples.batch(range(13), job.batch_size, job.lengths)
    found = model(**batch).loss.item()
    assert found == pytest.approx(losses[3], abs=1e-5 if precision == "float32" else 1e-2)
    assert losses[2] - losses[3] > 0.02
    assert transformers.AutoTokenizer.from_pretrained(three.out).chat_template


def test_the_defaults_are_lora_with_warm_up_decay_and_clipping(settings):
    job = settings(epochs=10)
    metrics, said = run(job)
    recorded = read_run(job.out)["settings"]
    assert [recorded[key] for key in ("lora", "lora_alpha", "clip_norm", "max_length")] == [
        8,
        16,
        1,
        128,
    ]
    assert [line["step"] for line in metrics] == list(range(1, 41))
    rates = [line["learning_rate"] for line in metrics]
    assert rates[0] < rates[1] < rates[2] == 2e-4
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert all(line["step_seconds"] > 0 and line["peak_bytes"] > 2**27 for line in metrics)
    for fact in ("prompts in 'question'", "0 rows cut short", "Plan: peak", "Saved the adapter"):
        assert fact in said


def test_the_schedules():
    def shares(schedule):
        return [Rates(schedule, 5, 1).share(index) for index in range(5)]

    assert shares("constant") == [0.5, 1, 1, 1, 1]
    assert shares("linear") == [0.5, 1, 0.75, 0.5, 0.25]
    assert shares("cosine") == pytest.approx(
        [0.5, 1, 0.5 + math.sqrt(1 / 8), 0.5, 0.5 - math.sqrt(1 / 8)]
    )


def test_a_time_limit_stops_and_saves(settings):
    metrics, said = run(job := settings(steps=50, max_minutes=1e-9))
    assert (len(metrics), "Reached --max-minutes" in said) == (1, True)
    assert (job.out / "adapter_model.safetensors").exists()


def test_a_run_that_diverges_says_where_and_keeps_what_it_had(settings):
    job = settings(full=True, lr=1e30, steps=5)
    with pytest.raises(NonFiniteError, match=r"Step \d: The .* is (nan|inf).*--lr below 1e\+30"):
        run(job)
    assert (job.out / "model.safetensors").exists()


def test_a_run_that_fails_at_once_leaves_nothing(settings, tmp_path):
    broken = tiny_decoder()
    torch.nn.init.constant_(broken.model.norm.weight, torch.nan)
    job = settings(model=str(save_model(tmp_path / "broken", broken)))
    with pytest.raises(NonFiniteError, match="Step 1: The loss is nan"):
        run(job)
    assert not job.out.exists()


def test_a_tokenizer_that_is_too_large_is_refused(settings, tmp_path):
    with pytest.raises(SnugfitError, match="knows only 50 tokens"):
        run(settings(model=str(save_model(tmp_path / "small", tiny_decoder(vocab_size=50)))))


def test_too_little_disk_is_refused_before_training(settings, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(SnugfitError, match="has only 100 B free"):
        run(settings())


def test_notes_written_during_a_run_are_kept(settings):
    job = settings(steps=1)
    run(job, progress=lambda *_: (job.out / "README.md").write_text("mine"))
    assert (job.out / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"full": True, "lora": 4}, "cannot go with an adapter's"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"batch_size": 0}, "--batch-size must be above 0"),
        ({"lr": float("nan")}, "--lr must be above 0"),
        ({"lora_dropout": 1}, "below 1"),
        ({"budget": "1280"}, "Did you mean 1280MiB"),
        ({"max_length": 129}, "at most 128"),
    ],
)
def test_bad_settings_are_named(settings, options, message):
    with pytest.raises(SnugfitError, match=message):
        run(settings(**options))


def test_a_run_folder_of_format_1_opens():
    folder = ROOT / "tests/fixtures/run-format-1"
    record = read_run(folder)
    assert (record["format_version"], record["settings"]["lora"]) == (1, 1)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2]
    assert {"loss", "step_seconds", "peak_bytes"} <= lines[0].keys()
    model = peft.PeftModel.from_pretrained(tiny_decoder(), folder)
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)


def test_a_share_of_an_epoch_is_not_rounded_up_by_its_last_bit(settings):
    job = settings(task="generation", epochs=1.1, batch_size=1)
    assert duration_for(job, prepare(job, print).data, 1, 100).steps == 110


@pytest.mark.parametrize(
    ("options", "levers"),
    [
        ({}, ["--max-length"]),
        ({"exact": True}, ["--batch-size", "--max-length"]),
        ({"exact": True, "batch_size": 1, "max_length": 32}, []),
    ],
)
def test_only_what_can_still_be_lowered_is_advised(settings, options, levers):
    assert prepare(settings(**options), print).levers() == levers


def test_a_padded_mixture_may_be_split_with_the_same_losses(settings, tmp_path, monkeypatch):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = str(save_model(tmp_path / "mixture", tiny_decoder("qwen3_moe", **sizes)))
    monkeypatch.setattr(end_to_end_check, "obstacle", lambda *_: "it is told to")
    monkeypatch.setattr(micro_batches, "_LEAST_GAIN", 0)
    options = {"model": model, "steps": 3, "lr": 0.02, "precision": "float32"}
    found, said = run(settings(**options, budget="min"))
    expected, _ = run(settings(**options, out=tmp_path / "whole"))
    assert "micro-batches" in said
    assert [m["loss"] for m in found] == pytest.approx([m["loss"] for m in expected], rel=1e-5)


def test_teaching_a_stop_token_costs_no_second_plan(settings, plans):
    job = settings(batch_size=13)
    run(job)
    assert "stops" in json.loads((job.out / "snugfit.json").read_text())["usage"]
    assert sum(any(s.operation.phase is Phase.UPDATE for s in p.steps) for p in plans) == 1


_MAMBA = {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 8}
_GROUPED = {"o_groups": 2, "o_lora_rank": 8, "q_lora_rank": 8, "head_dim": 16}
_GROUPED |= {"n_routed_experts": 8, "moe_intermediate_size": 8, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("kind", "changes", "remark"),
    [
        ("mamba2", _MAMBA, "2 layers: in_proj."),
        ("deepseek_v4", _GROUPED, "kv_proj, o_b_proj"),
        ("bert", {"is_decoder": True}, "its attention has dropout"),
    ],
)
def test_an_unusual_model_trains_by_default(settings, tmp_path, kind, changes, remark):
    save_model(tmp_path / "other", tiny_decoder(kind, **changes))
    lines, said = run(settings(model=str(tmp_path / "other"), steps=1))
    assert remark in said
    assert lines[0]["loss"] == pytest.approx(math.log(257), rel=0.2)


@pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")
def test_a_model_that_fails_in_bfloat16_is_trained_in_float32(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(type(CPU), "is_fast_in_bfloat16", True)
    save_model(tmp_path / "other", tiny_decoder("xmod", is_decoder=True, default_language="en_XX"))
    job = settings(model=str(tmp_path / "other"), steps=1)
    assert "starts again in float32" in run(job)[1]
    assert read_run(job.out)["settings"]["precision"] == "float32"
