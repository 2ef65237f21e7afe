"""The task of giving a text, or a pair of texts, a number."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from snugfit.data import unlabelled_rows
from snugfit.data.label_parsing import LabelKind
from snugfit.data.labelled_examples import LabelledExamples, LabelledRows
from snugfit.errors import UsageError
from snugfit.inference.evaluator import BatchMetrics
from snugfit.inference.loaded_model import LoadedModel
from snugfit.options.inference import PredictOptions
from snugfit.tasks.base import Task, TrainingRequest
from snugfit.tasks.classifier import Classifier, Ranking, mean_of_labelled, unsupported_scores
from snugfit.tasks.text_classification import TEXT_OPTIONS, TextClassification


@dataclass(frozen=True)
class Regression(TextClassification):
    """The one label names the number, whose standard deviation is `spread`."""

    spread: float = 1.0

    name = problem_type = "regression"
    label_kind, label_smoothing, options = LabelKind.NUMBER, None, TEXT_OPTIONS

    @classmethod
    def from_usage(cls, usage: Mapping[str, Any]) -> Self:
        return replace(super().from_usage(usage), spread=usage.get("spread", 1))

    def usage(self) -> dict[str, Any]:
        return super().usage() | {"spread": self.spread}

    @classmethod
    def sample_labels(cls, own: Task) -> tuple[str, ...]:
        return own.labels if isinstance(own, cls) else ("0",)

    @classmethod
    def listed_labels(
        cls, request: TrainingRequest, found: LabelledRows, is_stream: bool, title: Path
    ) -> tuple[str, ...]:
        found.remarks += unlabelled_rows.doubt_among_numbers(found, title)
        return ()

    @classmethod
    def for_data(
        cls,
        request: TrainingRequest,
        found: LabelledRows,
        listed: Sequence[str],
        columns: Sequence[str],
        title: Path,
    ) -> tuple[Classifier, bool]:
        if not (spread := float(f"{np.std(np.array(found.labels)):.3g}")):
            raise UsageError(f"All the labels of {title} are one number. Check --label-field.")
        own, task = request.own_task, cls(tuple(columns), spread=spread)
        if not (isinstance(own, cls) and len(own.labels) == 1):
            return task, False
        return own if request.reference.manifest.usage.get("labels") else task, True

    @property
    def head_rate_scale(self) -> float:
        return self.spread

    def first_scores(self, examples: LabelledExamples) -> torch.Tensor:
        return torch.from_numpy(examples.classes.mean(0, dtype=np.float64))

    def head_purpose(self) -> str:
        return "a number"

    def loss(
        self, scores: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0
    ) -> torch.Tensor:
        """The squared error, in units of the labels' spread."""
        return mean_of_labelled(((scores - labels.nan_to_num()) / self.spread).square(), labels)

    def target_text(self, target: Any) -> str:
        return f"{target[0]:g}"

    def check_for_inference(self, model: LoadedModel) -> None:
        if len(self.labels) > 1:
            raise unsupported_scores(model)

    def score_metrics(self, scores: torch.Tensor, labels: torch.Tensor) -> BatchMetrics:
        x, y = scores.double(), labels.double()
        sums = [part.sum().item() for part in (x, y, x * x, y * y, x * y)]
        return BatchMetrics(self.loss(scores, labels).item(), sums)

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        x, y, xx, yy, xy = means
        spreads = math.sqrt(max((xx - x * x) * (yy - y * y), 0))
        error = math.sqrt(max(xx - 2 * xy + yy, 0))
        return {"rmse": error, "correlation": (xy - x * y) / spreads if spreads else 0.0}

    def probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        return scores

    def verdict(self, ranking: Ranking, options: PredictOptions) -> tuple[str, dict[str, Any]]:
        return f"{ranking[0][1]:.6g}", {"value": ranking[0][1]}
