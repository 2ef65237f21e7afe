"""Exports a result for llama.cpp and Ollama: merged and quantized, or as the adapter alone."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from snugfit import system
from snugfit.errors import UsageError
from snugfit.models import adapters, merging, model_files, stop_tokens
from snugfit.models.export import require_disk, require_memory
from snugfit.models.gguf_format import configuration, rope, vocabulary, writing
from snugfit.models.gguf_format.modelfile import modelfile
from snugfit.models.gguf_format.placements import Placement, placements_of
from snugfit.models.gguf_format.writing import Written
from snugfit.models.model_reference import ModelReference
from snugfit.names import is_part_of
from snugfit.weights.safetensors_io import Computed, in_pieces
from snugfit.weights.scratch import ScratchFile, scratch_folder
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import StoredWeight, Weight, packed_of

MODEL_NAME, ADAPTER_NAME, MODELFILE_NAME = "model.gguf", "adapter.gguf", "Modelfile"

_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?(?!lm_head)")


def export(
    reference: ModelReference,
    open_model: Callable[[ModelReference], Any],
    folder: Path,
    quantization: str | None,
    budget_bytes: int | None,
) -> int:
    """Fills an empty folder, and returns the file's size. With no `quantization`, it has only the
    adapter.
    """
    config, title = model_files.load_config(reference.whole), reference.name
    if quantization is None and reference.adapter is None:
        raise UsageError(f"{title} has no adapter. Leave out --adapter-only.")
    architecture = configuration.architecture_for(config, title)
    metadata, divisors = configuration.metadata_for(config, title)
    tokenizer = model_files.load_tokenizer(reference.tokenizer)
    stops = stop_tokens.token_ids(reference.manifest.usage.get("stops"))
    stops = [*dict.fromkeys([*stops, *sorted(stop_tokens.stops_of(reference.whole, config))])]
    model = open_model(reference)
    if model.get_output_embeddings() is None or not model.can_generate():
        raise UsageError(f"{title} does not write text, as a GGUF model must. Use --format merged.")
    size = len(model.get_input_embeddings().weight)
    metadata |= vocabulary.metadata_for(tokenizer, size, stops, architecture.name, title)
    sources = [f"FROM ./{MODEL_NAME}"] if quantization else _adapter_sources(reference)
    text = modelfile(sources, tokenizer, stops, metadata["tokenizer.ggml.add_bos_token"])
    del tokenizer
    system.trim_heap()
    place = partial(placements_of, architecture, config.get_text_config())
    if quantization:
        tensors, most_bytes = _merged(model, place, quantization, reference)
        tensors += [] if divisors is None else [writing.whole(rope.DIVISORS, divisors)]
        kind = gguf.LlamaFileType["ALL_F32" if quantization == "F32" else f"MOSTLY_{quantization}"]
        metadata |= {"general.file_type": int(kind)}
        metadata |= {"general.quantization_version": gguf.GGML_QUANT_VERSION}
    else:
        tensors, most_bytes = [*_adapter(model, place)], 0
        metadata = {
            key: value for key, value in metadata.items() if re.search("template|_id$", key)
        }
        # With no alpha, llama.cpp adds the product of the factors as it is.
        metadata |= {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.0}
    require_memory(most_bytes, budget_bytes)
    require_disk(folder, nbytes := sum(tensor.nbytes for tensor in tensors), "The export needs")
    path = folder / (MODEL_NAME if quantization else ADAPTER_NAME)
    writing.write_file(path, architecture.name, metadata, tensors)
    (folder / MODELFILE_NAME).write_text(text, encoding="utf-8")
    return nbytes


def _adapter_sources(reference: ModelReference) -> list[str]:
    paths = model_files.gguf_files(reference.whole)
    base = paths[0].absolute() if paths else Path("./base.gguf")
    return [f'FROM "{base}"', f"ADAPTER ./{ADAPTER_NAME}"]


def _text_name(name: str) -> str:
    return _TEXT_MODEL.sub("model.", name).removeprefix("language_model.")


def _merged(
    model: Any, place: Callable[..., Any], quantization: str, reference: ModelReference
) -> tuple[list[Written], int]:
    """Also returns the most memory that one tensor needs."""
    model, changed, most_bytes = merging.merged(model) if reference.adapter else (model, {}, 0)
    base = header.tensors if (header := model_files.gguf_header(reference.whole)) else {}
    towers, given = adapters.towers_of(model), model.state_dict(keep_vars=True)
    tied = {n for n, o in model.all_tied_weights_keys.items() if given.get(n) is given.get(o)}
    tied = {n for n in tied if not changed.keys() & {n, model.all_tied_weights_keys[n]}}
    names = {_text_name(n): n for n in given if n not in tied and not is_part_of(n, towers)}
    found = place({own: tuple(given[name].shape) for own, name in names.items()})
    if lost := names.keys() - found.keys():
        raise UsageError(f"GGUF has no place for the tensor {min(lost)}. Use --format merged.")
    block_count, tensors = model.config.get_text_config().num_hidden_layers, []
    for own, places in found.items():
        tensor = given[name := names[own]]
        source = partial(_in_a_file, changed.get(name, tensor))
        for one in places:
            kind = writing.kind_for(one, quantization, block_count, "lm_head.weight" in found)
            is_alike = one.name in base and base[one.name].kind is kind
            if is_alike and name not in changed:
                tensors.append(writing.copied(one.name, base[one.name]))
                continue
            tensors.append(writing.placed(one, source, kind, is_alike))
            if one.is_turned or not tensor.is_contiguous():
                # A matrix that is stored the other way round is read whole, and then turned.
                most_bytes = max(most_bytes, 2 * one.as_matrices(tensor)[0].nbytes)
    return tensors, most_bytes


def _in_a_file(tensor: torch.Tensor | Computed) -> torch.Tensor:
    """The file's rows may be in any order, and these can only be made from first to last."""
    if not isinstance(tensor, Computed):
        if not packed_of(tensor):
            return tensor
        tensor = Computed(tensor, partial(in_pieces, tensor))
    count, done = tensor.like.numel(), 0
    filed = FileBytes(ScratchFile(scratch_folder(None), 4 * count), 0, torch.float32, (count,))
    for piece in tensor.pieces():
        filed[done : done + piece.numel()].write(piece.detach().float().contiguous())
        done += piece.numel()
    return StoredWeight(Weight(replace(filed, shape=tuple(tensor.like.shape)), filed.dtype))


