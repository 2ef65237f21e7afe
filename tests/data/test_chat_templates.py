"""Every chat template that TRL installs, against transformers' own rendering of it."""

import re

import pytest
from chat_templates import NAMES, ROWS, encoder_for, labelled, outcomes_of, tokenizer_for

from snugfit.data.rows import UnusableRow

DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d \w+ \d{4}")
GIVEN = ("Which one?", "And then?", "Be brief.", "Ebbing", "Rising", "Levels")


def plainly(tokenizer, messages, tools, asking):
    """None if transformers cannot render it as it is."""
    try:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": asking}
        return DATE.sub("", tokenizer.apply_chat_template(messages, **options))
    except Exception:
        return None


def said_in(answer):
    calls = [call["function"] for call in answer.get("tool_calls", ())]
    texts = re.split(
        r"</?think>", answer.get("reasoning_content", "") + "<think>" + answer["content"]
    )
    words = [word for call in calls for word in (call["name"], call["arguments"]["port"])]
    return [text.strip() for text in texts if text.strip()] + words


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_learned_whole_after_its_request_and_up_to_a_stop(name):
    encoder = encoder_for(tokenizer := tokenizer_for(name))
    for kind, row in ROWS.items():
        messages, tools = row["messages"], row.get("tools")
        try:
            found = labelled(encoder, row)
        except UnusableRow as error:
            whole = plainly(tokenizer, messages, tools, False) or ""
            needed = (
                "north",
                "Ebbing",
                *["south"] * (kind == "text and calls"),
                *["Levels"] * bool(tools),
            )
            assert "call" in kind or kind == "tools"
            assert not all(word in whole for word in needed), kind
            assert "--chat-template" in str(error)  # noqa: PT017
            continue
        numbers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        stops = tuple(tokenizer.convert_ids_to_tokens(sorted(encoder.writer.taught_stops)))
        for number, (context, target) in zip(numbers, found, strict=True):
            assert all(text in target for text in said_in(messages[number])), (kind, target)
            assert not any(text in target for text in GIVEN), (kind, target)
            assert target.endswith(stops), (kind, target)
            assert sum(map(target.count, stops)) == 1, (kind, target)
            assert all(text in context for text in GIVEN if text in str([messages[:number], tools]))
            asked = plainly(tokenizer, messages[:number], tools, True)
            is_whole = asked and all(
                t in asked for t in GIVEN if t in str([messages[:number], tools])
            )
            if is_whole and kind in ("plain", "system", "turns"):
                assert DATE.sub("", context) == asked, kind


@pytest.mark.parametrize("name", NAMES)
def test_each_difference_from_trls_masks_has_a_known_cause(name):
    assert [outcome for outcome in outcomes_of(name) if "UNEXPLAINED" in outcome] == []
