"""A loop: a part of a graph that runs one tile of rows at a time."""

from dataclasses import dataclass

from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_graph import SymbolicGraph

ROWS = "rows"


@dataclass(frozen=True)
class Loop:
    """The body of a `LOOP` operation.

    `symbolic` takes the size `ROWS`. Its slot `i` is the operation's argument `i`, and the slot
    after those holds the indices of the tile's rows. The planner picks one of `tile_choices`.

    With `labels` set, that argument holds a label for each row, and a row whose label is
    `ignored` adds nothing to any result, so it need not be computed.
    """

    symbolic: SymbolicGraph
    rows: int
    tile_choices: tuple[int, ...]
    labels: int | None = None
    ignored: int = -100

    def tile(self, rows: int) -> Graph:
        return self.symbolic.at({ROWS: rows})
