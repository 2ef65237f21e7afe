"""Finds the token with which a model ends its turn, so that labels go up to it and no further."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from snugfit.data.chat import template_probing as trials
from snugfit.data.chat.template_probing import TemplateProbe
from snugfit.data.chat.templates import RenderError
from snugfit.data.chat.turn_splitting import written_turn
from snugfit.data.conversations import Conversation, Message
from snugfit.errors import UsageError


@dataclass(frozen=True)
class Ending:
    """The template writes a `surplus` after the token `stop`, or lacks it, as the `addition`."""

    stop: int
    surplus: str = ""
    addition: str = ""
    is_written: bool = True

    def ended(self, target: str) -> str:
        if self.surplus and not target.endswith(self.surplus):
            target = target.rstrip()
        return target.removesuffix(self.surplus).removesuffix(self.addition) + self.addition


def ending_of_text(dialect: TemplateProbe, stops: Set[int]) -> Ending:
    """`stops` are those at which the model's generation ends already."""
    return _ending(dialect, trials.ANSWERED, trials.ANSWER, trials.ASKED, stops, True)


def ending_of_calls(dialect: TemplateProbe, stops: Set[int], usual: Ending) -> Ending:
    """A token that only closes one call is no stop, for another call may follow it."""
    parts, stops = (trials.CALLED, trials.ARGUMENT, trials.RETURNED), stops | {usual.stop}
    ending = _ending(dialect, *parts, stops, usual.is_written)
    if ending.stop not in stops and _closes_each_call(dialect, ending.stop):
        return _ending(dialect, *parts, stops, has_marks=False)
    return ending


def _closes_each_call(dialect: TemplateProbe, token: int) -> bool:
    with suppress(RenderError):
        twice = replace(trials.CALLED, calls=trials.CALLED.calls * 2)
        written = written_turn(dialect, Conversation((trials.ASKED, twice))).target
        return written.count(dialect.tokenizer.convert_ids_to_tokens(token)) > 1
    return False


def _ending(
    dialect: TemplateProbe,
    turn: Message,
    word: str,
    follower: Message,
    stops: Set[int],
    has_marks: bool,
) -> Ending:
    tokenizer, talk = dialect.tokenizer, Conversation((trials.ASKED, turn))
    written = following = ""
    with suppress(RenderError):
        written = written_turn(dialect, talk).target.rpartition(word)[2]
        later = dialect.render(talk.with_messages([*talk.messages, follower]), True)
        following = later.rpartition(word)[2].removeprefix(written)
    marks = _marks_in(written, tokenizer, stops)
    for token, end in marks:
        if token in stops:
            return Ending(token, written[end:])
    # Some have no mark for a turn's end, and the model stops at the next role's.
    for token, end in _marks_in(following, tokenizer, stops)[:1]:
        is_next = following[:end].strip() == tokenizer.convert_ids_to_tokens(token)
        if token in stops and is_next and not (marks and has_marks):
            return Ending(token, addition=following[:end], is_written=False)
    own = written.removesuffix(_request(dialect)).rstrip()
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
    """Its tokens that are no ordinary text, each with where it ends."""
    added, found, start = tokenizer.added_tokens_decoder.keys() | stops, [], 0
    for token in tokenizer(text, add_special_tokens=False)["input_ids"]:
        name = tokenizer.convert_ids_to_tokens(token) if token in added else ""
        if name.strip() and (position := text.find(name, start)) >= 0:
            found.append((token, start := position + len(name)))
    return found


def _request(dialect: TemplateProbe) -> str:
    """What a template that always asks for another turn has after every conversation."""
    with suppress(RenderError):
        talk = Conversation((trials.ASKED, trials.ANSWERED))
        if (text := dialect.render(talk, False)) == dialect.render(talk, True):
            between, _, after = text.rpartition(trials.QUESTION)[2].partition(trials.ANSWER)
            # Both end a turn and then ask, and the request begins at the second tag.
            second = between.find("<", between.find(">"))
            return between[second:] if second > 0 and after.endswith(between[second:]) else ""
    return ""
