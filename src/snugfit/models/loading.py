"""Opens a Hugging Face model without reading its weights into memory."""

import copy
import json
import re
import warnings
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from snugfit import native
from snugfit.blocks import is_in_backbone
from snugfit.checkpoint.save_load import WEIGHTS
from snugfit.errors import SnugfitWarning, UsageError
from snugfit.models import experts, linear_attention, prequantized
from snugfit.models.gguf_format import reading
from snugfit.models.model_files import (
    PICKLE_NAME,
    TRUSTS_REMOTE_CODE,
    Source,
    file_of,
    gguf_header,
    has_class,
    is_causal,
    is_quantized,
    load_config,
    opening,
    pinned,
    quantization_of,
    weight_files,
)
from snugfit.models.model_reference import ModelReference
from snugfit.models.quantized_files import packed_weights
from snugfit.models.saving import SOURCE_MARK, save_pretrained
from snugfit.models.stop_tokens import add_stops
from snugfit.paths import ADAPTER_NAME
from snugfit.sizes import MIB, counted, format_size
from snugfit.weights.pickled_files import open_pickled
from snugfit.weights.rearranging import Rearranging
from snugfit.weights.safetensors_io import open_tensors
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import (
    NEW_MARK,
    StoredWeight,
    make_absent,
    replace_contents,
    set_tensor,
)

_NOTABLE_BYTES = MIB
_QUANTIZING = re.compile("scale|zero|quant|absmax|qweight|packed|g_idx|SCB")
_CAUSAL = transformers.AutoModelForCausalLM
# A bare encoder's pooler is never used, and wav2vec2's mark for masked sound only in training.
_SELDOM_SAVED = re.compile(r"^(base_model\.model\.)?pooler\.|masked_spec_embed$")
_HEADS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}


def open_reference(
    reference: ModelReference,
    auto_class: Any = None,
    dtype: torch.dtype = torch.float32,
    *,
    fetch: bool = True,
    trainable: bool = False,
    **options: Any,
) -> Any:
    """`trainable` applies to the adapter. Unless `fetch`, the adapter's base is not verified."""
    source, checkpoint = reference.whole, reference.checkpoint
    config = load_config(source, **options)
    if auto_class is None and reference.adapter:
        auto_class = _class_for_adapter(reference.adapter, config)
    is_multimodal = config.get_text_config() is not config and is_causal(config)
    if reference.adapter and is_multimodal and auto_class in (None, _CAUSAL):
        auto_class = _CAUSAL if _adapts_text_model(reference, config) else None
    if auto_class is None and options.keys() & {"num_labels", "id2label"}:
        takes_images = has_class(config, transformers.AutoModelForImageClassification)
        inputs = "Image" if takes_images else "Sequence"
        auto_class = getattr(transformers, f"AutoModelFor{inputs}Classification")
    if reference.adapter and fetch and reference.manifest.base:
        reference.manifest.base.require(source, reference.name)
    tensors = checkpoint.tensors[WEIGHTS] if checkpoint and not reference.adapter else None
    model = open_model(source, config, auto_class, dtype, fetch, tensors)
    add_stops(model, reference.manifest.usage)
    if reference.adapter is None:
        return model
    # This import is here because PEFT is slow to import, and a whole model does not need it.
    from snugfit.models.adapters import with_adapter

    return with_adapter(model, reference.adapter, checkpoint, trainable)


def _class_for_adapter(adapter: Source, config: Any) -> Any:
    """Find the class from the adapter's task type, since its base seldom has the same head."""
    with opening(adapter, "adapter"):
        path = file_of(adapter, ADAPTER_NAME, fetch=False)
        head = path and _HEADS.get(json.loads(path.read_bytes()).get("task_type"))
    if not head or has_class(config, transformers.AutoModelForImageClassification):
        return None
    return getattr(transformers, f"AutoModelFor{head}")


def _adapts_text_model(reference: ModelReference, config: Any) -> bool:
    """A multimodal model's layers have other names when its text model is opened alone."""
    # This import is here because PEFT is slow to import, and a whole model does not need it.
    from snugfit.models.adapters import adapted_names

    with opening(reference.whole, "configuration"), torch.device("meta"):
        text_model = _from_config(reference.whole, config, _CAUSAL, torch.float32)
    names = text_model.state_dict()
    layers = tuple(f"{name.rpartition('.')[0]}." for name in names)
    return all(name.startswith(layers) for name in adapted_names(reference))


