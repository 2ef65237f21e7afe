import datetime as dt
import json

import pytest
from marking import USUAL, marked, read, read_file, turns
from tiny_hub import TEMPLATE, byte_tokenizer, write_rows
from tokenizers.processors import TemplateProcessing

from snugfit import SnugfitError
from snugfit.data.causal_examples import read_examples
from snugfit.data.chat.options import ChatOptions
from snugfit.data.dataset_files import DataFiles

WITH_CALLS = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}",
)
FORGETFUL = TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)


def with_bos(template):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    return ChatOptions().installed_in(tokenizer)


def test_an_answer_that_is_part_of_its_marker_is_learned_where_it_stands(tmp_path):
    assert marked(read(tmp_path, [turns("q", "a")])) == ["<user>q</s><assistant>[a</s>]"]


def test_each_turns_reasoning_is_learned_where_later_turns_hide_it(tmp_path):
    row = turns("q", "<think>x</think>a", "r", "<think>y</think>b")
    assert marked(read(tmp_path, [row], byte_tokenizer(FORGETFUL))) == [
        "<user>q</s><assistant>[<think>x</think>a</s>]",
        "<user>q</s><assistant>a</s><user>r</s><assistant>[<think>y</think>b</s>]",
    ]


def test_sharegpts_function_turns_are_calls_and_results(tmp_path):
    said = [
        ("human", "q"),
        ("function_call", json.dumps({"name": "f", "arguments": {"x": 1}})),
        ("observation", "2"),
        ("gpt", "a"),
    ]
    row = {"conversations": [{"from": who, "value": text} for who, text in said]}
    assert marked(read(tmp_path, [row], byte_tokenizer(WITH_CALLS))) == [
        '<user>q</s><assistant>[f({"x": 1})</s>]<tool>2</s><assistant>[a</s>]'
    ]


def test_a_mark_that_closes_each_call_is_not_taught_as_a_stop(tmp_path):
    template = WITH_CALLS.replace(
        "){% endfor %}</s>", ")<done>{% endfor %}{{ '' if m.tool_calls else '</s>' }}"
    )
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(["<done>"], special_tokens=True)
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    examples = read(tmp_path, [turns("q", "", tool_calls=calls)], tokenizer)
    assert marked(examples, tokenizer) == ["<user>q</s><assistant>[f({})<done>g({})<done></s>]"]
    assert examples.stops == {tokenizer.eos_token_id}


def test_alpacas_history_comes_first_and_is_learned(tmp_path):
    row = {"instruction": "r", "output": "b", "history": [["q", "a"]]}
    assert marked(read(tmp_path, [row])) == [
        "<user>q</s><assistant>[a</s>]<user>r</s><assistant>[b</s>]"
    ]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_a_flag_switches_off_a_turns_loss(tmp_path, flag):
    row = turns("q", "a", "r", "b")
    row["messages"][1] |= flag
    assert marked(read(tmp_path, [row])) == [
        "<user>q</s><assistant>a</s><user>r</s><assistant>[b</s>]"
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "--answer-field chosen"),
        ({"prompt": "q", "completion": "a", "label": False}, "preference data"),
        (turns("<image>q", "a") | {"images": ["a.png"]}, "'images'"),
    ],
)
def test_a_row_for_another_kind_of_training_is_refused_and_not_called_bad(tmp_path, row, message):
    with pytest.raises(SnugfitError, match=message) as caught:
        read(tmp_path, [row])
    assert "--skip-bad-rows" not in str(caught.value)


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE, None])
@pytest.mark.parametrize("row", [turns("q", "a"), {"text": "<s>a"}, {"text": "a"}])
def test_an_example_has_one_bos(tmp_path, template, row):
    tokenizer = with_bos(template)
    ids, _ = read(tmp_path, [row], tokenizer).tokens[0]
    assert (ids[0], ids.count(tokenizer.bos_token_id)) == (tokenizer.bos_token_id, 1)


def test_every_window_has_one_bos(tmp_path):
    (tmp_path / "book.txt").write_text("abcdefg")
    tokenizer = with_bos(None)
    windows = read_file(tmp_path / "book.txt", tokenizer, 4)
    assert marked(windows, tokenizer) == ["[<s>abc]", "[<s>def]", "[<s>g]"]


def test_a_template_sees_the_same_date_on_any_day(tmp_path):
    tokenizer = byte_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    data = DataFiles.at(write_rows(tmp_path / "data.jsonl", [turns("q", "a")]), USUAL)
    [text] = marked(read_examples(data, ChatOptions().installed_in(tokenizer), 100))
    assert dt.date.fromisoformat(text[:10]) == dt.date(2024, 7, 26)


@pytest.mark.parametrize(
    "answer",
    [
        '[{"from": "Paris", "to": "Rome"}]',
        '[{"role": "CEO", "name": "Ann"}]',
        "[{'from': 'Ann', 'value': 5}]",
        json.dumps(turns("hi", "yo")["messages"]),
        "Close it with </think> and go on.",
        "Keep <think>x\n</think>\n this.",
    ],
)
def test_an_answer_that_only_looks_structured_is_learned_as_written(tmp_path, answer):
    path = write_rows(tmp_path / "data.jsonl", [{"prompt": "q", "completion": answer}])
    chat = ChatOptions(omitted=frozenset({"reasoning"}))
    examples = read_examples(DataFiles.at(path, USUAL), byte_tokenizer(), 200, chat=chat)
    assert marked(examples) == [f"<user>q</s><assistant>[{answer}</s>]"]


def test_messages_in_cells_are_read_as_turns_where_they_fit(tmp_path):
    asked, answer = turns("q", "a")["messages"]
    pairs = [(json.dumps([asked]), json.dumps([answer])), ("q", json.dumps([asked, answer]))]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert marked(read(tmp_path, rows)) == ["<user>q</s><assistant>[a</s>]"] * 2


@pytest.mark.parametrize("names", [["messages"], ["prompt", "completion"]])
def test_lists_in_pythons_notation_are_refused_with_their_cause(tmp_path, names):
    with pytest.raises(SnugfitError, match="pandas") as caught:
        read(tmp_path, [dict.fromkeys(names, str(turns("q", "a")["messages"]))])
    assert "--skip-bad-rows" not in str(caught.value)


def test_undesirable_answers_are_dropped_with_that_reason(tmp_path):
    rows = [{"prompt": "q", "completion": text, "label": n} for n, text in enumerate("ba")]
    with pytest.raises(SnugfitError, match="preference data"):
        read(tmp_path, rows)
    examples = read(tmp_path, rows, answer="completion")
    assert marked(examples) == ["<user>q</s><assistant>[a</s>]"]
    assert examples.remarks.strip().endswith("no answer that is marked to be learned: line 1.")


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        (turns("q", "a", "r"), "after the last answer"),
        (turns("q", "a", name="Bob"), "'name'"),
        (turns("q", "a</s>b"), "holds </s>"),
    ],
)
def test_what_cannot_be_learned_as_it_stands_is_reported(tmp_path, row, remark):
    assert remark in read(tmp_path, [row]).remarks


def test_reasoning_under_two_keys_is_all_kept(tmp_path):
    [text] = marked(read(tmp_path, [turns("q", "a", reasoning="R", thinking="T")]))
    assert "<think>\nR\nT\n</think>" in text
