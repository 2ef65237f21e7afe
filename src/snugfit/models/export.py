"""Writes a result that plain transformers and PEFT open: an adapter or a whole model."""

import copy
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch

from snugfit import system
from snugfit.errors import BudgetError, StorageError, UsageError
from snugfit.models import embedder, merging, model_files, quantized_files, saving, stop_tokens
from snugfit.models.adapters import WEIGHTS_NAME as ADAPTER_WEIGHTS_NAME
from snugfit.models.manifests import BaseFingerprint, Manifest, write_manifest
from snugfit.models.model_files import Source
from snugfit.models.model_reference import ModelReference
from snugfit.paths import ADAPTER_NAME, GENERATION_NAME
from snugfit.sizes import MIB, format_size, round_up
from snugfit.weights.safetensors_io import Computed, in_pieces, write_tensors
from snugfit.weights.stored_weight import NEW_MARK, StoredWeight, packed_of

TokenizerFiles = Mapping[Path, bytes]
"""The files are kept compressed, for a tokenizer takes many times the memory of its files."""

_MARGIN_BYTES = 24 * MIB
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")


def pack_tokenizer(tokenizer: Any, source: Source) -> TokenizerFiles:
    try:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            # transformers does not write it, and converters to other formats read it.
            if original := model_files.file_of(source, "tokenizer.model", fetch=False):
                shutil.copyfile(original, Path(folder, original.name))
            paths = filter(Path.is_file, Path(folder).rglob("*"))
            return {path.relative_to(folder): zlib.compress(path.read_bytes(), 1) for path in paths}
    except Exception as error:
        # The tokenizers library reports a full disk with a bare Exception.
        raise StorageError(
            f"Cannot write the tokenizer to the temporary folder: {error}. "
            "Make room, or set TMPDIR."
        ) from error


def pack_processor(source: Source) -> TokenizerFiles:
    """The processor's files, which say how to prepare images or sound, if the model has any."""
    with model_files.opening(source, "processor"):
        paths = (model_files.file_of(source, name, fetch=True) for name in _PROCESSORS)
        return {Path(path.name): zlib.compress(path.read_bytes(), 1) for path in paths if path}


def packed(files: Mapping[str, bytes]) -> TokenizerFiles:
    return {Path(name): zlib.compress(contents, 1) for name, contents in files.items()}


def pack_preprocessor(processor: Any) -> TokenizerFiles:
    """An image processor or a feature extractor. Unlike an old model's file, it names its class."""
    return {Path(_PROCESSORS[0]): zlib.compress(processor.to_json_string().encode(), 1)}


def write_result(
    folder: Path,
    model: Any,
    tokenizer_files: TokenizerFiles,
    manifest: Manifest,
    tensors: Mapping[str, torch.Tensor | Computed] | None,
) -> None:
    """Fills an empty folder. With no `tensors` it is a template, which lacks only the weights."""
    is_adapter = isinstance(model, peft.PeftModel)
    if tensors is not None:
        file_name = ADAPTER_WEIGHTS_NAME if is_adapter else saving.WEIGHTS_NAME
        write_tensors(folder / file_name, tensors)
    if stop_tokens.add_stops(model, manifest.usage) and is_adapter:
        model.generation_config.to_json_file(folder / GENERATION_NAME)
    if is_adapter:
        assert manifest.base is not None
        config = copy.copy(model.active_peft_config)
        # Even a quantized one, which PEFT refuses: on any other, its results would be wrong.
        config.base_model_name_or_path, config.revision = manifest.base.name, manifest.base.revision
        config.inference_mode = True
        if model.can_generate() and model_files.is_causal(model.config):
            config.task_type = config.task_type or "CAUSAL_LM"
        for name, value in vars(config).items():
            if isinstance(value, set):
                setattr(config, name, sorted(value))
        config.save_pretrained(folder)
    else:
        saving.save_configuration(model, folder)
    for path, contents in tokenizer_files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(zlib.decompress(contents))
    write_manifest(folder, manifest if is_adapter else replace(manifest, base=None))


def names_base(folder: Path, base: BaseFingerprint) -> bool:
    """Whether the whole result in the folder sends plain PEFT to that base."""
    config = json.loads((folder / ADAPTER_NAME).read_bytes())
    return Source(config["base_model_name_or_path"], config.get("revision")) == base.source


def result_tensors(model: Any) -> Mapping[str, torch.Tensor]:
    """The tensors to save, under the names that PEFT or transformers expects."""
    if not isinstance(model, peft.PeftModel):
        return saving.as_saved(model, model.state_dict(keep_vars=True))
    # Left to itself, PEFT would ask the hub whether the vocabulary has changed.
    with_embeddings = any(getattr(p, NEW_MARK, None) is False for p in model.parameters())
    found: dict[str, torch.Tensor] = peft.get_peft_model_state_dict(
        model, save_embedding_layers=with_embeddings
    )
    return found


