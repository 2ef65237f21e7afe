"""Opens a Hugging Face model without reading its weights into memory."""

import copy
import json
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from snugfit.checkpoint.save_load import WEIGHTS
from snugfit.errors import SnugfitWarning, UsageError
from snugfit.models.model_files import (
    TRUSTS_REMOTE_CODE,
    Source,
    file_of,
    has_class,
    is_causal,
    is_quantized,
    load_config,
    opening,
    pinned,
    weight_files,
)
from snugfit.models.model_reference import ModelReference
from snugfit.models.quantized_files import packed_weights
from snugfit.models.saving import SOURCE_MARK, save_pretrained
from snugfit.models.stop_tokens import add_stops
from snugfit.paths import ADAPTER_NAME
from snugfit.sizes import MIB, counted, format_size
from snugfit.weights.safetensors_io import open_tensors
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import (
    NEW_MARK,
    StoredWeight,
    Weight,
    absent_weight,
    replace_contents,
)

_NOTABLE_BYTES = MIB
_HEADS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
_IN_A_BACKBONE = re.compile(r"embed|\.\d+\..+\.")


def open_reference(
    reference: ModelReference,
    auto_class: Any = None,
    dtype: torch.dtype = torch.float32,
    *,
    fetch: bool = True,
    trainable: bool = False,
    **options: Any,
) -> Any:
    """`trainable` is for its adapter. Unless `fetch`, the base is not checked."""
    source, checkpoint = reference.whole, reference.checkpoint
    config = load_config(source, **options)
    if auto_class is None and reference.adapter:
        auto_class = _class_for_adapter(reference.adapter, config)
    if auto_class is None and options.keys() & {"num_labels", "id2label"}:
        sees = has_class(config, transformers.AutoModelForImageClassification)
        auto_class = getattr(
            transformers, f"AutoModelFor{'Image' if sees else 'Sequence'}Classification"
        )
    if reference.adapter is None:
        tensors = checkpoint.tensors[WEIGHTS] if checkpoint else None
        model = open_model(source, config, auto_class, dtype, fetch, tensors)
        add_stops(model, reference.manifest.usage)
        return model
    if fetch and reference.manifest.base:
        reference.manifest.base.require(source, reference.name)
    # PEFT is slow to import, and a whole model does not need it.
    from snugfit.models.adapters import with_adapter

    model = open_model(source, config, auto_class, dtype, fetch)
    add_stops(model, reference.manifest.usage)
    return with_adapter(model, reference.adapter, checkpoint, trainable)


def _class_for_adapter(adapter: Source, config: Any) -> Any:
    """The base was seldom saved with the head that its adapter was trained through."""
    with opening(adapter, "adapter"):
        path = file_of(adapter, ADAPTER_NAME, fetch=False)
        head = path and _HEADS.get(json.loads(path.read_bytes()).get("task_type"))
    if not head or has_class(config, transformers.AutoModelForImageClassification):
        return None
    return getattr(transformers, f"AutoModelFor{head}")


def require_whole(model: Any, reference: ModelReference, may_lack_head: bool = False) -> None:
    """Whatever is outside the blocks and the embeddings, such as a pooler, counts as the head."""
    missing = new_parameters(model)
    if may_lack_head:
        missing = [name for name in missing if _IN_A_BACKBONE.search(name)]
    if missing:
        raise UsageError(
            f"{reference.whole.name} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}. Use a checkpoint that has them all."
        )


def require_known_ids(model: Any, highest: int, name: str) -> None:
    if highest and highest >= (words := model.get_input_embeddings().weight.shape[0]):
        raise UsageError(
            f"The tokenizer of {name} gives the id {highest}, but the model knows only "
            f"{words} tokens. Use the tokenizer that the model was trained with."
        )


