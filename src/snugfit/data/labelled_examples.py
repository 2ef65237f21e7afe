"""Builds examples for classification and regression, with their batches and held-out split."""

import re
import sys
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from snugfit.data.batches import Batch, fitting_length, no_label
from snugfit.data.label_parsing import Label, LabelKind
from snugfit.data.rows import Place, PlaceCount
from snugfit.errors import UsageError
from snugfit.sizes import counted, some

UNLABELLED = "-1"
"""The label with which many data sets mark an unlabelled row."""

_FEWEST_TO_JUDGE, _MOST_CLASSES = 50, 100_000


class Inputs(Protocol):
    """Texts or images. Making the tensors of one input takes up to `making_bytes`."""

    @property
    def making_bytes(self) -> int: ...

    def __len__(self) -> int: ...

    def lengths(self) -> NDArray[np.int64]: ...

    def tensors(self, rows: Sequence[int], length: int) -> Batch: ...

    def blank(self, size: int, length: int) -> Batch: ...

    def digest(self) -> bytes: ...

    def highest_id(self) -> int: ...


@dataclass
class LabelledRows:
    """The inputs and labels that were read. `places` says where each class first occurs.

    `left_out` is the part of `remarks` about dropped rows. Copies of an input have equal `keys`.
    Examples with an `ignored` label are read, but not used.
    """

    inputs: Inputs
    layout: str
    description: str
    remarks: str = ""
    left_out: str = ""
    labels: list[Label] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    label_count: int = 0
    keys: "array[int]" = field(default_factory=lambda: array("Q"))
    minus_ones: PlaceCount = field(default_factory=PlaceCount)
    ignored: set[str] = field(default_factory=set)

    def add(self, label: Label, place: object, key: int) -> None:
        self.labels.append(sys.intern(label) if isinstance(label, str) else label)
        self.keys.append(key)
        self.note(label, place)

    def extend(self, other: "LabelledRows") -> None:
        """Adds the labels of rows that were read after these, into the same `inputs`."""
        self.labels += other.labels
        self.keys += other.keys
        self.places = self.places | {
            n: at for n, at in other.places.items() if n not in self.places
        }
        self.counts += other.counts
        self.label_count += other.label_count
        self.minus_ones.extend(other.minus_ones)

    def ignore(self, names: Collection[str], remark: str) -> None:
        self.ignored.update(names)
        self.left_out += remark
        self.remarks += remark
        for name in names:
            del self.places[name], self.counts[name]

    def used_rows(self) -> NDArray[np.int64]:
        if not self.ignored:
            return np.arange(len(self.labels))
        return np.flatnonzero([self.ignored.isdisjoint(_classes(x)) for x in self.labels])

    def forget_counts(self) -> None:
        """Reset the counts, before noting all the data of which these examples are a part."""
        self.counts, self.label_count, self.minus_ones = Counter(), 0, PlaceCount()

    def note(self, label: Label, place: object) -> None:
        """Count a label without adding an example, as for a row that is read later."""
        names = _classes(label)
        if label in (UNLABELLED, -1) and isinstance(place, Place):
            self.minus_ones.add(place)
        self.label_count += max(len(names), 1)
        for name in names:
            self.counts[name] += 1
            if name not in self.places:
                self.places[name] = str(place)
            if len(self.places) > _MOST_CLASSES:
                raise UsageError(
                    f"{place}: there are more than {_MOST_CLASSES:,} labels, so these are not "
                    "classes. Check --label-field, or for numbers give --task regression."
                )


