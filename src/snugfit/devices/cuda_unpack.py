"""Unpacks quantized weights on a GPU with one kernel, which NVRTC compiles at its first use.

NVRTC comes with PyTorch, so no toolkit or C compiler is needed. PyTorch's own operations pass over
each number five times, and are the fallback.
"""

import functools
from collections.abc import Callable
from importlib import resources

import torch

from snugfit import private_torch
from snugfit.graph.quantized_layout import PLANES, Packing

_THREADS, _NEIGHBOURS = 128, 8
_ITEMS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_failures: list[str] = []


def obstacle() -> str | None:
    """Why the kernel could not be compiled, once that has been tried."""
    return _failures[0] if _failures else None


def try_unpacking(rows: torch.Tensor, packing: Packing, out: torch.Tensor) -> bool:
    """`out` is a contiguous matrix. It is filled only if the `rows` are on its GPU."""
    if rows.device != out.device or out.dtype not in _ITEMS or not out.numel():
        return False
    count = _NEIGHBOURS if _is_regular(packing, out) else 1
    if (kernel := _kernel(out.device, packing.bits, out.dtype, count)) is None:
        return False
    sizes = (packing.row_bytes, packing.columns, packing.group_size, packing.groups)
    with torch.cuda.device(out.device):
        kernel(
            grid=(len(out), -(-packing.columns // (count * _THREADS)), 1),
            block=(_THREADS, 1, 1),
            args=[rows.contiguous(), out, *sizes, int(packing.symmetric)],
        )
    return True


def _is_regular(packing: Packing, out: torch.Tensor) -> bool:
    """Whether a thread's neighbours share their group and their runs, and can be stored at once."""
    run_multiple = _NEIGHBOURS * 8 // min(PLANES[packing.bits])
    is_aligned = not out.data_ptr() % (_NEIGHBOURS * out.element_size())
    return is_aligned and not (packing.columns % run_multiple or packing.group_size % _NEIGHBOURS)


@functools.cache
def _kernel(
    place: torch.device, bits: int, dtype: torch.dtype, count: int
) -> Callable[..., None] | None:
    if _failures:
        return None
    low, high, *_ = (*PLANES[bits], 0)
    macros = {"LOW_WIDTH": low, "HIGH_WIDTH": high, "ITEM": _ITEMS[dtype], "COUNT": count}
    source = "".join(f"#define {name} {meaning}\n" for name, meaning in macros.items())
    source += resources.files(__package__).joinpath("unpack.cu").read_text(encoding="utf-8")
    try:
        with torch.cuda.device(place):
            return private_torch.compiled_kernel(torch.cuda, source, "unpack")
    except (RuntimeError, OSError, ImportError) as error:
        _failures.append(str(error).partition("\n")[0].rstrip(".:"))
        return None
