"""Divides an answer's conversation into what the model is given and what it must generate.

The context is what the template gives when asking for the turn. The target is the turn as the
template writes it when it is the last, since many write earlier turns without their reasoning.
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


def written_turn(dialect: TemplateProbe, talk: Conversation) -> Turn:
    """Of the conversation's last message, with whatever the template writes after it."""
    *earlier, answer = talk.messages
    context, whole = _both(dialect, talk)
    if whole.startswith(context):
        return Turn(context, whole[len(context) :])
    # The template rewrites an earlier turn, or asks with more than it writes. So the two are
    # compared from the end of the message before.
    marked = [replace(message, content=message.content + _BOUNDARY) for message in earlier[-1:]]
    texts = _both(dialect, talk.with_messages([*earlier[:-1], *marked, answer]))
    asked, written = (_PIECES.findall(text.rpartition(_BOUNDARY)[2]) for text in texts)
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(asked, written, strict=False))
    return Turn(context, "".join(written[len([*shared]) :]))


def _both(dialect: TemplateProbe, talk: Conversation) -> tuple[str, str]:
    """Asking for the last message, and with it."""
    form, earlier = dialect.form_for(talk), talk.messages[:-1]
    whole = dialect.render(talk, False, form)
    if earlier:
        return dialect.render(talk.with_messages(earlier), True, form), whole
    # transformers renders no empty conversation, so this is what comes before a bare answer.
    return dialect.render(talk.with_messages([ANSWERED]), False, form).partition(ANSWER)[0], whole


def require_all_kept(dialect: TemplateProbe, talk: Conversation, turn: Turn, first: int) -> None:
    """The tools, and from message number `first` on, each call and all that is no answer."""
    for what, altered in _doubtful_parts(talk, turn, first):
        if not any(_MARK in text for text in written_turn(dialect, altered)):
            remedy = _ANOTHER + ", or add --omit tools" * (altered.tools != talk.tools)
            raise UnusableRow(f"the model's chat template leaves out {what}. {remedy}.")


def _doubtful_parts(
    talk: Conversation, turn: Turn, first: int
) -> Iterator[tuple[str, Conversation]]:
    """Each with the conversation in which it is marked. A template may escape what it keeps."""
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
    # Last, because --omit tools is no remedy if a call is lost too.
    if talk.tools and not first:
        function = talk.tools[0].get("function")
        marked = {**function, "name": _MARK} if isinstance(function, dict) else {"name": _MARK}
        yield "its tools", replace(talk, tools=({**talk.tools[0], "function": marked},))


def with_text(dialect: TemplateProbe, talk: Conversation, turn: Turn) -> Turn:
    """Some templates leave out what an answer says beside its calls.

    It then comes before them: as reasoning, if the template has a place for that.
    """
    *earlier, answer = talk.messages
    if holds(turn.target, answer.content):
        return turn
    altered = replace(answer, content=_MARK + answer.content + _MARK)
    if written_turn(dialect, talk.with_messages([*earlier, altered])).target.count(_MARK) == 2:
        return turn
    if not answer.calls:
        raise UnusableRow(f"the model's chat template leaves out some of an answer. {_ANOTHER}.")
    both = "\n\n".join(filter(None, (answer.reasoning, answer.content.strip())))
    as_reasoning = replace(answer, content="", reasoning=both, inline="")
    found = written_turn(dialect, talk.with_messages([*earlier, as_reasoning]))
    if (
        dialect.reasoning_tags
        and holds(found.target, both)
        and not shuts_out_reasoning(dialect, turn)
    ):
        return Turn(turn.context, found.target)
    return Turn(turn.context, f"{answer.content.strip()}\n{turn.target}")


def shuts_out_reasoning(dialect: TemplateProbe, turn: Turn) -> bool:
    """Whether the template's request has closed the block for it already."""
    return turn.context.rstrip().endswith((dialect.reasoning_tags or THINK_TAGS)[1].strip())


def shows_reasoning(dialect: TemplateProbe, talk: Conversation, turn: Turn) -> bool:
    *earlier, answer = talk.messages
    if not holds(turn.target, answer.reasoning):
        return False
    if answer.reasoning.strip() not in answer.content:
        return True
    altered = replace(answer, reasoning=_MARK, inline="")
    return _MARK in written_turn(dialect, talk.with_messages([*earlier, altered])).target


def with_reasoning(dialect: TemplateProbe, answer: Message, turn: Turn) -> Turn:
    """In the template's own tags, for reasoning that it leaves out."""
    opening, closing = dialect.reasoning_tags or THINK_TAGS
    # In place of an empty block.
    empty = rf"\s*({re.escape(opening.strip())})?\s*{re.escape(closing.strip())}\s*"
    target = turn.target[found.end() :] if (found := re.match(empty, turn.target)) else turn.target
    opening *= not _is_open(opening, turn)
    return Turn(turn.context, f"{opening}{answer.reasoning.strip()}{closing}{target}")


def with_block_closed(dialect: TemplateProbe, turn: Turn) -> Turn:
    """A request that opens a block of reasoning leaves the model to close it, even if empty."""
    opening, closing = dialect.reasoning_tags or THINK_TAGS
    if not _is_open(opening, turn) or closing.strip() in turn.target:
        return turn
    return Turn(turn.context, closing + turn.target)


def _is_open(opening: str, turn: Turn) -> bool:
    return turn.context.rstrip().endswith(opening.strip())


def holds(whole: str, part: str) -> bool:
    """But for white space, which templates trim and add."""
    return part.strip() in whole or "".join(part.split()) in "".join(whole.split())


def refusal(error: RenderError) -> UnusableRow:
    return UnusableRow(
        f"the model's chat template refuses it: {error}. Change the row to suit, or give another "
        "template with --chat-template, such as 'standard'."
    )
