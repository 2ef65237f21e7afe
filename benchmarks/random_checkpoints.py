"""Writes a model of random weights as the hub would have it, without holding them."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from transformers.core_model_loading import revert_weight_conversion

from snugfit.weights.safetensors_io import Computed, write_tensors

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NOISE = torch.randn(2**22, generator=torch.Generator().manual_seed(0))


def random_tensor(name: str, like: torch.Tensor) -> Computed:
    """Matrices are small noise. Norms' scales, and the other vectors, are near a neutral number."""
    is_scale = like.dim() < 2 and any(word in name for word in ("norm", "scal"))

    def pieces() -> Any:
        for start in range(0, like.numel(), half := len(_NOISE) // 2):
            noise = _NOISE[int(torch.randint(half, ())) :][: min(half, like.numel() - start)]
            if not like.is_floating_point():
                yield (noise.abs() * 1e4).long() % (3 if name.endswith("_scales") else 256) + (
                    118 if name.endswith("_scales") else 0
                )
            else:
                yield noise * 0.02 + (0.5 if is_scale else 0)

    return Computed(like, pieces)


def write_checkpoint(folder: Path, config: Any, template: str, markers: list[str]) -> None:
    """The tokenizer is SmolLM2's, with the family's chat `template` and its `markers`."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    auto = (
        transformers.AutoModelForImageTextToText if "vision_config" in config.sub_configs else auto
    )
    with torch.device("meta"):
        model = auto.from_config(config, dtype=torch.bfloat16)
    kept = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
    likes = revert_weight_conversion(model, kept)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if config.model_type == "gpt_oss":
        likes = _in_mxfp4(folder, likes)
    write_tensors(folder / "model.safetensors", {n: random_tensor(n, t) for n, t in likes.items()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TOKENIZER)
    tokenizer.add_special_tokens({"additional_special_tokens": markers, "eos_token": markers[-1]})
    path = Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja"
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    tokenizer.save_pretrained(folder)


def _in_mxfp4(folder: Path, likes: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    for name in [name for name in likes if name.endswith("_proj")]:
        experts, inputs, outputs = likes.pop(name).shape
        blocks = torch.empty(experts, outputs, inputs // 32, 16, dtype=torch.uint8, device="meta")
        likes |= {f"{name}_blocks": blocks, f"{name}_scales": blocks[..., 0]}
    return likes
