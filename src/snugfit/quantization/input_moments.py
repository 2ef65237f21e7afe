"""Collects the second moments of each weight's inputs in the original model, a block at a time.

An example goes through each block once, unless the block's moments do not fit together. The moments
do not depend on how the work is cut up, so they do not depend on the budget.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from snugfit.blocks import ModelBlock
from snugfit.errors import UsageError
from snugfit.quantization.block_replay import BlockReplay, Stop
from snugfit.quantization.calibration_examples import CalibrationExample
from snugfit.quantization.matmul_observer import MatmulObserver, Use
from snugfit.quantization.model_probe import ModelProbe, checksum_of
from snugfit.quantization.targets import Target

Matrix = tuple[Target, int]

# Only the lower triangle is computed, in bands of about this many rows.
_BAND_ROWS = 192


class InputMoments:
    """`sums` is the sum of `x x^T` over `samples` inputs. Unless `is_full`, it is the diagonal."""

    def __init__(self, width: int, is_full: bool) -> None:
        self.sums = torch.zeros((width, width) if is_full else width, dtype=torch.float32)
        self.samples, self.is_full = 0, is_full

    def add(self, inputs: torch.Tensor) -> None:
        self.samples += len(inputs)
        if not self.is_full:
            self.sums += torch.linalg.vector_norm(inputs, dim=0).square()
        for start, stop in self._bands():
            self.sums[start:stop, :stop].addmm_(inputs[:, start:stop].T, inputs[:, :stop])

    def complete(self) -> None:
        for start, stop in self._bands():
            self.sums[:start, start:stop] = self.sums[start:stop, :start].T

    @property
    def squares(self) -> torch.Tensor:
        return self.sums.diagonal() if self.is_full else self.sums

    def _bands(self) -> list[tuple[int, int]]:
        starts = range(0, len(self.sums), _BAND_ROWS) if self.is_full else ()
        return [(start, start + _BAND_ROWS) for start in starts]


def moment_bytes(target: Target, is_full: bool) -> int:
    return 4 * target.columns * (target.columns if is_full else 1)


@dataclass
class MomentCollector:
    """The moments may take `room_bytes`. After each example, `tick` is told the work done."""

    probe: ModelProbe
    replay: BlockReplay
    examples: Sequence[CalibrationExample]
    is_full: bool
    room_bytes: float
    tick: Callable[[float], None]
    slow_passes: int = 0

    def __call__(
        self, targets: Sequence[Target]
    ) -> Iterator[tuple[list[Matrix], InputMoments | None]]:
        """Yield each set of matrices that share inputs, with their moments, or None if unused."""
        for stage in (*self.probe.blocks, None):
            sharing: dict[Matrix, list[Matrix]] = {}
            for target in (t for t in targets if self.probe.stages.get(t) is stage):
                for matrix in range(target.matrices):
                    first = self.probe.same_inputs_as.get(target, target)
                    sharing.setdefault((first, matrix), []).append((target, matrix))
            passes = list(self._passes(sharing))
            for wanted in passes:
                work = sum(t.parameter.numel() / t.matrices for m in wanted for t, _ in sharing[m])
                found = self._gather(stage, wanted, advance=wanted is passes[-1], work=work)
                for key in wanted:
                    yield sharing[key], found.pop(key, None)

    def _passes(self, matrices: dict[Matrix, list[Matrix]]) -> Iterator[list[Matrix]]:
        held_bytes, wanted = 0, list[Matrix]()
        for matrix in matrices:
            nbytes = moment_bytes(matrix[0], self.is_full)
            if wanted and held_bytes + nbytes > self.room_bytes:
                yield wanted
                held_bytes, wanted = 0, []
            held_bytes += nbytes
            wanted.append(matrix)
        if wanted:
            yield wanted

    def _gather(
        self, stage: ModelBlock | None, wanted: list[Matrix], advance: bool, work: float
    ) -> dict[Matrix, InputMoments]:
        found: dict[Matrix, InputMoments] = {}

        def add(use: Use) -> None:
            key = (use.target, use.matrix)
            if key in wanted and use.transposed == use.target.transposed:
                if key not in found:
                    found[key] = InputMoments(use.target.columns, self.is_full)
                for inputs in use.inputs():
                    found[key].add(inputs)

        targets = list(dict.fromkeys(target for target, _ in wanted))
        skip = self._may_skip(stage, targets)
        self.slow_passes += not skip
        if advance and stage:
            self._run(self.probe.example, stage, [], add, skip, advance)
        for example in self.examples:
            self._run(example, stage, targets, add, skip, advance and stage is not None)
            self.tick(work / len(self.examples))
        for (target, _), moments in found.items():
            moments.complete()
            if not moments.squares.isfinite().all():
                raise UsageError(
                    f"The inputs of {target.name} are not finite on the calibration data. Check "
                    "the data, and that the model runs on it in this precision."
                )
        return found

    def _may_skip(self, stage: ModelBlock | None, targets: list[Target]) -> bool:
        """Whether skipping earlier blocks gives `targets` the inputs that the probe saw."""
        checksums = dict.fromkeys(targets, 0.0)

        def add(use: Use) -> None:
            if use.target in checksums:
                checksums[use.target] += checksum_of(use)

        try:
            self._run(self.probe.example, stage, targets, add, skip=True, advance=False)
        except UsageError:
            return False
        known = self.probe.checksums
        return all(math.isclose(checksums[t], known.get(t, 0), rel_tol=1e-5) for t in targets)

    def _run(
        self,
        example: CalibrationExample,
        stage: ModelBlock | None,
        targets: list[Target],
        add: Callable[[Use], None],
        skip: bool,
        advance: bool,
    ) -> None:
        final = self.probe.final_target

        def used(use: Use) -> None:
            add(use)
            if use.target is final:
                raise Stop

        observed = targets if final is None or final in targets else [*targets, final]
        with MatmulObserver(observed, used):
            self.replay.run(example, stage, skip, advance)
