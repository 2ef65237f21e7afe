"""Sequence to sequence, several labels, numbers, packed rows, data sets and a model's own code."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from commands import invoke, job, scores_of, workplace  # noqa: F401
from runs import prepare, run
from tiny_classifiers import words, write_table
from tiny_hub import byte_tokenizer, save_model, sums, tiny_decoder, write_rows

import snugfit


def save_translator(kind):
    torch.manual_seed(0)
    ids = {"vocab_size": 257, "pad_token_id": 1, "eos_token_id": 0, "decoder_start_token_id": 1}
    if kind == "t5":
        config = transformers.T5Config(
            d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, dropout_rate=0, **ids
        )
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sizes.items()}
        config = transformers.BartConfig(
            d_model=32, dropout=0, forced_eos_token_id=None, **sizes, **ids
        )
    save_model(Path("model"), transformers.AutoModelForSeq2SeqLM.from_config(config))
    return write_rows(Path("sums.jsonl"), sums())


def plain_loss(model):
    total = count = 0
    for row in sums():
        source, target = (byte_tokenizer()(text).input_ids for text in row.values())
        loss = model(input_ids=torch.tensor([source]), labels=torch.tensor([[*target, 0]])).loss
        total, count = total + loss.item() * (len(target) + 1), count + len(target) + 1
    return total / count


@pytest.mark.parametrize(("kind", "full"), [("t5", False), ("bart", True)])
def test_an_encoder_decoder_trains_and_answers_as_plain_transformers_does(kind, full):
    data, opener = save_translator(kind), transformers.AutoModelForSeq2SeqLM
    metrics, said = run(job("model", data, full=full, batch_size=13, steps=12, lr=0.02))
    assert "for an encoder and a decoder" in said
    assert metrics[0]["loss"] == pytest.approx(plain_loss(opener.from_pretrained("model")), 1e-5)
    invoke("export", "run", "--out", "whole", "--format", "merged")
    plain = opener.from_pretrained("whole")
    found = json.loads(invoke("eval", "run", "sums.jsonl", "--json"))["loss"]
    assert metrics[0]["loss"] - 0.5 > found == pytest.approx(plain_loss(plain), 1e-5)
    prompt = byte_tokenizer()("2 + 2?", return_tensors="pt").input_ids
    expected = plain.generate(prompt, max_new_tokens=70)[0, 1:]
    answer = json.loads(invoke("predict", "run", "2 + 2?", "--max-new-tokens", "70", "--json"))
    assert answer["output"] == byte_tokenizer().decode(expected, skip_special_tokens=True) != ""
    assert "Budget" in invoke("plan", "model", "sums.jsonl").title()


def test_an_encoder_decoder_needs_answers():
    save_translator("t5")
    with pytest.raises(snugfit.SnugfitError, match="learns from an input and its answer"):
        run(job("model", write_rows(Path("texts.jsonl"), [{"text": "a"}])))


def merged_scores(texts):
    invoke("export", "run", "--out", "whole", "--format", "merged")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained("whole")
    return plain.config, scores_of(plain, texts)


def test_several_labels_are_learned_and_measured():
    texts = [text * n for text in ("aa", "bb", "ab", "cc") for n in range(2, 7)]
    rows = [{"text": text, "labels": sorted({*text} - {"c"})} for text in texts]
    data = write_rows(Path("tags.jsonl"), rows)
    _, said = run(job(data=data, full=True, epochs=25, lr=0.003, holdout=0))
    assert "a new head for 2 classes, several at a time" in said
    config, scores = merged_scores(texts)
    assert config.problem_type == "multi_label_classification"
    wanted = torch.tensor([[name in text for name in "ab"] for text in texts]).float()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(scores, wanted).item()
    found = json.loads(invoke("eval", "run", "tags.jsonl", "--json"))
    assert (found["loss"], found["f1"], found["accuracy"]) == (pytest.approx(expected, 1e-4), 1, 1)
    answers = invoke("predict", "whole", "abab", "cccc", "bbbb").splitlines()
    assert [sorted(line.split(", ")) for line in answers] == [["a", "b"], [""], ["b"]]


def test_a_number_is_learned_in_its_own_units():
    numbers = {"aa": 1000.5, "bb": 2000.5, "cc": 4000.5}
    texts, wanted = zip(*((text, numbers[label]) for text, label in words()[1:]), strict=True)
    data = write_table(Path("prices.csv"), [("text", "score"), *zip(texts, wanted, strict=True)])
    metrics, said = run(job(data=data, epochs=10, lr=0.003, eval_every=99))
    assert "a new head for a number" in said
    assert metrics[-1]["eval_rmse"] < 300
    config, scores = merged_scores(texts)
    assert config.problem_type == "regression"
    found, scores = json.loads(invoke("eval", "run", "prices.csv", "--json")), scores[:, 0].numpy()
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean((scores - wanted) ** 2)), 1e-3)
    assert found["correlation"] == pytest.approx(np.corrcoef(scores, wanted)[0, 1], 1e-4)
    assert float(invoke("predict", "run", texts[0])) == pytest.approx(scores[0], 1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_rows_train_as_the_same_examples_apart(kind):
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    save_model(Path("model"), tiny_decoder(kind, initializer_range=0.3, **dropouts))
    given = ("model", write_rows(Path("sums.jsonl"), sums()))
    (apart, _), (packed, said) = (
        run(job(*given, f"{pack}", pack=pack, batch_size=13, steps=4, lr=0.02))
        for pack in (False, True)
    )
    assert "13 examples of" in said
    assert len(prepare(job(*given, pack=True), print).examples) < 8
    assert [line["loss"] for line in packed] == pytest.approx([x["loss"] for x in apart], 1e-5)


def test_a_model_whose_packed_rows_would_mix_is_refused():
    config = transformers.BloomConfig(vocab_size=257, hidden_size=16, initializer_range=0.3)
    save_model(Path("model"), transformers.BloomForCausalLM(config))
    with pytest.raises(snugfit.SnugfitError, match="packed examples would see each other"):
        run(job("model", write_rows(Path("sums.jsonl"), sums()), pack=True))
    assert not Path("run").exists()


OWN_CODE = """
import pathlib, transformers
pathlib.Path("ran").touch()

class Config(transformers.LlamaConfig):
    model_type = "own"

class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_the_code_of_a_model_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    config = save_model(Path("model")) / "config.json"
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    changes = {"model_type": "own", "architectures": ["Model"], "auto_map": classes}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    Path("model/own.py").write_text(OWN_CODE)
    training = ("train", "model", str(write_rows(Path("sums.jsonl"), sums())), "--out", "run")
    for arguments in (training, ("summary", "model"), ("predict", "model", "a")):
        with pytest.raises(snugfit.SnugfitError, match="--trust-remote-code"):
            invoke(*arguments)
    with pytest.raises(snugfit.SnugfitError, match="trust_remote_code"):
        snugfit.load("model")
    assert not Path("ran").exists()
    assert "Saved the adapter" in invoke(*training, "--trust-remote-code")
    assert Path("ran").exists()
    with pytest.raises(snugfit.SnugfitError, match="--trust-remote-code"):
        invoke("eval", "run", "sums.jsonl")
    invoke("export", "run", "--out", "whole", "--format", "merged", "--trust-remote-code")
    assert type(snugfit.load("whole", trust_remote_code=True)).__name__ == "Model"
