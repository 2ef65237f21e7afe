"""Where each of a model's tensors goes in a GGUF file, and in what order its numbers are there."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch

from snugfit.models.gguf_format.architectures import Architecture, first_layer, head_width

# The gguf package knows the rest, by the names that checkpoints have.
_NAMES = {
    r"experts\.gate_up_proj": "ffn_{}_exps.weight",
    r"experts\.gate_up_proj_bias": "ffn_{}_exps.bias",
    r"experts\.down_proj": "ffn_down_exps.weight",
    r"experts\.down_proj_bias": "ffn_down_exps.bias",
    r"shared_mlp\.input_linear\.weight": "ffn_{}_shexp.weight",
    r"block_sparse_moe\.router\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"dt_bias": "ssm_dt.bias",
    r"sinks": "attn_sinks.weight",
    r"layer_scalar": "layer_output_scale.weight",
}
_BY_VALUE_HEADS = (
    "attn_qkv",
    "attn_gate",
    "ssm_conv1d",
    "ssm_alpha",
    "ssm_beta",
    "ssm_a",
    "ssm_dt",
)


@dataclass(frozen=True)
class Placement:
    """One of the file's tensors, of this `shape`. The model's tensor is taken as a matrix, as a
    stack of them, or as a column, with a row for each output. If it `is_turned`, it has columns.

    Attributes:
        rows: The model's row for each of the file's, in runs of `period` that stay near each other.
        runs: The model's run of `period` columns for each of the file's.
        is_shifted: The file has each number plus one.
        is_rate: The model has the logarithm of minus each of the file's numbers.
    """

    name: str
    shape: tuple[int, ...]
    rows: torch.Tensor | None = None
    runs: torch.Tensor | None = None
    period: int = 1
    is_turned: bool = False
    is_shifted: bool = False
    is_rate: bool = False

    def as_matrices(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the model's tensor by expert, row and column."""
        if "_exps." not in self.name or tensor.dim() == 1:
            return tensor.view(1, len(tensor), -1) if tensor.dim() != 2 else tensor[None]
        return tensor[..., None] if tensor.dim() == 2 else tensor.mT if self.is_turned else tensor


def placements_of(
    architecture: Architecture,
    config: Any,
    shapes: Mapping[str, tuple[int, ...]],
    present: Collection[str] = (),
) -> dict[str, list[Placement]]:
    """By the names of a text model's tensors, less any that GGUF has no name for.

    A file's experts are fused if such a tensor is `present`.
    """
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    known, found = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for source, shape in shapes.items():
        block = re.match(r"model\.layers\.(\d+)\.", source)
        own = (name for end, name in _NAMES.items() if re.search(rf"\.{end}$", source))
        name = next(own, None) if block else None
        name = (
            f"blk.{block[1]}.{name}"
            if block and name
            else known.get_name(source, (".weight", ".bias"))
        )
        if name is not None:
            if name.format("gate_up") in present:
                name = name.format("gate_up")
            found[source] = [*_placements(architecture, first_layer(config), name, shape)]
    return found


def _placements(
    architecture: Architecture, config: Any, name: str, shape: tuple[int, ...]
) -> Iterator[Placement]:
    if "_shexp" in name and getattr(config, "num_local_experts", None) == 0:
        name = name.replace("_shexp", "")
    is_turned = len(shape) == 3 and "_exps" in name and architecture.name in ("gpt-oss", "llama4")
    shape = (shape[0], shape[2], shape[1]) if is_turned else shape
    if "{}" not in name:
        yield _reordered(architecture, config, Placement(name, shape, is_turned=is_turned))
        return
    axis = int("_exps" in name)
    rows, half = torch.arange(shape[axis]), (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])
    halves = rows.view(-1, 2).T if architecture.name == "gpt-oss" else rows.view(2, -1)
    for part, own in zip(("gate", "up"), halves, strict=True):
        yield Placement(name.format(part), half, own, is_turned=is_turned)


def _reordered(architecture: Architecture, config: Any, plain: Placement) -> Placement:
    kind, shape = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", plain.name), plain.shape
    if kind in ("attn_q", "attn_k") and architecture.pairs_rotary_rows:
        width = head_width(config)
        rows = torch.arange(shape[0]).view(-1, 2, width // 2).mT.flatten()
        return replace(plain, rows=rows, period=width)
    is_shifted = architecture.shifts_norms and kind.endswith("norm") and kind != "ssm_norm"
    plain = replace(plain, is_shifted=is_shifted, is_rate=kind == "ssm_a")
    if kind in ("ssm_conv1d", "ffn_gate_inp_shexp"):
        plain = replace(plain, shape=tuple(size for size in shape if size != 1))
    if architecture.name == "granitehybrid" and kind in ("ssm_a", "ssm_d", "ssm_norm"):
        groups = config.mamba_n_groups if kind == "ssm_norm" else shape[0]
        return replace(plain, shape=(groups, shape[0] // groups))
    if not architecture.name.startswith("qwen35") or kind not in (*_BY_VALUE_HEADS, "ssm_out"):
        return plain
    # llama.cpp has the first value head of each key head, then the second of each, and so on.
    key_heads, count = config.linear_num_key_heads, config.linear_num_value_heads
    heads, width = torch.arange(count).view(key_heads, -1).T.flatten(), config.linear_value_head_dim
    if key_heads == count:
        return plain
    if kind == "ssm_out":
        return replace(plain, runs=heads, period=width)
    width = 1 if shape[0] == count else width
    rows = torch.arange(shape[0])
    values = rows[shape[0] - count * width :]
    values.copy_(values.view(count, width)[heads].flatten())
    return replace(plain, rows=rows, period=width)
