"""Several sources, each in its own layout."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from commands import invoke, workplace  # noqa: F401
from tiny_classifiers import save_resnet, words, write_images, write_table
from tiny_hub import byte_tokenizer, save_model, sums, write_rows
from tiny_jobs import ctc, dpo, embedding, reranking, token_classification, vision_language

from snugfit import SnugfitError
from snugfit.data.mixing import Mixture

TALKS = [
    {"messages": [{"role": "user", "content": f"Say {n}"}, {"role": "assistant", "content": "No"}]}
    for n in range(4)
]


def previewed(*arguments):
    return invoke("preview", *arguments, "--json").splitlines()


@pytest.fixture
def files():
    save_model(Path("model"))
    write_rows(Path("talks.jsonl"), TALKS)
    write_table(Path("own.csv"), [("q", "a"), *(row.values() for row in sums(9))])
    write_rows(Path("sums.jsonl"), sums(9))
    Path("notes.txt").write_text("A line of notes. " * 20)


def test_each_source_is_read_in_its_own_layout(files):
    names = ("sums.jsonl", "talks.jsonl", "notes.txt")
    assert previewed("model", *names) == [row for n in names for row in previewed("model", n)]


def test_a_named_field_is_sought_only_where_it_is(files):
    named = ("--prompt-field", "q", "--answer-field", "a")
    expected = previewed("model", "sums.jsonl", "talks.jsonl")
    assert previewed("model", "own.csv", "talks.jsonl", *named) == expected
    with pytest.raises(SnugfitError, match="no field 'z'"):
        previewed("model", "sums.jsonl", "talks.jsonl", "--prompt-field", "z")


def test_a_template_that_one_source_needs_is_used_for_all(files):
    byte_tokenizer(None).save_pretrained("model")
    Path("model/chat_template.jinja").unlink(missing_ok=True)
    both = ("model", "sums.jsonl", "talks.jsonl")
    assert previewed(*both) == previewed(*both, "--chat-template", "standard")


def test_weights_set_the_shares_and_held_out_rows_are_never_repeated_into_training(files):
    job = ("model", "sums.jsonl", "talks.jsonl", "--holdout", "0.25")
    plain, weighted = (Counter(previewed(*job, *more)) for more in ((), ("--data-weights", "1,3")))
    talks = {*previewed("model", "talks.jsonl")}
    assert weighted.keys() == plain.keys()
    assert sum(n for row, n in weighted.items() if row in talks) / weighted.total() == 0.75
    assert {n for row, n in weighted.items() if row not in talks} == {1}


def test_a_mixed_run_resumes_only_with_the_same_mixture(files):
    job = ("train", "model", "sums.jsonl", "talks.jsonl", "--out", "run", "--steps", "2")
    assert "50% from talks.jsonl, each about 2.25 times" in invoke(*job, "--data-weights", "1,1")
    with pytest.raises(SnugfitError, match="--data-weights is 1,2, and was 1,1"):
        invoke(*job, "--data-weights", "1,2")


def test_classes_are_gathered_from_all_the_sources():
    rows = [{"sentence": text, "label": label} for text, label in words(3, ("dd", "aa"))[1:]]
    write_rows(Path("more.jsonl"), rows)
    write_table(Path("all.csv"), [*words(), *words(3, ("dd", "aa"))[1:]])
    assert previewed("encoder", "words.csv", "more.jsonl") == previewed("encoder", "all.csv")
    save_resnet(Path("resnet")), write_images(Path("a"), 2), write_images(Path("b"), 4)
    weighted = previewed("resnet", "a", "b", "--holdout", "0", "--data-weights", "1,1")
    assert len(weighted) == 24


@pytest.mark.parametrize(
    "job", [dpo, embedding, reranking, token_classification, vision_language, ctc]
)
def test_two_halves_give_what_the_whole_does_in_any_task(job):
    model, data = job()
    whole = next(Path(data).glob("metadata.*")) if Path(data).is_dir() else Path(data)
    lines = whole.read_text().splitlines(keepends=True)
    head = lines[: whole.suffix == ".csv"]
    halves = [whole.with_stem(name) for name in ("first", "second")]
    halves[0].write_text("".join(lines[:4])), halves[1].write_text("".join(head + lines[4:]))

    def examples(*sources):
        found = [*map(json.loads, previewed(model, *map(str, sources), "--holdout", "0"))]
        return [{key: row[key] for key in row if key not in ("clip", "images")} for row in found]

    assert examples(*halves) == examples(whole)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["talks.jsonl", "--data-weights", "1"], "a number for each"),
        (["talks.jsonl", "--data-weights", "1,0"], "must be above 0"),
        (["talks.jsonl", "--data-weights", "1,1e9"], "an epoch that has every example would have"),
        (["./sums.jsonl"], "given twice"),
    ],
)
def test_a_mixture_that_cannot_be_made_is_refused(files, arguments, message):
    with pytest.raises(SnugfitError, match=message):
        previewed("model", "sums.jsonl", *arguments)


def test_the_extra_repeats_are_spread_and_seeded():
    mixture = Mixture([Path("a"), Path("b")], [100, 8], (0.8, 0.2), 0)
    rows, _ = mixture.repeated(np.arange(108))
    assert sorted(np.bincount(rows)[100:]) == [3] * 7 + [4]
    assert np.array_equal(rows, mixture.repeated(np.arange(108))[0])