def _classes(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label if isinstance(label, tuple) else ()


@dataclass(frozen=True)
class LabelledExamples:
    """The chosen `rows` of the `inputs`, with their `classes` as indices into `names`.

    For multi-label classification and regression, `classes` has a row for each example instead: a
    boolean for each name, or the target number.
    """

    inputs: Inputs
    rows: NDArray[np.int64]
    classes: NDArray[Any]
    names: Sequence[str]
    layout: str

    @classmethod
    def unlabelled(
        cls, inputs: Inputs, names: Sequence[str], kind: LabelKind
    ) -> "LabelledExamples":
        kinds = {LabelKind.NUMBER: np.float32, LabelKind.CLASSES: np.bool_}
        shape = (len(inputs), len(names)) if kind in kinds else len(inputs)
        classes: NDArray[Any] = np.zeros(shape, kinds.get(kind, np.int64))
        return cls(inputs, np.arange(len(inputs)), classes, names, "")

    def __len__(self) -> int:
        return len(self.rows)

    def lengths(self) -> NDArray[np.int64]:
        return self.inputs.lengths()[self.rows]

    @property
    def making_bytes(self) -> int:
        return self.inputs.making_bytes

    def token_count(self, rows: Sequence[int]) -> int:
        return int(self.inputs.lengths()[self.rows[list(rows)]].sum())

    def highest_id(self) -> int:
        return self.inputs.highest_id()

    def digest(self) -> str:
        parts = (self.rows.tobytes(), self.classes.tobytes(), repr(list(self.names)).encode())
        return xxhash.xxh3_128_hexdigest(b"".join((self.inputs.digest(), *parts)))

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        """A short batch is filled with unlabelled repeats, since a BatchNorm sees every row."""
        chosen = self.rows[np.resize(rows, size)]
        labels = self._no_labels(size)
        labels[: len(rows)] = torch.from_numpy(self.classes[list(rows)])
        labels[len(rows) :] = no_label(labels)
        length = fitting_length(lengths, int(self.inputs.lengths()[chosen].max()))
        return self.inputs.tensors(chosen.tolist(), length) | {"labels": labels}

    def blank(self, size: int, length: int) -> Batch:
        return self.inputs.blank(size, length) | {"labels": self._no_labels(size)}

    def _no_labels(self, size: int) -> torch.Tensor:
        dtype = torch.int64 if self.classes.ndim == 1 else torch.float32
        return torch.zeros((size, *self.classes.shape[1:]), dtype=dtype)

    def inputs_of(self, row: int) -> Batch:
        chosen = int(self.rows[row])
        return self.inputs.tensors([chosen], int(self.inputs.lengths()[chosen]))

    def only(self, rows: NDArray[np.int64]) -> "LabelledExamples":
        return replace(self, rows=self.rows[rows], classes=self.classes[rows])

    def divided(
        self, share: float, seed: int, keys: NDArray[np.uint64] | None = None
    ) -> tuple["LabelledExamples", "LabelledExamples"]:
        """Return the training examples, and a held-out `share` of each class.

        Every class keeps a training example. Examples with equal `keys` stay on the same side.
        """
        shuffled = np.random.default_rng([seed, len(self)]).permutation(len(self))
        is_held, owed = np.zeros(len(self), dtype=bool), 0.0
        strata = self.classes if self.classes.ndim == 1 else np.zeros(len(self))
        for number in range(len(self.names)):
            members = shuffled[strata[shuffled] == number]
            # What rounding leaves of a small class goes to the next.
            count = max(min(round(wanted := len(members) * share + owed), len(members) - 1), 0)
            is_held[members[:count]] = True
            owed = min(wanted - count, 0.5)
        if keys is not None and len(np.unique(keys)) < len(keys):
            is_held = _whole_groups(is_held, strata.astype(np.int64), keys, shuffled)
        return self.only(np.flatnonzero(~is_held)), self.only(np.flatnonzero(is_held))

    def spread(self, count: int | None) -> "LabelledExamples":
        """Take at most `count` evenly spaced examples, since a file may be sorted by class."""
        if count is None or count >= len(self):
            return self
        return self.only(np.linspace(0, len(self) - 1, count, dtype=np.int64))


def _whole_groups(
    wanted: NDArray[np.bool_],
    strata: NDArray[np.int64],
    keys: NDArray[np.uint64],
    shuffled: NDArray[np.int64],
) -> NDArray[np.bool_]:
    """Hold out whole groups of copies, with about as many of each stratum as were `wanted`."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    members, ends = np.argsort(groups, kind="stable"), np.cumsum(sizes)
    left = np.bincount(strata)
    owed, is_held = np.bincount(strata[wanted], minlength=len(left)), np.zeros_like(wanted)
    # Each group is considered once, or larger groups would be held out more often.
    for row in shuffled[members[ends[groups[shuffled]] - 1] == shuffled]:
        group = groups[row]
        if owed[strata[row]] <= 0:
            continue
        rows = members[ends[group] - sizes[group] : ends[group]]
        own, counts = np.unique(strata[rows], return_counts=True)
        if (counts < left[own]).all() and len(rows) <= 2 * owed[own].sum():
            is_held[rows] = True
            left[own] -= counts
            owed[own] -= counts
    return is_held


def label_names(found: LabelledRows, title: object) -> list[str]:
    """Return the classes in natural order, with 2 before 10."""
    names, count = sorted(found.places, key=_natural), found.label_count
    if len(names) < 2:
        held = f"a single class, {names[0]!r}" if names else "no class"
        raise UsageError(
            f"{title} has {held}, so there is nothing to tell apart. Give examples of at least two."
        )
    if len(names) > max(count / 2, _FEWEST_TO_JUDGE):
        raise UsageError(
            f"{title} has {len(names):,} labels for {counted(count, 'example')}, such as "
            f"{some(names)}, so these are not classes. Check --label-field, or for numbers give "
            "--task regression."
        )
    return names


def label_warnings(found: LabelledRows) -> str:
    """Return remarks on the labels that may be typing mistakes."""
    counts, alike = found.counts, defaultdict(list)
    for name in counts:
        alike[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    kinds = {
        "These labels look alike, and are different classes": [
            name for names in alike.values() if len(names) > 1 for name in names
        ],
        "These look like lists, for --task multi-label-classification": [
            name
            for name in counts
            for parts in [re.split(r"\s*[,;|]\s*", name)]
            if len(parts) > 1 and not counts.keys().isdisjoint(parts)
        ],
        "These classes have one example each": [name for name in counts if counts[name] == 1],
    }
    return "".join(f"\n  {title}: {some(names)}." for title, names in kinds.items() if names)


def classified(
    found: LabelledRows, names: Sequence[str], kind: LabelKind, owner: str
) -> LabelledExamples:
    """Number the labels by `names`, which come from `owner`. A label may be a name's index."""
    numbers = {name: number for number, name in enumerate(names)}
    if not any(name.isdecimal() for name in names) and not numbers.keys() & found.places.keys():
        numbers |= {str(number): number for number in range(len(names))}
    if unseen := [label for label in found.places if label not in numbers]:
        others = f" Nor does it have {some(unseen[1:])}." if len(unseen) > 1 else ""
        raise UsageError(
            f"{found.places[unseen[0]]}: the label {unseen[0]!r} was never seen in {owner}, which "
            f"has {some(list(names))}.{others} Correct the label, or train on examples of it."
        )
    examples = LabelledExamples.unlabelled(found.inputs, names, kind)
    for row in (used := found.used_rows()):
        label = found.labels[row]
        if isinstance(label, tuple):
            examples.classes[row, [numbers[name] for name in label]] = True
        else:
            examples.classes[row] = numbers[label] if isinstance(label, str) else label
    return replace(examples.only(used), layout=found.layout)


def _natural(name: str) -> tuple[list[tuple[int, str]], str]:
    parts = re.split(r"(\d{1,18})", name.lower())
    return [(int(part), "") if i % 2 else (0, part) for i, part in enumerate(parts)], name
