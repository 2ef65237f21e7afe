"""The passes over a graph, in their order. None of them needs a cost."""

from typing import NamedTuple

from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Tier
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.lifetimes import lay_out
from snugfit.planner.passes import fusion, paging, position_pruning, rewrites
from snugfit.planner.passes.reordering import frugal_order, permuted
from snugfit.planner.passes.sequence_tiling import tile_sequence
from snugfit.planner.passes.tiling import tile_heads
from snugfit.planner.search.problem import unpriced
from snugfit.sizes import MIB

# With ample memory, logits smaller than this are not tiled.
_UNTILED_BYTES = MIB


class PassResults(NamedTuple):
    """The graph, and how many of its operations were pruned, fused and moved."""

    graph: Graph
    pruned: int
    fused: int
    moved: int


def run_passes(graph: Graph, config: MemoryOptimizationConfig, is_ample: bool) -> PassResults:
    """Run the passes that `config` allows. Less is tiled if memory `is_ample`."""
    pruned = fused = moved = 0
    if not config.page:
        graph = paging.with_paged(graph, set())
    graph = rewrites.skip_round_trips(rewrites.free_whole_copies(graph))
    if config.fuse:
        graph = rewrites.straighten_residuals(rewrites.drop_repeats(graph))
    if config.recompute and graph.tier is Tier.HOST:
        graph = rewrites.narrow_masks(graph)
    graph = rewrites.drop_unused(graph)
    if config.fuse:
        graph, pruned = position_pruning.prune_positions(graph)
    if config.tile:
        graph = tile_heads(graph, _UNTILED_BYTES if is_ample else 0)
    if config.fuse:
        count, graph = len(graph.operations), fusion.fuse(graph)
        fused = max(count - len(graph.operations), 0)
    if config.in_place:
        graph = rewrites.add_rows_in_place(graph)
    if config.reorder:
        order, count = frugal_order(graph, config.early_update)
        if _live_bytes(reordered := permuted(graph, order), config) <= _live_bytes(graph, config):
            graph, moved = reordered, count
    if config.tile and not is_ample:
        graph = tile_sequence(graph)
    return PassResults(paging.read_on_use(graph, config.tile, config.fuse), pruned, fused, moved)


def unplanned_bytes(graph: Graph) -> int:
    """The peak of the graph's own values as eager PyTorch holds them."""
    return _live_bytes(graph, MemoryOptimizationConfig(in_place=False, early_update=False))


def _live_bytes(graph: Graph, config: MemoryOptimizationConfig) -> int:
    problem = unpriced(graph, config)
    return int(lay_out(problem, problem.base_order).live_bytes.max())
