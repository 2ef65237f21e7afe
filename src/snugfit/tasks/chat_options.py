"""Works out how a command writes conversations: its template, options and stop tokens."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snugfit.data.chat.options import ChatOptions
from snugfit.data.chat.templates import STANDARD, standard_template
from snugfit.errors import UsageError
from snugfit.models import model_files, stop_tokens
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.options.model_and_data import CommonOptions
from snugfit.sizes import MIB

_LARGEST_TEMPLATE_BYTES = 8 * MIB
_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
_WORDS = {"true": True, "false": False, "none": None}
# transformers sets these itself.
_RESERVED = ("messages", "add_generation_prompt", "tools")


def chat_for(options: CommonOptions, reference: ModelReference, config: Any) -> ChatOptions:
    usage = reference.manifest.usage
    return ChatOptions(
        template=_template(options.chat_template) if options.chat_template else None,
        options=parse_options(options.template_option),
        omitted=frozenset(options.omit),
        stops=frozenset({*stop_tokens.stops_of(reference.whole, config), *usage.get("stops", ())}),
        is_saved=bool(usage),
    )


def parse_options(given: Sequence[str]) -> dict[str, Any]:
    """Parses NAME=VALUE pairs. A value is JSON if it can be, and text if not."""
    options = {}
    for option in given:
        name, is_pair, text = (part.strip() for part in option.partition("="))
        if not (is_pair and name.isidentifier() and name.isascii()) or name in _RESERVED:
            raise UsageError(
                f"--template-option {option!r} must be a template's own variable and its value, "
                "such as enable_thinking=false."
            )
        try:
            options[name] = _WORDS[text.lower()] if text.lower() in _WORDS else json.loads(text)
        except (ValueError, RecursionError):
            options[name] = text
    return options


def _template(named: str) -> str | Mapping[str, str]:
    path = Path(named)
    if path.is_file():
        return _read(path)
    if named == STANDARD:
        return standard_template()
    if path.suffix.lower() in _SUFFIXES:
        raise UsageError(f"--chat-template {named}: there is no such file. Check the path.")
    try:
        tokenizer = model_files.load_tokenizer(resolve(named, None).tokenizer)
    except UsageError as error:
        raise UsageError(f"--chat-template {named} is no file, and no model. {error}") from None
    found: str | Mapping[str, str] = tokenizer.chat_template
    if not found:
        raise UsageError(
            f"--chat-template {named}: that model has no chat template. Name one that has, a "
            f"Jinja file, or {STANDARD!r}."
        )
    return found


def _read(path: Path) -> str:
    """Reads a Jinja file, or a JSON file with a `chat_template`, such as a tokenizer's."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_TEMPLATE_BYTES)
        if path.suffix.lower() == ".json":
            text = json.loads(text)["chat_template"]
    except OSError as error:
        raise UsageError(f"--chat-template: cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        text = ""
    if not isinstance(text, str) or "messages" not in text:
        raise UsageError(
            f"--chat-template: {path} is not a chat template. Give Jinja in UTF-8 that writes "
            "`messages`, or JSON with such a 'chat_template'."
        )
    return text
