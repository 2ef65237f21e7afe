"""A model's configuration from a GGUF file, and the metadata for a configuration."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from snugfit.errors import UsageError
from snugfit.models.gguf_format import architectures, rope
from snugfit.models.gguf_format.architectures import Architecture, Settings
from snugfit.models.gguf_format.header import GgufHeader
from snugfit.weights.storage import read_as

_LARGEST_SIZE = 2**24
# llama.cpp has no key for these, or only for their usual values.
_IMPLIED = (
    *("hidden_act", "hidden_activation", "layer_types", "sliding_window", "norm_topk_prob"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "swiglu_limit", "swiglu_alpha"),
    *("use_qk_norm", "attention_chunk_size", "no_rope_layers", "moe_layers", "mlp_only_layers"),
    *("attn_temperature_tuning", "floor_scale", "attn_scale", "decoder_sparse_step"),
)
_ROPE_SETTINGS = ("rope_type", "rope_theta", "factor", "attention_factor", "mscale")


def architecture_of(header: GgufHeader, title: str) -> Architecture:
    name = header.metadata.get("general.architecture")
    if str(header.metadata.get("general.type")) == "adapter":
        raise UsageError(f"{title} is an adapter for llama.cpp. Give the run, or a whole model.")
    if not isinstance(name, str) or name not in architectures.BY_NAME:
        raise UsageError(
            f"{title} has the architecture {name!r}, which snugfit cannot read from GGUF. It reads "
            f"{', '.join(architectures.BY_NAME)}. Use the model's safetensors."
        )
    return architectures.BY_NAME[name]


def settings_of(header: GgufHeader, title: str) -> Settings:
    """What the model's config.json would hold."""
    architecture, tensors = architecture_of(header, title), header.tensors
    prefix = f"{architecture.name}."
    found = {
        key.removeprefix(prefix): _plain(value)
        for key, value in header.metadata.items()
        if key.startswith(prefix)
    }
    try:
        sizes = (n for key, n in found.items() if type(n) is int and "context" not in key)
        if found["block_count"] > len(tensors) or any(not 0 <= n < _LARGEST_SIZE for n in sizes):
            raise ValueError("it claims sizes that no model has")
        divisors = tensors.get(rope.DIVISORS)
        if divisors and math.prod(divisors.shape) >= _LARGEST_SIZE:
            raise ValueError("it claims sizes that no model has")
        given = read_as(divisors.numbers(), torch.float32).flatten() if divisors else None
        settings = _settings(architecture, found, given, tensors)
        settings["vocab_size"] = tensors["token_embd.weight"].shape[0]
    except (KeyError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"Cannot open {title}: {reason}. Use the model's safetensors.") from None
    if "per_layer_token_embd.weight" in tensors:
        settings["vocab_size_per_layer_input"] = tensors["per_layer_token_embd.weight"].shape[0]
    ids = {
        n: header.metadata.get(f"tokenizer.ggml.{n}_token_id") for n in ("bos", "eos", "eot", "eom")
    }
    stops = [n for name, n in ids.items() if name != "bos" and type(n) is int]
    settings |= {"bos_token_id": ids["bos"], "eos_token_id": [*dict.fromkeys(stops)] or None}
    return dict(json.loads(json.dumps(settings | {"pad_token_id": None}, default=repr)))


def _plain(value: Any) -> Any:
    """A float32 becomes the shortest number that it stands for."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return float(str(np.float32(value))) if type(value) is float and abs(value) < 1e38 else value


def _settings(
    architecture: Architecture,
    found: Mapping[str, Any],
    divisors: torch.Tensor | None,
    names: Collection[str],
) -> Settings:
    settings = architecture.settings(found, rope.parameters(found, divisors))
    settings["tie_word_embeddings"] = "output.weight" not in names
    has = {name.split(".", 2)[-1] for name in names}
    present = {"attention_bias": "attn_output.bias" in has, "mlp_bias": "ffn_down.bias" in has}
    present["attention_k_eq_v"] = "blk.0.attn_v.weight" in names and any(
        name.endswith("attn_k.weight") and name.replace("_k.", "_v.") not in names for name in names
    )
    return settings | {name: True for name, is_there in present.items() if is_there}


def config_from(settings: Settings) -> Any:
    return transformers.AutoConfig.for_model(**settings)


def architecture_for(config: Any, title: str) -> Architecture:
    if (found := architectures.BY_MODEL_TYPE.get(config.get_text_config().model_type)) is None:
        raise UsageError(
            f"{title} is a {config.model_type} model, which snugfit cannot write as GGUF. It "
            f"writes {', '.join(architectures.BY_MODEL_TYPE)}. Use --format merged."
        )
    return found


def metadata_for(config: Any, title: str) -> tuple[Settings, torch.Tensor | None]:
    """Also returns any rotary divisors. What would not be read back the same is refused."""
    architecture, config = architecture_for(config, title), config.get_text_config()
    found = architecture.metadata(config) | rope.metadata(own := rope.parameters_of(config))
    divisors = rope.divisors(own, found["rope.dimension_count"])
    try:
        again = config_from(_settings(architecture, found, divisors, ()))
    except ValueError as error:
        raise UsageError(f"GGUF cannot hold {title}: {error}. Use --format merged.") from None
    first, second = map(architectures.first_layer, (config, again))
    pairs = [(name, getattr(first, name, None), getattr(second, name, None)) for name in _IMPLIED]
    pairs += [(name, own.get(name), rope.parameters_of(again).get(name)) for name in _ROPE_SETTINGS]
    for name, wanted, held in pairs:
        is_read = held is not None or name in ("sliding_window", *_ROPE_SETTINGS)
        if wanted is not None and is_read and wanted != held:
            raise UsageError(
                f"{title} has {name}={wanted!r}, where llama.cpp would use {held!r} and give other "
                "results. Use --format merged."
            )
    return {f"{architecture.name}.{key}": value for key, value in found.items()}, divisors
