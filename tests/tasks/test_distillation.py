from pathlib import Path

import pytest
import torch
import transformers
from commands import invoke, workplace  # noqa: F401
from following import assert_follows, assert_resumes, options_for
from runs import prepare
from tiny_hub import byte_tokenizer, save_model, sums, tiny_decoder, write_rows
from torch.nn import functional as F

import snugfit
from snugfit import SnugfitError

SHARE = 0.7


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
    save_model(Path("model"), tiny_decoder())
    save_model(Path("teacher"), tiny_decoder(hidden_size=48, initializer_range=0.2))
    write_rows(Path("sums.jsonl"), sums())


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gemma2", {"final_logit_softcapping": 2.0}), ("llama", {"vocab_size": 272})],
)
def test_the_loss_is_that_of_a_plain_loop(kind, changes):
    save_model(
        Path("teacher"), tiny_decoder(kind, hidden_size=48, initializer_range=0.2, **changes)
    )
    model, teacher = map(transformers.AutoModelForCausalLM.from_pretrained, ("model", "teacher"))
    options = options_for("model", "sums.jsonl", teacher="teacher", teacher_share=SHARE)
    examples = prepare(options, print).examples

    def loss_of(rows):
        batch = examples.batch(rows, len(rows), [128])
        is_learned = batch["labels"][:, 1:] >= 0
        own = model(batch["input_ids"]).logits[:, :-1][is_learned]
        with torch.no_grad():
            taught = teacher(batch["input_ids"]).logits[:, :-1, :257][is_learned]
        divergence = F.kl_div(own.log_softmax(1), taught.softmax(1), reduction="batchmean")
        surprise = F.cross_entropy(own, batch["labels"][:, 1:][is_learned])
        return SHARE * divergence + (1 - SHARE) * surprise

    assert_follows(options, model, loss_of)


@pytest.mark.parametrize("width", [257, 272])
def test_neither_models_logits_are_ever_whole_or_unlabelled(width):
    save_model(Path("teacher"), tiny_decoder(hidden_size=48, vocab_size=width))
    job = prepare(options_for("model", "sums.jsonl", teacher="teacher", full=False), print)
    step = snugfit.TrainStep(job.model, loss_fn=job.loss_function(), budget="min")
    batch = job.blank_batch()
    operations = step.plan(batch).graph.operations
    assert [op.body.labels is not None for op in operations if op.body] == [True]
    views = (view for op in operations for view in op.outputs if view)
    logits = batch["input_ids"].numel() * 257
    assert not [
        view for view in views if view.shape[-1:] in ((257,), (width,)) and view.numel >= logits
    ]


def test_a_run_resumes_only_with_its_teacher():
    assert_resumes("model", "sums.jsonl", "--teacher", "teacher")
    with pytest.raises(SnugfitError, match="--teacher is another model"):
        invoke("train", "model", "sums.jsonl", "--teacher", "model", "--out", "whole")
    assert "will take about" in invoke("plan", "model", "sums.jsonl", "--teacher", "teacher")


def test_a_teacher_with_another_vocabulary_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained("model")
    with pytest.raises(SnugfitError, match="another vocabulary than model: 'more' has no id"):
        invoke("train", "model", "sums.jsonl", "--teacher", "teacher", "--out", "run")
    assert not Path("run").exists()
