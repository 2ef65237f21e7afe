"""The share of a step that goes on checking that its trace still holds.

Each of the race's workloads gets a loss function of the user's own, so that it needs shadow runs.

    python benchmarks/soundness.py [WORKLOAD...]
"""

import statistics
import sys
import time
from unittest import mock

import small
import workloads

import snugfit
from snugfit.compiler.trace_checker import TraceChecker
from snugfit.system import cpu_name

WARM_UP_STEPS, SECONDS = 2, 10


def measure(title, model, batch, loss_fn):
    step = snugfit.TrainStep(model, workloads.adamw(model), loss_fn=loss_fn)
    shadow_run, checks, steps = TraceChecker.shadow_run, [], []

    def timed(*arguments):
        start = time.perf_counter()
        found = shadow_run(*arguments)
        checks.append(time.perf_counter() - start)
        return found

    for _ in range(WARM_UP_STEPS):
        step(batch)
    with mock.patch.object(TraceChecker, "shadow_run", timed):
        while sum(steps) < SECONDS:
            start = time.perf_counter()
            step(batch)
            steps.append(time.perf_counter() - start)
    check, whole = map(statistics.median, (checks, steps))
    print(f"| {title} | {1e3 * whole:.1f} | {1e3 * check:.1f} | {check / whole:.1%} |", flush=True)


if __name__ == "__main__":
    print(f"{cpu_name()}\n| Workload | Step, ms | Shadow run, ms | Share |")
    for name in sys.argv[1:] or workloads.WORKLOADS:
        model, batch = workloads.build(name)
        measure(workloads.WORKLOADS[name].title, model, batch, lambda m, b: m(**b).loss)
    for title, job in small.jobs().items():
        measure(title, *job)
