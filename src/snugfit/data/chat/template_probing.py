"""Finds the form in which a chat template wants a conversation, by rendering small probes.

Each word of a probe is unique, so the output shows what the template leaves out. No model is known
by name.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from snugfit.data.chat import templates
from snugfit.data.chat.templates import RenderError
from snugfit.data.conversations import IMAGE_MARK, REASONING_KEYS, Conversation, Message, ToolCall

QUESTION, ANSWER, REASONING, RESULT, ARGUMENT = "Zq1", "Zq2", "Zq3", "Zq4", "Zq5"
_SYSTEM, _TOOL = "Zq6", "Zq7"
ASKED = Message("user", QUESTION)
ANSWERED = Message("assistant", ANSWER)
CALLED = Message("assistant", calls=(ToolCall(_TOOL, {"a": ARGUMENT}, f'{{"a": "{ARGUMENT}"}}'),))
RETURNED = Message("tool", RESULT)
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_FUNCTION = {"name": _TOOL, "description": "a", "parameters": {**_PARAMETERS, "required": ["a"]}}
_TOOLS = ({"type": "function", "function": _FUNCTION},)

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_TAG = r"(?:<[^<>]*>|\[[^\[\]]*\])"
_AROUND_REASONING = re.compile(rf"({_TAG}\w*\s*){REASONING}(\s*{_TAG}\s*)")
THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_INSTRUCTING = ("system", "developer")
_ID_LENGTH = 9


@dataclass(frozen=True)
class MessageFormat:
    """The ways in which templates differ about a message. Each default is the usual way."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    calls_have_ids: bool = False
    no_content_is_none: bool = False
    text_hides_calls: bool = False
    tools_in: str = "tools"
    bare_tools: bool = False
    reasoning_inline: bool = False


