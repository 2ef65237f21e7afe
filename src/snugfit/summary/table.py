"""Draws a summary's layers as a tree, with each run of equal blocks folded into one row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from snugfit.sizes import format_columns, format_size

_HEADINGS = ("Layer", "Trainable", "Frozen", "Stored", "Output", "Activations", "Multiply-adds")
_WITHOUT_BATCH = 4


@dataclass(frozen=True)
class LayerSummary:
    """A module, with all that is inside it. The last four fields need a batch.

    Parameters count where they first appear; a later layer that shares them is `tied_to` that one.
    `bits` is for a module whose own weight is quantized.
    `activation_bytes` and `multiply_adds` are summed over the layer's `calls`.
    """

    name: str
    kind: str
    trainable_params: int
    frozen_params: int
    actual_bytes: int
    bits: int | None
    tied_to: str | None
    calls: int | None
    output_shape: tuple[int, ...] | None
    activation_bytes: int | None
    multiply_adds: int | None

    @property
    def depth(self) -> int:
        return self.name.count(".") + bool(self.name)


@dataclass
class _Node:
    layer: LayerSummary
    children: list["_Node"] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.layer.name.rpartition(".")[2]

    def likeness(self) -> object:
        """Return a key that is equal for blocks that differ only in their number."""
        return replace(self.layer, name=""), [(c.key, c.likeness()) for c in self.children]


def format_table(layers: Sequence[LayerSummary], depth: int | None) -> str:
    """A layer that holds nothing and costs nothing is left out."""
    nodes = {"": _Node(layers[0])}
    for layer in layers[1:]:
        nodes[layer.name] = node = _Node(layer)
        matters = layer.actual_bytes or layer.activation_bytes or layer.multiply_adds
        if (matters or layer.tied_to is not None) and (depth is None or layer.depth <= depth):
            nodes[layer.name.rpartition(".")[0]].children.append(node)
    count = _WITHOUT_BATCH if layers[0].calls is None else len(_HEADINGS)
    return format_columns([row[:count] for row in (_HEADINGS, *_rows([nodes[""]], "", ""))])


def _rows(run: list[_Node], branch: str, indent: str) -> Iterator[tuple[str, ...]]:
    node, key = run[0], run[0].key
    # A wrapper around one thing, such as an adapter's table, needs no row of its own.
    while len(run) == 1 and key and len(node.children) == 1 and _only_wraps(node):
        node = node.children[0]
        key += f".{node.key}"
    layer = node.layer
    label = f"{key}: {layer.kind}" if key else layer.kind
    if len(run) > 1:
        label = f"{key}-{run[-1].key}: {len(run)} x {layer.kind}, each"
    if layer.bits is not None:
        label += f", {layer.bits} bits"
    if layer.tied_to is not None:
        label += f", tied to {_short(layer.tied_to)}"
    if layer.calls and layer.calls > 1:
        label += f", called {layer.calls} times"
    yield (
        branch + label,
        _count(layer.trainable_params),
        _count(layer.frozen_params),
        _size(layer.actual_bytes),
        "" if layer.output_shape is None else "x".join(map(str, layer.output_shape)) or "scalar",
        _size(layer.activation_bytes),
        _count(layer.multiply_adds),
    )
    grouped = groupby(node.children, lambda c: c.likeness() if c.key.isdigit() else c.key)
    runs = [list(members) for _, members in grouped]
    for following in runs:
        is_last = following is runs[-1]
        yield from _rows(
            following, indent + ("└ " if is_last else "├ "), indent + ("  " if is_last else "│ ")
        )


def _only_wraps(node: _Node) -> bool:
    layers = (node.layer, node.children[0].layer)
    figures = {(x.actual_bytes, x.activation_bytes, x.multiply_adds) for x in layers}
    return len(figures) == 1 and node.layer.tied_to is None


def _short(name: str) -> str:
    """Return the last part of a name, or the last two if the last is a number."""
    parts = name.split(".")
    return ".".join(parts[-2 if parts[-1].isdigit() else -1 :]) or "the model"


def _count(number: int | None) -> str:
    return f"{number:,}" if number else "-"


def _size(nbytes: int | None) -> str:
    return format_size(nbytes) if nbytes else "-"
