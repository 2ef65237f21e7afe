"""Tokenizes one row, and marks the tokens that the loss is taken on."""

from typing import Any

import jinja2

from snugfit.data.conversations import TOOLS, Message
from snugfit.data.rows import RowError
from snugfit.errors import UsageError

Span = tuple[int, int]

_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS_PER_TOKEN = 16, 64


def cut_for(text: str, max_length: int) -> str:
    """Of a longer text no more is tokenized, for that takes a hundred times its memory."""
    return text[: max_length * _MOST_CHARACTERS_PER_TOKEN]


def tokenize(
    content: str | list[Message], tokenizer: Any, templated: bool, max_length: int
) -> tuple[list[int], list[bool]]:
    """The ids and their marks. Of a row longer than `max_length`, the end may be missing."""
    if isinstance(content, str):
        text, spans = content, [(0, len(content))] if content.strip() else []
    elif templated:
        text, spans = _by_template(content, tokenizer)
    else:
        text, answer = "\n".join(message["content"] for message in content), content[-1]["content"]
        spans = [(len(text) - len(answer), len(text))] if answer.strip() else []
    if not spans:
        return [], []
    ids, offsets = _encode(text, tokenizer, not templated, max_length)
    labelled = [any(a < end and start < b for a, b in spans) for start, end in offsets]
    if templated or tokenizer.eos_token_id is None:
        return ids, labelled
    if ids[-1:] == [tokenizer.eos_token_id]:
        return ids, [*labelled[:-1], True]
    return [*ids, tokenizer.eos_token_id], [*labelled, True]


def _encode(
    text: str, tokenizer: Any, special: bool, max_length: int
) -> tuple[list[int], list[Span]]:
    """A tokenizer takes a hundred times the memory of its text, so it gets little to spare."""
    characters = max_length * _CHARACTERS_PER_TOKEN
    while True:
        encoded = tokenizer(
            text[:characters],
            add_special_tokens=special,
            return_offsets_mapping=True,
            verbose=False,
        )
        if "offset_mapping" not in encoded:
            raise UsageError("This tokenizer cannot say where tokens lie. Use a fast tokenizer.")
        if characters >= len(text) or len(encoded["input_ids"]) > 2 * max_length:
            return encoded["input_ids"], encoded["offset_mapping"]
        characters *= 2


def render(messages: list[Message], tokenizer: Any, asking: bool = False) -> str:
    tools = next((message[TOOLS] for message in messages if TOOLS in message), None)
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=asking
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise RowError(f"the model's chat template refuses it: {error}".rstrip(".") + ".") from None
    if any(message.get("tool_calls") for message in messages):
        bare = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        if text == render(bare, tokenizer, asking):
            raise RowError("it has tool calls, which the model's chat template leaves out.")
    return str(text)


def _by_template(messages: list[Message], tokenizer: Any) -> tuple[str, list[Span]]:
    """The conversation as text, and where each answer lies, with the mark that ends its turn."""
    answers = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
        and (message["content"].strip() or message.get("tool_calls"))
        and message.get("weight", 1)
    ]
    if not answers:
        return "", []
    text, spans, cursor = render(messages, tokenizer), [], 0
    for index in answers:
        before = render(messages[:index], tokenizer, asking=True) if index else ""
        through = text if index == len(messages) - 1 else render(messages[: index + 1], tokenizer)
        if index and text.startswith(through) and through.startswith(before):
            spans.append((len(before), len(through)))
        else:
            if not index:
                # The template may put a system prompt of its own first.
                cursor = max(through.rfind(messages[0]["content"].strip()), 0)
            start, end = _find_answer(text, messages[: index + 1], cursor)
            ending = through.rpartition(text[start:end])[2]
            spans.append((start, _end_of_turn(text, end, ending, tokenizer)))
        cursor = spans[-1][1]
    return text, spans


def _find_answer(text: str, messages: list[Message], cursor: int) -> Span:
    """For a template that writes a turn differently once more turns follow."""
    if len(messages) > 1 and messages[-2]["role"] != "assistant":
        question = messages[-2]["content"].strip()
        if (asked := text.find(question, cursor)) >= 0:
            cursor = asked + len(question)
    answer = messages[-1]["content"].strip()
    start = text.find(answer, cursor)
    if start < 0 or not answer:
        raise RowError(
            f"the chat template rewrites message {len(messages)}, so it cannot be found."
        )
    return start, start + len(answer)


def _end_of_turn(text: str, end: int, ending: str, tokenizer: Any) -> int:
    """Just past the mark that follows an answer.

    Many templates have a mark of their own: the first token of the `ending` of a last turn.
    """
    ids = tokenizer(ending.strip(), add_special_tokens=False)["input_ids"][:1]
    for mark in filter(None, (tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(ids))):
        if text[end:].lstrip().startswith(mark):
            return text.index(mark, end) + len(mark)
    return end
