"""Finds a job's held-out examples: in --eval, in the data's own test split, or among its rows."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.data.dataset_files import DataFiles, splits_of
from snugfit.data.formats.files import ReadOptions
from snugfit.data.holdout import is_held_out
from snugfit.data.records import Records
from snugfit.device_and_budget import Say
from snugfit.options.training import HOLDOUT_SHARE, MOST_HELD_OUT, TrainOptions
from snugfit.sizes import counted

_R = TypeVar("_R", bound=Records)

Splits = Callable[[Path, ReadOptions], tuple[DataFiles, DataFiles | None]]


def read_both(
    options: TrainOptions,
    read: Callable[[DataFiles, int | None], tuple[_R, str]],
    say: Say,
    most_held_out: int = MOST_HELD_OUT,
    splits: Splits = splits_of,
) -> tuple[_R, _R | None]:
    """`read` gives a file's examples, up to any limit, and a summary of them."""
    assert options.data
    data, beside = splits(options.data, options.reading)
    examples, summary = read(data, None)
    say(f"Data: {summary}")
    if options.eval or (beside and options.holdout is None):
        first, second = splits(options.eval or options.data, options.reading)
        held_out, summary = read(second or first, options.eval_limit)
        if count := int(np.isin(held_out.group_keys(), examples.group_keys()).sum()):
            summary += f"\n  Warning: the training data has the inputs of {count:,} of them."
        say(f"Evaluation: {summary}")
        return examples, held_out.first(options.eval_limit)
    rest, held = divided(examples.group_keys(), options, say, most_held_out)
    if not len(held):
        return examples, None
    return examples.only(rest), examples.only(held[: options.eval_limit])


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
