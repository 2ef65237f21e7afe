"""How a model turns its tokens' states into one vector, as sentence-transformers records that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import safetensors.torch
import torch
from torch.nn import functional as F

from snugfit.checkpoint.versioned_json import is_inside
from snugfit.errors import UsageError
from snugfit.models import model_files
from snugfit.models.model_files import Source

_MODULES, _LIMITS = "modules.json", "sentence_bert_config.json"
_SETTINGS, _WEIGHTS = "config_sentence_transformers.json", "model.safetensors"
# In the order in which their results are joined, by the names of older files.
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Any] = {
    "Identity": torch.clone,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
}


@dataclass(frozen=True, eq=False)
class PooledLayer:
    """A dense layer after the pooling, which is not trained. With no weight, it normalizes."""

    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    activation: str = "Identity"


@dataclass(frozen=True, eq=False)
class Embedder:
    """A prompt's tokens are pooled too if it `includes_prompt`."""

    poolings: tuple[str, ...]
    layers: tuple[PooledLayer, ...] = ()
    includes_prompt: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    usual_prompt: str = ""
    max_length: int | None = None
    is_lower_case: bool = False

    def prompt_for(self, *names: str) -> str:
        return next(filter(None, map(self.prompts.get, names)), self.usual_prompt)

    def on(self, place: torch.device) -> "Embedder":
        def moved(tensor: torch.Tensor | None) -> torch.Tensor | None:
            return None if tensor is None else tensor.to(place)

        layers = (PooledLayer(moved(x.weight), moved(x.bias), x.activation) for x in self.layers)
        return replace(self, layers=tuple(layers))

    def __call__(self, states: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        """`pooled` has 1 for the tokens to take. The padding is on the right."""
        found = torch.cat([_pooled(mode, states, pooled[..., None]) for mode in self.poolings], 1)
        for layer in self.layers:
            if layer.weight is None:
                found = F.normalize(found)
            else:
                found = F.linear(found, layer.weight, layer.bias).float()
                found = _ACTIVATIONS[layer.activation](found)
        return found


def _pooled(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return states.float().masked_fill(mask == 0, -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):
        counts = mask.cumsum(1)
        mask = mask * (counts == (1 if mode == "cls" else counts[:, -1:]))
    elif mode == "weightedmean":
        mask = mask * torch.ones_like(mask).cumsum(1)
    total = mask.sum(1).clamp(min=1)
    return (states.float() * mask).sum(1) / (total.sqrt() if "sqrt" in mode else total)


def files_of(source: Source) -> dict[str, bytes]:
    """The files that say how the model embeds, by their paths. Another model has none."""

    def read(name: str) -> bytes | None:
        if not is_inside(name):
            raise ValueError(f"{_MODULES} names {name!r}, which is outside its folder")
        path = model_files.file_of(source, name, fetch=True)
        return path.read_bytes() if path else None

    with model_files.opening(source, "pooling"):
        modules = json.loads(read(_MODULES) or "[]")
        if "Pooling" not in map(_kind, modules):
            return {}
        names = [_MODULES, _LIMITS, _SETTINGS]
        names += [f"{m['path']}/config.json" for m in modules if m["path"]]
        names += [f"{m['path']}/{_WEIGHTS}" for m in modules if _kind(m) == "Dense"]
        return {name: found for name in names if (found := read(name)) is not None}


def usual_files(config: Any, max_length: int) -> dict[str, bytes]:
    """For a model that has none. Only its last token has seen all of a causal model's text."""
    is_causal, kinds = model_files.is_causal(config), {"": "Transformer", "1_Pooling": "Pooling"}
    pooling = {"pooling_mode_lasttoken": is_causal, "pooling_mode_mean_tokens": not is_causal}
    records = {
        _MODULES: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": model_files.width_of(config)}
        | pooling,
        _LIMITS: {"max_seq_length": max_length},
    }
    return {name: json.dumps(record, indent=2).encode() for name, record in records.items()}


def embedder_in(files: Mapping[str, bytes], source: Source) -> Embedder:
    def record(name: str) -> Any:
        return json.loads(files.get(name, b"{}"))

    with model_files.opening(source, "pooling"):
        first, pooler, *others = record(_MODULES)
        known = [
            "Transformer",
            "Pooling",
            *(_kind(m) if _kind(m) == "Dense" else "Normalize" for m in others),
        ]
        for module, kind in zip([first, pooler, *others], known, strict=True):
            if _kind(module) != kind or (module is first and module["path"]):
                raise _unsupported(source, f"the module {_kind(module)} in {module['path']!r}")
        pooling, settings = json.loads(files[f"{pooler['path']}/config.json"]), record(_SETTINGS)
        modes = [mode for name, mode in _POOLINGS.items() if pooling.get(f"pooling_mode_{name}")]
        modes = pooling.get("pooling_mode", modes or "mean")
        modes = [modes] if isinstance(modes, str) else modes
        if unknown := {*modes} - {*_POOLINGS.values()}:
            raise _unsupported(source, f"the pooling {min(unknown)!r}")
        prompts = settings.get("prompts") or {}
        return Embedder(
            poolings=tuple(modes),
            layers=tuple(_layer(files, module, source) for module in others),
            includes_prompt=pooling.get("include_prompt", True),
            prompts=prompts,
            usual_prompt=prompts.get(settings.get("default_prompt_name")) or "",
            max_length=record(_LIMITS).get("max_seq_length"),
            is_lower_case=bool(record(_LIMITS).get("do_lower_case")),
        )


def _layer(files: Mapping[str, bytes], module: Mapping[str, Any], source: Source) -> PooledLayer:
    if _kind(module) == "Normalize":
        return PooledLayer()
    settings = json.loads(files[f"{module['path']}/config.json"])
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    stored = files.get(f"{module['path']}/{_WEIGHTS}")
    if activation not in _ACTIVATIONS or settings.get("use_residual") or stored is None:
        raise _unsupported(source, f"a dense layer of an unusual kind in {module['path']!r}")
    tensors = {name: tensor.float() for name, tensor in safetensors.torch.load(stored).items()}
    return PooledLayer(tensors["linear.weight"], tensors.get("linear.bias"), activation)


def _kind(module: Mapping[str, Any]) -> str:
    return str(module["type"]).rpartition(".")[2]


def _unsupported(source: Source, what: str) -> UsageError:
    return UsageError(
        f"{source.name} embeds by {what}, which the command cannot run. Use "
        "sentence-transformers' own trainer, with snugfit.set_budget."
    )
