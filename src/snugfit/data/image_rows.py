"""Takes the images out of a row, and leaves a mark in its text where each belongs.

It reads the layouts of TRL, LLaVA, LLaMA-Factory, OpenAI and Anthropic.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from snugfit.data.conversations import IMAGE_MARK, Conversation, unquoted
from snugfit.data.field_detection import filled
from snugfit.data.rows import RowError, UnusableRow, plain
from snugfit.sizes import counted

FIELDS = ("images", "image", "image_path", "file_name")
_PARTS = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path", "source")
# LLaVA's line break only sets the mark apart.
_WRITTEN_MARK = re.compile(r"\n<image>$|<image>\n?")
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*["{]""")
_DEEPEST = 6


def has_images(row: Mapping[str, Any]) -> bool:
    return bool(without_images(row)[1])


def without_images(row: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The row with its marks, and what stands for each image: a path, a URL or bytes."""
    given, inline = filled(row), list[Any]()
    listed: Any = next((_parsed(given[name], name) for name in FIELDS if name in given), [])
    listed = listed if isinstance(listed, list) else [listed]

    def marked(cell: Any, name: str, depth: int) -> Any:
        if isinstance(cell, str) and not depth and '"type"' in cell and _LIST_AS_TEXT.match(cell):
            cell = unquoted(cell, repr(name))
        if isinstance(cell, str):
            text, count = _WRITTEN_MARK.subn(IMAGE_MARK, cell.replace(IMAGE_MARK, ""))
            inline.extend([None] * count)
            return text
        if isinstance(cell, dict) and cell.get("type") in _PARTS:
            inline.append(next(filter(None, map(cell.get, _SOURCES)), None))
            return {"type": "text", "text": IMAGE_MARK}
        if isinstance(cell, dict) and depth < _DEEPEST:
            return {key: marked(part, name, depth + 1) for key, part in cell.items()}
        if isinstance(cell, list) and depth < _DEEPEST:
            return [marked(part, name, depth + 1) for part in cell]
        return cell

    rest = {name: marked(cell, name, 0) for name, cell in row.items() if plain(name) not in FIELDS}
    if not any(inline):
        return rest, listed
    if listed and len(listed) != inline.count(None):
        raise _mismatch(inline.count(None), len(listed))
    coming = iter(listed)
    return rest, [found for source in inline if (found := source or next(coming, None))]


def with_marks(talk: Conversation, count: int) -> Conversation:
    """Images that have no marks come first in the user's first turn."""
    messages = list(talk.messages)
    marks = sum(message.content.count(IMAGE_MARK) for message in messages)
    if any(IMAGE_MARK in message.text for message in messages if message.role == "assistant"):
        raise UnusableRow("it has an image in an answer, and the model can only write text.")
    first = next((n for n, message in enumerate(messages) if message.role == "user"), None)
    if count and not marks and first is not None:
        messages[first] = replace(
            messages[first], content=IMAGE_MARK * count + messages[first].content
        )
    elif marks != count:
        raise _mismatch(marks, count)
    return talk.with_messages(messages)


def _parsed(cell: Any, name: str) -> Any:
    return (
        unquoted(cell, repr(name)) if isinstance(cell, str) and _LIST_AS_TEXT.match(cell) else cell
    )


def _mismatch(marks: int, images: int) -> RowError:
    return RowError(
        f"it has {counted(marks, 'image mark')} and {counted(images, 'image')}. Give each image "
        "one mark, such as <image>."
    )
