"""Finds a table's header, below any title, and names each row's cells by it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from snugfit.data.column_detection import KNOWN_NAMES
from snugfit.data.formats.files import ReadOptions
from snugfit.data.rows import Place, Row, RowError, plain
from snugfit.errors import UsageError
from snugfit.sizes import counted

HEAD_ROWS = 20


class Cells(NamedTuple):
    number: int
    texts: list[str]
    nbytes: int = 0
    fault: RowError | None = None


def filled(texts: Sequence[str]) -> int:
    return sum(bool(text.strip()) for text in texts)


def known_count(texts: Sequence[str], reading: ReadOptions) -> int:
    return len({*map(plain, texts)} & {*KNOWN_NAMES, *map(plain, reading.names)})


def header_index(head: Sequence[Cells], reading: ReadOptions) -> int:
    """Find the header. Any rows above it have one cell each, or end with an empty row."""
    for index, cells in enumerate(head):
        is_thin = all(filled(above.texts) <= 1 for above in head[:index])
        if known_count(cells.texts, reading) and (is_thin or not filled(head[index - 1].texts)):
            return index
    counts = [min(filled(cells.texts), 2) for cells in head]
    return counts.index(max(counts))


@dataclass(frozen=True)
class Header:
    """`title` is the first row above the header that has any text."""

    number: int
    names: list[str]
    title: str

    @classmethod
    def of(cls, path: Path, head: Sequence[Cells], reading: ReadOptions, unit: str) -> "Header":
        if not any(filled(cells.texts) or cells.fault for cells in head):
            raise UsageError(f"{path} has no header in its first {HEAD_ROWS} rows. Put one there.")
        index = header_index(head, reading)
        if fault := head[index].fault:
            raise UsageError(f"{Place(path, head[index].number, unit)}: {fault}")
        names = [text.strip() for text in head[index].texts]
        while not names[-1]:
            names.pop()
        counts = Counter(name.lower() for name in names if name)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise UsageError(f"{path} has two columns called {twice[0]!r}. Rename one of them.")
        above = (", ".join(filter(None, map(str.strip, cells.texts))) for cells in head[:index])
        return cls(head[index].number, names, next(filter(None, above), ""))

    def rows(self, path: Path, found: Iterable[Cells], unit: str, advice: str) -> Iterator[Row]:
        """Name each row's cells, skipping empty rows and repeats of the header."""
        names, width, repeated = self.names, len(self.names), [*map(plain, self.names)]
        for number, texts, nbytes, fault in found:
            if number <= self.number or not (fault or any(map(str.strip, texts))):
                continue
            content: dict[str, str] | RowError
            if fault:
                content = fault
            elif len(texts) < width or filled(texts[width:]):
                content = RowError(
                    f"this row has {counted(len(texts), 'cell')}, and the header names {width}. "
                    f"{advice}"
                )
            elif width > 1 and all(map(str.__eq__, map(plain, texts), repeated)):
                continue
            else:
                content = {name: text for name, text in zip(names, texts, strict=False) if name}
            yield Row(Place(path, number, unit), content, nbytes)
