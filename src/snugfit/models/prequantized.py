"""Opens safetensors that another tool has quantized: FP8, MXFP4, NF4, GPTQ and AWQ.

Each weight and its scales become one weight, which is decoded as it is read. Activations are never
quantized, so the scales that some checkpoints have for those are not needed.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.weights import scaled_codes
from snugfit.weights.storage import AbsentFile, FileBytes
from snugfit.weights.stored_weight import StoredWeight, Weight

Settings = Mapping[str, Any]
"""A model's `quantization_config`. FP8 may have none."""
_Tensors = dict[str, FileBytes]

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FOR_ACTIVATIONS = ("input_scale", "input_scale_ub", "activation_scale", "k_scale", "v_scale")
_BITSANDBYTES = ".quant_state.bitsandbytes__"
_MOST_STATE_BYTES = 4096
# For each number, about.
_SCALE_BITS = 0.25
_SUPPORTED = "FP8, MXFP4, bitsandbytes' 4 bits, GPTQ in 4 or 8 bits, AWQ's GEMM layout, and GGUF"


def require_supported(settings: Settings, title: str) -> None:
    method, bits = settings.get("quant_method"), settings.get("bits")
    layout = settings.get("checkpoint_format") or settings.get("format")
    is_supported, detail = method in ("fp8", "fbgemm_fp8", "mxfp4"), None
    if method == "bitsandbytes" or (method is None and "load_in_4bit" in settings):
        method, is_supported, detail = "bitsandbytes", bool(settings.get("load_in_4bit")), "8 bits"
    elif method == "gptq":
        is_supported = bits in (4, 8) and layout in (None, "gptq", "gptq_v2")
        is_supported, detail = is_supported and not settings.get("dynamic"), layout
    elif method == "awq":
        detail = str(settings.get("version") or layout or "gemm").lower()
        is_supported = bits == 4 and detail == "gemm"
    elif method in ("compressed-tensors", "modelopt"):
        detail = layout or settings.get("quant_algo")
        is_supported = detail in ("float-quantized", "FP8")
    if not is_supported:
        details = ", ".join(filter(None, [bits and f"{bits} bits", detail]))
        raise UsageError(
            f"{title} is quantized by {method}{f' ({details})' if details else ''}, which snugfit "
            f"cannot read. It reads {_SUPPORTED}. Use one of those, or the original model."
        )


def forecast(model: torch.nn.Module, settings: Settings, title: str) -> None:
    """Gives the absent weights of a model's blocks the size that they will have in its files."""
    method = settings.get("quant_method")
    bits = settings.get("bits") or (4 if method in ("mxfp4", "bitsandbytes", None) else 8)
    file = AbsentFile(title, (bits + _SCALE_BITS) / 32)
    for name, weight in model.named_parameters() if settings else ():
        is_chosen = weight.dim() > (2 if method == "mxfp4" else 1) and re.search(r"\.\d+\.", name)
        if is_chosen and isinstance(weight, StoredWeight):
            weight.weight.stored = FileBytes(file, 0, torch.float32, weight.weight.shape)


def weights_of(tensors: Mapping[str, FileBytes], settings: Settings, title: str) -> dict[str, Any]:
    """The model's weights by name. Raises `UsageError` for a tensor that does not fit its own."""
    rest, found = dict(tensors), {}
    for name in tensors:
        if name in rest and (opener := _opener_for(name, rest)):
            try:
                own_name, found[own_name] = opener(name, rest, settings)
            except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
                problem = f"lacks {error}" if isinstance(error, KeyError) else f"is wrong: {error}"
                raise UsageError(
                    f"The quantized weight {name} of {title} {problem}. Fetch it again, with the "
                    "configuration that it came with."
                ) from None
    plain = {n: _weight(t) for n, t in rest.items() if not (found and n.endswith(_FOR_ACTIVATIONS))}
    return plain | found


def _opener_for(name: str, rest: _Tensors) -> Callable[..., tuple[str, torch.Tensor]] | None:
    if rest[name].dtype in _FLOAT8 and not name.endswith(("_scale", "_scale_2")):
        return _float8
    if name.endswith("_blocks") and rest[name].dtype is torch.uint8:
        return _mxfp4
    if name.endswith(".qweight"):
        return _by_outputs
    return _bitsandbytes if _BITSANDBYTES in name else None


def _weight(stored: FileBytes) -> StoredWeight:
    return StoredWeight(Weight(stored, stored.dtype))


