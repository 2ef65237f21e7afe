"""Other kinds of model, and batches of many lengths, in half of eager PyTorch's peak memory.

The two take their steps in turn, each in its own process. Eager's peak is found first, in a short
run apart, and snugfit's budget is half of that unless the workload names one. For `lengths` the
time is that of all 100 steps, with all planning. For the others it is the median of the steps after
the first two.
"""

import argparse
import os
import statistics
import tempfile

from processes import Contestant
from workloads import BREADTH

from snugfit.system import cpu_name

WARM_UP_STEPS = 2


def eager_peak_mib(workload: str) -> float:
    """For `lengths`, that at the longest."""
    name = "smollm2" if workload == "lengths" else workload
    alone = Contestant("eager", ["contestant.py", name, "default"])
    for _ in range(2):
        alone.step()
    return alone.finish()


def compare(workload: str, steps: int) -> None:
    budget_mib = BREADTH[workload].budget_mib or int(eager_peak_mib(workload) / 2)
    eager, ours = (
        Contestant(name, ["contestant.py", workload, name, f"{budget_mib}MiB"])
        for name in ("default", "snugfit")
    )
    for _ in range(100 if workload == "lengths" else WARM_UP_STEPS + steps):
        eager.step()
        ours.step()
    if workload == "lengths":
        times = [sum(c.seconds) + c.opening["ready_seconds"] for c in (eager, ours)]
        ratio = times[1] / times[0]
    else:
        timed = [c.seconds[WARM_UP_STEPS:] for c in (eager, ours)]
        times = list(map(statistics.median, timed))
        ratio = statistics.median(b / a for a, b in zip(*timed, strict=True))
    peaks = [eager.finish(), ours.finish()]
    print(
        f"| {BREADTH[workload].title} | {peaks[0]:.0f} | {peaks[1]:.0f} of {budget_mib} | "
        f"{times[0]:.1f} | {times[1]:.1f} | {ratio:.2f} | {ours.opening['ready_seconds']:.0f} | "
        f"{eager.loss:.5f}, {ours.loss:.5f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BREADTH, default=list(BREADTH))
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    print(f"{cpu_name()}, {os.cpu_count()} cores")
    print("| Job | Eager, MiB | snugfit, MiB | Eager, s | snugfit, s | Ratio | Ready, s | Losses |")
    with tempfile.TemporaryDirectory() as os.environ["SNUGFIT_CACHE"]:
        for name in given.only:
            compare(name, given.steps)
