"""Recognises what a JSONL file's fields mean, and turns each row into text or a conversation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.data.files import is_unicode

Message = dict[str, Any]

_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
_ANSWERS = ("completion", "answer", "response", "output", "solution", "target")
_CONTEXTS = ("input", "context")
_NAME_THEM = "Name them with --prompt-field and --answer-field."


class RowError(Exception):
    """What is wrong with a row. The reader adds the file and the line."""


@dataclass(frozen=True)
class Layout:
    """`kind` is text, messages or pairs. A pair's `fields` are its prompt's, then its answer."""

    kind: str
    fields: tuple[str, ...]

    def __str__(self) -> str:
        names = [repr(name) for name in self.fields]
        if self.kind == "pairs":
            return f"prompts in {' and '.join(names[:-1])} and answers in {names[-1]}"
        return f"{'conversations' if self.kind == 'messages' else 'documents'} in {names[0]}"


def detect(row: Mapping[str, Any], prompt_field: str | None, answer_field: str | None) -> Layout:
    """The layout of a file, from its first row."""
    names = {_plain(name) for name in row}
    listed = ", ".join(map(repr, row)) or "none"
    if not (prompt_field or answer_field):
        for kind in ("messages", "text"):
            if kind in names and not (kind == "text" and names.intersection(_ANSWERS)):
                return Layout(kind, (kind,))
    prompts = [prompt_field] if prompt_field else [n for n in _PROMPTS if n in names]
    answers = [answer_field] if answer_field else [n for n in _ANSWERS if n in names]
    contexts = [] if prompt_field else [n for n in _CONTEXTS if n in names and n not in prompts[:1]]
    prompts = [name for name in prompts if name not in contexts]
    if not (prompts and answers):
        raise RowError(
            f"its fields ({listed}) are not 'text', 'messages', or a prompt and an answer. "
            f"{_NAME_THEM}"
        )
    if len(prompts) > 1 or len(answers) > 1:
        raise RowError(
            f"it is unclear which of {listed} are the prompt and the answer. {_NAME_THEM}"
        )
    return Layout("pairs", (*prompts, *contexts, *answers))


def read_row(row: Mapping[str, Any], layout: Layout) -> str | list[Message]:
    fields = {_plain(name): content for name, content in row.items()}

    def field(name: str) -> Any:
        if _plain(name) not in fields:
            raise RowError(f"it has no field {name!r}. Its fields are {', '.join(map(repr, row))}.")
        return row[name] if name in row else fields[_plain(name)]

    if layout.kind == "text":
        return _text(field("text"), "'text'")
    if layout.kind == "messages":
        return _messages(field("messages"))
    prompt, *contexts, answer = layout.fields
    parts = [_text(field(prompt), repr(prompt))]
    parts += [_text(fields.get(name) or "", repr(name)) for name in contexts]
    return [
        {"role": "user", "content": "\n\n".join(part for part in parts if part)},
        {"role": "assistant", "content": _text(field(answer), repr(answer))},
    ]


def _plain(name: str) -> str:
    return name.strip().lower()


def _text(content: Any, what: str) -> str:
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if not isinstance(content, str):
        found = "null" if content is None else f"a {type(content).__name__}"
        raise RowError(f"{what} must be text, but it is {found}.")
    if not is_unicode(content):
        raise RowError(f"{what} holds half of a Unicode pair. Mend or remove the \\u escape.")
    return content


def _messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list):
        raise RowError("'messages' must be a list of objects with a 'role' and a 'content'.")
    checked = []
    for number, given in enumerate(messages, start=1):
        message = {_plain(k): v for k, v in given.items()} if isinstance(given, dict) else {}
        if not isinstance(message.get("role"), str) or "content" not in message:
            raise RowError(f"message {number} must be an object with a 'role' and a 'content'.")
        content = _text(message["content"], f"the content of message {number}")
        checked.append(message | {"role": _plain(message["role"]), "content": content})
    return checked
