"""Writes and verifies JSON records that carry a format, a version and checksums of their files.

Checksums are 128-bit XXH3. They detect damage, and are no defence against forgery.
"""

import hashlib
import json
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import xxhash

from snugfit.checkpoint.atomic_files import write_whole
from snugfit.errors import CheckpointError, DamageError
from snugfit.sizes import MIB

_LARGEST_RECORD_BYTES = 256 * MIB


@dataclass(frozen=True)
class JsonFormat:
    name: str
    version: int

    def write(self, path: Path, contents: Mapping[str, Any], indent: int | None = None) -> None:
        record = {"format": self.name, "format_version": self.version, **contents}
        record["checksum"] = _checksum_of(record)
        separators = None if indent else (",", ":")
        text = json.dumps(record, indent=indent, separators=separators)
        write_whole(path, f"{text}\n".encode())

    def read(self, path: Path) -> dict[str, Any]:
        with reading(path):
            if _size_of(path) > _LARGEST_RECORD_BYTES:
                raise DamageError(f"{path} is far too large")
            try:
                record = json.loads(path.read_bytes())
            except (ValueError, RecursionError):
                raise DamageError(f"{path} is not whole JSON") from None
        if not isinstance(record, dict) or record.get("format") != self.name:
            raise DamageError(f"{path} is not the record of a {self.name}")
        version = record.get("format_version")
        if type(version) is not int or version < 1:
            raise DamageError(f"{path} has no format version")
        if version > self.version:
            raise CheckpointError(too_new(path, version, self.version))
        if record.pop("checksum", None) != _checksum_of(record):
            raise DamageError(f"{path} does not match its checksum")
        return record


def too_new(what: object, version: int, known_version: int) -> str:
    return (
        f"{what} has format version {version}, and this snugfit reads up to {known_version}. "
        "Upgrade snugfit."
    )


def _checksum_of(record: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record, separators=(",", ":")).encode())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report an `OSError` as damage. A file that may not be read is not damaged, nor skipped."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError(f"{path} is missing") from None
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check its owner.") from None
    except OSError as error:
        raise DamageError(f"{path} cannot be read ({error.strerror})") from None


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn any error from parsing a record's fields into a `DamageError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as e:
        raise DamageError(f"{path} is not as snugfit writes it ({type(e).__name__}: {e})") from None


def _size_of(path: Path) -> int:
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise DamageError(f"{path} is not a file")
    return status.st_size


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, xxhash.xxh3_128)
        return {"bytes": file.tell(), "checksum": checksum.hexdigest()}


def is_inside(name: str) -> bool:
    """Whether a relative path stays within its folder, on any system."""
    paths = PurePosixPath(name), PureWindowsPath(name)
    return "\0" not in name and all(p.parts and not p.anchor and ".." not in p.parts for p in paths)


def check_file(path: Path, described: Mapping[str, Any]) -> None:
    with reading(path):
        if (nbytes := _size_of(path)) != described["bytes"]:
            raise DamageError(
                f"{path} has {nbytes:,} bytes, and should have {described['bytes']:,}"
            )
        if describe_file(path) != described:
            raise DamageError(f"{path} does not match its checksum")
