"""Adapters that plain PEFT saved open as PEFT opens them, and a new one can be merged."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_hub import save_model, tiny_decoder

import snugfit
from snugfit.models.adapters import add_lora
from snugfit.models.export import export
from snugfit.models.loading import open_reference
from snugfit.models.model_reference import resolve
from snugfit.tasks.load import open_as_trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(1, 41)[None] * 5
CAUSAL = transformers.AutoModelForCausalLM


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_alike(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=0)


def save_trained(model, folder, **options):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    return model


def exported(adapter, merge):
    (out := adapter.with_name("merged" if merge else "again")).mkdir()
    export(resolve(str(adapter)), open_as_trained, out, merge, torch.float32, None)
    return out


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **options)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [5, 258]}],
)
def test_an_adapter_with_added_tokens_brings_its_vocabulary(tmp_path, options, tied):
    base = CAUSAL.from_pretrained(
        save_model(tmp_path / "base", tiny_decoder(tie_word_embeddings=tied))
    )
    base.resize_token_embeddings(264, mean_resizing=False)
    model = save_trained(peft.get_peft_model(base, lora(**options)), adapter := tmp_path / "a")
    assert_alike(snugfit.load(adapter), model)
    assert_alike(snugfit.load(exported(adapter, merge=False)), model)
    assert_alike(CAUSAL.from_pretrained(exported(adapter, merge=True)), model)


@pytest.mark.parametrize(
    ("task", "head"), [("SEQ_CLS", "SequenceClassification"), ("TOKEN_CLS", "TokenClassification")]
)
def test_an_adapter_says_which_head_its_base_gets(tmp_path, task, head):
    opener = getattr(transformers, f"AutoModelFor{head}")
    base = opener.from_pretrained(save_model(tmp_path / "base", tiny_decoder()))
    model = save_trained(peft.get_peft_model(base, peft.LoraConfig(task_type=task)), tmp_path / "a")
    assert_alike(snugfit.load(tmp_path / "a"), model)


def test_an_adapter_for_layers_that_have_since_been_fused_opens(tmp_path):
    base = save_model(tmp_path / "base", tiny_decoder("mixtral", num_local_experts=2))
    config = peft.LoraConfig(r=2, target_modules=["w2"], base_model_name_or_path=str(base))
    config.save_pretrained(adapter := tmp_path / "a")
    name = "base_model.model.model.layers.{}.block_sparse_moe.experts.{}.w2.lora_{}.weight"
    tensors = {
        name.format(layer, expert, side): torch.randn(shape)
        for layer in range(2)
        for expert in range(2)
        for side, shape in (("A", (2, 32)), ("B", (24, 2)))
    }
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    expected = peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), adapter)
    assert_alike(snugfit.load(adapter), expected)


def test_a_prompt_that_was_saved_without_its_encoder_opens_but_does_not_train(tmp_path):
    base = save_model(tmp_path / "base", tiny_decoder())
    config = peft.PrefixTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True, encoder_hidden_size=8
    )
    model = save_trained(peft.get_peft_model(CAUSAL.from_pretrained(base), config), tmp_path / "a")
    assert_alike(snugfit.load(tmp_path / "a"), model)
    with pytest.raises(snugfit.SnugfitError, match="cannot be trained further"):
        open_reference(resolve(str(tmp_path / "a")), trainable=True)


def test_an_adapter_that_adds_layers_is_not_merged(tmp_path):
    base = CAUSAL.from_pretrained(save_model(tmp_path / "base", tiny_decoder()))
    config = peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1)
    save_trained(peft.get_peft_model(base, config), tmp_path / "a")
    with pytest.raises(snugfit.SnugfitError, match=r"adds layers.*--format peft"):
        exported(tmp_path / "a", merge=True)


def test_an_adapter_is_one_beside_a_configuration_and_is_left_out_beside_weights(tmp_path):
    base = CAUSAL.from_pretrained(save_model(tmp_path / "base", tiny_decoder()))
    model = save_trained(peft.get_peft_model(base, lora()), tmp_path / "a")
    base.config.save_pretrained(tmp_path / "a")
    found = snugfit.load(tmp_path / "a")
    assert isinstance(found, peft.PeftModel)
    assert_alike(found, model)
    model.save_pretrained(tmp_path / "base")
    with pytest.warns(snugfit.SnugfitWarning, match="the adapter beside it is left out"):
        snugfit.load(tmp_path / "base")


SHARED_EXPERTS = {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 8,
}


@pytest.mark.parametrize(
    ("kind", "changes"), [("mixtral", {"num_local_experts": 2}), ("glm4_moe", SHARED_EXPERTS)]
)
def test_a_new_adapter_on_a_mixture_takes_dropout_opens_again_and_merges(tmp_path, kind, changes):
    # PEFT shortens the names of 20 targets or more.
    decoder = tiny_decoder(kind, num_hidden_layers=5, num_experts_per_tok=2, **changes)
    model = add_lora(snugfit.load(save_model(tmp_path / "base", decoder)), 2, 4, 0.1, [])
    save_trained(model, adapter := tmp_path / "a")
    again = exported(adapter, merge=False)
    assert_alike(peft.AutoPeftModelForCausalLM.from_pretrained(again), model)
    assert_alike(CAUSAL.from_pretrained(exported(adapter, merge=True)), model)


def test_pefts_own_adapter_on_stacked_experts_runs_on_stored_weights(tmp_path):
    base = save_model(tmp_path / "base", tiny_decoder("mixtral", num_local_experts=2))

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    assert_alike(adapted(snugfit.load(base)), adapted(CAUSAL.from_pretrained(base)))
