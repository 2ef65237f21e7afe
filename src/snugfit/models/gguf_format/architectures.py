"""Turns a transformers configuration into a GGUF file's metadata, and back, for each architecture.

Keys are given without the architecture's name, which comes before each in a file.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_PATTERN, _KEY_HEADS = "attention.sliding_window_pattern", "attention.head_count_kv"
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    _KEY_HEADS: "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_MIXTURE = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_MIXTURE = _MIXTURE | {
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_DELTA_RULE = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_GEMMA = {
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_MAMBA = {
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
# llama.cpp knows these models by a size, and gives them a setting that no key holds.
_GEMMA3_27B_BLOCKS, _MAVERICK_EXPERTS = 62, 128


@dataclass(frozen=True)
class Architecture:
    """`keys` pairs the keys and the settings that are the same number. `read` and `write` give the
    rest, from the metadata with the settings so far, and from a configuration.

    With `pairs_rotary_rows`, llama.cpp has side by side the two rows of a query or a key that turn
    together. With `shifts_norms`, it has a norm's scale where transformers has that less one.
    """

    name: str
    model_types: tuple[str, ...]
    keys: Mapping[str, str] = field(default_factory=dict)
    read: Callable[[Mapping[str, Any], Settings], Settings] = lambda _found, _settings: {}
    write: Callable[[Any], Settings] = lambda _config: {}
    pairs_rotary_rows: bool = False
    shifts_norms: bool = False

    def settings(self, found: Mapping[str, Any], rope: Settings) -> Settings:
        named = (_COMMON | dict(self.keys)).items()
        settings = {name: found[key] for key, name in named if key in found}
        settings["num_hidden_layers"] -= found.get("nextn_predict_layers", 0)
        settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
        settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
        settings |= {"model_type": self.model_types[0], "rope_parameters": rope}
        return settings | self.read(found, settings)

    def metadata(self, config: Any) -> Settings:
        first = first_layer(config)
        named = (_COMMON | dict(self.keys)).items()
        found = {key: n for key, name in named if (n := getattr(first, name, None)) is not None}
        widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return found | dict.fromkeys(widths, head_width(first)) | self.write(config)


def first_layer(config: Any) -> Any:
    """The settings of the first layer, in a model whose layers differ in theirs."""
    return config.per_layer_config[0] if config.to_dict().get("per_layer_config") else config


def head_width(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _every(period: int, settings: Settings, usual: str) -> list[str]:
    return [usual if (n + 1) % period else _FULL for n in range(settings["num_hidden_layers"])]


def _period(config: Any) -> int:
    kinds = list(config.layer_types)
    return kinds.index(_FULL) + 1 if _FULL in kinds else len(kinds) + 1


def _read_llama(found: Mapping[str, Any], _settings: Settings) -> Settings:
    if found.get("expert_count"):
        raise ValueError("it is a Mixtral")
    return {}


def _read_qwen35(found: Mapping[str, Any], settings: Settings) -> Settings:
    rope = settings["rope_parameters"] | {
        "partial_rotary_factor": found["rope.dimension_count"] / settings["head_dim"],
        "mrope_section": found["rope.dimension_sections"][:3],
        "mrope_interleaved": True,
    }
    listed = [_LINEAR if is_so else _FULL for is_so in found.get("attention.recurrent_layers", ())]
    usual = _every(found.get("full_attention_interval", 4), settings, _LINEAR)
    return {
        "layer_types": listed[: len(usual)] or usual,
        "linear_value_head_dim": found["ssm.inner_size"] // found["ssm.time_step_rank"],
        "rope_parameters": rope,
    }


def _write_qwen35(config: Any) -> Settings:
    rope = config.rope_parameters
    return {
        "full_attention_interval": _period(config),
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
    }


def _gemma_rope(found: Mapping[str, Any], settings: Settings) -> Settings:
    local = {"rope_type": "default", "rope_theta": found.get("rope.freq_base_swa", 10_000.0)}
    return {"rope_parameters": {_FULL: settings["rope_parameters"], _SLIDING: local}}


def _read_gemma3(found: Mapping[str, Any], settings: Settings) -> Settings:
    is_largest = settings["num_hidden_layers"] == _GEMMA3_27B_BLOCKS
    divided = settings["hidden_size"] // settings["num_attention_heads"]
    period = found.get(_PATTERN, 6) if found.get("attention.sliding_window") else 1
    return _gemma_rope(found, settings) | {
        "layer_types": _every(period, settings, _SLIDING),
        "query_pre_attn_scalar": divided if is_largest else settings["head_dim"],
    }


def _write_gemma3(config: Any) -> Settings:
    local = config.rope_parameters[_SLIDING]["rope_theta"]
    return {_PATTERN: _period(config), "rope.freq_base_swa": float(local)}


def _by_layer(number: Any, count: int) -> list[Any]:
    return number if isinstance(number, list) else [number] * count


def _read_gemma4(found: Mapping[str, Any], settings: Settings) -> Settings:
    kinds = [_SLIDING if is_sliding else _FULL for is_sliding in found[_PATTERN]]
    key_heads, widths = (
        _by_layer(found[k], len(kinds)) for k in (_KEY_HEADS, "feed_forward_length")
    )
    own = {"head_dim": found["attention.key_length"]}
    return _gemma_rope(found, settings) | {
        "layer_types": kinds,
        "head_dim": found["attention.key_length_swa"],
        "num_key_value_heads": key_heads[0],
        "per_layer_config": {
            number: own | {"num_key_value_heads": key_heads[number]}
            for number, kind in enumerate(kinds)
            if kind == _FULL
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": bool(found.get("expert_count")),
    }


def _write_gemma4(config: Any) -> Settings:
    layers, kinds = list(config.per_layer_config), config.layer_types
    whole, local = (layers[kinds.index(kind)].head_dim for kind in (_FULL, _SLIDING))
    own_count = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(widths, whole),
        **{f"{key}_swa": local for key in widths},
        _PATTERN: [kind == _SLIDING for kind in kinds],
        _KEY_HEADS: [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [
            config.intermediate_size * (1 + (n >= own_count)) for n in range(len(layers))
        ],
        "rope.freq_base_swa": float(config.rope_parameters[_SLIDING]["rope_theta"]),
    }


def _read_gpt_oss(_found: Mapping[str, Any], settings: Settings) -> Settings:
    rope = settings["rope_parameters"]
    return {"rope_parameters": rope | ({"truncate": False} if rope["rope_type"] == "yarn" else {})}


def _read_llama4(found: Mapping[str, Any], settings: Settings) -> Settings:
    if found.get("attention.sliding_window") == 0:
        raise ValueError("it has no chunked attention")
    return {"use_qk_norm": settings["num_local_experts"] != _MAVERICK_EXPERTS}


def _read_granite_hybrid(found: Mapping[str, Any], settings: Settings) -> Settings:
    key_heads = _by_layer(found[_KEY_HEADS], settings["num_hidden_layers"])
    return {
        "layer_types": [_FULL if count else _LINEAR for count in key_heads],
        "num_key_value_heads": max(key_heads),
        "num_local_experts": found.get("expert_count", 0),
        "mamba_d_head": found["ssm.inner_size"] // found["ssm.time_step_rank"],
        "mamba_expand": found["ssm.inner_size"] // settings["hidden_size"],
        "position_embedding_type": "rope" if found.get("rope.scaling.finetuned", True) else "nope",
    }


def _write_granite_hybrid(config: Any) -> Settings:
    heads = config.num_key_value_heads
    return {
        _KEY_HEADS: [heads if kind == _FULL else 0 for kind in config.layer_types],
        "ssm.inner_size": config.mamba_expand * config.hidden_size,
        "rope.scaling.finetuned": config.position_embedding_type == "rope",
    } | ({} if config.num_local_experts else {"expert_used_count": 0})


_QWEN35: Settings = {"read": _read_qwen35, "write": _write_qwen35, "shifts_norms": True}
_ALL = (
    Architecture("llama", ("llama", "mistral"), read=_read_llama, pairs_rotary_rows=True),
    Architecture("qwen2", ("qwen2",)),
    Architecture("qwen3", ("qwen3",)),
    Architecture("qwen3moe", ("qwen3_moe",), _QWEN_MIXTURE, lambda *_: {"norm_topk_prob": True}),
    Architecture("qwen35", ("qwen3_5_text",), _DELTA_RULE, **_QWEN35),
    Architecture(
        "qwen35moe",
        ("qwen3_5_moe_text",),
        _DELTA_RULE
        | _QWEN_MIXTURE
        | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
        **_QWEN35,
    ),
    Architecture(
        "gemma3", ("gemma3_text",), _GEMMA, _read_gemma3, _write_gemma3, shifts_norms=True
    ),
    Architecture(
        "gemma4",
        ("gemma4_text",),
        _GEMMA
        | _QWEN_MIXTURE
        | {
            "expert_used_count": "top_k_experts",
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        },
        _read_gemma4,
        _write_gemma4,
    ),
    Architecture(
        "gpt-oss",
        ("gpt_oss",),
        _MIXTURE
        | {
            "attention.sliding_window": "sliding_window",
            "expert_feed_forward_length": "intermediate_size",
        },
        _read_gpt_oss,
    ),
    Architecture(
        "llama4",
        ("llama4_text",),
        _MIXTURE
        | {
            "feed_forward_length": "intermediate_size_mlp",
            "expert_feed_forward_length": "intermediate_size",
            "interleave_moe_layer_step": "interleave_moe_layer_step",
        },
        _read_llama4,
    ),
    Architecture("granite", ("granite",), _GRANITE, pairs_rotary_rows=True),
    Architecture("granitemoe", ("granitemoe",), _GRANITE | _MIXTURE, pairs_rotary_rows=True),
    Architecture(
        "granitehybrid",
        ("granitemoehybrid",),
        _GRANITE | _MIXTURE | _MAMBA,
        _read_granite_hybrid,
        _write_granite_hybrid,
        pairs_rotary_rows=True,
    ),
)
BY_NAME = {architecture.name: architecture for architecture in _ALL}
BY_MODEL_TYPE = {kind: architecture for architecture in _ALL for kind in architecture.model_types}
