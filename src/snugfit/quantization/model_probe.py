"""One short run of a model, which shows its blocks, its products and the memory that it takes."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from snugfit.quantization.calibration_examples import CalibrationExample
from snugfit.quantization.matmul_observer import MatmulObserver, Use, is_streamed
from snugfit.quantization.targets import Target
from snugfit.weights.stored_weight import StoredWeight

# A prime that no model's own sizes are multiples of, so that the tokens' dimensions can be told.
PROBE_TOKENS = 19


@dataclass(frozen=True, eq=False)
class ModelBlock:
    module: nn.Module
    container: nn.Module


@dataclass
class ModelProbe:
    """What the run of the `probe` showed.

    Attributes:
        blocks: Those that ran once, in their order.
        stages: The block in which each target is used. Others are used elsewhere, or in several.
        checksums: Of each target's inputs.
        twins: For a target that has the very inputs of an earlier one, that one.
        closing: The target whose only product is the model's last, if there is one.
        running_bytes: What running the largest example takes, before that last product.
        result_bytes: What each token, or the whole probe, takes from there on.
        block_bytes: A block's output, for each unit of an example's size.
    """

    probe: CalibrationExample
    blocks: list[ModelBlock] = field(default_factory=list)
    stages: dict[Target, ModelBlock] = field(default_factory=dict)
    checksums: dict[Target, float] = field(default_factory=dict)
    twins: dict[Target, Target] = field(default_factory=dict)
    closing: Target | None = None
    running_bytes: int = 0
    result_bytes: int = 0
    block_bytes: float = 0


def checksum_of(use: Use) -> float:
    return float(torch.linalg.vector_norm(use.source, 1, dtype=torch.float64))


def survey(
    model: nn.Module,
    targets: Sequence[Target],
    examples: Sequence[CalibrationExample],
    run: Callable[[CalibrationExample], Any],
) -> ModelProbe:
    """Also turns each target the way that it is really used."""
    largest = max(examples, key=lambda example: example.size)
    # Even if it is no shorter, it makes its own way through the blocks.
    probe = replace(largest.shortened(PROBE_TOKENS))
    observer = _Observer(largest.size / probe.size)
    blocks = list(_blocks_in(model))
    with ExitStack() as stack:
        for block in blocks:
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
                found.twins[target] = first
    last = observer.last
    if last and len(observer.uses[last]) == 1 and last not in found.stages:
        found.closing = last
    found.running_bytes = observer.before_last_bytes if found.closing else observer.peak_bytes
    found.result_bytes = observer.after_last_bytes // (probe.length or 1)
    found.block_bytes = observer.block_bytes / probe.size
    return found


def _blocks_in(module: nn.Module) -> Iterator[ModelBlock]:
    """The members of the outermost lists."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield ModelBlock(child, module)
        else:
            yield from _blocks_in(child)


@dataclass(frozen=True)
class _Seen:
    """Uses with the same `source` number had one tensor as their inputs."""

    block: ModelBlock | None
    transposed: bool
    source: int
    checksum: float


class _Observer:
    """Sizes are scaled up by `growth` for each dimension that follows the tokens."""

    def __init__(self, growth: float) -> None:
        self.calls: list[ModelBlock] = []
        self.uses: dict[Target, list[_Seen]] = {}
        self.last: Target | None = None
        self.peak_bytes = self.before_last_bytes = self.after_last_bytes = self.block_bytes = 0
        self._growth, self._live_bytes, self._sources = growth, 0, 0
        self._running: list[ModelBlock] = []
        self._source = torch.empty(0)

    def follow(self, block: ModelBlock, stack: ExitStack) -> None:
        def enter(*_: Any) -> None:
            self.calls.append(block)
            self._running.append(block)

        def leave(_module: Any, _args: Any, output: Any) -> None:
            self._running.pop()
            self.block_bytes = max(self.block_bytes, sum(t.nbytes for t in _tensors_in(output)))

        stack.enter_context(block.module.register_forward_pre_hook(enter))
        stack.enter_context(block.module.register_forward_hook(leave))

    def used(self, use: Use) -> None:
        # The last source is held, so that its memory cannot have been given to another.
        before, now = ((t.data_ptr(), t.shape, t.stride()) for t in (self._source, use.source))
        checksum, earlier = checksum_of(use), self.uses[self.last][-1] if self.last else None
        self._sources += before != now or earlier is None or earlier.checksum != checksum
        block = self._running[0] if self._running else None
        seen = _Seen(block, use.transposed, self._sources, checksum)
        self.uses.setdefault(use.target, []).append(seen)
        self._source, self.last = use.source, use.target
        self.before_last_bytes, self.after_last_bytes = self.peak_bytes, 0

    def ran(self, operator: Any, args: Sequence[Any], result: Any) -> None:
        if operator.is_view:
            return
        given, made_bytes = _tensors_in(args), 0
        plain = (t for t in given if not isinstance(t, StoredWeight))
        known = {t.untyped_storage().data_ptr() for t in plain}
        for tensor in _tensors_in(result):
            if isinstance(tensor, StoredWeight) or tensor.untyped_storage().data_ptr() in known:
                continue
            followers = sum(size > 0 and not size % PROBE_TOKENS for size in tensor.shape)
            made_bytes += (nbytes := int(tensor.nbytes * self._growth ** min(followers, 2)))
            weakref.finalize(tensor.untyped_storage(), self._free, nbytes)
            self.after_last_bytes += tensor.nbytes
        self._live_bytes += made_bytes
        kind = operator.overloadpacket.__name__
        decoded = [t for t in given if isinstance(t, StoredWeight) and not is_streamed(t)]
        passing_bytes = sum(t.weight.nbytes for t in decoded) * (kind != "embedding")
        # A convolution copies its operands into layouts of its own.
        passing_bytes += (made_bytes + sum(t.nbytes for t in given)) * (kind == "convolution")
        self.peak_bytes = max(self.peak_bytes, self._live_bytes + passing_bytes)

    def _free(self, nbytes: int) -> None:
        self._live_bytes -= nbytes


def _tensors_in(item: Any) -> list[torch.Tensor]:
    if isinstance(item, list | tuple):
        return [tensor for part in item for tensor in _tensors_in(part)]
    return [item] if isinstance(item, torch.Tensor) and item.layout is torch.strided else []
