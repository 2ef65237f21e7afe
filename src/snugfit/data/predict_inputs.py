"""Reads a user's prompts and tokenizes them, and decodes generated tokens as they arrive."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from snugfit.data import field_detection
from snugfit.data.conversations import Conversation, Message
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats import files
from snugfit.data.formats.files import ReadOptions
from snugfit.data.rows import Place, RowError, is_unicode
from snugfit.data.seq2seq_examples import source_of
from snugfit.data.tokenization import RowEncoder
from snugfit.errors import UsageError
from snugfit.sizes import MIB

FieldsOf = Callable[[DataFiles], field_detection.Fields]
"""Gives the fields that are named, and so need no detection."""

_STANDARD_INPUT, _PIPE = "-", "The standard input"
# How a token is decoded may depend on those before it.
_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Prompt:
    """`place` says where the prompt came from. The last message is the one to answer."""

    place: str
    talk: Conversation

    @property
    def text(self) -> str:
        return self.talk.messages[-1].content


def read_prompts(
    inputs: Sequence[str],
    file: Path | None,
    reading: ReadOptions,
    fields_of: FieldsOf,
    say: Callable[[str], None],
) -> Iterator[Prompt]:
    """An input of "-" is all of stdin. With no input at all, each line of stdin is a prompt."""
    of_data = partial(_of_data, fields_of=fields_of, say=say)
    prompts: Iterator[Prompt] = (
        checked_prompt(f"Input {number}", _standard_input() if text == _STANDARD_INPUT else text)
        for number, text in enumerate(inputs, start=1)
    )
    if file is not None and str(file) != _STANDARD_INPUT:
        prompts = chain(prompts, of_data(DataFiles.at(file, reading, held_out=True)))
    elif file is not None or (not inputs and is_piped()):
        prompts = chain(prompts, _of_pipe(reading, of_data))
    if (first := next(prompts, None)) is None:
        raise UsageError("There is nothing to answer. Give a prompt, or --file, or pipe some in.")
    return chain([first], prompts)


def _of_pipe(
    reading: ReadOptions, of_data: Callable[[DataFiles], Iterator[Prompt]]
) -> Iterator[Prompt]:
    with tempfile.TemporaryDirectory(dir=reading.scratch) as folder:
        copy, is_blank = Path(folder, "input"), True
        with copy.open("wb") as target:
            while block := _standard_bytes(MIB):
                target.write(block)
                is_blank = is_blank and block.isspace()
        try:
            for prompt in () if is_blank else of_data(DataFiles.at(copy, reading)):
                yield replace(prompt, place=prompt.place.replace(str(copy), _PIPE))
        except UsageError as error:
            raise UsageError(str(error).replace(str(copy), _PIPE)) from None


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def _standard_bytes(most: int = -1) -> bytes:
    return b"" if sys.stdin is None else sys.stdin.buffer.read(most)


def _standard_input() -> str:
    return _standard_bytes().decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def _of_data(data: DataFiles, fields_of: FieldsOf, say: Callable[[str], None]) -> Iterator[Prompt]:
    fields, row_log = fields_of(data), data.row_log()
    if fields:
        data.require_fields()
    for path in data.files if data.is_text else ():
        for number, line in files.lines(path, data.reading):
            with row_log.guarding(place := Place(path, number)):
                if fault := files.fault_in(line, data.reading):
                    raise fault
                if line.strip():
                    yield checked_prompt(str(place), line.rstrip("\n"))
    for row in () if data.is_text else data.rows():
        with row_log.guarding(row.place):
            yield Prompt(str(row.place), field_detection.read_question(row.fields, fields))
    if remarks := row_log.remarks("") + data.remarks():
        say(f"Inputs:{remarks}")


def checked_prompt(place: str, text: str) -> Prompt:
    if not text.strip():
        raise UsageError(f"{place} is empty. Give some text to answer or to continue.")
    if not is_unicode(text):
        raise UsageError(f"{place} is not UTF-8 text. Convert it to that.")
    return Prompt(place, Conversation((Message("user", text),)))


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """Replace any system message of the prompt with `system`."""
    if system is None:
        return prompt
    if not is_unicode(system):
        raise UsageError("--system is not UTF-8 text. Convert it to that.")
    others = (message for message in prompt.talk.messages if message.role != "system")
    return replace(prompt, talk=prompt.talk.with_messages([Message("system", system), *others]))


def encode_prompt(
    prompt: Prompt, encoder: RowEncoder, chat: bool | None, layout: str | None
) -> list[int]:
    """Tokenize a prompt as training tokenized the rows, which had this `layout`."""
    if chat and not encoder.writer:
        raise UsageError("This model has no chat template. Leave out --chat.")
    if encoder.writer and (chat or (chat is None and layout != "text")):
        try:
            ids = encoder.ids_of(encoder.writer.question(prompt.talk))
        except RowError as error:
            raise UsageError(f"{prompt.place}: {error}") from None
    else:
        ending = "\n" if chat is None and layout == "pairs" else ""
        ids = encoder.started(encoder.ids_of(source_of(prompt.talk.messages) + ending))
    if not ids:
        raise UsageError(f"{prompt.place} gives no tokens. Give some text.")
    return ids


def decode_stream(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yield the text as it becomes certain, since one character may take several tokens."""

    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    ids = list(prompt[-_CONTEXT_TOKENS:])
    text = decode(ids)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = decode(ids)
        if (certain := len(text.rstrip("\ufffd"))) > shown:
            yield text[shown:certain]
            shown = certain
    if text[shown:]:
        yield text[shown:]
