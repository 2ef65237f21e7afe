"""Encodes state dicts as JSON and separate tensors. Decoding makes only the types listed here."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from snugfit import private_torch
from snugfit.errors import UsageError
from snugfit.weights.safetensors_io import Computed, can_write
from snugfit.weights.storage import FileBytes, type_name

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"pairs": dict, "counter": Counter, "ordered": OrderedDict}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


def encode(item: Any, path: str, tensors: dict[str, Any]) -> Any:
    """Return JSON in which each object's one key names its type. Tensors are added to `tensors`."""
    kind = type(item)
    if item is None or kind in (bool, int, str) or (kind is float and math.isfinite(item)):
        return item
    if isinstance(item, Computed) or (isinstance(item, torch.Tensor) and can_write(item)):
        tensors[key := str(len(tensors))] = item
        return {"tensor": key}
    if isinstance(item, torch.Tensor) and item.layout is torch.sparse_coo:
        parts = [*private_torch.sparse_parts(item), item.shape, item.is_coalesced()]
        return {"sparse": encode(parts, path, tensors)}
    if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biuf":
        array = encode(torch.from_numpy(np.array(item, order="C")), path, tensors)
        return {"array" if isinstance(item, np.ndarray) else "scalar": array}
    if kind in (list, deque, *_SEQUENCES.values()):
        parts = [encode(part, f"{path}[{i}]", tensors) for i, part in enumerate(item)]
        if kind is deque:
            return {"deque": [parts, item.maxlen]}
        return parts if kind is list else {_TAGS[kind]: parts}
    if isinstance(item, Mapping):
        return _encode_mapping(item, path, tensors)
    return _encode_plain(item, path)


def _encode_mapping(item: Mapping[Any, Any], path: str, tensors: dict[str, Any]) -> Any:
    parts = [encode(part, f"{path}[{key!r}]", tensors) for key, part in item.items()]
    if type(item) is dict and all(type(key) is str for key in item):
        return {"dict": dict(zip(item, parts, strict=True))}
    pairs = [[encode(key, path, tensors), part] for key, part in zip(item, parts, strict=True)]
    if isinstance(item, defaultdict) and item.default_factory in _FACTORIES.values():
        return {"default": [getattr(item.default_factory, "__name__", ""), pairs]}
    return {_TAGS.get(type(item), "pairs"): pairs}


def _encode_plain(item: Any, path: str) -> Any:
    if isinstance(item, float):
        return {"float": repr(float(item))}
    if isinstance(item, bytes):
        return {"bytes": base64.b64encode(item).decode()}
    if isinstance(item, range):
        return {"range": [item.start, item.stop, item.step]}
    if isinstance(item, PurePath):
        return {"path": str(item)}
    if isinstance(item, torch.dtype):
        return {"dtype": type_name(item)}
    what = type(item).__name__
    if isinstance(item, torch.Tensor):
        layout = "meta" if item.is_meta else type_name(item.layout)
        what = f"{layout} {type_name(item.dtype)} tensor"
    raise UsageError(
        f"{path} is a {what}, which a checkpoint cannot hold. Use "
        "tensors, arrays, numbers and text, nested in dicts, lists, tuples or sets."
    )


def decode(item: Any, tensors: Mapping[str, FileBytes], lazy: bool = False) -> Any:
    """If `lazy`, dense tensors are not read, and their entries in `tensors` stand for them."""
    if isinstance(item, list):
        return [decode(part, tensors, lazy) for part in item]
    if not isinstance(item, dict):
        return item
    ((tag, body),) = item.items()
    if tag == "tensor":
        return tensors[body] if lazy else tensors[body].read()
    if tag in ("array", "scalar"):
        array = decode(body, tensors).numpy()
        return array if tag == "array" else array[()]
    if tag == "sparse":
        *parts, is_coalesced = decode(body, tensors)
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced)
    if tag == "dict":
        return {key: decode(part, tensors, lazy) for key, part in body.items()}
    body = decode(body, tensors, lazy)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(body))
    return (_SEQUENCES.get(tag) or _MAKERS[tag])(body)


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch)[name], torch.dtype):
        raise TypeError(name)
    return dtype


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "path": Path,
    "dtype": _dtype_named,
    "range": lambda body: range(*body),
    "deque": lambda body: deque(*body),
    "default": lambda body: defaultdict(_FACTORIES[body[0]], body[1]),
}
