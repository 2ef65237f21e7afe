"""`snugfit eval`, `predict`, `export` and `verify`, on one small run."""

import json
import math
import os
import re
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from outside import run_measured
from runs import contents, run, settings_in
from tiny_hub import byte_tokenizer, save_model, sums, tiny_decoder, write_rows
from typer.testing import CliRunner

import snugfit
from snugfit.cli import app
from snugfit.display import libraries

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-format-1"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = {"steps": 40, "lr": 0.03, "save_every": 20, "eval": folder / "sums.jsonl"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGFIT_CACHE", str(folder / "cache"))
        run(settings_in(folder)(**options, eval_every=40))
    return folder


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, trained):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(libraries, "quieten", lambda: None)


def invoke(*arguments, **options):
    return CliRunner().invoke(app.app, arguments, catch_exceptions=False, **options).stdout


def by_peft(folder="run"):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")


def chat_ids(question):
    return byte_tokenizer()(f"<user>{question}</s><assistant>", return_tensors="pt")["input_ids"]


def test_eval_gives_the_mean_loss_of_the_labelled_tokens_as_training_did():
    model, total, tokens = by_peft(), 0, 0
    for row in sums():
        asked = chat_ids(row["question"])
        answer = byte_tokenizer()(row["answer"] + "</s>", return_tensors="pt")["input_ids"]
        labels = torch.cat([torch.full_like(asked, -100), answer], 1)
        total += model(torch.cat([asked, answer], 1), labels=labels).loss.item() * answer.numel()
        tokens += answer.numel()
    found = json.loads(invoke("eval", "run", "sums.jsonl", "--json"))
    logged = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    assert (found["examples"], found["tokens"]) == (13, tokens)
    assert [found["loss"], logged] == pytest.approx([total / tokens] * 2, rel=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(total / tokens), rel=1e-4)
    assert "2 examples" in invoke("eval", "model", "sums.jsonl", "--limit", "2")


def test_predict_gives_what_transformers_generates():
    model, questions = by_peft(), ["3 + 3?", "Well?"]
    expected = [
        byte_tokenizer().decode(
            model.generate(ids, max_new_tokens=12, eos_token_id=[0, 2], pad_token_id=0)[
                0, ids.shape[1] :
            ],
            skip_special_tokens=True,
        )
        for ids in map(chat_ids, questions)
    ]
    assert all(expected)
    assert (
        invoke("predict", "run", *questions, "--max-tokens", "12") == "\n\n".join(expected) + "\n"
    )
    lines = invoke("predict", "run", "--json", "--max-tokens", "12", input="\n".join(questions))
    assert [json.loads(line)["output"] for line in lines.splitlines()] == expected


def test_a_runs_field_names_apply_to_the_files_that_have_them(tmp_path):
    write_rows(tmp_path / "own.jsonl", [{"src": "a", "dst": "b"}])
    fields = ("--prompt-field", "src", "--answer-field", "dst")
    invoke("train", "model", "own.jsonl", "--out", "own", "--steps", "1", *fields)
    assert "'src'" in invoke("eval", "own", "own.jsonl")
    assert "'question'" in invoke("eval", "own", "sums.jsonl", "--limit", "1")
    line = invoke("predict", "own", "--file", "own.jsonl", "--json", "--max-tokens", "1")
    assert json.loads(line)["input"] == "a"


def test_sampling_follows_its_seed():
    asked = (
        "predict",
        "run",
        "a",
        "a",
        "--max-tokens",
        "8",
        "--temperature",
        "2",
        "--seed",
        "1",
        "--json",
    )
    first, second = invoke(*asked).splitlines()
    assert first != second
    assert invoke(*asked).splitlines() == [first, second]


@pytest.mark.parametrize("killed", [False, True])
def test_exports_match_the_run_even_if_it_never_wrote_its_result(killed):
    ids = chat_ids("3 + 3?")
    expected = by_peft()(ids).logits
    for name in ("snugfit.json", "adapter_model.safetensors") * killed:
        Path("run", name).unlink()
    assert "adapter of step 40" in invoke("export", "run", "--out", "peft")
    Path("merged").mkdir()
    invoke("export", "run", "--out", "merged", "--format", "merged")
    for model in (by_peft("peft"), transformers.AutoModelForCausalLM.from_pretrained("merged")):
        assert (model(ids).logits - expected).abs().max() < 1e-4
    assert "ok       base" in invoke("verify", "peft")
    assert "ok       files: step 40" in invoke("verify", "merged")


