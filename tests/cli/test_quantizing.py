"""`snugfit quantize`, its folder, and the other commands on that."""

import json
import os
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from runs import contents, run, settings_in
from safetensors.torch import load_file
from tiny_hub import save_model, sums, tiny_decoder, write_rows
from typer.testing import CliRunner

import snugfit
from snugfit.checkpoint import versioned_json
from snugfit.cli import app
from snugfit.commands import plan
from snugfit.display import libraries
from snugfit.models import manifests, quantized_files
from snugfit.models.model_files import Source
from snugfit.training import job_planning
from snugfit.weights.stored_weight import packed_of

FIXTURE = Path(__file__).parents[1] / "fixtures/quantized-format-1"
IDS = torch.arange(3, 40)[None]


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(libraries, "quieten", lambda: None)
    return settings_in(tmp_path)


def invoke(line):
    return CliRunner().invoke(app.app, line.split(), catch_exceptions=False).stdout


def logits(model):
    return (snugfit.load(model) if isinstance(model, str | Path) else model)(IDS).logits


def test_the_commands_take_a_quantized_folder():
    report = json.loads(invoke("quantize model --out small --data sums.jsonl --json"))
    assert report["calibration"] == "GPTQ"
    assert 0 < abs(report["loss_after"] - report["loss_before"]) < 0.1
    stored = load_file("small/quantized.safetensors")
    assert sum(tensor.nbytes for tensor in stored.values()) == report["bytes_after"]
    assert "lm_head.weight" not in stored
    model = snugfit.load("small")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sum(map(bool, map(packed_of, model.parameters()))) == len(report["tensors"]) == 15

    summary = json.loads(invoke("summary small --json"))
    assert summary["actual_bytes"] + summary["scale_bytes"] == report["bytes_after"]
    assert "ok       files" in invoke("verify small")
    invoke("export small --out plain")
    assert torch.equal(
        logits(transformers.AutoModelForCausalLM.from_pretrained("plain")), logits(model)
    )
    packed, plain = (
        json.loads(invoke(f"eval {m} sums.jsonl --json --limit 2")) for m in ("small", "plain")
    )
    assert packed["loss"] == pytest.approx(plain["loss"], rel=1e-6)
    assert invoke("predict small 1+1 --max-tokens 6 --budget min") == invoke(
        "predict plain 1+1 --max-tokens 6"
    )
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained("small")


@pytest.mark.parametrize("model", ["small", "model --quantize 4"])
def test_a_plan_counts_the_packed_bytes(model):
    invoke("quantize model --out small")
    assert "Unpacks 15 quantized weights (11 KiB)" in invoke(
        f"plan --verbose {model} --max-length 16 --batch-size 1"
    )


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@pytest.mark.parametrize(
    "opener", [snugfit.load, transformers.AutoModelForCausalLM.from_pretrained]
)
def test_a_model_quantized_in_python_is_saved_packed(tmp_path, kind, opener):
    model = opener(save_model(tmp_path / kind, tiny_decoder(kind))).requires_grad_(False)
    report = snugfit.quantize(model, 3, symmetric=True)
    model.save_pretrained("small")
    again = snugfit.load("small")
    assert torch.equal(logits(again), logits(model))
    assert sum(map(bool, map(packed_of, again.parameters()))) == len(report.tensors)
    assert logits(snugfit.load("small", dtype=torch.bfloat16)).dtype is torch.bfloat16
    with pytest.raises(snugfit.SnugfitError, match="another model's"):
        again.save_pretrained("model")


def test_quantizing_says_what_data_it_has_read():
    said = invoke("quantize model --out small --data sums.jsonl --eval sums.jsonl")
    assert {"Data", "Evaluation"} <= {line.partition(":")[0] for line in said.splitlines()}


