"""What quantizing a model did to each of its tensors, and to its loss."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from snugfit.blocks import without_block_numbers
from snugfit.sizes import counted, format_columns, format_size

_MOST_ROWS_UNFOLDED = 24
_HEADINGS = ("Tensor", "Bits", "Before", "After", "Error", "Output error")


@dataclass(frozen=True)
class TensorReport:
    """Errors are relative L2 norms: of the weight, and of its layer's output on the data.

    If `calibration` is not the method that was asked for, `note` says why. Under a target size,
    `sensitivity` is how far quantizing this tensor alone moved the model's output.
    """

    name: str
    shape: tuple[int, ...]
    bits: int
    calibration: str
    bytes_before: int
    bytes_after: int
    error: float
    output_error: float | None
    sensitivity: float | None
    note: str | None


@dataclass(frozen=True)
class QuantizationReport:
    """The result of `snugfit.quantize`. It prints as a table.

    Attributes:
        tensors: Each tensor that was quantized. A tied tensor comes once.
        skipped: The reason for each other parameter, by its name.
        bytes_before, bytes_after: The size of all the parameters as stored, with their scales.
        loss_before, loss_after: The loss on the held-out data, if there was any with a loss.
        notes: Anything that was done another way, or left undone.
    """

    calibration: str
    tensors: list[TensorReport] = field(repr=False)
    skipped: dict[str, str] = field(repr=False)
    bytes_before: int
    bytes_after: int
    loss_before: float | None
    loss_after: float | None
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, ready for `json.dumps`. A figure that is not finite becomes None."""

        def finite_only(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: None if type(v) is float and not math.isfinite(v) else v for k, v in pairs}

        return asdict(self, dict_factory=finite_only)

    def table(self, fold: bool = True) -> str:
        """With `fold`, a long table has one row for all the blocks, with their worst errors."""
        fold = fold and len(self.tensors) > _MOST_ROWS_UNFOLDED
        by_name = {tensor.name: tensor for tensor in self.tensors}
        groups = _folded(by_name, fold)
        rows = [_row(label, [by_name[name] for name in names]) for label, names in groups.items()]
        has_outputs = any(tensor.output_error is not None for tensor in self.tensors)
        table = format_columns([row if has_outputs else row[:-1] for row in (_HEADINGS, *rows)])
        return f"{table}\n{self.summary(fold)}"

    def summary(self, fold: bool = True) -> str:
        """Return the text that follows the table."""
        numbers = sum(math.prod(tensor.shape) for tensor in self.tensors)
        lines = [
            f"Quantized {counted(len(self.tensors), 'tensor')} by {self.calibration}, to "
            f"{8 * sum(t.bytes_after for t in self.tensors) / numbers:.2f} bits a weight with the "
            f"scales. The weights took {format_size(self.bytes_before)}, and take "
            f"{format_size(self.bytes_after)}.",
            *_by_reason("Skipped", self.skipped, fold),
            *_by_reason("Without data:", {t.name: t.note for t in self.tensors if t.note}, fold),
        ]
        if self.loss_before is not None and self.loss_after is not None:
            lines.append(
                f"Held-out loss: {self.loss_before:.4f} before, {self.loss_after:.4f} after "
                f"({self.loss_after - self.loss_before:+.4f})."
            )
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def __str__(self) -> str:
        return self.table()


def _folded(names: Iterable[str], fold: bool) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(without_block_numbers(name) if fold else name, []).append(name)
    return {
        f"{pattern} ({len(members)})" if len(members) > 1 else members[0]: members
        for pattern, members in groups.items()
    }


def _row(label: str, tensors: list[TensorReport]) -> tuple[str, ...]:
    fewest, most = min(t.bits for t in tensors), max(t.bits for t in tensors)
    outputs = [tensor.output_error for tensor in tensors if tensor.output_error is not None]
    return (
        label,
        str(most) if fewest == most else f"{fewest}-{most}",
        format_size(sum(tensor.bytes_before for tensor in tensors)),
        format_size(sum(tensor.bytes_after for tensor in tensors)),
        f"{max(tensor.error for tensor in tensors):.2%}",
        f"{max(outputs):.2%}" if outputs else "-",
    )


def _by_reason(opening: str, reasons: dict[str, str], fold: bool) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason]
        yield f"{opening} {counted(len(names), 'tensor')}, each because {reason}:"
        yield from (f"  {label}" for label in _folded(names, fold))
