"""Whole fine-tuning jobs on real data, from start to exit: snugfit's command against its peers.

snugfit has its default settings and an empty plan cache. Each peer then gets the same examples,
the same number of updates and the same hyperparameters. `snugfit eval` scores every result. Each
outcome goes to a file, and is then not run again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import peers

from snugfit.system import cpu_name


@dataclass(frozen=True)
class Job:
    title: str
    model: str
    data: str
    options: tuple[str, ...]
    rivals: tuple[str, ...]
    rows: int | None = None
    held_out_rows: int = 10_000


_GROUPED = "grouped+tcmalloc"
JOBS = {
    "small": Job(
        "SmolLM2-135M, LoRA, {} GSM8K rows, batches of 4",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "gsm8k/{}.jsonl",
        ("--batch-size", "4", "--budget", "1280MiB"),
        (
            *("no compiler", _GROUPED, "single+tcmalloc", "tcmalloc", f"compile+{_GROUPED}"),
            *(f"checkpointing+{_GROUPED}", f"nf4+{_GROUPED}"),
        ),
        rows=120,
        held_out_rows=40,
    ),
    "large": Job(
        "SmolLM2-1.7B, LoRA, {} GSM8K rows, batches of 4",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "gsm8k/{}.jsonl",
        ("--batch-size", "4", "--budget", "1.5GiB"),
        (_GROUPED, "single+tcmalloc"),
        rows=64,
        held_out_rows=8,
    ),
    "mixture": Job(
        "granite-3.1-1b-a400m, LoRA, {} GSM8K rows, batches of 4",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "gsm8k/{}.jsonl",
        ("--batch-size", "4", "--budget", "900MiB"),
        (_GROUPED,),
        rows=24,
        held_out_rows=8,
    ),
    "classifier": Job(
        "all-MiniLM-L6-v2, full, Banking77",
        "sentence-transformers/all-MiniLM-L6-v2",
        "banking77/{}.csv",
        ("--full",),
        (_GROUPED, "tcmalloc"),
    ),
}
_SNUGFIT = [sys.executable, "-m", "snugfit"]
_AS_WITH_NO_COMPILER = (
    "import sys; from snugfit.cli.app import main; "
    "sys.modules['snugfit.native.compiled'] = sys.modules['snugfit.kernels.twister'] = None"
    "; main()"
)


def timed(command: list[Any], variables: dict[str, str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        caches = {"SNUGFIT_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        start = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | caches | variables, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit("The contestant failed; its error is above.")
    return {"seconds": seconds, "peak_mib": usage.ru_maxrss / 2**10}


def run(job: Job, name: str, folder: Path, settings: Any) -> dict[str, Any]:
    """A peer needs the `settings` of snugfit's run."""
    with tempfile.TemporaryDirectory() as temporary:
        data, out = folder / job.data.format("train"), Path(temporary) / "out"
        if job.rows:
            with data.open(encoding="utf-8") as lines:
                data = Path(temporary) / data.name
                data.write_text("".join(islice(lines, job.rows)), encoding="utf-8")
        if name in ("snugfit", "no compiler"):
            start = _SNUGFIT if name == "snugfit" else [sys.executable, "-c", _AS_WITH_NO_COMPILER]
            found = timed([*start, "train", job.model, data, *job.options, "--out", out], {})
            found["settings"] = json.loads((out / "run.json").read_text())["settings"]
        else:
            script = Path(__file__).with_name("job_peer.py")
            command = [sys.executable, script, name, json.dumps(settings), data, out]
            found = timed(command, peers.variables(name))
        held_out = [folder / job.data.format("test"), "--limit", str(job.held_out_rows)]
        scoring = [*_SNUGFIT, "eval", out, *held_out, "--precision", "float32", "--json"]
        return found | {"held_out": json.loads(subprocess.check_output(scoring))}


def show(job: Job, results: dict[str, Any]) -> None:
    ours = results["snugfit"]
    print(f"\n{job.title.format(job.rows)}; {ours['machine']}, {ours['settings']['precision']}\n")
    print(
        "| Contestant | Seconds | snugfit against it | Peak, MiB | Held out |\n" + "|---" * 5 + "|"
    )
    for name, found in sorted(results.items(), key=lambda item: item[1]["seconds"]):
        title = peers.title(name) if "settings" not in found else name
        scores = found["held_out"]
        score = f"{scores['accuracy']:.2%}" if "accuracy" in scores else f"{scores['loss']:.4f}"
        print(
            f"| {title} | {found['seconds']:.0f} | {ours['seconds'] / found['seconds']:.2f} "
            f"| {found['peak_mib']:.0f} | {score} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="the file of results")
    parser.add_argument("data", type=Path, help="a folder that has gsm8k/ and banking77/")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rivals", nargs="*", help="in place of each job's own")
    parser.add_argument("--rows", type=int, help="in place of each job's own number")
    given = parser.parse_args()
    log = json.loads(given.log.read_text()) if given.log.exists() else {}
    for key in given.only:
        job = replace(JOBS[key], rows=given.rows or JOBS[key].rows)
        results = log.setdefault(job.title.format(job.rows), {})
        for name in ("snugfit", *(job.rivals if given.rivals is None else given.rivals)):
            if name not in results:
                found = run(job, name, given.data, results.get("snugfit", {}).get("settings"))
                results[name] = found | {"machine": f"{cpu_name()}, {os.cpu_count()} cores"}
                given.log.write_text(json.dumps(log, indent=1))
        show(job, results)


if __name__ == "__main__":
    main()
