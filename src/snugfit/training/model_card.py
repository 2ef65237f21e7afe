"""Writes a result's model card, `README.md`, from its run's records.

A card is meant to be published. So it names a model or data only by its name on the hub, never by a
path, and has none of the examples. A card that the user has edited is left alone.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from snugfit.checkpoint import atomic_files
from snugfit.errors import DamageError
from snugfit.names import METRIC_FORMATS
from snugfit.paths import CARD_NAME, DETAILS_NAME
from snugfit.sizes import counted, format_duration, format_size
from snugfit.tasks.base import Task
from snugfit.tasks.load import code_to_open
from snugfit.training.job import Job
from snugfit.training.metrics import MetricsFile
from snugfit.training.run_folder import read_run
from snugfit.training.run_report import DETAILS
from snugfit.version import VERSION

_MARK = "<!-- snugfit leaves this card alone once it is edited: {} -->\n"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# These hold no text of the user's.
_SETTINGS = (
    *("lora", "lora_alpha", "lora_dropout", "dora", "rslora", "full", "strategy", "quantize"),
    *("optimizer", "lr", "head_lr", "schedule", "warmup_steps", "weight_decay", "clip_norm"),
    *("batch_size", "accumulate", "steps", "early_stopping", "max_length", "image_size", "pack"),
    *("label_smoothing", "loss", "beta", "teacher_share", "precision", "seed"),
)


@dataclass(frozen=True)
class CardSubject:
    """`kind` is peft, merged or gguf. The `opener` is code in which the result is called `name`."""

    name: str
    kind: str
    task: Task
    step: int | None
    opener: str
    run: Path | None = None
    base: str | None = None


def public_name(name: object) -> str | None:
    """A model's or a data set's name, if it is one on the hub and not a path."""
    is_public = isinstance(name, str) and _HUB_NAME.fullmatch(name) and not Path(name).exists()
    return str(name) if is_public else None


def subject_of(job: Job, run: Path, step: int) -> CardSubject:
    name, is_whole = run.resolve().name, job.hyperparameters.full
    opener = code_to_open(name, job.task, job.reference.whole, is_whole)
    return CardSubject(name, "merged" if is_whole else "peft", job.task, step, opener, run)


def write_card(folder: Path, subject: CardSubject) -> None:
    if edited_card(folder) is None and not (folder / CARD_NAME).is_symlink():
        text = "\n".join(_lines(subject)) + "\n\n"
        with atomic_files.writing(folder / CARD_NAME):
            atomic_files.write_whole(folder / CARD_NAME, (text + _mark_of(text)).encode())


def edited_card(folder: Path) -> bytes | None:
    with suppress(OSError):
        contents = (folder / CARD_NAME).read_bytes()
        return None if is_as_written(contents.decode(errors="replace")) else contents
    return None


def is_as_written(card: str) -> bool:
    return card.endswith(_mark_of(card[: -len(_mark_of(""))]))


def _mark_of(text: str) -> str:
    return _MARK.format(xxhash.xxh32_hexdigest(text.encode()))


def _lines(subject: CardSubject) -> Iterator[str]:
    details: Mapping[str, Any] = {}
    if subject.run:
        with suppress(DamageError):
            details = DETAILS.read(subject.run / DETAILS_NAME)
    sources = details.get("sources") or {}
    base, datasets = subject.base or sources.get("model"), sources.get("datasets", [])
    library = {"peft": "peft", "merged": "transformers", "gguf": "gguf"}[subject.kind]
    metadata = {
        "library_name": library,
        "base_model": base,
        "pipeline_tag": subject.task.pipeline_tag,
        "datasets": datasets,
        "tags": ["snugfit"],
    }
    yield "---"
    yield from (f"{name}: {json.dumps(value)}" for name, value in metadata.items() if value)
    yield f"---\n\n# {subject.name}\n"
    what = "An adapter for" if subject.kind == "peft" else "A fine-tuned version of"
    model = f"`{base}`" if base else "a model that is not on the hub"
    task = subject.task.title()
    yield f"{what} {model}, for the task of {task}. It was made with snugfit {VERSION}."
    yield f"\n## Use\n\n```{'sh' if subject.kind == 'gguf' else 'python'}\n{subject.opener}\n```"
    if subject.run:
        lines = [*filter(None, MetricsFile(subject.run).lines())]
        lines = [line for line in lines if line["step"] <= (subject.step or line["step"])]
        yield from _results(details.get("start", {}), lines[-1] if lines else {})
        yield from _training(read_run(subject.run) or {}, sources, lines)


def _results(start: Mapping[str, Any], end: Mapping[str, Any]) -> Iterator[str]:
    forms = {"loss": "loss {:.4f}", **METRIC_FORMATS}
    known = {name: form for name, form in forms.items() if _is_number(end.get(f"eval_{name}"))}
    if known:
        yield f"\n## Results\n\n| Held out | Before | After step {end['step']:,} |\n|---|---|---|"
    for name, form in known.items():
        title, number = form.rsplit(" ", 1)
        found = (line.get(f"eval_{name}") for line in (start, end))
        before, after = (number.format(x) if _is_number(x) else "" for x in found)
        yield f"| {title} | {before} | {after} |"


def _training(
    record: Mapping[str, Any], sources: Mapping[str, Any], lines: list[dict[str, Any]]
) -> Iterator[str]:
    yield "\n## Training\n"
    if count := sources.get("examples"):
        names = ", ".join(f"`{name}`" for name in sources["datasets"])
        others = "data that is not on the hub" if sources["has_files"] else ""
        data = " and ".join(filter(None, (names, others)))
        yield f"An epoch had {counted(count, 'example')} of {data}."
    if timed := [
        x for x in lines if all(map(_is_number, map(x.get, ("step_seconds", "peak_bytes"))))
    ]:
        seconds, peak = sum(x["step_seconds"] for x in timed), max(x["peak_bytes"] for x in timed)
        yield (
            f"Its {counted(len(timed), 'step')} took {format_duration(seconds)}, at a peak of "
            f"{format_size(int(peak))} of memory."
        )
    if isinstance(settings := record.get("settings"), dict):
        yield "\n| Option | Value |\n|---|---|"
        given = ((name, settings.get(name)) for name in _SETTINGS)
        yield from (f"| `{name}` | {value} |" for name, value in given if value or name == "seed")


def _is_number(item: object) -> bool:
    return isinstance(item, int | float)
