"""A weight that looks like any tensor, and is read from where it is stored each time it is used."""

import copy
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugfit import private_torch
from snugfit.devices.raw_bytes import as_bytes
from snugfit.devices.registry import DEVICES, device_at
from snugfit.errors import UsageError
from snugfit.weights.storage import (
    AbsentFile,
    FileBytes,
    PackedBytes,
    StoredBytes,
    moved,
    plain_bytes,
    read_in_pieces,
    read_into,
    read_rows,
)

_aten, _CPU = torch.ops.aten, torch.device("cpu")
_ALIGNMENT_BYTES = 64


NEW_MARK = "snugfit_is_new"
"""An attribute of each parameter whose values are not in the model's files.

The attribute is True if the values were made at random, and False if an adapter brought them.
"""


@dataclass(eq=False)
class Weight:
    """Contiguous `stored` bytes, which are decoded by any unpacking and converting to `dtype`.

    A write never reaches a file, because it first replaces `stored` by a decoded copy in memory.
    Bytes that are in memory are on `device`.
    """

    stored: StoredBytes
    dtype: torch.dtype
    device: torch.device = _CPU
    _lent: "weakref.ref[torch.Tensor] | None" = None

    def lent(self) -> torch.Tensor:
        """Return a decoded copy, which all callers share for as long as one of them holds it."""
        copy = None if self.is_decoded or self._lent is None else self._lent()
        if copy is None:
            self._lent = weakref.ref(copy := self.decoded())
        return copy

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape)

    @property
    def nbytes(self) -> int:
        """The size once decoded."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_decoded(self) -> bool:
        return isinstance(self.stored, torch.Tensor) and self.stored.dtype == self.dtype

    def decoded(self) -> torch.Tensor:
        if isinstance(self.stored, torch.Tensor) and self.is_decoded:
            return self.stored
        return read_into(self.stored, torch.empty(self.shape, dtype=self.dtype, device=self.device))

    def decoded_briefly(self) -> torch.Tensor:
        """Decode for one operation, into memory that NumPy allocates.

        malloc may not reuse a freed block for an aligned one of the same size, which is what
        PyTorch asks for. A forward pass would then leave a copy of each weight on the heap.
        """
        if self.is_decoded or self.device.type != "cpu" or not self.nbytes:
            return self.decoded()
        block = np.empty(self.nbytes + _ALIGNMENT_BYTES, np.uint8)
        aligned = block[-block.ctypes.data % _ALIGNMENT_BYTES :][: self.nbytes]
        return read_into(self.stored, torch.from_numpy(aligned).view(self.dtype).view(self.shape))


class StoredWeight(torch.Tensor):
    """A view of a `Weight`. Further views stay lazy, and any other operation decodes."""

    weight: Weight

    __torch_function__ = private_torch.no_torch_function

    def __new__(cls, weight: Weight, layout: torch.Tensor | None = None) -> "StoredWeight":
        if layout is None:
            layout = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        tensor = private_torch.wrapper_tensor(cls, layout, weight.device)
        tensor.weight = weight
        return tensor

    def decoded(self) -> torch.Tensor:
        part = self._narrowed()
        return part.window(part.weight.decoded())

    def _narrowed(self) -> "StoredWeight":
        """The same view, of only as much of a file as it covers."""
        stored, layout = self.weight.stored, (self.shape, self.stride())
        if not (isinstance(stored, FileBytes) and 0 < self.numel() < math.prod(stored.shape)):
            return self
        span = 1 + sum((size - 1) * step for size, step in zip(*layout, strict=True))
        part = stored.window(stored.dtype, int(self.storage_offset()), (span,))
        like = torch.empty_strided(*layout, dtype=self.dtype, device="meta")
        return StoredWeight(Weight(part, self.dtype, self.device), like)

    def window(self, whole: torch.Tensor) -> torch.Tensor:
        """Apply this view to `whole`, a tensor that stands for the whole weight."""
        offset = whole.storage_offset() + self.storage_offset()
        return whole.as_strided(self.shape, self.stride(), offset)

    def layout_only(self) -> torch.Tensor:
        return self.window(torch.empty(self.weight.shape, dtype=self.dtype, device="meta"))

    @property
    def is_whole(self) -> bool:
        return tuple(self.shape) == self.weight.shape and self.is_contiguous()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, contents: torch.Tensor) -> None:
        # PyTorch's own setter would leave this class, and so the old weight, in charge.
        if _layout(contents) != _layout(self):
            replace_contents(self, contents)
        elif isinstance(contents, StoredWeight):
            self.weight = contents.weight
        elif self.is_whole:
            self.weight = Weight(contents.detach(), contents.dtype, contents.device)
        else:
            replace_contents(self, contents)

    # These methods need memory, which a stored weight lacks. To give a pointer, as safetensors asks
    # for, the view keeps a decoded copy for as long as it lives.

    def untyped_storage(self) -> torch.UntypedStorage:
        self._copy = self.weight.lent()
        return self._copy.untyped_storage()

    def data_ptr(self) -> int:
        self._copy = self.weight.lent()
        return self.window(self._copy).data_ptr()

    def share_memory_(self) -> "StoredWeight":
        self.weight.stored = self.weight.decoded().share_memory_()
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = self.weight.is_decoded
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.decoded()
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if id(self.weight) not in memo:
            stored = self.weight.stored
            own = copy.deepcopy(stored, memo) if isinstance(stored, torch.Tensor) else stored
            memo[id(self.weight)] = Weight(own, self.dtype, self.device)
        clone = StoredWeight(memo[id(self.weight)], self.layout_only())
        vars(clone).update(_attributes_of(self))
        return clone.requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        stored, plain = self.weight.stored, plain_bytes(self.weight.stored)
        place = plain.file.title if isinstance(plain, FileBytes) else "memory"
        form = stored.packing if isinstance(stored, PackedBytes) else stored.dtype
        return f"StoredWeight({tuple(self.shape)}, {self.dtype}, as {form}, in {place})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            found = _without_decoding(operator, args[0], args[1:], kwargs)
            if found is not None:
                return found
        written = {}
        for position, (name, is_written) in enumerate(private_torch.parameters_of(operator)):
            given = args[position] if position < len(args) else kwargs.get(name)
            for tensor in given if isinstance(given, list | tuple) else [given]:
                if is_written and isinstance(tensor, cls):
                    tensor.weight.stored = tensor.weight.decoded()
                    written[position] = given
        result = operator(*_decoded(args), **{key: _decoded(v) for key, v in kwargs.items()})
        return written[0] if 0 in written and isinstance(result, torch.Tensor) else result


def _without_decoding(operator: Any, tensor: StoredWeight, args: Any, kwargs: Any) -> Any:
    """Run an operation that needs few or none of the weight's numbers. Otherwise return None."""
    weight = tensor.weight
    if operator.is_view:
        views = operator(tensor.layout_only(), *args, **kwargs)
        if not isinstance(views, torch.Tensor):
            return [StoredWeight(weight, view) for view in views]
        return StoredWeight(weight, views) if views.dtype == weight.dtype else None
    if operator is _aten.set_.source_Tensor and args[0] is tensor:
        # `torch.nn.utils.parametrize` does this to keep a parameter that it has not changed.
        return tensor
    if torch.Tag.inplace_view in operator.tags:
        raise UsageError(f"{operator} reshapes a stored weight in place. Use a view of it.")
    name = operator.overloadpacket.__name__
    if name.endswith("_like") or name.startswith("new_"):
        device = kwargs.get("device") or tensor.device
        return operator(tensor.layout_only(), *args, **kwargs | {"device": device})
    if operator is _aten.embedding.default and tensor.is_whole and tensor.dim() == 2:
        out = tensor.new_empty((*args[0].shape, tensor.shape[1]))
        return read_rows(weight.stored, args[0], out)
    if operator is _aten.equal.default and _are_alike(tensor, args[0]):
        # transformers compares two weights that might be tied.
        ours, theirs = (read_in_pieces(t.weight.stored, t.dtype) for t in (tensor, args[0]))
        return all(map(torch.equal, ours, theirs))
    if operator is _aten._to_copy.default and _only_converts(kwargs):  # noqa: SLF001
        return _converted(tensor, kwargs.get("dtype"), kwargs.get("device"))
    # `load_state_dict` copies packed weights from a model that is quantized alike.
    packed = operator is _aten.copy_.default and packed_of(args[0])
    if packed and packed.shape == weight.shape and _layout(args[0]) == _layout(tensor):
        weight.stored = moved(packed, weight.device)
        return tensor
    # Another library's checkpoint has the frozen weights too, and those can stay in their files.
    if operator is _aten.copy_.default and not weight.is_decoded and _has_bytes_of(tensor, args[0]):
        return tensor
    return None


