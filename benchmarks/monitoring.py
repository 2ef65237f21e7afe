"""What a `LayerMonitor` adds to a step, under `TrainStep` and in a plain loop.

A step's time varies by more than the monitor takes. So beside the ratio of whole steps, taken in
turn, it gives the time spent inside the monitor's own code, as a share of the rest of that step.
"""

import argparse
import statistics
import time
import warnings
from functools import wraps
from typing import Any

import torch
from workloads import WORKLOADS, adamw, build

import snugfit
from snugfit.transfer import statistics_collector

inside = {"seconds": 0.0, "depth": 0}


def timed(function: Any) -> Any:
    @wraps(function)
    def call(*args: Any) -> Any:
        start, inside["depth"] = time.perf_counter(), inside["depth"] + 1
        try:
            return function(*args)
        finally:
            inside["depth"] -= 1
            inside["seconds"] += (time.perf_counter() - start) * (not inside["depth"])

    return call


def stepper(name: str, is_planned: bool, is_monitored: bool) -> tuple[Any, Any]:
    model, batch = build(name)
    optimizer = adamw(model)
    monitor = snugfit.LayerMonitor(model, optimizer) if is_monitored else None
    if is_planned:
        step = snugfit.TrainStep(model, optimizer, monitor=monitor)
        return lambda: step(batch), monitor

    def plain() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return plain, monitor


def compare(name: str, is_planned: bool, rounds: int) -> None:
    (bare, _), (watched, monitor) = (stepper(name, is_planned, on) for on in (False, True))
    # Where the monitor stands decides whether the next step is sampled.
    kinds = {
        "none": (bare, 0),
        "sampled": (watched, 0),
        "between": (watched, statistics_collector.FIRST_STEPS),
    }
    seconds, shares = ({kind: [] for kind in kinds} for _ in range(2))
    bare(), watched()
    for number in range(rounds):
        for kind in sorted(kinds, reverse=bool(number % 2)):
            step, taken = kinds[kind]
            monitor.load_state_dict(monitor.state_dict() | {"steps": taken})
            start, inside["seconds"] = time.perf_counter(), 0.0
            step()
            seconds[kind].append(total := time.perf_counter() - start)
            shares[kind].append(inside["seconds"] / (total - inside["seconds"]))
    sampled, between = (statistics.median(shares[kind]) for kind in ("sampled", "between"))
    usual = between + (sampled - between) / statistics_collector.INTERVAL
    ratios = [a / b for a, b in zip(seconds["sampled"], seconds["none"], strict=True)]
    print(
        f"| {WORKLOADS[name].title} | {'TrainStep' if is_planned else 'plain loop'} | "
        f"{statistics.median(seconds['none']):.2f} | {sampled:.1%} | {usual:.2%} | "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--plain", action="store_true", help="in a plain loop instead")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore", snugfit.SnugfitWarning)
    torch.manual_seed(0)
    for method in (
        "see_output",
        "see_gradient",
        "see_change",
        "see_held_gradients",
        "copy_weights",
        "end_step",
    ):
        setattr(
            statistics_collector.StatisticsCollector,
            method,
            timed(getattr(statistics_collector.StatisticsCollector, method)),
        )
    print("| Workload | Step | Seconds | Every step | Default interval | Whole steps' ratio |")
    for workload in given.workloads:
        compare(workload, not given.plain, given.rounds)
