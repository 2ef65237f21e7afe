"""Builds the report's charts, as the plain data that Plotly draws."""

import html
import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from snugfit.sizes import MIB, format_size

Figure = dict[str, Any]
Line = Mapping[str, Any]

_BLUE, _ORANGE, _RED, _INK, _GRID = "#2f6fde", "#e8830c", "#d1343b", "#1f2933", "#e8ebef"
_ARENA_COLOURS = ("#2f6fde", "#e8830c", "#2aa876", "#8a63d2", "#e6c229")
# What lasts is pale and what a step makes is strong. The reserve, which may go unused, is hatched.
_OUTSIDE_COLOURS = {
    "weights": "#b7d3f6",
    "optimizer state": "#f7cfa1",
    "accumulated gradients": "#d8c8f2",
    "buffers for the workers": "#b2e3cf",
    "what eager code saves": "#f4bfc8",
}
_GREY, _RESERVE = "#cfd5dd", "reserve for kernels"
_HATCHING = {"shape": "/", "size": 6, "fgcolor": "#9aa5b1", "bgcolor": "white"}
_SMOOTHED_SHARE = 0.02
_ROW_PIXELS, _MOST_NAMES = 17, 48


def as_text(name: str) -> str:
    """Escape a name, since Plotly interprets tags and entities in any label."""
    return html.escape(name, quote=False)


def _figure(traces: list[dict[str, Any]], x: str, y: Mapping[str, Any], **layout: Any) -> Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    return {
        "data": traces,
        "layout": {
            "height": 290,
            "margin": {"l": 50, "r": 16, "t": 12, "b": 40},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": _INK},
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
            "hovermode": "x unified",
            "xaxis": axis | {"title": {"text": x}},
            "yaxis": axis | dict(y),
        }
        | layout,
    }


def _series(lines: Sequence[Line], key: str, name: str, colour: str, **more: Any) -> dict[str, Any]:
    having = [line for line in lines if line.get(key) is not None]
    points = {"x": [line["step"] for line in having], "y": [line[key] for line in having]}
    mode = "lines" if len(having) > 1 else "markers"
    return points | {"name": name, "mode": mode, "line": {"color": colour}} | more


def _rule(axis: str, place: float, colour: str, text: str = "") -> dict[str, Any]:
    """Return a dashed line across the chart, at `place` on `axis`."""
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": place, f"{axis}1": place, f"{other}0": 0, f"{other}1": 1}
    label = {"text": text, "font": {"color": colour}, "textposition": "start", "textangle": 0}
    label |= {"xanchor": "left", "yanchor": "bottom" if axis == "y" else "top", "padding": 4}
    if axis == "x":
        label["textposition"] = "end"
    line = {"color": colour, "width": 1.2, "dash": "dash"}
    return ends | {"type": "line", f"{other}ref": "paper", "line": line, "label": label}


def _changes(events: Sequence[Line]) -> list[dict[str, Any]]:
    return [_rule("x", line["step"] + 0.5, "#758396") for line in events if "change" in line]


def loss(metrics: Sequence[Line], events: Sequence[Line]) -> Figure:
    raw = _series(metrics, "loss", "each step", "#bcd0f5")
    width = max(round(len(raw["y"]) * _SMOOTHED_SHARE), 1)
    windows = (raw["y"][max(i - width, 0) : i + width + 1] for i in range(len(raw["y"])))
    smooth = [sum(window) / len(window) for window in windows]
    traces = [
        raw,
        raw | {"y": smooth, "name": "running mean", "line": {"color": _BLUE}},
        _series(metrics, "eval_loss", "held out", _ORANGE, mode="lines+markers"),
    ]
    axis = {"title": {"text": "loss"}, "rangemode": "tozero", "hoverformat": ".4f"}
    shown = [trace for trace in traces if trace["x"]]
    return _figure(shown, "step", axis, shapes=_changes(events), height=340)


