"""JSON records that carry their format, version and checksum, and files written to last.

Checksums are XXH3 of 128 bits. They find damage, and are no defence against a forger.
"""

import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import xxhash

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
        write_whole(
            path, (json.dumps(record, indent=indent, separators=separators) + "\n").encode()
        )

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
    """A file that is there but may not be read is not damaged, and must not be passed over."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError(f"{path} is missing") from None
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check its owner.") from None
    except OSError as error:
        raise DamageError(f"{path} cannot be read ({error.strerror})") from None


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """For taking a record apart."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as e:
        raise DamageError(f"{path} is not as snugfit writes it ({type(e).__name__}: {e})") from None


@contextmanager
def writing(path: Path, outcome: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write to {path}: {error.strerror or error}. {outcome}"
            "Make room, or choose another folder."
        ) from None


def _size_of(path: Path) -> int:
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise DamageError(f"{path} is not a file")
    return status.st_size


def describe_file(path: Path) -> dict[str, Any]:
    checksum = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(MIB):
            checksum.update(piece)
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


def flush(path: Path) -> None:
    """Return once the disk has the file's contents, or the folder's names."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path` whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        # A link of that name would be written through.
        partial.unlink(missing_ok=True)
        yield partial
        flush(partial)
        partial.replace(path)
        flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, contents: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents)
