"""Reads rows that compare two answers to a prompt, or that judge one answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from snugfit.data import field_detection
from snugfit.data.column_detection import cell_of
from snugfit.data.conversations import NO_MEDIA, Conversation, Message, as_switch, messages_in
from snugfit.data.field_detection import ANSWERS, CONVERSATIONS, PROMPTS, VERDICTS, RowLayout
from snugfit.data.records import first_field
from snugfit.data.rows import RowError, UnusableRow, as_text, plain

# Anthropic's data has each conversation as one text.
_SPEAKERS = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class PreferenceFields:
    """The `answers` are the chosen and the rejected, or else the one that has a `verdict`.

    With no `prompt`, each answer is a whole conversation or text.
    """

    prompt: str | None
    answers: tuple[str, ...]
    verdict: str | None = None

    def describe(self) -> str:
        prompts = f"prompts in {self.prompt!r}, " if self.prompt else ""
        if self.verdict:
            return f"{prompts}answers in {self.answers[0]!r} and verdicts in {self.verdict!r}"
        return f"{prompts}better answers in {self.answers[0]!r} and worse in {self.answers[1]!r}"

    @property
    def names(self) -> list[str | None]:
        return [self.prompt, *self.answers, self.verdict, *RowLayout("pairs", ()).optional]


def detect(fields: Mapping[str, Any], prompt: str | None = None) -> PreferenceFields | None:
    """A verdict's values are not looked at, so a table of classes may be taken for verdicts."""
    prompt = plain(prompt) if prompt else first_field(fields, (*PROMPTS, *CONVERSATIONS, "input"))
    sides = [_side(fields, start) for start in ("chosen", "rejected")]
    if sides[0] and sides[1]:
        # Beside whole conversations, "messages" is only a copy of the better one.
        return PreferenceFields(prompt, (sides[0], sides[1]))
    if not (verdict := first_field(fields, VERDICTS)):
        return None
    if answer := first_field(fields, ANSWERS):
        return PreferenceFields(prompt, (answer,), verdict) if prompt else None
    talk = first_field(fields, CONVERSATIONS)
    return PreferenceFields(None, (talk,), verdict) if talk else None


def _side(fields: Mapping[str, Any], start: str) -> str | None:
    return first_field(fields, (start, *(f"{start}_{name}" for name in (*ANSWERS, "text"))))


def is_desirable(row: Mapping[str, Any], name: str) -> bool:
    if (verdict := as_switch(cell_of(row, name))) not in (0, 1):
        raise RowError(f"{name!r} must be true or false, and it is {str(verdict)[:40]!r}.")
    return bool(verdict)


def read_answers(row: Mapping[str, Any], fields: PreferenceFields) -> list[Conversation | str]:
    """Each answer with its prompt. Only what follows the turns that they share is learned."""
    if media := field_detection.media_in(row):
        raise UnusableRow(f"it has {media!r}, {NO_MEDIA}")
    row = {name: cell for name, cell in row.items() if plain(name) not in VERDICTS}
    found = [_with_prompt(row, fields.prompt, name) for name in fields.answers]
    if len(found) > 1 and found[0] == found[1]:
        raise RowError("its chosen and its rejected answer are the same. Correct one of them.")
    talks = [talk for talk in found if isinstance(talk, Conversation)]
    if len(talks) < len(found):
        if talks:
            raise RowError("one of its answers is a conversation, and the other is text.")
        return found
    turns = zip(*(talk.messages[:-1] for talk in talks), strict=False)
    shared = len([*takewhile(lambda alike: alike[0] == alike[-1], turns)])
    return [
        talk.with_messages(
            [replace(m, is_learned=False) if n < shared else m for n, m in enumerate(talk.messages)]
        )
        for talk in talks
    ]


def _with_prompt(row: Mapping[str, Any], prompt: str | None, name: str) -> Conversation | str:
    cell = cell_of(row, name)
    turns = messages_in(cell, name)
    # A prompt's field may be a copy of a whole conversation.
    if turns and (not prompt or (prompt in CONVERSATIONS and turns[0].role != "assistant")):
        return field_detection.read_row(row, RowLayout("messages", (name,), is_named=True))
    if prompt:
        return field_detection.read_row(row, RowLayout("pairs", (prompt, name), is_named=True))
    before, *parts = _SPEAKERS.split(text := as_text(cell, repr(name)))
    if before or not parts:
        return text
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return Conversation(tuple(map(Message, roles, parts[1::2])))
