"""Reads a conversation in any of the usual layouts: OpenAI's, ShareGPT's and Anthropic's."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snugfit.data.rows import RowError, UnusableRow, as_text, plain

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "bot"], "assistant"),
    **dict.fromkeys(_CALLING_ROLES, "assistant"),
    **dict.fromkeys(["function", "observation", "tool_response", "ipython"], "tool"),
}
_OTHER_KEYS = {"from": "role", "value": "content"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The keys with which OpenAI, axolotl, ms-swift and LLaMA-Factory switch a turn's loss off.
_LOSS_FLAGS = ("weight", "train", "training", "loss", "loss_weight", "loss_scale")
_OWN_KEYS = frozenset(
    {"role", "content", "tool_calls", "function_call", *REASONING_KEYS, *_LOSS_FLAGS}
)
_SWITCHES = {"true": 1, "false": 0, "1": 1, "0": 0}
# Some models' own output lacks the opening tag, which was part of their prompt.
_THINKING = re.compile(
    r"\s*(?:<think>|(?!.*<think>)(?=.*(?:\n</think>|</think>\n)))(.*?)</think>\s*", re.DOTALL
)
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
_PYTHON_OBJECTS = re.compile(r"\s*\[?\s*\{'")

NO_MEDIA = (
    "which this task cannot use. As text alone, it would teach the model to answer without "
    "looking. Use rows that have only text, or for images a vision-language model."
)
IMAGE_MARK = "\ufdd0"
"""Stands for an image in a message's content. Unicode keeps this code for such inner uses."""


@dataclass(frozen=True)
class ToolCall:
    """`written` is the arguments as JSON text, in the row's own spelling if it had one."""

    name: str
    arguments: Any
    written: str
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """`inline` is the `reasoning` with its tags, if it stood at the start of the content.

    `extras` are the message's other keys, which are passed to the chat template unchanged.
    """

    role: str
    content: str = ""
    reasoning: str = ""
    inline: str = ""
    calls: tuple[ToolCall, ...] = ()
    is_learned: bool = True
    extras: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_answer(self) -> bool:
        """Whether the loss is taken on this message."""
        says = self.content.strip() or self.reasoning.strip() or self.calls
        return self.role == "assistant" and self.is_learned and bool(says)

    @property
    def text(self) -> str:
        """The content, after any reasoning between tags."""
        if self.inline or not self.reasoning:
            return self.inline + self.content
        return f"<think>\n{self.reasoning.strip()}\n</think>\n\n{self.content}"


@dataclass(frozen=True)
class Conversation:
    """`options` are the row's own variables for the chat template."""

    messages: tuple[Message, ...]
    tools: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def with_messages(self, messages: Sequence[Message]) -> "Conversation":
        return replace(self, messages=tuple(messages))


def read_messages(given: Any, name: str) -> list[Message]:
    if not isinstance(given := unquoted(given, repr(name)), list):
        raise RowError(f"{name!r} must be a list of objects with a 'role' and a 'content'.")
    messages: list[Message] = []
    for number, found in enumerate(given, start=1):
        for message, goes_on in _messages(found, f"message {number}"):
            last = messages[-1] if goes_on and messages else None
            if last and last.role == "assistant" and last.is_learned == message.is_learned:
                messages[-1] = replace(last, calls=last.calls + message.calls)
            else:
                messages.append(message)
    return messages


def read_tools(given: Any) -> tuple[Any, ...]:
    """ShareGPT and OpenAI's older layout list bare functions."""
    tools = unquoted(given, "'tools'") or []
    tools = [tools] if isinstance(tools, dict) else tools
    tools = [unquoted(tool, "'tools'") for tool in tools] if isinstance(tools, list) else [None]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("'tools' must be a list of objects, each a function's JSON schema.")
    return tuple({"type": "function", "function": t} if "name" in t else t for t in tools)


def answer_of(text: str, **fields: Any) -> Message:
    if found := _THINKING.match(text):
        fields["reasoning"] = "\n".join(filter(None, (fields.get("reasoning"), found[1].strip())))
        inline = found[0] if fields["reasoning"] == found[1].strip() else ""
        return Message("assistant", text[found.end() :], inline=inline, **fields)
    return Message("assistant", text, **fields)


def unquoted(content: Any, what: str) -> Any:
    """Parse `content` if it is text, since a table's cell holds lists and objects as JSON."""
    try:
        return json.loads(content) if isinstance(content, str) else content
    except (ValueError, RecursionError):
        if _PYTHON_OBJECTS.match(content):
            raise UnusableRow(
                f"{what} is in Python's notation, as pandas' to_csv writes lists. Save the data "
                "as JSON, with to_json(orient='records', lines=True), or as Parquet."
            ) from None
        raise RowError(f"{what} is text that is not valid JSON.") from None


def messages_in(content: Any, name: str) -> list[Message] | None:
    """Return the messages of a prompt or an answer, or None if it is ordinary text."""
    if isinstance(content, dict) and content.keys() & {"role", "from"}:
        content = [content]
    if isinstance(content, list):
        return read_messages(content, name)
    if isinstance(content, str) and _MESSAGES_AS_TEXT.match(content):
        try:
            return read_messages(content, name)
        except UnusableRow:
            if re.search(r"""["'](user|human|assistant|gpt)["']""", content):
                raise
        except RowError:
            pass
    return None


