"""The settings for quantizing a model: bits, group size and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from snugfit.errors import UsageError
from snugfit.graph.quantized_layout import Packing, check_bits
from snugfit.quantization.calibration_methods import Calibration, check_group_size, size_of_groups
from snugfit.quantization.targets import Target

# An embedding's error is not averaged over a sum, as a product's is.
LEAST_EMBEDDING_BITS = 6


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """With `size_bytes`, each tensor's bits are chosen so that all the weights take no more."""

    bits: int = 4
    calibration: Calibration | None = None
    group_size: int | str | None = 32
    symmetric: bool = False
    embedding_bits: int | None = None
    size_bytes: int | None = None
    skip: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_bits(self.bits)
        check_group_size(self.group_size)
        if self.embedding_bits is not None:
            check_bits(self.embedding_bits, "embedding_bits")

    def for_data(self, has_data: bool) -> "Scheme":
        """Fill in the best calibration that is possible, if none was asked for."""
        method = self.calibration or (Calibration.GPTQ if has_data else Calibration.MSE)
        if not has_data and (method.needs_data or self.size_bytes):
            asked = f"{method.name} calibration" if method.needs_data else "A target size"
            raise UsageError(
                f"{asked} needs data to run the model on. Give some with --data, or in Python "
                f"with data=, or else {'choose MSE' if method.needs_data else 'name the bits'}."
            )
        return replace(self, calibration=method)

    @property
    def method(self) -> Calibration:
        assert self.calibration is not None
        return self.calibration

    def bits_of(self, target: Target) -> int:
        if not target.is_table:
            return self.bits
        return self.embedding_bits or max(self.bits, LEAST_EMBEDDING_BITS)

    def packing(self, target: Target, bits: int) -> Packing:
        size = size_of_groups(self.group_size, target.columns)
        return Packing(bits, target.columns, size, self.symmetric)

    def packed_bytes(self, target: Target, bits: int) -> int:
        return target.rows * self.packing(target, bits).row_bytes
