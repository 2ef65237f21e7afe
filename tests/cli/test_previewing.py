import json

import pytest
from commands import invoke, workplace  # noqa: F401
from tiny_hub import byte_tokenizer, save_model, write_rows

from snugfit import SnugfitError

ROWS = [{"prompt": "q\x1b[31m", "answer": "A"}, {"prompt": "r", "answer": "B" * 5}]


@pytest.fixture(autouse=True)
def files(tmp_path):
    save_model(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", ROWS)


def test_it_marks_what_is_learned_and_counts_the_whole_file():
    said = invoke("preview", "model", "rows.jsonl", "--rows", "1")
    assert "<user>q\\x1b[31m</s><assistant>[[A</s>]]" in said
    assert "BBB" not in said
    assert "In all: 2 examples, with 51 tokens of input; 8 learned." in said


def test_json_has_a_line_for_each_example_and_nothing_else():
    lines = [*map(json.loads, invoke("preview", "model", "rows.jsonl", "--json").splitlines())]
    asked, answer = (byte_tokenizer()(t).input_ids for t in ("<user>r</s><assistant>", "BBBBB</s>"))
    assert len(lines) == 2
    assert lines[1] == {"input_ids": asked + answer, "labels": [-100] * len(asked) + answer}


def test_a_classifier_is_shown_with_its_label():
    assert "[[aa]]" in invoke("preview", "encoder", "words.csv", "--rows", "99")


def test_a_template_from_a_file_gets_its_options(tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{{ greeting }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    given = ("--chat-template", "own.jinja", "--template-option", "greeting=Hi!")
    assert "Hi!user:r</s>assistant:[[BBBBB</s>]]" in invoke(
        "preview", "model", "rows.jsonl", *given
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("--chat-template", "lost.jinja"), "no such file"),
        (("--chat-template", "rows.jsonl"), "not a chat template"),
        (("--template-option", "thinking"), "such as enable_thinking=false"),
        (("--omit", "answers"), "takes reasoning and tools"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(SnugfitError, match=message):
        invoke("preview", "model", "rows.jsonl", *given)


def test_train_shows_the_first_example():
    said = invoke("train", "model", "rows.jsonl", "--out", "run", "--steps", "1")
    assert "<assistant>[[A</s>]]" in said
