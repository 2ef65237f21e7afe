"""Puts a run's figures and facts into one HTML page that needs no network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePath
from typing import Any

import jinja2

from snugfit.errors import needing
from snugfit.names import METRIC_FORMATS, listed_layers
from snugfit.report import figures
from snugfit.report.figures import Line
from snugfit.sizes import KIB, format_duration, format_size
from snugfit.version import VERSION

_HEAT_MAPS = {
    "gradient": ("Mean absolute gradient", "Viridis"),
    "update": ("Mean absolute update", "Viridis"),
    "variance": ("Variance of the output", "Cividis"),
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
        heat_titles={key: title for key, (title, _) in _HEAT_MAPS.items()},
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
        "time": figures.step_time(metrics, events),
        "peaks": figures.peaks(metrics, events, budget_bytes),
    }
    if details.get("memory"):
        found["memory"] = figures.memory(details["memory"], budget_bytes)
    if details.get("quantization"):
        found["quantization"] = figures.quantization(details["quantization"]["tensors"])
    for key, (_, scale) in _HEAT_MAPS.items():
        found[key] = figures.heat_map(data.samples, events, names, key, scale)
    return found


def _facts(data: ReportData, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    metrics, budget_bytes = data.metrics, data.details.get("budget_bytes")
    start = data.details.get("start", {})
    planned = f" of {settings['steps']:,}" if settings.get("steps") else ""
    yield "Steps", f"{metrics[-1]['step']:,}{planned}"
    yield "Time in steps", format_duration(data.seconds)
    budget = f" of {format_size(budget_bytes)}" if budget_bytes else ""
    yield "Peak memory", f"{format_size(data.peak_bytes)}{budget}"
    if evaluated := [line for line in metrics if line.get("eval_loss") is not None]:
        for name, form in {"loss": "loss {:.4f}", **METRIC_FORMATS}.items():
            title, number = form.rsplit(" ", 1)
            before, after = (x.get(f"eval_{name}") for x in (start, evaluated[-1]))
            if after is not None:
                shown = (number.format(x) for x in (before, after) if x is not None)
                yield f"Held-out {title}", " → ".join(shown)
    else:
        yield "Last loss", f"{metrics[-1]['loss']:.4f}"


def _happenings(events: Sequence[Line]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each finding and each change."""
    for line in events:
        yield from (("finding", text) for text in line.get("findings", ()))
        for kind, verb in (("frozen", "froze"), ("unfrozen", "unfroze")):
            if names := line.get("change", {}).get(kind):
                yield "change", f"After step {line['step']:,}: {verb} {listed_layers(names)}."
