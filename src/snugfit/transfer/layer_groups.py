"""The weights that a strategy may train: a backbone in levels from the bottom, and a head."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from snugfit.transfer.layers import Layer, parameters_named
from snugfit.weights.stored_weight import NEW_MARK, packed_of


@dataclass(frozen=True)
class Level:
    """A block, or a run of other layers such as the embeddings. They are frozen together."""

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
    """If only the head is trainable now, or nothing, all weights take part. Else those that are."""
    if head is not None:
        named = parameters_named(model, head)
        tops = [layer for layer in layers if not named.isdisjoint(layer.parameters)]
    else:
        tops = [layer for layer in layers if any(map(_is_new, layer.parameters))] or layers[-1:]
    in_head = {parameter for layer in tops for parameter in layer.parameters}
    trainable = {p for layer in layers for p in layer.parameters if p.requires_grad}
    free = trainable if trainable - in_head else set(filter(can_train, model.parameters()))
    shared = [p for layer in layers if layer not in tops for p in layer.parameters if p in in_head]
    tied = tuple(parameter for parameter in shared if parameter in free)

    def level_of(run: list[Layer]) -> Level:
        own = {p: layer.name for layer in run for p in layer.parameters if p in free}
        free.difference_update(own)
        return Level(tuple(dict.fromkeys(own.values())), tuple(own))

    backbone = [level_of(run) for run in _runs([layer for layer in layers if layer not in tops])]
    heads = [level_of([layer]) for layer in tops]
    return LayerGroups(
        [x for x in backbone if x.parameters], [x for x in heads if x.parameters], tied
    )


def _is_new(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and getattr(parameter, NEW_MARK, False)


def _runs(layers: list[Layer]) -> list[list[Layer]]:
    """What follows a block, such as a last norm, goes with it."""
    has_blocks = any(layer.is_block for layer in layers)
    runs: list[list[Layer]] = []
    for layer in layers:
        if layer.is_block or not (has_blocks and runs):
            runs.append([])
        runs[-1].append(layer)
    return runs
