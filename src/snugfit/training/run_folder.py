"""The folder that a job writes: its settings, a line of metrics a step, and the result."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from snugfit.errors import UsageError
from snugfit.sizes import format_size

FORMAT = "snugfit run"
FORMAT_VERSION = 1


def read_run(folder: Path) -> dict[str, Any] | None:
    """The contents of `run.json`, or None if the folder is not a run's."""
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("format") == FORMAT else None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror or error}. "
            "Make room, or choose another --out."
        ) from None


def check_free(folder: Path, needed_bytes: int = 0) -> None:
    """Refuse, before any work is done, a folder that holds anything or cannot be written."""
    with _writing(folder):
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise UsageError(f"{existing} is a file, not a folder. Choose another --out.")
        if existing == folder and (held := sorted(path.name for path in folder.iterdir())):
            what = "a run" if read_run(folder) else f"other files, such as {held[0]}"
            raise UsageError(
                f"{folder} already holds {what}, and is never overwritten. Choose another --out."
            )
        tempfile.TemporaryFile(dir=existing).close()
        if (free_bytes := shutil.disk_usage(existing).free) < needed_bytes:
            raise UsageError(
                f"The result needs {format_size(needed_bytes)}, but the disk of {folder} has only "
                f"{format_size(free_bytes)} free. Make room, or choose another --out."
            )


class RunFolder:
    def __init__(self, folder: Path, record: Mapping[str, Any], result_bytes: int) -> None:
        check_free(folder, result_bytes)
        self.path, self._is_new = folder, not folder.exists()
        text = json.dumps(
            {"format": FORMAT, "format_version": FORMAT_VERSION, **record}, indent=2, default=str
        )
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "run.json").open("x", encoding="utf-8") as file:
                file.write(text + "\n")

    def discard(self) -> None:
        """Take back a run that took no step, so that the same command can be tried again."""
        with suppress(OSError):
            (self.path / "run.json").unlink()
            if self._is_new:
                self.path.rmdir()

    def log(self, metrics: Mapping[str, Any]) -> None:
        with _writing(self.path), (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def save(self, write: Callable[[str], object]) -> None:
        """`write` fills a folder. Its files appear here only once they are all whole."""
        with (
            _writing(self.path),
            tempfile.TemporaryDirectory(prefix=".saving-", dir=self.path) as staging,
        ):
            write(staging)
            # The configuration is what marks a model as present, so it comes last.
            for path in sorted(
                Path(staging).iterdir(), key=lambda p: p.name.endswith("config.json")
            ):
                if path.name == "README.md" and (self.path / path.name).exists():
                    continue  # The user's own notes, against PEFT's blank model card.
                if path.is_file():
                    with path.open("r+b") as file:
                        os.fsync(file.fileno())
                path.replace(self.path / path.name)
