"""Checkpoints that transformers rearranges stay on disk, and experts are read one at a time."""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from oracle import assert_like_eager, assert_same
from safetensors.torch import load_file, save_file
from tiny_hub import save_model, tiny_decoder

import snugfit
from snugfit.graph import operations as ops
from snugfit.models import loading
from snugfit.models.adapters import add_lora, describe_layers
from snugfit.planner.passes import paging
from snugfit.weights.storage import WeightsFile
from snugfit.weights.stored_weight import StoredWeight

MIXTURES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 16},
}


def saved_mixture(folder, kind="qwen3_moe", dtype=torch.bfloat16):
    return save_model(folder, tiny_decoder(kind, num_experts_per_tok=2, **MIXTURES[kind]).to(dtype))


def adapted(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(paging, "LARGEST_WHOLE_BYTES", 4096)
    monkeypatch.setattr(paging, "BLOCK_BYTES", 512)


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.parametrize("kernels", ["compiled", "without_compiler"])
def test_a_mixture_stays_on_disk_and_trains_as_in_eager(
    tmp_path, small_blocks, request, kind, kernels
):
    if kernels != "compiled":
        request.getfixturevalue(kernels)
    model = snugfit.load(folder := saved_mixture(tmp_path / "model", kind))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert {type(weight.data) for weight in model.parameters()} == {StoredWeight}
    assert_same(model.state_dict(), reference.state_dict())
    batches = [
        {"input_ids": ids, "labels": ids}
        for n in (9, 2, 14)
        for ids in [torch.randint(257, (1, n))]
    ]
    options = {"exact": False, "budget": "min", "reference": adapted(reference)}
    plan = assert_like_eager(adapted(model), batches, None, **options)
    operations = [step.operation for step in plan.steps]
    assert any(op.name == ops.STREAMED and op.args[4] for op in operations)
    assert not any(op.kind == "_grouped_mm" for op in operations)


def test_only_the_experts_that_the_router_chose_are_read(tmp_path, small_blocks, monkeypatch):
    model = snugfit.load(saved_mixture(tmp_path / "model"))
    step = snugfit.EvalStep(model, budget="min", fn=lambda model, ids: model(ids).logits)
    step(ids := torch.tensor([[5]]))
    offsets, read = set(), WeightsFile.read
    monkeypatch.setattr(WeightsFile, "read", lambda *given: offsets.add(given[1]) or read(*given))
    step(ids)
    stored = model.model.layers[0].mlp.experts.down_proj.weight.stored
    assert sum(part.offset_bytes in offsets for part in stored.stretches()) == 2


def test_a_mixture_is_saved_whole_and_never_over_its_own_files(tmp_path):
    model = snugfit.load(folder := saved_mixture(tmp_path / "model"))
    with pytest.raises(snugfit.SnugfitError, match="reads its weights from"):
        model.save_pretrained(folder)
    model.save_pretrained(tmp_path / "copy")
    copied = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    assert_same(copied.state_dict(), model.state_dict())


def save_multimodal(folder):
    text = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("trained_as", ["CausalLM", "ImageTextToText"])
@pytest.mark.parametrize("asked", [None, transformers.AutoModelForCausalLM])
def test_an_adapter_opens_on_the_part_of_a_multimodal_model_that_it_is_for(
    tmp_path, trained_as, asked
):
    kind = getattr(transformers, f"AutoModelFor{trained_as}")
    lora = peft.LoraConfig("CAUSAL_LM", target_modules=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(kind.from_pretrained(save_multimodal(tmp_path / "model")), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_same(
        snugfit.load(tmp_path / "adapter", auto_class=asked).state_dict(), adapted.state_dict()
    )


def test_the_text_model_of_a_multimodal_checkpoint_opens(tmp_path):
    save_multimodal(tmp_path)
    kind = transformers.AutoModelForCausalLM
    with warnings.catch_warnings(action="error", category=snugfit.SnugfitWarning):
        model = snugfit.load(tmp_path, auto_class=kind)
    assert_same(model.state_dict(), kind.from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize("layer", ["self_attn.q_proj", "mlp.experts.3.down_proj"])
def test_a_scale_that_would_be_left_out_is_an_error(tmp_path, layer):
    tensors = load_file(path := saved_mixture(tmp_path / "model") / "model.safetensors")
    name = f"model.layers.1.{layer}.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_gain": torch.ones(())}
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(snugfit.SnugfitError, match=r"weight_gain.*cannot read"):
        snugfit.load(path.parent)


def test_a_scale_is_still_an_error_once_stacking_has_renamed_it():
    """transformers 5.19 renames it so."""
    weight, source = "experts.3.down_proj.weight", SimpleNamespace(name="model")
    tensors = {weight: torch.ones(1).to(torch.float8_e4m3fn), f"{weight}_gain": torch.ones(())}
    with pytest.raises(snugfit.SnugfitError, match=r"experts\.down_proj_gain.*cannot read"):
        loading._refuse_leftovers(torch.nn.Module(), source, tensors, ["experts.down_proj_gain"])


@pytest.mark.parametrize(
    ("name", "is_refused"),
    [
        ("model.layers.0.mlp.gate.bias", True),
        ("model.embed_tokens._weight", False),
        ("lm_head.bias", False),
    ],
)
def test_another_leftover_is_refused_only_if_a_block_would_use_it(tmp_path, name, is_refused):
    tensors = load_file(path := saved_mixture(tmp_path / "model") / "model.safetensors")
    save_file(tensors | {name: torch.ones(8)}, path, {"format": "pt"})
    with pytest.raises(snugfit.SnugfitError, match=name) if is_refused else nullcontext():
        assert snugfit.load(path.parent).lm_head.bias is None


def with_expert_adapter(tmp_path, kind, rank=3):
    """The loaded model with a LoRA on its experts too, and the same by transformers and PEFT."""
    folder = saved_mixture(tmp_path / "model", kind)
    model = add_lora(snugfit.load(folder), rank, 6, 0.0, ["all-linear", "experts"]).train()
    for weight in model.parameters():
        weight.data.normal_(std=0.2) if weight.requires_grad else None
    model.save_pretrained(tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_lora_on_experts_trains_as_pefts_does_and_leaves_them_on_disk(
    tmp_path, small_blocks, kind
):
    model, reference = with_expert_adapter(tmp_path, kind)
    assert "the experts' gate_up_proj" in describe_layers(model)
    batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(257, (2, n))) for n in (9, 5)]
    options = {"exact": False, "budget": "min", "reference": reference.train()}
    plan = assert_like_eager(model, batches, None, **options)
    assert (
        sum(s.operation.name == ops.STREAMED and bool(s.operation.args[4]) for s in plan.steps) > 5
    )


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_lora_on_experts_is_merged_as_peft_merges_it(tmp_path, kind):
    _, reference = with_expert_adapter(tmp_path, kind)
    snugfit.export(tmp_path / "adapter", out=tmp_path / "merged", format="merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(merged.state_dict(), reference.merge_and_unload().state_dict(), 1e-6)


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_follow_autocast(tmp_path, kind):
    model, reference = with_expert_adapter(tmp_path, kind)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(257, (2, 9)))
    step = snugfit.TrainStep(model)
    with torch.autocast("cpu", torch.bfloat16):
        loss, plan = step(batch), step.plan(batch)
    grouped = [s.operation for s in plan.steps if s.operation.kind == "_grouped_mm"]
    assert {operation.output.dtype for operation in grouped} == {"bfloat16"}
    assert loss.item() == pytest.approx(reference(**batch).loss.item(), rel=2e-2)


def test_the_default_adapter_says_that_the_experts_have_none(tmp_path):
    model = add_lora(snugfit.load(saved_mixture(tmp_path)), 2, 2, 0.0, [])
    assert describe_layers(model) == (
        "The adapter is on 8 layers: q_proj, k_proj, v_proj, o_proj. The experts have none; for "
        "that, use --lora-targets all-linear,experts."
    )


@pytest.mark.parametrize("targets", [[], ["q_proj"]])
def test_an_adapter_leaves_out_a_tower_that_no_text_passes(tmp_path, targets):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 257, "num_hidden_layers": 11, "num_key_value_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    base = snugfit.load(tmp_path / "model")
    # A tower may be a single layer.
    base.model.q_proj = torch.nn.Linear(16, 16)
    adapted = add_lora(base, 2, 2, 0.0, targets)
    assert type(base.model.q_proj) is torch.nn.Linear
    adapted.save_pretrained(tmp_path / "lora")
    model = snugfit.load(tmp_path / "lora")
    names = [name for name, _ in model.named_parameters() if "lora_A" in name]
    assert len(names) == 11 * (len(targets) or 7)
    assert all("language_model" in name for name in names)
