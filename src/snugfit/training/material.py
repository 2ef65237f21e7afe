"""Works out a job's task from its model and its data, and reads the data for that."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from snugfit.data import classes, files, tables
from snugfit.data.classes import Classified, Labelled
from snugfit.data.columns import Columns
from snugfit.data.examples import Examples, read_examples
from snugfit.data.images import Images, read_labelled_images
from snugfit.data.layouts import has_answers, plain
from snugfit.data.texts import Texts, read_labelled_texts
from snugfit.errors import UsageError
from snugfit.models import exporting, sources, tasks
from snugfit.models.exporting import TokenizerFiles
from snugfit.models.references import Reference
from snugfit.models.sources import Source
from snugfit.models.tasks import Task
from snugfit.names import TaskName
from snugfit.sizes import counted, some
from snugfit.training.settings import HOLDOUT_SHARE, MOST_HELD_OUT, Settings

Dataset = Examples | Classified


@dataclass(frozen=True)
class Material:
    """`files` prepare the model's inputs. `usage` says how the data was read."""

    task: Task
    examples: Dataset
    held_out: Dataset | None
    files: TokenizerFiles = field(default_factory=dict)
    usage: Mapping[str, Any] = field(default_factory=dict)
    keeps_head: bool = True


def choose_task(settings: Settings, reference: Reference, config: Any) -> TaskName:
    own, data, model = Task.of(config, reference.seal.usage).name, settings.data, settings.model
    is_causal, sees = sources.is_causal(config), tasks.can_classify(config, "image-classification")
    name: TaskName = "text-classification"
    if settings.task:
        name = settings.task
    elif data.is_dir() if data else sees:
        name = "image-classification"
    elif is_causal and own == "generation" and not _looks_labelled(settings):
        name = "generation"
    if name == "generation":
        sources.require_causal(reference.whole, config)
    elif not tasks.can_classify(config, name):
        wanted = "a folder of images for each class" if sees else "a data file"
        if not (sees or is_causal or tasks.can_classify(config, "text-classification")):
            raise UsageError(
                f"{model} is a {config.model_type} model, which the command cannot train to write "
                "or to classify. Use the library from Python."
            )
        raise UsageError(
            f"{model} is a {config.model_type} model, so it cannot do {name.replace('-', ' ')}. "
            f"Give it {wanted}, or choose another model."
        )
    if reference.adapter and name != own:
        raise UsageError(
            f"{model} is an adapter for {own.replace('-', ' ')}. For another task, first make a "
            "whole model of it with `snugfit export --format merged`."
        )
    return name


def _looks_labelled(settings: Settings) -> bool:
    if settings.text_field or settings.pair_field or settings.label_field:
        return True
    if settings.data is None or settings.prompt_field or settings.answer_field:
        return False
    if not (files.is_table(settings.data) or files.is_jsonl(settings.data)):
        return False
    row = _first_row(settings.data)
    return not has_answers(row) and (files.is_table(settings.data) or "label" in map(plain, row))


def _first_row(path: Path) -> dict[str, Any]:
    with closing(tables.rows_of(path)) as rows:
        return next(rows, (0, {}))[1]


