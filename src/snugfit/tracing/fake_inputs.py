"""Makes the fake tensors that stand for a batch in a trace."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from snugfit import private_torch
from snugfit.errors import UsageError
from snugfit.graph.symbolic_sizes import named
from snugfit.tracing.dynamic_shapes import DynamicShape
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.recorder import Recorder


def fake_inputs(
    inputs: Mapping[str, torch.Tensor],
    varying: DynamicShape | None,
    mode: private_torch.FakeMode,
    recorder: Recorder,
) -> list[torch.Tensor]:
    """A fake of its own for each input, even where two are one tensor."""
    layouts = _symbolic_layouts(varying, mode, recorder) if varying else None
    fakes = {}
    for path, real in inputs.items():
        if real.requires_grad and torch.is_grad_enabled():
            raise GraphBreak(f"{path} needs a gradient", "Detach it")
        if not (real.is_cpu or real.device == recorder.device.place):
            raise UsageError(
                f"{path} is on {real.device}, and the model on {recorder.device.place}. Move it."
            )
        is_plain = type(real) in (torch.Tensor, torch.nn.Parameter) and not real.is_nested
        if real.layout is not torch.strided or real.is_conj() or not is_plain:
            raise GraphBreak(f"{path} is not an ordinary dense tensor", "Use one that is")
        shape, strides = next(layouts) if layouts else (real.shape, real.stride())
        fakes[path] = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
    # The pattern ends with a vector for each count.
    recorder.count_sizes = [shape[0] for shape, _ in layouts or ()]
    for path, fake in fakes.items():
        recorder.add_input(fake, path)
    return list(fakes.values())


def _symbolic_layouts(
    varying: DynamicShape, mode: private_torch.FakeMode, recorder: Recorder
) -> Iterator[tuple[Sequence[Any], Sequence[Any]]]:
    sizes, recorder.sizes = {}, named(varying.sizes)
    for name, traced in varying.sizes.items():
        sizes[name], symbol = private_torch.symbolic_size(mode, name, traced)
        recorder.symbols[symbol] = name
    return varying.pattern.layouts(sizes)
