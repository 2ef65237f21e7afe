"""The task of giving a text, or a pair of texts, one class."""

from functools import partial
from typing import Any, Self

from snugfit.data.column_detection import detect_columns
from snugfit.data.label_parsing import LabelKind
from snugfit.data.label_survey import survey_of
from snugfit.data.rows import RowError
from snugfit.errors import UsageError
from snugfit.tasks.base import TrainingRequest
from snugfit.tasks.classifier import Classifier
from snugfit.tasks.classifier_inputs import ReaderSetup, TextReader

TEXT_OPTIONS = frozenset({"text_field", "pair_field", "label_field", "max_length", "pair"})

_KINDS = {"regression": LabelKind.NUMBER, "multi_label_classification": LabelKind.CLASSES}


class TextClassification(Classifier):
    """This is also the base of the tasks that label a text in other ways."""

    name, model_class = "text-classification", "AutoModelForSequenceClassification"
    pipeline_tag = "text-classification"
    options = TEXT_OPTIONS | {"labels", "label_smoothing", "top_k"}
    batch_size = 32

    @classmethod
    def reader(cls, setup: ReaderSetup) -> TextReader:
        return TextReader(setup, cls.label_kind)

    @classmethod
    def of_model(cls, config: Any) -> Self | None:
        if (found := super().of_model(config)) is None:
            return None
        problem = "regression" if len(found.labels) == 1 else config.problem_type
        return found if _KINDS.get(problem, LabelKind.CLASS) is cls.label_kind else None

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        return _label_kind(request) is cls.label_kind


def _label_kind(request: TrainingRequest) -> LabelKind:
    """The kind of the model's own head if that is to be kept, or else of the data's labels."""
    own, data = request.own_task, request.files
    own_kind = own.label_kind if isinstance(own, TextClassification) else LabelKind.CLASS
    if own_kind is not LabelKind.CLASS and (request.reference.manifest.usage or data is None):
        return own_kind
    if data is None or data.is_text or not TextClassification.suits(request.config):
        return LabelKind.CLASS
    if isinstance(request.resumed_task, TextClassification):
        return request.resumed_task.label_kind
    detect = partial(detect_columns, asked=request.options.suiting(data).columns)
    columns = data.row_log().detected(data.usual_head, detect)
    if len(columns.labels) > 1:
        return LabelKind.CLASSES
    try:
        return survey_of(data, columns).forms.kind()
    except RowError as error:
        raise UsageError(f"{data.path}: {error}") from None
