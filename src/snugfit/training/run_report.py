"""Reads a run's records, and writes its report. It needs no model, and changes nothing else."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from snugfit.checkpoint import atomic_files, versioned_json
from snugfit.errors import DamageError, UsageError
from snugfit.paths import DETAILS_NAME, REPORT_NAME
from snugfit.report.page import ReportData, plotly_script, render
from snugfit.sizes import counted
from snugfit.training.metrics import LAYERS_NAME, MetricsFile
from snugfit.training.run_folder import is_run, read_run

DETAILS = versioned_json.JsonFormat("snugfit details", 1)

_MOST_POINTS, _MOST_SAMPLES = 4000, 400
_MEASUREMENTS, _COLUMNS = ("loss", "step_seconds", "peak_bytes"), ("gradient", "update", "variance")
_OPTIONAL = ("learning_rate", "grad_norm")

Line = dict[str, Any]


def write_report(run: Path, say: Callable[[str], None], out: Path | None = None) -> Path:
    if not run.is_dir() or not is_run(run):
        raise UsageError(f"{run} is not a run's folder. Give the --out of `snugfit train`.")
    out = out or run / REPORT_NAME
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UsageError(f"--out names the page itself, such as {REPORT_NAME}, and not {out}.")
    plotly, gaps = plotly_script(), list[str]()
    described, details = read_run(run), _details(run, gaps)
    if described is None or not isinstance(described.get("settings"), dict):
        described = {}
        gaps.append(f"{run / 'run.json'} is missing or damaged, so the settings are left out.")
    metrics, seconds, peak_bytes = _Downsampled(_MOST_POINTS), 0.0, 0
    for line in _lines(MetricsFile(run), _is_metrics, gaps):
        metrics.add(line, is_notable="eval_loss" in line)
        seconds, peak_bytes = seconds + line["step_seconds"], max(peak_bytes, line["peak_bytes"])
    if not metrics.lines():
        raise UsageError(f"{run} has no steps to report yet. Let its train command go on first.")
    samples, events, count = _Downsampled(_MOST_SAMPLES), [], len(details.get("layers", ()))
    for line in _lines(MetricsFile(run, LAYERS_NAME), lambda x: _is_layers(x, count), gaps):
        if "gradient" in line and count:
            samples.add(line)
        if "change" in line or "findings" in line:
            events.append({key: line[key] for key in line.keys() - set(_COLUMNS)})
    data = ReportData(
        title=run.resolve().name,
        run=described,
        details=details,
        metrics=metrics.lines(),
        seconds=seconds,
        peak_bytes=int(peak_bytes),
        samples=samples.lines(),
        events=events,
        gaps=gaps,
    )
    with versioned_json.parsing(run / DETAILS_NAME):
        page = render(data, plotly)
    with (
        versioned_json.parsing(run / "run.json"),
        atomic_files.writing(out),
        atomic_files.replacing(out) as partial,
        partial.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.writelines(page)
    for gap in gaps:
        say(f"Warning: {gap}")
    return out


class _Downsampled:
    """Keeps at most `most` evenly spaced lines, and also the notable ones and the last."""

    def __init__(self, most: int) -> None:
        self._most, self._stride, self._count = most, 1, 0
        self._even: list[Line] = []
        self._notable: list[Line] = []
        self._last: list[Line] = []

    def add(self, line: Line, is_notable: bool = False) -> None:
        if is_notable:
            self._notable.append(line)
        if not self._count % self._stride:
            self._even.append(line)
        self._count, self._last = self._count + 1, [line]
        if len(self._even) > self._most:
            self._even, self._stride = self._even[::2], 2 * self._stride

    def lines(self) -> list[Line]:
        by_step = {line["step"]: line for line in (*self._even, *self._notable, *self._last)}
        return [by_step[step] for step in sorted(by_step)]


def _details(run: Path, gaps: list[str]) -> dict[str, Any]:
    try:
        details = DETAILS.read(path := run / DETAILS_NAME)
        with versioned_json.parsing(path):
            return details | {"layers": [*map(str, details["layers"])]}
    except DamageError as error:
        gaps.append(f"{error}, so the model, its layers and its plan are left out.")
        return {}


def _lines(file: MetricsFile, is_whole: Callable[[Line], bool], gaps: list[str]) -> Iterator[Line]:
    damaged = 0
    for line in file.lines():
        if line is not None and is_whole(line):
            yield line
        else:
            damaged += 1
    if damaged:
        gaps.append(f"{counted(damaged, 'damaged line')} of {file.path} had to be left out.")


def _is_number(item: object, least: float = -math.inf) -> bool:
    return isinstance(item, int | float) and least <= item and abs(item) < 1e300


def _is_metrics(line: Line) -> bool:
    optional = (key for key in line if key.startswith("eval_") or key in _OPTIONAL)
    given = [line[key] for key in optional if line[key] is not None]
    return all(map(_is_number, [*given, *map(line.get, _MEASUREMENTS)]))


def _is_layers(line: Line, count: int) -> bool:
    change = line.get("change", {})
    texts = [line.get("findings", []), *(change.values() if isinstance(change, dict) else [None])]
    columns = [line.get(key) for key in _COLUMNS] if "gradient" in line and count else []
    return all(isinstance(x, list) and all(isinstance(t, str) for t in x) for x in texts) and all(
        isinstance(x, list) and len(x) == count and all(n is None or _is_number(n, 0) for n in x)
        for x in columns
    )