class Reader:
    """Prepares a classifier's inputs. `columns` are those that the user has named."""

    def __init__(
        self,
        task: TaskName,
        source: Source,
        config: Any,
        max_length: int | None,
        columns: Columns,
        usage: Mapping[str, Any],
        image_size: int | None = None,
    ) -> None:
        self.sees, self.pad_id = task == "image-classification", None
        self.used = Columns(*(usage.get(f"{part}_field") for part in asdict(columns)))
        self._source, self._max_length, self._asked = source, max_length or 0, columns
        if self.sees:
            self._processor = sources.load_image_processor(source, image_size)
            return
        self._tokenizer = tokenizer = sources.load_tokenizer(source)
        own = usage.get("pad_id", getattr(config.get_text_config(), "pad_token_id", None))
        ids = (own, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.pad_id = next(found for found in ids if isinstance(found, int) and found >= 0)
        self._pads_left = tokenizer.padding_side == "left" and not sources.is_causal(config)

    def images(self) -> Images:
        return Images(self._processor)

    def texts(self) -> Texts:
        has_types = "token_type_ids" in self._tokenizer("a")
        return Texts(self.pad_id or 0, has_types, self._pads_left)

    def add_text(self, texts: Texts, parts: list[str]) -> bool:
        return texts.add(parts, self._tokenizer, self._max_length)

    def columns_for(self, path: Path, labelled: bool = True) -> Columns:
        """The user's, or else those of the last file or of the run, if this file has them."""
        if not (files.is_table(path) or files.is_jsonl(path)):
            raise UsageError(
                f"{path} is plain text, so it has no labels. Give CSV, TSV or JSONL with a text "
                "and a label."
            )
        asked, used = (c if labelled else replace(c, label=None) for c in (self._asked, self.used))
        if asked.names or not set(used.names) <= set(map(plain, _first_row(path))):
            return asked
        return used

    def read(self, path: Path) -> Labelled:
        if self.sees != path.is_dir():
            wanted = "a folder with a folder of images for each class" if self.sees else "a file"
            raise UsageError(f"{path} is not {wanted}, which this model needs.")
        if self.sees:
            return read_labelled_images(path, self.images())
        arguments = (self._tokenizer, self._max_length, self.columns_for(path))
        found, columns = read_labelled_texts(path, self.texts(), *arguments)
        if self.used.text and bool(columns.pair) != bool(self.used.pair) and not self._asked.names:
            kinds = ["single texts", "pairs of texts"]
            raise UsageError(
                f"{path} has {kinds[bool(columns.pair)]}, and the model's training data had "
                f"{kinds[not columns.pair]}. Name its columns with --text-field and --pair-field."
            )
        self.used = columns
        return found

    def files(self) -> TokenizerFiles:
        if self.sees:
            return exporting.pack_image_processor(self._processor)
        return exporting.pack_tokenizer(self._tokenizer, self._source)


def summary_of(found: Labelled) -> str:
    how_many = f"{counted(len(found.labels), 'example')} in {len(found.places):,} classes"
    return f"{how_many}: {found.description}.{found.remarks}"


def read_material(
    settings: Settings, reference: Reference, config: Any, say: Callable[[str], None]
) -> Material:
    if settings.task == "generation":
        return _read_language(settings, reference.tokenizer, say)
    assert settings.task
    usage, columns = reference.seal.usage, Columns(*settings.columns)
    own = Task.of(config, usage)
    # A model that is trained on may meet other columns, so only its padding carries over.
    padding = {key: usage[key] for key in usage.keys() & {"pad_id"}}
    sizes = (settings.max_length, columns, padding, settings.image_size)
    reader = Reader(settings.task, reference.tokenizer, config, *sizes)
    if settings.data is None:
        task = Task(settings.task, own.labels or ("0", "1"), reader.pad_id)
        inputs = reader.images() if reader.sees else reader.texts()
        layout = "images" if reader.sees else "texts"
        return Material(task, Classified.without_examples(inputs, task.labels, layout), None)
    data, beside = files.parts_of(settings.data)
    doubts = classes.doubts_about(found := reader.read(data))
    say(f"Data: {f'{data} has ' * (data != settings.data)}{summary_of(found)}{doubts}")
    names, fields = classes.label_names(found, data), asdict(reader.used)
    # A run that is trained on keeps its classes, even if some have no new examples.
    is_known = set(names) <= set(own.labels) and (
        usage.get("labels") or len(names) == len(own.labels)
    )
    keeps_head = own.name == settings.task and bool(is_known)
    if reference.adapter and not keeps_head:
        raise UsageError(
            f"{settings.model} is an adapter for other classes: {some(own.labels)}. For these, "
            "start from its base, or from `snugfit export --format merged`."
        )
    task = Task(settings.task, own.labels if keeps_head else tuple(names), reader.pad_id)
    examples, held_out = classes.classified(found, task.labels, str(data)), None
    if path := settings.eval or (beside if settings.holdout is None else None):
        path = files.parts_of(path)[1] or path
        found = reader.read(path)
        say(f"Evaluation: {f'{path} has ' * (path != settings.eval)}{summary_of(found)}")
        held_out = classes.classified(found, task.labels, f"the training data, {data}")
    elif settings.holdout != 0:
        examples, held_out = _hold_out(examples, settings, say)
    held_out = held_out.spread(settings.eval_limit) if held_out else None
    usage = {"layout": examples.layout} | {f"{part}_field": name for part, name in fields.items()}
    return Material(task, examples, held_out, reader.files(), usage, keeps_head)


def _hold_out(
    examples: Classified, settings: Settings, say: Callable[[str], None]
) -> tuple[Classified, Classified]:
    share = settings.holdout or min(HOLDOUT_SHARE, MOST_HELD_OUT / len(examples))
    rest, held = examples.divided(share, settings.seed)
    if held:
        say(
            f"Evaluation: {counted(len(held), 'example')} held out of the data, a like share of "
            "each class. --holdout 0 trains on them too."
        )
    else:
        say("Evaluation: none, for there are too few examples to hold any out.")
    return rest, held


def _read_language(settings: Settings, source: Source, say: Callable[[str], None]) -> Material:
    if settings.data is None and settings.eval is None:
        return Material(Task(), Examples(), None)
    max_length = settings.max_length
    assert max_length
    tokenizer, found = sources.load_tokenizer(source), dict[str, Examples]()
    fields = {"prompt_field": settings.prompt_field, "answer_field": settings.answer_field}
    wanted = {"Data": (settings.data, None), "Evaluation": (settings.eval, settings.eval_limit)}
    for title, (path, limit) in wanted.items():
        if path is not None:
            found[title] = read_examples(path, tokenizer, max_length, **fields, limit=limit)
            say(f"{title}: {found[title].summary(max_length)}")
    examples, packed = found.get("Data", Examples()), exporting.pack_tokenizer(tokenizer, source)
    usage = {"layout": examples.layout} | fields
    return Material(Task(), examples, found.get("Evaluation"), packed, usage)
