"""Prepares a classifier's inputs, in training and afterwards."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.data.classes import Labelled
from snugfit.data.columns import Columns, detect_columns
from snugfit.data.escapes import escaped
from snugfit.data.files import Reading
from snugfit.data.images import Images, read_labelled_images
from snugfit.data.rows import Row, plain
from snugfit.data.sources import Data, image_parts_of
from snugfit.data.texts import Texts, read_labelled_texts
from snugfit.errors import UsageError
from snugfit.models import exporting, sources
from snugfit.models.exporting import TokenizerFiles
from snugfit.models.sources import Source
from snugfit.names import TaskName
from snugfit.sizes import counted


@dataclass(frozen=True)
class Asked:
    """What the user has said of the inputs."""

    columns: Columns
    reading: Reading
    max_length: int | None
    budget_bytes: int | None
    image_size: int | None = None


class Reader:
    """`used` are the columns of the last data that was read, or else of the run."""

    def __init__(
        self, task: TaskName, source: Source, config: Any, asked: Asked, usage: Mapping[str, Any]
    ) -> None:
        self.sees, self.pad_id = task == "image-classification", None
        self.used = Columns(*(usage.get(f"{part}_field") for part in asdict(asked.columns)))
        self._task, self._source, self._asked = task, source, asked
        if self.sees:
            self._processor = sources.load_image_processor(source, asked.image_size)
            return
        self._tokenizer = tokenizer = sources.load_tokenizer(source)
        own = usage.get("pad_id", getattr(config.get_text_config(), "pad_token_id", None))
        ids = (own, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.pad_id = next(found for found in ids if isinstance(found, int) and found >= 0)
        self._pads_left = tokenizer.padding_side == "left" and not sources.is_causal(config)

    def images(self) -> Images:
        return Images(self._processor, self._asked.budget_bytes, self._asked.reading.scratch)

    def texts(self) -> Texts:
        has_types = "token_type_ids" in self._tokenizer("a")
        return Texts(self.pad_id or 0, has_types, self._pads_left, self._asked.reading.scratch)

    def add_text(self, texts: Texts, parts: list[str]) -> bool:
        return texts.add(parts, self._tokenizer, self._asked.max_length or 0)

    def columns_for(self, data: Data, labelled: bool = True) -> Columns:
        """The user's, or else those that were `used` if the data has them, or else detected."""
        if data.is_text:
            raise UsageError(
                f"{data.path} is plain text, so it has no labels. Give a table or JSON, with a "
                "text and a label in each row."
            )
        named = self._asked.columns
        asked, used = (c if labelled else replace(c, label=None) for c in (named, self.used))
        if not asked.names and {*used.names} <= {*map(plain, data.usual_fields)}:
            asked = used
        detect = partial(detect_columns, asked=asked, labelled=labelled)
        columns = data.ledger().detected(data.usual_head, detect)
        if self.used.text and bool(columns.pair) != bool(self.used.pair) and not named.names:
            kinds = ["single texts", "pairs of texts"]
            raise UsageError(
                f"{data.path} has {kinds[bool(columns.pair)]}, and the model's training data had "
                f"{kinds[not columns.pair]}. Name its columns with --text-field and --pair-field."
            )
        return columns

    def read_rows(self, data: Data, rows: Iterable[Row]) -> Labelled:
        self.used = columns = self.columns_for(data)
        tools = (self.texts(), self._tokenizer, self._asked.max_length or 0)
        return read_labelled_texts(data, rows, columns, self._task, *tools)

    def read(self, given: Data | Path) -> Labelled:
        """Rows, or a folder of images."""
        if isinstance(given, Path):
            return read_labelled_images(given, self.images(), self._asked.reading)
        found = self.read_rows(given, given.rows())
        require_texts(found, given, self.used)
        found.remarks += given.remarks()
        return found

    def held_out_of(self, path: Path) -> Data | Path:
        """The part to evaluate on, if it has parts."""
        if not self.sees:
            return Data.at(path, self._asked.reading, held_out=True)
        require_folder(path)
        return image_parts_of(path)[1] or path

    def files(self) -> TokenizerFiles:
        if self.sees:
            return exporting.pack_image_processor(self._processor)
        return exporting.pack_tokenizer(self._tokenizer, self._source)


def require_folder(path: Path) -> None:
    if not path.is_dir():
        raise UsageError(
            f"{path} is not a folder with a folder of images for each class, as this model needs."
        )


def require_texts(found: Labelled, data: Data, columns: Columns) -> None:
    if not found.labels:
        raise UsageError(
            f"{data.path} has no text in its column {columns.text!r}. Check --text-field."
            f"{found.left_out}"
        )


def summary_of(found: Labelled, given: Data | Path, named: Path | None) -> str:
    classes = f" in {len(found.places):,} classes" if found.places else " with a number each"
    where = f"{escaped(given)} has " if isinstance(given, Path) and given != named else ""
    count = counted(len(found.used_rows()), "example")
    return f"{where}{count}{classes}: {found.description}.{found.remarks}"