class TemplateProbe:
    """Probes a template lazily. A feature that fails every probe keeps its usual form."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, talk: Conversation, asking: bool, form: MessageFormat | None = None) -> str:
        """Add the generation prompt if `asking`. Raises `RenderError`."""
        form = form or self.form_for(talk)
        messages, variables = list(_written(talk.messages, form)), dict(talk.options)
        if talk.tools and form.tools_in == "system":
            if not messages or messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0]["tools"] = json.dumps(talk.tools, ensure_ascii=False, default=str)
        elif talk.tools:
            variables[form.tools_in] = [
                tool.get("function", tool) if form.bare_tools else tool for tool in talk.tools
            ]
        return templates.render(self.tokenizer, messages, asking, **variables)

    def form_for(self, talk: Conversation) -> MessageFormat:
        has_calls = any(message.calls or message.role == "tool" for message in talk.messages)
        form = self._with_calls if has_calls else self._plain
        if talk.tools:
            offering = self._with_tools
            form = replace(form, tools_in=offering.tools_in, bare_tools=offering.bare_tools)
        if any(message.reasoning or message.inline for message in talk.messages):
            form = replace(form, reasoning_inline=self._takes_reasoning_inline)
        return form

    def with_instructions_kept(self, talk: Conversation) -> Conversation:
        """Move system messages that the template would drop into the next user message."""
        kept, waiting = list[Message](), list[str]()
        for message in talk.messages:
            if message.role in _INSTRUCTING:
                roles = self._instructing_roles
                role = next((name for name in (message.role, "system") if name in roles), None)
                if role and (not kept or self._has_later_instructions):
                    kept.append(replace(message, role=role))
                elif kept and all(earlier.role in _INSTRUCTING for earlier in kept):
                    kept[-1] = replace(kept[-1], content=f"{kept[-1].content}\n\n{message.content}")
                elif message.content.strip():
                    waiting.append(message.content)
            elif waiting and message.role == "user":
                kept.append(replace(message, content="\n\n".join([*waiting, message.content])))
                waiting = []
            else:
                if waiting:
                    kept.append(Message("user", "\n\n".join(waiting)))
                kept.append(message)
                waiting = []
        return talk.with_messages(kept)

    @cached_property
    def thinking_switch(self) -> Mapping[str, bool]:
        """The option that asks for reasoning, if the template has one that is off by default."""
        usual = self._try([ASKED], self._plain, asking=True)
        for name in _THINKING_SWITCHES:
            if self._try([ASKED], self._plain, True, options={name: True}) not in ("", usual):
                return {name: True}
        return {}

    @cached_property
    def reasoning_tags(self) -> tuple[str, str] | None:
        """What the template writes around a message's reasoning, if it ever writes that."""
        for message, options in product((ANSWERED, CALLED), ({}, self.thinking_switch)):
            form = self._with_calls if message.calls else self._plain
            messages = [ASKED, replace(message, reasoning=REASONING)]
            text = self._try(messages, form, options=options)
            if REASONING in text:
                found = _AROUND_REASONING.search(text)
                return (found[1], found[2]) if found else THINK_TAGS
        return None

    @cached_property
    def _plain(self) -> MessageFormat:
        for form in (MessageFormat(), MessageFormat(content_in_parts=True)):
            text = self._try([ASKED, ANSWERED], form)
            if QUESTION in text and ANSWER in text:
                return form
        return MessageFormat()

    @cached_property
    def _with_calls(self) -> MessageFormat:
        """The form that keeps the most of a tool call. Python's notation does not count."""
        forms = (
            replace(
                self._plain, arguments_as_text=as_text, calls_have_ids=ids, no_content_is_none=none
            )
            for as_text, ids, none in product((False, True), repeat=3)
        )

        def shown(form: MessageFormat) -> int:
            texts = self._try([ASKED, CALLED], form), self._try([ASKED, CALLED, RETURNED], form)
            return sum((ARGUMENT in t and "{'a'" not in t) * 2 + (RESULT in t) for t in texts)

        form = max(forms, key=shown)
        with_text = self._try([ASKED, replace(CALLED, content=ANSWER)], form)
        return replace(form, text_hides_calls=ARGUMENT not in with_text)

    @cached_property
    def _with_tools(self) -> MessageFormat:
        """The form that shows the tools: in a variable, or in a key of the system message."""
        for place, bare in product(("tools", "xml_tools", "system"), (False, True)):
            form = replace(self._plain, tools_in=place, bare_tools=bare)
            if _TOOL in self._try([ASKED], form, True, _TOOLS):
                return form
        return self._plain

    @cached_property
    def _takes_reasoning_inline(self) -> bool:
        """Whether the template has no key for reasoning, but keeps it in the last answer."""
        message = replace(ANSWERED, reasoning=REASONING)
        form = replace(self._plain, reasoning_inline=True)
        return not self.reasoning_tags and REASONING in self._try([ASKED, message], form)

    @cached_property
    def _instructing_roles(self) -> list[str]:
        """A template that only echoes role names does not show that its model knows "developer"."""
        roles = _INSTRUCTING if templates.reads(self.tokenizer, "developer") else ("system",)
        probes = {role: [Message(role, _SYSTEM), ASKED] for role in roles}
        return [role for role in roles if _SYSTEM in self._try(probes[role], self._plain, True)]

    @cached_property
    def _has_later_instructions(self) -> bool:
        later = [Message("system", RESULT), ASKED, ANSWERED, Message("system", _SYSTEM), ASKED]
        text = self._try(later, self._plain, asking=True)
        return RESULT in text and _SYSTEM in text.partition(ANSWER)[2]

    def _try(
        self,
        messages: Sequence[Message],
        form: MessageFormat,
        asking: bool = False,
        tools: tuple[Any, ...] = (),
        options: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            return self.render(Conversation(tuple(messages), tools, options or {}), asking, form)
        except RenderError:
            return ""


def _written(messages: Sequence[Message], form: MessageFormat) -> Iterator[dict[str, Any]]:
    """Yield the template's dicts. A tool result that names no call answers the first open one."""
    unanswered: list[tuple[ToolCall, str | None]] = []
    for number, message in enumerate(messages):
        found = {"role": message.role, "content": _content(message, form), **message.extras}
        if message.reasoning and not form.reasoning_inline:
            found |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.calls:
            unanswered = [(c, _id_of(c, number, i, form)) for i, c in enumerate(message.calls)]
            found["tool_calls"] = [_call(call, identity, form) for call, identity in unanswered]
        elif message.role == "tool" and unanswered:
            given = [call.id for call, _ in unanswered]
            named = found.get("tool_call_id")
            call, identity = unanswered.pop(given.index(named) if named in given else 0)
            found.setdefault("name", call.name)
            found |= {"tool_call_id": identity} if identity else {}
        yield found


def _content(message: Message, form: MessageFormat) -> Any:
    text = message.text if form.reasoning_inline else message.content
    text = "" if message.calls and form.text_hides_calls else text
    if message.calls and not text and form.no_content_is_none:
        return None
    if IMAGE_MARK in text:
        pieces = filter(None, re.split(f"({IMAGE_MARK})", text))
        return [
            {"type": "image"} if p == IMAGE_MARK else {"type": "text", "text": p} for p in pieces
        ]
    return [{"type": "text", "text": text}] if form.content_in_parts else text


def _id_of(call: ToolCall, message_number: int, index: int, form: MessageFormat) -> str | None:
    """Templates that require a call id want nine letters and digits."""
    if not form.calls_have_ids or (call.id and len(call.id) == _ID_LENGTH and call.id.isalnum()):
        return call.id
    return f"call{message_number % 1000:03}{index % 100:02}"


def _call(call: ToolCall, identity: str | None, form: MessageFormat) -> dict[str, Any]:
    arguments = call.written if form.arguments_as_text else call.arguments
    function = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {"id": identity, **function} if identity else function
