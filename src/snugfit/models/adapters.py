"""Adds PEFT adapters to a model: a new LoRA, or a saved adapter of any kind."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer, _check_lora_target_modules_mamba
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)
from transformers.pytorch_utils import Conv1D

from snugfit.checkpoint.model_state import restore_tensor
from snugfit.checkpoint.save_load import WEIGHTS, Checkpoint
from snugfit.checkpoint.tensor_names import tensors_of
from snugfit.errors import ContractError, UsageError
from snugfit.models import experts, whole_modules
from snugfit.models.lean_peft import starting_dora, use_lean_dora, without_quantizers
from snugfit.models.model_files import Source, file_of, opening
from snugfit.models.model_reference import ModelReference
from snugfit.names import ends_as, is_part_of
from snugfit.sizes import counted
from snugfit.weights.fingerprints import indented_lines
from snugfit.weights.safetensors_io import open_tensors
from snugfit.weights.storage import AbsentFile
from snugfit.weights.stored_weight import NEW_MARK, make_absent

WEIGHTS_NAME = "adapter_model.safetensors"
ALL_LINEAR, EXPERTS = "all-linear", "experts"

_ANY_LORA = peft.LoraConfig()
_BASE = "base_model.model."
_WRAPPERS = r"((base_layer|original_module|token_adapter|modules_to_save\.default)\.)*"
_WRAPPED = re.compile(r"\.(modules_to_save|trainable_tokens_delta)\.default")


def add_lora(
    model: Any,
    rank: int,
    alpha: float,
    dropout: float,
    targets: Sequence[str],
    filled: bool = True,
    head: Sequence[str] = (),
    output: bool = False,
    text_only: bool = True,
    frozen: tuple[str, ...] = (),
    whole: Sequence[str] = (),
    dora: bool = False,
    rslora: bool = False,
) -> Any:
    """Add a LoRA to `targets`: by default the backbone's linear layers, or else its convolutions.

    The modules of a classifier's `head`, and those named in `whole`, are trained whole. With
    `output`, a generative model's output layer is adapted too. Unless `filled`, the adapter has
    shapes and no values. If it is `text_only`, a language model's towers for pictures and sound
    are left out. So are the `frozen` modules.
    """
    # To ask for a weight that is normalized would compute it.
    names = [name for name, module in model.named_modules() if "weight" in dir(module)]
    towers = (*(towers_of(model) if text_only else ()), *frozen)
    names = [name for name in names if not is_part_of(name, towers)]
    stacks = experts.stack_names(model) if EXPERTS in targets else []
    if EXPERTS in targets and not stacks:
        raise UsageError(f"--lora-targets: this model has no stacks of {EXPERTS}. Leave them out.")
    if stacks and dropout:
        raise UsageError(f"PEFT has no dropout for a LoRA on {EXPERTS}. Leave out --lora-dropout.")
    if stacks and dora:
        raise UsageError(f"PEFT has no DoRA for {EXPERTS}. Leave out one or the other.")
    layers = [target for target in targets if target not in (EXPERTS, ALL_LINEAR)]
    for target in layers:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UsageError(f"--lora-targets: no layer is called {target!r}. There are: {known}.")
    if towers:
        layers = [name for name in names if f".{name}".endswith(tuple(f".{n}" for n in layers))]
    if not targets or ALL_LINEAR in targets:
        layers += [name for name in _backbone_layers(model, head) if not is_part_of(name, towers)]
    head_layer = model.get_output_embeddings() if output else None
    output_names = [name for name, module in model.named_modules() if module is head_layer]
    saved = whole_modules.modules_named(model, whole, towers)
    layers = [n for n in (*layers, *output_names) if not is_part_of(n, saved)]
    if not (layers or stacks):
        raise UsageError("--train-whole leaves no layer for the adapter. Use --full instead.")
    config = peft.LoraConfig(
        task_type=_task_type(model, bool(head)),
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=layers,
        target_parameters=stacks or None,
        modules_to_save=whole_modules.outermost([*head, *saved]) or None,
        ensure_weight_tying=whole_modules.has_both_tied(model, saved),
        use_dora=dora,
        use_rslora=rslora,
    )
    try:
        with warnings.catch_warnings():
            # PEFT sets fan_in_fan_out for GPT-2's transposed layers, and then warns that it did.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            # An export unties the head from the embeddings when it merges them.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            adapted = _adapted(model, config, filled)
    except ValueError as error:
        reason = " ".join(str(error).split()).split(". ")[0]
        raise UsageError(
            f"Cannot add LoRA: {reason}. Name other layers with --lora-targets."
        ) from error
    make_absent(adapted, torch.float32, "The adapter")
    _forget_replaced(adapted)
    return adapted


def _adapted(model: Any, config: Any, filled: bool, is_new: bool = True) -> Any:
    """Unless it `is_new`, the adapter's values are about to be replaced."""
    targets = copy.copy(getattr(config, "target_modules", None))
    has_stacks = any(p.dim() == 3 and "experts" in name for name, p in model.named_parameters())
    absent_weights = nullcontext() if filled else AbsentFile.as_zeros()
    with without_quantizers(), starting_dora(needs_norms=filled and is_new), absent_weights:
        adapted: Any = peft.get_peft_model(model, config, low_cpu_mem_usage=not filled)
    if (has_stacks or towers_of(model)) and isinstance(targets, set):
        # PEFT shortens the names, and would next read "down_proj" as meaning the experts too.
        adapted.active_peft_config.target_modules = targets
    experts.keep_lora_apart(adapted)
    use_lean_dora(adapted)
    return adapted


