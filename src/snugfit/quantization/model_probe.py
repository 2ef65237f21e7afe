"""Runs a model once on a short example, to find its blocks, its matmuls and its memory use."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from snugfit.blocks import ModelBlock, outermost_blocks
from snugfit.quantization.calibration_examples import CalibrationExample
from snugfit.quantization.matmul_observer import MatmulObserver, Use, is_streamed
from snugfit.quantization.targets import Target
from snugfit.tracing.pytree import tensors_in
from snugfit.weights.stored_weight import StoredWeight

# The length is a prime that no model's sizes are multiples of, so token dimensions stand out.
PROBE_TOKENS = 19


@dataclass
class ModelProbe:
    """What running the model on `example` showed.

    Attributes:
        blocks: The blocks that ran exactly once, in order.
        stages: The block of each target that is used in just one of `blocks`.
        checksums: A checksum of each target's inputs.
        same_inputs_as: Maps a target to an earlier target that has the very same inputs.
        final_target: The target whose only product is the model's last, if there is one.
        running_bytes: The memory that the largest example takes before that last product.
        result_bytes: The memory that each token, or else the example, takes from there on.
        block_bytes: The size of a block's output, for each unit of an example's size.
    """

    example: CalibrationExample
    blocks: list[ModelBlock] = field(default_factory=list)
    stages: dict[Target, ModelBlock] = field(default_factory=dict)
    checksums: dict[Target, float] = field(default_factory=dict)
    same_inputs_as: dict[Target, Target] = field(default_factory=dict)
    final_target: Target | None = None
    running_bytes: int = 0
    result_bytes: int = 0
    block_bytes: float = 0


def checksum_of(use: Use) -> float:
    return float(torch.linalg.vector_norm(use.source, 1, dtype=torch.float64))


def probe_model(
    model: nn.Module,
    targets: Sequence[Target],
    examples: Sequence[CalibrationExample],
    run: Callable[[CalibrationExample], Any],
) -> ModelProbe:
    """Probe the model, and set each target's `transposed` to the way that it is really used."""
    largest = max(examples, key=lambda example: example.size)
    # The replay knows examples by identity, so the probe is a copy even if it is no shorter.
    probe = replace(largest.shortened(PROBE_TOKENS))
    observer = _ProbeObserver(largest.size / probe.size)
    with ExitStack() as stack:
        for block in outermost_blocks(model):
            observer.follow(block, stack)
        stack.enter_context(MatmulObserver(targets, observer.used, observer.ran))
        run(probe)
    calls = Counter(observer.calls)
    found = ModelProbe(probe, [block for block in calls if calls[block] == 1])
    owners = {module: block for block in found.blocks for module in block.module.modules()}
    firsts: dict[tuple[int, ...], Target] = {}
    for target in targets:
        uses = observer.uses.get(target, [])
        if len(turns := {use.transposed for use in uses}) == 1 and not target.is_table:
            target.transposed = turns.pop()
        places = {use.block for use in uses} or {owners.get(module) for module, _ in target.places}
        if len(places) == 1 and (stage := places.pop()) and calls[stage] == 1:
            found.stages[target] = stage
        if uses:
            found.checksums[target] = sum(use.checksum for use in uses)
        if uses and target.matrices == 1 and not target.is_convolution:
            inputs = (id(found.stages.get(target)), *(use.source for use in uses))
            if (first := firsts.setdefault(inputs, target)) is not target:
                found.same_inputs_as[target] = first
    last = observer.last
    if last and len(observer.uses[last]) == 1 and last not in found.stages:
        found.final_target = last
    found.running_bytes = observer.before_last_bytes if found.final_target else observer.peak_bytes
    found.result_bytes = observer.after_last_bytes // (probe.length or 1)
    found.block_bytes = observer.block_bytes / probe.size
    return found


@dataclass(frozen=True)
class _SeenUse:
    """Uses with the same `source` number had the same tensor as their inputs."""

    block: ModelBlock | None
    transposed: bool
    source: int
    checksum: float


class _ProbeObserver:
    """Sizes are scaled up by `growth` for each dimension that follows the tokens."""

    def __init__(self, growth: float) -> None:
        self.calls: list[ModelBlock] = []
        self.uses: dict[Target, list[_SeenUse]] = {}
        self.last: Target | None = None
        self.peak_bytes = self.before_last_bytes = self.after_last_bytes = self.block_bytes = 0
        self._growth = growth
        self._live_bytes = self._sources = 0
        self._running: list[ModelBlock] = []
        self._source = torch.empty(0)

    def follow(self, block: ModelBlock, stack: ExitStack) -> None:
        def enter(*_: Any) -> None:
            self.calls.append(block)
            self._running.append(block)

        def leave(_module: Any, _args: Any, output: Any) -> None:
            self._running.pop()
            self.block_bytes = max(self.block_bytes, sum(t.nbytes for t in _dense_tensors(output)))

        stack.enter_context(block.module.register_forward_pre_hook(enter))
        stack.enter_context(block.module.register_forward_hook(leave))

    def used(self, use: Use) -> None:
        # The last source is held, so that its memory cannot have been given to another.
        before, now = ((t.data_ptr(), t.shape, t.stride()) for t in (self._source, use.source))
        checksum = checksum_of(use)
        if before != now or self.last is None or self.uses[self.last][-1].checksum != checksum:
            self._sources += 1
        block = self._running[0] if self._running else None
        seen = _SeenUse(block, use.transposed, self._sources, checksum)
        self.uses.setdefault(use.target, []).append(seen)
        self._source, self.last = use.source, use.target
        self.before_last_bytes, self.after_last_bytes = self.peak_bytes, 0

    def ran(self, operator: Any, args: Sequence[Any], result: Any) -> None:
        if operator.is_view:
            return
        given, made_bytes = _dense_tensors(args), 0
        plain = (t for t in given if not isinstance(t, StoredWeight))
        known = {t.untyped_storage().data_ptr() for t in plain}
        for tensor in _dense_tensors(result):
            if isinstance(tensor, StoredWeight) or tensor.untyped_storage().data_ptr() in known:
                continue
            followers = sum(size > 0 and not size % PROBE_TOKENS for size in tensor.shape)
            made_bytes += (nbytes := int(tensor.nbytes * self._growth ** min(followers, 2)))
            weakref.finalize(tensor.untyped_storage(), self._free, nbytes)
            self.after_last_bytes += tensor.nbytes
        self._live_bytes += made_bytes
        kind = operator.overloadpacket.__name__
        decoded = [t for t in given if isinstance(t, StoredWeight) and not is_streamed(t)]
        passing_bytes = 0 if kind == "embedding" else sum(t.weight.nbytes for t in decoded)
        if kind == "convolution":
            # A convolution copies its operands into layouts of its own.
            passing_bytes += made_bytes + sum(t.nbytes for t in given)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes + passing_bytes)

    def _free(self, nbytes: int) -> None:
        self._live_bytes -= nbytes


def _dense_tensors(item: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(item) if tensor.layout is torch.strided]
