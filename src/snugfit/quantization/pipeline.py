"""Runs the stages of quantizing a model. The model does not change before the last stage."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from snugfit import system
from snugfit.errors import BudgetError, SnugfitError, UsageError
from snugfit.graph.quantized_layout import PLANES
from snugfit.quantization import sensitivity
from snugfit.quantization.block_replay import BlockReplay
from snugfit.quantization.calibration_examples import CalibrationExample
from snugfit.quantization.calibration_methods import Calibration, require_finite
from snugfit.quantization.gptq import feedback_for
from snugfit.quantization.input_moments import MomentCollector, moment_bytes
from snugfit.quantization.memory_budget import MemoryBudget, MemoryNeeds, find_room
from snugfit.quantization.model_probe import ModelProbe, probe_model
from snugfit.quantization.report import QuantizationReport, TensorReport
from snugfit.quantization.rounding import Rounding, workspace_bytes
from snugfit.quantization.scheme import Scheme
from snugfit.quantization.targets import Target, find_targets, install, standing_in
from snugfit.sizes import Limit, counted, format_size
from snugfit.tracing.model_call import evaluating
from snugfit.tracing.pytree import flatten
from snugfit.weights.safetensors_io import in_pieces, stored_nbytes
from snugfit.weights.storage import AbsentFile, FileBytes, PackedBytes

Progress = Callable[[str, float], None]
"""A callback that takes the name of the stage, and the share of it that is done."""

# This factor allows for the heap's fragmentation and for kernels' scratch memory.
_HEAP_FACTOR = 1.5


@dataclass(frozen=True, kw_only=True)
class QuantizationInputs:
    """The data and resources for quantizing. `fn(model, batch)` runs an example.

    `held_out_loss` measures the model in its current state, and returns None if there is no loss.
    """

    examples: Sequence[CalibrationExample]
    fn: Callable[[Any, Any], Any]
    held_out_loss: Callable[[], float | None]
    budget: Limit | None
    scratch: str | os.PathLike[str] | None
    progress: Progress


def choose_targets(model: torch.nn.Module, scheme: Scheme) -> tuple[list[Target], dict[str, str]]:
    """Return the weights to quantize, and the reason for each parameter that is skipped."""
    found, skipped = find_targets(model, scheme.skip)
    targets = [t for t in found if scheme.packed_bytes(t, scheme.bits_of(t)) < t.nbytes]
    skipped |= {t.name: "it would be no smaller with its scales" for t in found if t not in targets}
    if targets:
        return targets, skipped
    if all(p.requires_grad for p in model.parameters() if p.dim() > 1):
        raise UsageError(
            "The model has no frozen weight to quantize. Freeze those that will not be trained, "
            "as with model.requires_grad_(False), or add an adapter first."
        )
    name = next(n for n, p in model.named_parameters() if p.dim() > 1 and not p.requires_grad)
    raise UsageError(f"None of the frozen weights can be quantized. Not {name}: {skipped[name]}.")


def quantize_shapes(model: torch.nn.Module, scheme: Scheme) -> None:
    """Give the model packed weights with no values, on which a step can be planned."""
    file = AbsentFile("The quantized model")
    results = {}
    for target in choose_targets(model, scheme)[0]:
        packing = scheme.packing(target, scheme.bits_of(target))
        packed = FileBytes(file, 0, torch.uint8, (target.rows, packing.row_bytes))
        results[target] = PackedBytes(packed, packing, target.stored_shape)
    install(results)


def quantize_weights(
    model: torch.nn.Module, scheme: Scheme, inputs: QuantizationInputs
) -> QuantizationReport:
    with _calibration_mode(model):
        return _Job(model, scheme.for_data(bool(inputs.examples)), inputs).run()


def model_failure(error: Exception, data: str) -> UsageError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return UsageError(
        f"The model fails on {data}: {type(error).__name__}: {reason}. Check the data, or pass "
        "fn=lambda model, batch: ... Nothing has changed."
    )


class _Job:
    def __init__(self, model: torch.nn.Module, scheme: Scheme, inputs: QuantizationInputs) -> None:
        self._model, self._scheme, self._inputs = model, scheme, inputs
        self._targets, self._skipped = choose_targets(model, scheme)
        held = dict(model.named_parameters())
        self._skipped_bytes = sum(stored_nbytes(held[name]) for name in self._skipped)
        self._is_gptq = scheme.method is Calibration.GPTQ
        self._notes: list[str] = []
        self._sensitivities: dict[Target, float] = {}
        self._probe = ModelProbe(CalibrationExample(None))

    def run(self) -> QuantizationReport:
        scheme, inputs = self._scheme, self._inputs
        high_water_bytes = system.high_water_bytes()
        for name, parameter in self._model.named_parameters():
            if parameter.is_floating_point() and parameter.layout is torch.strided:
                for piece in in_pieces(parameter):
                    require_finite(piece.float(), name)
        if scheme.method.needs_data or scheme.size_bytes:
            self._probe = probe_model(
                self._model, self._targets, inputs.examples, self._run_example
            )
        sizes = self._sizes()
        loss_before, memory = self._begin(sizes)
        if scheme.size_bytes:
            roundings = self._round_to_size(sizes, scheme.size_bytes - self._skipped_bytes, memory)
        else:
            roundings = self._round({t: scheme.bits_of(t) for t in self._targets}, memory)
        results = {target: roundings[target].packed for target in self._targets}
        loss_after = None if loss_before is None else self._loss_with(results)
        tensors = [self._reported(roundings[target]) for target in self._targets]
        peak_bytes = system.high_water_bytes()
        if isinstance(inputs.budget, int) and peak_bytes > max(inputs.budget, high_water_bytes):
            self._notes.append(
                f"Quantizing peaked at {format_size(peak_bytes)}, over the budget of "
                f"{format_size(inputs.budget)}. Shorter examples, or smaller batches, need less."
            )
        install(results)
        return QuantizationReport(
            calibration=scheme.method.name,
            tensors=tensors,
            skipped=self._skipped,
            bytes_before=self._skipped_bytes + sum(tensor.bytes_before for tensor in tensors),
            bytes_after=self._skipped_bytes + sum(tensor.bytes_after for tensor in tensors),
            loss_before=loss_before,
            loss_after=loss_after,
            notes=list(dict.fromkeys(self._notes)),
        )

    def _run_example(self, example: CalibrationExample) -> Any:
        try:
            return self._inputs.fn(self._model, example.batch)
        except SnugfitError:
            raise
        except Exception as error:
            shapes = [tuple(t.shape) for t in flatten(example.batch, "batch")[0].values()]
            raise model_failure(error, f"calibration data of the shapes {shapes}") from error

    def _sizes(self) -> sensitivity.Sizes:
        scheme, sizes = self._scheme, {}
        for target in self._targets:
            is_free = scheme.size_bytes and not (target.is_table and scheme.embedding_bits)
            allowed = PLANES if is_free else [scheme.bits_of(target)]
            sizes[target] = {bits: scheme.packed_bytes(target, bits) for bits in allowed}
        least_bytes = self._skipped_bytes + sum(min(each.values()) for each in sizes.values())
        if scheme.size_bytes and scheme.size_bytes < least_bytes:
            raise UsageError(
                f"The weights cannot be made as small as {format_size(scheme.size_bytes)}: with "
                f"the fewest bits they take {format_size(least_bytes)}. Ask for a larger size, or "
                "larger groups."
            )
        return sizes

    def _begin(self, sizes: sensitivity.Sizes) -> tuple[float | None, MemoryBudget]:
        """Measure the loss and divide the budget. A refusal names a budget that allows both."""
        inputs = self._inputs
        loss, refusals = None, []
        inputs.progress("measuring the loss", 0)
        try:
            loss = inputs.held_out_loss()
        except BudgetError as error:
            refusals.append(error.with_traceback(None))
        weights = [*self._model.parameters(), *self._model.buffers()]
        try:
            memory = find_room(self._needs(sizes), weights, inputs.budget, inputs.scratch)
        except BudgetError as error:
            refusals.append(error)
        if refusals:
            raise max(refusals, key=lambda error: error.minimum_bytes)
        return loss, memory

    def _needs(self, sizes: sensitivity.Sizes) -> MemoryNeeds:
        found, method, is_full = self._probe, self._scheme.method, self._is_gptq
        by_stage: dict[object, int] = {}
        largest_bytes = 0
        for target in filter(self._has_inputs, self._targets if method.needs_data else ()):
            nbytes, stage = moment_bytes(target, is_full), found.stages.get(target)
            largest_bytes = max(largest_bytes, nbytes)
            by_stage[stage] = by_stage.get(stage, 0) + nbytes * target.matrices
        running_bytes = found.running_bytes
        if self._scheme.size_bytes:
            tokens = sensitivity.TOKENS if found.example.length else 1
            running_bytes += 2 * tokens * found.result_bytes
        rounding_bytes = max(map(workspace_bytes, self._targets))
        if is_full:
            rounding_bytes += largest_bytes
        output_bytes = found.block_bytes * sum(example.size for example in self._inputs.examples)
        result_bytes = sum(max(each.values()) for each in sizes.values())
        return MemoryNeeds(
            working_bytes=max(int(running_bytes * _HEAP_FACTOR), rounding_bytes),
            moment_bytes=largest_bytes,
            block_moment_bytes=max(by_stage.values(), default=0),
            waiting_bytes=int(output_bytes) + result_bytes * (2 if self._scheme.size_bytes else 1),
        )

    def _has_inputs(self, target: Target) -> bool:
        """An embedding table that is only looked up has no inputs to observe."""
        return not target.is_table or target in self._probe.checksums

    def _ticker(self, what: str, total: float, memory: MemoryBudget) -> Callable[[float], None]:
        done = 0.0

        def tick(amount: float) -> None:
            nonlocal done
            done += amount
            memory.trim()
            self._inputs.progress(what, min(done / total, 1))

        return tick

    def _round(self, bits: Mapping[Target, int], memory: MemoryBudget) -> dict[Target, Rounding]:
        scheme = self._scheme
        packed = memory.allocate({t: scheme.packing(t, bits[t]) for t in bits})
        by_tensor = scheme.group_size is None
        roundings = {t: Rounding(t, packed[t], scheme.method, by_tensor) for t in bits}
        observed = [t for t in bits if scheme.method.needs_data and self._has_inputs(t)]
        tick = self._ticker(
            "quantizing", sum(t.parameter.numel() for t in (*bits, *observed)), memory
        )
        replay = BlockReplay(self._probe.blocks, self._run_example, memory.folder)
        collector = MomentCollector(
            self._probe, replay, self._inputs.examples, self._is_gptq, memory.moment_bytes, tick
        )
        without_inputs = [
            ([(target, matrix) for matrix in range(target.matrices)], None)
            for target in bits
            if target not in observed
        ]
        for matrices, moments in chain(collector(observed), without_inputs):
            feedback = moments and self._is_gptq and feedback_for(moments.sums, moments.samples)
            for target, matrix in matrices:
                roundings[target].round(matrix, moments, feedback or None)
                tick(target.parameter.numel() / target.matrices)
            del moments, feedback
        if collector.slow_passes:
            self._notes.append(
                f"In {counted(collector.slow_passes, 'round')} the model ran from its start, which "
                "is slower, because its blocks do not each feed only the next."
            )
        return roundings

    def _round_to_size(
        self, sizes: sensitivity.Sizes, room_bytes: int, memory: MemoryBudget
    ) -> dict[Target, Rounding]:
        first = sensitivity.nearest_bits(sizes, room_bytes)
        roundings = self._round(first, memory)
        self._sensitivities = sensitivity.measure(
            {target: roundings[target].packed for target in first},
            self._probe,
            BlockReplay(self._probe.blocks, self._run_example, memory.folder),
            sensitivity.sample_of(self._inputs.examples),
            self._ticker("measuring each tensor's effect", len(first), memory),
        )
        measured = {target: (first[target], self._sensitivities[target]) for target in first}
        chosen = sensitivity.allocate(sizes, measured, room_bytes)
        changed = {target: bits for target, bits in chosen.items() if bits != first[target]}
        return roundings | (self._round(changed, memory) if changed else {})

    def _loss_with(self, results: Mapping[Target, PackedBytes]) -> float | None:
        system.trim_heap()
        self._inputs.progress("measuring the loss", 0)
        try:
            with standing_in(results):
                return self._inputs.held_out_loss()
        except BudgetError as error:
            minimum = format_size(error.minimum_bytes)
            self._notes.append(f"The new loss was not measured, for that needs {minimum}.")
            return None

    def _reported(self, rounding: Rounding) -> TensorReport:
        target, method, note = rounding.target, self._scheme.method, None
        if method.needs_data and rounding.unseen == target.matrices:
            method = Calibration.MSE
            note = "it was never called on the data, or not in a plain product or convolution"
            if not self._has_inputs(target):
                note = "it is a table that is only looked up"
        elif method.needs_data and rounding.unseen:
            note = "some of its experts were never called on the data"
        return TensorReport(
            name=target.name,
            shape=tuple(target.parameter.shape),
            bits=rounding.packed.packing.bits,
            calibration=method.name,
            bytes_before=target.nbytes,
            bytes_after=rounding.packed.nbytes,
            error=rounding.error,
            output_error=rounding.output_error,
            sensitivity=self._sensitivities.get(target),
            note=note,
        )


@contextmanager
def _calibration_mode(model: torch.nn.Module) -> Iterator[None]:
    """Use evaluation mode with no fused attention to hide matmuls, and restore all afterwards."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            evaluating(model),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
