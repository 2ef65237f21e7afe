"""`details.json`: what a report needs, and only the running job knows."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from snugfit.checkpoint import atomic_files
from snugfit.data import hub_datasets
from snugfit.errors import DamageError
from snugfit.inference.evaluator import Evaluation
from snugfit.models import model_files, quantized_files
from snugfit.paths import DETAILS_NAME
from snugfit.planner.plan import Plan
from snugfit.report.memory import memory_record
from snugfit.summary.model_summary import ModelSummary
from snugfit.training.job import Job
from snugfit.training.model_card import public_name
from snugfit.training.run_report import DETAILS

_CONFUSIONS = 12
_KEPT = ("memory", "budget_bytes", "evaluation", "start")


class ReportDetails:
    """Make it before a checkpoint is restored, so that its summary is of the run's start."""

    def __init__(self, run: Path, job: Job, layers: list[str]) -> None:
        self._path = run / DETAILS_NAME
        self._record: dict[str, Any] = {
            "layers": layers,
            "summary": ModelSummary.from_module(job.model).table(),
            "quantization": _quantization(job),
            "sources": _sources(job),
        }
        self._budget_bytes = job.resources.budget_bytes

    def note_plan(self, plan: Plan) -> None:
        self._record |= {"memory": memory_record(plan), "budget_bytes": self._budget_bytes}

    def begin(self, done: int) -> None:
        """What an earlier command found stands, unless it is of a step that is taken again."""
        earlier: dict[str, Any] = {}
        with suppress(DamageError):
            earlier = DETAILS.read(self._path) if done else {}
        if (earlier.get("evaluation") or {}).get("step", 0) > done:
            del earlier["evaluation"]
        kept = {name: found for name, found in earlier.items() if name in _KEPT}
        layers = self._record["layers"] or earlier.get("layers", [])
        self._record = kept | self._record | {"layers": layers}
        self._write()

    def note_evaluation(self, found: Evaluation, step: int) -> None:
        confusions = found.confusions(_CONFUSIONS) if found.outcomes else None
        record = {"step": step, "examples": found.examples, "confusions": confusions}
        self._record["evaluation"] = record
        self._write()

    def note_start(self, metrics: dict[str, Any]) -> None:
        self._record["start"] = metrics
        self._write()

    @property
    def start_loss(self) -> float | None:
        loss = self._record.get("start", {}).get("eval_loss")
        return loss if isinstance(loss, int | float) else None

    def note_samples(self, samples: list[dict[str, str]]) -> None:
        self._record["samples"] = samples
        self._write()

    def _write(self) -> None:
        with atomic_files.writing(self._path):
            DETAILS.write(self._path, dict(sorted(self._record.items())))


def _sources(job: Job) -> dict[str, Any]:
    """What a model card may say of the model and the data."""
    given = job.options.given().get("data") or []
    paths = [*map(Path, given if isinstance(given, list) else [given])]
    names = [path.as_posix() for path in paths if hub_datasets.is_name(path)]
    scale = job.data.stream.scale if job.data.stream else 1
    return {
        "model": public_name(job.original.name),
        "datasets": names,
        "has_files": len(names) < len(job.options.sources),
        "examples": round(len(job.examples) * scale),
    }


def _quantization(job: Job) -> dict[str, Any] | None:
    """A model that was saved from the library has no report."""
    whole = job.reference.whole
    report = model_files.is_quantized(whole) and quantized_files.read_record(whole).get("report")
    if not report:
        return None
    keys = ("name", "bits", "error", "output_error")
    tensors = [{key: tensor[key] for key in keys} for tensor in report["tensors"]]
    return {key: report[key] for key in ("bytes_before", "bytes_after")} | {"tensors": tensors}
