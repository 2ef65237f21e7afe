"""Turns a conversation in OpenAI's or ShareGPT's layout into what a chat template takes."""

import json
from typing import Any

from snugfit.data.rows import RowError, as_text, plain

Message = dict[str, Any]

TOOLS = "(tools)"
"""The key under which a conversation's first turn carries the tools that may be called."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(
        ["gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"], "assistant"
    ),
    **dict.fromkeys(["function", "observation"], "tool"),
}
_OTHER_KEYS = {"from": "role", "value": "content"}


def read_messages(given: Any, field: str, tools: Any = None) -> list[Message]:
    if not isinstance(given := _unquoted(given, repr(field)), list):
        raise RowError(f"{field!r} must be a list of objects with a 'role' and a 'content'.")
    messages = [_message(found, f"message {n}") for n, found in enumerate(given, start=1)]
    if messages and tools and (tools := _unquoted(tools, "'tools'")):
        messages[0][TOOLS] = tools
    return messages


def _unquoted(content: Any, what: str) -> Any:
    """A table's cell holds it as JSON."""
    try:
        return json.loads(content) if isinstance(content, str) else content
    except (ValueError, RecursionError):
        raise RowError(f"{what} is text that is not valid JSON.") from None


def _message(given: Any, what: str) -> Message:
    # Parquet gives every message every key.
    pairs = given.items() if isinstance(given, dict) else ()
    message = {_OTHER_KEYS.get(plain(k), plain(k)): v for k, v in pairs if v is not None}
    if "function_call" in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
        raise RowError(f"{what} must be an object with a 'role' and a 'content'.")
    name = plain(message["role"])
    if (role := _OTHER_ROLES.get(name, name)) not in _ROLES:
        raise RowError(f"{what} has the role {name!r}. Use {', '.join(_ROLES)}.")
    if "tool_calls" in message:
        message["tool_calls"] = _calls(message["tool_calls"], what)
    return message | {"role": role, "content": _content(message.get("content", ""), what)}


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_text(content, f"the content of {what}")
    if not all(isinstance(part, dict) and part.get("text") is not None for part in content):
        raise RowError(f"{what} has a part that is not text, such as an image.")
    return "".join(as_text(part["text"], f"a part of {what}") for part in content)


def _calls(calls: Any, what: str) -> list[dict[str, Any]]:
    """OpenAI writes a call's arguments as JSON, and templates take them parsed."""
    try:
        functions = [call["function"] for call in calls]
        names = [as_text(function["name"], f"a tool's name in {what}") for function in functions]
        arguments = [_unquoted(f.get("arguments") or {}, f"a call in {what}") for f in functions]
    except (TypeError, KeyError):
        raise RowError(f"each tool call of {what} must have a 'function' with a 'name'.") from None
    return [
        call | {"function": {"name": name, "arguments": given}}
        for call, name, given in zip(calls, names, arguments, strict=True)
    ]
