"""Tells what kind of data a file holds, and reads its text, whole or in spans."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from snugfit.data.rows import LONGEST_ROW, TOO_LONG, RowError, UnusableRow, is_unicode
from snugfit.data.terminal_escaping import escaped
from snugfit.errors import UsageError
from snugfit.sizes import KIB

Kind = Literal["text", "json", "table", "parquet", "arrow", "excel"]

CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
KINDS: dict[str, Kind] = {
    **dict.fromkeys([".txt", ".text", ".md", *CONLL_SUFFIXES], "text"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".xlsx", ".xlsm"], "excel"),
    **{".parquet": "parquet", ".arrow": "arrow"},
}
ACCEPTED = "Give JSON, JSONL, CSV, TSV, Parquet, Excel (.xlsx) or plain text, or a folder of them."

_PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
_UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_UNREAD_SUFFIXES = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".doc", ".docx", ".rtf", ".pdf", ".pkl"),
    *(".zip", ".tar", ".tgz", ".zst", ".7z"),
)
_SIGNATURES: dict[bytes, Kind] = {b"PAR1": "parquet", b"PK\x03\x04": "excel"}
_HEAD_CHARACTERS = 64 * KIB


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading data. `names` are the columns that options name."""

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    skip_bad_rows: bool = False
    names: tuple[str, ...] = ()
    scratch: Path | None = None

    def __post_init__(self) -> None:
        try:
            b"a\0\0\0".decode(self.encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding} is not known. Try cp1252, shift_jis or utf-16-le."
            ) from None
        if self.separator is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"--separator must be one character, or tab, not {self.separator!r}.")

    @property
    def delimiter(self) -> str:
        return "\t" if self.separator in ("tab", r"\t") else self.separator or ""


class Span(NamedTuple):
    """A byte range of a file that holds whole rows, and the number of its first line."""

    start: int
    stop: int
    line: int


def suffix_of(path: Path) -> str:
    """Return the suffix, ignoring one that only marks compression."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _PACKED_SUFFIXES else suffix


def kind_of(path: Path, reading: ReadOptions) -> Kind:
    if not path.is_file():
        raise UsageError(f"{path} is not a file. {ACCEPTED}")
    if (suffix := suffix_of(path)) in _UNREAD_SUFFIXES:
        raise UsageError(f"{path} is a {suffix} file, which cannot be read. {ACCEPTED}")
    kind = _SIGNATURES.get(_start(path)[:4]) or KINDS.get(suffix, "text")
    if kind not in ("text", "json", "table"):
        return kind
    if not (head := head_of(path, reading).lstrip()):
        raise UsageError(f"{path} is empty. Check the path, or fill it.")
    if kind == "text" and re.match(r'(\[\s*)?\{\s*"', head):
        return "json"
    return "table" if kind == "text" and reading.separator else kind


def changed(path: object) -> UsageError:
    return UsageError(
        f"{escaped(path)} has changed since this command first read it. Put it back as it was, and "
        "the same command goes on. To train on the data as it is now, choose another --out."
    )


def head_of(path: Path, reading: ReadOptions) -> str:
    with open_text(path, reading) as text:
        return text.read(_HEAD_CHARACTERS)


def unpacker_of(path: Path) -> Any:
    start = _start(path)
    return next((unpack for sign, unpack in _UNPACKERS.items() if re.match(sign, start)), None)


def encoding_of(path: Path, reading: ReadOptions) -> str:
    with _open_bytes(path) as file:
        start = file.read(3)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-32" if start == codecs.BOM_UTF32_LE[:3] else "utf-16"
    return reading.encoding if reading.encoding and start != codecs.BOM_UTF8 else "utf-8-sig"


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise UsageError(f"{path} is not in its encoding. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UsageError(f"Cannot read {path}: {reason}.") from None


def _start(path: Path) -> bytes:
    with readable(path), path.open("rb") as file:
        return file.read(10)


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with readable(path), (unpacker_of(path) or open)(path, "rb") as file:
        yield file


class _SpanReader(io.RawIOBase):
    def __init__(self, file: IO[bytes], span: Span) -> None:
        self._file, self._left = file, span.stop - file.seek(span.start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        found = self._file.read(min(len(buffer), self._left))
        buffer[: len(found)] = found
        self._left -= len(found)
        return len(found)


@contextmanager
def open_text(path: Path, reading: ReadOptions, span: Span | None = None) -> Iterator[IO[str]]:
    """Bad bytes become lone surrogates, so that they can be reported with their line."""
    encoding = encoding_of(path, reading)
    with _open_bytes(path) as file:
        source = file if span is None else io.BufferedReader(_SpanReader(file, span))
        with io.TextIOWrapper(source, encoding, errors="surrogateescape") as text:
            yield text


def lines(path: Path, reading: ReadOptions, span: Span | None = None) -> Iterator[tuple[int, str]]:
    """Yield numbered lines. A line that is too long is cut, and `fault_in` reports it."""
    with open_text(path, reading, span) as text:
        number = span.line if span else 1
        while line := text.readline(LONGEST_ROW + 2):
            # Files that were joined each bring their byte-order mark.
            yield number, line.removeprefix("\ufeff")
            while line and not line.endswith("\n"):
                line = text.readline(_HEAD_CHARACTERS)
            number += 1


def fault_in(text: str, reading: ReadOptions) -> RowError | None:
    if len(text) > LONGEST_ROW + 1:
        return UnusableRow(TOO_LONG)
    if "\0" in text:
        return UnusableRow("it holds a NUL. Remove that, or for UTF-16 give --encoding utf-16-le.")
    if not is_unicode(text):
        return UnusableRow(
            f"this is not {reading.encoding or 'UTF-8'} text. Save the file as UTF-8, or name its "
            "encoding, as in --encoding cp1252."
        )
    return None


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
