"""Saves and restores optimizer state and pending gradients, keyed by parameter name."""

import warnings
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import torch

from snugfit.checkpoint import state_encoding
from snugfit.checkpoint.distributed import joined_state
from snugfit.checkpoint.model_state import Change, restore_tensor
from snugfit.checkpoint.tensor_names import tensors_of
from snugfit.errors import ContractError
from snugfit.graph.values import Role
from snugfit.runtime.optimizers.updater import parameters_of, why_not_early
from snugfit.step.checkpoint_link import make_rooms
from snugfit.weights import fingerprints
from snugfit.weights.safetensors_io import fill
from snugfit.weights.storage import FileBytes

_OUTSIDE = "(outside the model) "


def named_parameters(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
) -> dict[str, torch.Tensor]:
    """Name the model's tensors, and any that only the optimizer has, such as a temperature."""
    named = {name: held.tensor for name, held in tensors_of(model).items()}
    known = set(map(id, named.values()))
    others = (p for p in (parameters_of(optimizer) if optimizer else ()) if id(p) not in known)
    return named | {f"{_OUTSIDE}{number}": tensor for number, tensor in enumerate(others)}


def _names_by_group(
    optimizer: torch.optim.Optimizer, named: Mapping[str, torch.Tensor]
) -> list[list[str]]:
    names = {id(tensor): name for name, tensor in named.items()}
    return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def encode(
    optimizer: torch.optim.Optimizer,
    named: Mapping[str, torch.Tensor],
    tensors: dict[str, torch.Tensor],
    others: list[Mapping[str, Any]],
) -> dict[str, Any]:
    """`others` are the state dicts of the other workers."""
    state = joined_state(optimizer.state_dict(), others)
    outside = {name: tensor for name, tensor in named.items() if name.startswith(_OUTSIDE)}
    return {
        "kind": type(optimizer).__name__,
        "names": _names_by_group(optimizer, named),
        "state_dict": state_encoding.encode(state, "optimizer.state_dict()", tensors),
        "outside": state_encoding.encode(outside, "a parameter of the optimizer", tensors),
    }


def optimizer_change(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    record: Mapping[str, Any],
    tensors: Mapping[str, FileBytes],
    is_own: Callable[[list[torch.Tensor]], list[bool]],
) -> Change:
    """Check the record against the optimizer, allocate its state, and return the change.

    `is_own` is given the parameters that have state, and tells which of them this worker owns.
    """
    named = named_parameters(model, optimizer)
    groups = _names_by_group(optimizer, named)
    # Groups that training added, as in gradual unfreezing, are added again.
    free = named.keys() - {name for group in groups for name in group}
    added = [group for group in record["names"][len(groups) :] if free.issuperset(group)]
    groups += added
    outside = state_encoding.decode(record["outside"], tensors, lazy=True)
    if problems := _differences(optimizer, groups, record) or [
        f"{name} had the shape {source.shape}"
        for name, source in outside.items()
        if named[name].shape != source.shape
    ]:
        raise ContractError(
            f"The optimizer differs:\n{fingerprints.indented_lines(problems)}Make it as it was."
        )
    saved = state_encoding.decode(record["state_dict"], tensors, lazy=True)
    states = _states_by_parameter(saved, record["names"], groups, named)
    kept = dict(compress(states.items(), is_own(list(states))))
    if len(kept) < len(states):
        own, states = {*map(id, kept.values())}, kept
        saved["state"] = {n: state for n, state in saved["state"].items() if id(state) in own}
    # A rule can take any of its state from a scratch file.
    is_pageable = not why_not_early(optimizer)
    large = [
        (parameter, state, key)
        for parameter, state in states.items()
        for key, source in state.items()
        if isinstance(source, FileBytes) and key != "step"
        if is_pageable or source.shape == parameter.shape
    ]
    targets = _allocate(model, Role.OPTIMIZER_STATE, [(p, state[key]) for p, state, key in large])
    sources = [state[key] for _, state, key in large]
    for (parameter, state, key), target in zip(large, targets, strict=True):
        state[key] = target.new_empty(0) if _would_be_copied(target, parameter) else target
    saved = _read_rest(saved)

    def load() -> None:
        for group in added:
            optimizer.add_param_group({"params": [named[name] for name in group]})
        with warnings.catch_warnings():
            # Later PyTorch releases warn of the conversion that is undone below.
            warnings.filterwarnings("ignore", ".* casts non-step state", FutureWarning)
            optimizer.load_state_dict(saved)

    def change() -> None:
        optimizer.state.clear()
        for name, source in outside.items():
            restore_tensor(named[name], source)
        for target, source in zip(targets, sources, strict=True):
            fill(target, source)
        load()
        # Loading converts state to its parameter's type, which would round wider state.
        for parameter, state in states.items():
            loaded = optimizer.state.get(parameter, {})
            for key, held in state.items():
                if torch.is_tensor(held) and key in loaded and loaded[key].dtype != held.dtype:
                    loaded[key] = held.to(parameter.device)
        for (parameter, _, key), target in zip(large, targets, strict=True):
            if _would_be_copied(target, parameter):
                optimizer.state[parameter][key] = target

    _check_loads(optimizer, load)
    return change


