import io
import sys
import tracemalloc

import pytest
from tiny_hub import byte_tokenizer, write_rows

from snugfit import SnugfitError
from snugfit.data.chat.options import ChatOptions
from snugfit.data.field_detection import Fields
from snugfit.data.formats.files import ReadOptions
from snugfit.data.predict_inputs import decode_stream, encode_prompt, read_prompts, with_system
from snugfit.data.tokenization import RowEncoder


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def texts(inputs, file, field):
    return [
        prompt.text
        for prompt in read_prompts(inputs, file, ReadOptions(), lambda _: Fields(field), print)
    ]


def test_a_pipe_has_a_prompt_on_each_line_or_is_one(monkeypatch):
    for inputs, expected in (([], ["a", "é"]), (["x", "-"], ["x", "a\r\n\r\né"])):
        pipe(monkeypatch, "\ufeffa\r\n\r\né\r\n".encode())
        assert texts(inputs, None, None) == expected


def test_a_pipe_may_be_jsonl(monkeypatch):
    pipe(monkeypatch, b'{"question": "q", "answer": "a"}')
    assert texts([], None, None) == ["q"]


def test_rows_lose_their_answers(tmp_path):
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    rows = [
        {"Question": "q", "answer": "a"},
        {"prompt": "p", "input": "i"},
        {"text": "t"},
        {"messages": chat},
    ]
    assert texts([], write_rows(tmp_path / "a.jsonl", rows), None) == ["q", "p\n\ni", "t", "user"]
    assert texts([], write_rows(tmp_path / "b.jsonl", [{"ask": "q"}]), "ask") == ["q"]
    with pytest.raises(SnugfitError, match=r"b\.jsonl, line 1: .*Use --prompt-field"):
        texts([], tmp_path / "b.jsonl", None)


@pytest.mark.parametrize(
    ("inputs", "data", "message"),
    [
        ([], b"\n", "nothing to answer"),
        (["a", " "], b"", "Input 2 is empty"),
        ([], b"a\n\xff", "standard input, line 2"),
    ],
)
def test_bad_prompts_are_named(monkeypatch, inputs, data, message):
    pipe(monkeypatch, data)
    with pytest.raises(SnugfitError, match=message):
        texts(inputs, None, None)


@pytest.mark.parametrize(
    ("has_template", "options", "expected"),
    [
        (True, ("S", None, None), "<system>S</s><user>Hi</s><assistant>"),
        (True, (None, None, "text"), "Hi"),
        (True, (None, True, "text"), "<user>Hi</s><assistant>"),
        (True, (None, False, "pairs"), "Hi"),
        (False, (None, None, "pairs"), "Hi\n"),
        (False, (None, None, None), "Hi"),
    ],
)
def test_a_prompt_is_written_as_training_wrote_its_rows(has_template, options, expected):
    tokenizer = byte_tokenizer() if has_template else byte_tokenizer(None)
    (prompt,) = read_prompts(["Hi"], None, ReadOptions(), None, print)
    (system, chat, layout), encoder = (
        options,
        RowEncoder(tokenizer, 100, ChatOptions().writer(tokenizer)),
    )
    ids = encode_prompt(with_system(prompt, system), encoder, chat, layout)
    assert tokenizer.decode(ids) == expected


def test_a_character_of_several_tokens_comes_whole():
    tokenizer = byte_tokenizer()
    prompt, answer = (tokenizer(text)["input_ids"] for text in ("日本語 ok", "a é😀"))
    assert list(decode_stream(tokenizer, prompt, answer)) == ["a", " ", "é", "😀"]


def test_prompts_are_read_only_as_they_are_asked_for(tmp_path):
    (path := tmp_path / "prompts.txt").write_text(
        "".join(f"{n} {'x' * 999}\n" for n in range(20_000))
    )
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_prompts([], path, ReadOptions(), lambda _: Fields(), print))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 20_000
    assert peak_bytes < path.stat().st_size / 2