def accuracy(metrics: Sequence[Line]) -> Figure | None:
    trace = _series(metrics, "eval_accuracy", "held out", _ORANGE, mode="lines+markers")
    axis = {"title": {"text": "held-out accuracy"}, "tickformat": ".1%"}
    return _figure([trace], "step", axis) if trace["x"] else None


def learning_rate(metrics: Sequence[Line], events: Sequence[Line]) -> Figure | None:
    trace = _series(metrics, "learning_rate", "learning rate", _BLUE)
    axis = {"title": {"text": "learning rate"}, "rangemode": "tozero", "exponentformat": "e"}
    return (
        _figure([trace], "step", axis, shapes=_changes(events), height=220) if trace["x"] else None
    )


def gradient_norm(metrics: Sequence[Line], clip_norm: object) -> Figure | None:
    trace = _series(metrics, "grad_norm", "before clipping", _BLUE)
    if not trace["x"]:
        return None
    axis = {"title": {"text": "gradient norm"}, "rangemode": "tozero", "hoverformat": ".3g"}
    rules = []
    if isinstance(clip_norm, int | float) and 0 < clip_norm < max(trace["y"]):
        rules.append(_rule("y", clip_norm, _RED, "clipped to this"))
    return _figure([trace], "step", axis, shapes=rules, height=220)


def step_time(metrics: Sequence[Line], events: Sequence[Line]) -> Figure:
    trace = _series(metrics, "step_seconds", "seconds", _BLUE)
    axis = {"title": {"text": "seconds a step"}, "rangemode": "tozero", "hoverformat": ".3f"}
    return _figure([trace], "step", axis, shapes=_changes(events))


def _against_budget(most_bytes: float, budget_bytes: int | None) -> tuple[Line, list[Line]]:
    highest = max(most_bytes, budget_bytes or 0) / MIB * 1.14
    axis = {"title": {"text": "MiB"}, "range": [0, highest], "hoverformat": ",.0f"}
    if not budget_bytes:
        return axis, []
    return axis, [_rule("y", budget_bytes / MIB, _RED, f"budget, {format_size(budget_bytes)}")]


def peaks(metrics: Sequence[Line], events: Sequence[Line], budget_bytes: int | None) -> Figure:
    trace = _series(metrics, "peak_bytes", "measured peak", _BLUE)
    axis, rules = _against_budget(max(trace["y"], default=0), budget_bytes)
    trace["y"] = [nbytes / MIB for nbytes in trace["y"]]
    return _figure([trace], "step", axis, shapes=[*rules, *_changes(events)])


def memory(record: Line, budget_bytes: int | None) -> Figure:
    seconds, outside = record["seconds"], record["outside"]
    steady = {name: [nbytes] * len(seconds) for name, nbytes in outside.items()}
    parts = [
        *(((name, sizes), _OUTSIDE_COLOURS.get(name, _GREY)) for name, sizes in steady.items()),
        *zip(record["arena"].items(), _ARENA_COLOURS, strict=False),
    ]
    traces = [
        {"x": seconds, "y": [round(n / MIB, 2) for n in sizes], "name": as_text(name)}
        | {"stackgroup": "all", "mode": "lines", "line": {"width": 0}, "fillcolor": colour}
        | ({"fillpattern": _HATCHING} if name == _RESERVE else {})
        for (name, sizes), colour in parts
        if any(sizes)
    ]
    fullest = max(map(sum, zip(*record["arena"].values(), strict=True)))
    axis, rules = _against_budget(sum(outside.values()) + fullest, budget_bytes)
    rules.append(_rule("x", record["backward_seconds"], "#52606d", "backward"))
    return _figure(traces, "predicted seconds into the step", axis, shapes=rules, height=340)


def short_names(names: Sequence[str]) -> list[str]:
    """Remove the prefix that most of the names share, such as `base_model.model.`."""
    columns = zip(*(name.split(".")[:-1] for name in names[:-2] or names), strict=False)
    start = "".join(f"{parts[0]}." for parts in takewhile(lambda x: len(set(x)) == 1, columns))
    return [name.removeprefix(start) or "(the model)" for name in names]


