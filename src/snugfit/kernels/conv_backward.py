"""A convolution's backward pass as matrix products over patches of its images, a few at a time.

For filters of 3 x 3 it can follow Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016), transposed:
that is a quarter of the multiplications, and agrees with the plain kernel to a few parts in a
million. The forward pass has no such kernel, for it must keep eager PyTorch's bits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import torch

from snugfit.graph.costs import arithmetic
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Alternative, Call, Thunk
from snugfit.kernels.compiled_products import product_into
from snugfit.kernels.scratch_buffers import Workspace
from snugfit.sizes import MIB

BY_PATCHES, WINOGRAD = "backward by patches", "backward by Winograd's method"

# Two buffers for filters and four for images are little enough to stay on the heap.
_FILTER_BYTES, _PIECE_BYTES = 9 * MIB // 2, 5 * MIB // 2
_SMALLEST_FLOPS, _FEWEST_CHANNELS = 2**27, 32
_TILE, _PATCH = 4, 6

_Pair = tuple[int, int]


@dataclass(frozen=True)
class _Grid:
    """Patches of one `size`, each a `step` from the last, on images with `padding` before them."""

    count: _Pair
    size: _Pair
    step: _Pair
    padding: _Pair = (0, 0)

    def patches(self, images: torch.Tensor, scratch: Workspace) -> torch.Tensor:
        """Indexed by example, row and column of the grid, those of the patch, and channel."""
        canvas = self._blank(images, scratch)
        self._inside(canvas, images).copy_(images)
        return self._windows(canvas, self.size)

    def put_sums(self, images: torch.Tensor, patches: torch.Tensor, scratch: Workspace) -> None:
        """Each pixel becomes the sum of its places in the patches."""
        canvas, (down, across) = self._blank(images, scratch), self.step
        for top, left in product(range(0, self.size[0], down), range(0, self.size[1], across)):
            part = patches[:, :, :, top : top + down, left : left + across]
            self._windows(canvas[:, top:, left:], (part.shape[3], part.shape[4])).add_(part)
        images.copy_(self._inside(canvas, images))

    def _blank(self, images: torch.Tensor, scratch: Workspace) -> torch.Tensor:
        sides = zip(self.count, self.size, self.step, self.padding, images.shape[2:], strict=True)
        shape = [max((n - 1) * step + size, pad + side) for n, size, step, pad, side in sides]
        return scratch.tensor("canvas", len(images), *shape, images.shape[1]).zero_()

    def _inside(self, canvas: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        (top, left), (height, width) = self.padding, images.shape[2:]
        return canvas[:, top : top + height, left : left + width].permute(0, 3, 1, 2)

    def _windows(self, canvas: torch.Tensor, size: _Pair) -> torch.Tensor:
        example, row, column, channel = canvas.stride()
        strides = (example, row * self.step[0], column * self.step[1], row, column, channel)
        return canvas.as_strided((len(canvas), *self.count, *size, canvas.shape[3]), strides)


@dataclass(frozen=True)
class _Part:
    """The problem for some of the images' channels. Filters have those last."""

    gradient: torch.Tensor
    images: torch.Tensor
    filters: torch.Tensor
    for_images: torch.Tensor | None
    for_filters: torch.Tensor | None
    strides: _Pair
    padding: _Pair


def _evenly(count: int, each_bytes: int, most_bytes: int) -> Iterator[slice]:
    pieces = -(-count // max(most_bytes // each_bytes, 1))
    size = -(-count // pieces)
    return (slice(start, start + size) for start in range(0, count, size))


def _by_channels(
    solve: Callable[[_Part, Workspace], None], points: int | None, call: Call
) -> Thunk:
    """A filter takes so many `points` while it is worked on, or else its own size."""
    gradient, images, weight, _, strides, padding = call.args[:6]
    for_images, for_weight, for_bias = call.outs
    channel_bytes = len(weight) * (points or weight[0, 0].numel()) * weight.itemsize
    parts = [
        _Part(
            gradient,
            images[:, channels],
            weight[:, channels].movedim(1, -1),
            None if for_images is None else for_images[:, channels],
            None if for_weight is None else for_weight[:, channels].movedim(1, -1),
            tuple(strides),
            tuple(padding),
        )
        for channels in _evenly(weight.shape[1], channel_bytes, _FILTER_BYTES)
    ]

    def run() -> None:
        scratch = Workspace(weight.dtype)
        for part in parts:
            solve(part, scratch)
        if for_bias is not None:
            torch.sum(gradient, (0, 2, 3), out=for_bias)

    return run


def _by_patches(part: _Part, scratch: Workspace) -> None:
    (_, _, down, across), (_, height, width, _) = part.gradient.shape, part.filters.shape
    grid = _Grid((down, across), (height, width), part.strides, part.padding)
    matrix = scratch.tensor("filters", *part.filters.shape).copy_(part.filters).flatten(1)
    total = scratch.tensor("total", *matrix.shape)
    example_bytes = down * across * max(matrix.shape) * matrix.itemsize
    for piece in _evenly(len(part.images), example_bytes, 2 * _PIECE_BYTES):
        images, given = part.images[piece], part.gradient[piece].movedim(1, -1).flatten(0, 2)
        shape = (len(images), down, across, *part.filters.shape[1:])
        if part.for_filters is not None:
            seen = scratch.tensor("patches", *shape).copy_(grid.patches(images, scratch))
            product_into(total, given.T, seen.view(len(given), -1), is_added=piece.start > 0)
        if part.for_images is not None:
            slopes = scratch.tensor("patches", *shape)
            product_into(slopes.view(len(given), -1), given, matrix)
            grid.put_sums(part.for_images[piece], slopes, scratch)
    if part.for_filters is not None:
        part.for_filters.copy_(total.view(part.filters.shape))


@cache
def _transforms() -> list[torch.Tensor]:
    """The matrices that take a side of a patch, a filter and a tile to its values at six points."""
    points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)

    def evaluation(terms: int) -> torch.Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(terms), at_infinity])

    sides = (evaluation(_PATCH).inverse().T, evaluation(3), evaluation(_TILE))
    return [side.float().contiguous() for side in sides]


