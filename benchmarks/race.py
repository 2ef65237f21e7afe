"""Peak memory and step time of snugfit, and of the other ways to save memory or time.

Each contestant has its own process, whose peak is read from the kernel when it ends. Those of one
heat take their steps in turn, so that a change in the machine's speed falls on all alike. Eager
PyTorch is in every heat, and so is snugfit, under the lowest peak that its peers have after
two steps. A heat takes up to 20 GiB. Its results go to a file, and it is then not run again.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import peers
import standings
from processes import Contestant
from workloads import WORKLOADS

from snugfit.system import cpu_name

_FAST = ("tcmalloc", "compile=1+tcmalloc")
_COMPILED = ("compile=0.5+tcmalloc", "compile=0.2+tcmalloc")
_WITH_ADAPTERS = (
    ("default", *_FAST, "chunked+tcmalloc"),
    (*_COMPILED, "checkpointing", "micro+chunked+tcmalloc"),
    ("checkpointing+chunked+tcmalloc", "checkpointing+chunked+micro+backward+trimmed"),
)
# Micro-batches would change what BatchNorm computes, and resnet-50 has no checkpointing.
HEATS = {
    "smollm2": _WITH_ADAPTERS,
    "gpt2": (
        _FAST,
        (*_COMPILED, "checkpointing"),
        ("micro+chunked+tcmalloc", "backward+chunked+tcmalloc"),
        ("checkpointing+chunked+backward+tcmalloc", "checkpointing+chunked+backward+trimmed"),
    ),
    "distilbert": (
        ("default", *_FAST, "backward+tcmalloc"),
        (*_COMPILED, "checkpointing", "micro+tcmalloc"),
        ("checkpointing+backward+tcmalloc", "checkpointing+backward+trimmed"),
    ),
    "resnet": (
        ("default", "tcmalloc", "nhwc+tcmalloc", "compile=1+nhwc+tcmalloc"),
        ("compile=0.5+nhwc+tcmalloc", "compile=0.2+nhwc+tcmalloc", "backward+nhwc+trimmed"),
    ),
    "long": (_FAST, (*_COMPILED, "checkpointing", "checkpointing+chunked+tcmalloc")),
}


def run_heat(
    workload: str, rivals: tuple[str, ...], eager: Contestant, steps: int, precision: str
) -> dict[str, Any]:
    """With no `rivals`, snugfit runs at budgets of its own, beside the limit."""

    def warm(name: str, set_up: str, budget: str = "") -> Contestant:
        arguments = ["contestant.py", workload, set_up, budget, precision]
        contestant = Contestant(name, arguments, peers.variables(set_up))
        if "refused" in contestant.opening:
            raise SystemExit(contestant.opening["refused"])
        # The first step makes the optimizer's state, so only the second has the whole peak.
        for _ in range(2):
            contestant.step()
        return contestant

    field = [warm(set_up, set_up) for set_up in rivals]
    if rivals:
        budgets = {"matched": f"{min(c.peak_mib() for c in (eager, *field)):.0f}MiB"}
    else:
        share = f"{standings.SHARE * eager.peak_mib():.0f}MiB"
        budgets = {"free": "", "share": share, "planning": share, "least": "min"}
    ours = "snugfit+nhwc" if workload == "resnet" else "snugfit"
    for name, budget in budgets.items():
        field.append(warm(name, ours + "-choose_kernels-fuse" * (name == "planning"), budget))
    if not rivals and ours != "snugfit":
        field.append(warm("channels first", "snugfit"))
    if not rivals:
        field.append(Contestant("limit", ["limit.py", workload, precision]))
    for _ in range(steps):
        for contestant in (eager, *field):
            contestant.step()
    return {
        c.name: {
            "peak_mib": c.peak_mib() if c is eager else c.finish(),
            "budget": budgets.get(c.name),
            "seconds": c.seconds[-steps:],
            "first_seconds": c.seconds[0],
            "losses": c.losses,
            **c.opening,
        }
        for c in (eager, *field)
    }


def race(workload: str, log: Path, steps: int, precision: str) -> None:
    done = [tuple(heat["rivals"]) for heat in standings.read(log).get(workload, [])]
    waiting = [rivals for rivals in ((), *HEATS[workload]) if rivals not in done]
    if not waiting:
        return
    eager = Contestant("eager", ["contestant.py", workload, "eager", "", precision])
    for _ in range(2):
        eager.step()
    for rivals in waiting:
        results = run_heat(workload, rivals, eager, steps, precision)
        machine = f"{cpu_name()}, {os.cpu_count()} cores, {precision}"
        heat = {"workload": workload, "rivals": rivals, "machine": machine, "results": results}
        with log.open("a") as file:
            print(json.dumps(heat), file=file)
    eager.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="the file of results")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps for each contestant")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--plot", type=Path, help="a picture to draw, with matplotlib")
    arguments = parser.parse_args()
    for workload in arguments.only:
        race(workload, arguments.log, arguments.steps, arguments.precision)
    heats = standings.read(arguments.log)
    standings.show(heats)
    if arguments.plot:
        standings.plot(heats, arguments.plot)
    standings.require_budgets_kept(heats)


if __name__ == "__main__":
    main()
