"""`snugfit export`: writes a result for PEFT, for transformers, or for llama.cpp and Ollama."""

from dataclasses import replace
from pathlib import Path

import torch

from snugfit import system
from snugfit.device_and_budget import Say
from snugfit.models import export as exporting
from snugfit.models import model_files
from snugfit.models.gguf_format import export as gguf_export
from snugfit.models.model_reference import ModelReference
from snugfit.sizes import format_size
from snugfit.tasks.load import how_to_open, open_as_trained
from snugfit.tasks.registry import task_of
from snugfit.training.run_folder import holding


def export(
    reference: ModelReference,
    out: Path,
    say: Say,
    *,
    kind: str | None = None,
    dtype: str = "float32",
    for_original_base: bool = False,
    budget_bytes: int | None = None,
) -> None:
    """`kind` is "peft" or "merged". By default it is what was trained."""
    merge = kind == "merged" or (kind is None and reference.adapter is None)
    original = exporting.original_base(reference) if for_original_base else None
    task = task_of(model_files.load_config(reference.whole), reference.manifest.usage)
    if merge and reference.adapter:
        usage = {**reference.manifest.usage, **task.usage_once_merged(reference.whole)}
        reference = replace(reference, manifest=replace(reference.manifest, usage=usage))
    with holding(out, resumable=False) as folder:
        nbytes = folder.publish(
            lambda to: exporting.export(
                reference, open_as_trained, to, merge, getattr(torch, dtype), budget_bytes, original
            )
        )
    step = "" if reference.manifest.step is None else f" of step {reference.manifest.step:,}"
    opener = how_to_open(str(out), task, original or reference.whole, merge, dtype)
    say(
        f"Wrote the {'model' if merge else 'adapter'}{step} to {out}: {format_size(nbytes)} in "
        f"{dtype}. Open it with\n{opener}"
    )
    if original:
        say(f"It is for {original.name}, on which its results differ from those of training.")
    elif kind is None and not merge:
        say("For a whole model, which opens without PEFT or the base, add --format merged.")


def export_gguf(
    reference: ModelReference,
    out: Path,
    say: Say,
    *,
    quantization: str | None,
    budget_bytes: int | None = None,
) -> None:
    """With no `quantization`, it writes the adapter alone."""
    with holding(out, resumable=False) as folder:
        nbytes = folder.publish(
            lambda to: gguf_export.export(
                reference, open_as_trained, to, quantization, budget_bytes
            )
        )
    path = out / (gguf_export.MODEL_NAME if quantization else gguf_export.ADAPTER_NAME)
    quoted = system.quoted(str(path))
    arguments = f"-m {quoted}" if quantization else f"-m BASE.gguf --lora {quoted}"
    say(
        f"Wrote the {'model' if quantization else 'adapter'} to {path}: {format_size(nbytes)} in "
        f"{quantization or 'F32'}. Run it with\n  llama-cli {arguments}\n"
        "or give it to Ollama with\n"
        f"  ollama create NAME -f {system.quoted(str(out / gguf_export.MODELFILE_NAME))}"
    )
    if not (quantization or reference.whole.is_gguf):
        say(f"For Ollama, first put {reference.whole.name} there as base.gguf.")
