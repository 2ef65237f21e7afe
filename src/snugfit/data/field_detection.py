"""Recognises what a file's fields mean, and turns each row into text or a conversation."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from snugfit.data.conversations import (
    NO_MEDIA,
    Conversation,
    Message,
    answer_of,
    as_switch,
    messages_in,
    read_messages,
    read_tools,
    unquoted,
)
from snugfit.data.rows import RowError, UnusableRow, as_text, plain

PROMPTS = ("prompt", "question", "instruction", "query", "problem")
ANSWERS = ("completion", "answer", "response", "output", "solution", "target")
CONVERSATIONS = ("messages", "conversations", "conversation")
CONTEXTS = ("input", "context")
# These names are taken for the prompt and the answer only if none of the usual names is present.
SOURCES = ("input", "source", "article", "document", "dialogue", "text")
SUMMARIES = ("summary", "highlights")
_BLANK = "(no answer)"
_OF_ANY_CONVERSATION = ("system", "tools", "functions", "chat_template_kwargs")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_MEDIA_MARKS = ("<image>", "<video>", "<audio>")
VERDICTS = ("label", "kto_tag")
# These are transformers' own arguments, and not variables of a template.
_NOT_OPTIONS = frozenset(
    {"tokenize", "add_generation_prompt", "chat_template", "conversation", "strftime_now"}
)


@dataclass(frozen=True)
class Fields:
    """The fields that the user has named."""

    prompt: str | None = None
    answer: str | None = None
    text: str | None = None
    messages: str | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def usage(self) -> dict[str, str | None]:
        """Return the names as a run stores them, with `text` and `messages` only if named."""
        always = ("prompt", "answer")
        return {f"{k}_field": name for k, name in vars(self).items() if name or k in always}


@dataclass(frozen=True)
class RowLayout:
    """`kind` is text, messages or pairs. A pair's `fields` are its prompt and its answer.

    `is_named` means that the user chose the fields.
    """

    kind: str
    fields: tuple[str, ...]
    is_named: bool = field(default=False, compare=False)

    @property
    def optional(self) -> list[str]:
        """The fields that are also read, from the rows that have them."""
        own = (*CONTEXTS, "history") if self.kind == "pairs" else ()
        names = () if self.kind == "text" else (*_OF_ANY_CONVERSATION, *own)
        return [name for name in names if name not in self.fields]

    def has_turns(self, row: Mapping[str, Any]) -> bool:
        """Whether a row of pairs is more than two texts, and so needs a chat template."""
        with suppress(RowError):
            talk = read_row(row, self)
            assert isinstance(talk, Conversation)
            sides = _sides_as_turns([_field(row, name) for name in self.fields], self)
            has_history = any(message.role == "assistant" for message in talk.messages[:-1])
            return bool(talk.tools) or has_history or any(sides)
        return False

    def describe(self, seen: Mapping[str, None]) -> str:
        """Say how the rows were read, given the `plain` names of all the fields that they had."""
        if self.kind != "pairs":
            kind = "conversations" if self.kind == "messages" else "documents"
            return f"{kind} in {self.fields[0]!r}"
        prompts = [self.fields[0], *(name for name in self.optional if name in seen)]
        return f"prompts in {' and '.join(map(repr, prompts))} and answers in {self.fields[1]!r}"

    def unused(self, seen: Mapping[str, None], is_judged: bool) -> list[str]:
        used = {*self.fields, *self.optional, *(name.partition(".")[0] for name in self.fields)}
        used |= {*VERDICTS} if is_judged else set()
        return [name for name in seen if name not in used]


def has_answers(row: Mapping[str, Any]) -> bool:
    return any(plain(name) in (*ANSWERS, *CONVERSATIONS, "chosen") for name in row)


def detect(row: Mapping[str, Any], asked: Fields) -> RowLayout:
    """Detect the layout from the names of a row's fields."""
    names = {plain(name) for name in row}
    prompt, answer = (name and plain(name) for name in (asked.prompt, asked.answer))
    if sum(map(bool, (prompt or answer, asked.text, asked.messages))) > 1:
        raise RowError(
            "name a prompt and an answer, or a text, or messages: only one of the three."
        )
    if named := asked.text or asked.messages:
        _field(row, plain(named))
        return RowLayout("text" if asked.text else "messages", (plain(named),), True)
    if prompt and prompt == answer:
        raise RowError(f"{prompt!r} cannot be both the prompt and the answer.")
    if not (prompt or answer):
        if not names.intersection((*ANSWERS, *CONVERSATIONS)) and (reason := _preference_in(row)):
            raise UnusableRow(reason)
        if talk := next((name for name in CONVERSATIONS if name in names), None):
            return RowLayout("messages", (talk,))
        if "text" in names and not names.intersection(ANSWERS + SUMMARIES):
            return RowLayout("text", ("text",))
    free = names - {prompt, answer}
    # Beside an answer, a "text" field is often the prompt and the answer joined.
    sources: tuple[str, ...] = SOURCES if names.intersection(SUMMARIES) else SOURCES[:-1]
    sources = (*CONVERSATIONS, *SOURCES) if answer else sources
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
    return RowLayout("pairs", (*found["prompt"], *found["answer"]), bool(prompt or answer))


