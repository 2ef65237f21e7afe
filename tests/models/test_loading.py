import copy
import json
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from oracle import adamw, assert_like_eager, assert_same
from outside import run_measured
from runs import prepare
from tiny_hub import save_model, tiny_decoder

from snugfit import SnugfitError, SnugfitWarning, load
from snugfit.models.adapters import add_lora
from snugfit.models.loading import new_parameters
from snugfit.models.model_files import Source, load_tokenizer
from snugfit.options.training import TrainOptions
from snugfit.weights.stored_weight import StoredWeight


def plainly(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("shard", ["1GB", "8KB"])
def test_a_bfloat16_model_stays_narrow_and_computes_as_in_float32(tmp_path, kind, shard):
    save_model(tmp_path, tiny_decoder(kind).bfloat16(), max_shard_size=shard)
    model, ids = load(tmp_path), torch.randint(257, (2, 9))
    assert all(isinstance(p, StoredWeight) and not p.requires_grad for p in model.parameters())
    assert torch.equal(model(ids).logits, plainly(tmp_path)(ids).logits)

    model.save_pretrained(tmp_path / "again")
    assert torch.equal(model(ids).logits, plainly(tmp_path / "again")(ids).logits)


def test_float32_weights_are_never_rounded_whatever_the_configuration_says(tmp_path):
    original = tiny_decoder()
    save_model(tmp_path, original)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    assert torch.equal(load(tmp_path).lm_head.weight, original.lm_head.weight)


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("shard", "end"), [("1GB", ""), ("8KB", ".index.json")])
def test_the_weights_that_the_configuration_names_come_before_the_usual_ones(tmp_path, shard, end):
    save_model(tmp_path, max_shard_size=shard)
    (tmp_path / f"model.safetensors{end}").rename(tmp_path / f"own.safetensors{end}")
    safetensors.torch.save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    configure(tmp_path, transformers_weights=f"own.safetensors{end}")
    assert_same(load(tmp_path).state_dict(), plainly(tmp_path).state_dict())
    configure(tmp_path, transformers_weights="../own.safetensors")
    with pytest.raises(SnugfitError, match="outside its folder"):
        load(tmp_path)


def test_weights_that_an_architecture_keeps_in_a_further_file_are_read(tmp_path, monkeypatch):
    names = ("head.safetensors", "absent.safetensors")
    monkeypatch.setattr(transformers.LlamaConfig, "extra_files", names, raising=False)
    original = tiny_decoder(tie_word_embeddings=False)
    tensors = original.state_dict()
    head = {"lm_head.weight": tensors.pop("lm_head.weight")}
    save_model(tmp_path, original, state_dict=tensors)
    safetensors.torch.save_file(head, tmp_path / names[0])
    assert_same(load(tmp_path).state_dict(), original.state_dict())


def test_generation_settings_come_from_an_older_configuration_and_bad_ones_are_refused(tmp_path):
    (settings := save_model(tmp_path) / "generation_config.json").unlink()
    configure(tmp_path, forced_bos_token_id=7)
    assert load(tmp_path).generation_config.forced_bos_token_id == 7
    settings.write_text('{"max_new_tokens": -1}')
    with pytest.raises(SnugfitError, match=r"generation settings of .*max_new_tokens"):
        load(tmp_path)


def cut_weights(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    save_model(folder, max_shard_size="8KB")
    next(folder.glob("model-00001*")).unlink()


def widen(folder):
    configure(folder, intermediate_size=40)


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
        (cut_weights, "is not a whole safetensors file"),
        (widen, "has the shape"),
        (lose_a_shard, "lacks model-00001"),
        (deepen, "lacks 9 of"),
        (transformers.BertConfig().save_pretrained, "lacks 197 of the model's weights"),
        (transformers.Wav2Vec2Config().save_pretrained, "Cannot open the feature extractor"),
        (transformers.EncodecConfig().save_pretrained, "the command has no task"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(tmp_path, damage, message):
    damage(save_model(tmp_path))
    with pytest.raises(SnugfitError, match=message):
        prepare(TrainOptions(model=str(tmp_path)), print)


def test_a_model_with_no_tokenizer_is_refused(tmp_path):
    tiny_decoder().save_pretrained(tmp_path)
    with pytest.raises(SnugfitError, match="tokenizer"):
        load_tokenizer(Source(str(tmp_path)))


def test_a_misspelt_lora_target_is_named_even_beside_a_good_one():
    with pytest.raises(SnugfitError, match=r"no layer is called 'v_prj'.*v_proj"):
        add_lora(tiny_decoder(), 2, 4, 0, ["q_proj", "v_prj"])


def test_a_new_head_is_trainable_and_marked_and_buffers_are_ordinary(tmp_path):
    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=8, num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    model = load(tmp_path, num_labels=3).train()
    trainable = [name for name, p in model.named_parameters() if p.requires_grad]
    assert trainable == new_parameters(model) == ["classifier.1.weight", "classifier.1.bias"]
    batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 2])}
    assert_like_eager(model, [batch], None, optimizer=adamw)