def require_whole(model: Any, reference: ModelReference, may_lack_head: bool = False) -> None:
    """Refuse a model with missing weights. The head is all outside the blocks and embeddings."""
    missing = [name for name in new_parameters(model) if not _SELDOM_SAVED.search(name)]
    if may_lack_head:
        missing = [name for name in missing if is_in_backbone(name)]
    if missing:
        raise UsageError(
            f"{reference.whole.name} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}. Use a checkpoint that has them all."
        )


def require_known_ids(model: Any, highest: int, name: str) -> None:
    if highest and highest >= (vocab_size := model.get_input_embeddings().weight.shape[0]):
        raise UsageError(
            f"The tokenizer of {name} gives the id {highest}, but the model knows only "
            f"{vocab_size} tokens. Use the tokenizer that the model was trained with."
        )


def open_model(
    source: Source,
    config: Any,
    auto_class: Any,
    dtype: torch.dtype = torch.float32,
    fetch: bool = True,
    tensors: Mapping[str, FileBytes] | None = None,
) -> Any:
    """Open a model on its files, or on `tensors` if they are given.

    Unless `fetch`, weights that are not downloaded are absent: they have shapes and no values.
    """
    packed, settings = {}, quantization_of(source) if tensors is None else {}
    if header := gguf_header(source) if tensors is None else None:
        tensors = reading.stored_tensors(header)
    elif tensors is None:
        paths = weight_files(source, fetch)
        tensors = {name: found for path in paths for name, found in open_tensors(path).items()}
        tensors = tensors or _pickled_tensors(source, fetch)
        if is_quantized(source):
            packed = packed_weights(source, tensors, dtype)
    if not tensors and not fetch:
        return without_weights(source, config, auto_class, dtype)
    with opening(source, "weights"):
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            blank = _from_config(source, config, auto_class, dtype)
        if header:
            stored = reading.weights_of(header, blank, source.name)
        else:
            stored = prequantized.weights_of(tensors, settings, source.name)
        origin = {"state_dict": stored | packed} if tensors else source.options
        if type(blank.config) is not type(config):
            # The class is for only the text model of a multimodal checkpoint.
            config = config.get_text_config()
    with opening(source, "weights"), Rearranging():  # type: ignore[no-untyped-call]
        model, report = type(blank).from_pretrained(
            None if tensors else source.name,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            # On a GPU, transformers would fetch kernels from the hub, which cannot be traced.
            use_kernels=False,
            **origin,
        )
    # PEFT saves this name with an adapter, so it must not depend on the working directory.
    found_at = pinned(source)
    model.name_or_path = model.config.name_or_path = found_at.name
    setattr(model, SOURCE_MARK, found_at)
    if tensors and model.can_generate() and not header:
        _load_generation_config(model, source)
    made = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    _refuse_misfits(model, source, report["mismatched_keys"])
    if unexpected := report["unexpected_keys"]:
        _refuse_leftovers(model, source, tensors, unexpected)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in made and parameter.is_floating_point())
        if name in made:
            setattr(parameter, NEW_MARK, True)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if isinstance(buffer, StoredWeight):
            set_tensor(model, name, buffer.decoded())
    _speed_up(model)
    _warn_of_resident_weights(model, source, has_files=bool(tensors))
    model.save_pretrained = partial(save_pretrained, model)
    return model


def _pickled_tensors(source: Source, fetch: bool) -> dict[str, FileBytes]:
    """Empty if transformers has to read them."""
    paths = weight_files(source, fetch, single=PICKLE_NAME)
    with opening(source, "weights"):
        shards = [*map(open_pickled, paths)]
    return (
        {} if None in shards else {n: t for shard in filter(None, shards) for n, t in shard.items()}
    )


def _speed_up(model: torch.nn.Module) -> None:
    experts.take_over(model)
    linear_attention.take_over(model)


