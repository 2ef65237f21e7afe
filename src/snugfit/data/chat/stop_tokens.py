"""Finds the token with which a model ends its turn, so that labels go up to it and no further."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from snugfit.data.chat import template_probing as probing
from snugfit.data.chat.template_probing import TemplateProbe
from snugfit.data.chat.templates import RenderError
from snugfit.data.chat.turn_splitting import written_turn
from snugfit.data.conversations import Conversation, Message
from snugfit.errors import UsageError


@dataclass(frozen=True)
class Ending:
    """How a turn ends: the stop token, any `surplus` to cut after it, any `addition` it lacks."""

    stop: int
    surplus: str = ""
    addition: str = ""
    is_written: bool = True

    def ended(self, target: str) -> str:
        if self.surplus and not target.endswith(self.surplus):
            target = target.rstrip()
        return target.removesuffix(self.surplus).removesuffix(self.addition) + self.addition


def ending_of_text(probe: TemplateProbe, stops: Set[int]) -> Ending:
    """`stops` are the model's existing stop tokens."""
    return _ending(probe, probing.ANSWERED, probing.ANSWER, probing.ASKED, stops, has_marks=True)


def ending_of_calls(probe: TemplateProbe, stops: Set[int], usual: Ending) -> Ending:
    """A token that only closes one call is not a stop token, since another call may follow."""
    stops = stops | {usual.stop}
    find = partial(_ending, probe, probing.CALLED, probing.ARGUMENT, probing.RETURNED, stops)
    ending = find(has_marks=usual.is_written)
    if ending.stop not in stops and _closes_each_call(probe, ending.stop):
        return find(has_marks=False)
    return ending


def _closes_each_call(probe: TemplateProbe, token: int) -> bool:
    with suppress(RenderError):
        twice = replace(probing.CALLED, calls=probing.CALLED.calls * 2)
        written = written_turn(probe, Conversation((probing.ASKED, twice))).target
        return written.count(probe.tokenizer.convert_ids_to_tokens(token)) > 1
    return False


def _ending(
    probe: TemplateProbe,
    turn: Message,
    word: str,
    follower: Message,
    stops: Set[int],
    has_marks: bool,
) -> Ending:
    tokenizer, talk = probe.tokenizer, Conversation((probing.ASKED, turn))
    written = following = ""
    with suppress(RenderError):
        written = written_turn(probe, talk).target.rpartition(word)[2]
        later = probe.render(talk.with_messages([*talk.messages, follower]), True)
        following = later.rpartition(word)[2].removeprefix(written)
    marks = _marks_in(written, tokenizer, stops)
    for token, end in marks:
        if token in stops:
            return Ending(token, written[end:])
    # Some templates have no end-of-turn token, and the model stops at the next role's token.
    for token, end in _marks_in(following, tokenizer, stops)[:1]:
        is_next = following[:end].strip() == tokenizer.convert_ids_to_tokens(token)
        if token in stops and is_next and not (marks and has_marks):
            return Ending(token, addition=following[:end], is_written=False)
    own = written.removesuffix(_generation_prompt(probe)).rstrip()
    for token, end in marks if has_marks else ():
        if end == len(own):
            return Ending(token, written[end:])
    if tokenizer.eos_token_id is None:
        raise UsageError(
            "The chat template marks no answer's end, and the tokenizer has no end-of-text token, "
            "so the model could not learn to stop. Give another template with --chat-template."
        )
    return Ending(tokenizer.eos_token_id, written[len(own) :], tokenizer.eos_token, False)


def _marks_in(text: str, tokenizer: Any, stops: Set[int]) -> list[tuple[int, int]]:
    """Return the text's added tokens and stop tokens, each with the offset at which it ends."""
    added, found, start = tokenizer.added_tokens_decoder.keys() | stops, [], 0
    for token in tokenizer(text, add_special_tokens=False)["input_ids"]:
        name = tokenizer.convert_ids_to_tokens(token) if token in added else ""
        if name.strip() and (position := text.find(name, start)) >= 0:
            found.append((token, start := position + len(name)))
    return found


def _generation_prompt(probe: TemplateProbe) -> str:
    """Return the generation prompt of a template that writes one after every conversation."""
    with suppress(RenderError):
        talk = Conversation((probing.ASKED, probing.ANSWERED))
        if (text := probe.render(talk, False)) == probe.render(talk, True):
            between, _, after = text.rpartition(probing.QUESTION)[2].partition(probing.ANSWER)
            # Both texts end a turn and then prompt for one. The prompt begins at the second tag.
            second = between.find("<", between.find(">"))
            return between[second:] if second > 0 and after.endswith(between[second:]) else ""
    return ""