def test_an_adapter_trains_on_a_loaded_model_as_on_a_plain_one_and_loads_again(tmp_path):
    save_model(tmp_path / "base", max_shard_size="8KB")
    models, ids = [], torch.randint(257, (2, 9))
    for opened in (load(tmp_path / "base"), plainly(tmp_path / "base")):
        torch.manual_seed(0)
        models.append(add_lora(opened, 2, 4, 0.1, []).train())
    batches = [{"input_ids": ids, "labels": ids}] * 2
    assert_like_eager(models[0], batches, None, optimizer=adamw, reference=models[1], budget="min")

    models[0].save_pretrained(tmp_path / "adapter")
    again = load(tmp_path / "adapter")
    assert isinstance(again, peft.PeftModel)
    assert torch.equal(again(ids).logits, models[1].eval()(ids).logits)
    generated = [m.generate(ids, max_new_tokens=3, pad_token_id=0) for m in (again, models[1])]
    assert torch.equal(*generated)
    assert_same(again.merge_and_unload().state_dict(), models[1].merge_and_unload().state_dict())


def test_a_copy_saves_itself_and_no_model_is_saved_over_its_own_files(tmp_path):
    model = load(save_model(tmp_path / "base"))
    with pytest.raises(SnugfitError, match="Save it somewhere else"):
        model.save_pretrained(tmp_path / "base")
    clone = copy.deepcopy(model)
    clone.lm_head.weight.zero_()
    clone.save_pretrained(tmp_path / "clone")
    with pytest.warns(SnugfitWarning, match="reads the whole model"):
        model.save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    assert not plainly(tmp_path / "clone").lm_head.weight.any()
    assert_same(plainly(tmp_path / "shards").state_dict(), plainly(tmp_path / "base").state_dict())


def test_pickled_weights_stay_in_their_file_unless_its_form_is_old(tmp_path):
    original = tiny_decoder()
    original.config.architectures = ["LlamaForCausalLM"]
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), path := tmp_path / "pytorch_model.bin")
    assert_same((found := load(tmp_path)).state_dict(), original.state_dict())
    assert all("pytorch_model.bin" in repr(weight.data) for weight in found.parameters())
    torch.save(original.state_dict(), path, _use_new_zipfile_serialization=False)
    with pytest.warns(SnugfitWarning, match="are in an old form"):
        assert_same(load(tmp_path).state_dict(), original.state_dict())


def test_a_misspelt_setting_is_refused(tmp_path):
    assert (
        load(save_model(tmp_path), attn_implementation="eager").config._attn_implementation
        == "eager"
    )
    with pytest.raises(SnugfitError, match="no setting called num_lables"):
        load(tmp_path, num_lables=3)


LIFE = """
import sys, torch, peft, snugfit
from snugfit import system
snugfit.load(sys.argv[1] + "/small")(torch.zeros(1, 4, dtype=torch.int64))
print(system.high_water_bytes())
model = snugfit.load(sys.argv[1] + "/large")
model.save_pretrained(sys.argv[1] + "/copy")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
model(torch.zeros(1, 4, dtype=torch.int64)).logits.sum().backward()
model.save_pretrained(sys.argv[1] + "/adapter")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the meter is tested on Linux")
def test_loading_adapting_evaluating_and_saving_never_hold_the_whole_model(tmp_path):
    save_model(tmp_path / "small")
    large = tiny_decoder(hidden_size=512, intermediate_size=2048, num_hidden_layers=20)
    save_model(tmp_path / "large", large)
    finished = run_measured("-c", LIFE, tmp_path)
    assert finished.returncode == 0, finished.stderr
    weight_bytes = sum(parameter.nbytes for parameter in large.parameters())
    assert finished.peak_bytes - int(finished.stdout) < weight_bytes / 3
