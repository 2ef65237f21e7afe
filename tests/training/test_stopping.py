"""A trained model stops wherever it goes, and a run from before the labels changed goes on."""

import json
import os

import pytest
import torch
import transformers
from runs import run, settings_in
from tiny_hub import TEMPLATE, byte_tokenizer, sums, tiny_decoder, write_rows

import snugfit
from snugfit.models import stop_tokens
from snugfit.training import checkpoint_manager

END = 257


def with_own_end(folder, is_trained):
    model = tiny_decoder(vocab_size=259, eos_token_id=0)
    if not is_trained:
        model.lm_head.weight.data[END:] = model.lm_head.weight.data.mean(0)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(TEMPLATE.replace("</s>", "<end>"))
    tokenizer.add_tokens(["<end>", "<spare>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("full", [False, True])
def test_a_result_and_its_export_stop_at_an_end_that_is_not_the_eos(tmp_path, full):
    settings = settings_in(tmp_path)(model=with_own_end(tmp_path / "own", True), steps=1, full=full)
    _, said = run(settings)
    assert "never taught" not in said
    (merged := tmp_path / "merged").mkdir()
    snugfit.export(settings.out, out=merged, format="merged")
    assert snugfit.load(settings.out).generation_config.eos_token_id == [0, END]
    assert transformers.AutoConfig.from_pretrained(merged).eos_token_id == [0, END]
    assert ("generation_config=" in said) != full
    for folder in (settings.out, merged):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [0, END]


def test_an_end_that_was_never_trained_is_learned_through_the_head(tmp_path):
    model = with_own_end(tmp_path / "own", False)
    make = settings_in(tmp_path)
    _, said = run(make(model=model, steps=2, lr=0.01))
    assert "never taught to write '<end>'" in said
    _, said = run(settings := make(model=model, steps=3, lr=0.01))
    assert "Resuming" in said
    (merged := tmp_path / "merged").mkdir()
    snugfit.export(settings.out, out=merged, format="merged")
    whole, ids = transformers.AutoModelForCausalLM.from_pretrained(merged), torch.tensor([[5, 6]])
    assert not torch.equal(*whole.lm_head.weight[END:])
    torch.testing.assert_close(whole(ids).logits, snugfit.load(settings.out)(ids).logits)


def test_such_an_end_starts_with_the_score_of_the_eos(tmp_path):
    base = with_own_end(tmp_path / "own", False)
    settings, ids = settings_in(tmp_path)(model=base, steps=1, lr=1e-12), torch.tensor([[5, 6]])
    run(settings)
    expected = snugfit.load(base)(ids).logits
    expected[..., END] = expected[..., 0]
    torch.testing.assert_close(snugfit.load(settings.out)(ids).logits, expected)


def test_such_an_end_is_refused_where_the_head_stays_frozen(tmp_path):
    base, make = with_own_end(tmp_path / "own", False), settings_in(tmp_path)
    with pytest.raises(snugfit.SnugfitError, match=r"write '<end>'.*out of --freeze"):
        run(make(model=base, steps=1, full=True, freeze=("lm_head",)))
    (tmp_path / "plain.jinja").write_text(TEMPLATE)
    run(first := make(model=base, steps=1, chat_template=str(tmp_path / "plain.jinja")))
    further = {"model": str(first.out), "out": tmp_path / "further", "steps": 1}
    with pytest.raises(snugfit.SnugfitError, match="--format merged"):
        run(make(**further, chat_template=f"{base}/chat_template.jinja"))
    assert "never taught" not in run(make(**further))[1]


def test_only_rows_like_a_reserved_one_count_as_untrained():
    head = torch.randn(300, 16)
    head[11], head[12] = head[13], 0
    assert stop_tokens.untrained(head, [10, 11, 12], [10, 11, 12, 13]) == [11, 12]


def test_a_base_model_gets_a_template_that_is_saved_with_the_result(tmp_path):
    settings = settings_in(tmp_path)(steps=1)
    (tmp_path / "model/chat_template.jinja").unlink()
    talk = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    write_rows(settings.data, [{"messages": talk}])
    run(settings)
    saved = transformers.AutoTokenizer.from_pretrained(settings.out)
    assert "a</s>" in saved.apply_chat_template(talk, tokenize=False)


def test_by_default_an_answer_is_cut_only_at_the_models_context(tmp_path):
    settings = settings_in(tmp_path)(steps=1)
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 1024}))
    write_rows(settings.data, [{"prompt": "q", "answer": "a" * 700}])
    assert "0 rows cut short at 1024" in run(settings)[1]


@pytest.fixture
def begun_earlier(tmp_path, monkeypatch):
    make, identity_of = settings_in(tmp_path), checkpoint_manager.identity_of

    def as_recorded_then(job):
        identity = identity_of(job)
        del identity.data["reading"]
        identity.data["digest"] = "of other labels"
        return identity

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_manager, "identity_of", as_recorded_then)
        run(make(steps=2))
    return make


def test_a_run_with_earlier_labels_goes_on_and_says_so_once(begun_earlier):
    lines, said = run(begun_earlier(steps=3))
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert "goes on with the right labels" in said
    assert "right labels" not in run(begun_earlier(steps=4))[1]


def test_such_a_run_still_refuses_data_that_has_gained_rows(begun_earlier):
    settings = begun_earlier(steps=3)
    later = write_rows(settings.data, sums(14)).stat().st_mtime + 60
    os.utime(settings.data, (later, later))
    with pytest.raises(snugfit.SnugfitError, match="gives 14 examples"):
        run(settings)