def as_switch(given: Any) -> Any:
    """Return 1 or 0 for any spelling of true or false, and anything else unchanged."""
    return _SWITCHES.get(given.strip().lower(), given) if isinstance(given, str) else given


def _messages(given: Any, what: str) -> Iterator[tuple[Message, bool]]:
    """Yield each message, and whether it only adds tool calls to the turn before it."""
    pairs = given.items() if isinstance(given, dict) else ()
    keys = {_OTHER_KEYS.get(plain(k), plain(k)): v for k, v in pairs if v is not None}
    said = keys.keys() & {"content", "tool_calls", "function_call", *REASONING_KEYS}
    if not isinstance(keys.get("role"), str) or not said:
        raise RowError(f"{what} must be an object with a 'role' and a 'content'.")
    name = plain(keys["role"])
    if (role := _OTHER_ROLES.get(name, name)) not in _ROLES:
        raise RowError(f"{what} has the role {name!r}. Use {', '.join(_ROLES)}.")
    extras = {key: found for key, found in keys.items() if key not in _OWN_KEYS}
    content = keys.get("content", "")
    if (role == "tool" or name in _CALLING_ROLES) and not _is_text_or_parts(content):
        content = _as_json(content)
    parts = _Parts(content, what)
    for result in parts.results:
        yield result, False
    if role != "assistant":
        if parts.text or not parts.results:
            yield Message(role, parts.text, extras=extras), False
        return
    reasons = (
        as_text(keys[key], f"the reasoning of {what}") for key in REASONING_KEYS if key in keys
    )
    reasoning = "\n".join(dict.fromkeys(filter(str.strip, (*reasons, parts.reasoning))))
    message = answer_of(
        parts.text, reasoning=reasoning, is_learned=_is_learned(keys, what), extras=extras
    )
    calls = [*parts.calls, *_calls(keys.get("tool_calls", keys.get("function_call", [])), what)]
    if name in _CALLING_ROLES and not calls:
        calls, message = _calls(message.content, what), replace(message, content="")
    goes_on = name in _CALLING_ROLES and not message.text
    yield replace(message, calls=tuple(calls)), goes_on


def _is_learned(keys: Mapping[str, Any], what: str) -> bool:
    flags = {name: as_switch(keys[name]) for name in _LOSS_FLAGS if name in keys}
    for name, flag in flags.items():
        if flag not in (0, 1):
            raise UnusableRow(
                f"{what} has the {name!r} {flag!r}, and a turn can only be learned or not. "
                "Make it 1 or 0."
            )
    if keys.get("train_detail"):
        raise UnusableRow(
            f"{what} has a 'train_detail', and a turn can only be learned whole. Remove that key."
        )
    return all(flags.values())


def _is_text_or_parts(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and {"type", "text"} <= part.keys() for part in content)
    return isinstance(content, str)


class _Parts:
    """A message's content, which is text or a list of typed parts."""

    def __init__(self, content: Any, what: str) -> None:
        self.text = self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.results: list[Message] = []
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict) and isinstance(content, list):
                self._add(part, what)
            else:
                self.text += as_text(part, f"the content of {what}")

    def _add(self, part: Mapping[str, Any], what: str) -> None:
        kind, text = part.get("type") or "text", part.get("text", part.get("value"))
        if kind in REASONING_KEYS:
            self.reasoning += _Parts(part.get(kind) or text or "", what).text
        elif kind == "tool_use":
            self.calls += _calls({**part, "arguments": part.get("input")}, what)
        elif kind == "tool_result":
            extras = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
            result = _Parts(part.get("content") or "", what).text
            self.results.append(Message("tool", result, extras=extras))
        elif text is not None and str(kind).endswith("text"):
            self.text += as_text(text, f"a part of {what}")
        else:
            raise UnusableRow(f"{what} has a part that is not text, such as an image, {NO_MEDIA}")


def _calls(given: Any, what: str) -> list[ToolCall]:
    calls = unquoted(given, f"a call in {what}")
    try:
        return [_call(call, what) for call in ([calls] if isinstance(calls, dict) else calls)]
    except (TypeError, KeyError, AttributeError):
        raise RowError(f"each tool call of {what} must have a 'function' with a 'name'.") from None


def _call(call: Mapping[str, Any], what: str) -> ToolCall:
    function = call.get("function") or call
    name = as_text(function["name"], f"a tool's name in {what}")
    given = function.get("arguments") or function.get("parameters") or {}
    identity = None if call.get("id") is None else as_text(call["id"], f"a call's id in {what}")
    if not isinstance(given, str):
        return ToolCall(name, given, _as_json(given), identity)
    return ToolCall(name, unquoted(given, f"a call in {what}"), given, identity)


def _as_json(content: Any) -> str:
    """Parquet has dates and decimals, which JSON writes as text."""
    return json.dumps(content, ensure_ascii=False, default=str)
