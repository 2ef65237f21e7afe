"""What `snugfit quantize` and `train --quantize` share: from opening a model to writing it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data.batches import Batch, Dataset
from snugfit.device_and_budget import Resources, refusing
from snugfit.errors import UsageError
from snugfit.models import export, loading, quantized_files, saving
from snugfit.models.export import TokenizerFiles
from snugfit.models.manifests import Manifest
from snugfit.models.model_files import Source
from snugfit.models.model_reference import ModelReference
from snugfit.models.quantize import quantize_on
from snugfit.quantization.pipeline import Progress, choose_targets
from snugfit.quantization.report import QuantizationReport
from snugfit.quantization.scheme import Scheme
from snugfit.sizes import counted
from snugfit.tasks.load import open_as_trained

# A layer's moments need several samples for each of its inputs.
_TOKENS_FOR_EACH_INPUT, _FEWEST_TOKENS = 8, 8192
_NEEDS = "The quantized model needs at least"


def open_whole(reference: ModelReference) -> Any:
    model = open_as_trained(reference)
    if missing := loading.new_parameters(model):
        raise UsageError(
            f"{reference.name} lacks {counted(len(missing), 'weight')}, such as {missing[0]}. "
            "Use a model that has them all."
        )
    return model


def quantize_within(
    resources: Resources,
    flag: str,
    model: Any,
    scheme: Scheme,
    batches: list[Batch],
    held_out: list[Batch],
    progress: Progress,
) -> QuantizationReport:
    """`flag` is the one that sets the budget."""
    with refusing(resources, "--max-length", flag=flag) as check_loading:

        def checked(what: str, share: float) -> None:
            # Once any work has been done, quantizing has found its own room.
            if share:
                check_loading()
            progress(what, share)

        return quantize_on(
            model,
            scheme,
            batches,
            held_out,
            budget=resources.budget,
            scratch=resources.scratch,
            progress=checked,
        )


def calibration_tokens(model: Any, scheme: Scheme) -> int:
    widest = max(target.columns for target in choose_targets(model, scheme)[0])
    return max(_TOKENS_FOR_EACH_INPUT * widest, _FEWEST_TOKENS)


def spread(examples: Dataset, rows: Sequence[int], tokens: int) -> list[int]:
    """Evenly spaced rows that have about this many tokens in all."""
    if not rows:
        return []
    return evenly(rows, max(round(tokens / examples.lengths()[list(rows)].mean()), 1))


def evenly(rows: Sequence[int], count: int) -> list[int]:
    return [rows[i] for i in np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=int)]


def write_model(
    folder: Path,
    model: Any,
    files: TokenizerFiles,
    manifest: Manifest,
    origin: Source | None,
    **more: Any,
) -> None:
    tensors = saving.as_saved(model, model.state_dict(keep_vars=True))
    export.require_disk(folder, more["report"]["bytes_after"], _NEEDS)
    quantized_files.write_quantized(folder, tensors, origin, **more)
    export.write_result(folder, model, files, manifest, None)


def require_disk(folder: Path, model: Any, scheme: Scheme) -> None:
    """Checks the free space before the work. With --size the weights' bits are not known yet."""
    targets = [] if scheme.size_bytes else choose_targets(model, scheme)[0]
    nbytes = sum(scheme.packed_bytes(t, scheme.bits_of(t)) for t in targets)
    export.require_disk(folder, nbytes, _NEEDS)
