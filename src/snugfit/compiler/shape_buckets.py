"""Decides which batches share a trace, and the sizes that their plans are made for.

A plan for some sizes, its *top*, runs any smaller batch in the same places. Its kernels and tiles
are those of the top, so all that is decided here is kept among the step's `Numerics`.
"""

from collections.abc import Iterator
from functools import lru_cache

from snugfit.compiler.numerics import Numerics, digest
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.sizes import round_up
from snugfit.tracing.dynamic_shapes import DynamicShape, Outline, Pattern

ShapeBucket = tuple[tuple[str, int], ...]
FIXED = "the code takes a size as a fixed number, as `len(x)` and `range(n)` do"

# A trace of varying sizes is slower to make, so a last short batch is not worth one.
_SHAPES_TRACED_ALONE = 2
_MOST_EDGES = 6
# A plan recomputes as much for a small batch as for its top, so it serves down to this share.
_REACH = 8
# Into how many steps a doubling is cut, for each try at a top.
_ROOMY_STEPS, _TIGHT_STEPS = (1, 4), (8,)

_family_of = lru_cache(digest)


def varying_for(outline: Outline, numerics: Numerics) -> DynamicShape | None:
    """None if the batch is to have a trace of its own. A new shape is remembered."""
    family, numbers = _family_of(outline.kinds), list(outline.numbers)
    seen, lone = numerics.shapes.get(family, []), numerics.lone.get(family, [])
    if numbers in lone or family in numerics.obstacles:
        return None
    if len(lone) < _SHAPES_TRACED_ALONE and all(map(outline.differs_only_in_rows, seen)):
        numerics.shapes[family], numerics.lone[family] = [*seen, numbers], [*lone, numbers]
        return None
    if _groups([numbers, *seen]) != _groups(seen):
        numerics.shapes[family] = [*seen, numbers]
    pattern = Pattern.of(outline, seen)
    sizes = pattern.sizes_of(numbers)
    return DynamicShape(pattern, sizes) if sizes else None


def give_up(varying: DynamicShape, obstacle: str, numerics: Numerics) -> None:
    """A trace that holds for one shape may be on an edge, as at the length of a window."""
    family, numbers = digest(varying.pattern.kinds), varying.pattern.numbers_at(varying.sizes)
    numerics.lone[family] = lone = [*numerics.lone[family], numbers]
    edges = _MOST_EDGES if family in numerics.tops else 1
    if obstacle != FIXED or len(lone) > _SHAPES_TRACED_ALONE + edges:
        numerics.obstacles[family] = obstacle


def _groups(shapes: list[list[int]]) -> list[int]:
    """For each number, the first that has always equalled it, or -1 if it has not varied."""
    columns = list(zip(*shapes, strict=True))
    return [columns.index(column) if len(set(column)) > 1 else -1 for column in columns]


def serves_others(symbolic: SymbolicGraph, varying: DynamicShape) -> bool:
    """Whether the trace holds for any shape near its own."""
    sizes = varying.sizes
    steps = [*range(-64, 0), *range(1, 65), *sizes.values()]
    return any(
        symbolic.admits(sizes | {name: sizes[name] + step for name in names})
        for names in (*([name] for name in sizes), sizes)
        for step in steps
    )


def tops_for(
    symbolic: SymbolicGraph, varying: DynamicShape, numerics: Numerics, tight: bool
) -> Iterator[ShapeBucket]:
    """Those to try, in order: an earlier one, a few new ones, and the batch's own sizes."""
    pattern, sizes = varying
    records = numerics.tops.get(digest(pattern.kinds), [])
    earlier = [top for numbers in records if (top := pattern.sizes_of(numbers))]

    def covers(top: dict[str, int]) -> bool:
        is_near = all(size <= top[name] <= _REACH * size for name, size in sizes.items())
        return is_near and symbolic.admits(top) and symbolic.fits_within(sizes, top)

    def options() -> Iterator[dict[str, int]]:
        yield from sorted(filter(covers, earlier), key=lambda top: sum(top.values()))[:1]
        for steps in _TIGHT_STEPS if tight else _ROOMY_STEPS:
            top = {name: _rounded(size, steps) for name, size in sizes.items()}
            # With several sizes, each pair of roundings would have a plan of its own.
            widest = {
                name: max([size, *(t[name] for t in earlier if t[name] <= _REACH * sizes[name])])
                for name, size in top.items()
            }
            # A slice of a longer tensor is traced as one that is not all of it.
            shorter = {name: max(size - 1, sizes[name]) for name, size in top.items()}
            tries = [widest] * (steps == 1) + [top, shorter]
            yield next(filter(covers, tries), sizes)
        yield sizes

    return (tuple(top.items()) for top in options())


def keep_top(pattern: Pattern, top: ShapeBucket, numerics: Numerics) -> None:
    family, numbers = digest(pattern.kinds), pattern.numbers_at(dict(top))
    if numbers not in (records := numerics.tops.get(family, [])):
        numerics.tops[family] = [*records, numbers]


def drop_top(pattern: Pattern, top: ShapeBucket, numerics: Numerics) -> None:
    family, numbers = digest(pattern.kinds), pattern.numbers_at(dict(top))
    if numbers in (records := numerics.tops.get(family, [])):
        numerics.tops[family] = [record for record in records if record != numbers]
        numerics.depart("a recorded plan no longer fits")


def _rounded(size: int, steps: int) -> int:
    return round_up(size, max((1 << size.bit_length() - 1) // steps, 1))
