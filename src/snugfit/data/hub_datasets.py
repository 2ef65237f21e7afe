"""Fetches a Hugging Face data set into a folder, which is then read like any other.

`datasets` never frees its memory, so it runs in a subprocess that ends before any model is opened.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from snugfit.data.dataset_files import HELD_OUT_PARTS
from snugfit.data.formats import files
from snugfit.errors import UsageError
from snugfit.paths import cache_folder

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
TRAINING, HELD_OUT = "train", "(held out)"


def is_name(path: Path) -> bool:
    """Whether `path` looks more like a data set's name than like a mistyped path."""
    is_local = any(map(os.path.exists, (path, Path(*path.parts[:1]))))
    has_suffix = re.fullmatch(r"\.[a-z]+", path.suffix.lower())
    is_file = has_suffix or files.suffix_of(path) in files.KINDS
    return not is_local and not is_file and _NAME.fullmatch(path.as_posix()) is not None


def fetched(name: str, config: str | None, split: str) -> Path:
    if importlib.util.find_spec("datasets") is None:
        raise UsageError(
            f"The data file {name} does not exist. If it is a Hugging Face data set, first run: "
            "pip install 'snugfit[datasets]'."
        )
    home = cache_folder() / "datasets"
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        arguments = [name, config or "", split, str(home.absolute()), str(answer)]
        status = subprocess.call([sys.executable, "-P", "-m", __name__, *arguments])
        text = answer.read_text(encoding="utf-8") if answer.exists() else "it was stopped"
    if status:
        raise UsageError(
            f"{name} is not a file, and cannot be fetched as a Hugging Face data set: {text}. "
            "Check the name, --dataset-config and --split."
        )
    return Path(text)


def _fetch(name: str, config: str, split: str, home: Path) -> Path:
    import datasets

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    if split == HELD_OUT:
        splits = list(datasets.load_dataset(name, config or None))
        split = next((part for part in HELD_OUT_PARTS if part in splits), splits[0])
    rows = datasets.load_dataset(name, config or None, split=split)
    title = re.sub(r"[^\w.-]+", "-", "-".join(filter(None, (name, config, split)))).strip("-.")
    folder = home / f"{title}-{rows._fingerprint}"  # noqa: SLF001
    if not folder.exists():
        home.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=home, prefix="."))
        try:
            write_dataset(rows, staging)
            staging.replace(folder)
        except OSError:
            # Workers on one machine fetch side by side, and the first to finish wins.
            if not folder.exists():
                raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return folder


def write_dataset(rows: Any, folder: Path) -> None:
    """Write a folder of images, or Parquet in small row groups that can be read in any order."""
    import datasets

    features = rows.features.items()
    images = [name for name, kind in features if isinstance(kind, datasets.Image)]
    labels = [name for name, kind in features if isinstance(kind, datasets.ClassLabel)]
    if len(images) != 1 or len(labels) != 1:
        rows.to_parquet(folder / "rows.parquet", batch_size=100)
        return
    for number, row in enumerate(rows.cast_column(images[0], datasets.Image(decode=False))):
        image, label = row[images[0]], rows.features[labels[0]].int2str(row[labels[0]])
        write_image(folder, label, number, image["bytes"] or Path(image["path"]).read_bytes())


def write_image(folder: Path, label: str, number: int, contents: bytes) -> None:
    (own := folder / re.sub(r"^\.|[/\\]|^$", "_", label)).mkdir(parents=True, exist_ok=True)
    # An image's format is detected from its contents, so the suffix need not be right.
    (own / f"{number}.png").write_bytes(contents)


if __name__ == "__main__":
    asked, subset, part, cache, reply = sys.argv[1:]
    try:
        Path(reply).write_text(str(_fetch(asked, subset, part, Path(cache))), encoding="utf-8")
    except (Exception, KeyboardInterrupt) as error:
        Path(reply).write_text(" ".join(str(error).split())[:400].rstrip("."), encoding="utf-8")
        sys.exit(1)
