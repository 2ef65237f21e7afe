"""Decides which batches share a trace, and the sizes that their plans are made for.

A plan for some sizes, its *top*, runs any smaller batch in the same places. Its kernels and tiles
are those of the top, so all that is decided here is kept among the step's `Choices`.
"""

from collections.abc import Iterator
from functools import lru_cache

from snugfit.graph.template import Template
from snugfit.sizes import round_up
from snugfit.step.choices import Choices, digest
from snugfit.tracing.varying import Outline, Pattern, Varying

Top = tuple[tuple[str, int], ...]
FIXED = "the code takes a size as a fixed number, as `len(x)` and `range(n)` do"

# A trace of varying sizes is slower to make, so a last short batch is not worth one.
_SHAPES_TRACED_ALONE = 2
_MOST_EDGES = 6
# A plan recomputes as much for a small batch as for its top, so it serves down to this share.
_REACH = 8
# Into how many steps a doubling is cut, for each try at a top.
_ROOMY_STEPS, _TIGHT_STEPS = (1, 4), (8,)

_family_of = lru_cache(digest)


def varying_for(outline: Outline, choices: Choices) -> Varying | None:
    """None if the batch is to have a trace of its own. A new shape is remembered."""
    family, numbers = _family_of(outline.kinds), list(outline.numbers)
    seen, lone = choices.shapes.get(family, []), choices.lone.get(family, [])
    if numbers in lone or family in choices.obstacles:
        return None
    if len(lone) < _SHAPES_TRACED_ALONE and all(map(outline.differs_only_in_rows, seen)):
        choices.shapes[family], choices.lone[family] = [*seen, numbers], [*lone, numbers]
        return None
    if _groups([numbers, *seen]) != _groups(seen):
        choices.shapes[family] = [*seen, numbers]
    pattern = Pattern.of(outline, seen)
    sizes = pattern.sizes_of(numbers)
    return Varying(pattern, sizes) if sizes else None


def give_up(varying: Varying, obstacle: str, choices: Choices) -> None:
    """A trace that holds for one shape may be on an edge, as at the length of a window."""
    family, numbers = digest(varying.pattern.kinds), varying.pattern.numbers_at(varying.sizes)
    choices.lone[family] = lone = [*choices.lone[family], numbers]
    edges = _MOST_EDGES if family in choices.tops else 1
    if obstacle != FIXED or len(lone) > _SHAPES_TRACED_ALONE + edges:
        choices.obstacles[family] = obstacle


def _groups(shapes: list[list[int]]) -> list[int]:
    """For each number, the first that has always equalled it, or -1 if it has not varied."""
    columns = list(zip(*shapes, strict=True))
    return [columns.index(column) if len(set(column)) > 1 else -1 for column in columns]


def serves_others(template: Template, varying: Varying) -> bool:
    """Whether the trace holds for any shape near its own."""
    sizes = varying.sizes
    steps = [*range(-64, 0), *range(1, 65), *sizes.values()]
    return any(
        template.admits(sizes | {name: sizes[name] + step for name in names})
        for names in (*([name] for name in sizes), sizes)
        for step in steps
    )


def tops_for(template: Template, varying: Varying, choices: Choices, tight: bool) -> Iterator[Top]:
    """Those to try, in order: an earlier one, a few new ones, and the batch's own sizes."""
    pattern, sizes = varying
    records = choices.tops.get(digest(pattern.kinds), [])
    earlier = [top for numbers in records if (top := pattern.sizes_of(numbers))]

    def covers(top: dict[str, int]) -> bool:
        is_near = all(size <= top[name] <= _REACH * size for name, size in sizes.items())
        return is_near and template.admits(top) and template.fits_within(sizes, top)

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


def keep_top(pattern: Pattern, top: Top, choices: Choices) -> None:
    family, numbers = digest(pattern.kinds), pattern.numbers_at(dict(top))
    if numbers not in (records := choices.tops.get(family, [])):
        choices.tops[family] = [*records, numbers]


def drop_top(pattern: Pattern, top: Top, choices: Choices) -> None:
    family, numbers = digest(pattern.kinds), pattern.numbers_at(dict(top))
    if numbers in (records := choices.tops.get(family, [])):
        choices.tops[family] = [record for record in records if record != numbers]
        choices.depart("a recorded plan no longer fits")


def _rounded(size: int, steps: int) -> int:
    return round_up(size, max((1 << size.bit_length() - 1) // steps, 1))