def _adapter(
    adapted: Any, place: Callable[..., Mapping[str, list[Placement]]]
) -> Iterator[Written]:
    base = adapted.get_base_model()
    towers = adapters.towers_of(base)
    layers = [
        (p, m)
        for p, m in base.named_modules()
        if isinstance(m, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    if adapted.active_peft_config.is_prompt_learning:
        raise UsageError("This adapter is a learned prompt, which llama.cpp cannot load.")
    # llama.cpp has no tensor for a tied head, and would silently leave the other's adapter out.
    is_tied = base.config.get_text_config().tie_word_embeddings
    unadapted = {"model.per_layer_model_projection.weight", is_tied and "lm_head.weight"}
    for path, layer in layers:
        if is_part_of(path, towers):
            continue
        attribute = getattr(layer, "parameter_name", "weight")
        name = _text_name(f"{path.replace('.base_layer', '')}.{attribute}")
        factors = None if name in unadapted else merging.factors_of(layer)
        shape = factors and tuple(getattr(layer.get_base_layer(), attribute).shape)
        if not (factors and (places := place({name: shape}).get(name))):
            raise UsageError(
                f"llama.cpp cannot load what the adapter has for {path}. Leave out --adapter-only."
            )
        for one in places:
            left, right = (factors[1].mT, factors[0].mT) if one.is_turned else factors
            left = left if one.rows is None else left[..., one.rows, :]
            if one.runs is not None:
                right = right.unflatten(-1, (-1, one.period))[..., one.runs, :].flatten(-2)
            yield writing.whole(f"{one.name}.lora_a", right)
            yield writing.whole(f"{one.name}.lora_b", left)
