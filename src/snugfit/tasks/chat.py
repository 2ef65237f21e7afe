"""A conversation with a language model, which remembers what was said."""

import sys
from collections.abc import Generator
from itertools import count

from snugfit.data.conversations import Conversation, Message, answer_of
from snugfit.data.predict_inputs import Prompt, checked_prompt, with_system
from snugfit.device_and_budget import Say
from snugfit.errors import UsageError
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import loading, model_files
from snugfit.models.generation.sampling import DecoderSize, Request, generate
from snugfit.options.inference import CHAT_LENGTH, ConversationOptions
from snugfit.options.model_and_data import fitted_length
from snugfit.sizes import counted
from snugfit.tasks.language_base import (
    Answer,
    LanguageModelling,
    chat_and_tokenizer,
    sampling_for,
    stops_of,
)


class Chat:
    """Call it with a message to get the answer, or `stream` that.

    It is planned once for its longest conversation, so the budget holds however long it goes on.
    Beyond that length, the oldest turns are left out.
    """

    def __init__(
        self, task: LanguageModelling, model: LoadedModel, options: ConversationOptions, say: Say
    ) -> None:
        longest = model_files.longest_input(model.config)
        usual = min(CHAT_LENGTH, longest or sys.maxsize)
        self._length = fitted_length(options.max_length or usual, longest, model.name)
        self._sampling, seed = sampling_for(options, say)
        template, self._tokenizer = chat_and_tokenizer(model, options)
        self._encode = task.prompt_encoder(model, template, self._tokenizer, None)
        self._opened = model.open(task, highest_id=0)
        self._stops = stops_of(model, self._opened, self._tokenizer)
        self._options, self._say, self._seeds = options, say, count(seed)
        self._continues, self._turns = task.continues_prompt, list[Message]()
        tokens = self._length if self._continues else options.max_new_tokens
        size = DecoderSize(1, self._length, tokens)
        self._decoder = task.planned_decoder(
            model, self._opened, self._tokenizer, size, "--max-length"
        )
        self.remark = ""
        """What there is to say of the last answer, such as that it was cut short."""

    @property
    def messages(self) -> list[dict[str, str]]:
        """The turns that it remembers, in the layout that `train` reads."""
        return [{"role": turn.role, "content": turn.text} for turn in self._turns]

    def clear(self) -> None:
        """Forgets the conversation."""
        self._turns = []

    def __call__(self, message: str) -> str:
        return "".join(self.stream(message))

    def stream(self, message: str) -> Generator[str, None, None]:
        """Yields the answer as it is written. One that is broken off is remembered so far."""
        asked = checked_prompt("The message", message).talk.messages[0]
        ids, most = self._fitted(asked), self._options.max_new_tokens
        loading.require_known_ids(self._opened, max(ids), self._options.model)
        room = min(most, self._length - len(ids) * self._continues)
        request, seed = Request(ids, room), next(self._seeds)
        tokens = next(generate(self._decoder, [request], self._stops, self._sampling, seed))
        limit = "--max-new-tokens" if room == most else "--max-length"
        answer = Answer(message, self._tokenizer, ids * self._continues, tokens, room, limit)
        pieces = []
        try:
            for piece in answer.pieces():
                pieces.append(piece)
                yield piece
        finally:
            self.remark = answer.remark()
            if text := "".join(pieces).strip():
                self._turns += [asked, answer_of(text)]

    def _fitted(self, asked: Message) -> list[int]:
        """The prompt's tokens. Leaving a turn out spoils the cache, so several go at once."""
        answer_room = min(self._options.max_new_tokens, self._length // 2) * self._continues
        most, first = self._length - answer_room, 0
        while (
            len(ids := self._ids_of([*self._turns[first:], asked])) > most and self._turns[first:]
        ):
            most, first = (self._length - answer_room) // 2, first + 2
        if len(ids) >= self._length:
            raise UsageError(
                f"The message has {len(ids):,} tokens, and a conversation may have "
                f"{self._length:,}. Shorten it, or raise --max-length."
            )
        if first:
            self._say(f"[Forgot the first {counted(first // 2, 'turn')}, to fit --max-length.]")
            del self._turns[:first]
        return ids

    def _ids_of(self, messages: list[Message]) -> list[int]:
        prompt = Prompt("The message", Conversation(tuple(messages)))
        return self._encode(with_system(prompt, self._options.system))
