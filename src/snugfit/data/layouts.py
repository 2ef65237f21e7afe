"""Recognises what a file's fields mean, and turns each row into text or a conversation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.data.conversations import Message, read_messages
from snugfit.data.rows import RowError, as_text, plain

PROMPTS = ("prompt", "question", "instruction", "query", "problem")
ANSWERS = ("completion", "answer", "response", "output", "solution", "target")
CONVERSATIONS = ("messages", "conversations", "conversation")
CONTEXTS = ("input", "context")
# These count only where none of the usual ones is there.
SOURCES = ("input", "source", "article", "document", "dialogue", "text")
SUMMARIES = ("summary", "highlights")
_BLANK = "(no answer)"


@dataclass(frozen=True)
class Fields:
    """Those that the user has named."""

    prompt: str | None = None
    answer: str | None = None
    text: str | None = None
    messages: str | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def usage(self) -> dict[str, str | None]:
        """As a run records them. The last two are there only if they were named."""
        pairs = enumerate(vars(self).items())
        return {f"{part}_field": name for number, (part, name) in pairs if name or number < 2}


@dataclass(frozen=True)
class Layout:
    """`kind` is text, messages or pairs. A pair's `fields` are its prompt and its answer."""

    kind: str
    fields: tuple[str, ...]

    @property
    def optional(self) -> list[str]:
        """The fields that join the others in the rows that have them."""
        names = {"pairs": ("system", *CONTEXTS), "messages": ("system", "tools")}.get(self.kind, ())
        return [name for name in names if name not in self.fields]

    def describe(self, seen: Mapping[str, None]) -> str:
        """How rows were read, given the `plain` names of all the fields that they had."""
        if self.kind != "pairs":
            kind = "conversations" if self.kind == "messages" else "documents"
            return f"{kind} in {self.fields[0]!r}"
        prompts = [self.fields[0], *(name for name in self.optional if name in seen)]
        return f"prompts in {' and '.join(map(repr, prompts))} and answers in {self.fields[1]!r}"

    def unused(self, seen: Mapping[str, None]) -> list[str]:
        used = {*self.fields, *self.optional, *(name.partition(".")[0] for name in self.fields)}
        return [name for name in seen if name not in used]


def has_answers(row: Mapping[str, Any]) -> bool:
    return any(plain(name) in (*ANSWERS, *CONVERSATIONS) for name in row)


def detect(row: Mapping[str, Any], asked: Fields) -> Layout:
    """The layout of a file, from its first row."""
    names = {plain(name) for name in row}
    prompt, answer = (name and plain(name) for name in (asked.prompt, asked.answer))
    if sum(map(bool, (prompt or answer, asked.text, asked.messages))) > 1:
        raise RowError(
            "name a prompt and an answer, or a text, or messages: only one of the three."
        )
    if named := asked.text or asked.messages:
        _field(row, plain(named))
        return Layout("text" if asked.text else "messages", (plain(named),))
    if prompt and prompt == answer:
        raise RowError(f"{prompt!r} cannot be both the prompt and the answer.")
    if not (prompt or answer):
        if talk := next((name for name in CONVERSATIONS if name in names), None):
            return Layout("messages", (talk,))
        if "text" in names and not names.intersection(ANSWERS + SUMMARIES):
            return Layout("text", ("text",))
    free = names - {prompt, answer}
    # Beside an answer, a text may well be both of them joined.
    sources = SOURCES if answer or names.intersection(SUMMARIES) else SOURCES[:-1]
    prompts = [n for n in PROMPTS if n in free] or [n for n in sources if n in free][:1]
    answers = [n for n in ANSWERS if n in free] or [n for n in SUMMARIES if n in free]
    found = {"prompt": [prompt] if prompt else prompts, "answer": [answer] if answer else answers}
    if unclear := [part for part, fields in found.items() if len(fields) != 1]:
        raise RowError(
            f"cannot tell which of its fields ({', '.join(map(repr, row)) or 'none'}) holds the "
            f"{' or the '.join(unclear)}. Use {' and '.join(f'--{part}-field' for part in unclear)}"
            ", or else --text-field or --messages-field."
        )
    for name in filter(None, (prompt, answer)):
        _field(row, name)
    return Layout("pairs", (*found["prompt"], *found["answer"]))


def _field(row: Mapping[str, Any], wanted: str) -> Any:
    """`translation.en` is a field inside another."""
    fields = {plain(name): content for name, content in row.items()}
    outer, _, inner = wanted.partition(".")
    if wanted not in fields and isinstance(fields.get(outer), Mapping) and inner:
        return _field(fields[outer], inner)
    if wanted not in fields:
        raise RowError(f"it has no field {wanted!r}. Its fields are {', '.join(map(repr, row))}.")
    return fields[wanted]


def read_row(row: Mapping[str, Any], layout: Layout) -> str | list[Message]:
    contents = [_field(row, name) for name in layout.fields]
    if layout.kind == "text":
        return as_text(contents[0], repr(layout.fields[0]))
    # Where pandas has no value, it writes NaN.
    given = {plain(k): v for k, v in row.items() if not (type(v) is float and math.isnan(v))}
    extras = {name: given[name] for name in layout.optional if given.get(name) not in (None, "")}
    system = as_text(extras.pop("system", ""), "'system'")
    if layout.kind == "messages":
        messages = read_messages(contents[0], layout.fields[0], extras.get("tools"))
    elif all(isinstance(content, list) for content in contents):
        asked, answered = map(read_messages, contents, layout.fields)
        messages = [*(message | {"weight": 0} for message in asked), *answered]
    else:
        prompt, answer = (as_text(c, repr(n)) for c, n in zip(contents, layout.fields, strict=True))
        parts = [prompt, *(as_text(content, repr(name)) for name, content in extras.items())]
        messages = [
            {"role": "user", "content": "\n\n".join(filter(None, parts))},
            {"role": "assistant", "content": answer},
        ]
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def read_question(row: Mapping[str, Any], asked: Fields) -> list[Message]:
    """The conversation up to where the model is to answer. Any answer in the row is left out."""
    wanted = asked.prompt and plain(asked.prompt)
    row = {
        k: v for k, v in row.items() if plain(k) not in ANSWERS + SUMMARIES or plain(k) == wanted
    }
    names = set(map(plain, row))
    is_whole = names & {*CONVERSATIONS} or ("text" in names and not names & {*PROMPTS})
    if asked.text or asked.messages or (is_whole and not wanted):
        layout = detect(row, Fields(text=asked.text, messages=asked.messages))
    else:
        layout = detect(row | {_BLANK: ""}, Fields(wanted, _BLANK))
        row |= {_BLANK: [] if isinstance(_field(row, layout.fields[0]), list) else ""}
    found = read_row(row, layout)
    messages = [{"role": "user", "content": found}] if isinstance(found, str) else found
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise RowError("it has no prompt.")
    return messages