def _both_ways(
    purpose: str, side: torch.Tensor, squares: torch.Tensor, scratch: Workspace
) -> torch.Tensor:
    """Transforms the first two dimensions. The result may take the place of the `squares`."""
    down = scratch.product("halfway", side, squares.flatten(1)).view(len(side), len(squares), -1)
    across = scratch.product(purpose, side.expand(len(side), -1, -1), down)
    return across.view(len(side), len(side), *squares.shape[2:])


def _at_points(
    purpose: str, side: torch.Tensor, squares: torch.Tensor, scratch: Workspace
) -> torch.Tensor:
    """A matrix for each point, with a row for each square and a column for each channel."""
    by_place = squares.movedim((-3, -2), (0, 1))
    whole = scratch.tensor(purpose, _PATCH**2 * by_place[0, 0].numel())
    gathered = whole[: by_place.numel()].view(by_place.shape).copy_(by_place)
    return _both_ways(purpose, side, gathered, scratch).view(_PATCH**2, -1, squares.shape[-1])


def _from_points(
    purpose: str, side: torch.Tensor, values: torch.Tensor, lead: Sequence[int], scratch: Workspace
) -> torch.Tensor:
    by_place = values.view(_PATCH, _PATCH, *lead, -1)
    return _both_ways(purpose, side.T, by_place, scratch).movedim((0, 1), (-3, -2))


def _winograd(part: _Part, scratch: Workspace) -> None:
    of_patch, of_filter, of_tile = _transforms()
    down, across = (-(-side // _TILE) for side in part.gradient.shape[2:])
    tiles = _Grid((down, across), (_TILE, _TILE), (_TILE, _TILE))
    grid = _Grid((down, across), (_PATCH, _PATCH), (_TILE, _TILE), part.padding)
    filters = _at_points("filters", of_filter, part.filters, scratch)
    total = scratch.tensor("total", *filters.shape)
    example_bytes = down * across * _PATCH**2 * max(filters.shape[1:]) * filters.itemsize
    for piece in _evenly(len(part.images), example_bytes, _PIECE_BYTES):
        images = part.images[piece]
        given = _at_points("given", of_tile, tiles.patches(part.gradient[piece], scratch), scratch)
        if part.for_filters is not None:
            seen = _at_points("seen", of_patch, grid.patches(images, scratch), scratch)
            total.baddbmm_(given.mT, seen, beta=min(piece.start, 1))
        if part.for_images is not None:
            slopes = scratch.product("seen", given, filters)
            slopes = _from_points("seen", of_patch, slopes, (len(images), down, across), scratch)
            grid.put_sums(part.for_images[piece], slopes, scratch)
    if part.for_filters is not None:
        part.for_filters.copy_(_from_points("total", of_filter, total, total.shape[1:2], scratch))


def _applies(by_winograd: bool, operation: Operation) -> bool:
    if operation.kind != "convolution_backward" or arithmetic(operation) < _SMALLEST_FLOPS:
        return False
    gradient, _, weight, _, strides, padding, dilation, is_transposed, _, groups, _ = operation.args
    is_plain = (dilation, len(strides), len(padding), groups) == ((1, 1), 2, 2, 1)
    if not is_plain or is_transposed or gradient.dtype != "float32" or weight.shape[2:] == (1, 1):
        return False
    fits_tiles = (weight.shape[2:], strides) == ((3, 3), (1, 1)) and min(gradient.shape[2:]) > 8
    return bool(min(weight.shape[:2]) >= _FEWEST_CHANNELS and fits_tiles == by_winograd)


KERNELS = (
    Alternative(BY_PATCHES, partial(_by_channels, _by_patches, None), partial(_applies, False)),
    Alternative(WINOGRAD, partial(_by_channels, _winograd, _PATCH**2), partial(_applies, True)),
)
