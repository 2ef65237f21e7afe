"""Chooses each tensor's bits for a target size, by how much quantizing it moves the output.

Each tensor is quantized alone and the model is run. The changes are taken to add up, and each to
follow the square of its grid's step. Bits are then added greedily, where a byte gains the most.
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from snugfit.blocks import ModelBlock
from snugfit.errors import UsageError
from snugfit.graph.quantized_layout import PLANES
from snugfit.quantization.block_replay import BlockReplay
from snugfit.quantization.calibration_examples import CalibrationExample
from snugfit.quantization.matmul_observer import MatmulObserver
from snugfit.quantization.model_probe import ModelProbe
from snugfit.quantization.targets import Target, standing_in
from snugfit.weights.storage import PackedBytes

TOKENS = 192
_MOST_EXAMPLES = 8
_ROWS_COMPARED = 8
_NO_CHANGE = 1e-9

Sizes = Mapping[Target, Mapping[int, int]]
"""The bytes of each target, at each number of bits that it may have."""


def sample_of(examples: Sequence[CalibrationExample]) -> list[CalibrationExample]:
    """Choose about `TOKENS` tokens, or one batch of any other kind of data."""
    chosen, left = [], TOKENS
    for example in examples[:_MOST_EXAMPLES]:
        chosen.append(example.shortened(left))
        if (left := left - (chosen[-1].length or left)) < TOKENS // _MOST_EXAMPLES:
            break
    return chosen


def measure(
    results: Mapping[Target, PackedBytes],
    probe: ModelProbe,
    replay: BlockReplay,
    examples: Sequence[CalibrationExample],
    tick: Callable[[float], None],
) -> dict[Target, float]:
    """Measure how far the output moves when each target alone is quantized."""

    def output(example: CalibrationExample, until: ModelBlock | None, skip: bool) -> Any:
        # The observer multiplies large stored weights in blocks, so they are not decoded whole.
        with MatmulObserver([], lambda _: None):
            return replay.run(example, until, skip, advance=until is not None)

    def change(skip: bool) -> float:
        pairs = zip(examples, originals, strict=True)
        return sum(_distance(_scores(output(e, None, skip))[0], *known) for e, known in pairs)

    originals = [_scores(output(example, None, skip=False)) for example in examples]
    found = {}
    for stage in (None, *probe.blocks):
        if not (targets := [target for target in results if probe.stages.get(target) is stage]):
            continue
        try:
            skip = stage is not None and change(True) < _NO_CHANGE
        except UsageError:
            skip = False
        for target in targets:
            with standing_in({target: results[target]}):
                found[target] = change(skip)
            tick(1)
        for example in examples if stage else ():
            output(example, stage, skip)
    return found


def _scores(output: Any) -> tuple[torch.Tensor, bool]:
    """Return the logits, or else the first result that is not a loss, and whether it is logits."""
    if isinstance(logits := getattr(output, "logits", None), torch.Tensor) and logits.dim():
        return logits.reshape(-1, logits.shape[-1]), logits.shape[-1] > 1
    parts = output.values() if isinstance(output, Mapping) else output
    listed = list(parts) if isinstance(output, Mapping | list | tuple) else [output]
    tensors = [t for t in listed if isinstance(t, torch.Tensor) and t.is_floating_point()]
    if not tensors:
        raise UsageError(
            "A target size needs the model's output, to see what each tensor does to it, but that "
            f"is a {type(output).__name__}. Pass an fn that returns a tensor."
        )
    return next((t for t in tensors if t.dim()), tensors[0]).reshape(1, -1), False


def _distance(found: torch.Tensor, original: torch.Tensor, are_logits: bool) -> float:
    """Return the mean KL divergence of logits, or else the relative squared error."""
    if not are_logits:
        change, whole = (torch.linalg.vector_norm(t.float()) for t in (found - original, original))
        total = float(change / whole.clamp(min=1e-30)) ** 2
    else:
        total = 0.0
        for ours, theirs in zip(*(t.split(_ROWS_COMPARED) for t in (found, original)), strict=True):
            ours, theirs = ours.double().log_softmax(1), theirs.double().log_softmax(1)
            total += float((theirs.exp() * (theirs - ours)).nansum()) / len(found)
    return total if math.isfinite(total) else math.inf


def nearest_bits(sizes: Sizes, room_bytes: int) -> dict[Target, int]:
    """Give the same bits to every target that allows them, to come nearest to `room_bytes`."""

    def alike(bits: int) -> dict[Target, int]:
        return {target: bits if bits in sizes[target] else min(sizes[target]) for target in sizes}

    return min(
        map(alike, PLANES), key=lambda bits: abs(sum(sizes[t][bits[t]] for t in sizes) - room_bytes)
    )


def allocate(
    sizes: Sizes, measured: Mapping[Target, tuple[int, float]], room_bytes: int
) -> dict[Target, int]:
    """`measured` has each target's change at some number of bits. The fewest bits must fit."""
    targets = list(sizes)
    chosen = {target: min(sizes[target]) for target in sizes}
    room_bytes -= sum(sizes[target][bits] for target, bits in chosen.items())
    queue: list[tuple[float, int, int, int]] = []

    def offer(number: int) -> None:
        target = targets[number]
        now = chosen[target]
        known, change = measured[target]
        if more := min((bits for bits in sizes[target] if bits > now), default=None):
            nbytes = sizes[target][more] - sizes[target][now]
            gain = change * (_squared_step(now) - _squared_step(more)) / _squared_step(known)
            heapq.heappush(queue, (-gain / max(nbytes, 1), number, more, nbytes))

    for number in range(len(targets)):
        offer(number)
    while queue:
        _, number, bits, nbytes = heapq.heappop(queue)
        if nbytes <= room_bytes:
            chosen[targets[number]] = bits
            room_bytes -= nbytes
            offer(number)
    return chosen


def _squared_step(bits: int) -> float:
    return 1 / ((1 << bits) - 1) ** 2
