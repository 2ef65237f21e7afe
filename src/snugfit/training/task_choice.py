"""Works out a job's task from its model and its data."""

from functools import partial
from typing import Any

from snugfit.data.column_detection import LABELS, detect_columns
from snugfit.data.dataset_files import DataFiles, has_images
from snugfit.data.field_detection import has_answers
from snugfit.data.label_survey import survey_of
from snugfit.data.rows import RowError, plain
from snugfit.errors import UsageError
from snugfit.models import model_files, tasks
from snugfit.models.model_reference import ModelReference
from snugfit.models.tasks import Task
from snugfit.names import TEXT_LABELLING, TaskName, spoken
from snugfit.training.resumed_task import resumed_task
from snugfit.training.settings import Settings


def choose_task(settings: Settings, reference: ModelReference, config: Any) -> TaskName:
    own, model = Task.of(config, reference.manifest.usage).name, settings.model
    name = settings.task or _detected(settings, config, own, bool(reference.manifest.usage))
    if name == "generation":
        model_files.require_causal(reference.whole, config)
    elif not tasks.can_do(config, name):
        sees = tasks.can_do(config, "image-classification")
        reads = any(
            tasks.can_do(config, t) for t in ("text-classification", "sequence-to-sequence")
        )
        if not (sees or reads or model_files.is_causal(config)):
            raise UsageError(
                f"{model} is a {config.model_type} model, which the command cannot train to write "
                "or to classify. Use the library from Python."
            )
        wanted = "a folder of images for each class" if sees else "a data file"
        advice = "Leave out --task" if settings.task else f"Give it {wanted}"
        raise UsageError(
            f"{model} is a {config.model_type} model, so it cannot do {spoken(name)}. {advice}, "
            "or choose another model."
        )
    if reference.adapter and name != own:
        raise UsageError(
            f"{model} is an adapter for {spoken(own)}. For another task, first make a whole model "
            "of it with `snugfit export --format merged`."
        )
    return name


def _detected(settings: Settings, config: Any, own: TaskName, is_run: bool) -> TaskName:
    path, sees = settings.data, tasks.can_do(config, "image-classification")
    reads = tasks.can_do(config, "text-classification")
    if (sees and not reads and (path is None or path.is_dir())) or (path and has_images(path)):
        return "image-classification"
    if tasks.can_do(config, "sequence-to-sequence"):
        return "sequence-to-sequence"
    data = DataFiles.at(path, settings.reading) if path else None
    if (
        model_files.is_causal(config)
        and own == "generation"
        and not _looks_labelled(settings, data)
    ):
        return "generation"
    if own in TEXT_LABELLING[1:] and (is_run or data is None):
        return own
    if data is None or data.is_text or not reads:
        return "text-classification"
    if (resumed := resumed_task(settings.out)) and resumed.name in TEXT_LABELLING:
        return resumed.name
    detect = partial(detect_columns, asked=settings.columns)
    columns = data.row_log().detected(data.usual_head, detect)
    if len(columns.labels) > 1:
        return "multi-label-classification"
    try:
        return survey_of(data, columns).forms.task()
    except RowError as error:
        raise UsageError(f"{data.path}: {error}") from None


def _looks_labelled(settings: Settings, data: DataFiles | None) -> bool:
    if settings.pair_field or settings.label_field:
        return True
    if data is None or settings.prompt_field or settings.answer_field or settings.messages_field:
        return False
    names = {*map(plain, data.usual_fields)}
    if has_answers(data.usual_fields) or len(names) < 2:
        return False
    is_table = data.readers[0].kind in ("table", "excel")
    return bool(names & {*LABELS}) if is_table else bool(names & {"label", "labels"})
