"""Caches the results of fake kernels, by the layouts of their arguments.

A model's blocks repeat, and working a result out takes PyTorch several times as long as making it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from snugfit import private_torch

_AS_THEY_ARE = frozenset(
    {type(None), int, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class _Uncacheable(Exception):
    pass


class _Result(NamedTuple):
    """One cached result. If it `is_view`, it shares the storage of the first argument."""

    layout: private_torch.FakeLayout
    is_view: bool


class FakeTensorCache:
    """A cache for one trace, since only the first call of each kind adds its guards on sizes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[type | None, list[_Result | None]] | None] = {}

    def call(self, kernel: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Call the kernel, which must change none of its arguments, or rebuild its result."""
        try:
            first = args[0] if args and private_torch.is_fake(args[0]) else None
            key = (kernel, _key(args), _key([*kwargs.items()]), torch.get_default_dtype())
        except _Uncacheable:
            return kernel(*args, **kwargs)
        if first is None or torch.is_inference_mode_enabled():
            return kernel(*args, **kwargs)
        if known := self._known.get(key):
            container, results = known
            made = [r and private_torch.new_fake(first, *r) for r in results]
            return container(made) if container else made[0]
        result = kernel(*args, **kwargs)
        if key not in self._known:
            self._known[key] = _described(result, first)
        return result


def _key(item: Any) -> Any:
    kind = type(item)
    if kind in _AS_THEY_ARE:
        return item
    if kind is list or kind is tuple:
        return tuple([_key(part) for part in item])
    if kind is float or kind is bool:
        return kind, item
    if kind is torch.SymInt:
        return private_torch.size_key(item)
    if (layout := private_torch.layout_of_fake(item)) is None:
        raise _Uncacheable
    return layout.dtype, _key(layout[1:])


def _described(result: Any, first: torch.Tensor) -> tuple[type | None, list[_Result | None]] | None:
    """The cache's entry, if each result views the first argument or owns just what it covers."""
    container = type(result) if type(result) in (list, tuple) else None
    found: list[_Result | None] = []
    for item in result if container else [result]:
        if item is None:
            found.append(None)
            continue
        layout = private_torch.layout_of_fake(item)
        if layout is None or item is first:
            return None
        is_view = item.untyped_storage() is first.untyped_storage()
        found.append(_Result(layout, is_view))
        if not is_view:
            rebuilt = private_torch.new_fake(first, layout, False)
            spans = ((t.storage_offset(), t.untyped_storage().nbytes()) for t in (item, rebuilt))
            if private_torch.has_other_users(item) or len(set(map(_key, spans))) > 1:
                return None
    return container, found
