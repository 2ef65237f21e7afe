"""Decides which batches share a trace, and the sizes that their plans are made for.

A plan for some sizes, its *bucket*, runs any smaller batch in the same places. Its kernels and
tiles are those of the bucket, so all that is decided here is kept in the step's `Numerics`.
"""

from collections.abc import Iterator
from functools import lru_cache

from snugfit.compiler.numerics import ShapeHistory, digest
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.sizes import round_up
from snugfit.tracing.dynamic_shapes import DynamicShape, Outline, Pattern

ShapeBucket = tuple[tuple[str, int], ...]
FIXED = "the code takes a size as a fixed number, as `len(x)` and `range(n)` do"

# A trace of varying sizes is slower to make, so a last short batch is not worth one.
_SHAPES_TRACED_ALONE = 2
_MOST_EDGES = 6
# A plan recomputes as much for a small batch as for its bucket, so it serves down to this share.
BUCKET_REACH = 8
# Into how many steps a doubling is cut, for each try at a bucket.
_ROOMY_STEPS, _TIGHT_STEPS = (1, 4), (8,)

_family_of = lru_cache(digest)


def dynamic_shape_for(outline: Outline, history: ShapeHistory) -> DynamicShape | None:
    """Returns None if the batch is to have a trace of its own. A new shape is remembered."""
    family, numbers = _family_of(outline.kinds), list(outline.numbers)
    seen, alone = history.seen.get(family, []), history.alone.get(family, [])
    if numbers in alone or family in history.obstacles:
        return None
    if len(alone) < _SHAPES_TRACED_ALONE and all(map(outline.differs_only_in_rows, seen)):
        history.seen[family], history.alone[family] = [*seen, numbers], [*alone, numbers]
        return None
    if _groups([numbers, *seen]) != _groups(seen):
        history.seen[family] = [*seen, numbers]
    pattern = Pattern.of(outline, seen)
    sizes = pattern.sizes_of(numbers)
    return DynamicShape(pattern, sizes) if sizes else None


def expect(largest: Outline, other: Outline, history: ShapeHistory) -> None:
    """Has the first trace vary the sizes in which the two differ, with a plan for the largest."""
    family = _family_of(largest.kinds)
    history.seen[family], history.buckets[family] = [[*other.numbers]], [[*largest.numbers]]
    history.alone.setdefault(family, [])


def give_up(shape: DynamicShape, obstacle: str, history: ShapeHistory) -> None:
    """Traces the shape alone. It may only be an edge case, such as the length of a window."""
    family = digest(shape.pattern.kinds)
    numbers = shape.pattern.numbers_at(shape.sizes)
    history.alone[family] = alone = [*history.alone[family], numbers]
    edges = _MOST_EDGES if family in history.buckets else 1
    if obstacle != FIXED or len(alone) > _SHAPES_TRACED_ALONE + edges:
        history.obstacles[family] = obstacle


def _groups(shapes: list[list[int]]) -> list[int]:
    """For each number, the first that has always equalled it, or -1 if it has not varied."""
    columns = list(zip(*shapes, strict=True))
    return [columns.index(column) if len(set(column)) > 1 else -1 for column in columns]


def serves_others(symbolic: SymbolicGraph, shape: DynamicShape) -> bool:
    """Whether the trace holds for any shape near its own."""
    sizes = shape.sizes
    steps = [*range(-64, 0), *range(1, 65), *sizes.values()]
    return any(
        symbolic.admits(sizes | {name: sizes[name] + step for name in names})
        for names in (*([name] for name in sizes), sizes)
        for step in steps
    )


def buckets_for(
    symbolic: SymbolicGraph, shape: DynamicShape, history: ShapeHistory, tight: bool
) -> Iterator[ShapeBucket]:
    """The buckets to try, in order: an earlier one, a few new ones, and the batch's own sizes."""
    pattern, sizes = shape
    kept = history.buckets.get(digest(pattern.kinds), [])
    earlier = [bucket for numbers in kept if (bucket := pattern.sizes_of(numbers))]

    def covers(bucket: dict[str, int]) -> bool:
        is_near = all(size <= bucket[name] <= BUCKET_REACH * size for name, size in sizes.items())
        return is_near and symbolic.admits(bucket) and symbolic.fits_within(sizes, bucket)

    def options() -> Iterator[dict[str, int]]:
        yield from sorted(filter(covers, earlier), key=lambda bucket: sum(bucket.values()))[:1]
        for steps in _TIGHT_STEPS if tight else _ROOMY_STEPS:
            bucket = {name: _rounded(size, steps) for name, size in sizes.items()}
            # With several sizes, each pair of roundings would have a plan of its own.
            widest = {
                name: max(
                    [size, *(t[name] for t in earlier if t[name] <= BUCKET_REACH * sizes[name])]
                )
                for name, size in bucket.items()
            }
            # A slice of a longer tensor is traced as one that is not all of it.
            shorter = {name: max(size - 1, sizes[name]) for name, size in bucket.items()}
            tries = [widest, bucket, shorter] if steps == 1 else [bucket, shorter]
            yield next(filter(covers, tries), sizes)
        yield sizes

    return (tuple(bucket.items()) for bucket in options())


def keep_bucket(pattern: Pattern, bucket: ShapeBucket, history: ShapeHistory) -> None:
    family, numbers = digest(pattern.kinds), pattern.numbers_at(dict(bucket))
    if numbers not in (kept := history.buckets.get(family, [])):
        history.buckets[family] = [*kept, numbers]


def drop_bucket(pattern: Pattern, bucket: ShapeBucket, history: ShapeHistory) -> bool:
    """Returns whether the bucket had been kept."""
    family, numbers = digest(pattern.kinds), pattern.numbers_at(dict(bucket))
    if was_kept := numbers in (kept := history.buckets.get(family, [])):
        history.buckets[family] = [other for other in kept if other != numbers]
    return was_kept


def _rounded(size: int, steps: int) -> int:
    return round_up(size, max((1 << size.bit_length() - 1) // steps, 1))
