"""Reads a classifier's inputs, which are texts or images, in training and afterwards."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.data import predict_inputs
from snugfit.data.column_detection import Columns, detect_columns, read_texts
from snugfit.data.dataset_files import DataFiles, image_splits_of, outputs_remark, splits_of
from snugfit.data.field_detection import Fields
from snugfit.data.image_inputs import ImageInputs, images_in, read_labelled_images
from snugfit.data.label_parsing import LabelKind
from snugfit.data.labelled_examples import Inputs, LabelledRows
from snugfit.data.rows import Row, RowError, plain
from snugfit.data.terminal_escaping import escaped
from snugfit.data.text_inputs import TextInputs, read_labelled_texts
from snugfit.data.token_store import DiskList
from snugfit.device_and_budget import Say
from snugfit.errors import UsageError
from snugfit.models import export, model_files, processors
from snugfit.models.export import TokenizerFiles
from snugfit.models.model_files import Source
from snugfit.options.inference import PredictOptions
from snugfit.options.model_and_data import CommonOptions
from snugfit.sizes import counted, some


@dataclass(frozen=True)
class ReaderSetup:
    """`source` has the model's tokenizer or processor, and `usage` is that of its training."""

    options: CommonOptions
    source: Source
    config: Any
    usage: Mapping[str, Any]
    max_length: int | None
    budget_bytes: int | None
    image_size: int | None = None


class ShownInputs:
    """Keeps in a scratch file how each input is shown, and whether it was found in a folder."""

    def __init__(self, scratch: Path | None) -> None:
        self._records = DiskList(scratch)

    def add(self, shown: str | list[str], is_from_folder: bool = False) -> None:
        self._records.add(json.dumps([shown, is_from_folder]).encode())

    def __getitem__(self, row: int) -> Any:
        return json.loads(self._records[row])


class InputReader(ABC):
    """`used` are the columns of the last data that was read, or else those of the run."""

    pad_id: int | None = None

    def __init__(self, setup: ReaderSetup) -> None:
        self.used = Columns(*(setup.usage.get(f"{part}_field") for part in asdict(Columns())))
        self._setup, self._reading = setup, setup.options.reading

    @abstractmethod
    def empty(self) -> Inputs: ...

    @abstractmethod
    def parts(self, path: Path) -> tuple[Any, Any]:
        """What the path has to train on, and what to evaluate on if it has both."""

    @abstractmethod
    def held_out_of(self, path: Path) -> Any:
        """The part to evaluate on, if the path has parts, and otherwise all of it."""

    @abstractmethod
    def read(self, part: Any, into: Any = None) -> LabelledRows:
        """Its inputs are added to any that it is to be read `into`."""

    @abstractmethod
    def to_classify(self, options: PredictOptions, say: Say) -> tuple[Inputs, ShownInputs]:
        """The inputs of `predict`, and how each is shown."""

    @abstractmethod
    def files(self) -> TokenizerFiles: ...


class ImageReader(InputReader):
    def __init__(self, setup: ReaderSetup) -> None:
        super().__init__(setup)
        self._processor = processors.load_image_processor(setup.source, setup.image_size)

    def empty(self) -> ImageInputs:
        return ImageInputs(self._processor, self._setup.budget_bytes, self._reading.scratch)

    def parts(self, path: Path) -> tuple[Path, Path | None]:
        if not path.is_dir():
            raise UsageError(
                f"{path} is not a folder with a folder of images for each class, as this model "
                "needs."
            )
        return image_splits_of(path)

    def held_out_of(self, path: Path) -> Path:
        return self.parts(path)[1] or path

    def read(self, part: Path, into: ImageInputs | None = None) -> LabelledRows:
        return read_labelled_images(part, into or self.empty(), self._reading)

    def to_classify(self, options: PredictOptions, say: Say) -> tuple[Inputs, ShownInputs]:
        images, shown = self.empty(), ShownInputs(self._reading.scratch)
        named = (line.text for line in input_lines(options, options.file, say))
        for path, is_from_folder in _image_paths(named, say):
            images.add(path)
            shown.add(str(path), is_from_folder)
        return images, shown

    def files(self) -> TokenizerFiles:
        return export.pack_preprocessor(self._processor)


