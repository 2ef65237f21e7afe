"""Runs a model from one of its blocks on, without knowing how its blocks are joined.

The model's own forward pass runs each time, so masks and positions are made as usual. But every
block that an example has been through returns the latest output of its list without running. The
result is right wherever each block feeds only the next, which the caller checks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snugfit.blocks import ModelBlock
from snugfit.errors import CaptureError
from snugfit.quantization.calibration_examples import CalibrationExample
from snugfit.tracing.pytree import Structure, flatten, unflatten
from snugfit.weights.scratch import ScratchFile
from snugfit.weights.storage import FileBytes, PlainBytes, read_as


class Stop(BaseException):
    """Ends a run early. It is not an `Exception`, so that the model's code cannot catch it."""


class BlockReplay:
    """Block outputs are kept in a scratch file in `folder`, or in memory if that is None."""

    def __init__(
        self,
        blocks: Sequence[ModelBlock],
        run: Callable[[CalibrationExample], Any],
        folder: Path | None,
    ) -> None:
        self._blocks, self._run = blocks, run
        self._file = folder and ScratchFile(folder, 1)
        self._end_bytes = 0
        # Maps an example and a list of blocks to the number and output of the last block run.
        self._outputs: dict[tuple[int, int], tuple[int, Structure, list[PlainBytes]]] = {}

    def run(
        self,
        example: CalibrationExample,
        until: ModelBlock | None,
        skip: bool,
        advance: bool = False,
    ) -> Any:
        """Return the model's output, or None if the run ended after `until` or by `Stop`.

        With `advance`, later runs that `skip` leave out the blocks that this run has been through.
        """
        loaded: dict[int, Any] = {}

        def forward(number: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            block = self._blocks[number]
            key = (id(example), id(block.container))
            if skip and key in self._outputs and self._outputs[key][0] >= number:
                if key[1] not in loaded:
                    loaded[key[1]] = self._load(key)
                return loaded[key[1]]
            loaded.clear()
            output = original(*args, **kwargs)
            if advance:
                self._save(key, number, output)
            if block is until:
                raise Stop
            return output

        with self._forwards_replaced(forward), suppress(Stop):
            return self._run(example)
        return None

    @contextmanager
    def _forwards_replaced(self, forward: Callable[..., Any]) -> Iterator[None]:
        modules = [block.module for block in self._blocks]
        own = [vars(module).get("forward") for module in modules]
        try:
            for number, module in enumerate(modules):
                vars(module)["forward"] = partial(forward, number, module.forward)
            yield
        finally:
            for module, former in zip(modules, own, strict=True):
                vars(module).pop("forward", None)
                if former is not None:
                    vars(module)["forward"] = former

    def _save(self, key: tuple[int, int], number: int, output: Any) -> None:
        try:
            tensors, structure = flatten(output, "output")
        except CaptureError:
            # The output holds an object that cannot be stored, so the block will be run again.
            return
        former = self._outputs[key][2] if key in self._outputs else []
        kept = [
            self._keep(tensor, former[place] if place < len(former) else None)
            for place, tensor in enumerate(tensors.values())
        ]
        self._outputs[key] = number, structure, kept

    def _keep(self, tensor: torch.Tensor, former: PlainBytes | None) -> PlainBytes:
        if not self._file:
            return tensor.clone(memory_format=torch.contiguous_format)
        if isinstance(former, FileBytes) and former.nbytes >= tensor.nbytes:
            offset_bytes = former.offset_bytes
        else:
            offset_bytes = self._end_bytes
            self._end_bytes += tensor.nbytes
        place = FileBytes(self._file, offset_bytes, tensor.dtype, tuple(tensor.shape))
        place.write(tensor.contiguous())
        return place

    def _load(self, key: tuple[int, int]) -> Any:
        """Return a copy, because the model may change the output in place."""
        _, structure, kept = self._outputs[key]
        return unflatten(structure, [read_as(stored, stored.dtype) for stored in kept])
