"""The forecast of `plan`, as text for people and as a record for programs."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from snugfit.sizes import counted, format_duration, format_size, format_wait

if TYPE_CHECKING:
    from snugfit.commands.plan import Forecast, Variation

_BAR_WIDTH = 40
# A smaller difference than this is within the error of a prediction.
_NOTABLE_SHARE = 0.03


def as_record(forecast: "Forecast") -> dict[str, Any]:
    plan = forecast.plan
    return {
        "fits": forecast.fits,
        "budget_bytes": forecast.budget_bytes,
        "peak_bytes": plan.peak_bytes,
        "eager_bytes": plan.eager_bytes,
        "minimum_bytes": forecast.minimum_bytes,
        "step_seconds": plan.step_seconds,
        "workers": forecast.network.workers,
        "network_seconds": forecast.network_seconds,
        "steps": forecast.steps,
        "job_seconds": forecast.job_seconds,
        "micro_batches": plan.micro_batches,
        "read_bytes": plan.read_bytes,
        "written_bytes": plan.written_bytes,
        "scratch_bytes": plan.scratch_bytes,
        "pinned_bytes": plan.pinned_bytes,
        "memory": dict(plan.parts()),
        "curve": [{"budget_bytes": b, "step_seconds": s} for b, s in forecast.curve],
        "alternatives": [asdict(alternative) for alternative in forecast.alternatives],
        "notes": [*plan.graph.notes, *plan.notes, *filter(None, [forecast.disk_trouble])],
    }


def as_text(forecast: "Forecast", verbose: bool) -> str:
    plan = forecast.plan
    lines = [] if forecast.fits else ["It does not fit. This would, without micro-batches:"]
    lines.append(plan.describe(verbose))
    if not plan.scratch_bytes:
        lines.append("A step writes nothing to disk.")
    if (network := forecast.network).workers > 1:
        lines.append(
            f"That is for each of {network.workers} workers. At "
            f"{8 * network.bytes_per_second / 1e6:,.0f} Mbit/s, "
            f"{format_duration(forecast.network_seconds)} of a step goes to the network."
        )
    if forecast.disk_trouble:
        lines.append(f"Warning: {forecast.disk_trouble}")
    if forecast.steps and forecast.job_seconds and forecast.fits:
        written = plan.written_bytes * forecast.steps if plan.scratch_bytes else 0
        lines.append(
            f"{counted(forecast.steps, 'step')} will take about "
            f"{format_wait(forecast.job_seconds)} from start to exit"
            f"{f', and write up to {format_size(written)}' if written else ''}."
        )
    smallest = f"The smallest budget is {format_size(forecast.minimum_bytes)}"
    if forecast.minimum_bytes < forecast.unsplit_minimum_bytes:
        smallest += f", or {format_size(forecast.unsplit_minimum_bytes)} without micro-batches"
    lines += ["", f"{smallest}. A step's time at each budget:", *_chart(forecast.curve)]
    if forecast.alternatives:
        lines += ["", "What would change it (the choice is yours):"]
        width = max(len(alternative.option) for alternative in forecast.alternatives)
        lines += [f"  {a.option:<{width}}  {_effect(a, forecast)}" for a in forecast.alternatives]
    return "\n".join(lines)


def _chart(curve: list[tuple[int, float]]) -> list[str]:
    slowest = max(seconds for _, seconds in curve)
    width = max(len(format_size(budget)) for budget, _ in curve)
    bars = ("#" * round(_BAR_WIDTH * seconds / slowest) for _, seconds in curve)
    return [
        f"  {format_size(budget):>{width}}  {bar:<{_BAR_WIDTH}}  {format_duration(seconds)}"
        for (budget, seconds), bar in zip(curve, bars, strict=True)
    ]


def _effect(alternative: "Variation", forecast: "Forecast") -> str:
    change = alternative.step_seconds / forecast.plan.step_seconds - 1
    verdict = f"{change:+.0%}" if abs(change) > _NOTABLE_SHARE else "no change"
    unsplit = " unsplit" if forecast.minimum_bytes < forecast.unsplit_minimum_bytes else ""
    return (
        f"about {format_duration(alternative.step_seconds)} a step ({verdict}), "
        f"and at least {format_size(alternative.minimum_bytes)}{unsplit}"
    )
