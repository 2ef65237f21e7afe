import pytest
import torch
import transformers
from tiny_hub import save_model, tiny_decoder

from snugfit import SnugfitError
from snugfit.models.adapters import add_lora
from snugfit.models.loading import Source, load_config, load_model, load_tokenizer
from snugfit.weights.stored_weight import StoredWeight


def load(folder, frozen=True):
    source = Source(str(folder))
    return load_model(source, load_config(source), frozen)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("shard", ["1GB", "8KB"])
def test_a_bfloat16_model_stays_narrow_and_computes_as_in_float32(tmp_path, kind, shard):
    save_model(tmp_path, tiny_decoder(kind).bfloat16(), max_shard_size=shard)
    model, ids = load(tmp_path), torch.randint(257, (2, 9))
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert all(isinstance(p, StoredWeight) for p in model.parameters())
    assert torch.equal(model(ids).logits, plain(ids).logits)


def test_float32_weights_are_never_rounded_whatever_the_configuration_says(tmp_path):
    original = tiny_decoder()
    save_model(tmp_path, original)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    assert torch.equal(load(tmp_path).lm_head.weight, original.lm_head.weight)


def cut_weights(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])


def deepen(folder):
    config = folder / "config.json"
    config.write_text(
        config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot open the configuration"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot open the weights"),
        (cut_weights, "Cannot open the weights"),
        (deepen, "lacks 9 of"),
        (transformers.BertConfig().save_pretrained, "only causal language models"),
        (transformers.T5Config().save_pretrained, "only causal language models"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(tmp_path, damage, message):
    damage(save_model(tmp_path))
    with pytest.raises(SnugfitError, match=message):
        load(tmp_path)


def test_a_model_with_no_tokenizer_is_refused(tmp_path):
    tiny_decoder().save_pretrained(tmp_path)
    with pytest.raises(SnugfitError, match="tokenizer"):
        load_tokenizer(Source(str(tmp_path)))


def test_a_misspelt_lora_target_is_named_even_beside_a_good_one():
    with pytest.raises(SnugfitError, match=r"no layer is called 'v_prj'.*v_proj"):
        add_lora(tiny_decoder(), 2, 4, 0, ["q_proj", "v_prj"])
