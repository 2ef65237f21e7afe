"""Escapes text from a file, so that a terminal shows control characters and does not obey them."""

import re

# Control characters, line separators, marks that reorder a line, and bytes that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: object, keep: str = "") -> str:
    r"""The result is one line, unless a line break is among the characters to `keep`.

    >>> print(escaped("\x1b[31mcafé\n"))
    \x1b[31mcafé\n
    """
    return _UNSAFE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], str(text))
