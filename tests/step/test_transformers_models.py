import copy
import warnings

import emulation
import peft
import pytest
import torch
import transformers
from oracle import adamw, assert_like_eager, gradients, relative_error, seed_all

import snugfit

DECODER = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def llama():
    config = transformers.LlamaConfig(**DECODER, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def checkpointed(model):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable()
    return model


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=300, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def words(padded=False):
    ids = torch.randint(3, 300, (2, 20))
    if not padded:
        return {"input_ids": ids, "labels": ids}
    mask = (torch.arange(20) < torch.randint(5, 20, (2, 1))).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classes():
    return words(padded=True) | {"labels": torch.randint(2, (2,))}


def pictures():
    return {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.randint(2, (3,))}


def padded_words():
    return words(padded=True)


MODELS = {
    "llama": (llama, words),
    "llama, padded": (llama, padded_words),
    "llama with lora": (
        lambda: with_lora(llama(), target_modules="all-linear", lora_dropout=0.1),
        words,
    ),
    "gpt2": (gpt2, words),
    "gpt2, checkpointed": (lambda: checkpointed(gpt2()), padded_words),
    "gemma2": (
        lambda: transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**DECODER, head_dim=8)),
        padded_words,
    ),
    "distilbert": (
        lambda: transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig(
                vocab_size=300, dim=32, n_layers=2, n_heads=4, hidden_dim=48
            )
        ),
        classes,
    ),
    "bert": (
        lambda: transformers.BertForMaskedLM(transformers.BertConfig(**DECODER)),
        padded_words,
    ),
    "t5": (
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(
                vocab_size=300, d_model=32, d_kv=8, d_ff=48, num_layers=2, decoder_start_token_id=0
            )
        ),
        padded_words,
    ),
    "resnet": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
        ),
        pictures,
    ),
    "vit": (
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(**DECODER, image_size=32, patch_size=8)
        ),
        pictures,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_exact_updates_are_eagers(name):
    model, batch = MODELS[name]
    plan = assert_like_eager(model().train(), [batch(), batch()], None, optimizer=adamw)
    assert plan.counts["recompute"] > 0


@pytest.mark.parametrize("name", MODELS)
def test_gradients_agree_to_rounding_with_every_lever(name):
    model, batch = MODELS[name]
    plan = assert_like_eager(model().train(), [batch(), batch()], None, exact=False)
    assert plan.graph.notes == ()
    assert any(step.tiling for step in plan.steps) == (batch not in (classes, pictures))


def narrow():
    return torch.autocast("cpu", torch.bfloat16)


@pytest.mark.parametrize("name", ["llama with lora", "gpt2", "resnet"])
def test_autocast_to_bfloat16(name):
    model, batch = MODELS[name]
    assert_like_eager(model().train(), [batch(), batch()], None, context=narrow)


@pytest.mark.parametrize("name", ["llama with lora", "gpt2", "resnet"])
@pytest.mark.parametrize("kernels", [None, "avx2", "avx512_bfloat16"])
def test_bfloat16_is_as_near_to_float32_as_autocast_is(name, kernels, monkeypatch):
    def gradient(take_step):
        seed_all(0)
        take_step(trained := copy.deepcopy(model))
        return [found for found in gradients(trained).values() if found is not None]

    emulation.use(kernels, monkeypatch)
    model, batch = MODELS[name][0]().train(), MODELS[name][1]()
    wide = gradient(lambda m: m(**batch).loss.backward())
    eager = gradient(lambda m: narrow()(m)(**batch).loss.backward())
    ours = gradient(lambda m: narrow()(snugfit.TrainStep(m))(batch))
    assert 0 < relative_error(ours, wide) < 1.25 * relative_error(eager, wide)


def test_a_model_stored_in_bfloat16():
    assert_like_eager(llama().bfloat16(), [words(), words()], None, optimizer=adamw)
