"""The command's optimizers and kinds of adapter."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from runs import prepare, run, settings_in
from tiny_classifiers import save_encoder, words, write_table

import snugfit
from snugfit.models.adapters import add_lora
from snugfit.training.optimization import make_optimizer

FOLLOW = Path(__file__).parents[2] / "benchmarks/follow_peft.py"
IDS = torch.arange(3, 20)[None]


@pytest.fixture
def settings(tmp_path):
    return settings_in(tmp_path)


def differences(job):
    return runpy.run_path(FOLLOW)["loss_differences"](job.out)


@pytest.mark.parametrize("name", ["adamw-8bit", "adafactor", "muon", "sgd"])
def test_an_optimizer_gives_the_losses_of_a_plain_loop_and_resumes(settings, name):
    job = settings(optimizer=name, steps=6, lr=0.3 if name == "sgd" else 0.02, weight_decay=0.01)
    run(replace(job, max_minutes=1e-9))
    metrics, said = run(job)
    assert ("from step 1" in said, "ordinary step" in said) == (True, False)
    assert max(differences(job)) < (2e-3 if name == "muon" else 1e-5)
    with pytest.raises(snugfit.SnugfitError, match=f"--optimizer is not set, and was {name}"):
        run(replace(job, optimizer="adamw"))
    assert all(line["grad_norm"] > 0 for line in metrics)


def test_muon_leaves_embeddings_and_norms_to_adamw(settings):
    job = prepare(settings(optimizer="muon", full=True), print)
    names = {weight: name.split(".")[-2] for name, weight in job.model.named_parameters()}
    kinds = {True: set(), False: set()}
    for group in make_optimizer(job).param_groups:
        kinds[group["muon"]] |= {names[weight] for weight in group["params"]}
    assert kinds[True] == {f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")}
    assert kinds[False] == {"embed_tokens", "norm", "input_layernorm", "post_attention_layernorm"}


def test_sgd_has_a_rate_of_its_own(settings):
    assert prepare(settings(optimizer="sgd"), print).hyperparameters.lr == 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"dora": True, "budget": "min"},
        {"rslora": True, "train_whole": ("norm", "layers.1.mlp")},
        {"train_whole": ("embed_tokens", "lm_head")},
        {"train_whole": ("lm_head",)},
    ],
    ids=str,
)
def test_a_kind_of_adapter_trains_as_in_peft_and_merges(settings, tmp_path, options):
    run(job := settings(steps=4, lr=0.02, **options))
    assert max(differences(job)) < 1e-5
    snugfit.export(job.out, out=tmp_path / "merged", format="merged")
    expected = snugfit.load(job.out)(IDS).logits
    assert not torch.allclose(snugfit.load(job.model)(IDS).logits, expected, atol=1e-2)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    base = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype="float32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)
        adapted = peft.PeftModel.from_pretrained(base, job.out)
    for model in (merged, adapted):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-5, rtol=1e-4)
    is_tied = merged.lm_head.weight is merged.model.embed_tokens.weight
    assert is_tied == (options.get("train_whole") != ("lm_head",))


def test_dora_is_planned_without_weights_and_trained_on_a_quantized_base(settings):
    job = settings(dora=True, quantize=8, steps=2)
    assert snugfit.plan(job.model, job.data, dora=True, train_whole="norm", quiet=True)["fits"]
    run(job)
    assert json.loads((job.out / "adapter_config.json").read_text())["use_dora"]


def test_a_module_of_the_backbone_does_not_get_the_heads_rate(settings, tmp_path):
    model, data = save_encoder(tmp_path / "encoder"), write_table(tmp_path / "a.csv", words())
    options = {"train_whole": ("layer.2.output.LayerNorm",), "lr": 1e-4, "head_lr": 0.5}
    job = prepare(settings(model=str(model), data=data, **options), print)
    names = {weight: name for name, weight in job.model.named_parameters()}
    rates = {names[p]: g["lr"] for g in make_optimizer(job).param_groups for p in g["params"]}
    assert {rate for name, rate in rates.items() if "LayerNorm" in name} == {1e-4}
    assert {rate for name, rate in rates.items() if "classifier" in name} == {0.5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_whole": ("nrom",)}, "no module is called 'nrom'. There are: .*lm_head, norm"),
        ({"train_whole": ("layers",)}, "leaves no layer for the adapter. Use --full"),
        ({"train_whole": ("embed_tokens",), "quantize": 8}, "embed_tokens is quantized"),
        ({"dora": True, "full": True}, "cannot go with an adapter's options"),
    ],
)
def test_what_cannot_be_trained_is_refused(settings, options, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        run(settings(**options))


def test_a_module_around_a_part_of_the_head_is_saved_once(tmp_path):
    model, data = save_encoder(tmp_path / "encoder"), write_table(tmp_path / "a.csv", words())
    options = {"train_whole": "pooler", "steps": 2, "eval": data}
    found = snugfit.train(model, data, out=tmp_path / "run", **options)
    assert snugfit.evaluate(found, data)["loss"] == pytest.approx(found.metrics["loss"], abs=1e-5)


@pytest.mark.parametrize("name", ["shared", "embed_tokens", "encoder"])
def test_embeddings_that_an_encoder_and_a_decoder_share_are_refused(name):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=4, num_layers=1)
    with pytest.raises(snugfit.SnugfitError, match="embeddings that other modules share"):
        add_lora(transformers.T5ForConditionalGeneration(config), 2, 2, 0, (), whole=[name])


def test_opening_dora_reads_no_weight_for_its_norms(settings, monkeypatch):
    run(job := settings(dora=True, steps=1))
    monkeypatch.setattr(peft.tuners.lora.dora.DoraLinearLayer, "get_weight_norm", pytest.fail)
    assert snugfit.load(job.out).active_peft_config.use_dora


def test_an_adapter_does_not_import_bitsandbytes_though_it_is_installed(settings, monkeypatch):
    # An import of it now fails, whatever earlier tests did.
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    monkeypatch.setitem(sys.modules, "peft.tuners.lora.bnb", None)
    assert peft.import_utils.is_bnb_available()
    prepare(settings(), print)
    assert "bitsandbytes" not in sys.modules