def base_of(model: Any) -> Any:
    """The model under its adapter, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def towers_of(model: Any) -> tuple[str, ...]:
    """The names of the modules that a text never passes through."""
    config, paths = model.config, {module: name for name, module in model.named_modules()}
    if config.get_text_config() is config or config.is_encoder_decoder or not model.can_generate():
        return ()
    owner, _, own = paths.get(model.get_decoder(), "").rpartition(".")
    others = model.get_submodule(owner).named_children() if own else ()
    return tuple(
        paths[m] for name, m in others if name != own and m is not model.get_output_embeddings()
    )


def describe_layers(adapted: Any) -> str:
    """Says where the adapter is, and if a mixture's experts are left without."""
    layers = [(n, m) for n, m in adapted.named_modules() if isinstance(m, BaseTunerLayer)]
    names = dict.fromkeys(
        f"the experts' {stack}" if (stack := getattr(layer, "parameter_name", None)) else own
        for name, layer in layers
        for own in [name.rpartition(".")[2]]
    )
    text = f"The adapter is on {counted(len(layers), 'layer')}: {', '.join(names)}."
    if saved := _saved_modules(adapted):
        text += f" Trained whole: {', '.join(dict.fromkeys(n.rpartition('.')[2] for n in saved))}."
    if experts.stack_names(adapted) and not any(hasattr(m, "parameter_name") for _, m in layers):
        text += f" The experts have none; for that, use --lora-targets {ALL_LINEAR},{EXPERTS}."
    return text


def _task_type(model: Any, classifies: bool) -> str | None:
    takes_tokens = model.main_input_name == "input_ids"
    if classifies and type(model).__name__.endswith("ForTokenClassification"):
        return "TOKEN_CLS"
    if classifies:
        return "SEQ_CLS" if takes_tokens else None
    if model.config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM" if model.can_generate() and takes_tokens else None
    return "CAUSAL_LM" if model.can_generate() else None


