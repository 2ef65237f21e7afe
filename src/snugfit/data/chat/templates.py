"""Renders a tokenizer's chat template, and patches it in ways that are saved with a result."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from importlib import resources
from typing import Any

import jinja2

from snugfit.errors import UsageError

STANDARD = "standard"
"""The name of the template for a model that has none. It needs no token but the end of text."""

TRAINING_DAY = datetime(2024, 7, 26)
"""The date for templates that write one, so that a row has the same tokens on any day."""

# A block's tag takes the line break after it, so the template's first line still begins a line.
_WITH_BOS = "{{ bos_token }}{% if true %}{% endif %}\n"
_DIRECTIVES = {f"%{letter}": f"{TRAINING_DAY:%{letter}}" for letter in "aAbBdHIjmMpSyY"}
_DIRECTIVES |= {"%-d": str(TRAINING_DAY.day), "%F": TRAINING_DAY.date().isoformat()}
_SAME_DAY = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace({directive!r}, {text!r})" for directive, text in _DIRECTIVES.items())
    + " }}{% endmacro %}\n"
)
_GREETING = [{"role": "user", "content": "Hi"}]


class RenderError(Exception):
    """The template has raised an error."""


def standard_template() -> str:
    return resources.files(__package__).joinpath("standard.jinja").read_text(encoding="utf-8")


def render(tokenizer: Any, messages: list[dict[str, Any]], asking: bool, **variables: Any) -> str:
    try:
        text: str = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=asking,
            chat_template=_dated(tokenizer.get_chat_template(tools=variables.get("tools"))),
            **variables,
        )
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"The chat template is not valid Jinja: {error.message} (line {error.lineno}). Mend "
            "it, or give another with --chat-template."
        ) from None
    except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise RenderError(str(error).strip().rstrip(".")) from None
    return text


def _dated(template: str) -> str:
    """Fix the date. transformers passes no function to a template, so a macro shadows its own."""
    return _SAME_DAY + template if "strftime_now" in template else template


def reads(tokenizer: Any, variable: str) -> bool:
    """Whether any of the tokenizer's templates, such as one for tools, mentions the variable."""
    found = tokenizer.chat_template
    source = "\n".join(found.values()) if isinstance(found, dict) else str(found or "")
    return bool(re.search(rf"(?<![\w.]){re.escape(variable)}\b", source))


def ensure_bos(tokenizer: Any) -> None:
    """Make the template write the tokenizer's BOS, since its text gets no special tokens added."""
    bos = tokenizer.bos_token_id
    if bos is None or tokenizer("a")["input_ids"][:1] != [bos]:
        return
    try:
        text = render(tokenizer, _GREETING, True)
    except RenderError:
        text = tokenizer.bos_token if reads(tokenizer, "bos_token") else ""
    if not text.lstrip().startswith(tokenizer.bos_token):
        _change(tokenizer, lambda template: _WITH_BOS + template)


def set_defaults(tokenizer: Any, options: Mapping[str, Any]) -> None:
    """Write the options into the template as defaults, so that it prompts as training did."""
    for name in options:
        if not reads(tokenizer, name):
            raise UsageError(
                f"--template-option {name}: the chat template has no such variable. Check its "
                "spelling, or leave it out."
            )
    lines = (f"{{% set {k} = {k} if {k} is defined else {v!r} %}}\n" for k, v in options.items())
    defaults = "".join(lines)
    _change(tokenizer, lambda template: defaults + template)


def _change(tokenizer: Any, change: Callable[[str], str]) -> None:
    if isinstance(found := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: change(template) for name, template in found.items()}
    elif found:
        tokenizer.chat_template = change(found)
