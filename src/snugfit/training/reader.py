"""Prepares a classifier's inputs, in training and afterwards."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.data.column_detection import Columns, detect_columns
from snugfit.data.dataset_files import DataFiles, image_parts_of
from snugfit.data.formats.files import ReadOptions
from snugfit.data.image_inputs import ImageInputs, read_labelled_images
from snugfit.data.labelled_examples import LabelledRows
from snugfit.data.rows import Row, plain
from snugfit.data.terminal_escaping import escaped
from snugfit.data.text_inputs import TextInputs, read_labelled_texts
from snugfit.errors import UsageError
from snugfit.models import export, model_files
from snugfit.models.export import TokenizerFiles
from snugfit.models.model_files import Source
from snugfit.names import TaskName
from snugfit.sizes import counted


@dataclass(frozen=True)
class Asked:
    """What the user has said of the inputs."""

    columns: Columns
    reading: ReadOptions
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
            self._processor = model_files.load_image_processor(source, asked.image_size)
            return
        self._tokenizer = tokenizer = model_files.load_tokenizer(source)
        own = usage.get("pad_id", getattr(config.get_text_config(), "pad_token_id", None))
        ids = (own, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.pad_id = next(found for found in ids if isinstance(found, int) and found >= 0)
        self._pads_left = tokenizer.padding_side == "left" and not model_files.is_causal(config)

    def images(self) -> ImageInputs:
        return ImageInputs(self._processor, self._asked.budget_bytes, self._asked.reading.scratch)

    def texts(self) -> TextInputs:
        has_types = "token_type_ids" in self._tokenizer("a")
        return TextInputs(self.pad_id or 0, has_types, self._pads_left, self._asked.reading.scratch)

    def add_text(self, texts: TextInputs, parts: list[str]) -> bool:
        return texts.add(parts, self._tokenizer, self._asked.max_length or 0)

    def columns_for(self, data: DataFiles, labelled: bool = True) -> Columns:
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
        columns = data.row_log().detected(data.usual_head, detect)
        if self.used.text and bool(columns.pair) != bool(self.used.pair) and not named.names:
            kinds = ["single texts", "pairs of texts"]
            raise UsageError(
                f"{data.path} has {kinds[bool(columns.pair)]}, and the model's training data had "
                f"{kinds[not columns.pair]}. Name its columns with --text-field and --pair-field."
            )
        return columns

    def read_rows(self, data: DataFiles, rows: Iterable[Row]) -> LabelledRows:
        self.used = columns = self.columns_for(data)
        tools = (self.texts(), self._tokenizer, self._asked.max_length or 0)
        return read_labelled_texts(data, rows, columns, self._task, *tools)

    def read(self, given: DataFiles | Path) -> LabelledRows:
        """Rows, or a folder of images."""
        if isinstance(given, Path):
            return read_labelled_images(given, self.images(), self._asked.reading)
        found = self.read_rows(given, given.rows())
        require_texts(found, given, self.used)
        found.remarks += given.remarks()
        return found

    def held_out_of(self, path: Path) -> DataFiles | Path:
        """The part to evaluate on, if it has parts."""
        if not self.sees:
            return DataFiles.at(path, self._asked.reading, held_out=True)
        require_folder(path)
        return image_parts_of(path)[1] or path

    def files(self) -> TokenizerFiles:
        if self.sees:
            return export.pack_image_processor(self._processor)
        return export.pack_tokenizer(self._tokenizer, self._source)


def require_folder(path: Path) -> None:
    if not path.is_dir():
        raise UsageError(
            f"{path} is not a folder with a folder of images for each class, as this model needs."
        )


def require_texts(found: LabelledRows, data: DataFiles, columns: Columns) -> None:
    if not found.labels:
        raise UsageError(
            f"{data.path} has no text in its column {columns.text!r}. Check --text-field."
            f"{found.left_out}"
        )


def summary_of(found: LabelledRows, given: DataFiles | Path, named: Path | None) -> str:
    classes = f" in {len(found.places):,} classes" if found.places else " with a number each"
    where = f"{escaped(given)} has " if isinstance(given, Path) and given != named else ""
    count = counted(len(found.used_rows()), "example")
    return f"{where}{count}{classes}: {found.description}.{found.remarks}"