def _backbone_layers(model: Any, head: Sequence[str]) -> list[str]:
    """Like PEFT's "all-linear", but without stacks of experts, or a router that picks them too."""
    last = model.get_output_embeddings()
    layers = {
        name: module
        for name, module in model.named_modules()
        if name not in head and module is not last and not hasattr(module, "top_k")
    }
    linear = [name for name, layer in layers.items() if isinstance(layer, torch.nn.Linear | Conv1D)]
    return [name for name in linear if _takes_lora(model, name, layers[name])] or [
        name
        for name, layer in layers.items()
        if isinstance(layer, torch.nn.Conv2d) and layer.groups == 1
    ]


def _takes_lora(model: Any, name: str, layer: Any) -> bool:
    """PEFT refuses some of Mamba's layers, and a subclass of `Linear` may compute otherwise."""
    try:
        _check_lora_target_modules_mamba(_ANY_LORA, model, name.rpartition(".")[2])
        if type(layer).forward in (torch.nn.Linear.forward, Conv1D.forward):
            return True
        own = {n: torch.empty(p.shape, device="meta") for n, p in layer.named_parameters()}
        rows = torch.empty(1, 3, layer.in_features, device="meta")
        out = torch.func.functional_call(layer, own, rows)
        return bool(out.shape == (1, 3, layer.out_features))
    except (ValueError, RuntimeError, TypeError, AttributeError):
        return False


def _saved_modules(adapted: Any) -> list[str]:
    return [name for name, m in adapted.named_modules() if isinstance(m, ModulesToSaveWrapper)]


def head_weights(adapted: Any, others: Sequence[str]) -> list[str]:
    """Name the weights that an adapter replaces, but for the backbone's `others`."""
    backbone = {*base_of(adapted).base_model.parameters()}
    return [
        name
        for name, weight in adapted.named_parameters()
        for module, mark, _ in [name.partition(".modules_to_save.")]
        if mark and not (weight in backbone and any(ends_as(module, own) for own in others))
    ]


def _forget_replaced(adapted: Any) -> None:
    """Zero a random head that the adapter has its own copy of, and unmark both as new."""
    for name, parameter in adapted.named_parameters():
        if ".original_module." in name and getattr(parameter, NEW_MARK, False):
            delattr(parameter, NEW_MARK)
            parameter.detach().zero_()
        elif ".modules_to_save." in name and hasattr(parameter, NEW_MARK):
            delattr(parameter, NEW_MARK)


def with_same_adapter(model: Any, adapted: Any) -> Any:
    """Give `model` an adapter configured like that of `adapted`, with shapes and no values."""
    config = copy.deepcopy(adapted.active_peft_config)
    result = _adapted(model, config, filled=False)
    make_absent(result, torch.float32, "The adapter")
    return result


def with_adapter(model: Any, source: Source, checkpoint: Checkpoint | None, trainable: bool) -> Any:
    """Add a saved adapter, with weights from `checkpoint` or else from the source's own file."""
    with opening(source, "adapter"), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # PEFT only warns of tensors that do not fit, and those are refused below.
        warnings.filterwarnings("ignore", module="peft")
        config = peft.PeftConfig.from_pretrained(source.name, revision=source.revision)
        is_encoder = isinstance(config, peft.PromptEncoderConfig)
        if trainable and (is_encoder or getattr(config, "prefix_projection", False)):
            raise UsageError(
                f"{source.name} is a learned prompt, which PEFT saves without the encoder that "
                "made it, so it cannot be trained further. Train a new adapter on its base."
            )
        config.inference_mode = config.is_prompt_learning and not trainable
        config.base_model_name_or_path = model.name_or_path
        given = {} if checkpoint else _read_file(source)
        shapes = checkpoint.tensors[WEIGHTS] if checkpoint else given
        _take_vocabulary(model, {name: tuple(found.shape) for name, found in shapes.items()})
        adapted = _adapted(model, config, filled=True, is_new=False)
        _forget_replaced(adapted)
        if checkpoint:
            _take_checkpoint(adapted, checkpoint)
        else:
            _take_file(adapted, source, given)
    if not trainable:
        adapted.active_peft_config.inference_mode = True
        for parameter in adapted.parameters():
            if not getattr(parameter, NEW_MARK, False):
                parameter.requires_grad_(False)
    return adapted.eval()


