"""Describes a model's trainable tensors and its quantization, and checks a model against that."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from snugfit.checkpoint.tensor_names import tensors_of
from snugfit.checkpoint.versioned_json import too_new
from snugfit.errors import ContractError
from snugfit.sizes import counted
from snugfit.weights.storage import type_name
from snugfit.weights.stored_weight import packed_of

FORMAT = "snugfit contract"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class _TensorSpec:
    """One trainable tensor. `packing` is None unless the tensor is quantized."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    packing: str | None
    tied: tuple[str, ...]

    @property
    def storage(self) -> str:
        return f"{self.dtype} packed as {self.packing}" if self.packing else self.dtype

    def ties(self, name: str) -> str:
        others = sorted({self.name, *self.tied} - {name})
        return f"tied to {', '.join(others)}" if others else "not tied"


class TrainableParameterContract:
    """The trainable tensors of a model, once for each tied group. The model may be on `meta`.

    A contract also holds how each frozen tensor is quantized, since an adapter learns to suit that.

    Example:
        contract = snugfit.TrainableParameterContract.capture(model)
        contract.validate_for(other_model)
    """

    def __init__(self, terms: Iterable[_TensorSpec], quantized: Mapping[str, str]) -> None:
        self._specs, self._quantized = tuple(terms), dict(quantized)
        self._by_name = {name: spec for spec in self._specs for name in (spec.name, *spec.tied)}

    @classmethod
    def capture(cls, model: torch.nn.Module) -> "TrainableParameterContract":
        terms, quantized = [], {}
        for name, held in tensors_of(model).items():
            tensor, packed = held.tensor, packed_of(held.tensor)
            packing = str(packed.packing) if packed else None
            if tensor.requires_grad and not held.is_buffer:
                shape, tied = tuple(tensor.shape), tuple(held.names[1:])
                terms.append(_TensorSpec(name, shape, type_name(tensor.dtype), packing, tied))
            elif packing:
                quantized[name] = packing
        return cls(terms, quantized)

    def parameters(self) -> int:
        """The number of tensors."""
        return len(self._specs)

    def numel(self) -> int:
        """The number of scalars."""
        return sum(prod(spec.shape) for spec in self._specs)

    def names(self) -> frozenset[str]:
        """Every name of every tensor."""
        return frozenset(self._by_name)

    def validate_for(self, model: torch.nn.Module) -> None:
        """Raise a `ContractError` that names every difference."""
        present = {name for held in tensors_of(model).values() for name in held.names}
        if found := list(self._differences(self.capture(model), present)):
            raise ContractError(
                f"The model differs from the contract in {counted(len(found), 'way')}:\n"
                + "".join(f"  {line}\n" for line in found)
                + "Build, freeze and quantize the model as it was when the contract was made."
            )

    def _differences(self, other: "TrainableParameterContract", present: set[str]) -> Iterator[str]:
        for name, wanted in self._by_name.items():
            found = other._by_name.get(name)  # noqa: SLF001
            if found is None:
                yield f"missing: {name} is {'frozen' if name in present else 'not in the model'}"
                continue
            if found.shape != wanted.shape:
                yield f"shape: {name} is {found.shape}, and should be {wanted.shape}"
            if found.storage != wanted.storage:
                yield f"type: {name} is {found.storage}, and should be {wanted.storage}"
            if found.ties(name) != wanted.ties(name):
                yield f"tying: {name} is {found.ties(name)}, and should be {wanted.ties(name)}"
        for name in other._by_name:  # noqa: SLF001
            if name not in self._by_name:
                yield f"extra: {name} is trainable, and not in the contract"
        changes: dict[tuple[str, ...], list[str]] = {}
        for name in {**self._quantized, **other._quantized}:  # noqa: SLF001
            pair = tuple(c._quantized.get(name, "not quantized") for c in (other, self))  # noqa: SLF001
            if pair[0] != pair[1]:
                changes.setdefault(pair, []).append(name)
        for (now, then), (name, *more) in changes.items():
            likewise = f" (and {len(more)} more likewise)" if more else ""
            yield f"quantization: {name} is {now}, and should be {then}{likewise}"

    def to_json(self) -> str:
        tensors = {
            spec.name: {"shape": spec.shape, "dtype": spec.dtype}
            | {key: getattr(spec, key) for key in ("packing", "tied") if getattr(spec, key)}
            for spec in self._specs
        }
        record = {"format": FORMAT, "format_version": FORMAT_VERSION, "tensors": tensors}
        return json.dumps(record | ({"quantized": self._quantized} if self._quantized else {}))

    @classmethod
    def from_json(cls, text: str | bytes) -> "TrainableParameterContract":
        try:
            record = json.loads(text)
            if record["format"] != FORMAT:
                raise ValueError
            if record["format_version"] > FORMAT_VERSION:
                raise ContractError(
                    too_new("This contract", record["format_version"], FORMAT_VERSION)
                )
            terms = [_read_spec(name, entry) for name, entry in record["tensors"].items()]
            quantized = record.get("quantized", {})
            if not all(isinstance(packing, str) for packing in quantized.values()):
                raise ValueError
            return cls(terms, quantized)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ContractError("This is not a contract. Give the text of to_json().") from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TrainableParameterContract):
            return NotImplemented
        return not any(self._differences(other, set()))

    def __hash__(self) -> int:
        return hash(self.names())

    def __repr__(self) -> str:
        sizes = f"{counted(self.parameters(), 'tensor')}, {counted(self.numel(), 'parameter')}"
        return f"TrainableParameterContract({sizes})"


def _read_spec(name: str, entry: Mapping[str, Any]) -> _TensorSpec:
    shape, dtype, tied = entry["shape"], entry["dtype"], entry.get("tied", [])
    texts = (dtype, entry.get("packing", ""), *tied)
    if not (
        isinstance(shape, list)
        and isinstance(tied, list)
        and all(type(size) is int and size >= 0 for size in shape)
        and all(isinstance(text, str) for text in texts)
    ):
        raise ValueError
    return _TensorSpec(name, tuple(shape), dtype, entry.get("packing"), tuple(tied))
