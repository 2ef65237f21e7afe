"""Reads all of a job's sources, mixes them, and finds its held-out examples.

Those are in --eval, in the data's own test split, or among its rows.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.data.dataset_files import DataFiles, splits_of
from snugfit.data.formats.files import ReadOptions
from snugfit.data.holdout import is_held_out
from snugfit.data.mixing import Mixture
from snugfit.data.records import Records
from snugfit.device_and_budget import Say
from snugfit.options.training import HOLDOUT_SHARE, MOST_HELD_OUT, TrainOptions
from snugfit.sizes import counted


class _Choosable(Protocol):
    def only(self, rows: NDArray[np.int64]) -> Self: ...


class _Joinable(Protocol):
    def __len__(self) -> int: ...

    def joined(self, other: Self) -> Self: ...


_R = TypeVar("_R", bound=Records)
_C = TypeVar("_C", bound=_Choosable)
_E = TypeVar("_E", bound=_Joinable)

Splits = Callable[[Path, ReadOptions], tuple[DataFiles, DataFiles | None]]


def read_both(
    options: TrainOptions,
    read: Callable[[DataFiles, int | None], tuple[_R, str]],
    say: Say,
    most_held_out: int = MOST_HELD_OUT,
    splits: Splits = splits_of,
) -> tuple[_R, _R | None]:
    """`read` gives a file's examples, up to any limit, and a summary of them."""
    parts = [splits(path, options.reading) for path in options.sources]
    examples, counts = read_joined([data for data, _ in parts], read, None, "Data", say)
    rest, held_out = np.arange(len(examples)), None
    besides = [beside for _, beside in parts if beside]
    if options.eval or (len(besides) == len(parts) and options.holdout is None):
        if options.eval:
            first, second = splits(options.eval, options.reading)
            besides = [second or first]
        held_out, _ = read_joined(besides, read, options.eval_limit, "Evaluation", say)
        if count := int(np.isin(held_out.group_keys(), examples.group_keys()).sum()):
            say(f"  Warning: the training data has the inputs of {count:,} of them.")
        held_out = held_out.first(options.eval_limit)
    else:
        rest, held = divided(examples.group_keys(), options, say, most_held_out)
        if len(held):
            examples, held_out = examples.only(rest), examples.only(held[: options.eval_limit])
    return mixed(examples, rest, counts, options, say), held_out


def read_joined(
    sources: Sequence[DataFiles],
    read: Callable[[DataFiles, int | None], tuple[_E, str]],
    limit: int | None,
    title: str,
    say: Say,
) -> tuple[_E, list[int]]:
    """The examples of all the sources in turn, and how many each gave."""
    is_mixed = len(sources) > 1
    # One source may give the tokenizer a chat template, which all must then be written with.
    for data in sources if is_mixed else ():
        read(data, 1)
    parts = []
    for data in sources:
        examples, summary = read(data, limit)
        say(f"{title}{f' in {data.path}' if is_mixed else ''}: {summary}")
        parts.append(examples)
    counts = [*map(len, parts)]
    return reduce(lambda first, second: first.joined(second), parts), counts


def mixed(
    examples: _C, rows: NDArray[np.int64], counts: Sequence[int], options: TrainOptions, say: Say
) -> _C:
    """Gives each source its share. The examples are those `rows` of all that were read."""
    if not options.more_data:
        return examples
    chosen, text = Mixture(options.sources, counts, options.shares, options.seed).repeated(rows)
    say(text)
    return examples.only(chosen) if options.shares else examples


def divided(
    keys: ArrayLike, options: TrainOptions, say: Say, most_held_out: int = MOST_HELD_OUT
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows to train on, and those to hold out."""
    usual = min(HOLDOUT_SHARE, most_held_out / max(np.size(keys), 1))
    is_held = is_held_out(keys, usual if options.holdout is None else options.holdout, options.seed)
    if count := int(is_held.sum()):
        say(
            f"Evaluation: {counted(count, 'example')} held out of the data, with all that share "
            "their inputs. --holdout 0 trains on them too."
        )
    elif options.holdout != 0:
        say("Evaluation: none, for there are too few different examples to hold any out.")
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)