def heat_map(
    samples: Sequence[Line], events: Sequence[Line], names: Sequence[str], key: str, scale: str
) -> Figure | None:
    """The first layer is at the bottom. What was not measured, as in a frozen layer, is blank."""
    measured = ("gradient", "update", "variance")
    shown = [
        i for i in range(len(names)) if any(s[k][i] is not None for s in samples for k in measured)
    ]
    figures = [[sample[key][i] for sample in samples] for i in shown]
    known = sorted(figure for row in figures for figure in row if figure)
    if not known:
        return None
    # Clip at the first percentile, or the tiny values of a warm-up would take most of the scale.
    low, high = math.log10(known[len(known) // 100]), math.log10(known[-1])
    labels = [*map(as_text, short_names([names[i] for i in shown]))]
    powers = range(math.ceil(low), math.floor(high) + 1)
    ticks = list(powers) if len(powers) > 1 else [low, high]
    heat = {
        "type": "heatmap",
        "x": [sample["step"] for sample in samples],
        "y": list(range(len(shown))),
        "z": [
            [x if x is None else round(math.log10(x), 3) if x else low for x in r] for r in figures
        ],
        "customdata": figures,
        "hovertemplate": "%{y}<br>step %{x}: %{customdata:.3g}<extra></extra>",
        "hoverongaps": False,
        "zmin": low,
        "zmax": max(high, low + 0.01),
        "colorscale": scale,
        "ygap": 1,
        "colorbar": {
            "thickness": 10,
            "tickvals": ticks,
            "ticktext": [f"{10**t:.0e}" for t in ticks],
        },
    }
    rows = {names[i]: row for row, i in enumerate(shown)}
    traces = [heat, *(_marks(events, rows, kind) for kind in ("frozen", "unfrozen"))]
    every = -(-len(shown) // _MOST_NAMES)
    axis = {
        "tickvals": list(range(0, len(shown), every)),
        "ticktext": labels[::every],
        "showgrid": False,
        "range": [-0.5, len(shown) - 0.5],
    }
    height = 90 + _ROW_PIXELS * min(len(shown), _MOST_NAMES)
    layout = {"hovermode": "closest", "plot_bgcolor": "#eef0f3", "showlegend": True}
    return _figure([t for t in traces if t["x"]], "step", axis, height=height, **layout)


def _marks(events: Sequence[Line], rows: Mapping[str, int], kind: str) -> dict[str, Any]:
    points = [
        (line["step"] + 0.5, rows[name])
        for line in events
        for name in line.get("change", {}).get(kind, ())
        if name in rows
    ]
    symbol, colour = ("x", _RED) if kind == "frozen" else ("triangle-right", _ORANGE)
    return {
        "x": [x for x, _ in points],
        "y": [y for _, y in points],
        "name": kind,
        "mode": "markers",
        "marker": {"symbol": symbol, "color": colour, "size": 9},
        "hovertemplate": f"{kind} after step %{{customdata}}<extra></extra>",
        "customdata": [int(x) for x, _ in points],
    }


def quantization(tensors: Sequence[Line]) -> Figure:
    common = {
        "x": list(range(1, len(tensors) + 1)),
        "text": [f"{as_text(tensor['name'])}, {tensor['bits']} bits" for tensor in tensors],
        "mode": "markers",
        "hovertemplate": "%{text}: %{y:.2%}",
    }
    kinds = (("error", "of the weight", _BLUE), ("output_error", "of its layer's output", _ORANGE))
    traces = [
        common | {"y": errors, "name": name, "marker": {"color": colour, "size": 5}}
        for key, name, colour in kinds
        if any(errors := [tensor[key] for tensor in tensors])
    ]
    axis = {"title": {"text": "relative error"}, "tickformat": ".0%", "rangemode": "tozero"}
    return _figure(traces, "tensor, in the model's order", axis, hovermode="closest")
