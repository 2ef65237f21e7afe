"""The options of every command that opens a model and reads data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from snugfit.data import hub_datasets
from snugfit.data.column_detection import Columns
from snugfit.data.dataset_files import DataFiles, check_data
from snugfit.data.field_detection import Fields
from snugfit.data.formats.files import ReadOptions
from snugfit.errors import UsageError
from snugfit.options.declaration import POSITIVE, Section, check_ranges, option
from snugfit.sizes import MIB, Limit, parse_size

Precision = Literal["float32", "bfloat16", "float16"]

MAX_LENGTH = 512
"""The default for a classifier, for windows of plain text, and where there is no data."""
_OMITTABLE = ("reasoning", "tools")


def parse_budget(budget: str | None, flag: str = "--budget") -> Limit | None:
    if budget is None:
        return None
    nbytes = parse_size(budget)
    if budget.strip().isdigit() and nbytes != "min" and nbytes < MIB:
        raise UsageError(f"{flag} {nbytes} is {nbytes} bytes. Did you mean {nbytes}MiB?")
    return nbytes


def fitted_length(asked: int | None, longest_input: int | None, model: str) -> int:
    if asked and longest_input and asked > longest_input:
        raise UsageError(
            f"--max-length {asked} is more than {model} can take. Use at most {longest_input}."
        )
    return asked or min(MAX_LENGTH, longest_input or MAX_LENGTH)


def _machine(text: str, shown: str, metavar: str | None = None, **facts: Any) -> Any:
    return option(
        None, text, Section.MACHINE, shown=shown, metavar=metavar, per_worker=True, **facts
    )


def _column(what: str) -> Any:
    text = f"The column or field that holds {what}."
    return option(None, text, Section.DATA, shown="detected", metavar="NAME", by_task=True)


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """What the user asked for. None means that the default depends on the model or the data."""

    model: str
    budget: str | None = _machine(
        "The most memory that the process may use: 768MiB, 2GB or min. On a GPU, it is the GPU's "
        "memory.",
        "what is available",
        "SIZE",
    )
    device: str | None = _machine(
        "Where to compute: cpu, cuda, cuda:1, or mps for Apple's GPU. The GPUs are untested.",
        "cuda if there is one",
        "NAME",
    )
    host_budget: str | None = _machine(
        "On a GPU, the most host memory to use. What does not fit there is paged to disk.",
        "what is available",
        "SIZE",
    )
    threads: int | None = _machine(
        "The number of CPU threads.", "one for each core", range=POSITIVE
    )
    scratch: Path | None = _machine(
        "A folder on a disk, for what is paged out of memory.", "the temporary folder", "DIR"
    )
    skip_doctor: bool = option(
        False,
        "Do not check a step first, on a device or a system that is untested.",
        Section.MACHINE,
        per_worker=True,
    )
    revision: str | None = option(
        None, "The model's branch, tag or commit on the hub.", Section.MODEL, per_worker=True
    )
    base: str | None = option(
        None,
        "Where an adapter's base model is, if it has moved.",
        Section.MODEL,
        metavar="MODEL",
        per_worker=True,
    )
    trust_remote_code: bool = option(
        False, "Let code that comes with the model run.", Section.MODEL, per_worker=True
    )
    prompt_field: str | None = _column("the prompts")
    answer_field: str | None = _column("the answers")
    messages_field: str | None = _column("the conversations")
    text_field: str | None = _column("the texts")
    pair_field: str | None = _column("the second text of each pair")
    label_field: str | None = _column("the labels, or several with 0 and 1, as in a,b,c")
    media_folder: Path | None = option(
        None,
        "The folder from which the paths of images and clips start.",
        Section.DATA,
        shown="the data file's",
        metavar="DIR",
        by_task=True,
        per_worker=True,
    )
    fetch_urls: bool = option(
        False, "Download the images and clips that rows name by URL.", Section.DATA, by_task=True
    )
    language: str | None = option(
        None,
        "The language that is spoken, such as en, for Whisper.",
        Section.DATA,
        shown="detected",
        metavar="CODE",
        by_task=True,
    )
    skip_bad_rows: bool = option(
        False, "Leave out rows and images that cannot be read, and count them.", Section.DATA
    )
    encoding: str | None = option(
        None,
        "The data's text encoding, such as cp1252.",
        Section.DATA,
        shown="utf-8",
        metavar="NAME",
    )
    separator: str | None = option(
        None,
        "The character between a CSV file's cells.",
        Section.DATA,
        flags=("--separator", "--delimiter"),
        shown="detected",
        metavar="MARK",
    )
    sheet: str | None = option(
        None,
        "The sheet to read of an Excel workbook.",
        Section.DATA,
        shown="the only one",
        metavar="NAME",
    )
    dataset_config: str | None = option(
        None,
        "The subset of a Hugging Face data set.",
        Section.DATA,
        metavar="NAME",
        per_worker=True,
    )
    chat_template: str | None = option(
        None,
        "The chat template: a Jinja file, another model's name, or 'standard'.",
        Section.CHAT,
        shown="the model's",
        metavar="SOURCE",
        by_task=True,
    )
    template_option: tuple[str, ...] = option(
        (),
        "Set a variable of the chat template, such as enable_thinking=false.",
        Section.CHAT,
        metavar="NAME=VALUE",
        repeats=True,
        by_task=True,
        fixed=True,
    )
    omit: tuple[str, ...] = option(
        (),
        f"Leave this out of every conversation: {' or '.join(_OMITTABLE)}.",
        Section.CHAT,
        metavar="PART",
        repeats=True,
        by_task=True,
        fixed=True,
    )

    def __post_init__(self) -> None:
        check_ranges(self)
        if unknown := [part for part in self.omit if part not in _OMITTABLE]:
            raise UsageError(f"--omit takes {' and '.join(_OMITTABLE)}, not {unknown[0]!r}.")
        parse_budget(self.budget)
        parse_budget(self.host_budget, "--host-budget")
        _ = self.reading

    @property
    def fields(self) -> Fields:
        return Fields(self.prompt_field, self.answer_field, self.text_field, self.messages_field)

    @property
    def columns(self) -> Columns:
        return Columns(self.text_field, self.pair_field, self.label_field)

    @property
    def reading(self) -> ReadOptions:
        names = (*self.columns.names, *filter(None, vars(self.fields).values()))
        return ReadOptions(
            self.encoding, self.separator, self.sheet, self.skip_bad_rows, names, self.scratch
        )

    def suiting(self, data: DataFiles) -> Self:
        """The options for reading one of the files."""
        return self

    def local_data(self, path: Path, split: str | None, usual_split: str) -> Path:
        """The path itself, or the folder that a Hugging Face data set is fetched to."""
        if hub_datasets.is_name(path):
            path = hub_datasets.fetched(path.as_posix(), self.dataset_config, split or usual_split)
        elif split:
            raise UsageError(f"A split is for a Hugging Face data set, and {path} is not one.")
        check_data(path, self.reading)
        return path
