"""Examples that each have a class: their labels, their batches, and a part to hold out."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.errors import UsageError
from snugfit.sizes import MIB, counted, some

_FEWEST_TO_JUDGE = 50
_FREE_BYTES = 8 * MIB


class Inputs(Protocol):
    """Texts or images. Making one's tensors takes up to `making_bytes`."""

    making_bytes: int

    def __len__(self) -> int: ...

    def lengths(self) -> NDArray[np.int64]: ...

    def tensors(self, rows: Sequence[int], length: int) -> Batch: ...

    def blank(self, size: int, length: int) -> Batch: ...

    def digest(self) -> bytes: ...

    def highest_id(self) -> int: ...


@dataclass(frozen=True)
class Labelled:
    """What a reader found. `places` says where each label first occurs."""

    inputs: Inputs
    labels: list[str]
    places: Mapping[str, str]
    layout: str
    description: str
    remarks: str = ""


@dataclass(frozen=True)
class Classified:
    """The `rows` of the `inputs`, whose `classes` are places in `names`."""

    inputs: Inputs
    rows: NDArray[np.int64]
    classes: NDArray[np.int64]
    names: Sequence[str]
    layout: str

    @classmethod
    def without_examples(cls, inputs: Inputs, names: Sequence[str], layout: str) -> "Classified":
        return cls(inputs, np.empty(0, np.int64), np.empty(0, np.int64), names, layout)

    def __len__(self) -> int:
        return len(self.rows)

    def lengths(self) -> NDArray[np.int64]:
        return self.inputs.lengths()[self.rows]

    @property
    def needs_room(self) -> bool:
        """Whether making a batch takes more memory than a step leaves free."""
        return self.inputs.making_bytes > _FREE_BYTES

    def token_count(self, rows: Sequence[int]) -> int:
        return int(self.inputs.lengths()[self.rows[list(rows)]].sum())

    def highest_id(self) -> int:
        return self.inputs.highest_id()

    def digest(self) -> str:
        parts = (self.rows.tobytes(), self.classes.tobytes(), repr(list(self.names)).encode())
        return xxhash.xxh3_128_hexdigest(b"".join((self.inputs.digest(), *parts)))

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        """A short one is filled with repeats that have no label, for a BatchNorm sees them too."""
        chosen = self.rows[np.resize(rows, size)]
        labels = torch.full((size,), IGNORED)
        labels[: len(rows)] = torch.from_numpy(self.classes[list(rows)])
        length = fitting_length(lengths, int(self.inputs.lengths()[chosen].max()))
        return self.inputs.tensors(chosen.tolist(), length) | {"labels": labels}

    def blank(self, size: int, length: int) -> Batch:
        return self.inputs.blank(size, length) | {"labels": torch.zeros(size, dtype=torch.int64)}

    def inputs_of(self, row: int) -> Batch:
        chosen = int(self.rows[row])
        return self.inputs.tensors([chosen], int(self.inputs.lengths()[chosen]))

    def only(self, rows: NDArray[np.int64]) -> "Classified":
        return replace(self, rows=self.rows[rows], classes=self.classes[rows])

    def divided(self, share: float, seed: int) -> tuple["Classified", "Classified"]:
        """The rest, and about `share` of each class. Every class keeps an example in the rest."""
        shuffled = np.random.default_rng([seed, len(self)]).permutation(len(self))
        is_held, owed = np.zeros(len(self), dtype=bool), 0.0
        for number in range(len(self.names)):
            members = shuffled[self.classes[shuffled] == number]
            # What rounding leaves of a small class goes to the next.
            count = max(min(round(wanted := len(members) * share + owed), len(members) - 1), 0)
            is_held[members[:count]], owed = True, min(wanted - count, 0.5)
        return self.only(np.flatnonzero(~is_held)), self.only(np.flatnonzero(is_held))

    def spread(self, count: int | None) -> "Classified":
        """At most so many, evenly spaced, since a file may be sorted by class."""
        if count is None or count >= len(self):
            return self
        return self.only(np.linspace(0, len(self) - 1, count, dtype=np.int64))


def label_names(found: Labelled, title: object) -> list[str]:
    """In natural order, with 2 before 10."""
    names = sorted(found.places, key=_natural)
    if len(names) == 1:
        raise UsageError(
            f"{title} has a single class, {names[0]!r}, so there is nothing to tell apart. "
            "Give examples of at least two."
        )
    if len(names) > max(len(found.labels) / 2, _FEWEST_TO_JUDGE):
        raise UsageError(
            f"{title} has {len(names):,} labels for {counted(len(found.labels), 'example')}, such "
            f"as {some(names)}, so these are not classes. Check --label-field."
        )
    return names


def doubts_about(found: Labelled) -> str:
    """Lines on the labels that may be slips of the keyboard."""
    counts, alike = Counter(found.labels), defaultdict(list)
    for name in counts:
        alike[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    kinds = {
        "These labels look alike, and are different classes": [
            name for names in alike.values() if len(names) > 1 for name in names
        ],
        "These classes have one example each": [name for name in counts if counts[name] == 1],
    }
    return "".join(f"\n  {title}: {some(names)}." for title, names in kinds.items() if names)


def classified(found: Labelled, names: Sequence[str], owner: str) -> Classified:
    """`owner` is what the names come from. Numbers may stand for names that are not numbers."""
    numbers = {name: number for number, name in enumerate(names)}
    if not any(name.isdecimal() for name in names) and not numbers.keys() & found.places.keys():
        numbers |= {str(number): number for number in range(len(names))}
    if unseen := [label for label in found.places if label not in numbers]:
        others = f" Nor does it have {some(unseen[1:])}." * (len(unseen) > 1)
        raise UsageError(
            f"{found.places[unseen[0]]}: the label {unseen[0]!r} was never seen in {owner}, which "
            f"has {some(list(names))}.{others} Correct the label, or train on examples of it."
        )
    classes = np.array([numbers[label] for label in found.labels], dtype=np.int64)
    return Classified(found.inputs, np.arange(len(classes)), classes, names, found.layout)


def _natural(name: str) -> tuple[list[tuple[int, str]], str]:
    parts = re.split(r"(\d{1,18})", name.lower())
    return [(int(part), "") if i % 2 else (0, part) for i, part in enumerate(parts)], name
