import json

import pytest
from marking import CHAT, USUAL, marked, read, read_file, turns
from tiny_hub import byte_tokenizer, write_rows

from snugfit import SnugfitError
from snugfit.data.causal_examples import read_examples
from snugfit.data.chat.options import ChatOptions
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats.files import ReadOptions


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "abc"}, "[abc</s>]"),
        ({"question": "q", "answer": 42}, "<user>q</s><assistant>[42</s>]"),
        ({" Prompt": "q", "COMPLETION": "a"}, "<user>q</s><assistant>[a</s>]"),
        ({"input": "q", "output": "a"}, "<user>q</s><assistant>[a</s>]"),
        ({"instruction": "q", "input": 0, "output": "a"}, "<user>q\n\n0</s><assistant>[a</s>]"),
        (
            {"system": "s", "prompt": "q", "response": "a"},
            "<system>s</s><user>q</s><assistant>[a</s>]",
        ),
        (turns("q", "a", "a", "b"), "<user>q</s><assistant>[a</s>]<user>a</s><assistant>[b</s>]"),
        (
            turns("q", "a", "r", "b", weight=0),
            "<user>q</s><assistant>[a</s>]",
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            "<user>q</s><assistant>[a</s>]",
        ),
        (turns([{"type": "text", "text": "q"}], "a"), "<user>q</s><assistant>[a</s>]"),
        ({"messages": json.dumps(turns("q", "a")["messages"])}, "<user>q</s><assistant>[a</s>]"),
        ({"document": "q", "summary": "a"}, "<user>q</s><assistant>[a</s>]"),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "<assistant>[a</s>]"),
    ],
)
def test_the_loss_is_on_the_answers_alone(tmp_path, row, expected):
    assert marked(read(tmp_path, [row])) == [expected]


def test_without_a_chat_template_a_pair_is_two_lines_and_a_conversation_gets_one(tmp_path):
    plain = byte_tokenizer(None)
    assert marked(read(tmp_path, [{"prompt": "q", "answer": "a"}], plain)) == ["q\n[a</s>]"]
    examples = read(tmp_path, [turns("q", "a")], plain)
    assert marked(examples)[0].endswith("[a</s>]")
    assert "by a standard chat template" in examples.description


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    template = (
        "{% for m in messages %}{{ '*' if loop.last else '-' }}{{ m.content }}</s>{% endfor %}"
    )
    examples = read(tmp_path, [turns("x y", "y", "z", "z")], byte_tokenizer(template))
    assert marked(examples) == ["*x y</s>[*y</s>]", "-x y</s>-y</s>*z</s>[*z</s>]"]


def test_an_answer_is_learned_up_to_the_first_token_that_stops(tmp_path):
    tokenizer = byte_tokenizer(
        "{% for m in messages %}{{ m.content }}<end> {% endfor %}"
        "{% if not add_generation_prompt %}</s>{% endif %}"
    )
    tokenizer.add_tokens("<end>", special_tokens=True)
    examples = read(tmp_path, [turns("a", "b", "c", "d")], tokenizer)
    assert marked(examples, tokenizer)[0] == "a<end> [b<end> </s>]"
    chat = ChatOptions(stops=frozenset({tokenizer.convert_tokens_to_ids("<end>")}))
    examples = read_examples(
        DataFiles.at(tmp_path / "data.jsonl", USUAL), tokenizer, 100, chat=chat
    )
    assert marked(examples, tokenizer) == ["a<end> [b<end>] c<end> [d<end>]"]


def test_an_input_counts_even_if_the_first_row_has_none(tmp_path):
    rows = [{"instruction": "q", "output": "a"}, {"instruction": "q", "input": "i", "output": "a"}]
    examples = read(tmp_path, rows)
    assert marked(examples)[1] == "<user>q\n\ni</s><assistant>[a</s>]"
    assert "prompts in 'instruction' and 'input' and answers in 'output'" in examples.summary(100)


def test_fields_can_be_named(tmp_path):
    examples = read(tmp_path, [{"en": "q", "input": "a"}], prompt="en", answer="input")
    inner = read(tmp_path, [{"t": {"en": "q", "fr": "a"}}], prompt="t.en", answer="t.fr")
    assert marked(examples) == marked(inner) == ["<user>q</s><assistant>[a</s>]"]


def test_what_is_cut_dropped_or_unused_is_reported(tmp_path):
    pairs = [("q", "a"), ("q", "a" * 100_000), ("q" * 30, "a"), ("q", " "), (" ", "a")]
    examples = read(
        tmp_path, [{"prompt": q, "answer": a, "id": 1} for q, a in pairs], max_length=24
    )
    assert marked(examples)[1:] == ["<user>q</s><assistant>[aaaaa]"]
    summary = examples.summary(24)
    for fact in (
        "2 examples",
        "1 row cut short at 24",
        "Dropped 3 rows",
        "line 3, 4, 5",
        "not used: 'id'",
    ):
        assert fact in summary


