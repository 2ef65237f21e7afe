"""A contestant in a process of its own, which takes a step when it is told to."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def answer(**facts: object) -> None:
    """From the contestant's side."""
    print(json.dumps(facts), flush=True)


class Contestant:
    def __init__(
        self, name: str, arguments: list[str], variables: dict[str, str] | None = None
    ) -> None:
        """The first of the `arguments` is a script beside this one."""
        self.name, self.seconds, self.losses = name, [], []
        command = [sys.executable, str(Path(__file__).with_name(arguments[0])), *arguments[1:]]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (variables or {}),
        )
        self.opening = self.listen()

    @property
    def loss(self) -> float:
        return self.losses[-1]

    def listen(self) -> dict[str, Any]:
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"The contestant {self.name} failed; its error is above.")
        return json.loads(line)

    def step(self) -> float:
        print(file=self.process.stdin, flush=True)
        facts = self.listen()
        self.seconds.append(facts["seconds"])
        self.losses.append(facts["loss"])
        return facts["seconds"]

    def peak_mib(self) -> float:
        """So far. Linux alone says."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 2**10

    def finish(self) -> float:
        """The peak resident memory, in MiB."""
        self.process.stdin.close()
        usage = os.wait4(self.process.pid, 0)[2]
        return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
