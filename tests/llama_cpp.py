"""Tiny models of each family that GGUF can hold, and llama.cpp's own programs as their oracle."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_hub import byte_tokenizer, save_model, tiny_decoder

TEXT = "".join(f"{n * n % 97} is the rest of {n} squared; " for n in range(9))
_CONTEXT = 64

_MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_DELTA = _HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 128}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_DELTA["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 2.0}
_GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 1.5}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_n_groups": 1}
_MAMBA |= _GRANITE | _HYBRID | {"shared_intermediate_size": 96, "position_embedding_type": "nope"}
_GEMMA4 = _WINDOWED | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": False}),
    "llama 3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0} | _BANDS},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3_moe": ("qwen3_moe", _QWEN_MIXTURE | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA | _QWEN_MIXTURE | {"shared_expert_intermediate_size": 32},
    ),
    "gemma3": ("gemma3_text", _WINDOWED | {"query_pre_attn_scalar": 32}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * _WINDOWED["layer_types"]}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 257}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    ),
    "gpt_oss": ("gpt_oss", _MIXTURE | {"sliding_window": 16, "tie_word_embeddings": False}),
    "llama4": (
        "llama4_text",
        {"num_local_experts": 4, "intermediate_size_mlp": 64, "num_hidden_layers": 4},
    ),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _MIXTURE),
    "granite hybrid": ("granitemoehybrid", _MAMBA | _MIXTURE),
    "granite hybrid with no experts": ("granitemoehybrid", _MAMBA | {"num_local_experts": 0}),
}


def save_family(folder, family, **changes):
    """Its weights are large enough for any misplaced row to change the perplexity."""
    kind, settings = FAMILIES[family]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_key_value_heads": 1}
    sizes |= {"max_position_embeddings": 131072, "eos_token_id": 0, "pad_token_id": None}
    model = tiny_decoder(kind, **sizes | settings | changes)
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight) * 0.1)
    save_model(folder, model)
    # llama.cpp takes no tokenizer without merges.
    core = json.loads((path := folder / "tokenizer.json").read_text())
    vocabulary = core["model"]["vocab"]
    vocabulary["is"], core["model"]["merges"] = vocabulary.pop("ÿ"), [["i", "s"]]
    path.write_text(json.dumps(core))
    return model.eval()


def run(program, *arguments):
    own = Path(sys.prefix, "llama.cpp", "bin")
    if not (path := shutil.which(program, path=os.pathsep.join([str(own), os.environ["PATH"]]))):
        pytest.skip("llama.cpp is not installed")
    command = [path, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    assert done.returncode == 0, done.stderr[-1500:]
    return done.stdout + done.stderr


def perplexity(path, *more):
    """Of the second half of the text's first tokens."""
    (text := path.with_suffix(".txt")).write_text(TEXT)
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup", "-fit", "off")
    sizes = ("-c", _CONTEXT, "-b", _CONTEXT, "--chunks", 1)
    # A run as short as this may exit before its logger has printed the last lines.
    runs = (
        run("llama-perplexity", "-m", path, "-f", text, *sizes, *exact, *more) for _ in range(20)
    )
    return float(next(filter(None, (re.search(r"\[1\]([\d.]+),", said) for said in runs)))[1])


@torch.no_grad()
def eager_perplexity(model, tokenizer=None):
    ids = torch.tensor((tokenizer or byte_tokenizer())(TEXT)["input_ids"][:_CONTEXT])
    logits, half = model(input_ids=ids[None]).logits[0], _CONTEXT // 2
    return torch.nn.functional.cross_entropy(logits[half:-1], ids[half + 1 :]).exp().item()
