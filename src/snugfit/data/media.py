"""Finds the images and clips that rows name or hold. Files stay in place, and bytes go to disk."""

import base64
import hashlib
import http.client
import io
import json
import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from snugfit.data.formats import files
from snugfit.data.rows import RowError, UnusableRow
from snugfit.data.terminal_escaping import escaped
from snugfit.data.token_store import DiskList
from snugfit.sizes import MIB, format_size

_LARGEST_DOWNLOAD_BYTES, _TIMEOUT_SECONDS = 32 * MIB, 30
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_URL = re.compile(r"https?://", re.IGNORECASE)


class MediaFiles:
    """Paths start from `folder`, or else beside the data. A URL is read only if it `fetches`."""

    def __init__(self, scratch: Path | None, folder: Path | None, fetches: bool) -> None:
        self._entries, self._blobs = DiskList(scratch), DiskList(scratch)
        self._folder, self._fetches = folder, fetches

    def add(self, cell: Any, beside: Path) -> tuple[int, int]:
        """Returns the number that `opened` takes, and a hash of the contents."""
        found = self._located(cell, beside)
        if isinstance(found, bytes):
            digest, place = hashlib.sha1(found).hexdigest(), len(self._blobs)
            self._blobs.add(found)
            self._entries.add(json.dumps([digest, place]).encode())
        else:
            try:
                with found.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha1").hexdigest()
            except OSError as error:
                raise RowError(f"cannot read {escaped(found)}: {error.strerror}.") from None
            self._entries.add(json.dumps([digest, str(found)]).encode())
        return len(self._entries) - 1, int(digest[:15], 16)

    def title(self, number: int) -> str:
        _, place = json.loads(self._entries[number])
        return escaped(place) if isinstance(place, str) else "that it holds"

    @contextmanager
    def opened(self, number: int) -> Iterator[IO[bytes]]:
        """Raises `UsageError` if a file has changed since it was added."""
        digest, place = json.loads(self._entries[number])
        if isinstance(place, int):
            yield io.BytesIO(self._blobs[place])
            return
        try:
            file = Path(place).open("rb")  # noqa: SIM115
        except OSError:
            raise files.changed(place) from None
        with file:
            if hashlib.file_digest(file, "sha1").hexdigest() != digest:
                raise files.changed(place)
            file.seek(0)
            yield file

    def _located(self, cell: Any, beside: Path) -> Path | bytes:
        if isinstance(cell, Mapping):
            if cell.get("type") == "base64":
                return _decoded(str(cell.get("data")))
            inner = (cell.get(key) for key in ("bytes", "path", "url", "src"))
            return self._located(next(filter(None, inner), None), beside)
        if isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str) or not (name := cell.strip()) or "\0" in name:
            raise RowError("it must give a file by its path, its bytes or a data URL.")
        if found := _DATA_URL.match(name):
            return _decoded(name[found.end() :])
        if _URL.match(name):
            return self._downloaded(name)
        name = name.removeprefix("file://")
        # A table that was made on Windows has backslashes.
        starts, names = (
            [self._folder] if self._folder else [beside, Path()],
            (name, name.replace("\\", "/")),
        )
        paths = [start / own for start in starts for own in names]
        if path := next(filter(os.path.isfile, paths), None):
            return path
        raise RowError(
            f"there is no file {escaped(paths[0])[:300]}. Correct its path, or say where paths "
            "start with --media-folder."
        )

    def _downloaded(self, url: str) -> bytes:
        shown = escaped(url)[:200]
        if not self._fetches:
            raise UnusableRow(
                f"it names the URL {shown}. To download such files, add --fetch-urls."
            )
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                found: bytes = response.read(_LARGEST_DOWNLOAD_BYTES + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RowError(f"cannot download {shown}: {error}. Check the URL.") from None
        if len(found) > _LARGEST_DOWNLOAD_BYTES:
            limit = format_size(_LARGEST_DOWNLOAD_BYTES)
            raise RowError(f"{shown} is over {limit}. Download it yourself, and give its path.")
        return found


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise RowError("one of its files is not valid base64. Encode it again.") from None
