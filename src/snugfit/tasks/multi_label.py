"""The task of giving a text any number of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from snugfit.data.label_parsing import LabelKind
from snugfit.data.labelled_examples import LabelledExamples
from snugfit.inference.evaluator import BatchMetrics
from snugfit.options.inference import THRESHOLD, PredictOptions
from snugfit.tasks.classifier import Ranking, mean_of_labelled
from snugfit.tasks.text_classification import TEXT_OPTIONS, TextClassification


class MultiLabelClassification(TextClassification):
    name, problem_type = "multi-label-classification", "multi_label_classification"
    label_kind, label_smoothing = LabelKind.CLASSES, None
    options = TEXT_OPTIONS | {"labels", "top_k", "threshold"}

    def first_scores(self, examples: LabelledExamples) -> torch.Tensor:
        """Each class's log-odds."""
        shares = torch.from_numpy(examples.classes.mean(0, dtype=np.float64))
        return shares.logit(1 / (len(examples) + 2))

    def head_purpose(self) -> str:
        return f"{super().head_purpose()}, several at a time"

    def loss(
        self, scores: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0
    ) -> torch.Tensor:
        errors = F.binary_cross_entropy_with_logits(scores, labels.nan_to_num(), reduction="none")
        return mean_of_labelled(errors, labels)

    def target_text(self, target: Any) -> str:
        return ", ".join(name for name, has in zip(self.labels, target, strict=True) if has)

    def score_metrics(self, scores: torch.Tensor, labels: torch.Tensor) -> BatchMetrics:
        found, true = scores > 0, labels > 0
        counts = (found, true, found & true, (found == true).all(1))
        return BatchMetrics(self.loss(scores, labels).item(), [n.sum().item() for n in counts])

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        found, true, both, accuracy = means
        return {"f1": 2 * both / (found + true) if found + true else 1.0, "accuracy": accuracy}

    def probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.sigmoid()

    def verdict(self, ranking: Ranking, options: PredictOptions) -> tuple[str, dict[str, Any]]:
        least = THRESHOLD if options.threshold is None else options.threshold
        chosen = {name: share for name, share in ranking if share >= least}
        return ", ".join(chosen), {"labels": [*chosen], "probabilities": [*chosen.values()]}
