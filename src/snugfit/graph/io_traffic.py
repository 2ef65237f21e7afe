"""The bytes that operations move to and from files, and the cost of streamed matrix products."""

import math
from dataclasses import dataclass, replace

from snugfit.graph import operations as ops
from snugfit.graph.costs import PIECE_BYTES, Cost, Costs, conversion, estimate
from snugfit.graph.operations import FileAccess, Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import ITEM_BYTES, Role, Tier, View

READ_RATE = "reading a byte"
WRITE_RATE = "writing a byte"
WEAR_RATE = "wearing the disk by a byte"
"""These three are keys of `Costs`."""

# The default seconds for a byte assume a warm page cache.
READ_SECONDS = 1 / 5e9
WRITE_SECONDS = 1 / 3e9
_CALL_SECONDS = 3e-5

NO_DISK = Cost(1.0)
"""The `WEAR_RATE` where there is no room to write."""


@dataclass(frozen=True, slots=True)
class Traffic:
    read_bytes: int = 0
    written_bytes: int = 0
    calls: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(
            self.read_bytes + other.read_bytes,
            self.written_bytes + other.written_bytes,
            self.calls + other.calls,
        )

    def __mul__(self, times: int) -> "Traffic":
        return Traffic(self.read_bytes * times, self.written_bytes * times, self.calls * times)

    def seconds(self, costs: Costs) -> float:
        reading = costs[READ_RATE].seconds if READ_RATE in costs else READ_SECONDS
        writing = costs[WRITE_RATE].seconds if WRITE_RATE in costs else WRITE_SECONDS
        return self.read_bytes * reading + self.written_bytes * writing + self.calls * _CALL_SECONDS


NO_TRAFFIC = Traffic()


def traffic_by_slot(graph: Graph, operation: Operation) -> dict[int, Traffic]:
    """The traffic of each paged value that the operation uses. A loop's is for one tile."""
    found: dict[int, Traffic] = {}
    if operation.name not in ops.REACHING_FILES:
        return found
    access = operation.facts.file_access
    for view in operation.inputs():
        value = graph.values[view.value]
        if not value.tier.is_paged:
            continue
        traffic = Traffic(int(view.nbytes), 0, 1)
        if access is FileAccess.READ_ROWS:
            rows = int(operation.args[1].numel)
            calls = rows if graph.tier is Tier.HOST else 1
            traffic = Traffic(rows * view.shape[1] * ITEM_BYTES[view.dtype], 0, calls)
        elif access is FileAccess.READ_AND_WRITE:
            pieces = -(-view.nbytes // (PIECE_BYTES * graph.tier.grain))
            calls = 2 * pieces * (1 + (value.role is Role.OPTIMIZER_STATE))
            traffic = Traffic(view.nbytes, view.nbytes, calls)
        elif operation.name == ops.LOOP:
            body, slot = operation.body.symbolic.graph, operation.args.index(view)
            uses = (body.values[v] for inner in body.operations for v in inner.reads)
            traffic *= sum(used.slot == slot for used in uses)
        if value.density != 1:
            traffic = replace(traffic, read_bytes=int(traffic.read_bytes * value.density))
        found[value.slot] = found.get(value.slot, NO_TRAFFIC) + traffic
    return found


def traffic_of(graph: Graph, operation: Operation) -> Traffic:
    return sum(traffic_by_slot(graph, operation).values(), NO_TRAFFIC)


def block_product(operation: Operation) -> Operation:
    """The product that a `STREAMED` operation computes for one full block of its matrix."""
    bias, left, _, transposed, ends = operation.args
    out, block, total = operation.outputs
    assert out is not None
    assert block is not None
    height = block.shape[0]
    if ends is not None:
        rows = ops.rows_of_an_expert(operation)
        left, out = (replace(view, shape=(rows, view.shape[1])) for view in (left, out))
        total = total and replace(total, shape=out.shape)
    if not transposed:
        part = View.contiguous(left.value, left.dtype, (left.shape[0], height))
        total = total or out
        pair = (total.value, total.value)
        return operation.beside(ops.ADD_PRODUCT, (total, part, block), overwrites=(pair,))
    columns = View.contiguous(out.value, out.dtype, (out.shape[0], height))
    if bias is None:
        return operation.beside("aten.mm.default", (left, block.transposed()), columns)
    offsets = View.contiguous(bias.value, bias.dtype, (height,))
    return operation.beside("aten.addmm.default", (offsets, left, block.transposed()), columns)


def block_read(operation: Operation) -> Operation:
    """The read by which a `STREAMED` operation fetches one full block of its matrix."""
    matrix, block = operation.args[2], operation.outputs[1]
    assert block is not None
    rows = replace(matrix, shape=(block.shape[0], *matrix.shape[1:]))
    return operation.beside(ops.READ, (rows,), block)


def decodes(operation: Operation) -> bool:
    """Whether the operation is a read that unpacks or converts."""
    return operation.name == ops.READ and operation.args[0].dtype != operation.output.dtype


def cost_of(operation: Operation, costs: Costs, tier: Tier) -> Cost:
    """The measured cost if there is one, or else an estimate. Neither includes file traffic."""
    if operation.name != ops.STREAMED:
        return (costs.get(operation.signature()) if costs else None) or estimate(operation, tier)
    matrix, block = operation.args[2], operation.outputs[1]
    assert block is not None
    count = math.prod(matrix.decoded_shape)
    one = cost_of(block_product(operation), costs, tier)
    decoding = conversion(matrix, block, count, tier)
    if measured := costs.get(block_read(operation).signature()):
        decoding = replace(decoding, seconds=measured.seconds * count / block.numel)
    seconds = one.seconds * count / block.numel + decoding.seconds
    return replace(one, seconds=seconds, scratch_bytes=one.scratch_bytes + decoding.scratch_bytes)