def _field(row: Mapping[str, Any], wanted: str) -> Any:
    """`translation.en` is a field inside another."""
    fields = {plain(name): content for name, content in row.items()}
    outer, _, inner = wanted.partition(".")
    if wanted not in fields and isinstance(fields.get(outer), Mapping) and inner:
        return _field(fields[outer], inner)
    if wanted not in fields:
        raise RowError(f"it has no field {wanted!r}. Its fields are {', '.join(map(repr, row))}.")
    return fields[wanted]


def filled(row: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that hold something, by their `plain` names."""
    # pandas writes NaN for a missing value.
    given = {plain(k): v for k, v in row.items() if not (type(v) is float and math.isnan(v))}
    return {name: content for name, content in given.items() if content not in (None, "", [])}


def media_in(row: Mapping[str, Any]) -> str | None:
    """The field in which the row has an image, a video or a clip, if any."""
    return next(filter(filled(row).__contains__, _MEDIA), None)


def has_verdict(row: Mapping[str, Any]) -> bool:
    return _verdict(filled(row)) is not None


def read_row(row: Mapping[str, Any], layout: RowLayout) -> str | Conversation:
    given = filled(row)
    _require_plain_kind(given, layout)
    contents = [_field(row, name) for name in layout.fields]
    if layout.kind == "text":
        return as_text(contents[0], repr(layout.fields[0]))
    extras = {name: given[name] for name in layout.optional if name in given}
    if layout.kind == "messages":
        messages = read_messages(contents[0], layout.fields[0])
    else:
        messages = _history(extras.get("history", [])) + _pair_messages(contents, layout, extras)
    system = as_text(extras.get("system", ""), "'system'")
    if system and not any(m.role == "system" and system in m.content for m in messages):
        messages.insert(0, Message("system", system))
    if _verdict(given) is False:
        messages = [replace(message, is_learned=False) for message in messages]
    tools = read_tools(extras.get("tools", extras.get("functions")))
    return Conversation(tuple(messages), tools, _template_options(extras))


def _pair_messages(
    contents: list[Any], layout: RowLayout, extras: Mapping[str, Any]
) -> list[Message]:
    """The prompt and the answer may each be text, a message or a list of messages."""
    (prompt, answer), names = contents, layout.fields
    asked, answered = _sides_as_turns(contents, layout)
    if asked is None:
        contexts = (as_text(extras[name], repr(name)) for name in CONTEXTS if name in extras)
        parts = filter(None, (as_text(prompt, repr(names[0])), *contexts))
        asked = [Message("user", "\n\n".join(parts))]
    if answered is None:
        answered = [answer_of(as_text(answer, repr(names[1])))]
    # Preference data often repeats the prompt in each answer.
    last = [(message.role, message.content) for message in asked[-1:]]
    repeats = [n for n, m in enumerate(answered[:-1], start=1) if [(m.role, m.content)] == last]
    if repeats and answered[0].role != "assistant":
        asked, answered = answered[: repeats[-1]], answered[repeats[-1] :]
    return [*(replace(message, is_learned=False) for message in asked), *answered]


def _sides_as_turns(contents: Sequence[Any], layout: RowLayout) -> list[list[Message] | None]:
    """Return each side's messages, or None for text. JSON text counts if it fits the other side."""
    (prompt, answer), (asked, answered) = contents, map(messages_in, contents, layout.fields)
    if isinstance(prompt, str) and asked and asked[-1].role == "assistant" and not answered:
        asked = None
    if isinstance(answer, str) and answered and not asked:
        repeats_prompt = any(message.content == prompt for message in answered)
        answered = answered if repeats_prompt or answered[0].role == "assistant" else None
    return [asked, answered]


def _history(given: Any) -> list[Message]:
    """Read Alpaca's earlier turns, whose answers are learned too."""
    pairs = unquoted(given, "'history'")
    if isinstance(pairs, list) and all(isinstance(pair, dict) for pair in pairs):
        return read_messages(pairs, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise RowError("'history' must be a list of [prompt, answer] pairs.")
    texts = ([as_text(text, "'history'") for text in pair] for pair in pairs)
    return [m for prompt, answer in texts for m in (Message("user", prompt), answer_of(answer))]


def _template_options(extras: Mapping[str, Any]) -> dict[str, Any]:
    options = unquoted(extras.get("chat_template_kwargs", {}), "'chat_template_kwargs'")
    if not isinstance(options, dict) or options.keys() & _NOT_OPTIONS:
        raise RowError("'chat_template_kwargs' must be an object of the chat template's variables.")
    return options


def _require_plain_kind(given: Mapping[str, Any], layout: RowLayout) -> None:
    """Refuse a row of multimodal or preference data, unless the user has named its fields."""
    if media := media_in(given):
        is_shown = any(mark in str(given[name]) for name in given for mark in _MEDIA_MARKS)
        if is_shown or not layout.is_named:
            remedy = "" if is_shown else " If its text stands alone, name the fields to use."
            raise UnusableRow(f"it has {media!r}, {NO_MEDIA}{remedy}")
    if not layout.is_named and (reason := _preference_in(given, layout)):
        raise UnusableRow(reason)


def _preference_in(given: Mapping[str, Any], layout: RowLayout | None = None) -> str | None:
    """Return the reason to refuse a row that compares answers or judges one, if it does."""
    opening = "it is preference data, which is for `train --task preference`."
    names = {plain(name) for name in given}
    if any(name.startswith("rejected") for name in names):
        chosen = next((name for name in sorted(names) if name.startswith("chosen")), None)
        better = chosen or (layout.fields[-1] if layout else "NAME")
        has_prompt = names & {*PROMPTS, *CONVERSATIONS} - {better}
        option = "--answer-field" if has_prompt else "--messages-field"
        return f"{opening} To learn its better answers alone, add {option} {better}."
    if layout and layout.kind != "text" and _verdict(given) is not None:
        option = "--messages-field" if layout.kind == "messages" else "--answer-field"
        return f"{opening} To learn its desirable answers alone, add {option} {layout.fields[-1]}."
    return None


def _verdict(given: Mapping[str, Any]) -> bool | None:
    """Whether the answer is a desirable one, if the row says."""
    for name in VERDICTS:
        found = given.get(name)
        words = ["true", "false"]
        # Outside TRL's layout, a numeric "label" is more likely to be a class.
        if name != "label" or "completion" in given:
            words += ["1", "0"]
        if isinstance(found, int | str) and plain(str(found)) in words:
            return bool(as_switch(found))
    return None


def read_question(row: Mapping[str, Any], asked: Fields) -> Conversation:
    """Read a row's conversation up to where the model is to answer, without any answer."""
    wanted = asked.prompt and plain(asked.prompt)
    answers = {*ANSWERS, *SUMMARIES} - {wanted}
    row = {name: content for name, content in row.items() if plain(name) not in answers}
    names = set(map(plain, row))
    is_whole = names & {*CONVERSATIONS} or ("text" in names and not names & {*PROMPTS})
    if asked.text or asked.messages or (is_whole and not wanted):
        layout = detect(row, Fields(text=asked.text, messages=asked.messages))
    else:
        layout = detect(row | {_BLANK: ""}, Fields(wanted, _BLANK))
        row |= {_BLANK: [] if isinstance(_field(row, layout.fields[0]), list) else ""}
    found = read_row(row, replace(layout, is_named=True))
    talk = Conversation((Message("user", found),)) if isinstance(found, str) else found
    messages = list(talk.messages)
    while messages and messages[-1].role == "assistant":
        messages.pop()
    if not messages or not messages[-1].content.strip():
        raise RowError("it has no prompt.")
    return talk.with_messages(messages)