def _require(stored: FileBytes, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
    """With no `dtype`, any floating-point type will do."""
    is_typed = stored.dtype is dtype if dtype else stored.dtype.is_floating_point
    if not (is_typed and stored.shape == shape and stored.nbytes):
        raise ValueError(f"a part is {stored.dtype} {stored.shape}, where {shape} was expected")


def _float8(name: str, rest: _Tensors, settings: Settings) -> tuple[str, torch.Tensor]:
    weight = rest.pop(name)
    scales = rest.pop(f"{name}_scale_inv", None) or rest.pop(f"{name}_scale", None)
    if scales is None and not settings:
        return name, _weight(weight)
    if scales is None:
        raise KeyError(f"{name}_scale")
    (*stack, rows, columns), count = weight.shape, math.prod(scales.shape)
    across = scales.shape[-1] if len(scales.shape) == len(weight.shape) else 1
    down = max(count // across // math.prod(stack), 1)
    groups = (settings.get("config_groups") or {}).values()
    declared = [settings.get("weight_block_size")]
    declared += [(group.get("weights") or {}).get("block_structure") for group in groups]
    height, width = rows // down, columns // across
    if across > 1 or down not in (1, rows):
        height, width = next(filter(None, declared), (height, width))
    if stack and count == 1:
        stack, rows, height = [], rows * math.prod(stack), rows * math.prod(stack)
    if stack and rows % height:
        raise ValueError("its blocks straddle its experts")
    grid = (math.prod(stack) * -(-rows // height), -(-columns // width))
    _require(scales := scales.window(scales.dtype, 0, (count // across, across)), grid)
    return name, _weight(scaled_codes.Float8(weight, scales, (height, width)).tensor(weight.shape))


def _mxfp4(name: str, rest: _Tensors, _settings: Settings) -> tuple[str, torch.Tensor]:
    blocks, scales = rest.pop(name), rest.pop((stem := name.removesuffix("_blocks")) + "_scales")
    _require(scales, blocks.shape[:-1], torch.uint8)
    _require(blocks, (*scales.shape, 16), torch.uint8)
    file = scaled_codes.Mxfp4(blocks, scales)
    return stem, _weight(file.tensor((*scales.shape[:-1], file.columns))).mT


def _bitsandbytes(name: str, rest: _Tensors, _settings: Settings) -> tuple[str, torch.Tensor]:
    stem, record = name.partition(_BITSANDBYTES)[0], rest.pop(name)
    state = json.loads(record[:_MOST_STATE_BYTES].read().numpy().tobytes())
    codes, table, scales = (rest.pop(stem + end) for end in ("", ".quant_map", ".absmax"))
    if (count := math.prod(state["shape"])) != 2 * codes.nbytes:
        raise ValueError(f"it has {codes.nbytes:,} bytes for {count:,} numbers")
    groups, nested = -(-count // state["blocksize"]), None
    if size := state.get("nested_blocksize"):
        parts = (rest.pop(f"{stem}.nested_quant_map"), rest.pop(f"{stem}.nested_absmax"))
        nested = scaled_codes.NestedScales(*parts, size, float(state["nested_offset"]))
        _require(nested.table, (256,))
        _require(nested.scales, (-(-groups // size),))
    _require(table, (16,))
    _require(scales, (groups,), torch.uint8 if nested else None)
    file = scaled_codes.Bitsandbytes(codes, table, scales, state["blocksize"], nested)
    return stem, _weight(file.tensor(state["shape"]))


def _by_outputs(name: str, rest: _Tensors, settings: Settings) -> tuple[str, torch.Tensor]:
    stem, bits = name.removesuffix("qweight"), settings["bits"]
    parts = [rest.pop(stem + end) for end in ("qweight", "scales", "qzeros")]
    (groups, rows), count = parts[1].shape, 32 // bits
    _require(parts[1], (groups, rows))
    _require(parts[2], (groups, rows // count), torch.int32)
    file: scaled_codes.Awq | scaled_codes.Gptq
    if settings["quant_method"] == "awq":
        _require(parts[0], (parts[0].shape[0] // groups * groups, rows // count), torch.int32)
        file = scaled_codes.Awq(parts)
    else:
        columns = parts[0].shape[0] * count
        size = settings["group_size"] if settings["group_size"] > 0 else columns
        _require(parts[0], (columns // count, rows), torch.int32)
        _require(parts[1], (-(-columns // size), rows))
        if group_of := rest.pop(f"{stem}g_idx", None):
            _require(group_of, (columns,), torch.int32)
            if not 0 <= (found := group_of.read()).min() <= found.max() < groups:
                raise ValueError("its g_idx names a group that it lacks")
            parts.append(group_of)
        is_new = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
        file = scaled_codes.Gptq(parts, bits, size, 0 if is_new else 1)
    if rows % count:
        raise ValueError(f"its {rows} rows do not fill whole words")
    return f"{stem}weight", _weight(file.tensor((rows, file.columns)))
