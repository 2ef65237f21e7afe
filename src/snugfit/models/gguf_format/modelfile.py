"""Writes Ollama's `Modelfile`, with the chat template as a Go template."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jinja2

_MARK = "@snugfit@"


def modelfile(sources: Sequence[str], tokenizer: Any, stops: Sequence[int], adds_bos: bool) -> str:
    """`sources` are its first lines. With no template of its own, Ollama uses the GGUF file's."""
    lines = list(sources)
    with suppress(jinja2.TemplateError, ValueError):
        lines.append(f'TEMPLATE """{_template(tokenizer, adds_bos)}"""')
    words = tokenizer.convert_ids_to_tokens(list(stops))
    lines += [f'PARAMETER stop "{word}"' for word in words if re.fullmatch(r'[^"\s]+', word or "")]
    return "".join(f"{line}\n" for line in lines)


def _template(tokenizer: Any, adds_bos: bool) -> str:
    """Renders short conversations, and keeps what comes between their messages."""

    def around(*roles: str) -> list[str]:
        talk = [{"role": role, "content": _MARK} for role in roles]
        text = tokenizer.apply_chat_template(talk, tokenize=False, add_generation_prompt=True)
        text = text.removeprefix(tokenizer.bos_token) if adds_bos else text
        return [*map(_literal, text.split(_MARK))]

    opening, to_answer, to_question, prompting = around("user", "assistant", "user")
    with suppress(jinja2.TemplateError, ValueError):
        before, after, _ = around("system", "user")
        with_system = "{{ if .System }}" + before + "{{ .System }}" + after
        opening = with_system + "{{ else }}" + opening + "{{ end }}"
    parts = (
        opening,
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}',
        *(prompting, "{{ else }}", to_answer, "{{ end }}"),
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}',
        *(to_question, "{{ end }}{{ end }}{{ end }}"),
    )
    return "".join(parts)


def _literal(text: str) -> str:
    """A Go string with no quotation mark inside, so that no text can end the template."""
    pieces = (json.dumps(piece, ensure_ascii=False)[1:-1] for piece in text.split('"'))
    return '{{ "' + r"\x22".join(pieces) + '" }}'
