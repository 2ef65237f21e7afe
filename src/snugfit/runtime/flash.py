"""Runs the backward pass of PyTorch's causal attention on three quarters of the scores.

That kernel takes 512 keys at a time, so on a short text its mask saves little or nothing. Given the
whole rows' results and sums, it is right on any block of the scores.
"""

import torch

from snugfit import private_torch
from snugfit.graph.operations import Operation
from snugfit.graph.template import varies
from snugfit.runtime.calls import Call, Kernel, Thunk

_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
_SHORTEST, _LONGEST = 384, 640


def _in_halves(call: Call) -> Thunk:
    gradient, query, key, value, out, sums = call.args[:6]
    kernel, half = private_torch.operator_named(_BACKWARD), query.shape[2] // 2
    early, late = slice(half), slice(half, None)

    def run() -> None:
        for rows, columns in ((early, early), (late, late), (late, early)):
            g, q, o, s = (t[:, :, rows] for t in (gradient, query, out, sums))
            k, v = key[:, :, columns], value[:, :, columns]
            results = kernel(g, q, k, v, o, s, 0.0, rows == columns, **call.kwargs)
            store = torch.Tensor.copy_ if rows == columns else torch.Tensor.add_
            for total, part, result in zip(
                call.outs, (rows, columns, columns), results, strict=True
            ):
                store(total[:, :, part], result)
            del results, result

    return run


KERNELS: dict[str, Kernel] = {"in halves": _in_halves}


def alternatives(operation: Operation) -> list[str]:
    if operation.name != _BACKWARD or dict(operation.kwargs).get("attn_mask"):
        return []
    query, key, is_causal = operation.args[1], operation.args[2], operation.args[7]
    length = query.shape[2]
    is_short = _SHORTEST <= length <= _LONGEST and not varies(length)
    is_covered = is_causal and query.dtype == "float32" and key.shape[2] == length
    return [*KERNELS] if is_short and is_covered else []
