"""Fake tensors, which have shapes and no values."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch._subclasses import fake_tensor

from snugfit.private_torch.dispatch import without_dispatch
from snugfit.private_torch.symints import arithmetic_remembered

FakeMode = fake_tensor.FakeTensorMode
FakeTensor = fake_tensor.FakeTensor

VALUE_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
"""What fake tensors raise when a number, or a shape, depends on their values."""

_META = torch.device("meta")


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def knows_value(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a fake of a constant, as `torch.tensor(2.0)` makes."""
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def device_of_fake(fake: Any) -> torch.device:
    """Return a fake's device directly. PyTorch asks for it often, through every dispatch mode."""
    return _META if fake.fake_mode.in_kernel_invocation else fake.fake_device


class FakeLayout(NamedTuple):
    """A fake tensor's metadata, whose numbers may be symbolic."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    place: torch.device


def layout_of_fake(item: Any) -> FakeLayout | None:
    """Return None unless the layout describes the fake fully. Some fakes know their values."""
    if (
        type(item) is not fake_tensor.FakeTensor
        or item.constant is not None
        or item.layout is not torch.strided
        or item.is_conj()
        or item.is_neg()
    ):
        return None
    offset: Any = item.storage_offset()
    return FakeLayout(item.dtype, tuple(item.shape), item.stride(), offset, item.fake_device)


def new_fake(beside: Any, layout: FakeLayout, is_view: bool) -> torch.Tensor:
    """Make a fake in the mode of `beside`, and on its storage if `is_view`, with no dispatch."""
    mode, (dtype, shape, strides, offset, place) = beside.fake_mode, layout
    with without_dispatch(), mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
        # With symbolic sizes, a view of the meta tensor inside a fake is far quicker than `set_`.
        inner = vars(beside).get("inner_meta") if is_view and dtype is beside.dtype else None
        if inner is not None and inner.untyped_storage() is beside.untyped_storage():
            meta = inner.as_strided(shape, strides, offset)
        elif is_view:
            meta = torch.empty(0, dtype=dtype, device="meta")
            meta.set_(beside.untyped_storage(), offset, shape, strides)
        else:
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    vars(fake := fake_tensor.FakeTensor(mode, meta, place))["inner_meta"] = meta
    return fake


@contextmanager
def fake_tensors(symbolic: bool = False) -> Iterator[FakeMode]:
    """Inside, new tensors have shapes and no values."""
    with ExitStack() as stack:
        shapes = None
        if symbolic:
            from torch.fx.experimental.symbolic_shapes import ShapeEnv

            shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
            # To name a line in its logs, PyTorch would import 400 modules in the middle of a run.
            shapes._get_user_frame = lambda: None  # type: ignore[method-assign]
            stack.enter_context(arithmetic_remembered(shapes))
        # A fake's own `tolist` reads one number at a time, and no function mode sees the call.
        stack.callback(setattr, FakeTensor, "tolist", FakeTensor.tolist)
        FakeTensor.tolist = torch.Tensor.tolist  # type: ignore[method-assign]
        # A fallback would run the real kernel on zeros, outside any budget.
        yield stack.enter_context(FakeMode(shape_env=shapes, allow_fallback_kernels=False))


@contextmanager
def without_fake_logs() -> Iterator[None]:
    """Silence the traceback that PyTorch logs for an error that snugfit goes on to explain."""
    logger = logging.getLogger(FakeMode.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled
