"""Divides the weights that a strategy may train into a head and a backbone of levels."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from snugfit.transfer.layers import Layer, parameters_named
from snugfit.weights.stored_weight import NEW_MARK, packed_of


@dataclass(frozen=True)
class Level:
    """Layers that are frozen together: a block, or a run of others such as the embeddings."""

    layers: tuple[str, ...]
    parameters: tuple[nn.Parameter, ...]


@dataclass(frozen=True)
class LayerGroups:
    """A weight that the head shares with the backbone is the backbone's, and is also in `tied`."""

    backbone: list[Level]
    head: list[Level]
    tied: tuple[nn.Parameter, ...]

    def parameters(self) -> list[nn.Parameter]:
        return parameters_in([*self.backbone, *self.head])


def parameters_in(levels: Iterable[Level]) -> list[nn.Parameter]:
    return [parameter for level in levels for parameter in level.parameters]


def can_train(parameter: nn.Parameter) -> bool:
    return (parameter.is_floating_point() or parameter.is_complex()) and not packed_of(parameter)


def divide(model: nn.Module, layers: list[Layer], head: Iterable[str] | None) -> LayerGroups:
    """Group the trainable weights, or all the weights if nothing outside the head is trainable."""
    if head is not None:
        named = parameters_named(model, head)
        head_layers = [layer for layer in layers if not named.isdisjoint(layer.parameters)]
    else:
        new = [layer for layer in layers if any(map(_is_new, layer.parameters))]
        head_layers = new or layers[-1:]
    body = [layer for layer in layers if layer not in head_layers]
    in_head = {parameter for layer in head_layers for parameter in layer.parameters}
    trainable = {p for layer in layers for p in layer.parameters if p.requires_grad}
    free = trainable if trainable - in_head else set(filter(can_train, model.parameters()))
    tied = tuple(p for layer in body for p in layer.parameters if p in in_head and p in free)

    def level_of(run: list[Layer]) -> Level:
        own = {p: layer.name for layer in run for p in layer.parameters if p in free}
        free.difference_update(own)
        return Level(tuple(dict.fromkeys(own.values())), tuple(own))

    backbone = [level for run in _runs(body) if (level := level_of(run)).parameters]
    heads = [level for layer in head_layers if (level := level_of([layer])).parameters]
    return LayerGroups(backbone, heads, tied)


def _is_new(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and getattr(parameter, NEW_MARK, False)


def _runs(layers: list[Layer]) -> list[list[Layer]]:
    """Split the layers at each block. What follows a block, such as a last norm, goes with it."""
    has_blocks = any(layer.is_block for layer in layers)
    runs: list[list[Layer]] = []
    for layer in layers:
        if layer.is_block or not (has_blocks and runs):
            runs.append([])
        runs[-1].append(layer)
    return runs
