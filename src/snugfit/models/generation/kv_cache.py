"""A key-value cache of fixed size, so that one graph serves every position.

A step only reads the cache, and returns the keys and values that it made. So the planner may page
the cache like any frozen weight.
"""

import inspect
import math
import os
import warnings
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, EncoderDecoderCache

from snugfit.devices.interface import Device
from snugfit.devices.registry import device_of
from snugfit.errors import CaptureError, SnugfitWarning
from snugfit.graph import operations as ops
from snugfit.models.adapters import base_of
from snugfit.models.generation.sampling import DecoderSize
from snugfit.sizes import MIB, Limit
from snugfit.tracing.graph_breaks import Untraceable
from snugfit.tracing.model_call import LossFunction, evaluating
from snugfit.tracing.pytree import moved_to
from snugfit.tracing.tracer import TraceRequest, trace
from snugfit.weights import scratch
from snugfit.weights.pinned_memory import PinnedFile

KeyValues = list[tuple[torch.Tensor, torch.Tensor]]

# Three traces, their plans and an arena.
_PLANNING_BYTES = 192 * MIB
_MOST_ROWS = 32
_TOLERANCE, _NARROW_TOLERANCE = 3e-3, 0.3
# The `layer_types` for which transformers caches a state, and not only keys and values.
_RECURRENT = frozenset({"conv", "hybrid", "hybrid_sliding", "linear_attention"})


class _Layer(CacheLayerMixin):
    """Sees the `held` keys and values, with this step's at `positions`. Masks do any sliding."""

    is_compileable, is_sliding = True, False

    def __init__(self, held: Any, positions: torch.Tensor, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._held, self._positions, self._length = held, positions, length
        self.made: KeyValues = []
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Nothing is allocated here."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        made = (key_states, value_states)
        self.made.append(made)
        held = self._held or [t.new_zeros((*t.shape[:2], self._length, t.shape[3])) for t in made]
        keys, values = (
            old.index_copy(2, self._positions, new) for old, new in zip(held, made, strict=True)
        )
        self.keys, self.values = keys, values
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length, 0

    def get_seq_length(self) -> Any:
        return self._positions[0]

    def get_max_length(self) -> int:
        return self._length

    get_max_cache_shape = get_max_length


class _SourceLayer(_Layer):
    """The keys and values of an encoder's output, which are made once if they are not `held`."""

    def __init__(self, held: Any, positions: torch.Tensor) -> None:
        super().__init__(held, positions, held[0].shape[2] if held else 0)
        self.keys, self.values = held or (None, None)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.made.append((key_states, value_states))
        return key_states, value_states

    def get_seq_length(self) -> Any:
        return self._length


def layer_count(model: Any) -> int:
    """The layers that make keys and values of their own."""
    config = model.config.get_text_config(decoder=True)
    return getattr(config, "num_hidden_layers", 0) - getattr(config, "num_kv_shared_layers", 0)


def argument_for(model: Any) -> str:
    """The name under which the model takes a cache. transformers has changed it."""
    base = base_of(model)
    return "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"


def with_source(cache: Any, held: KeyValues, positions: torch.Tensor) -> Any:
    """A decoder's `cache`, joined with one for its attention to the encoder."""
    pairs = (held[number] if held else None for number in range(len(cache.layers)))
    return EncoderDecoderCache(cache, Cache(layers=[_SourceLayer(p, positions) for p in pairs]))


def reason_of(error: CaptureError) -> str:
    return error.cause if isinstance(error, Untraceable) else str(error).rstrip(".")


def warn_of_none(reason: str) -> None:
    warnings.warn(
        f"This model cannot use a key-value cache of fixed size ({reason}), so each token reads "
        "the whole text again.",
        SnugfitWarning,
        stacklevel=3,
    )


def is_misread(found: torch.Tensor, wanted: torch.Tensor, precision: str) -> bool:
    """Whether scores that were `found` with a cache differ by more than rounding."""
    tolerance = _TOLERANCE if precision == "float32" else _NARROW_TOLERANCE
    return bool((found - wanted).std() > tolerance * wanted.std())


def cache_for(held: KeyValues, layers: int, positions: torch.Tensor, length: int) -> Any:
    """With nothing `held`, the cache is all zeros: that serves to find its shapes."""
    pairs = (held[number] if held else None for number in range(layers))
    return Cache(layers=[_Layer(pair, positions, length) for pair in pairs])


def made_by(cache: Any) -> KeyValues:
    """Raises ValueError if the model did not use the cache as plain attention does."""
    if any(len(layer.made) != 1 for layer in cache.layers):
        raise ValueError("not every layer keeps one key and one value for each token")
    return [layer.made[0] for layer in cache.layers]


def spare_bytes(budget: Limit | None, device: Device) -> float:
    """What may be filled before planning. With no budget, half of what is available."""
    limit = math.inf if budget is None else budget
    if limit == "min":
        return 0
    return min(limit - device.held_bytes() - _PLANNING_BYTES, device.available_bytes() / 2)


def likes(model: Any, forward: LossFunction, batch: Any, length: int) -> list[torch.Tensor]:
    """Meta tensors for a cache of this length. `forward` gives scores, and then `KeyValues`."""
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    if _RECURRENT.intersection(kinds):
        raise CaptureError("it has recurrent layers")
    with evaluating(model):
        batch = moved_to(device_of(model).place, batch)
        traced = trace(TraceRequest(model, batch, forward, forward_only=True, fuse=True))
    _, *made = (op.args[1] for op in traced.symbolic.graph.operations if op.name == ops.RESULT)
    return [
        torch.empty(
            (*v.shape[:2], length, v.shape[3]), dtype=getattr(torch, v.dtype), device="meta"
        )
        for v in made
    ]


def room_and_rows(
    budget: Limit | None,
    device: Device,
    likes: list[torch.Tensor],
    size: DecoderSize,
    copies: int = 1,
) -> tuple[float, int]:
    """The memory for a cache, and how many texts to write at once, if each has these `likes`.

    A step makes so many `copies` of the cache. There is at least one row.
    """
    if size.is_paged:
        return 0, min(size.prompts, _MOST_ROWS)
    room_bytes = spare_bytes(budget, device)
    fitting = int(room_bytes / copies // sum(scratch.space_for(like.nbytes) for like in likes))
    return room_bytes, max(min(size.prompts, _MOST_ROWS, fitting), 1)


def allocate(
    likes: list[torch.Tensor],
    room_bytes: float,
    folder: str | os.PathLike[str] | None,
    device: Device,
) -> KeyValues:
    """Zeros like each key and value in turn: paged if they need more than the room, and can be."""
    nbytes = sum(scratch.space_for(like.nbytes) for like in likes)
    if nbytes <= room_bytes or not device.can_page_in_place:
        tensors = [torch.zeros_like(like, device=device.place) for like in likes]
    else:
        mapping: scratch.AddressableFile = (
            PinnedFile(device, nbytes)
            if not device.is_host
            else scratch.ScratchMapping(scratch.scratch_folder(folder), nbytes)
        )
        tensors = [mapping.take(like.nbytes).view(like.dtype).view(like.shape) for like in likes]
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def store(held: KeyValues, made: KeyValues, places: torch.Tensor) -> None:
    """Writes as many of the first keys and values that were `made` as there are `places`."""
    for pair, fresh in zip(held, made, strict=True):
        for old, new in zip(pair, fresh, strict=True):
            old.index_copy_(2, places.to(old.device), new[:, :, : len(places)].to(old.device))
        # Writing to a paged cache brings in the pages around the place.
        scratch.release()
