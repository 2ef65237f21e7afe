"""Tokenizes one row, and marks the tokens that the loss is taken on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from snugfit.data.chat.formatter import ChatFormatter
from snugfit.data.chat.turn_splitting import Turn
from snugfit.data.conversations import Conversation
from snugfit.data.rows import UnusableRow

_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS_PER_TOKEN = 16, 64


class TokenizedExample(NamedTuple):
    """An example that is longer than the limit may lack its end."""

    ids: list[int]
    labelled: list[bool]


def cut_for(text: str, max_length: int) -> str:
    """Cut a long text before tokenizing it, which takes a hundred times the text's memory."""
    return text[: max_length * _MOST_CHARACTERS_PER_TOKEN]


class RowEncoder:
    """With no `writer`, a prompt and its answer are joined by a line break.

    `unknown` counts the stretches of learned text that the tokenizer has no token for.
    """

    def __init__(
        self, tokenizer: Any, max_length: int, writer: ChatFormatter | None = None
    ) -> None:
        self.tokenizer, self.max_length, self.writer = tokenizer, max_length, writer
        self.unknown = Counter[str]()

    @cached_property
    def leading(self) -> list[int]:
        """The tokens that the tokenizer puts before each text, such as a BOS."""
        whole, (first, *_) = self.tokenizer("a")["input_ids"], self.ids_of("a")
        return list(takewhile(lambda token: token != first, whole)) if first in whole else []

    def ids_of(self, text: str) -> list[int]:
        """Tokenize little more than is needed: tokenizing takes a hundred times a text's memory."""
        characters = self.max_length * _CHARACTERS_PER_TOKEN
        while True:
            found = self.tokenizer(text[:characters], add_special_tokens=False, verbose=False)
            if characters >= len(text) or len(found["input_ids"]) > 2 * self.max_length:
                return list(found["input_ids"])
            characters *= 2

    def without_leading(self, ids: list[int]) -> list[int]:
        """Strip the `leading` tokens, which a chat template may have written already."""
        while self.leading and ids[: len(self.leading)] == self.leading:
            ids = ids[len(self.leading) :]
        return ids

    def started(self, ids: list[int]) -> list[int]:
        return [*self.leading, *self.without_leading(ids)]

    def examples(self, content: str | Conversation) -> Iterator[TokenizedExample]:
        if isinstance(content, str):
            return self._of_document(content)
        if self.writer:
            return self.of_turns(self.writer.answers(content))
        return self._of_pair(content)

    def note_unknown(self, text: str, ids: Iterable[int]) -> None:
        unknown = self.tokenizer.unk_token_id
        if unknown in (None, self.tokenizer.eos_token_id) or unknown not in ids:
            return
        text = cut_for(text, self.max_length)
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        spans = zip(found["input_ids"], found.get("offset_mapping", ()), strict=False)
        lost = (text[start:end].strip() for token, (start, end) in spans if token == unknown)
        self.unknown.update(part for part in lost if part not in ("", self.tokenizer.unk_token))

    def _of_document(self, text: str) -> Iterator[TokenizedExample]:
        if text.strip():
            ids = self._ended(self.without_leading(self.ids_of(text)))
            self.note_unknown(text, ids)
            labelled = [False] * len(self.leading) + [True] * len(ids)
            yield TokenizedExample([*self.leading, *ids], labelled)

    def _of_pair(self, talk: Conversation) -> Iterator[TokenizedExample]:
        *asked, answer = talk.messages
        if talk.tools or answer.calls or any(message.role == "assistant" for message in asked):
            raise UnusableRow(
                "it is a conversation, and the model has no chat template. Add --chat-template "
                "standard."
            )
        if answer.is_answer:
            turn = Turn("".join(f"{message.content}\n" for message in asked), answer.text)
            context, target = self._encoded(turn)
            context, target = self.started(context), self._ended(target)
            yield TokenizedExample(context + target, [False] * len(context) + [True] * len(target))

    def of_turns(self, turns: Iterable[Turn]) -> Iterator[TokenizedExample]:
        """An example goes on for as long as each turn's context begins with its tokens."""
        ids, labelled = list[int](), list[bool]()
        for turn in turns:
            context, target = self._encoded(turn)
            if context[: len(ids)] != ids:
                yield TokenizedExample(ids, labelled)
                labelled = []
            labelled += [False] * (len(context) - len(labelled)) + [True] * len(target)
            ids = context + target
            if len(context) >= self.max_length:
                break
        if ids:
            yield TokenizedExample(ids, labelled)

    def _encoded(self, turn: Turn) -> tuple[list[int], list[int]]:
        """Return the context's tokens, as generation will have them, and the target's."""
        context, whole = self.ids_of(turn.context), self.ids_of(turn.context + turn.target)
        if whole[: len(context)] != context and len(context) < self.max_length:
            context, whole = self._kept_apart(turn, context, whole)
        self.note_unknown(turn.target, target := whole[len(context) :])
        bos = [self.tokenizer.bos_token_id]
        while context[:2] == bos * 2:
            context = context[1:]
        return context, target

    def _kept_apart(
        self, turn: Turn, context: list[int], whole: list[int]
    ) -> tuple[list[int], list[int]]:
        """Split a token that spans context and target. Some tokenizers add a leading space."""
        spelled = self.tokenizer.decode(whole)
        for anchor in ("", "\n", "."):
            before, found = self.ids_of(anchor), self.ids_of(anchor + turn.target)
            apart = context + found[len(before) :]
            text = self.tokenizer.decode(apart)
            compared = self.max_length if len(apart) > self.max_length else None
            if text[:compared] == spelled[:compared]:
                return context, apart
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(context, whole, strict=False))
        return context[: len([*shared])], whole

    def _ended(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]
