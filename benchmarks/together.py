"""The command under torchrun: its throughput, its memory, and its forecast against a slow link.

Each worker has one thread and a torchrun of its own, as on a machine of its own. A time is the
median of the steps after the first. For the link, the two are in network namespaces joined by a
veth pair that `tc` slows. That needs root and iproute2.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workloads import write_words

from snugfit.system import cpu_name

STEPS, ROUNDS = 4, 3
JOBS = {
    "SmolLM2-135M, LoRA, 4 x 256": (
        *("HuggingFaceTB/SmolLM2-135M-Instruct", "--lora=8", "--batch-size=4"),
    ),
    "gpt2, full, 2 x 256": ("openai-community/gpt2", "--full", "--batch-size=2"),
}
MBITS = dict(zip(JOBS, [(100, 20), (2000, 500)], strict=True))
_PORT, _NETWORK = 29517, "10.77.0"


def arguments_of(job: str, folder: Path) -> list[str]:
    model, *options = JOBS[job]
    usual = ["--max-length=256", f"--steps={STEPS}", "--threads=1", "--monitor-every=0"]
    return [model, str(folder / "words.txt"), *options, *usual]


def train(job: str, folder: Path, count: int, hosts: Sequence[str] = ()) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=folder) as out:
        command = ["-m", "snugfit", "train", *arguments_of(job, folder), f"--out={out}"]
        started = []
        for rank in range(count):
            inside = ["ip", "netns", "exec", hosts[rank]] if hosts else []
            address = f"{_NETWORK}.1" if hosts else "127.0.0.1"
            launcher = ["-m", "torch.distributed.run", f"--nnodes={count}", f"--node-rank={rank}"]
            launcher += [f"--master-addr={address}", f"--master-port={_PORT}"]
            own = {"GLOO_SOCKET_IFNAME": "slow" if hosts else "lo", "HF_HUB_OFFLINE": "1"}
            started.append(
                subprocess.Popen(
                    [*inside, sys.executable, *launcher, *command],
                    env=os.environ | own,
                    stdout=subprocess.DEVNULL,
                )
            )
        endings = [os.wait4(process.pid, 0) for process in started]
        if any(status for _, status, _ in endings):
            sys.exit(f"{job} failed; its error is above.")
        lines = metrics_of(Path(out))
    return {
        "seconds": seconds_of(lines),
        "losses": [line["loss"] for line in lines],
        "peaks_mib": [round(usage.ru_maxrss / 2**10) for _, _, usage in endings],
    }


def train_apart(job: str, folder: Path) -> float:
    """Two jobs side by side, each on half of the batch. No workers could be faster than that."""
    half = f"--batch-size={int(JOBS[job][-1].partition('=')[2]) // 2}"
    with tempfile.TemporaryDirectory(dir=folder) as out:
        command = [sys.executable, "-m", "snugfit", "train", *arguments_of(job, folder), half]
        runs = [Path(out, name) for name in "ab"]
        started = [
            subprocess.Popen([*command, f"--out={r}"], stdout=subprocess.DEVNULL) for r in runs
        ]
        if any([process.wait() for process in started]):  # noqa: C419
            sys.exit(f"{job} failed; its error is above.")
        return max(map(seconds_of, map(metrics_of, runs)))


def metrics_of(run: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]


def seconds_of(lines: list[dict[str, Any]]) -> float:
    return statistics.median(line["step_seconds"] for line in lines[1:])


def plan(job: str, folder: Path, *options: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "snugfit", "plan", *arguments_of(job, folder), *options]
    return json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)


def spread(ratios: Iterable[float]) -> str:
    low, middle, high = sorted(ratios)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def throughput(folder: Path, jobs: Iterable[str]) -> None:
    print("| Job | One worker, s | Two, s | Throughput | Apart | Peaks, MiB | Losses differ by |")
    for job in jobs:
        rounds, apart = [], []
        for _ in range(ROUNDS):
            rounds.append((train(job, folder, 1), train(job, folder, 2)))
            apart.append(rounds[-1][0]["seconds"] / train_apart(job, folder))
        together = spread(one["seconds"] / two["seconds"] for one, two in rounds)
        seconds = (
            statistics.median(r["seconds"] for r in runs) for runs in zip(*rounds, strict=True)
        )
        one, two = rounds[-1]
        gap = max(abs(a - b) for a, b in zip(one["losses"], two["losses"], strict=True))
        print(
            f"| {job} | {' | '.join(f'{s:.2f}' for s in seconds)} | {together} | "
            f"{spread(apart)} | {one['peaks_mib']}; {two['peaks_mib']} | {gap:.0e} |",
            flush=True,
        )


@contextmanager
def linked_hosts(mbit: int) -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    hosts = [f"snugfit-{os.getpid()}-{rank}" for rank in range(2)]
    try:
        for host in hosts:
            run(f"ip netns add {host}")
        run(f"ip link add name slow netns {hosts[0]} type veth peer name slow netns {hosts[1]}")
        for rank, host in enumerate(hosts):
            run(f"ip -n {host} address add {_NETWORK}.{rank + 1}/24 dev slow")
            for device in ("lo", "slow"):
                run(f"ip -n {host} link set dev {device} up")
            slowed = f"rate {mbit}mbit burst {max(mbit // 2, 32)}kb latency 50ms"
            run(f"tc -n {host} qdisc add dev slow root tbf {slowed}")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], check=False)


def link(folder: Path, jobs: Iterable[str]) -> None:
    print("| Job | Mbit/s | Forecast, s | Of that, waiting | Measured, s | Error |")
    for job in jobs:
        for mbit in MBITS[job]:
            facts = plan(job, folder, "--workers=2", f"--bandwidth={mbit}Mbit")
            with linked_hosts(mbit) as hosts:
                seconds = train(job, folder, 2, hosts)["seconds"]
            print(
                f"| {job} | {mbit} | {facts['step_seconds']:.2f} | {facts['network_seconds']:.2f} "
                f"| {seconds:.2f} | {facts['step_seconds'] / seconds - 1:+.0%} |",
                flush=True,
            )


def main() -> None:
    parts = {"throughput": throughput, "link": link}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--job", default="", help="only those whose names have this")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SNUGFIT_CACHE"] = folder
        write_words(Path(folder, "words.txt"))
        for model, *_ in JOBS.values():
            # The workers have no way to the hub.
            command = ["-m", "snugfit", "predict", model, "Hello", "--max-new-tokens=1"]
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
        for name in arguments.only:
            parts[name](Path(folder), [job for job in JOBS if arguments.job in job])


if __name__ == "__main__":
    main()
