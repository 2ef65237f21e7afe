"""Writes models of real shapes with random weights, so that a GPU's benchmarks need no network."""

import math
from dataclasses import asdict
from functools import partial

import torch
import transformers

from snugfit.graph.quantized_layout import Packing
from snugfit.models import quantized_files
from snugfit.paths import QUANTIZATION_NAME, QUANTIZED_WEIGHTS_NAME
from snugfit.quantization.scheme import LEAST_EMBEDDING_BITS, Scheme
from snugfit.weights import bit_packing
from snugfit.weights.safetensors_io import Computed, write_tensors

SPREAD = 0.02
_ROWS_AT_ONCE = 2**14
_TINY = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def dense(is_tiny):
    """The shape of Llama 3.1 8B."""
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    return transformers.LlamaConfig(**_TINY if is_tiny else sizes, max_position_embeddings=8192)


def mixture(is_tiny):
    """The shape of Qwen3-30B-A3B."""
    if is_tiny:
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        return transformers.Qwen3MoeConfig(**_TINY, **experts)
    return transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)


def write_model(config, folder, in_4_bits=False):
    """Returns the number of parameters."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors, layouts = {}, {}
    for name, like in model.state_dict().items():
        if not in_4_bits or like.dim() < 2 or name.endswith(".gate.weight"):
            tensors[name] = Computed(like, partial(_numbers, like.shape))
            continue
        bits = LEAST_EMBEDDING_BITS if "embed" in name else 4
        packing = Packing(bits, like.shape[-1], Scheme.group_size, Scheme.symmetric)
        rows = math.prod(like.shape[:-1])
        records = torch.empty(rows, packing.row_bytes, dtype=torch.uint8, device="meta")
        tensors[name] = Computed(records, partial(_records, rows, packing))
        layouts[name] = {"shape": like.shape, "transposed": False, **asdict(packing)}
    write_tensors(folder / (QUANTIZED_WEIGHTS_NAME if in_4_bits else "model.safetensors"), tensors)
    if in_4_bits:
        quantized_files.FORMAT.write(
            folder / QUANTIZATION_NAME, {"origin": None, "tensors": layouts}
        )
    torch.cuda.empty_cache()
    return model.num_parameters()


def _numbers(shape):
    if len(shape) == 1:
        yield torch.ones(shape)
    else:
        yield torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(SPREAD)


def _records(rows, packing):
    levels = 2**packing.bits
    for start in range(0, rows, _ROWS_AT_ONCE):
        count = min(rows - start, _ROWS_AT_ONCE)
        drawn = torch.randint(levels, (count, packing.columns), dtype=torch.uint8, device="cuda")
        ones = torch.ones(count, packing.groups, device="cuda")
        scales = bit_packing.storable_scales(ones * SPREAD * math.sqrt(12) / levels)
        yield bit_packing.pack(drawn, scales, ones * (levels - 1) / 2, packing)