def _converted(
    tensor: StoredWeight, dtype: torch.dtype | None, place: torch.device | None
) -> StoredWeight | None:
    """Convert for `model.to(...)`, so that the weight stays quantized or in its file."""
    weight, stored = tensor.weight, tensor.weight.stored
    dtype, place = dtype or tensor.dtype, device_at(place or tensor.device).place
    # Converting straight from the stored type must give the same numbers as decoding first.
    lossless = torch.promote_types(stored.dtype, weight.dtype) == weight.dtype
    is_lazy = isinstance(stored, FileBytes) or (place != weight.device and not weight.is_decoded)
    if packed_of(tensor):
        if not dtype.is_floating_point:
            return None
    elif not (is_lazy and _covers(tensor) and (lossless or dtype == weight.dtype)):
        return None
    return StoredWeight(Weight(moved(stored, place), dtype, place), tensor.layout_only().to(dtype))


def _covers(tensor: StoredWeight) -> bool:
    """Whether the view is its whole weight, possibly with the last two dimensions swapped."""
    swapped = tensor.layout_only().mT if tensor.dim() > 1 else tensor
    return tensor.is_whole or (swapped.is_contiguous() and swapped.shape == tensor.weight.shape)


def packed_of(tensor: object) -> PackedBytes | None:
    """Return a quantized weight's bytes. Unless the view `is_whole`, they hold its transpose."""
    if isinstance(tensor, StoredWeight) and isinstance(tensor.weight.stored, PackedBytes):
        return tensor.weight.stored if _covers(tensor) else None
    return None


