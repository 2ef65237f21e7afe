"""Finds out whether a causal language model can read texts end to end, and if not, why not."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.blocks import outermost_blocks
from snugfit.data import token_rows
from snugfit.errors import SnugfitError
from snugfit.graph import operations as ops
from snugfit.models import end_to_end
from snugfit.models.adapters import base_of
from snugfit.step.eval_step import CommandEvalStep

_MIXING = "its layers would mix them"
_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention"}
_TRIED_TOKENS, _SHARED_TOKENS, _TOLERANCE = 8, 2, 3e-3


def obstacle(model: Any, text: Sequence[int] | None = None) -> str | None:
    """A model that has its weights is tried on a `text`. Any other is only traced."""
    return _declared_obstacle(model) or _tried_obstacle(model, text)


def _declared_obstacle(model: Any) -> str | None:
    config, base = model.config.get_text_config(), base_of(model)
    has_layers = _ATTENDING.issuperset(getattr(config, "layer_types", None) or ())
    if not (base.is_backend_compatible() and has_layers) or config.sub_configs:
        return _MIXING
    if base is not model and model.active_peft_config.is_prompt_learning:
        return "it has a learned prompt"
    if "logits_to_keep" not in inspect.signature(base.forward).parameters:
        return _MIXING
    if getattr(config, "attn_logit_softcapping", None):
        return "its attention has a softcap"
    if model.training and getattr(config, "layerdrop", 0):
        return "it drops layers"
    if model.training and getattr(config, "output_router_logits", False):
        return "its router's loss depends on the batch's layout"
    training = (module for module in model.modules() if module.training)
    shares = (getattr(m, n, 0) for m in training for n in ("attention_dropout", "attn_dropout"))
    return "its attention has dropout" if any(getattr(s, "p", s) for s in shares) else None


def has_dropout(model: Any) -> bool:
    """Examples that share a prefix would share its masks."""
    settings = model.config.get_text_config().to_dict()
    rates = (n for name, n in settings.items() if "drop" in name and type(n) is float)
    return any(rates) or any(m.p for m in model.modules() if isinstance(m, torch.nn.Dropout))


def _tried_obstacle(model: Any, text: Sequence[int] | None) -> str | None:
    """Scores the start of a text alone, and after another text with which it shares a prefix."""
    ids = ([*(text or [1])] * _TRIED_TOKENS)[:_TRIED_TOKENS]
    others = [*ids[:_SHARED_TOKENS], *(n ^ 1 if n > 1 else 2 for n in ids[_SHARED_TOKENS:])]
    highest, marks = max(ids), [position > _SHARED_TOKENS for position in range(len(ids))]
    examples = [([min(n, highest) for n in tokens], [*map(int, marks)]) for tokens in (others, ids)]
    batch = token_rows.batch_of(examples, shares_prefix=True)
    del batch["labels"]
    # So few tokens take less than any budget that the model can be run in.
    step = CommandEvalStep(model, fn=_scores, dynamic=False)
    try:
        with _first_blocks(model), warnings.catch_warnings(action="ignore"):
            given = (torch.tensor([ids]), batch)
            step.keeps_mode = has_dropout(model)
            operations = step.graph_of(given).operations
            step.keeps_mode = False
            scores = text and step(given)
    except (
        SnugfitError,
        RuntimeError,
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
    ) as error:
        causes = (error, error.__cause__, error.__context__)
        named = (str(cause) for cause in causes if isinstance(cause, NotImplementedError))
        return next(named, "it cannot take another kind of attention")
    finally:
        step.release()
    if any(operation.name in ops.OPAQUE for operation in operations):
        return "a part of it runs eagerly"
    if not scores:
        return None
    # A model may rule tokens out with scores of minus infinity.
    found, wanted = (x.where(x != -torch.inf, 0) for x in scores)
    return None if (found - wanted).std() <= _TOLERANCE * wanted.std() else _MIXING


def _scores(model: Any, given: Any) -> tuple[torch.Tensor, torch.Tensor]:
    ids, batch = given
    found = end_to_end.call(model, batch, end_to_end.within_row(_TRIED_TOKENS))
    wanted = model(input_ids=ids, use_cache=False)
    return found.logits[0, -1].float(), wanted.logits[0, -1].float()


@contextmanager
def _first_blocks(model: Any) -> Iterator[None]:
    """Leaves the model with two blocks, or as many as include one of each kind."""
    count = (config := model.config.get_text_config()).num_hidden_layers
    lists: list[Any] = [block.container for block in outermost_blocks(model)]
    blocks = next((found for found in lists if len(found) == count), torch.nn.ModuleList())
    names = getattr(config, "layer_types", None) or [""] * count
    kinds = [
        (name, *map(type, block.modules())) for name, block in zip(names, blocks, strict=False)
    ]
    kept = max([1, *map(kinds.index, kinds)]) + 1
    rest = list(blocks[kept:])
    del blocks[kept:]
    try:
        yield
    finally:
        blocks.extend(rest)