def read_into_memory(model: torch.nn.Module, room_bytes: float) -> None:
    """Make stored weights resident while they fit. Embeddings gain least, so they come last."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for parameter in sorted(model.parameters(), key=lambda p: id(p) in tables):
        if not isinstance(parameter, StoredWeight):
            continue
        stored = parameter.weight.stored
        # The compiled kernels multiply by these as they are.
        if isinstance(stored, FileBytes) and stored.dtype is torch.bfloat16 and native.best_types():
            if stored.nbytes <= room_bytes:
                room_bytes -= stored.nbytes
                parameter.weight.stored = stored.read()
        elif parameter.nbytes <= room_bytes:
            room_bytes -= parameter.nbytes
            replace_contents(parameter, parameter.decoded())


def new_parameters(model: torch.nn.Module) -> list[str]:
    return [name for name, tensor in model.named_parameters() if getattr(tensor, NEW_MARK, False)]


def _from_config(source: Source, config: Any, auto_class: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(config)
    if auto_class is None:
        usual = _CAUSAL if is_causal(config) else transformers.AutoModel
        names = config.architectures or ()
        if TRUSTS_REMOTE_CODE.get() and (auto_map := getattr(config, "auto_map", None)):
            names = [auto for auto, code in auto_map.items() if str(code).split(".")[-1] in names]
        auto_class = next(filter(None, (getattr(transformers, n, None) for n in names)), usual)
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
    _speed_up(model)
    make_absent(model, config.dtype or torch.float32, source.name)
    prequantized.forecast(model, quantization_of(source), source.name)
    return model.requires_grad_(False).eval()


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
            # Older models keep these settings in config.json, where the config class drops them.
            model.generation_config = read("config.json", _from_model_config=True)


def _refuse_misfits(model: Any, source: Source, mismatches: Any) -> None:
    """A head may be replaced by one for other labels. Any other change of shape is a mistake."""
    for name, stored, wanted in mismatches:
        if wanted[0] != model.config.num_labels or wanted[1:] != stored[1:]:
            raise UsageError(
                f"{name} has the shape {tuple(stored)} in the files of {source.name}, but its "
                f"configuration asks for {tuple(wanted)}. Use the configuration that it came with."
            )


def _refuse_leftovers(
    model: Any, source: Source, tensors: Mapping[str, FileBytes], unexpected: Collection[str]
) -> None:
    """A layer that is in use would give wrong results without one of its tensors, such as a scale.

    The `unexpected` have the model's names, which may not be the files'.
    """
    narrow = {name for name, found in tensors.items() if found.dtype.itemsize == 1}
    parts = (name.rpartition(".") for name in tensors)
    scales = {last for owner, _, last in parts if f"{owner}.weight" in narrow} - {"weight", "bias"}
    # Stacking experts may rename `3.down_proj.weight_gain` to `down_proj_gain`.
    endings = tuple(scale.removeprefix("weight") for scale in scales)
    layers = {
        name.removesuffix(".weight") for name in model.state_dict() if name.endswith(".weight")
    }
    for name in sorted(unexpected):
        owner, _, last = name.rpartition(".")
        # A head may be another task's, and some checkpoints have a second name for a weight.
        is_bias = last == "bias" and is_in_backbone(name)
        is_bias = is_bias and (name not in tensors or bool(tensors[name].read().any()))
        if last.endswith(endings) or (owner in layers and (is_bias or _QUANTIZING.search(last))):
            raise UsageError(
                f"{source.name} has the tensor {name}, which its layer would be run without. If "
                "it is quantized in a way that snugfit cannot read, use the original. Otherwise "
                "use the configuration that it came with."
            )


def _warn_of_resident_weights(model: Any, source: Source, has_files: bool) -> None:
    held = [
        (name, parameter.nbytes)
        for name, parameter in model.named_parameters()
        if not isinstance(parameter, StoredWeight) and not hasattr(parameter, NEW_MARK)
    ]
    if (nbytes := sum(nbytes for _, nbytes in held)) >= _NOTABLE_BYTES or not has_files:
        reason = "its files are in an old form of PyTorch's"
        if has_files:
            reason = f"transformers rearranges {counted(len(held), 'tensor')}, such as {held[0][0]}"
        warnings.warn(
            f"{format_size(nbytes)} of {source.name} was read into memory, because {reason}. "
            "A step can page it out again, and save_pretrained writes files that need no reading.",
            SnugfitWarning,
            stacklevel=4,
        )
