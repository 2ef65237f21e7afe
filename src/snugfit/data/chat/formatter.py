"""Formats a conversation in the same way for training as for generation."""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

from snugfit.data.chat import stop_tokens, turn_splitting
from snugfit.data.chat.stop_tokens import Ending
from snugfit.data.chat.template_probing import TemplateProbe
from snugfit.data.chat.templates import RenderError
from snugfit.data.chat.turn_splitting import Turn
from snugfit.data.conversations import Conversation
from snugfit.data.rows import UnusableRow

_MOVED = "a system prompt joined to another message, for the template has no place for it"
_TEXT = "an answer's text put before its calls, for the template leaves it out"
_REASONING = "reasoning put before the answer in tags, for the template leaves it out"
_UNANSWERED = "the turns after the last answer were left out, since nothing is learned from them"
_NAMELESS = "the template has no place for a message's 'name', so that was left out"
_HOLDS_STOP = "an answer holds {}, at which the model will stop before the rest"
_SWITCHED = "the template asked for reasoning, as with --template-option {}=true"


class ChatFormatter:
    """Applies the tokenizer's chat template. `stops` are the model's existing stop tokens.

    The user's `options` are never overruled, and the parts named in `omitted` are left out.
    `changes` counts the rows that had to be altered, by the kind of alteration.
    """

    def __init__(
        self,
        tokenizer: Any,
        stops: Set[int] = frozenset(),
        options: Mapping[str, Any] | None = None,
        omitted: Set[str] = frozenset(),
    ) -> None:
        self.changes, self.taught_stops = Counter[str](), set[int]()
        self._probe = TemplateProbe(tokenizer)
        self._options, self._omitted = options or {}, omitted
        self._stops = {*stops, tokenizer.eos_token_id} - {None}
        self._switched_rows = self._rows = 0

    @property
    def usual_options(self) -> Mapping[str, Any]:
        """The template options that most rows needed, and so the trained model's prompts do."""
        return self._probe.thinking_switch if 2 * self._switched_rows > self._rows else {}

    def question(self, talk: Conversation) -> str:
        try:
            return self._probe.render(self._probe.with_instructions_kept(talk), asking=True)
        except RenderError as error:
            raise turn_splitting.refusal(error) from None

    def answers(self, given: Conversation) -> Iterator[Turn]:
        """Yield a turn for each learned answer. Each target ends with a stop token."""
        self._rows += 1
        changes = set[str]()
        try:
            talk = self._prepared(given, changes)
            unchecked = 0
            for number, message in enumerate(talk.messages):
                if message.is_answer:
                    through = talk.with_messages(talk.messages[: number + 1])
                    yield self._answer(through, unchecked, changes)
                    unchecked = number + 1
            if 0 < unchecked < len(talk.messages):
                changes.add(_UNANSWERED)
        except RenderError as error:
            raise turn_splitting.refusal(error) from None
        finally:
            self.changes.update(changes)

    def _prepared(self, talk: Conversation, changes: set[str]) -> Conversation:
        if "tools" in self._omitted:
            talk = replace(talk, tools=())
        if "reasoning" in self._omitted:
            talk = talk.with_messages([replace(m, reasoning="", inline="") for m in talk.messages])
        count, talk = len(talk.messages), self._probe.with_instructions_kept(talk)
        if len(talk.messages) != count:
            changes.add(_MOVED)
        if switch := self._needed_switch(talk):
            self._switched_rows += 1
            changes.add(_SWITCHED.format(*switch))
            return replace(talk, options={**talk.options, **switch})
        return talk

    def _needed_switch(self, talk: Conversation) -> Mapping[str, Any]:
        """Return the option that turns reasoning on, if this conversation needs it."""
        messages, probe = talk.messages, self._probe
        first = next((n for n, m in enumerate(messages) if m.is_answer and m.reasoning), None)
        if first is None or not probe.thinking_switch:
            return {}
        if not probe.thinking_switch.keys().isdisjoint({*self._options, *talk.options}):
            return {}
        through = talk.with_messages(messages[: first + 1])
        turn = turn_splitting.written_turn(probe, through)
        is_shown = turn_splitting.shows_reasoning(probe, through, turn)
        if is_shown and not turn_splitting.shuts_out_reasoning(probe, turn):
            return {}
        return probe.thinking_switch

    def _answer(self, talk: Conversation, unchecked: int, changes: set[str]) -> Turn:
        probe, answer = self._probe, talk.messages[-1]
        written = turn_splitting.written_turn(probe, talk)
        turn_splitting.require_all_kept(probe, talk, written, unchecked)
        if (turn := turn_splitting.with_text(probe, talk, written)) != written:
            changes.add(_TEXT)
        if answer.reasoning and turn_splitting.shuts_out_reasoning(probe, turn):
            raise UnusableRow(
                "it has reasoning, and the chat template asks for an answer with none. Switch that "
                "on with --template-option, or add --omit reasoning."
            )
        if answer.reasoning and not turn_splitting.shows_reasoning(probe, talk, written):
            turn = turn_splitting.with_reasoning(probe, answer, turn)
            changes.add(_REASONING)
        ending = self._ending_of_calls if answer.calls else self._ending_of_text
        self.taught_stops.add(ending.stop)
        if (stop := probe.tokenizer.convert_ids_to_tokens(ending.stop)) in answer.content:
            changes.add(_HOLDS_STOP.format(stop))
        names = (m.extras.get("name") for m in talk.messages[unchecked:] if m.role != "tool")
        if any(name and str(name) not in turn.context + turn.target for name in names):
            changes.add(_NAMELESS)
        closed = turn_splitting.with_block_closed(probe, turn)
        return Turn(turn.context, ending.ended(closed.target))

    @cached_property
    def _ending_of_text(self) -> Ending:
        return stop_tokens.ending_of_text(self._probe, self._stops)

    @cached_property
    def _ending_of_calls(self) -> Ending:
        return stop_tokens.ending_of_calls(self._probe, self._stops, self._ending_of_text)
