"""Puts a run's figures and facts into one HTML page that needs no network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePath
from typing import Any, NamedTuple

import jinja2

from snugfit.errors import needing
from snugfit.names import METRIC_FORMATS, listed_layers
from snugfit.report import figures
from snugfit.report.figures import Line
from snugfit.sizes import KIB, format_duration, format_size
from snugfit.version import VERSION


class _HeatMap(NamedTuple):
    title: str
    scale: str
    reading: str


_HEAT_MAPS = {
    "gradient": _HeatMap(
        "Mean absolute gradient",
        "Viridis",
        "Good: rows that are steady or slowly darken. Bad: a row that keeps brightening (lower the "
        "learning rate), or one that is thousands of times below the rest (it learns nothing). "
        "Embeddings are dark by nature.",
    ),
    "update": _HeatMap(
        "Mean absolute update",
        "Viridis",
        "Good: all rows follow the learning rate up and down. Bad: a row that stays dark while the "
        "others are bright. It hardly changes, and could be frozen.",
    ),
    "variance": _HeatMap(
        "Variance of the output",
        "Cividis",
        "Good: each row keeps its colour, though rows may differ widely. Bad: a row that brightens "
        "without end (training diverges), or turns dark (its units have died).",
    ),
}


@dataclass(frozen=True)
class ReportData:
    """What a report shows. `metrics` and `samples` are downsampled for a long run.

    `seconds` and `peak_bytes` cover every step. `events` are the lines with a change or a finding.
    `gaps` say what could not be read.
    """

    title: str
    run: Mapping[str, Any]
    details: Mapping[str, Any]
    metrics: Sequence[Line]
    seconds: float
    peak_bytes: int
    samples: Sequence[Line]
    events: Sequence[Line]
    gaps: Sequence[str]


def render(data: ReportData, plotly: Iterator[str]) -> Iterator[str]:
    """`plotly` is what `plotly_script` gives."""
    text = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": format_size, "last_name": lambda path: PurePath(path).name}
    settings = data.run.get("settings", {})
    return environment.from_string(text).generate(
        data=data,
        details=data.details,
        settings={name: given for name, given in settings.items() if given not in (None, [])},
        facts=dict(_facts(data, settings)),
        happenings=list(_happenings(data.events)),
        figures={name: figure for name, figure in _figures(data).items() if figure},
        heat_maps=_HEAT_MAPS,
        plotly=plotly,
        version=VERSION,
    )


def plotly_script() -> Iterator[str]:
    """Yield Plotly's script in pieces, since a run writes its report within its budget."""
    with needing("plotly", "The report's charts"):
        return _pieces_of(resources.files("plotly").joinpath("package_data", "plotly.min.js"))


def _pieces_of(script: Traversable) -> Iterator[str]:
    with script.open(encoding="utf-8") as file:
        while piece := file.read(64 * KIB):
            yield piece


def _figures(data: ReportData) -> dict[str, figures.Figure | None]:
    metrics, events, details = data.metrics, data.events, data.details
    budget_bytes, names = details.get("budget_bytes"), details.get("layers", [])
    from_start = [{"step": 0, **details.get("start", {})}, *metrics]
    found = {
        "loss": figures.loss(from_start, events),
        "accuracy": figures.accuracy(from_start),
        "rate": figures.learning_rate(metrics, events),
        "norm": figures.gradient_norm(metrics, data.run.get("settings", {}).get("clip_norm")),
        "time": figures.step_time(metrics, events),
        "peaks": figures.peaks(metrics, events, budget_bytes),
    }
    if details.get("memory"):
        found["memory"] = figures.memory(details["memory"], budget_bytes)
    if details.get("quantization"):
        found["quantization"] = figures.quantization(details["quantization"]["tensors"])
    for key, kind in _HEAT_MAPS.items():
        found[key] = figures.heat_map(data.samples, events, names, key, kind.scale)
    return found


def _facts(data: ReportData, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    metrics, budget_bytes = data.metrics, data.details.get("budget_bytes")
    start = data.details.get("start", {})
    planned = f" of {settings['steps']:,}" if settings.get("steps") else ""
    yield "Steps", f"{metrics[-1]['step']:,}{planned}"
    yield "Time in steps", format_duration(data.seconds)
    budget = f" of {format_size(budget_bytes)}" if budget_bytes else ""
    yield "Peak memory", f"{format_size(data.peak_bytes)}{budget}"
    first, last = (f"{line['loss']:.4f}" for line in (metrics[0], metrics[-1]))
    yield "Training loss", f"{first} → {last}" if metrics[1:] else last
    if evaluated := [line for line in metrics if line.get("eval_loss") is not None]:
        result = evaluated[-1]
        if settings.get("early_stopping"):
            result = min(evaluated, key=lambda line: line["eval_loss"])
            yield "Best step", f"{result['step']:,}"
        for name, form in {"loss": "loss {:.4f}", **METRIC_FORMATS}.items():
            title, number = form.rsplit(" ", 1)
            before, after = (x.get(f"eval_{name}") for x in (start, result))
            if after is not None:
                shown = (number.format(x) for x in (before, after) if x is not None)
                yield f"Held-out {title}", " → ".join(shown)


def _happenings(events: Sequence[Line]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each finding and each change."""
    for line in events:
        yield from (("finding", text) for text in line.get("findings", ()))
        for kind, verb in (("frozen", "froze"), ("unfrozen", "unfroze")):
            if names := line.get("change", {}).get(kind):
                yield "change", f"After step {line['step']:,}: {verb} {listed_layers(names)}."
