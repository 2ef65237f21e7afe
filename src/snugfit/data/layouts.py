"""Recognises what a JSONL file's fields mean, and turns each row into text or a conversation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.data.files import is_unicode

Message = dict[str, Any]

_PROMPTS = ("prompt", "question", "instruction", "query", "problem")
_ANSWERS = ("completion", "answer", "response", "output", "solution", "target")
_CONTEXTS = ("input", "context")
_BLANK = "(no answer)"
_ROLES = ("system", "developer", "user", "assistant", "tool")


class RowError(Exception):
    """What is wrong with a row. The reader adds the file and the line."""


@dataclass(frozen=True)
class Layout:
    """`kind` is text, messages or pairs. A pair's `fields` are its prompt and its answer."""

    kind: str
    fields: tuple[str, ...]

    @property
    def optional(self) -> list[str]:
        """The fields that join a pair's prompt in the rows that have them."""
        names = ("system", *_CONTEXTS) if self.kind == "pairs" else ()
        return [name for name in names if name not in self.fields]

    def describe(self, seen: Mapping[str, None]) -> str:
        """How rows were read, given the `plain` names of all the fields that they had."""
        if self.kind != "pairs":
            return f"{'conversations' if self.kind == 'messages' else 'documents'} in {self.kind!r}"
        prompts = [self.fields[0], *(name for name in self.optional if name in seen)]
        return f"prompts in {' and '.join(map(repr, prompts))} and answers in {self.fields[1]!r}"


def plain(name: str) -> str:
    return name.strip().lower()


def has_answers(row: Mapping[str, Any]) -> bool:
    return any(plain(name) in (*_ANSWERS, "messages") for name in row)


def detect(row: Mapping[str, Any], prompt_field: str | None, answer_field: str | None) -> Layout:
    """The layout of a file, from its first row."""
    names = {plain(name) for name in row}
    prompt, answer = (plain(name) if name else None for name in (prompt_field, answer_field))
    if prompt and prompt == answer:
        raise RowError(f"{prompt!r} cannot be both the prompt and the answer.")
    if not (prompt or answer):
        if "messages" in names:
            return Layout("messages", ("messages",))
        if "text" in names and not names.intersection(_ANSWERS):
            return Layout("text", ("text",))
    free = names - {prompt, answer}
    prompts = [n for n in _PROMPTS if n in free] or [n for n in _CONTEXTS[:1] if n in free]
    found = {
        "prompt": [prompt] if prompt else prompts,
        "answer": [answer] if answer else [name for name in _ANSWERS if name in free],
    }
    if unclear := [part for part, fields in found.items() if len(fields) != 1]:
        raise RowError(
            f"cannot tell which of its fields ({', '.join(map(repr, row)) or 'none'}) holds the "
            f"{' or the '.join(unclear)}. Use {' and '.join(f'--{part}-field' for part in unclear)}"
            ", or rows with just 'text' or 'messages'."
        )
    return Layout("pairs", (*found["prompt"], *found["answer"]))


def read_row(row: Mapping[str, Any], layout: Layout) -> str | list[Message]:
    fields = {plain(name): content for name, content in row.items()}
    for name in layout.fields:
        if name not in fields:
            raise RowError(f"it has no field {name!r}. Its fields are {', '.join(map(repr, row))}.")
    if layout.kind == "messages":
        return _messages(fields["messages"])
    present = [name for name in layout.optional if fields.get(name) is not None]
    texts = {name: as_text(fields[name], repr(name)) for name in (*layout.fields, *present)}
    if layout.kind == "text":
        return texts["text"]
    answer, system = texts.pop(layout.fields[1]), "system" in present and texts.pop("system")
    return [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": "\n\n".join(filter(None, texts.values()))},
        {"role": "assistant", "content": answer},
    ]


def read_question(row: Mapping[str, Any], prompt_field: str | None) -> list[Message]:
    """The conversation up to where the model is to answer. Any answer in the row is left out."""
    row = {
        name: content
        for name, content in row.items()
        if plain(name) not in _ANSWERS or name == prompt_field
    }
    if not prompt_field and {"messages", "text"} & set(map(plain, row)):
        layout = detect(row, None, None)
    else:
        row, layout = row | {_BLANK: ""}, detect(row, prompt_field, _BLANK)
    found = read_row(row, layout)
    messages = [{"role": "user", "content": found}] if isinstance(found, str) else found
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise RowError("it has no prompt.")
    return messages


def as_text(content: Any, what: str) -> str:
    if type(content) is int or (type(content) is float and math.isfinite(content)):
        return str(content)
    if not isinstance(content, str):
        kinds = {type(None): "null", float: str(content), dict: "an object"}
        found = kinds.get(type(content), f"a {type(content).__name__}")
        raise RowError(f"{what} must be text, but it is {found}.")
    if not is_unicode(content):
        raise RowError(f"{what} holds half of a Unicode pair. Mend or remove the \\u escape.")
    return content


def _messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list):
        raise RowError("'messages' must be a list of objects with a 'role' and a 'content'.")
    checked = []
    for number, given in enumerate(messages, start=1):
        message = {plain(k): v for k, v in given.items()} if isinstance(given, dict) else {}
        if not isinstance(message.get("role"), str) or "content" not in message:
            raise RowError(f"message {number} must be an object with a 'role' and a 'content'.")
        if (role := plain(message["role"])) not in _ROLES:
            raise RowError(f"message {number} has the role {role!r}. Use {', '.join(_ROLES)}.")
        content = as_text(message["content"], f"the content of message {number}")
        checked.append(message | {"role": role, "content": content})
    return checked
