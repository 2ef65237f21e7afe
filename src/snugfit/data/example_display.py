"""Shows an example as the model sees it, with the tokens that it learns between brackets."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from snugfit.data.terminal_escaping import escaped

OPENING, CLOSING = "[[", "]]"
LEGEND = f"what is learned is {OPENING}between brackets{CLOSING}"


def marked(
    tokenizer: Any, ids: Sequence[int], labelled: Sequence[Any], most: int | None = None
) -> str:
    """Decode an example. A span of more than `most` characters loses its middle."""
    pieces = []
    for is_learned, run in groupby(zip(ids, labelled, strict=True), lambda pair: bool(pair[1])):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        if most and len(text) > most:
            text = f"{text[: most // 2]} ... {text[-most // 2 :]}"
        pieces.append(f"{OPENING}{text}{CLOSING}" if is_learned else text)
    return "".join(pieces)


def on_one_line(tokenizer: Any, ids: Sequence[int], labelled: Sequence[Any]) -> str:
    return escaped(marked(tokenizer, ids, labelled, most=160))[:800]
