"""Turns a data file into token ids, marking those that the loss is taken on."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from snugfit.data import files
from snugfit.data.layouts import Message, RowError, detect, read_row
from snugfit.errors import UsageError

Span = tuple[int, int]

_TEXT_CHUNK_CHARACTERS = 2**15
_LINES_NAMED = 3


@dataclass
class Examples:
    """All the examples end to end, at five bytes a token. `dropped_lines` had nothing to learn."""

    description: str = ""
    cut_count: int = 0
    dropped_lines: list[int] = field(default_factory=list)
    _ids: "array[int]" = field(default_factory=lambda: array("i"))
    _labelled: bytearray = field(default_factory=bytearray)
    _ends: "array[int]" = field(default_factory=lambda: array("q", [0]))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> tuple[list[int], list[bool]]:
        start, end = self._ends[index], self._ends[index + 1]
        return self._ids[start:end].tolist(), [bool(flag) for flag in self._labelled[start:end]]

    def add(self, ids: list[int], labelled: list[bool]) -> None:
        self._ids.extend(ids)
        self._labelled.extend(labelled)
        self._ends.append(len(self._ids))

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._ends).astype(np.int64)

    def summary(self, max_length: int) -> str:
        text = (
            f"{len(self):,} examples of {self.description}. {len(self._ids):,} tokens; "
            f"{self.cut_count:,} rows cut short at {max_length}."
        )
        if self.dropped_lines:
            named = ", ".join(map(str, self.dropped_lines[:_LINES_NAMED]))
            more = ", ..." if len(self.dropped_lines) > _LINES_NAMED else ""
            text += (
                f" {len(self.dropped_lines):,} rows dropped (line {named}{more}): they have no "
                f"answer or text within {max_length} tokens."
            )
        return text


def read_examples(
    path: Path,
    tokenizer: Any,
    max_length: int,
    prompt_field: str | None = None,
    answer_field: str | None = None,
) -> Examples:
    files.check_file(path)
    if files.is_jsonl(path):
        examples = _read_rows(path, tokenizer, max_length, prompt_field, answer_field)
    elif prompt_field or answer_field:
        raise UsageError(f"{path} is plain text, so it has no fields to name.")
    else:
        examples = _read_text(path, tokenizer, max_length)
    if not len(examples):
        raise UsageError(
            f"{path} has nothing to train on: no row has an answer or text within {max_length} "
            "tokens. Check the answers (in a conversation their role is 'assistant'), or raise "
            "--max-length."
        )
    return examples


def _read_text(path: Path, tokenizer: Any, max_length: int) -> Examples:
    examples = Examples(f"plain text in windows of {max_length}, with the loss on every token")
    waiting: list[int] = []
    for number, chunk in enumerate(_chunks(path)):
        waiting += tokenizer(chunk, add_special_tokens=not number, verbose=False)["input_ids"]
        while len(waiting) >= max_length:
            examples.add(waiting[:max_length], [True] * max_length)
            del waiting[:max_length]
    if len(waiting) > 1:
        examples.add(waiting, [True] * len(waiting))
    return examples


def _chunks(path: Path) -> Iterator[str]:
    """The text in pieces that end between words, for a tokenizer takes many times their size."""
    held = ""
    for _, line in files.lines(path):
        held += line
        while len(held) > _TEXT_CHUNK_CHARACTERS:
            head = held[:_TEXT_CHUNK_CHARACTERS]
            end = len(head[: head.rfind(" ") + 1].rstrip()) or len(head)
            yield held[:end]
            held = held[end:]
    yield held


def _read_rows(
    path: Path, tokenizer: Any, max_length: int, prompt_field: str | None, answer_field: str | None
) -> Examples:
    rows = files.records(path)
    number, first = next(rows)
    try:
        layout = detect(first, prompt_field, answer_field)
        templated = layout.kind != "text" and bool(tokenizer.chat_template)
        if layout.kind == "messages" and not templated:
            raise UsageError(
                f"{path} holds conversations, but this model has no chat template to write them "
                "with. Use an instruction-tuned model, or rows with a prompt and an answer."
            )
        how = ", by the chat template" if templated else ""
        scope = "every token" if layout.kind == "text" else "the answers alone"
        examples = Examples(f"{layout}{how}, with the loss on {scope}")
        for number, row in chain([(number, first)], rows):  # noqa: B020
            ids, labelled = _tokens(read_row(row, layout), tokenizer, templated)
            # The first token is never predicted.
            if any(labelled[1:max_length]):
                examples.add(ids[:max_length], labelled[:max_length])
                examples.cut_count += len(ids) > max_length
            else:
                examples.dropped_lines.append(number)
    except RowError as error:
        raise UsageError(f"{path}, line {number}: {error}") from None
    return examples


def _tokens(
    content: str | list[Message], tokenizer: Any, templated: bool
) -> tuple[list[int], list[bool]]:
    if isinstance(content, str):
        text, spans = content, [(0, len(content))] if content.strip() else []
    elif templated:
        text, spans = _by_template(content, tokenizer)
    else:
        prompt, answer = (message["content"] for message in content)
        text = f"{prompt}\n{answer}"
        spans = [(len(prompt) + 1, len(text))] if answer.strip() else []
    if not spans:
        return [], []
    encoded = tokenizer(
        text, add_special_tokens=not templated, return_offsets_mapping=True, verbose=False
    )
    if "offset_mapping" not in encoded:
        raise UsageError(
            "This model's tokenizer cannot say where tokens lie. Use a fast tokenizer."
        )
    ids = encoded["input_ids"]
    labelled = [
        any(a < end and start < b for a, b in spans) for start, end in encoded["offset_mapping"]
    ]
    if not templated and tokenizer.eos_token_id is not None:
        if ids[-1] == tokenizer.eos_token_id:
            return ids, [*labelled[:-1], True]
        return [*ids, tokenizer.eos_token_id], [*labelled, True]
    return ids, labelled


def _by_template(messages: list[Message], tokenizer: Any) -> tuple[str, list[Span]]:
    """The conversation as text, and where each answer lies, with the mark that ends its turn."""

    def render(count: int, asking: bool = False) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(
                    messages[:count], tokenize=False, add_generation_prompt=asking
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the model's chat template refuses it: {error}") from None

    answers = [
        i for i, m in enumerate(messages) if m["role"] == "assistant" and m["content"].strip()
    ]
    if not answers:
        return "", []
    text, spans, cursor = render(len(messages)), [], 0
    for index in answers:
        before = render(index, asking=True) if index else ""
        through = text if index == len(messages) - 1 else render(index + 1)
        if index and text.startswith(through) and through.startswith(before):
            spans.append((len(before), len(through)))
        else:
            spans.append(_find_answer(text, messages[: index + 1], cursor, tokenizer.eos_token))
        cursor = spans[-1][1]
    return text, spans


def _find_answer(text: str, messages: list[Message], cursor: int, end_mark: str | None) -> Span:
    """For a template that writes a turn differently once more turns follow."""
    if len(messages) > 1 and messages[-2]["role"] != "assistant":
        question = messages[-2]["content"].strip()
        if (asked := text.find(question, cursor)) >= 0:
            cursor = asked + len(question)
    answer = messages[-1]["content"].strip()
    start = text.find(answer, cursor)
    if start < 0:
        raise RowError(
            f"the chat template rewrites message {len(messages)}, so it cannot be found."
        )
    end = start + len(answer)
    if end_mark and text[end:].lstrip().startswith(end_mark):
        end = text.index(end_mark, end) + len(end_mark)
    return start, end
