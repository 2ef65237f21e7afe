from pathlib import Path

import pytest
import torch
import transformers
from commands import invoke, workplace  # noqa: F401
from tiny_hub import byte_tokenizer, save_model, tiny_decoder

import snugfit
from snugfit.models.generation.batched import BatchedDecoder
from snugfit.tasks import end_to_end_check


@pytest.fixture(autouse=True)
def model(workplace):  # noqa: F811
    """Its answers are printable, and depend on all that it is told."""
    found = tiny_decoder(initializer_range=0.4, tie_word_embeddings=False)
    letters = byte_tokenizer()("abcdefghijklmnopqrstuvwxyz").input_ids
    found.lm_head.weight.detach()[sorted({*range(257)} - {*letters})] = 0
    save_model(Path("model"), found)


def expected(messages, count=5):
    tokenizer, model = byte_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained("model")
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        ids = model.generate(**asked, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return tokenizer.decode(ids[0, asked["input_ids"].shape[1] :])


@pytest.mark.parametrize("is_padded", [False, True])
def test_each_answer_is_that_of_the_whole_conversation(monkeypatch, is_padded):
    if is_padded:
        monkeypatch.setattr(end_to_end_check, "obstacle", lambda *_: "it is told to")
    chat = snugfit.chat("model", system="Hm", max_new_tokens=5, budget="min")
    said = [{"role": "system", "content": "Hm"}]
    for message in ("One", "Two", "One"):
        said.append({"role": "user", "content": message})
        said.append({"role": "assistant", "content": expected(said)})
        assert chat(message) == said[-1]["content"]
    assert chat.messages == said[1:]
    assert said[2] != said[6]
    chat.clear()
    assert chat("One") == said[2]["content"]


def test_only_what_is_new_is_read_and_a_broken_answer_is_kept_so_far(monkeypatch):
    chat, read, counts = snugfit.chat("model", max_new_tokens=5), BatchedDecoder._read, []
    first = next(pieces := chat.stream("A long first message"))
    pieces.close()
    assert chat.messages[-1] == {"role": "assistant", "content": first}
    monkeypatch.setattr(
        BatchedDecoder, "_read", lambda *a: (counts.append(len(a[1][0][1])), read(*a))[1]
    )
    assert chat("Hi") == expected(chat.messages[:-1])
    assert counts == [len(f"{first}.<user>Hi.<assistant>"), 1, 1, 1, 1]


def test_the_oldest_turns_are_forgotten_and_too_long_a_message_is_refused(capsys):
    chat = snugfit.chat("model", max_new_tokens=5)
    for number in range(5):
        answer = chat(f"Turn {number}")
    assert "[Forgot the first" in capsys.readouterr().out
    assert chat.messages[0]["content"] != "Turn 0"
    assert answer == expected((before := chat.messages)[:-1])
    with pytest.raises(snugfit.SnugfitError, match=r"may have 128. Shorten it"):
        chat("x" * 200)
    assert chat.messages == before


def test_the_command_takes_a_turn_from_each_line():
    lines = "One\\\nmore\n\nTwo\n/clear\nTwo\n/exit\nNever\n"
    said = [{"role": "user", "content": "One\nmore"}]
    said += [{"role": "assistant", "content": expected(said)}, {"role": "user", "content": "Two"}]
    answers = invoke("chat", "model", "--max-new-tokens", "5", input=lines).split()
    assert answers == [said[1]["content"], expected(said), expected(said[2:])]


def test_a_message_that_is_cut_off_is_still_answered():
    answer = invoke("chat", "model", "--max-new-tokens", "5", input="One\\\n").strip()
    assert answer == expected([{"role": "user", "content": "One\n"}])


def test_a_classifier_cannot_chat():
    snugfit.train("encoder", "words.csv", out="run", steps=1)
    with pytest.raises(snugfit.SnugfitError, match="text classification, and cannot chat"):
        snugfit.chat("run")
