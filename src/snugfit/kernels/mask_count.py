"""Sums a large mask in pieces. PyTorch would first copy it as integers, at eight times its size."""

from itertools import repeat

from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Call, Thunk

_PIECE_ELEMENTS = 2**18


def applies(operation: Operation) -> bool:
    if operation.kind != "sum" or operation.kwargs or operation.args[0].dtype != "bool":
        return False
    return int(operation.args[0].numel) > _PIECE_ELEMENTS


def count(call: Call) -> Thunk:
    mask, out, named = call.args[0], call.out, call.args[1:] and call.args[1]

    def run() -> None:
        dims = [dim % mask.dim() for dim in named or range(mask.dim())]
        longest = max(range(mask.dim()), key=mask.size)
        rows = max(_PIECE_ELEMENTS * mask.size(longest) // max(mask.numel(), 1), 1)
        sums = out.zero_().view([1 if dim in dims else n for dim, n in enumerate(mask.shape)])
        targets = repeat(sums) if longest in dims else sums.split(rows, longest)
        for piece, target in zip(mask.split(rows, longest), targets, strict=False):
            target.add_(piece.sum(dims, keepdim=True))

    return run
