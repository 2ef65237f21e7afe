"""Opens a causal language model and its tokenizer, from the hub or from a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from transformers.utils.hub import cached_file

from snugfit.errors import UsageError
from snugfit.weights.stored_weight import widen_on_use

_NARROW_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Source:
    """A hub name or a folder."""

    name: str
    revision: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": False}


@contextmanager
def _opening(source: Source, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError, ImportError, SafetensorError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = "Check the name, your connection and, for a gated model, `hf auth login`."
        if Path(source.name).is_dir():
            advice = "The folder must hold a whole model, as save_pretrained writes it."
        raise UsageError(f"Cannot open the {what} of {source.name}: {reason}. {advice}") from error


def load_config(source: Source) -> Any:
    path = Path(source.name)
    if path.is_file():
        raise UsageError(f"{path} is a file. MODEL comes first: a hub name, or a model's folder.")
    if not path.exists() and (source.name.startswith((".", "/", "~")) or len(path.parts) > 2):
        raise UsageError(f"The model folder {path} does not exist. Check the path.")
    if path.is_dir() and not (path / "config.json").exists():
        held = (
            "an adapter, not a whole model"
            if (path / "adapter_config.json").exists()
            else "no config.json"
        )
        raise UsageError(f"{path} holds {held}. Give a hub name, or a whole model's folder.")
    with _opening(source, "configuration"):
        config = transformers.AutoConfig.from_pretrained(source.name, **source.options)
    # An encoder can be given a language-model head, but it would see the answers.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if (
        encoder
        or config.is_encoder_decoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise UsageError(
            f"{source.name} is a {config.model_type} model, and the command trains only causal "
            "language models. For any other, use snugfit.TrainStep from Python."
        )
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{source.name} is quantized by another tool. Use the original model.")
    return config


def load_tokenizer(source: Source) -> Any:
    with _opening(source, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, **source.options)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UsageError(f"{source.name} has no tokenizer files. Save its tokenizer beside it.")
    return tokenizer


def load_model(source: Source, config: Any, frozen: bool) -> Any:
    """The model in float32. If `frozen`, 16-bit weights stay as stored, and widen on use."""
    with _opening(source, "weights"):
        narrow = _stored_type(source) if frozen else None
        loader: Any = transformers.AutoModelForCausalLM
        model, report = loader.from_pretrained(
            source.name, dtype=narrow or torch.float32, output_loading_info=True, **source.options
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{source.name} lacks {len(missing)} of a causal language model's weights, such as "
            f"{missing[0]}. Use a checkpoint that has them all."
        )
    if narrow:
        _widen(model, config)
    return model.requires_grad_(not frozen).train()


def _stored_type(source: Source) -> torch.dtype | None:
    """The 16-bit type that every weight is stored in, if there is one."""

    def fetch(name: str) -> str | None:
        try:
            return cached_file(source.name, name, revision=source.revision)
        except OSError:
            return None

    paths = [fetch("model.safetensors")]
    if paths == [None] and (index := fetch("model.safetensors.index.json")):
        shards = set(json.loads(Path(index).read_text())["weight_map"].values())
        paths = [fetch(shard) for shard in shards]
    types: set[str] = set()
    for path in filter(None, paths):
        with safe_open(path, "pt") as file:
            types.update(file.get_slice(key).get_dtype() for key in file.keys())  # noqa: SIM118
    floats = [name for name in types if "F" in name]
    return _NARROW_TYPES.get(floats[0]) if len(floats) == 1 else None


def _widen(model: Any, config: Any) -> None:
    """Make a 16-bit model compute exactly what the same model loaded in float32 would."""
    for parameter in model.parameters():
        if parameter.dtype in _NARROW_TYPES.values():
            widen_on_use(parameter)
    # Buffers that are computed, not stored, were rounded to the narrow type when they were made.
    with init_empty_weights(include_buffers=False):
        skeleton = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    stored, computed = (
        model.state_dict().keys(),
        dict(skeleton.named_buffers(remove_duplicate=False)),
    )
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.dtype in _NARROW_TYPES.values():
            owner, _, attribute = name.rpartition(".")
            wide = buffer.float() if name in stored else computed[name]
            setattr(model.get_submodule(owner), attribute, wide)
    model.config.dtype = torch.float32
