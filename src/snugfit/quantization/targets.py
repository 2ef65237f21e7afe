"""Finds the weights to quantize, views them as matrices, and swaps in their packed forms."""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from snugfit.errors import UsageError
from snugfit.graph.costs import PIECE_BYTES
from snugfit.names import matches
from snugfit.weights.safetensors_io import stored_bytes, stored_nbytes
from snugfit.weights.storage import FileBytes, PackedBytes, plain_bytes, read_as
from snugfit.weights.stored_weight import packed_of, packed_weight, replace_contents

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
# A parameter of an unknown layer is taken for a matrix only if it is this large both ways.
_SMALLEST_BARE_SIDE = 32
_SMALLEST_EXPERT_SIDE = 8


@dataclass(eq=False)
class Target:
    """A weight to quantize, viewed as a stack of `matrices` whose rows run along their inputs.

    A `transposed` weight, like GPT-2's, has its inputs in its second-to-last dimension. `places`
    are the modules that hold the weight, each with its attribute's name.
    """

    name: str
    places: list[tuple[nn.Module, str]]
    parameter: torch.Tensor
    is_table: bool
    is_convolution: bool
    transposed: bool

    @property
    def stored_shape(self) -> tuple[int, ...]:
        *stack, first, second = self.parameter.shape
        return (*stack, second, first) if self.transposed else (*stack, first, second)

    @property
    def columns(self) -> int:
        return math.prod(self.stored_shape[1 if self.is_convolution else -1 :])

    @property
    def rows(self) -> int:
        return self.parameter.numel() // self.columns

    @property
    def matrices(self) -> int:
        return 1 if self.is_convolution else math.prod(self.parameter.shape[:-2])

    @property
    def nbytes(self) -> int:
        return stored_nbytes(self.parameter)

    def blocks(self, matrix: int, height: int) -> Iterator[torch.Tensor]:
        """Yield `height` rows of one matrix at a time, in float32."""
        rows, columns = self.rows // self.matrices, self.columns
        shape = (columns, rows) if self.transposed else (rows, columns)
        stored = plain_bytes(stored_bytes(self.parameter))
        if isinstance(stored, FileBytes):
            stored = stored.window(stored.dtype, matrix * rows * columns, shape)
        else:
            stored = stored.view(-1, *shape)[matrix]
        for start in range(0, rows, height):
            if not self.transposed:
                yield read_as(stored[start : start + height], torch.float32)
                continue
            block = torch.empty((min(height, rows - start), columns), dtype=torch.float32)
            step = max(PIECE_BYTES // (4 * rows), 1)
            for first in range(0, columns, step):
                piece = read_as(stored[first : first + step], torch.float32)
                block[:, first : first + step] = piece[:, start : start + height].T
            yield block

    def weight_on(self, packed: PackedBytes) -> torch.Tensor:
        return packed_weight(packed, self.parameter.dtype, self.transposed)


def find_targets(model: nn.Module, skip: Sequence[str]) -> tuple[list[Target], dict[str, str]]:
    """Return the weights to quantize, and the reason for each parameter that is skipped."""
    holders: dict[object, dict[str, tuple[nn.Module, str]]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        _check(name, parameter)
        owner, _, attribute = name.rpartition(".")
        holders.setdefault(_memory_of(parameter), {})[name] = model.get_submodule(owner), attribute
    names = [name for places in holders.values() for name in places]
    for pattern in skip:
        if not any(matches(name, pattern) for name in names):
            example = next(iter(names), "weight").rpartition(".")[0] or "weight"
            raise UsageError(
                f"There is no layer called {pattern!r} to skip. Use names such as {example!r}."
            )
    adapters = _adapter_modules(model)
    targets, skipped = [], {}
    for places in holders.values():
        name, (module, attribute) = next(iter(places.items()))
        reasons = (_reason_to_skip(*place, adapters) for place in places.values())
        if any(matches(alias, pattern) for alias in places for pattern in skip):
            skipped[name] = "it was asked to be skipped"
        elif reason := next(filter(None, reasons), None):
            skipped[name] = reason
        else:
            targets.append(
                Target(
                    name=name,
                    places=list(places.values()),
                    parameter=getattr(module, attribute),
                    is_table=any(isinstance(owner, _TABLES) for owner, _ in places.values()),
                    is_convolution=isinstance(module, _CONVOLUTIONS),
                    transposed=_is_transposed(module),
                )
            )
    return targets, skipped


def _check(name: str, parameter: torch.Tensor) -> None:
    if packed := packed_of(parameter):
        raise UsageError(
            f"The model is already quantized: {name} is in {packed.packing}. Rounding twice loses "
            "more, so start from the original model."
        )
    if nn.parameter.is_lazy(parameter):
        raise UsageError(f"{name} has no shape yet. Run the model once first.")
    if not parameter.is_cpu:
        raise UsageError(f"{name} is on {parameter.device}. Load the model's weights on the CPU.")


def _memory_of(parameter: torch.Tensor) -> object:
    if type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
        return id(parameter)
    place = parameter.data_ptr() or id(parameter)
    return place, parameter.dtype, parameter.shape, parameter.stride()


def _adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Find adapters by the attribute in which PEFT's layers list them, without importing PEFT."""
    named = (
        getattr(layer, name, None)
        for layer in model.modules()
        for name in getattr(type(layer), "adapter_layer_names", ())
    )
    return {inner for held in named if isinstance(held, nn.Module) for inner in held.modules()}


def _is_transposed(module: nn.Module) -> bool:
    """transformers stores the weights of `Conv1D`, and of some MoE experts, transposed."""
    return type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", None) is True


def _reason_to_skip(module: nn.Module, attribute: str, adapters: set[nn.Module]) -> str | None:
    parameter, kind = getattr(module, attribute), type(module).__name__
    if parameter.requires_grad:
        return "it is trainable"
    if parameter.dim() < 2 or "bias" in attribute or not parameter.numel():
        return "it is a vector or a bias, which is small and sensitive"
    if not parameter.is_floating_point() or parameter.layout is not torch.strided:
        return "it is not a dense tensor of floating-point numbers"
    if module in adapters:
        return "it belongs to an adapter"
    if weakref.getweakrefs(parameter):
        return f"{kind} keeps its own references to it"
    if isinstance(module, _TABLES):
        return None if module.max_norm is None else "max_norm changes it as it is used"
    if isinstance(module, _CONVOLUTIONS):
        is_depthwise = module.groups > 1 and parameter.shape[1] == 1
        return "it is a depthwise filter, which is small and sensitive" if is_depthwise else None
    if "Router" in kind or kind.endswith("Gate"):
        return "it chooses the experts, and is small and sensitive"
    if isinstance(module, nn.Linear | nn.MultiheadAttention) or _is_transposed(module):
        return None
    is_stack = parameter.dim() == 3 and len(parameter) > 1
    least = _SMALLEST_EXPERT_SIDE if is_stack else _SMALLEST_BARE_SIDE
    if (is_stack or parameter.dim() == 2) and min(parameter.shape[-2:]) >= least:
        return None
    return "it is not the matrix of a layer"


@contextmanager
def standing_in(results: Mapping[Target, PackedBytes]) -> Iterator[None]:
    """Run the model on quantized weights for a while, without changing its own parameters."""
    before = [(m, name, getattr(m, name)) for target in results for m, name in target.places]
    try:
        for target, packed in results.items():
            parameter = nn.Parameter(target.weight_on(packed), requires_grad=False)
            for module, attribute in target.places:
                setattr(module, attribute, parameter)
        yield
    finally:
        for module, attribute, original in before:
            setattr(module, attribute, original)


def install(results: Mapping[Target, PackedBytes]) -> None:
    """Replace every weight by its packed form, or none on failure. Parameters keep their ids."""
    done = []
    try:
        for target, packed in results.items():
            weight = target.weight_on(packed)
            # Separate parameters may share their memory, and each of them is replaced.
            for parameter in dict.fromkeys(getattr(*place) for place in target.places):
                done.append((parameter, replace_contents(parameter, weight)))
    except BaseException as error:
        for parameter, former in done:
            replace_contents(parameter, former)
        if isinstance(error, UsageError):
            raise UsageError(
                f"{target.name} cannot be quantized while a view of it, or a result that was "
                "computed from it with gradients on, is alive. Delete that. Nothing has changed."
            ) from error
        raise
