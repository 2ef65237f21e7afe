"""Exports open in plain transformers and PEFT, and adapters from elsewhere are checked."""

import json
import os
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_hub import save_model, tiny_decoder

import snugfit
from snugfit.models import manifests, merging
from snugfit.models.export import export
from snugfit.models.model_reference import resolve
from snugfit.tasks.load import open_as_trained
from snugfit.training.run_folder import holding

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(40)[None] * 5


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def save_adapter(tmp_path, config, kind="llama", **changes):
    """Returns the logits with it."""
    base = save_model(tmp_path / "base", tiny_decoder(kind, **changes).bfloat16())
    plain = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before, model = logits(plain), peft.get_peft_model(plain, config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    assert (logits(model) - before).abs().max() > 0.01
    return logits(model)


def lora(*targets, **options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(targets) or "all-linear", **options
    )


def exported(tmp_path, merge, dtype=torch.float32, budget_bytes=None, source="adapter"):
    out = tmp_path / ("merged" if merge else "peft")
    with holding(out, resumable=False) as folder:
        reference = resolve(str(tmp_path / source))
        folder.publish(
            lambda to: export(reference, open_as_trained, to, merge, dtype, budget_bytes)
        )
    return out


IA3 = peft.IA3Config(task_type="CAUSAL_LM", target_modules=["v_proj"], feedforward_modules=[])


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (lora(lora_alpha=24), "llama"),
        (lora(use_rslora=True, bias="all"), "gpt2"),
        (lora("v_proj", use_dora=True), "llama"),
        (lora("q_proj", modules_to_save=["norm"]), "llama"),
        (lora("q_proj", modules_to_save=["lm_head"]), "llama"),
        (lora("q_proj", trainable_token_indices=[5, 10]), "llama"),
        (lora("lm_head"), "llama"),
        (lora("embed_tokens"), "llama"),
        (IA3, "llama"),
    ],
)
def test_both_exports_give_the_adapted_models_logits(tmp_path, monkeypatch, config, kind):
    monkeypatch.setattr(merging, "PIECE_BYTES", 1000)
    expected = save_adapter(tmp_path, config, kind, attention_bias=True)
    merged, report = transformers.AutoModelForCausalLM.from_pretrained(
        exported(tmp_path, merge=True), output_loading_info=True
    )
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        exported(tmp_path, merge=False), dtype="float32"
    )
    for model in (
        merged,
        adapted,
        snugfit.load(tmp_path / "peft"),
        snugfit.load(tmp_path / "merged"),
    ):
        assert (logits(model) - expected).abs().max() < 1e-4, type(model)
    assert not any(report.values())
    for folder in ("merged", "peft"):
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / folder).chat_template


def test_a_narrower_type_is_written_and_named(tmp_path):
    expected = save_adapter(tmp_path, lora())
    model = transformers.AutoModelForCausalLM.from_pretrained(
        exported(tmp_path, True, torch.bfloat16)
    )
    assert model.dtype == torch.bfloat16
    assert (logits(model) - expected).abs().max() < 0.05


def test_a_refused_export_leaves_nothing(tmp_path):
    save_adapter(tmp_path, lora())
    with pytest.raises(snugfit.BudgetError, match="this export needs at least"):
        exported(tmp_path, merge=True, budget_bytes=2**20)
    with pytest.raises(snugfit.SnugfitError, match=r"has no adapter\. Use --format merged"):
        exported(tmp_path, merge=False, source="base")
    with pytest.raises(snugfit.SnugfitError, match="misspelt does not exist"):
        exported(tmp_path, merge=True, source="misspelt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_what_a_killed_export_left_does_not_stop_the_next(tmp_path):
    save_adapter(tmp_path, peft.LoraConfig(target_modules=["v_proj"]))
    (tmp_path / "peft/.saving").mkdir(parents=True)
    (tmp_path / "peft/.saving/adapter_model.safetensors").touch()
    out = exported(tmp_path, merge=False)
    assert not list(out.glob(".*"))
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(out), peft.PeftModelForCausalLM)


