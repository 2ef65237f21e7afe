"""A contestant that takes no step, but answers with the least time for a step's products.

They are counted on an eager step, with a causal mask as half of attention, nothing recomputed, and
without the positions that cannot reach the loss.
The rate is the best that any kernel reaches on large square matrices, each time that it is asked.
"""

import math
import sys
import time

import torch
from processes import answer
from torch.utils.flop_counter import FlopCounterMode
from workloads import build

import snugfit
from snugfit.graph.costs import arithmetic
from snugfit.planner.passes import position_pruning, rewrites

_SIDES, _TRIES = (1024, 2048), 4


def _attention(query, key, is_causal):
    return 4 * math.prod(query) * key[2] // (1 + is_causal)


def _forward(query, key, _value, _dropout=0.0, is_causal=False, **_):
    return _attention(query, key, is_causal)


def _backward(_gradient, query, key, *rest, **_):
    return 2 * _attention(query, key, rest[4])


def necessary_flops(workload: str) -> int:
    model, batch = build(workload)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward  # noqa: SLF001
    counter = FlopCounterMode(display=False, custom_mapping={flash: _forward, backward: _backward})
    with counter:
        # Without dropout, attention is one operation, which says whether it is causal.
        model.eval()(**batch).loss.backward()
    model.zero_grad()
    graph = rewrites.drop_unused(snugfit.capture(model, batch))
    whole, thin = (
        sum(map(arithmetic, g.operations))
        for g in (graph, position_pruning.prune_positions(graph)[0])
    )
    return counter.get_total_flops() - (whole - thin)


def best_rate(dtype: torch.dtype) -> float:
    rates = []
    for side in _SIDES:
        x, weight, out = torch.randn(3, side, side, dtype=dtype)
        kernels = [lambda x=x, weight=weight, out=out: torch.mm(x, weight.T, out=out)]
        if dtype is torch.float32 and torch.backends.mkldnn.is_available():
            packed = x.to_mkldnn(), weight.to_mkldnn()
            kernels.append(lambda packed=packed: torch.nn.functional.linear(*packed))
        for kernel in kernels * _TRIES:
            start = time.perf_counter()
            kernel()
            rates.append(2 * side**3 / (time.perf_counter() - start))
    return max(rates)


def main(workload: str, precision: str) -> None:
    flops = necessary_flops(workload)
    answer(flops=flops)
    for _ in sys.stdin:
        answer(seconds=flops / best_rate(getattr(torch, precision)), loss=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