class TextReader(InputReader):
    def __init__(self, setup: ReaderSetup, kind: LabelKind) -> None:
        super().__init__(setup)
        self._kind, self._max_length = kind, setup.max_length or 0
        self._tokenizer = tokenizer = model_files.load_tokenizer(setup.source)
        self.pad_id = pad_id_for(setup.config, setup.usage, tokenizer)
        is_causal = model_files.is_causal(setup.config)
        self._pads_left = tokenizer.padding_side == "left" and not is_causal

    def empty(self) -> TextInputs:
        has_types = "token_type_ids" in self._tokenizer("a")
        return TextInputs(self.pad_id or 0, has_types, self._pads_left, self._reading.scratch)

    def parts(self, path: Path) -> tuple[DataFiles, DataFiles | None]:
        return splits_of(path, self._reading)

    def held_out_of(self, path: Path) -> DataFiles:
        return DataFiles.at(path, self._reading, held_out=True)

    def read(self, part: DataFiles, into: TextInputs | None = None) -> LabelledRows:
        found = self.read_rows(part, part.rows(), into)
        self.require_texts(found, part)
        found.remarks += part.remarks()
        return found

    def read_rows(
        self, data: DataFiles, rows: Iterable[Row], into: TextInputs | None = None
    ) -> LabelledRows:
        self.used, texts = self._columns_for(data), into or self.empty()
        return read_labelled_texts(
            data, rows, self.used, self._kind, texts, self._tokenizer, self._max_length
        )

    def require_texts(self, found: LabelledRows, data: DataFiles) -> None:
        if not found.labels:
            raise UsageError(
                f"{data.path} has no text in its column {self.used.text!r}. Check --text-field."
                f"{found.left_out}"
            )

    def to_classify(self, options: PredictOptions, say: Say) -> tuple[Inputs, ShownInputs]:
        texts, shown = self.empty(), ShownInputs(self._reading.scratch)
        for place, parts in self._asked_texts(options, say):
            if not any(parts) or not texts.add(parts, self._tokenizer, self._max_length):
                raise UsageError(f"{place} has no text. Give it some, or leave it out.")
            shown.add(parts if len(parts) > 1 else parts[0])
        if texts.cut_count:
            say(f"Cut {counted(texts.cut_count, 'text')} short, as in training.")
        return texts, shown

    def files(self) -> TokenizerFiles:
        return export.pack_tokenizer(self._tokenizer, self._setup.source)

    def _columns_for(self, data: DataFiles, labelled: bool = True) -> Columns:
        """The columns that the user named, or those `used` if the data has them, or a guess."""
        if data.is_text:
            raise UsageError(
                f"{data.path} is plain text, so it has no labels. Give a table or JSON, with a "
                "text and a label in each row."
            )
        named = self._setup.options.suiting(data).columns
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

    def _asked_texts(self, options: PredictOptions, say: Say) -> Iterator[tuple[str, list[str]]]:
        file, pair = options.file, options.pair
        data = self.held_out_of(file) if file and str(file) != "-" else None
        data = None if data and data.is_text else data
        if options.inputs or data is None:
            if self.used.pair and pair is None:
                raise UsageError(
                    "This model classifies pairs of texts. Give the second with --pair, or both "
                    "in a table or JSONL with --file."
                )
            for line in input_lines(options, None if data else file, say):
                yield line.place, [line.text.strip(), *([] if pair is None else [pair.strip()])]
        if data is None:
            return
        columns, row_log = self._columns_for(data, labelled=False), data.row_log()
        for row in data.rows():
            with row_log.guarding(row.place):
                if not any(parts := read_texts(row.fields, columns)):
                    raise RowError("it has no text. Give it some, or leave it out.")
                yield str(row.place), parts
        if remarks := row_log.remarks("") + data.remarks():
            say(f"Inputs:{remarks}")


def pad_id_for(config: Any, usage: Mapping[str, Any], tokenizer: Any) -> int:
    trained_with = usage.get("pad_id", getattr(config.get_text_config(), "pad_token_id", None))
    ids = (trained_with, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return next(found for found in ids if isinstance(found, int) and found >= 0)


def input_lines(
    options: PredictOptions, file: Path | None, say: Say
) -> Iterator[predict_inputs.Prompt]:
    return predict_inputs.read_prompts(
        options.inputs, file, options.reading, lambda _: Fields(), say
    )


def _image_paths(names: Iterable[str], say: Say) -> Iterator[tuple[Path, bool]]:
    """Yields each path, and whether it was found in a folder."""
    strays, outputs, first, has_any = list[str](), list[Path](), "", False
    for name in names:
        path, first = Path(name), first or name
        if not path.exists():
            raise UsageError(
                f"{escaped(path)} does not exist. This model takes the paths of images."
            )
        for found in images_in(path, strays, outputs) if path.is_dir() else [path]:
            has_any = True
            yield found, found != path
    if not has_any:
        raise UsageError(f"There is no image in {first}. Check the path.")
    if strays:
        say(f"Left out {counted(len(strays), 'file')} not named as an image: {some(strays)}.")
    if outputs:
        say(outputs_remark(outputs).strip())


def summary_of(found: LabelledRows, given: DataFiles | Path, named: Path | None) -> str:
    classes = f" in {len(found.places):,} classes" if found.places else " with a number each"
    where = f"{escaped(given)} has " if isinstance(given, Path) and given != named else ""
    count = counted(len(found.used_rows()), "example")
    return f"{where}{count}{classes}: {found.description}.{found.remarks}"
