"""Saves a Hugging Face model whose weights are stored or paged, without holding them."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from snugfit.checkpoint import atomic_files
from snugfit.errors import SnugfitWarning, UsageError
from snugfit.models.model_files import Source
from snugfit.models.quantized_files import origin_of, write_quantized
from snugfit.paths import GENERATION_NAME, QUANTIZATION_NAME, QUANTIZED_WEIGHTS_NAME
from snugfit.weights.safetensors_io import write_tensors
from snugfit.weights.storage import FileBytes, WeightsFile, plain_bytes
from snugfit.weights.stored_weight import StoredWeight, packed_of

WEIGHTS_NAME = "model.safetensors"
SOURCE_MARK = "_snugfit_source"
"""The attribute of a loaded model that has its source, with the hub's commit."""


def save_pretrained(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """Replaces the model's own method, which holds all of a file's weights in memory at once."""
    folder = Path(save_directory)
    tensors = model.state_dict(keep_vars=True)
    _refuse_own_files(tensors, folder)
    options = {k: v for k, v in options.items() if v is not None and k != "safe_serialization"}
    is_packed = any(map(packed_of, tensors.values()))
    _refuse_mixing(folder, is_packed)
    if options and is_packed:
        raise UsageError(f"A quantized model is saved with no options. Leave out {min(options)}.")
    if options:
        warnings.warn(
            f"With {', '.join(options)}, save_pretrained reads the whole model into memory.",
            SnugfitWarning,
            stacklevel=2,
        )
        given = options.pop("state_dict", tensors)
        plain = {t: t.decoded() if isinstance(t, StoredWeight) else t for t in set(given.values())}
        whole = {name: plain[tensor].detach() for name, tensor in given.items()}
        type(model).save_pretrained(model, folder, state_dict=whole, **options)
        return
    folder.mkdir(parents=True, exist_ok=True)
    if is_packed:
        write_quantized(folder, as_saved(model, tensors), _origin(model))
    else:
        with atomic_files.replacing(folder / WEIGHTS_NAME) as partial:
            write_tensors(partial, as_saved(model, tensors))
    model.config.dtype = model.dtype
    save_configuration(model, folder)


def save_configuration(model: Any, folder: Path) -> None:
    if model.can_generate():
        # GenerationConfig.save_pretrained refuses settings that many published models have.
        model.generation_config.to_json_file(folder / GENERATION_NAME)
    model.config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


def _origin(model: Any) -> Source | None:
    if not (name := model.name_or_path):
        return None
    source = getattr(model, SOURCE_MARK, None)
    if source is None or source.name != name:
        source = Source(str(Path(name).resolve()) if Path(name).is_dir() else name)
    return origin_of(source) if Path(name, QUANTIZATION_NAME).exists() else source


def _refuse_mixing(folder: Path, is_packed: bool) -> None:
    others = folder.glob("model*.safetensors" if is_packed else QUANTIZED_WEIGHTS_NAME)
    if other := next(others, None):
        raise UsageError(f"{folder} holds another model's {other.name}. Save this one elsewhere.")


def _refuse_own_files(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    for tensor in tensors.values():
        stored = plain_bytes(tensor.weight.stored) if isinstance(tensor, StoredWeight) else None
        files = {part.file for part in stored.stretches()} if isinstance(stored, FileBytes) else ()
        titles = (file.title for file in files if isinstance(file, WeightsFile))
        if any(Path(title).parent.resolve() == folder.resolve() for title in titles):
            raise UsageError(f"The model reads its weights from {folder}. Save it somewhere else.")


def as_saved(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {saved: tensors[name] for saved, name in saved_names(model, tensors).items()}


def saved_names(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """Map saved names to the model's. Tied weights are saved once.

    The original checkpoint's names are used, unless converting back to them would copy a tensor.
    """
    tied = model.all_tied_weights_keys
    tensors = {n: t for n, t in tensors.items() if n not in tied or t is not tensors.get(tied[n])}
    metas = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    names = {id(meta): name for name, meta in metas.items()}
    reverted = revert_weight_conversion(model, dict(metas))
    if all(id(meta) in names for meta in reverted.values()):
        return {saved: names[id(meta)] for saved, meta in reverted.items()}
    return {name: name for name in tensors}
