"""A frozen weight that looks like any tensor, and is decoded each time that it is used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import private_torch
from snugfit.errors import UsageError
from snugfit.weights.decoding import DECODINGS, WIDEN
from snugfit.weights.storage import StoredBytes, in_memory


@dataclass(frozen=True, eq=False)
class Weight:
    """Stored `parts`, and the `decoding` that gives a contiguous tensor of this shape and type."""

    parts: tuple[StoredBytes, ...]
    decoding: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def decoded(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype)
        DECODINGS[self.decoding](out, *map(in_memory, self.parts))
        return out


class StoredWeight(torch.Tensor):
    """A view of a `Weight`. Further views stay lazy, and any other operation decodes."""

    weight: Weight

    __torch_function__ = private_torch.no_torch_function

    def __new__(cls, weight: Weight, layout: torch.Tensor | None = None) -> "StoredWeight":
        if layout is None:
            layout = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        tensor = private_torch.wrapper_tensor(cls, layout)
        tensor.weight = weight
        return tensor

    def decoded(self) -> torch.Tensor:
        return self._window(self.weight.decoded())

    def _window(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StoredWeight({tuple(self.shape)}, {self.dtype}, decoding={self.weight.decoding})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and isinstance(args[0], cls):
            weight = args[0].weight
            whole = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            views = operator(cls._window(args[0], whole), *args[1:], **kwargs)
            if not isinstance(views, torch.Tensor):
                return [cls(weight, view) for view in views]
            if views.dtype == weight.dtype:
                return cls(weight, views)
        for position, (name, written) in enumerate(private_torch.parameters_of(operator)):
            given = args[position] if position < len(args) else kwargs.get(name)
            if written and isinstance(given, cls):
                raise UsageError(
                    f"{operator} would change a frozen weight that is kept in its stored form. "
                    "Replace the parameter with a `.clone()` of it first."
                )
        return operator(*_decoded(args), **{key: _decoded(v) for key, v in kwargs.items()})


def _decoded(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_decoded(part) for part in item]
    return item.decoded() if isinstance(item, StoredWeight) else item


def store(parameter: torch.nn.Parameter, weight: Weight) -> None:
    """Put `weight` behind `parameter`, frozen. Every reference to the parameter stays valid."""
    torch.utils.swap_tensors(
        parameter, torch.nn.Parameter(StoredWeight(weight), requires_grad=False)
    )


def widen_on_use(parameter: torch.nn.Parameter, dtype: torch.dtype = torch.float32) -> None:
    """Make a narrow parameter act as one of `dtype`, without the memory of one."""
    narrow = parameter.data.contiguous()
    store(parameter, Weight((narrow,), WIDEN, tuple(narrow.shape), dtype))
