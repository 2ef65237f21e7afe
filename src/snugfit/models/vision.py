"""Runs a vision-language model on features that its tower has already made.

A batch has those of each token, which are zeros for text. They stand in for the embeddings of the
images' tokens, so a batch's sizes depend on its length alone.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from snugfit.models.adapters import base_of
from snugfit.patching import attribute_replaced

Batch = Mapping[str, torch.Tensor]

FEATURES, IS_IMAGE, POSITIONS = "image_features", "is_image", "positions"
# Qwen3-VL adds these to the outputs of its first layers.
_DEEP = "deepstack_features"


class _Reached(Exception):
    """Carries what the text model was called with."""


def image_id_of(config: Any) -> int | None:
    found = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((number for number in found if isinstance(number, int)), None)


def tower_inputs(model: Any, processed: Batch) -> dict[str, torch.Tensor]:
    names = inspect.signature(base_of(model).base_model.get_image_features).parameters
    return {name: tensor for name, tensor in processed.items() if name in names}


def tower_output(model: Any, batch: Batch) -> dict[str, Any]:
    output = base_of(model).base_model.get_image_features(**batch, return_dict=True)
    return {name: output[name] for name in ("pooler_output", _DEEP) if output.get(name) is not None}


def features_in(output: Mapping[str, Any]) -> torch.Tensor:
    """By token, by the level at which they enter the text model, and by channel."""

    def joined(parts: Any) -> torch.Tensor:
        parts = [parts] if torch.is_tensor(parts) else parts
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])

    return torch.stack([*map(joined, (output["pooler_output"], *output.get(_DEEP, ())))], 1)


def positions_of(model: Any, inputs: Batch, layout: Mapping[str, Any]) -> torch.Tensor | None:
    """By token and by axis, for a model whose positions follow its images' rows and columns."""
    if (method := getattr(base_of(model).base_model, "get_rope_index", None)) is None:
        return None
    given = {name: tensor[None] for name, tensor in inputs.items()}
    given |= {name: torch.tensor(numbers) for name, numbers in layout.items()}
    names = inspect.signature(method).parameters
    positions: torch.Tensor = method(**{name: t for name, t in given.items() if name in names})[0]
    return positions[:, 0].T


def call(model: Any, batch: Batch, **options: Any) -> Any:
    given = {name: t for name, t in batch.items() if name not in (FEATURES, IS_IMAGE, POSITIONS)}
    if POSITIONS in batch:
        options["position_ids"] = batch[POSITIONS].permute(2, 0, 1)
    # Some models' vocabularies lack the image's token.
    if (image_id_of(model.config) or 0) >= model.config.get_text_config().vocab_size:
        given["input_ids"] = given["input_ids"].where(~batch[IS_IMAGE], 0)
    with _fed(base_of(model), batch[FEATURES], batch[IS_IMAGE][..., None]):
        return model(**given, **options)


@contextmanager
def _fed(model: Any, features: torch.Tensor, is_image: torch.Tensor) -> Iterator[None]:
    def embedded(own: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        found: torch.Tensor = own(*args, **kwargs)
        return (
            features[:, :, 0].to(found.dtype).where(is_image, found) if found.dim() == 3 else found
        )

    def deepened(own: Any, level: int, *args: Any, **kwargs: Any) -> torch.Tensor:
        found: torch.Tensor = own(*args, **kwargs)
        return found + features[:, :, level].to(found.dtype)

    with ExitStack() as stack:
        table = model.get_input_embeddings()
        stack.enter_context(attribute_replaced(table, "forward", partial(embedded, table.forward)))
        for level in range(1, features.shape[2]):
            layer = model.get_decoder().layers[level - 1]
            stack.enter_context(
                attribute_replaced(layer, "forward", partial(deepened, layer.forward, level))
            )
        yield


@torch.no_grad()
def takes_features(model: Any, processed: Batch, output: Mapping[str, Any], batch: Batch) -> bool:
    """Whether its text model gets the same from this `batch` as from the `processed` pixels.

    `output` is its tower's for those. No layer is run.
    """
    base, calls = base_of(model), list[dict[str, Any]]()

    def note(*_args: Any, **kwargs: Any) -> None:
        calls.append(kwargs)
        raise _Reached

    own = {
        name: tensor
        for name, tensor in processed.items()
        if name not in ("attention_mask", "labels")
    }
    tower = attribute_replaced(
        base.base_model, "get_image_features", lambda *_a, **_k: _Output(**output)
    )
    # Such a call may leave a note of its positions in the model.
    notes = {name: found for name, found in vars(base.base_model).items() if found is None}
    with attribute_replaced(base.get_decoder(), "forward", note), tower:
        for attempt in (partial(model, **own), partial(call, model, batch)):
            with suppress(_Reached, AttributeError, TypeError, ValueError, RuntimeError):
                attempt(use_cache=False)
            vars(base.base_model).update(notes)
    if len(calls) < 2:
        return False
    known = {"visual_pos_masks"} if _DEEP in output else set()
    wanted = {name: t for name, t in calls[0].items() if torch.is_tensor(t) and name not in known}
    return "inputs_embeds" in wanted and all(
        _is_same(t, calls[1].get(n)) for n, t in wanted.items()
    )


def _is_same(wanted: torch.Tensor, found: Any) -> bool:
    return torch.is_tensor(found) and found.shape == wanted.shape and torch.allclose(found, wanted)


class _Output(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        return self.get(name)
