"""A whole job of each task beyond plain fine-tuning, by snugfit and by its usual library.

Neither evaluates while it is timed. `snugfit eval` then scores the base and both results.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peers
import task_data
from jobs import timed

_SNUGFIT = [sys.executable, "-m", "snugfit"]
_PEERS = Path(__file__).with_name("task_peers.py")
_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"


class Job(NamedTuple):
    """`rows` are those to train on and to test on. `scoring` are options of `eval`."""

    model: str
    data: Callable[[Path, str, Path], task_data.Rows]
    rows: tuple[int | None, int | None]
    options: str
    scoring: str = ""


JOBS = {
    "preferences": Job(
        _SMOL.format("360M"),
        task_data.preferences,
        (64, 32),
        "--budget 1GiB",
        "--precision float32",
    ),
    "distillation": Job(
        _SMOL.format("135M"),
        task_data.sums,
        (64, 32),
        f"--budget 1280MiB --teacher {_SMOL.format('1.7B')}",
    ),
    "digits": Job(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        task_data.digits,
        (None, None),
        "--budget 1280MiB --image-size 512 --epochs 6 --lr 1e-3",
        "--generate --image-size 512",
    ),
    "speech": Job(
        "openai/whisper-small", task_data.speech, (40, 16), "--budget 1280MiB --language en"
    ),
    "pairs": Job(
        "sentence-transformers/all-MiniLM-L6-v2",
        task_data.pairs,
        (None, None),
        "--budget 1GiB --full --batch-size 1024",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with gsm8k, banking77 and sign_digits")
    parser.add_argument(
        "work", type=Path, help="a new folder for the data that is made, and the runs"
    )
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    given = parser.parse_args()
    for name in given.only:
        job, work = JOBS[name], given.work.resolve() / name
        work.mkdir(parents=True)
        train, test = (
            task_data.write(work / f"{split}.jsonl", job.data(given.data, split, work), count)
            for split, count in zip(("train", "test"), job.rows, strict=True)
        )
        run, options = work / "run", [*job.options.split(), "--holdout", "0"]
        found: dict[str, Any] = {
            "snugfit": timed([*_SNUGFIT, "train", job.model, train, *options, "--out", run], {})
        }
        settings = json.loads((run / "run.json").read_text())["settings"]
        peer = [sys.executable, _PEERS, name, json.dumps(settings), train, work / "peer"]
        found["peer"] = timed(peer, peers.variables("tcmalloc"))
        found["ratio"] = found["snugfit"]["seconds"] / found["peer"]["seconds"]
        models = {"after": run, "after the peer": work / "peer"}
        scoring = [test, "--json", *job.scoring.split()]
        # Before training, every reward is 0.
        base = {} if name == "preferences" else {"before": job.model}
        for title, model in (models | base).items():
            found[title] = json.loads(subprocess.check_output([*_SNUGFIT, "eval", model, *scoring]))
        print(name, json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