def open_model(
    source: Source,
    config: Any,
    auto_class: Any,
    dtype: torch.dtype = torch.float32,
    fetch: bool = True,
    tensors: Mapping[str, FileBytes] | None = None,
) -> Any:
    """Unless `fetch`, weights that are not on this machine are absent: they have no numbers.

    Any `tensors` are taken in place of the source's own.
    """
    packed = {}
    if tensors is None:
        paths = weight_files(source, fetch)
        tensors = {name: found for path in paths for name, found in open_tensors(path).items()}
        if is_quantized(source):
            packed = packed_weights(source, tensors, dtype)
    if not tensors and not fetch:
        return without_weights(source, config, auto_class, dtype)
    with opening(source, "weights"):
        stored = {name: StoredWeight(Weight(found, found.dtype)) for name, found in tensors.items()}
        origin = {"state_dict": stored | packed} if tensors else source.options
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            kind = type(_from_config(source, config, auto_class, dtype))
        model, report = kind.from_pretrained(
            None if tensors else source.name,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            # On a GPU it would fetch kernels from the hub, which no trace can see into.
            use_kernels=False,
            **origin,
        )
    # PEFT saves this name with an adapter, and a relative one would depend on the directory.
    found_at = pinned(source)
    model.name_or_path = model.config.name_or_path = found_at.name
    setattr(model, SOURCE_MARK, found_at)
    if tensors and model.can_generate():
        _load_generation_config(model, source)
    made = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    _refuse_misfits(model, source, report["mismatched_keys"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in made and parameter.is_floating_point())
        if name in made:
            setattr(parameter, NEW_MARK, True)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if isinstance(buffer, StoredWeight):
            _set(model, name, buffer.decoded())
    _warn_of_resident_weights(model, source, has_files=bool(tensors))
    model.save_pretrained = partial(save_pretrained, model)
    return model


def read_into_memory(model: torch.nn.Module, room_bytes: float) -> None:
    """As many weights as have room become ordinary ones. An embedding gains least, so is last."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for parameter in sorted(model.parameters(), key=lambda p: id(p) in tables):
        if isinstance(parameter, StoredWeight) and parameter.nbytes <= room_bytes:
            room_bytes -= parameter.nbytes
            replace_contents(parameter, parameter.decoded())


def new_parameters(model: torch.nn.Module) -> list[str]:
    return [name for name, tensor in model.named_parameters() if getattr(tensor, NEW_MARK, False)]


def make_absent(model: torch.nn.Module, stored_type: torch.dtype, title: str) -> None:
    """Put an absent weight in the place of each meta parameter. Ties are kept."""
    absent: dict[torch.Tensor, torch.nn.Parameter] = {}
    for name, meta in list(model.named_parameters(remove_duplicate=False)):
        if meta.is_meta:
            if meta not in absent:
                weight = absent_weight(
                    meta, stored_type if meta.is_floating_point() else meta.dtype, title
                )
                absent[meta] = torch.nn.Parameter(weight, meta.requires_grad)
            _set(model, name, absent[meta])


def _from_config(source: Source, config: Any, auto_class: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(config)
    if auto_class is None:
        usual = transformers.AutoModelForCausalLM if is_causal(config) else transformers.AutoModel
        saved = (getattr(transformers, name, None) for name in config.architectures or ())
        if TRUSTS_REMOTE_CODE.get() and (own := getattr(config, "auto_map", None)):
            names = (
                k for k, v in own.items() if str(v).split(".")[-1] in (config.architectures or ())
            )
            saved = (getattr(transformers, name, None) for name in names)
        auto_class = next(filter(None, saved), usual)
    if hasattr(auto_class, "from_config"):
        named = getattr(config, "auto_map", {}).get(kind := auto_class.__name__)
        if not (named and TRUSTS_REMOTE_CODE.get()):
            return auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
        # `from_config` would take the code from the hub's main branch.
        auto_class = get_class_from_dynamic_module(named, source.name, revision=source.revision)
        auto_class.register_for_auto_class(kind)
        auto_class = add_generation_mixin_to_remote_model(auto_class)
    return auto_class(config).to(dtype)


def without_weights(
    source: Source, config: Any, auto_class: Any, dtype: torch.dtype = torch.float32
) -> Any:
    with opening(source, "configuration"), init_empty_weights(include_buffers=False):
        model = _from_config(source, config, auto_class, dtype)
    model.tie_weights()
    make_absent(model, config.dtype or torch.float32, source.name)
    return model.requires_grad_(False).eval()


def _set(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _load_generation_config(model: Any, source: Source) -> None:
    read = partial(
        transformers.GenerationConfig.from_pretrained,
        source.name,
        revision=source.revision or "main",
    )
    with opening(source, "generation settings"):
        try:
            model.generation_config = read()
        except OSError:
            # Older models keep them in config.json, and their configuration drops them.
            model.generation_config = read("config.json", _from_model_config=True)


def _refuse_misfits(model: Any, source: Source, mismatches: Any) -> None:
    """A head may be replaced by one for other labels. Any other change of shape is a mistake."""
    for name, stored, wanted in mismatches:
        if wanted[0] != model.config.num_labels or wanted[1:] != stored[1:]:
            raise UsageError(
                f"{name} has the shape {tuple(stored)} in the files of {source.name}, but its "
                f"configuration asks for {tuple(wanted)}. Use the configuration that it came with."
            )


def _warn_of_resident_weights(model: Any, source: Source, has_files: bool) -> None:
    held = [
        (name, parameter.nbytes)
        for name, parameter in model.named_parameters()
        if not isinstance(parameter, StoredWeight) and not hasattr(parameter, NEW_MARK)
    ]
    if (nbytes := sum(nbytes for _, nbytes in held)) >= _NOTABLE_BYTES or not has_files:
        reason = "it has no safetensors files"
        if has_files:
            reason = f"transformers rearranges {counted(len(held), 'tensor')}, such as {held[0][0]}"
        warnings.warn(
            f"{format_size(nbytes)} of {source.name} was read into memory, because {reason}. "
            "A step can page it out again, and save_pretrained writes files that need no reading.",
            SnugfitWarning,
            stacklevel=4,
        )