def _would_be_copied(state: torch.Tensor, parameter: torch.Tensor) -> bool:
    """`load_state_dict` gives state its parameter's type and device, in memory."""
    return state.device != parameter.device or state.dtype is torch.uint8


def _states_by_parameter(
    saved: Any,
    saved_groups: list[list[str]],
    groups: list[list[str]],
    named: Mapping[str, torch.Tensor],
) -> dict[torch.Tensor, dict[str, Any]]:
    """Reorder `saved` to match the groups, and key its state. A custom layout is left as it is."""
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        return {}
    numbers: dict[str, Any] = {}
    for group, then, now in zip(saved["param_groups"], saved_groups, groups, strict=True):
        numbers |= zip(then, group["params"], strict=True)
        for key in group.keys() & {"params", "param_names"}:
            by_name = dict(zip(then, group[key], strict=True))
            group[key] = [by_name[name] for name in now]
    return {named[name]: saved["state"][n] for name, n in numbers.items() if n in saved["state"]}


def _check_loads(optimizer: torch.optim.Optimizer, load: Change) -> None:
    """Try `load`, and undo it. The state's tensors are not filled yet, so they take no memory."""
    attributes, group_count = dict(vars(optimizer)), len(optimizer.param_groups)
    # An optimizer that wraps another keeps state outside its own attributes.
    is_custom = type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict
    state = optimizer.state_dict() if is_custom else None
    try:
        load()
    except Exception as error:
        raise ContractError(
            f"The optimizer refuses its saved state ({type(error).__name__}: {error}). "
            "Make it as it was."
        ) from error
    finally:
        vars(optimizer).update(attributes)
        del optimizer.param_groups[group_count:]
        if state is not None:
            optimizer.load_state_dict(state)


def _differences(
    optimizer: torch.optim.Optimizer, groups: list[list[str]], record: Mapping[str, Any]
) -> list[str]:
    if (kind := type(optimizer).__name__) != record["kind"]:
        return [f"it is {kind}, and was {record['kind']}"]
    if len(groups) != len(record["names"]):
        return [f"it has {len(groups)} groups of parameters, and had {len(record['names'])}"]
    return [
        f"group {number} {'lacks' if name in then else 'did not have'} {name}"
        for number, (now, then) in enumerate(zip(groups, record["names"], strict=True))
        for name in sorted(set(now) ^ set(then))
    ]


def _read_rest(item: Any) -> Any:
    """Read the tensors that are still in files. Dicts and lists are changed in place."""
    if isinstance(item, dict | list):
        for key in item.keys() if isinstance(item, dict) else range(len(item)):
            item[key] = _read_rest(item[key])
    if isinstance(item, tuple) and not isinstance(item, torch.Size):
        return tuple(map(_read_rest, item))
    return item.read() if isinstance(item, FileBytes) else item


def gradients_change(
    model: torch.nn.Module, named: Mapping[str, torch.Tensor], gradients: Mapping[str, Any]
) -> Change:
    given = [(named[name], source) for name, source in gradients.items() if name in named]
    if any((p.shape, p.dtype) != (source.shape, source.dtype) for p, source in given):
        raise ValueError("a gradient is not like its parameter")
    pending = [pair for pair in given if isinstance(pair[1], FileBytes)]
    targets = _allocate(model, Role.GRADIENT, pending)

    def change() -> None:
        for parameter in named.values():
            if parameter.is_leaf:
                parameter.grad = None
        for (parameter, source), target in zip(pending, targets, strict=True):
            fill(target, source)
            parameter.grad = target
        for parameter, sparse in given:
            if isinstance(sparse, torch.Tensor):
                parameter.grad = sparse.to(parameter.device)

    return change


def _allocate(
    model: torch.nn.Module, role: Role, sources: list[tuple[torch.Tensor, FileBytes]]
) -> list[torch.Tensor]:
    """Allocate tensors with their parameters' layouts, on which an update's rounding may depend."""
    wanted = []
    for parameter, source in sources:
        like = torch.empty_like(parameter, dtype=source.dtype, device="meta")
        wanted.append(
            (parameter, like if like.shape == source.shape else like.new_empty(source.shape))
        )
    return make_rooms(model, role, wanted)
