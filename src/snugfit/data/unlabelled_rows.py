"""Decides whether -1 is a class, or marks the rows that have no label, as in many data sets."""

from collections.abc import Sequence
from pathlib import Path

from snugfit.data.labelled_examples import UNLABELLED, LabelledRows
from snugfit.errors import UsageError
from snugfit.sizes import counted

_RARE_SHARE = 0.05


def leave_out_if_rare(found: LabelledRows, path: Path) -> None:
    """Beside only one other class, or other negative classes, -1 is a class however rare."""
    others = found.places.keys() - {UNLABELLED}
    if not found.minus_ones.count or len(others) < 2 or any(n.startswith("-") for n in others):
        return
    is_scale = others == {"0", "1"}
    if _is_rare(found) and is_scale:
        raise UsageError(
            f"{path} has the label -1 in only {_rows(found, path)}. It could be a class beside 0 "
            "and 1, or mean that a row has no label. Give --labels=-1,0,1 to learn it, or "
            "--labels 0,1 to leave those rows out."
        )
    if _is_rare(found):
        _leave_out(found, path, " If -1 is a class, list all the classes with --labels.")
    elif not is_scale:
        found.remarks += (
            f"\n  Warning: -1 is taken as a class, in {_rows(found, path)}. If it means no label, "
            "list the other classes with --labels."
        )


def leave_out_unless_listed(found: LabelledRows, names: Sequence[str], path: Path) -> None:
    if not found.minus_ones.count or UNLABELLED in names or UNLABELLED not in found.places:
        return
    if len(found.places) == 1:
        raise UsageError(f"Every row of {path} has the label -1, for none. Give data with labels.")
    _leave_out(found, path)


def doubt_among_numbers(found: LabelledRows, path: Path) -> str:
    is_alone = not any(isinstance(x, float) and x < 0 and x != -1 for x in found.labels)
    if not (found.minus_ones.count and is_alone and _is_rare(found)):
        return ""
    return (
        f"\n  Warning: the only negative label is -1, in {_rows(found, path)}. It is learned as a "
        "number. If it means no label, remove those rows."
    )


def _is_rare(found: LabelledRows) -> bool:
    return found.minus_ones.count <= _RARE_SHARE * found.label_count


def _rows(found: LabelledRows, path: Path) -> str:
    return f"{counted(found.minus_ones.count, 'row')} ({found.minus_ones.places(path)})"


def _leave_out(found: LabelledRows, path: Path, advice: str = "") -> None:
    found.ignore([UNLABELLED], found.minus_ones.dropped_remark("-1 for no label", path) + advice)
