"""What each lever is worth: it is switched off, with all the others on.

The time is against snugfit with none off, under the same budget and in turn with it. The smallest
budget is the peak of a step under "min". "twister" is the dropout kernel, which needs a C compiler.
"""

import argparse

from processes import Contestant
from standings import ratio
from workloads import WORKLOADS

from snugfit.planner.config import LEVERS
from snugfit.system import cpu_name

# Each has room for its weights, so that it can run without paging.
BUDGETS = {"smollm2": "1536MiB", "gpt2": "2560MiB", "distilbert": "1600MiB"}


def started(workload: str, name: str, budget: str) -> Contestant | None:
    """After its first step, or None if the budget is refused."""
    contestant = Contestant(name, ["contestant.py", workload, name, budget])
    if "refused" in contestant.opening:
        contestant.finish()
        return None
    contestant.step()
    return contestant


def least_mib(workload: str, name: str) -> float:
    return started(workload, name, "min").finish()


def compare(workload: str, levers: list[str], steps: int) -> None:
    print(f"\n{WORKLOADS[workload].title}, under {BUDGETS[workload]}\n")
    print("| Off | Step time | Smallest budget, MiB |\n|---|---|---|")
    print(f"| None | 1 | {least_mib(workload, 'snugfit'):.0f} |")
    whole = started(workload, "snugfit", BUDGETS[workload])
    for lever in levers:
        name, time = f"snugfit-{lever}", "Does not fit"
        if other := started(workload, name, BUDGETS[workload]):
            rounds = [(other.step(), whole.step()) for _ in range(steps)]
            time = ratio(*({"seconds": seconds} for seconds in zip(*rounds, strict=True)))
            other.finish()
        print(f"| `{lever}` | {time} | {least_mib(workload, name):.0f} |", flush=True)
    whole.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BUDGETS, default=["smollm2", "gpt2"])
    choices = [*(lever for lever in LEVERS if lever != "graph_replay"), "twister"]
    parser.add_argument("--levers", nargs="+", choices=choices, default=choices)
    parser.add_argument("--steps", type=int, default=3, help="timed steps for each contestant")
    arguments = parser.parse_args()
    print(cpu_name())
    for workload in arguments.only:
        compare(workload, arguments.levers, arguments.steps)


if __name__ == "__main__":
    main()