def test_an_image_model_keeps_its_processor():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained("seeing")
    Path("seeing/preprocessor_config.json").write_text("{}")
    assert "convolution.weight" in invoke("quantize seeing --out small --bits 8")
    images = torch.randn(1, 3, 32, 32)
    assert torch.allclose(snugfit.load("small")(images).logits, model(images).logits, atol=0.05)
    assert Path("small/preprocessor_config.json").read_text() == "{}"


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_merged_export_is_the_unpacked_base_plus_the_update(tmp_path, settings, kind):
    save_model(tmp_path / kind, tiny_decoder(kind))
    invoke(f"quantize {kind} --out small")
    _, said = run(settings(model="small", steps=2, lr=5e-5))
    assert "snugfit.load" in said
    invoke("export run --out merged --format merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged").state_dict()
    for name, layer in snugfit.load("run").get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            update, base = layer.get_delta_weight("default"), layer.base_layer.weight
            assert packed_of(base)
            assert 0 < update.abs().max() < base.abs().max() / 8 / 10
            assert torch.allclose(merged[f"{name}.weight"], base + update, atol=1e-8, rtol=1e-6)
    invoke("export run --out adapter")
    assert torch.equal(logits("adapter"), logits("run"))
    with pytest.raises(snugfit.ContractError, match="has other values"):
        snugfit.load("run", base=kind)


def test_a_run_keeps_its_own_base_resumes_on_it_and_moves_with_it(tmp_path, settings):
    def interrupt(metrics, *_):
        if metrics.step == 2:
            raise KeyboardInterrupt

    whole, said = run(settings(quantize=4, steps=4, out=tmp_path / "whole", verbose=True))
    assert "Unpacks 15" in said
    with pytest.raises(KeyboardInterrupt):
        run(settings(quantize=4, steps=4), interrupt)
    before = contents(tmp_path / "run")
    for other in (8, None):
        with pytest.raises(snugfit.SnugfitError, match=r"--quantize is .*, and was 4"):
            run(settings(quantize=other, steps=4))
    assert contents(tmp_path / "run") == before
    Path("run").rename("moved")
    lines, said = run(settings(quantize=4, steps=4, out=tmp_path / "moved"))
    assert "Quantizing" not in said
    assert [line["loss"] for line in lines] == [line["loss"] for line in whole]
    Path("moved").rename("again")
    assert torch.equal(logits("again"), logits("whole"))
    assert torch.equal(logits("again/checkpoints/step-000004"), logits("whole"))
    assert "ok       quantized-base" in invoke("verify again")


@pytest.mark.parametrize("options", [{"quantize": 4}, {"model": "small"}])
def test_plain_peft_is_sent_to_the_original_base_only_on_request(settings, options):
    invoke("quantize model --out small")
    _, said = run(settings(steps=2, lr=0.01, **options))
    assert "Plain PEFT cannot open it" in said
    assert "--original-base" in invoke("export run --out adapter")
    for folder in ("run", "adapter"):
        with pytest.raises(OSError, match=r"model\.safetensors"):
            peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert "its results differ" in invoke("export run --out plain --original-base")
    original = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="float32")
    expected = logits(peft.PeftModel.from_pretrained(original, "run"))
    plain = peft.AutoPeftModelForCausalLM.from_pretrained("plain", dtype="float32")
    assert torch.equal(logits(plain), expected)
    assert torch.allclose(logits("plain"), expected, atol=1e-6)
    assert not torch.allclose(logits("run"), expected, atol=1e-4)

    Path("model").rename("gone")
    for line, message in (
        ("export run --format merged", "cannot go with --format merged"),
        ("export small", "has no adapter"),
        ("export plain --base gone", "is not quantized"),
        ("export run", "is no longer there"),
    ):
        with pytest.raises(snugfit.SnugfitError, match=message):
            invoke(f"{line} --out new --original-base")
    assert not Path("new").exists()


def test_a_result_that_names_the_original_opens_on_its_base_and_is_put_right(tmp_path, settings):
    run(job := settings(quantize=4, steps=1, lr=0.01))
    expected, before = logits("run"), contents(job.out)
    path, manifest = Path("run/adapter_config.json"), manifests.read_manifest(job.out)
    path.write_text(path.read_text().replace("run/quantized-base", "model"))
    files = manifest.files | {path.name: versioned_json.describe_file(path)}
    manifests.FORMAT.write(job.out / "snugfit.json", asdict(replace(manifest, files=files)))
    assert torch.equal(logits("run"), expected)
    run(job)
    assert contents(job.out) == before


