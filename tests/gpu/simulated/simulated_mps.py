"""Makes the simulated GPU a stand-in for Apple's, as PyTorch's source describes that.

It has no float64, no pinned memory, and no address inside a buffer. Its memory is the process's, in
heaps of the real sizes. It has only the operations for which `native_functions.yaml` names an MPS
kernel, and `linear` is one operation. It says nothing of Metal or of those kernels themselves.
"""

import re
from pathlib import Path

import simulator
import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_in_parts = aten._scaled_dot_product_attention_math
_OPERATIONS = Path(torch.__file__).parents[1] / "torchgen/packaged/ATen/native"


def _linear(input, weight, bias=None):
    return input @ weight.T if bias is None else input @ weight.T + bias


def _linear_backward(input, gradient, weight, mask):
    rows, inputs = gradient.reshape(-1, len(weight)), input.reshape(-1, weight.shape[1])
    found = (gradient @ weight, rows.T @ inputs, rows.sum(0))
    return tuple(part if is_wanted else None for part, is_wanted in zip(found, mask, strict=True))


def _convolution(input, weight, bias, *options):
    bias = None if bias is None else bias.cpu()
    return aten.convolution(input.cpu(), weight.cpu(), bias, *options).to(input.device)


def _convolution_backward(*arguments):
    tensors = [tensor.cpu() for tensor in arguments[:3]]
    found = aten.convolution_backward(*tensors, [tensors[0].shape[1]], *arguments[3:])
    return tuple(None if part is None else part.to("mps") for part in found)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """It is one operation only where it needs no gradient and has no dropout."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    is_trained = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    whole = aten._scaled_dot_product_attention_math_for_mps
    function = _in_parts if is_trained or dropout_p else whole
    return function(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _lacking():
    """The operations that have a kernel for the CPU, and none for Apple's GPU."""
    text = re.sub(r"#.*", "", (_OPERATIONS / "native_functions.yaml").read_text(encoding="utf-8"))
    entries = {entry.partition("(")[0]: entry for entry in text.split("- func: ")[1:]}

    def has_kernel(name):
        delegate = re.search(r"structured_delegate: (\S+)", entries[name])
        return re.search(r"\bMPS\b", entries[name]) or (delegate and has_kernel(delegate[1]))

    return {name for name in entries if not has_kernel(name)}


def install(generator):
    """Returns the operations that the CPU's kernels must not serve."""
    do = simulator.do
    vars(torch.mps).update(
        _get_default_mps_generator=lambda: generator,
        manual_seed=generator.manual_seed,
        synchronize=lambda: do("synchronize"),
        empty_cache=lambda: do("empty cache"),
        driver_allocated_memory=lambda: do("reserved"),
        recommended_max_memory=lambda: do("capacity"),
    )
    torch.backends.mps.is_available = lambda: True
    kernels = {
        "_scaled_dot_product_attention_math_for_mps": _in_parts,
        "linear": _linear,
        "linear_backward": _linear_backward,
        "convolution_overrideable": _convolution,
        "convolution_backward_overrideable": _convolution_backward,
    }
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "MPS")
    _library.impl("scaled_dot_product_attention", _attention, "AutogradMPS")
    return {*kernels, *_lacking()}