def test_verify_names_each_kind_of_damage_and_changes_nothing(tmp_path):
    assert re.findall(r"^ok +(\S+):", invoke("verify", "run"), re.M) == [
        *("template", "step-000020", "step-000040", "metrics.jsonl", "result", "base")
    ]
    Path("run/checkpoints/step-000020/optimizer.safetensors").unlink()
    os.truncate("run/adapter_model.safetensors", 10)
    os.truncate("run/metrics.jsonl", 1000)
    save_model(tmp_path / "other", tiny_decoder())
    before = contents(tmp_path / "run")
    result = CliRunner().invoke(app.app, ["verify", "run", "--base", "other", "--json"])
    damage = {
        f["what"]: f["detail"]
        for f in json.loads(result.stdout)["findings"]
        if f["verdict"] != "ok"
    }
    assert list(damage) == ["step-000020", "metrics.jsonl", "result", "base"]
    assert "optimizer.safetensors is missing" in damage["step-000020"]
    assert "embed_tokens.weight has other values" in damage["base"]
    assert isinstance(result.exception, snugfit.CheckpointError)
    assert contents(tmp_path / "run") == before


def test_verify_checks_the_base_of_a_checkpoint_from_the_library(tmp_path):
    model = peft.get_peft_model(snugfit.load("model"), peft.LoraConfig(target_modules=["q_proj"]))
    path = str(snugfit.Checkpointer("own", model).save(1))
    assert "not checked" in invoke("verify", "own")
    assert "ok       base" in invoke("verify", path, "--base", "model")
    save_model(tmp_path / "other", tiny_decoder())
    assert (
        "does not hold" in CliRunner().invoke(app.app, ["verify", path, "--base", "other"]).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "model", "sums.jsonl", "--best"], "not a run's folder"),
        (["eval", "run", "sums.jsonl", "--budget", "50MiB"], r"Try --budget \d+MiB"),
        (["eval", "model", "sums.jsonl", "--base", "model"], "needs no --base"),
        (["predict", "run", "x" * 200], "Input 1 has 218 tokens"),
        (["predict", "run", "x", "--top-p", "0"], "--top-p must be"),
        (["export", "run", "--out", "model"], "already holds other files"),
        (["export", "run", "--out", "run"], "already holds a run"),
        (["verify", "."], "holds no run"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        invoke(*arguments)


def test_a_run_with_checkpoints_of_format_1_opens_and_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "old")
    os.chdir("old")
    assert "damaged" not in invoke("verify", "run", "--base", "model")
    found = json.loads(invoke("eval", "run", "sums.jsonl", "--best", "--base", "model", "--json"))
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert found["loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)
    options = ["--lora", "1", "--lora-targets", "q_proj", "--lr", "0.1", "--steps", "3"]
    assert "from step 2" in invoke("train", "model", "sums.jsonl", "--out", "run", *options)


@pytest.mark.skipif(sys.platform != "linux", reason="the meter is tested on Linux")
def test_a_model_larger_than_the_room_is_evaluated_sampled_and_merged_within_a_budget(tmp_path):
    """In one process, whose imports are then paid for once."""
    save_model(tmp_path / "large", tiny_decoder(hidden_size=512, vocab_size=2**17).bfloat16())
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(snugfit.load("large"), config).save_pretrained("adapter")
    code = """if True:
        import snugfit.commands.inference, snugfit.tasks.generation
        import transformers.models.llama.modeling_llama
        from snugfit.cli.app import app
        from snugfit.system import resident_bytes
        budget = resident_bytes() + 150 * 2**20
        for command in (
            "export adapter --out merged --format merged",
            "eval adapter sums.jsonl",
            "predict adapter Hello --max-tokens 3",
        ):
            app([*command.split(), f"--budget={budget}"], standalone_mode=False)
        print(budget)
    """
    finished = run_measured("-c", code)
    assert finished.returncode == 0, finished.stderr
    assert finished.peak_bytes <= int(finished.stdout.split()[-1])
    assert Path("merged/model.safetensors").stat().st_size > 256 * 2**20
