"""The planner's limit, and a switch for each of its levers."""

from dataclasses import dataclass, fields

from snugfit.errors import UsageError
from snugfit.sizes import Limit, parse_size


@dataclass(frozen=True, kw_only=True)
class MemoryOptimizationConfig:
    """What the planner may do.

    `max_memory_usage` bounds the graph's own values (activations, gradients and workspace, not
    weights or optimizer state). It is a number of bytes, a size such as "64MiB", or "min".

    >>> MemoryOptimizationConfig(max_memory_usage="min", tile=False).limit
    'min'
    """

    max_memory_usage: int | str | None = None
    reorder: bool = True
    in_place: bool = True
    reuse: bool = True
    pool: bool = True
    recompute: bool = True
    tile: bool = True
    page: bool = True
    early_update: bool = True
    choose_kernels: bool = True
    fuse: bool = True
    graph_replay: bool = True

    def __post_init__(self) -> None:
        if self.max_memory_usage is not None:
            parse_size(self.max_memory_usage)
        for lever in LEVERS:
            if not isinstance(getattr(self, lever), bool):
                raise UsageError(f"{lever} must be True or False, not {getattr(self, lever)!r}.")

    @property
    def limit(self) -> Limit | None:
        return None if self.max_memory_usage is None else parse_size(self.max_memory_usage)


LEVERS = tuple(field.name for field in fields(MemoryOptimizationConfig) if field.type is bool)