def packed_weight(packed: PackedBytes, dtype: torch.dtype, transposed: bool) -> StoredWeight:
    layout = torch.empty(packed.shape, dtype=dtype, device="meta")
    return StoredWeight(Weight(packed, dtype), layout.mT if transposed else layout)


def _are_alike(tensor: StoredWeight, other: object) -> bool:
    return (
        isinstance(other, StoredWeight)
        and (tensor.shape, tensor.dtype) == (other.shape, other.dtype)
        and tensor.is_whole
        and other.is_whole
    )


def _has_bytes_of(tensor: StoredWeight, other: object) -> bool:
    if not (
        type(other) is torch.Tensor
        and tensor.is_whole
        and _layout(other)[:4] == _layout(tensor)[:4]
    ):
        return False
    rest = as_bytes(other)
    for piece in map(as_bytes, read_in_pieces(tensor.weight.stored, tensor.dtype)):
        if not torch.equal(piece.to(rest.device), rest[: len(piece)]):
            return False
        rest = rest[len(piece) :]
    return True


def _only_converts(options: dict[str, Any]) -> bool:
    is_supported = (options.get("device") or _CPU).type in DEVICES
    return is_supported and options.get("memory_format") in (None, torch.preserve_format)


def _decoded(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_decoded(part) for part in item]
    if not isinstance(item, StoredWeight):
        return item
    part = item._narrowed()  # noqa: SLF001
    return part.window(part.weight.decoded_briefly())


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes that other code has set on the tensor."""
    return {name: held for name, held in vars(tensor).items() if name not in ("weight", "_copy")}


def replace_contents(tensor: torch.Tensor, contents: torch.Tensor) -> torch.Tensor:
    """Make `tensor` an alias of `contents`, stored or plain, and return what it was.

    Every reference to `tensor` stays valid.
    """
    fresh = contents.detach()
    if isinstance(tensor, torch.nn.Parameter):
        fresh = torch.nn.Parameter(fresh, tensor.requires_grad)
    vars(fresh).update(_attributes_of(tensor))
    gradient = tensor.grad if tensor.is_leaf else None
    try:
        torch.utils.swap_tensors(tensor, fresh)
    except RuntimeError as error:
        raise UsageError(
            "A stored weight cannot be replaced while a result that was computed from it, with "
            "gradients on, is still alive. Delete that, or compute it under torch.no_grad()."
        ) from error
    private_torch.rearm_gradient_hooks(tensor)
    if gradient is not None:
        tensor.grad = gradient.to(tensor.device, tensor.dtype)
    return fresh


def make_absent(model: torch.nn.Module, stored_type: torch.dtype, title: str) -> None:
    """Replace each meta parameter by a stored weight that has no values. Ties are kept."""
    absent: dict[torch.Tensor, torch.nn.Parameter] = {}
    for name, meta in list(model.named_parameters(remove_duplicate=False)):
        if not meta.is_meta:
            continue
        if meta not in absent:
            dtype = stored_type if meta.is_floating_point() else meta.dtype
            weight = Weight(FileBytes(AbsentFile(title), 0, dtype, tuple(meta.shape)), meta.dtype)
            absent[meta] = torch.nn.Parameter(StoredWeight(weight), meta.requires_grad)
        set_tensor(model, name, absent[meta])


def set_tensor(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
