"""Adapters, through PEFT: a new LoRA, or any that was saved."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from snugfit.checkpoint.inventory import tensors_of
from snugfit.checkpoint.model_state import put_back
from snugfit.checkpoint.stored import WEIGHTS, Checkpoint
from snugfit.errors import ContractError, UsageError
from snugfit.models.loading import make_absent
from snugfit.models.sources import Source, file_of, opening
from snugfit.weights.fingerprints import listed
from snugfit.weights.stored_weight import NEW_MARK
from snugfit.weights.tensor_files import open_tensors

WEIGHTS_NAME = "adapter_model.safetensors"


def add_lora(
    model: Any,
    rank: int,
    alpha: float,
    dropout: float,
    targets: Sequence[str],
    filled: bool = True,
    head: Sequence[str] = (),
) -> Any:
    """With no `targets`, every linear layer but the head is adapted, or else every convolution.

    The modules of a classifier's `head` are trained whole. Unless `filled`, the adapter has shapes
    and no numbers.
    """
    names = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    for target in targets:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UsageError(f"--lora-targets: no layer is called {target!r}. There are: {known}.")
    config = peft.LoraConfig(
        task_type=_task_type(model, bool(head)),
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=list(targets) or (_backbone_layers(model, head) if head else "all-linear"),
        modules_to_save=list(head) or None,
    )
    try:
        with warnings.catch_warnings():
            # PEFT sets this itself for gpt2's transposed layers, and then warns that it did.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=not filled)
    except ValueError as error:
        reason = " ".join(str(error).split()).split(". ")[0]
        raise UsageError(
            f"Cannot add LoRA: {reason}. Name other layers with --lora-targets."
        ) from error
    make_absent(adapted, torch.float32, "The adapter")
    _forget_replaced(adapted)
    return adapted


def _task_type(model: Any, classifies: bool) -> str | None:
    if classifies:
        return "SEQ_CLS" if model.main_input_name == "input_ids" else None
    if model.config.is_encoder_decoder:
        return (
            "SEQ_2_SEQ_LM"
            if model.can_generate() and model.main_input_name == "input_ids"
            else None
        )
    return "CAUSAL_LM" if model.can_generate() else None


def _backbone_layers(model: Any, head: Sequence[str]) -> list[str]:
    layers = {name: module for name, module in model.named_modules() if name not in head}
    linear = [name for name, layer in layers.items() if isinstance(layer, torch.nn.Linear | Conv1D)]
    return linear or [
        name
        for name, layer in layers.items()
        if isinstance(layer, torch.nn.Conv2d) and layer.groups == 1
    ]


def trained_whole(adapted: Any) -> list[str]:
    """The names of the weights of the modules that an adapter replaces, such as a head."""
    return [name for name, _ in adapted.named_parameters() if ".modules_to_save." in name]


def _forget_replaced(adapted: Any) -> None:
    """A head that was made at random, and that the adapter has its own copy of, is never used."""
    for name, parameter in adapted.named_parameters():
        if ".original_module." in name and getattr(parameter, NEW_MARK, False):
            delattr(parameter, NEW_MARK)
            parameter.detach().zero_()
        elif ".modules_to_save." in name and hasattr(parameter, NEW_MARK):
            delattr(parameter, NEW_MARK)


def with_same_adapter(model: Any, adapted: Any) -> Any:
    """One of the same kind, with shapes and no numbers."""
    config = copy.deepcopy(adapted.active_peft_config)
    twin = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    make_absent(twin, torch.float32, "The adapter")
    return twin


def with_adapter(model: Any, source: Source, checkpoint: Checkpoint | None, trainable: bool) -> Any:
    """Its weights come from the `checkpoint`, or else from the source's own file."""
    with opening(source, "adapter"), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # PEFT only warns of tensors that do not fit, and those are refused below.
        warnings.filterwarnings("ignore", module="peft")
        config = peft.PeftConfig.from_pretrained(source.name, revision=source.revision)
        config.inference_mode, config.base_model_name_or_path = False, model.name_or_path
        adapted: Any = peft.get_peft_model(model, config)
        _forget_replaced(adapted)
        if checkpoint:
            _take_checkpoint(adapted, checkpoint)
        else:
            _take_file(adapted, source)
    if not trainable:
        adapted.active_peft_config.inference_mode = True
        for parameter in adapted.parameters():
            parameter.requires_grad_(
                parameter.requires_grad and getattr(parameter, NEW_MARK, False)
            )
    return adapted.eval()


def _take_checkpoint(adapted: Any, checkpoint: Checkpoint) -> None:
    held = {name: found.tensor for name, found in tensors_of(adapted).items()}
    sources = checkpoint.tensors[WEIGHTS]
    needed = [name for name, tensor in held.items() if tensor.requires_grad]
    _require_fit(str(checkpoint.path), sources, held, needed)
    for name, source in sources.items():
        put_back(held[name], source)
        if name not in needed:
            setattr(held[name], NEW_MARK, False)


def _take_file(adapted: Any, source: Source) -> None:
    if path := file_of(source, WEIGHTS_NAME, fetch=True):
        given = {name: stored.read() for name, stored in open_tensors(path).items()}
    elif not file_of(source, "adapter_model.bin", fetch=True):
        raise UsageError(f"{source.name} lacks {WEIGHTS_NAME}. Fetch it, or export it again.")
    else:
        given = peft.load_peft_weights(source.name, device="cpu", revision=source.revision)
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    held = adapted.state_dict(keep_vars=True)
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
            f"{title} does not fit its base or its configuration:\n{listed(problems)}"
            "Use the base, and the adapter_config.json, that it was trained with."
        )