def original_base(reference: ModelReference) -> Source:
    """The model that an adapter's quantized base was made from."""
    model_files.load_config(reference.whole)
    if reference.adapter is None:
        raise UsageError(f"{reference.name} has no adapter. Leave out --original-base.")
    model_files.weight_files(reference.whole, fetch=True)
    if not model_files.is_quantized(reference.whole):
        raise UsageError(
            f"The base of {reference.name} is not quantized, so it is the original. Leave out "
            "--original-base."
        )
    if (origin := quantized_files.origin_of(reference.whole)) is None:
        raise UsageError(
            f"{reference.whole.name} does not say which model it was made from. Use --format "
            "merged in place of --original-base."
        )
    if Path(origin.name).is_absolute() and not Path(origin.name).exists():
        raise UsageError(
            f"The original base of {reference.name}, {origin.name}, is no longer there. Put it "
            "back, or use --format merged in place of --original-base."
        )
    return origin


def export(
    reference: ModelReference,
    open_model: Callable[[ModelReference], Any],
    folder: Path,
    merge: bool,
    dtype: torch.dtype,
    budget_bytes: int | None,
    for_base: Source | None = None,
) -> int:
    """Fills an empty folder, and returns the bytes of the weights.

    An adapter names the base that it was trained on, unless it is to be `for_base`.
    """
    # It says what is wrong with a name that stands for nothing.
    model_files.load_config(reference.whole)
    if not merge and reference.adapter is None:
        raise UsageError(f"{reference.name} has no adapter. Use --format merged.")
    source = reference.tokenizer
    tokenizer_files = dict(pack_processor(source))
    if model_files.has_tokenizer(source) or not tokenizer_files:
        tokenizer_files |= pack_tokenizer(model_files.load_tokenizer(source), source)
    tokenizer_files |= packed(embedder.files_of(source))
    system.trim_heap()
    model, manifest, most_bytes = (
        open_model(reference),
        replace(reference.manifest, last_step=None),
        0,
    )
    tensors: dict[str, torch.Tensor | Computed]
    if merge and reference.adapter:
        model, replacements, most_bytes = merging.merged(model)
        tensors = _untied(model, replacements)
    else:
        tensors = dict(result_tensors(model))
    if merge:
        model.config.dtype = dtype
    else:
        base = BaseFingerprint.of(model_files.pinned(for_base or reference.whole))
        manifest = replace(manifest, base=base)
    tensors = {name: _converted(name, tensor, dtype) for name, tensor in tensors.items()}
    nbytes = sum((t.like if isinstance(t, Computed) else t).nbytes for t in tensors.values())
    # A matrix that is stored as its transpose is unpacked whole, and then turned.
    stored = (p for p in model.parameters() if merge and isinstance(p, StoredWeight))
    turned = (p if packed_of(p) or p.dim() < 3 else p[0] for p in stored if not p.is_contiguous())
    require_memory(max([most_bytes, *(2 * p.nbytes for p in turned)]), budget_bytes)
    require_disk(folder, nbytes, "The export needs")
    write_result(folder, model, tokenizer_files, manifest, tensors)
    return nbytes


def require_disk(folder: Path, nbytes: int, who_needs: str) -> None:
    if (free_bytes := shutil.disk_usage(folder).free) < nbytes:
        raise UsageError(
            f"{who_needs} {format_size(nbytes)}, but its disk has only "
            f"{format_size(free_bytes)} free. Make room, or choose another --out."
        )


def _untied(model: Any, replacements: Mapping[str, Computed]) -> dict[str, torch.Tensor | Computed]:
    """An adapter on one of two tied weights makes them differ."""
    tensors = model.state_dict(keep_vars=True)
    for target, origin in list(model.all_tied_weights_keys.items()):
        if replacements.keys() & {target, origin} or tensors.get(target) is not tensors.get(origin):
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
            model.all_tied_weights_keys = {}
    names = saving.saved_names(model, tensors)
    return {saved: replacements.get(name, tensors[name]) for saved, name in names.items()}


def _converted(
    name: str, tensor: torch.Tensor | Computed, dtype: torch.dtype
) -> torch.Tensor | Computed:
    given = tensor if isinstance(tensor, Computed) else Computed(tensor, partial(in_pieces, tensor))
    if not given.like.is_floating_point():
        return tensor

    def pieces() -> Iterator[torch.Tensor]:
        for piece in given.pieces():
            narrow = piece.to(dtype)
            if dtype is torch.float16 and narrow.isinf().sum() > piece.isinf().sum():
                raise UsageError(f"{name} has numbers too large for float16. Use --dtype bfloat16.")
            yield narrow

    return Computed(torch.empty_like(given.like, dtype=dtype, device="meta"), pieces)


def require_memory(coming_bytes: int, budget_bytes: int | None) -> None:
    needed_bytes = max(system.high_water_bytes(), system.resident_bytes() + coming_bytes)
    if budget_bytes is not None and needed_bytes + _MARGIN_BYTES // 2 > budget_bytes:
        minimum = round_up(needed_bytes + _MARGIN_BYTES, MIB)
        raise BudgetError(
            f"A budget of {format_size(budget_bytes)} is too small: this export needs at least "
            f"{format_size(minimum)}.",
            minimum,
            f"Try --budget {minimum // MIB}MiB.",
        )
