"""Writes files so that a crash or a full disk leaves either the old contents or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugfit import system
from snugfit.errors import CheckpointError
from snugfit.paths import SET_ASIDE


@contextmanager
def writing(path: Path, outcome: str = "") -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError`, whose message includes `outcome`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write to {path}: {error.strerror or error}. {outcome}"
            "Make room, or choose another folder."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file to write, which then replaces `path` atomically."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        # Writing would follow a symbolic link of that name.
        partial.unlink(missing_ok=True)
        yield partial
        system.flush(partial)
        system.move(partial, path)
        system.flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, contents: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents)


def set_aside(path: Path) -> Path:
    """Rename a path, and return its new name. A symbolic link is renamed, and not its target."""
    target = path.with_name(SET_ASIDE + path.name)
    while os.path.lexists(target):
        target = target.with_name(f"{target.name}_")
    system.move(path, target)
    return target
