"""Embedders and rerankers, against sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers
from commands import invoke, workplace  # noqa: F401
from following import assert_follows, assert_resumes, evaluated, options_for, records
from runs import prepare, run
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses, modules
from sklearn.metrics import ndcg_score
from tiny_classifiers import save_encoder
from tiny_hub import byte_tokenizer, write_rows

from snugfit import SnugfitError
from snugfit.data import embedding_examples
from snugfit.inference.ranking import ranking_scores
from snugfit.tasks import embedding_losses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LETTERS = "abcdefghijklmnopqr"
TRIPLETS = [
    {
        "anchor": f"{a * 3}?",
        "positive": f"{a * (2 + n % 5)} it is",
        "negative": f"not {n} {a.upper()}",
    }
    for n, a in enumerate(LETTERS)
]
SCORED = [
    {"query": r["anchor"], "document": r[side], "score": n % 3 + (side == "positive") * 2}
    for n, r in enumerate(TRIPLETS)
    for side in ("positive", "negative")
]


def save_embedder(pooling="mean", extra=(), include_prompt=True, prompts=None, **changes):
    save_encoder(Path("bert"), intermediate_size=64, **NO_DROPOUT | changes)
    byte_tokenizer(None, pad="</s>").save_pretrained("bert")
    parts = [modules.Transformer("bert"), modules.Pooling(32, pooling, include_prompt), *extra]
    st.SentenceTransformer(modules=parts, prompts=prompts, device="cpu").save("model")
    return st.SentenceTransformer("model", device="cpu")


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
    write_rows(Path("triplets.jsonl"), TRIPLETS)
    write_rows(Path("scored.jsonl"), SCORED)


@pytest.fixture(params=["one chunk", "several chunks"])
def chunks(request, monkeypatch):
    if request.param == "several chunks":
        monkeypatch.setattr(embedding_examples, "_CHUNK_TEXTS", 5)
        monkeypatch.setattr(embedding_losses, "ANCHORS_AT_ONCE", 3)


def loss_by(loss, model, rows, columns, labels=None, prompts=()):
    named = dict(zip(columns, prompts, strict=False))
    features = [model.preprocess([row[c] for row in rows], prompt=named.get(c)) for c in columns]
    return loss(features, labels)


@pytest.mark.usefixtures("chunks")
def test_in_batch_negatives_follow_sentence_transformers():
    model = save_embedder(include_prompt=False, prompts={"query": "Q: ", "document": "D: "})
    loss, columns = losses.MultipleNegativesRankingLoss(model), list(TRIPLETS[0])
    assert_follows(
        options_for("model", "triplets.jsonl", accumulate=2),
        model,
        lambda rows: loss_by(
            loss, model, [TRIPLETS[n] for n in rows], columns, prompts=["Q: ", "D: ", "D: "]
        ),
    )


@pytest.mark.usefixtures("chunks")
def test_scored_pairs_follow_cosent():
    loss = losses.CoSENTLoss(model := save_embedder())

    def loss_of(rows):
        scores = torch.tensor([SCORED[n]["score"] for n in rows])
        return loss_by(loss, model, [SCORED[n] for n in rows], ["query", "document"], scores)

    assert_follows(options_for("model", "scored.jsonl", batch_size=5, lr=2e-4), model, loss_of)
    assert -1 < evaluated("run", "scored.jsonl")["spearman"] < 1


def test_both_passes_draw_the_same_dropout_masks(monkeypatch):
    save_embedder(hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    monkeypatch.setattr(embedding_examples, "_CHUNK_TEXTS", 5)
    job = prepare(options_for("model", "triplets.jsonl"), print)
    passes, first, loss_and_gradients = (
        job.forward_passes(None),
        [],
        embedding_losses.loss_and_gradients,
    )
    monkeypatch.setattr(
        embedding_losses,
        "loss_and_gradients",
        lambda *given: (first.append(given[0]), loss_and_gradients(*given))[1],
    )
    batches = passes.batches([[0, 1, 2, 3]], job.lengths, None)
    texts, _ = job.examples.gathered([0, 1, 2, 3])
    for batch, places in zip(batches, job.examples.chunks(texts), strict=True):
        states = job.model(batch["input_ids"], batch["attention_mask"])[0]
        again = job.task.embedder(states, batch["pooled"])[: len(places)]
        torch.testing.assert_close(again, first[0][places], atol=1e-4, rtol=0)
    assert_resumes("model", "triplets.jsonl", "--batch-size", "4")


def test_a_copy_is_never_a_negative():
    """Anchor 0 has the matches 10 and 11, and is itself the match of anchor 2."""
    keys, vectors = torch.tensor([0, 0, 1, 2, 10, 11, 10, 0]), torch.randn(8, 4)
    scores = 20 * torch.nn.functional.cosine_similarity(vectors[:4, None], vectors[4:], 2)
    candidates = [[0], [1], [1, 2, 3], [0, 1, 2, 3]]
    wanted = sum(scores[n, own].logsumexp(0) - scores[n, n] for n, own in enumerate(candidates))
    found = embedding_losses.loss_of(vectors, keys, torch.ones(4), is_scored=False)
    assert found.item() == pytest.approx(wanted.item() / 4, abs=1e-5)


@pytest.mark.parametrize(
    "pooling", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", ("lasttoken", "mean")]
)
def test_a_prediction_is_the_models_own_embedding(pooling):
    width = 32 * (2 if isinstance(pooling, tuple) else 1)
    model = save_embedder(
        pooling, [modules.Dense(width, 8), modules.Normalize()], prompts={"query": "Q: "}
    )
    texts = ["a", "a longer text"]
    found = [line["embedding"] for line in records("predict", "model", *texts, "--query")]
    np.testing.assert_allclose(found, model.encode_query(texts), atol=1e-5)


@pytest.mark.parametrize("base", ["model", "bert"])
def test_an_adapter_and_its_export_open_in_sentence_transformers(base):
    save_embedder("cls", [modules.Dense(32, 8)])
    job = [base, "triplets.jsonl", "--batch-size", "6", "--eval", "triplets.jsonl"]
    assert "will take about" in invoke("plan", *job)
    said = invoke("train", *job, "--out", "run", "--lr", "0.01", "--epochs", "8")
    assert "SentenceTransformer('run')" in said
    before = json.loads(Path("run/details.json").read_text())["start"]
    assert evaluated("run", "triplets.jsonl")["loss"] < before["eval_loss"] / 2
    invoke("export", "run", "--format", "merged", "--out", "merged")
    (wanted,) = (line["embedding"] for line in records("predict", "run", "a text"))
    for folder in ("run", "merged"):
        found = st.SentenceTransformer(folder, device="cpu").encode("a text")
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_retrieval_is_measured_as_sentence_transformers_does():
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    corpus = {text: text for row in TRIPLETS for text in (row["positive"], row["negative"])}
    queries = {row["anchor"]: row["anchor"] for row in TRIPLETS}
    relevant = {row["anchor"]: {row["positive"]} for row in TRIPLETS}
    wanted = InformationRetrievalEvaluator(queries, corpus, relevant)(save_embedder())
    found = evaluated("model", "triplets.jsonl")
    for name in ("recall@1", "recall@10", "ndcg@10"):
        assert found[name.replace("@", "_at_")] == pytest.approx(wanted[f"cosine_{name}"])


def test_graded_gains_are_discounted_as_scikit_learn_does():
    gains = [0.0, 1.0, 0.5, 0.0, 0.25] * 3
    wanted = ndcg_score([gains], [range(len(gains), 0, -1)], k=10)
    assert ranking_scores(gains, [*filter(None, gains)]) == pytest.approx([0, 6 / 9, wanted])


def save_reranker():
    kind = transformers.BertForSequenceClassification
    save_encoder(Path("model"), kind, intermediate_size=64, num_labels=1, **NO_DROPOUT)
    byte_tokenizer(None, pad="</s>").save_pretrained("model")
    return st.CrossEncoder("model", device="cpu")


def test_a_reranker_follows_sentence_transformers_and_opens_there():
    loss = BinaryCrossEntropyLoss(model := save_reranker())

    def loss_of(rows):
        columns = [[SCORED[n][name] for n in rows] for name in ("query", "document")]
        return loss(columns, torch.tensor([SCORED[n]["score"] / 4 for n in rows]))

    options = options_for("model", "scored.jsonl", batch_size=36, lr=3e-3)
    assert "count as 0 to 1" in assert_follows(options, model, loss_of)
    (found,) = records("predict", "run", "aaa?", "--pair", "aa it is")
    wanted = st.CrossEncoder("run", device="cpu").predict([("aaa?", "aa it is")])
    assert found["value"] == pytest.approx(wanted[0], abs=1e-5)
    assert (
        evaluated("run", "triplets.jsonl")["ndcg_at_10"]
        > evaluated("model", "triplets.jsonl")["ndcg_at_10"] - 1e-9
    )


def test_an_encoder_gets_a_head_to_rank_with_and_a_query_stays_on_one_side():
    job = prepare(options_for("encoder", "scored.jsonl", holdout=0.3, full=False), print)
    assert (job.task.name, job.data.keeps_head) == ("reranking", False)
    assert len(job.data.held_out) == 12
    assert not set(job.examples.group_keys()) & set(job.data.held_out.group_keys())
    assert_resumes("encoder", "scored.jsonl", "--batch-size", "8")
    assert "will take about" in invoke("plan", "encoder", "scored.jsonl")


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"query": "a", "pos": ["b", "c"], "neg": ["d"]}, "embedding"),
        ({"question": "a", "answer": "b"}, "embedding"),
        ({"sentence1": "a", "sentence2": "b", "score": 0.5}, "regression"),
        ({"question": "a", "sentence": "b", "label": "yes"}, "text-classification"),
    ],
)
def test_an_embedders_task_follows_from_its_data(row, task):
    save_embedder()
    other = {
        name: {0.5: 1.25, "yes": "no"}.get(cell, cell) if type(cell) is not list else cell
        for name, cell in row.items()
    }
    write_rows(Path("rows.jsonl"), [row, other])
    assert prepare(options_for("model", "rows.jsonl"), print).task.name == task


def test_scores_that_do_not_match_their_documents_are_named():
    write_rows(Path("bad.jsonl"), [{"query": "a", "docs": ["b", "c"], "labels": [1]}])
    with pytest.raises(SnugfitError, match="line 1: it has 2 documents and 1 score"):
        run(options_for("encoder", "bad.jsonl"))
