from pathlib import Path

import peft
import pytest
import torch
import transformers
from commands import invoke, workplace  # noqa: F401
from following import assert_follows, assert_resumes, evaluated, options_for, records
from tiny_classifiers import save_encoder
from tiny_hub import byte_tokenizer, write_rows

from snugfit import SnugfitError
from snugfit.data.tagged_words import entities

LABELS = ["O", "B-LOC", "B-PER", "I-PER"]
ROWS = [
    {
        "tokens": [*["so"] * (n % 3), "Ann", "Ö", "is", "in", "Zug"[: 1 + n % 3]],
        "ner_tags": [*["O"] * (n % 3), "B-PER", "I-PER", "O", "O", "B-LOC"],
    }
    for n in range(12)
]


@pytest.fixture(autouse=True)
def files(workplace):  # noqa: F811
    write_rows(Path("tags.jsonl"), ROWS)


def test_the_loss_is_that_of_transformers():
    kind, none = transformers.BertForTokenClassification, {"hidden_dropout_prob": 0.0}
    save_encoder(
        Path("model"),
        kind,
        id2label=dict(enumerate(LABELS)),
        attention_probs_dropout_prob=0.0,
        **none,
    )
    model, tokenizer = kind.from_pretrained("model"), byte_tokenizer(None, pad="</s>")
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    tokenizer.save_pretrained("model")

    def loss_of(rows):
        words = [ROWS[n]["tokens"] for n in rows]
        batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for place, n in enumerate(rows):
            for word, tag in enumerate(ROWS[n]["ner_tags"]):
                labels[place, batch.word_to_tokens(place, word).start] = LABELS.index(tag)
        return model(**batch, labels=labels).loss

    assert_follows(options_for("model", "tags.jsonl", head_lr=1e-3), model, loss_of)


def test_a_tagger_is_trained_evaluated_and_opened_by_peft():
    job = ["encoder", "tags.jsonl", "--batch-size", "4", "--max-length", "12"]
    assert "will take about" in invoke("plan", *job)
    said = invoke(
        "train", *job, "--out", "run", "--epochs", "40", "--lr", "0.005", "--holdout", "0"
    )
    assert "sentences of over 12 tokens were divided" in said
    assert evaluated("run", "tags.jsonl")["f1"] > 0.9
    (found,) = records("predict", "run", "so Ann Ö is in Zu")
    assert found["entities"][0] == {"text": "Ann Ö", "type": "PER", "start": 3, "end": 8}
    opened = peft.AutoPeftModelForTokenClassification.from_pretrained("run", num_labels=4)
    assert opened.classifier.modules_to_save["default"].out_features == 4
    assert_resumes(*job)


@pytest.mark.parametrize(("name", "gap"), [("tags.conll", " NN "), ("tags.txt", "\t")])
def test_conll_gives_the_examples_of_rows(name, gap):
    sentences = ("\r\n".join(map(gap.join, zip(*row.values(), strict=True))) for row in ROWS)
    Path(name).write_text("\ufeff-DOCSTART- -X- O\r\n\r\n" + "\r\n\r\n".join(sentences), "utf-8")
    assert records("preview", "encoder", name) == records("preview", "encoder", "tags.jsonl")


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ("B-A I-A O B-B", [(0, 2, "A"), (3, 4, "B")]),
        ("I-A I-A B-A I-B", [(0, 2, "A"), (2, 3, "A"), (3, 4, "B")]),
        ("B-A E-A S-A I-A L-A U-B", [(0, 2, "A"), (2, 3, "A"), (3, 5, "A"), (5, 6, "B")]),
        ("NN NN O", [(0, 1, "NN"), (1, 2, "NN")]),
        ("B I O B", [(0, 2, ""), (3, 4, "")]),
    ],
)
def test_entities_follow_conlls_rules(tags, wanted):
    assert sorted(entities(tags.split())) == wanted


@pytest.mark.parametrize(
    ("tags", "options", "message"),
    [
        (["O"], [], "line 2: it has 2 words and 1 tag"),
        (["O", ""], [], "line 2: one of its tags is empty"),
        (["O", "B-X"], ["--labels", ",".join(LABELS)], "line 2: the tag 'B-X' is not among"),
    ],
)
def test_bad_tags_are_named(tags, options, message):
    write_rows(Path("bad.jsonl"), [ROWS[0], {"tokens": ["a", "b"], "ner_tags": tags}])
    with pytest.raises(SnugfitError, match=message):
        invoke("preview", "encoder", "bad.jsonl", *options)


def test_numbers_are_tags_only_with_their_names():
    rows = [row | {"ner_tags": [*map(LABELS.index, row["ner_tags"])]} for row in ROWS]
    write_rows(Path("numbers.jsonl"), rows)
    with pytest.raises(SnugfitError, match="Name them in their order"):
        invoke("preview", "encoder", "numbers.jsonl")
    named = records("preview", "encoder", "numbers.jsonl", "--labels", ",".join(LABELS))
    assert named == records("preview", "encoder", "tags.jsonl")
