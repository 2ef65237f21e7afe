"""Holds the chat template and its options, as the user, the model or a saved run gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.data.chat import templates
from snugfit.data.chat.formatter import ChatFormatter
from snugfit.errors import UsageError


@dataclass(frozen=True)
class ChatOptions:
    """A `template` replaces the tokenizer's own. `stops` are the model's stop tokens.

    `is_saved` means that the tokenizer's template was saved by a run, and so needs no repair.
    """

    template: str | Mapping[str, str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    omitted: frozenset[str] = frozenset()
    stops: frozenset[int] = frozenset()
    is_saved: bool = False

    def installed_in(self, tokenizer: Any) -> Any:
        if self.template:
            tokenizer.chat_template = self.template
        if self.options:
            templates.set_defaults(tokenizer, self.options)
        if tokenizer.chat_template and (self.template or not self.is_saved):
            templates.ensure_bos(tokenizer)
        return tokenizer

    def writer(self, tokenizer: Any) -> ChatFormatter | None:
        """Return None if the tokenizer has no template."""
        if not tokenizer.chat_template:
            return None
        return ChatFormatter(tokenizer, self.stops, self.options, self.omitted)


def give_standard_template(tokenizer: Any) -> None:
    if tokenizer.eos_token is None:
        raise UsageError(
            "The model has no chat template, and no end-of-text token for a standard one to end "
            "its answers with. Give a template with --chat-template."
        )
    ChatOptions(templates.standard_template()).installed_in(tokenizer)
