"""Splits a conversation into the context that the model is given and the target it generates.

The context is the template's text with its generation prompt. The target is the turn as the
template writes it when it is the last, since many templates drop the reasoning of earlier turns.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from snugfit.data.chat.template_probing import ANSWER, ANSWERED, THINK_TAGS, TemplateProbe
from snugfit.data.chat.templates import RenderError
from snugfit.data.conversations import Conversation, Message
from snugfit.data.rows import UnusableRow

_MARK, _BOUNDARY = "Zq8", "Zq9"
_PIECES = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_ANOTHER = "Give --chat-template one that has a place for that, such as 'standard'"


class Turn(NamedTuple):
    context: str
    target: str


def written_turn(probe: TemplateProbe, talk: Conversation) -> Turn:
    """Split at the last message. The target includes whatever the template writes after it."""
    *earlier, answer = talk.messages
    context, whole = _both(probe, talk)
    if whole.startswith(context):
        return Turn(context, whole[len(context) :])
    # The template rewrites an earlier turn, or prompts with more than it writes. So the texts are
    # compared from the end of the message before.
    marked = [replace(message, content=message.content + _BOUNDARY) for message in earlier[-1:]]
    texts = _both(probe, talk.with_messages([*earlier[:-1], *marked, answer]))
    asked, written = (_PIECES.findall(text.rpartition(_BOUNDARY)[2]) for text in texts)
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(asked, written, strict=False))
    return Turn(context, "".join(written[len([*shared]) :]))


def _both(probe: TemplateProbe, talk: Conversation) -> tuple[str, str]:
    """Render the prompt for the last message, and the conversation with that message."""
    form, earlier = probe.form_for(talk), talk.messages[:-1]
    whole = probe.render(talk, False, form)
    if earlier:
        return probe.render(talk.with_messages(earlier), True, form), whole
    # transformers renders no empty conversation, so this is what comes before a bare answer.
    return probe.render(talk.with_messages([ANSWERED]), False, form).partition(ANSWER)[0], whole


def require_all_kept(probe: TemplateProbe, talk: Conversation, turn: Turn, first: int) -> None:
    """Refuse a row if the template drops its tools, or a call or non-answer from `first` on."""
    for what, altered in _doubtful_parts(talk, turn, first):
        if not any(_MARK in text for text in written_turn(probe, altered)):
            remedy = _ANOTHER if altered.tools == talk.tools else f"{_ANOTHER}, or add --omit tools"
            raise UnusableRow(f"the model's chat template leaves out {what}. {remedy}.")


def _doubtful_parts(
    talk: Conversation, turn: Turn, first: int
) -> Iterator[tuple[str, Conversation]]:
    """Yield each part that may be lost or just escaped, and a conversation that marks it."""
    messages = talk.messages

    def changed(number: int, **changes: Any) -> Conversation:
        altered = replace(messages[number], **changes)
        return talk.with_messages([*messages[:number], altered, *messages[number + 1 :]])

    for number, message in enumerate(messages[first:], start=first):
        if message.role != "assistant" and not holds(turn.context, message.content):
            yield f"a {message.role} message", changed(number, content=_MARK)
        for index, call in enumerate(calls := message.calls):
            renamed = (*calls[:index], replace(call, name=_MARK), *calls[index + 1 :])
            yield "a tool call", changed(number, calls=renamed)
    # The tools come last, because --omit tools is no remedy if a call is lost too.
    if talk.tools and not first:
        function = talk.tools[0].get("function")
        marked = {**function, "name": _MARK} if isinstance(function, dict) else {"name": _MARK}
        yield "its tools", replace(talk, tools=({**talk.tools[0], "function": marked},))


def with_text(probe: TemplateProbe, talk: Conversation, turn: Turn) -> Turn:
    """Restore an answer's text, which some templates drop if the answer also has tool calls.

    The text then comes before the calls: as reasoning, if the template has a place for that.
    """
    *earlier, answer = talk.messages
    if holds(turn.target, answer.content):
        return turn
    altered = replace(answer, content=_MARK + answer.content + _MARK)
    if written_turn(probe, talk.with_messages([*earlier, altered])).target.count(_MARK) == 2:
        return turn
    if not answer.calls:
        raise UnusableRow(f"the model's chat template leaves out some of an answer. {_ANOTHER}.")
    both = "\n\n".join(filter(None, (answer.reasoning, answer.content.strip())))
    as_reasoning = replace(answer, content="", reasoning=both, inline="")
    found = written_turn(probe, talk.with_messages([*earlier, as_reasoning]))
    is_kept = probe.reasoning_tags and holds(found.target, both)
    if is_kept and not shuts_out_reasoning(probe, turn):
        return Turn(turn.context, found.target)
    return Turn(turn.context, f"{answer.content.strip()}\n{turn.target}")


def shuts_out_reasoning(probe: TemplateProbe, turn: Turn) -> bool:
    """Whether the generation prompt has already closed the reasoning block."""
    return turn.context.rstrip().endswith((probe.reasoning_tags or THINK_TAGS)[1].strip())


def shows_reasoning(probe: TemplateProbe, talk: Conversation, turn: Turn) -> bool:
    *earlier, answer = talk.messages
    if not holds(turn.target, answer.reasoning):
        return False
    if answer.reasoning.strip() not in answer.content:
        return True
    altered = replace(answer, reasoning=_MARK, inline="")
    return _MARK in written_turn(probe, talk.with_messages([*earlier, altered])).target


def with_reasoning(probe: TemplateProbe, answer: Message, turn: Turn) -> Turn:
    """Add reasoning that the template drops, between the template's own tags."""
    opening, closing = probe.reasoning_tags or THINK_TAGS
    # The reasoning replaces any empty block.
    empty = rf"\s*({re.escape(opening.strip())})?\s*{re.escape(closing.strip())}\s*"
    target = turn.target[found.end() :] if (found := re.match(empty, turn.target)) else turn.target
    opening = "" if _is_open(opening, turn) else opening
    return Turn(turn.context, f"{opening}{answer.reasoning.strip()}{closing}{target}")


def with_block_closed(probe: TemplateProbe, turn: Turn) -> Turn:
    """If the generation prompt opens a reasoning block, the target must close it, even if empty."""
    opening, closing = probe.reasoning_tags or THINK_TAGS
    if not _is_open(opening, turn) or closing.strip() in turn.target:
        return turn
    return Turn(turn.context, closing + turn.target)


def _is_open(opening: str, turn: Turn) -> bool:
    return turn.context.rstrip().endswith(opening.strip())


def holds(whole: str, part: str) -> bool:
    """Whether `whole` contains `part`, ignoring the white space that templates trim and add."""
    return part.strip() in whole or "".join(part.split()) in "".join(whole.split())


def refusal(error: RenderError) -> UnusableRow:
    return UnusableRow(
        f"the model's chat template refuses it: {error}. Change the row to suit, or give another "
        "template with --chat-template, such as 'standard'."
    )
