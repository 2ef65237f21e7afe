"""Reads a data file line by line, and says where anything is wrong."""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from snugfit.errors import UsageError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_UNREAD_SUFFIXES = (".parquet", ".arrow", ".xlsx", ".xls", ".gz", ".zip", ".pdf")
_ACCEPTED = "Give JSONL (one JSON object a line), CSV, TSV or plain text."
_TRAINING_PARTS, _HELD_OUT_PARTS = ("train", "training"), ("val", "valid", "validation", "test")


def check_data(path: Path) -> None:
    """A folder is one of images, which is checked as it is read."""
    if not path.is_dir():
        check_file(path)


def parts_of(path: Path) -> tuple[Path, Path | None]:
    """A folder of images may hold one folder to train on, and one to evaluate on."""
    with suppress(OSError):
        inside = {found.name.lower(): found for found in path.iterdir() if found.is_dir()}
        for name in inside.keys() & _TRAINING_PARTS:
            # A class may be called "train" too.
            if any(found.is_dir() for found in inside[name].iterdir()):
                return inside[name], next(filter(None, map(inside.get, _HELD_OUT_PARTS)), None)
    return path, None


def check_file(path: Path) -> None:
    if not path.exists():
        raise UsageError(f"The data file {path} does not exist. Check the path.")
    if not path.is_file():
        raise UsageError(f"{path} is not a file. {_ACCEPTED}")
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise UsageError(f"{path} is a {path.suffix} file, which cannot be read. {_ACCEPTED}")
    if _first_line(path) is None:
        raise UsageError(f"{path} is empty. Check the path, or fill it.")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number. The text is UTF-8, or UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # Bad bytes become lone surrogates, so that they can be reported with their line.
        with path.open(
            encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape"
        ) as text:
            for number, line in enumerate(text, start=1):
                if "\0" in line or not is_unicode(line):
                    raise UsageError(
                        f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
                    )
                yield number, line
    except UnicodeError:
        raise UsageError(f"{path} is damaged UTF-16. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _first_line(path: Path) -> str | None:
    with closing(line for _, line in lines(path) if line.strip()) as filled:
        return next(filled, None)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def is_jsonl(path: Path) -> bool:
    """By its name, or else by whether its first line opens a JSON object."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        return True
    return re.match(r'\s*\{\s*"', _first_line(path) or "") is not None


def records(path: Path) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Each object of a JSONL file, with its line's number. Blank lines are passed over."""
    for number, line in lines(path):
        if not line.strip():
            continue
        try:
            record = [] if line.lstrip().startswith("[") else json.loads(line)
        except json.JSONDecodeError as error:
            fault = error.msg.removesuffix(" at")
            problem = f"this is not valid JSON ({fault} at column {error.pos + 1})"
        except (ValueError, RecursionError):
            problem = "this JSON is nested too deeply, or has too long a number"
        else:
            if isinstance(record, dict):
                yield number, record
                continue
            problem = f"this is a JSON {'array' if isinstance(record, list) else 'value'}"
        raise UsageError(f"{path}, line {number}: {problem}. Each line must be one JSON object.")