def adapted_names(reference: ModelReference) -> list[str]:
    """The names of a saved adapter's tensors, each of which starts with its layer's in the base."""
    assert reference.adapter is not None
    with opening(reference.adapter, "adapter"):
        checkpoint = reference.checkpoint
        names = checkpoint.tensors[WEIGHTS] if checkpoint else _read_file(reference.adapter)
    return [name.removeprefix(_BASE) for name in names if name.startswith(_BASE)]


def _take_vocabulary(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Resize the embeddings for an adapter that was trained with added tokens."""
    if model.main_input_name != "input_ids":
        return
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    sizes: dict[torch.Tensor, int] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if any(module is table for table in tables) and hasattr(module, "weight"):
            rows = sizes.setdefault(module.weight, len(module.weight))
            pattern = rf"base_model\.model\.{re.escape(path)}\.{_WRAPPERS}weight"
            found = (shape[0] for name, shape in shapes.items() if re.fullmatch(pattern, name))
            sizes[module.weight] = next(found, rows)
    if len(set(sizes.values())) == 1 and all(len(old) != new for old, new in sizes.items()):
        model.resize_token_embeddings(max(sizes.values()), mean_resizing=False)


def _take_checkpoint(adapted: Any, checkpoint: Checkpoint) -> None:
    held = {name: found.tensor for name, found in tensors_of(adapted).items()}
    sources = checkpoint.tensors[WEIGHTS]
    needed = [name for name, tensor in held.items() if tensor.requires_grad]
    _require_fit(str(checkpoint.path), sources, held, needed)
    for name, source in sources.items():
        restore_tensor(held[name], source)
        if name not in needed:
            setattr(held[name], NEW_MARK, False)


def _read_file(source: Source) -> dict[str, torch.Tensor]:
    if path := file_of(source, WEIGHTS_NAME, fetch=True):
        return {name: stored.read() for name, stored in open_tensors(path).items()}
    if path := file_of(source, "adapter_model.bin", fetch=True):
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    raise UsageError(f"{source.name} lacks {WEIGHTS_NAME}. Fetch it, or export it again.")


def _take_file(adapted: Any, source: Source, given: dict[str, torch.Tensor]) -> None:
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    held = adapted.state_dict(keep_vars=True)
    if needed.keys() - given.keys():
        # transformers has renamed and fused layers since some adapters were saved.
        given = convert_peft_adapter_state_dict_for_transformers(
            adapted, adapted.active_peft_config, given
        )
    # Beside embeddings, PEFT saves second copies of what it trained, and never reads them.
    copies = {n.replace(".default", "") for n in held if _WRAPPED.search(n)} - needed.keys()
    given = {name: tensor for name, tensor in given.items() if name not in copies}
    _require_fit(f"The adapter {source.name}", given, held | needed, list(needed))
    peft.set_peft_model_state_dict(adapted, given)
    for name in given.keys() - needed.keys():
        # A weight of the base that an adapter replaces must be saved with it again.
        setattr(held[name], NEW_MARK, False)


def _require_fit(
    title: str, given: Mapping[str, Any], held: Mapping[str, Any], needed: Sequence[str]
) -> None:
    problems = [f"{name} is missing" for name in needed if name not in given]
    for name, tensor in given.items():
        if name not in held:
            problems.append(f"{name} has no place in the model")
        elif tuple(tensor.shape) != tuple(held[name].shape):
            problems.append(f"{name} is {tuple(tensor.shape)}, not {tuple(held[name].shape)}")
    if problems:
        raise ContractError(
            f"{title} does not fit its base or its configuration:\n{indented_lines(problems)}"
            "Use the base, and the adapter_config.json, that it was trained with."
        )
