"""`snugfit.load`, which opens a model or a result for the task that it was trained for."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from snugfit.errors import UsageError
from snugfit.models.loading import open_reference
from snugfit.models.model_files import TRUSTS_REMOTE_CODE, Source, is_quantized
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.paths import GENERATION_NAME
from snugfit.tasks.registry import recorded_task

if TYPE_CHECKING:
    from snugfit.tasks.base import Task


def load(
    name_or_path: str | os.PathLike[str],
    *,
    auto_class: Any = None,
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
    best: bool = False,
    base: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Open a model whose weights stay in their files, and are read whenever they are used.

    The weights are frozen, and the model is in evaluation mode. Tensors that had to be made, such
    as a new head, are trainable. The files are never written, and must not change while in use.

    Args:
        name_or_path: A hub name, or the folder of a model (quantized or not), an adapter, a run or
            one of its checkpoints.
        auto_class: Such as `transformers.AutoModelForTokenClassification`. By default it is the
            class that the model was saved from, or a classifier if labels are given.
        dtype: What the model computes in, however its weights are stored.
        revision: A branch, tag or commit on the hub.
        best: For a run, take the checkpoint with the lowest evaluation loss, not the last.
        base: For an adapter, where its base is now. It is checked, if snugfit trained the adapter.
        trust_remote_code: Let code that comes with the model run.
        options: Changes to the configuration, such as `num_labels=3` or `attn_implementation`.

    Example:
        model = peft.get_peft_model(snugfit.load("openai-community/gpt2"), peft.LoraConfig())
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise UsageError(f"load takes a name or a path, not a {type(name_or_path).__name__}.")
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UsageError(f"dtype must be a type such as torch.bfloat16, not {dtype!r}.")
    token = TRUSTS_REMOTE_CODE.set(trust_remote_code is True)
    try:
        moved_to = os.fspath(base) if base else None
        reference = resolve(os.fspath(name_or_path), revision, best=best, base=moved_to)
        return open_as_trained(reference, auto_class, dtype, **options)
    finally:
        TRUSTS_REMOTE_CODE.reset(token)


def open_as_trained(
    reference: ModelReference,
    auto_class: Any = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Any:
    """An adapter's base may have been saved for another task, and with another head."""
    task = recorded_task(reference.manifest.usage) if reference.adapter else None
    if task and "num_labels" not in options:
        auto_class, options = auto_class or task.auto_class(), task.config_changes() | options
    return open_reference(reference, auto_class, dtype, **options)


def code_to_open(
    folder: str, task: "Task", base: Source, is_whole: bool, dtype: str = "float32"
) -> str:
    needs_snugfit = not is_whole and (base.is_gguf or is_quantized(base))
    if (own := task.opener(folder, is_whole)) and not needs_snugfit:
        return own
    if is_whole:
        return f"transformers.{task.model_class}.from_pretrained({folder!r}, dtype={dtype!r})"
    if needs_snugfit or task.peft_caveat():
        return f"snugfit.load({folder!r})"
    opener = task.model_class.replace("Auto", "AutoPeft")
    return f"peft.{opener}.from_pretrained({folder!r}, dtype={dtype!r})"


def how_to_open(
    folder: str, task: "Task", base: Source, is_whole: bool, dtype: str = "float32"
) -> str:
    """The code that opens a result, and what a user must know about it."""
    caveat = "" if is_whole else _caveat(folder, task, base)
    return f"  {code_to_open(folder, task, base, is_whole, dtype)}\n{caveat}".rstrip()


def _caveat(folder: str, task: "Task", base: Source) -> str:
    if base.is_gguf:
        return (
            f"It was trained on {base.name}, and needs that. For llama.cpp and Ollama, use "
            "`snugfit export --format gguf`."
        )
    if is_quantized(base):
        return (
            f"It was trained on the quantized model {base.name}, and needs that. Plain PEFT cannot "
            "open it. For other tools, `snugfit export --format merged` gives the same results, "
            "and `snugfit export --original-base` an adapter for the unquantized model, on which "
            "they differ."
        )
    if task.opener(folder, is_whole=False):
        return ""
    if task.peft_caveat() or not Path(folder, GENERATION_NAME).exists():
        return task.peft_caveat()
    return (
        "PEFT stops only where the base does, so give `generate` this as well:\n"
        f"  generation_config=transformers.GenerationConfig.from_pretrained({folder!r})"
    )