def test_numbers_too_large_for_float16_are_refused(tmp_path):
    save_adapter(tmp_path, lora())
    edit_tensors(tmp_path / "base/model.safetensors", lambda t: t["model.norm.weight"].fill_(1e5))
    with pytest.raises(snugfit.SnugfitError, match=r"model\.norm\.weight has numbers too large"):
        exported(tmp_path, True, torch.float16)


def test_a_changed_export_is_not_sealed_again_in_silence(tmp_path):
    save_adapter(tmp_path, lora())
    edit_json(exported(tmp_path, merge=False) / "adapter_config.json", lora_alpha=80)
    with pytest.warns(snugfit.SnugfitWarning, match=r"adapter_config\.json has .* bytes"):
        merged = exported(tmp_path, merge=True, source="peft")
    edit_tensors(merged / "model.safetensors", lambda t: t["model.norm.weight"].zero_())
    with pytest.raises(snugfit.CheckpointError, match=r"model\.safetensors"):
        resolve(str(merged))


def test_a_setting_that_is_added_to_the_base_counts_unless_it_is_the_default(tmp_path):
    config = manifests.BaseFingerprint.of(resolve(str(save_model(tmp_path))).whole).config
    bare = {key: setting for key, setting in config.items() if key != "mlp_bias"}
    assert list(manifests.config_differences(bare, config)) == []
    assert list(manifests.config_differences(bare, config | {"mlp_bias": True})) == [
        "mlp_bias is True in its configuration, and was False"
    ]


def test_a_pickled_base_is_known_by_its_file(tmp_path):
    model = tiny_decoder()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    base = manifests.BaseFingerprint.of(source := resolve(str(tmp_path)).whole)
    torch.save(model.half().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(snugfit.ContractError, match=r"pytorch_model\.bin has other values"):
        base.require(source, "it")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    change(tensors := safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file(tensors, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: os.truncate(a / "adapter_model.safetensors", 999), "not a whole safetensors"),
        (
            lambda a: edit_tensors(a / "adapter_model.safetensors", dict.popitem),
            "weight is missing",
        ),
        (lambda a: edit_json(a / "adapter_config.json", r=4), r"is \(8, 24\), not \(4, 24\)"),
        (lambda a: edit_json(a / "adapter_config.json", target_modules=["q_proj"]), "has no place"),
        (lambda a: edit_json(a / "adapter_config.json", megatron_config={"a": 1}), "other code"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, spoil, message):
    save_adapter(tmp_path, lora())
    spoil(tmp_path / "adapter")
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.load(tmp_path / "adapter")


def test_an_exported_adapter_knows_its_base_and_its_own_numbers(tmp_path):
    expected, out = save_adapter(tmp_path, lora()), exported(tmp_path, merge=False)
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(snugfit.SnugfitError, match="no longer there"):
        snugfit.load(out)
    assert (logits(snugfit.load(out, base=moved)) - expected).abs().max() < 1e-4

    edit_json(moved / "config.json", hidden_act="gelu")
    edit_tensors(moved / "model.safetensors", lambda t: t["model.norm.weight"].mul_(2))
    with pytest.raises(
        snugfit.ContractError, match=r"(?s)hidden_act is 'gelu'.*norm\.weight has other"
    ):
        snugfit.load(out, base=moved)
    edit_tensors(out / "adapter_model.safetensors", lambda t: next(iter(t.values())).zero_())
    with pytest.raises(snugfit.CheckpointError, match=r"adapter_model\.safetensors"):
        snugfit.load(out, base=moved)


@pytest.mark.parametrize("name", ["../x", "/etc/hostname", "a/../../x", "..\\x", "C:x", ""])
def test_no_name_in_a_manifest_leads_outside(tmp_path, name):
    record = {"base": None, "step": 1, "usage": {}, "files": {name: {"bytes": 0, "checksum": ""}}}
    manifests.FORMAT.write(tmp_path / "snugfit.json", record)
    with pytest.raises(snugfit.CheckpointError, match="outside its folder"):
        snugfit.load(tmp_path)
