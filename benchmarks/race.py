"""Peak memory and step time of snugfit, beside eager PyTorch and gradient checkpointing.

Each contestant has its own process, whose peak is read from the kernel when it ends. They take
their steps in turn, so that a change in the machine's speed falls on all alike. All are alive at
once, which takes up to 14 GiB.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

from snugfit.runtime.system import processor_name

CONTESTANTS = {
    "eager": "eager PyTorch",
    "checkpointing": "gradient checkpointing",
    "snugfit": "snugfit",
    "snugfit-plain": "snugfit, no kernel choice",
}
WARM_UP_STEPS = 2


class Contestant:
    def __init__(self, name: str, arguments: list[str]) -> None:
        """The first of the `arguments` is a script beside this one."""
        self.name, self.seconds, self.loss = name, [], 0.0
        command = [sys.executable, str(Path(__file__).with_name(arguments[0])), *arguments[1:]]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.opening = self.listen()

    def listen(self) -> dict[str, Any]:
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"The contestant {self.name} failed; its error is above.")
        return json.loads(line)

    def step(self) -> None:
        print(file=self.process.stdin, flush=True)
        facts = self.listen()
        self.seconds.append(facts["seconds"])
        self.loss = facts["loss"]

    def finish(self) -> float:
        """The peak resident memory, in MiB."""
        self.process.stdin.close()
        usage = os.wait4(self.process.pid, 0)[2]
        return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def race(workload: str, names: list[str], steps: int) -> bool:
    """Prints a table, and returns whether snugfit kept its budget."""
    everyone = [
        Contestant(name, ["contestant.py", workload, name])
        for name in dict.fromkeys(["eager", *names])
    ]
    for _ in range(WARM_UP_STEPS + steps):
        for contestant in everyone:
            if "unsupported" not in contestant.opening:
                contestant.step()
    budget_mib, kept = WORKLOADS[workload].budget_mib, True
    print(f"\n{WORKLOADS[workload].title}; budget {budget_mib} MiB")
    print(
        f"  {'':26}{'peak MiB':>9}{'step s':>8}  {'against eager':<20}"
        f"{'ready s':>8}{'last loss':>11}"
    )
    for contestant in everyone:
        peak_mib, title = contestant.finish(), CONTESTANTS[contestant.name]
        if not contestant.seconds:
            print(f"  {title:26} not supported by this model")
            continue
        seconds, eager = contestant.seconds[WARM_UP_STEPS:], everyone[0].seconds[WARM_UP_STEPS:]
        ratios = [ours / theirs for ours, theirs in zip(seconds, eager, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(
            f"  {title:26}{peak_mib:9.0f}{statistics.median(seconds):8.2f}  {ratio:<20}"
            f"{contestant.opening['ready_seconds']:8.1f}{contestant.loss:11.4f}",
            flush=True,
        )
        kept &= peak_mib <= budget_mib or not contestant.name.startswith("snugfit")
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=5, help="timed steps for each contestant")
    parser.add_argument(
        "--against",
        nargs="+",
        choices=CONTESTANTS,
        default=list(CONTESTANTS),
        help="who races eager PyTorch",
    )
    arguments = parser.parse_args()
    print(f"{processor_name()}, {os.cpu_count()} cores; medians of {arguments.steps} steps")
    over = [
        workload
        for workload in arguments.only
        if not race(workload, arguments.against, arguments.steps)
    ]
    if over:
        sys.exit(f"Over budget: {', '.join(over)}")


if __name__ == "__main__":
    main()