def test_an_adapter_names_a_relative_base_from_any_directory(tmp_path, settings):
    run(settings(model="model", steps=1))
    invoke("export run --out adapter --base model")
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(snugfit.load("model"), config).save_pretrained("own")
    for folder in ("run", "adapter", "own"):
        named = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        assert named == str(tmp_path / "model")


def test_a_hub_base_is_named_by_the_commit_that_was_used(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "hub/models--some--model", "a" * 40
    shutil.copytree("model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    job = settings(model="some/model", revision="v1", steps=1)
    run(job)
    invoke("export run --out adapter")
    snugfit.quantize(model := snugfit.load("some/model", revision="v1"))
    model.save_pretrained("small")
    assert quantized_files.origin_of(Source("small")) == Source("some/model", commit)
    run(replace(job, quantize=4, out=tmp_path / "packed"))
    invoke("export packed --out plain --original-base")
    for folder in ("run", "adapter", "plain"):
        config = peft.PeftConfig.from_pretrained(folder)
        assert (config.base_model_name_or_path, config.revision) == ("some/model", commit)


def fail_after_quantizing(job):
    def refuse(*_):
        raise snugfit.BudgetError("Too small.", 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_planning, "fit", refuse)
        with pytest.raises(snugfit.BudgetError):
            run(job)
    return contents(job.out / "quantized-base")


def test_a_base_outlives_a_refusal_and_the_same_job_uses_it(settings):
    base = fail_after_quantizing(job := settings(quantize=4, steps=1))
    assert [path.name for path in job.out.iterdir()] == ["quantized-base"]
    assert "Quantizing" not in run(replace(job, lr=0.1))[1]
    assert contents(job.out / "quantized-base") == base


@pytest.mark.parametrize("change", ["bits", "data", "weights", "configuration", "damage"])
def test_a_base_that_was_made_otherwise_is_set_aside(tmp_path, settings, change):
    fail_after_quantizing(job := settings(quantize=4, steps=1))
    if change == "bits":
        job = replace(job, quantize=8)
    elif change == "data":
        write_rows(job.data, sums()[:8])
    elif change == "weights":
        other = transformers.AutoModelForCausalLM.from_pretrained("model")
        other.model.norm.weight.data *= 2
        job = replace(job, model=str(save_model(tmp_path / "other", other)))
    elif change == "configuration":
        config = json.loads(Path("model/config.json").read_text())
        Path("model/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    else:
        os.truncate("run/quantized-base/quantized.safetensors", 999)
    base = contents(job.out / "quantized-base")
    assert "is now" in run(job)[1]
    assert contents(job.out / "set-aside-quantized-base") == base
    assert contents(job.out / "quantized-base") != base


def test_a_base_that_was_left_is_no_part_of_a_run_on_another(tmp_path, settings):
    fail_after_quantizing(settings(quantize=2, steps=1))
    run(settings(quantize=4, steps=1, out=tmp_path / "first"))
    run(settings(model="first/quantized-base", steps=1))
    assert snugfit.load("run").name_or_path == str(tmp_path / "first/quantized-base")
    assert "damaged" not in invoke("verify run")


@pytest.mark.parametrize("is_link", [False, True])
def test_a_users_own_quantized_base_is_never_deleted_or_overwritten(is_link):
    invoke("quantize model --out " + ("small" if is_link else "run/quantized-base"))
    if is_link:
        Path("run").mkdir()
        Path("run/quantized-base").symlink_to("../small")
    before = contents(Path("run/quantized-base"))
    for line, message in (
        ("run/quantized-base sums.jsonl --prompt-field typo", "typo"),
        ("model sums.jsonl --quantize 8", "Move it, or choose another --out"),
    ):
        with pytest.raises(snugfit.SnugfitError, match=message):
            invoke(f"train {line} --out run")
        assert contents(Path("run/quantized-base")) == before


def test_the_budget_that_quantizing_asks_for_is_enough_for_training_too(settings):
    job = settings(quantize=4, steps=1, budget="50MiB")
    with pytest.raises(snugfit.BudgetError, match="Training after that needs") as caught:
        run(job)
    assert not job.out.exists()
    assert f"Try --budget {caught.value.minimum_bytes // 2**20}MiB" in str(caught.value)
    run(replace(job, budget=f"{caught.value.minimum_bytes // 2**20}MiB"))


def test_that_budget_is_trainings_where_training_needs_more(settings, monkeypatch):
    monkeypatch.setattr(plan, "smallest_budget", lambda *_: 2**36)
    with pytest.raises(snugfit.BudgetError, match="Try --budget 65568MiB"):
        run(settings(quantize=4, budget="50MiB"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model --out new --bits 5", "--bits must be 2, 3, 4, 6 or 8"),
        ("quantize model --out new --bits 4 --size 1MiB", "not both"),
        ("quantize model --out new --group-size 0", "--group-size must be"),
        ("quantize model --out new --calibration gptq", "needs data"),
        ("quantize model --out new --data empty.txt", "is empty"),
        ("quantize model --out new --data sums.jsonl --budget 50MiB", r"Try --budget \d+MiB"),
        ("quantize model --out small", "already holds"),
        ("quantize small --out new", "already quantized"),
        ("quantize broken --out new", r"layers\.1\.mlp\.up_proj\.weight holds nan"),
        ("train small sums.jsonl --out new --quantize 4", "already quantized"),
        ("train small sums.jsonl --out new --full", "Leave out --full"),
        ("train model sums.jsonl --out new --full --quantize 4", "frozen weights"),
        ("train model sums.jsonl --out new --quantize 4 --lora-targets none", "no layer is called"),
    ],
)
def test_bad_input_leaves_no_folder(tmp_path, line, message):
    shutil.copytree(FIXTURE / "model", "small")
    Path("empty.txt").touch()
    broken = tiny_decoder()
    broken.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    save_model(tmp_path / "broken", broken)
    with pytest.raises(snugfit.SnugfitError, match=message):
        invoke(line)
    assert not Path("new").exists()


def rewritten(change):
    def damage(folder):
        record = quantized_files.FORMAT.read(folder / "quantization.json")
        change(record, next(iter(record["tensors"].values())))
        quantized_files.FORMAT.write(folder / "quantization.json", record)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "quantization.json").unlink(), "quantization.json is missing"),
        (lambda folder: os.truncate(folder / "quantization.json", 99), "not whole JSON"),
        (lambda folder: os.truncate(folder / "quantized.safetensors", 999), "cut short"),
        (rewritten(lambda record, _: record.update(format_version=2)), "Upgrade snugfit"),
        (rewritten(lambda _, layout: layout.update(bits=5)), "unknown packing"),
        (rewritten(lambda _, layout: layout.update(bits=8)), "as quantization.json describes it"),
        (rewritten(lambda _, layout: layout.update(group_size=0)), "not a positive"),
        (rewritten(lambda record, _: record["tensors"].popitem()), "does not describe"),
    ],
)
def test_a_damaged_folder_is_named(damage, message):
    shutil.copytree(FIXTURE / "model", "small")
    Path("small/snugfit.json").unlink()
    damage(Path("small"))
    with pytest.raises(snugfit.SnugfitError, match=re.escape(message)):
        snugfit.load("small")


def test_format_1_still_opens_with_the_same_numbers():
    expected = load_file(FIXTURE / "unpacked.safetensors")
    found = dict(snugfit.load(FIXTURE / "model").named_parameters())
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    forms = {(p.packing.bits, p.packing.symmetric) for p in map(packed_of, found.values()) if p}
    assert forms == {(2, False), (3, True), (4, False), (6, False), (8, False)}
