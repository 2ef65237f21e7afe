"""Runs a mixture's experts on just the tokens that the router gave each, with any LoRA beside them.

transformers' own grouped pass ignores autocast, and its backward pass scatters, which is slow on a
CPU. PEFT's would make a changed copy of all the experts' weights. The results are theirs.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F
from transformers.integrations import moe

Factors = tuple[torch.Tensor, torch.Tensor, float]
"""Two stacks of matrices and a number, whose product a LoRA adds to a stack of experts."""

_NAME = "snugfit"
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_k")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
# PyTorch's grouped product wants rows of whole 16 bytes.
_ALIGNMENT = 8


def sparsity(config: Any) -> float:
    """How many experts there are for each that a token goes through. It is 1 for a dense model."""
    text = config.get_text_config()
    count, chosen = (
        next((n for name in names if type(n := getattr(text, name, None)) is int and n > 0), None)
        for names in (_COUNTS, _CHOSEN)
    )
    return max(count / chosen, 1) if count and chosen else 1


def take_over(model: torch.nn.Module) -> None:
    """Has the model's experts run here, unless another way has been asked for."""
    for module in model.modules():
        layer: Any = module
        if type(layer).__name__ == "Llama4TextMoe":
            vars(layer.experts).update(has_gate=True, has_bias=False, weighs_inputs=True)
            layer.experts.forward = partial(_forward, layer.experts)
            layer.forward = partial(_llama4_forward, layer)
        elif hasattr(layer, "has_gate") and _implementation(layer) in ("auto", "grouped_mm"):
            layer.config._experts_implementation = _NAME  # noqa: SLF001


def routes_tokens_alone(model: Any) -> bool:
    """Whether it is a mixture in which no token's route, or its loss, depends on another's."""
    has_loss = getattr(model.config.get_text_config(), "output_router_logits", False)
    return not has_loss and any(map(_is_taken_over, model.modules()))


def stack_names(model: torch.nn.Module) -> list[str]:
    """The parameters that hold a matrix for each expert."""
    found = model.named_parameters()
    return [name for name, p in found if p.dim() == 3 and name.rpartition(".")[2] in _STACKS]


def keep_lora_apart(adapted: torch.nn.Module) -> None:
    """Has PEFT's wrappers of experts hand their factors on, and leave the weights alone."""
    for module in adapted.modules():
        wrapper: Any = module
        if hasattr(wrapper, "get_delta_factors") and _is_taken_over(wrapper.get_base_layer()):
            wrapper.forward = partial(_forward_with_lora, wrapper)


def _implementation(experts: Any) -> str | None:
    return getattr(getattr(experts, "config", None), "_experts_implementation", None)


def _is_taken_over(experts: Any) -> bool:
    return hasattr(experts, "weighs_inputs") or (
        hasattr(experts, "has_gate") and _implementation(experts) == _NAME
    )


def _forward_with_lora(wrapper: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    factors, layer = {}, wrapper
    while hasattr(layer, "base_layer"):
        if layer.merged or layer.disable_adapters or layer.parameter_name not in _STACKS:
            found: torch.Tensor = type(wrapper).forward(wrapper, *args, **kwargs)
            return found
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        factors[layer.parameter_name] = [*map(layer.get_delta_factors, names)]
        layer = layer.base_layer
    return _forward(layer, *args, *kwargs.values(), factors=factors)


def _llama4_forward(layer: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers gives every token to every expert, times zero where it was not chosen."""
    hidden = hidden.reshape(-1, layer.hidden_dim)
    scores, logits = layer.router(hidden)
    chosen = logits.topk(layer.top_k, dim=1).indices
    shared = layer.shared_expert(hidden)
    return shared + layer.experts(hidden, chosen, scores.gather(1, chosen)).to(shared.dtype), logits


def _forward(
    experts: Any,
    hidden: torch.Tensor,
    *routing: torch.Tensor,
    factors: Mapping[str, Sequence[Factors]] | None = None,
    **named: torch.Tensor,
) -> torch.Tensor:
    """`routing` is each token's experts, and its share in each."""
    chosen, shares = *routing, *named.values()
    stack, place, top_k = experts.down_proj, hidden.device.type, chosen.shape[1]
    is_aligned = not any(size % _ALIGNMENT for size in stack.shape[1:])
    is_cast = is_aligned and torch.is_autocast_enabled(place) and stack.dtype is not torch.float64
    dtype = torch.get_autocast_dtype(place) if is_cast else stack.dtype
    numbers, order = chosen.reshape(-1).sort(stable=True)
    ends = numbers.float().histc(len(stack), 0, len(stack)).cumsum(0, dtype=torch.int32)
    back = order.argsort()
    weighs_inputs = hasattr(experts, "weighs_inputs")

    def through(name: str, rows: torch.Tensor) -> torch.Tensor:
        is_turned = weighs_inputs or experts.is_transposed
        weight = getattr(experts, name).to(dtype)
        out = _grouped(rows := rows.to(dtype), weight if is_turned else weight.mT, ends)
        for left, right, scale in (factors or {}).get(name, ()):
            down, up = (left.mT, right) if is_turned else (right, left.mT)
            padding = (0, 0, 0, -up.shape[1] % _ALIGNMENT)
            down, up = (F.pad(f.to(dtype), padding).contiguous() for f in (down, up))
            out = out + _grouped(_grouped(rows, down.mT, ends) * scale, up, ends)
        if experts.has_bias:
            out = out + getattr(experts, f"{name}_bias").index_select(0, numbers).to(dtype)
        return out

    rows = _Dealt.apply(hidden.to(dtype), order // top_k, back, top_k)  # type: ignore[no-untyped-call]
    if weighs_inputs:
        gate, up = through("gate_up_proj", rows * shares.reshape(-1, 1)[order]).chunk(2, -1)
        rows = up * experts.act_fn(gate)
    elif experts.has_gate:
        rows = experts._apply_gate(through("gate_up_proj", rows))  # noqa: SLF001
    else:
        rows = experts.act_fn(through("up_proj", rows))
    rows = through("down_proj", rows)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, numbers)  # noqa: SLF001
    found: torch.Tensor = _Dealt.apply(rows, back, order, 1).unflatten(0, (-1, top_k))  # type: ignore[no-untyped-call]
    found = found if weighs_inputs else found * shares[..., None].to(found.dtype)
    return found.sum(1).to(hidden.dtype)


def _grouped(rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return moe._grouped_mm(rows, stack, offs=ends)  # noqa: SLF001


class _Dealt(torch.autograd.Function):
    """Takes each row `count` times. `back` says where they went, for the gradient's sake."""

    @staticmethod
    def forward(context: Any, rows: Any, order: Any, back: Any, count: int) -> Any:
        context.save_for_backward(back)
        context.count = count
        return rows.index_select(0, order)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        found = gradient.index_select(0, *context.saved_tensors)
        found = found.unflatten(0, (-1, context.count)).sum(1) if context.count > 1 else found
        return found, None, None, None


moe.ExpertsInterface.register(_NAME, _forward)
