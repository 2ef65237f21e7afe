"""How a GGUF file holds the rotary embedding: in keys, and perhaps as its frequencies' divisors."""

import math
from collections.abc import Mapping
from typing import Any

import torch

DIVISORS = "rope_freqs.weight"

_STILL = 1e30
_SCALING = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Those of Llama 3, and of Llama 4.
_KNOWN_BANDS = (
    {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
    {"low_freq_factor": 1.0, "high_freq_factor": 1.0, "original_max_position_embeddings": 8192},
)


def parameters_of(config: Any) -> dict[str, Any]:
    found: dict[str, Any] = config.rope_parameters.get("full_attention", config.rope_parameters)
    return found


def metadata(rope: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] in ("linear", "yarn"):
        given = ((key, rope[name]) for key, name in _SCALING.items() if rope.get(name))
        found |= {key: n if key.endswith("length") else float(n) for key, n in given}
        found["rope.scaling.type"] = rope["rope_type"]
    return found


def divisors(rope: Mapping[str, Any], width: int) -> torch.Tensor | None:
    pairs = torch.arange(width // 2, dtype=torch.float64)
    if rope["rope_type"] == "proportional":
        return torch.where(pairs < int(rope["partial_rotary_factor"] * width // 2), 1.0, _STILL)
    if rope["rope_type"] != "llama3":
        return None
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (2 * pairs / width)
    turns, low = rope["original_max_position_embeddings"] / wavelengths, rope["low_freq_factor"]
    kept: torch.Tensor = ((turns - low) / (rope["high_freq_factor"] - low)).clamp(0, 1)
    return kept.add((1 - kept) / rope["factor"]).reciprocal().float()


def parameters(found: Mapping[str, Any], given: torch.Tensor | None) -> dict[str, Any]:
    """`given` are the file's divisors. Raises `ValueError` for a scaling that is not known."""
    kind = found.get("rope.scaling.type", "none")
    rope = {"rope_type": "default", "rope_theta": found.get("rope.freq_base", 10_000.0)}
    if kind in ("linear", "yarn") and given is None:
        return rope | {"rope_type": kind} | {n: found[k] for k, n in _SCALING.items() if k in found}
    if kind != "none":
        raise ValueError(f"its rotary embedding is scaled by {kind}")
    if given is None:
        return rope
    share = float((given < _STILL / 2).double().mean())
    candidates = [rope | {"rope_type": "proportional", "partial_rotary_factor": share}]
    candidates += [
        rope | bands | {"rope_type": "llama3", "factor": float(given.max())}
        for bands in _KNOWN_BANDS
    ]
    for candidate in candidates:
        if (own := divisors(candidate, 2 * len(given))) is not None and own.allclose(given, 1e-4):
            return candidate
    raise ValueError("its rotary embedding is scaled in an unknown way")
