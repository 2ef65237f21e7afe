"""Makes the data of `task_jobs.py` from GSM8K, Banking77 and the photographs of sign digits."""

import csv
import json
import random
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

Rows = Iterator[dict[str, Any]]

_VOICES = ("en-us", "en-gb-scotland", "en-029", "en-us+f3")


def sums(data: Path, split: str, _out: Path) -> Rows:
    with (data / f"gsm8k/{split}.jsonl").open(encoding="utf-8") as lines:
        yield from map(json.loads, lines)


def preferences(data: Path, split: str, out: Path) -> Rows:
    """The worse answer has each result that it works out too high by one, wherever that stands."""
    for row in sums(data, split, out):
        results = set(re.findall(r"=(\d+)>>", row["answer"]))
        wrong = re.sub(r"\d+", lambda n, r=results: str(int(n[0]) + (n[0] in r)), row["answer"])
        if results:
            sides = {"chosen": row["answer"], "rejected": wrong}
            answers = {k: [{"role": "assistant", "content": text}] for k, text in sides.items()}
            yield {"prompt": [{"role": "user", "content": row["question"]}], **answers}


def digits(data: Path, split: str, _out: Path) -> Rows:
    paths = sorted((data / "sign_digits" / split.replace("test", "val")).glob("*/*"))
    random.Random(0).shuffle(paths)
    asked = [{"type": "image"}, {"type": "text", "text": "Which digit is signed?"}]
    for path in paths:
        yield {
            "images": [str(path.resolve())],
            "prompt": [{"role": "user", "content": asked}],
            "completion": [
                {"role": "assistant", "content": [{"type": "text", "text": path.parent.name}]}
            ],
        }


def _questions(data: Path, split: str) -> list[tuple[str, str]]:
    with (data / f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
        found = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(found)
    return found


def speech(data: Path, split: str, out: Path) -> Rows:
    """espeak-ng reads Banking77's questions quickly, in several voices."""
    for number, (text, _) in enumerate(_questions(data, split)):
        path, voice = out / f"{split}-{number}.wav", _VOICES[number % len(_VOICES)]
        command = ["espeak-ng", "-v", voice, "-s", "260", "-w", path, "--stdin"]
        subprocess.run(command, input=text.encode(), check=True)
        yield {"audio": str(path), "text": text}


def pairs(data: Path, split: str, _out: Path) -> Rows:
    """In training, a question goes with the next of its intent. In a test, with all the others."""
    by_intent = defaultdict(list)
    for text, intent in _questions(data, split):
        by_intent[intent].append(text)
    for texts in by_intent.values():
        if split == "test":
            yield from ({"anchor": text, "positive": texts[-10:]} for text in texts[:5])
        else:
            yield from (
                {"anchor": a, "positive": b}
                for a, b in zip(texts, texts[1:] + texts[:1], strict=True)
            )


def write(path: Path, rows: Iterable[dict[str, Any]], count: int | None) -> Path:
    path.write_text(
        "".join(json.dumps(row) + "\n" for row in islice(rows, count)), encoding="utf-8"
    )
    return path
