"""The race's results, as tables and as a picture."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peers
from workloads import WORKLOADS

Heats = dict[str, list[dict[str, Any]]]
Result = dict[str, Any]

SHARE = 0.4
_OURS = ("free", "matched", "share", "least")


def read(log: Path) -> Heats:
    heats: Heats = {}
    for line in log.read_text().splitlines() if log.exists() else ():
        heat = json.loads(line)
        heats.setdefault(heat["workload"], []).append(heat)
    return heats


def _ratios(one: Result, other: Result) -> list[float]:
    return [a / b for a, b in zip(one["seconds"], other["seconds"], strict=True)]


def ratio(one: Result, other: Result) -> str:
    """Of the steps of one round: the median and the range."""
    ratios = _ratios(one, other)
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _entries(heats: list[dict[str, Any]]) -> Iterator[tuple[str, Result, dict[str, Result]]]:
    """Each contestant with its heat's results. Eager is given once, from the first of the peers."""
    first = next((heat for heat in heats if heat["rivals"]), None)
    for heat in heats:
        for name, result in heat["results"].items():
            if name != "eager" or heat is first:
                yield name, result, heat["results"]


def _is_peer(name: str) -> bool:
    return name not in (*_OURS, "planning", "channels first", "limit")


def show(all_heats: Heats) -> None:
    for workload, heats in all_heats.items():
        print(f"\n{WORKLOADS[workload].title}; {heats[0]['machine']}\n")
        print("| Contestant | Peak, MiB | Step, s | Against eager | snugfit against it |")
        print("|---|---|---|---|---|")
        entries = [entry for entry in _entries(heats) if entry[0] != "limit"]
        for name, result, heat in sorted(entries, key=lambda e: -e[1]["peak_mib"]):
            title = peers.title(name) if _is_peer(name) else f"snugfit, {name}"
            against = ratio(heat["matched"], result) if _is_peer(name) else ""
            print(
                f"| {title} | {result['peak_mib']:.0f} | {statistics.median(result['seconds']):.2f}"
                f" | {ratio(result, heat['eager'])} | {against} |"
            )
        own = next(heat["results"] for heat in heats if not heat["rivals"])
        limit, least = own["limit"], own["least"]
        rate = limit["flops"] / statistics.median(limit["seconds"]) / 1e9
        print(f"\nThe limit is {limit['flops'] / 1e9:.0f} GFLOP at {rate:.0f} GFLOP/s.")
        print(f"With no budget, snugfit reaches {ratio(limit, own['free'])} of it.")
        needs = [r["peak_mib"] - r["imports_mib"] for name, r, _ in entries if _is_peer(name)]
        print(
            f"Above the imports, it needs {least['peak_mib'] - least['imports_mib']:.0f} MiB, "
            f"and the leanest peer {min(needs, default=0):.0f}."
        )


def require_budgets_kept(all_heats: Heats) -> None:
    over = [
        f"{workload} under {result['budget']}"
        for workload, heats in all_heats.items()
        for _, result, _ in _entries(heats)
        if (result["budget"] or "").endswith("MiB")
        and result["peak_mib"] > int(result["budget"].removesuffix("MiB"))
    ]
    if over:
        sys.exit(f"Over budget: {', '.join(over)}")


def _kind(name: str) -> str:
    if not _is_peer(name):
        return "snugfit" if name in _OURS else "snugfit, planning alone"
    tricks = ("compile", "checkpointing")
    return next((peers.TRICKS[trick] for trick in tricks if trick in name), "eager, tuned or not")


_STYLES = {
    "snugfit": {"color": "#0b7a53", "marker": "o", "linestyle": "-", "zorder": 3},
    "snugfit, planning alone": {"color": "#0b7a53", "marker": "o", "markerfacecolor": "white"},
    "eager, tuned or not": {"color": "#777777", "marker": "s"},
    "checkpointing": {"color": "#d1740f", "marker": "^"},
    "torch.compile": {"color": "#6b4fbb", "marker": "D"},
}


def plot(all_heats: Heats, path: Path) -> None:
    """Times are against eager's in the same round, for the machine's speed drifts between heats."""
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(2, 3, figsize=(11, 6), layout="constrained")
    for axes in grid.flat[len(all_heats) :]:
        axes.axis("off")
    for axes, (workload, heats) in zip(grid.flat, all_heats.items(), strict=False):
        points: dict[str, list[tuple[float, ...]]] = {kind: [] for kind in _STYLES}
        for name, result, heat in _entries(heats):
            ratios = _ratios(result, heat["eager"])
            middle = statistics.median(ratios)
            if name == "limit":
                floor = axes.axhline(middle, color="black", linestyle=":", label="the limit")
            elif name != "channels first":
                spread = (middle - min(ratios), max(ratios) - middle)
                points[_kind(name)].append((result["peak_mib"] / 1024, middle, *spread))
        for kind, found in points.items():
            if found:
                x, y, *spread = zip(*sorted(found), strict=True)
                style = {"linestyle": "", **_STYLES[kind]}
                axes.errorbar(x, y, spread, label=kind, markersize=5, elinewidth=0.6, **style)
        axes.set(title=WORKLOADS[workload].title, xlabel="Peak memory, GiB", xlim=(0, None))
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    for axes in grid[:, 0]:
        axes.set_ylabel("Step time against eager")
    handles = [*grid.flat[0].containers, floor]
    grid.flat[-1].legend(handles=handles, loc="center", frameon=False, title=heats[0]["machine"])
    figure.savefig(path, dpi=110)