def test_plain_text_is_cut_into_windows_with_nothing_lost(tmp_path):
    text = "".join(f"Line {i} of a café's book.\n" for i in range(3000))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    examples = read_file(tmp_path / "book.txt", CHAT, 64)
    assert set(examples.lengths()[:-1]) == {64}
    assert CHAT.decode([i for n in range(len(examples)) for i in examples.tokens[n][0]]) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_windows_files_read_the_same(tmp_path, encoding, name):
    line = json.dumps({"text": "é\u2028x"}, ensure_ascii=False)
    (tmp_path / name).write_bytes(f"\r\n{line}\r\n\r\n{line}".encode(encoding))
    examples = read_file(tmp_path / name, CHAT, 100)
    assert [CHAT.decode(examples.tokens[i][0]) for i in range(len(examples))] == [
        "é\u2028x</s>"
    ] * 2


GOOD = b'{"prompt": "q", "answer": "a"}\n\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (GOOD + b'{"prompt": "q", "ans', r"line 3: this is not valid JSON \(Unterminated string"),
        (GOOD + b"7", "line 3: this is a JSON value"),
        (GOOD + b'[{"text": "a"}]', "line 3: this is a JSON array"),
        (GOOD + b'{"a":' * 100_000, "line 3: this JSON is nested too deeply"),
        (GOOD + b'{"prompt": "caf\xe9"}', "line 3: this is not UTF-8"),
        (GOOD + b'{"prompt": "q"}', "line 3: it has no field 'answer'"),
        (
            GOOD + b'{"prompt": "q", "answer": null}',
            "line 3: 'answer' must be text, but it is null",
        ),
        (GOOD + b'{"prompt": "q", "answer": NaN}', "line 3: 'answer' must be text, but it is nan"),
        (GOOD + b'{"prompt": "\\ud800", "answer": "a"}', "line 3: 'prompt' holds half"),
        (b'{"en": "q", "fr": "a"}', r"\('en', 'fr'\) holds the prompt or the answer"),
        (b'{"prompt": "q", "answer": "a", "output": "b"}', "holds the answer. Use --answer-field"),
        (b'{"messages": [{"from": "gpt"}]}', "message 1 must be an object with a 'role'"),
        (b'{"messages": [{"role": "Bob", "content": ""}]}', "has the role 'bob'"),
        (b'{"messages": [{"role": "user", "content": "q"}]}', "nothing to take a loss on"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_file_is_refused_with_the_line(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(SnugfitError, match=message):
        read_file(tmp_path / "data.jsonl", CHAT, 100)


def test_a_table_is_not_taken_for_plain_text(tmp_path):
    (tmp_path / "data.CSV").write_text("prompt,answer\nq,a\n")
    assert marked(read_file(tmp_path / "data.CSV")) == ["<user>q</s><assistant>[a</s>]"]


def test_bad_rows_can_be_skipped_and_are_counted(tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(b"7\n" + GOOD + b'{"prompt": "\xe9"}\n{\n' + GOOD)
    examples = read_file(path, reading=ReadOptions(skip_bad_rows=True))
    assert len(examples) == 2
    assert (
        "Skipped 3 bad rows: line 1, 4, 5. In the first, this is a JSON value" in examples.remarks
    )


def test_a_call_of_a_tool_is_learned_or_else_refused(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    row = turns("q", None, tool_calls=[call]) | {"tools": [{"name": "add"}]}
    template = (
        "{{ tools[0].name }}:{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments.a }}"
        "{% endfor %}</s>{% endfor %}"
    )
    assert marked(read(tmp_path, [row], byte_tokenizer(template))) == ["add:q</s>[add 1</s>]"]
    with pytest.raises(SnugfitError, match=r"line 1: .* leaves out .*--chat-template"):
        read(tmp_path, [row])


@pytest.mark.parametrize("position", [0, 1, 300])
def test_the_layout_is_that_of_most_rows_in_any_order(tmp_path, position):
    rows = [{"prompt": "q", "completion": "a", "text": "q a"}] * 300
    rows.insert(position, {"text": "alone"})
    path = write_rows(tmp_path / "data.jsonl", rows)
    with pytest.raises(SnugfitError, match=f"line {position + 1}: it has no field 'prompt'"):
        read_file(path)
    examples = read_file(path, reading=ReadOptions(skip_bad_rows=True))
    assert marked(examples) == ["<user>q</s><assistant>[a</s>]"] * 300


@pytest.mark.parametrize("position", [0, 300])
def test_one_conversation_anywhere_gives_a_base_model_a_template(tmp_path, position):
    rows = [{"instruction": "q", "output": "a", "history": []}] * 300
    assert marked(read(tmp_path, rows, byte_tokenizer(None)), CHAT)[0] == "q\n[a</s>]"
    rows.insert(position, rows[0] | {"history": [["r", "b"]]})
    examples = read(tmp_path, rows, byte_tokenizer(None))
    assert len(examples) == 301
    assert "standard chat template" in examples.description
