"""Finds a model's stop tokens, and the special tokens that its output head cannot generate."""

import json
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassFieldValidationError
from torch.nn import functional as F

from snugfit.models import model_files
from snugfit.models.model_files import Source
from snugfit.paths import GENERATION_NAME

# The head's rows for tokens that were never trained stay nearly equal, or nearly zero.
_LEAST_DISTANCE, _LEAST_NORM_SHARE = 0.1, 0.01
_COMPARED_ROWS = 256


def token_ids(ids: Any) -> list[int]:
    """Make a list of a configuration's token ids, which may be one, several or none."""
    return [n for n in (ids if isinstance(ids, list | tuple) else [ids]) if type(n) is int]


def stops_of(source: Source, config: Any) -> set[int]:
    with model_files.opening(source, "generation settings"):
        path = model_files.file_of(source, GENERATION_NAME, fetch=True)
        own = json.loads(path.read_bytes()).get("eos_token_id") if path else None
    return set(token_ids(own) or token_ids(getattr(config.get_text_config(), "eos_token_id", None)))


def add_stops(model: Any, usage: Mapping[str, Any]) -> bool:
    """Add the stop tokens that a run taught to the base's own. Return False if there are none."""
    stops, settings = token_ids(usage.get("stops")), getattr(model, "generation_config", None)
    if not stops or settings is None:
        return False
    every = list(dict.fromkeys([*token_ids(settings.eos_token_id), *stops]))
    # Another list, though equal, would cost a planned step a new trace.
    if every != settings.eos_token_id:
        settings.eos_token_id = every
    # Some tools read only the model's configuration. A few config classes take only one token.
    with suppress(StrictDataclassFieldValidationError):
        model.config.get_text_config().eos_token_id = settings.eos_token_id
    return True


def untrained(head: torch.Tensor, marks: Sequence[int], reserved: Sequence[int]) -> list[int]:
    """Return the `marks` (special tokens) whose head rows are nearly zero or a `reserved` token's.

    No hidden state scores such a token above the tokens that it resembles, so an adapter on the
    layers before the head cannot teach it. The head's last rows, often padding, count as reserved.
    """
    count = len(head)
    others = [
        *[n for n in reserved if n < count][-_COMPARED_ROWS:],
        *range(max(count - 8, 0), count),
    ]
    usual = list(range(0, count, max(count // _COMPARED_ROWS, 1)))
    own, rest, ordinary = (_rows(head, ids) for ids in (marks, others, usual))
    norms, typical = own.norm(dim=1), ordinary.norm(dim=1).median()
    distances = torch.cdist(own, rest, compute_mode="donot_use_mm_for_euclid_dist")
    distances[torch.tensor(marks)[:, None] == torch.tensor(others)] = torch.inf
    is_alike = distances.amin(1) <= _LEAST_DISTANCE * typical
    is_empty = norms <= _LEAST_NORM_SHARE * typical
    return [mark for mark, is_lost in zip(marks, is_alike | is_empty, strict=True) if is_lost]


def start_like(adapted_head: Any, ends: Sequence[int], known: Set[int]) -> None:
    """Initialize a new LoRA on the output head so that `ends` score like a `known` stop token.

    The model then applies to `ends` what it knows of where a text may end. Each of `ends` takes one
    of the adapter's ranks, and no other token's score changes.
    """
    table = adapted_head.get_base_layer().weight
    if not (ends and known and min(known) < len(table)):
        return
    (down,), (up,) = adapted_head.lora_A.values(), adapted_head.lora_B.values()
    (scale,) = adapted_head.scaling.values()
    gaps = _rows(table, [min(known)]) - _rows(table, ends)
    with torch.no_grad():
        for rank, (row, end, gap) in enumerate(zip(down.weight, ends, gaps, strict=False)):
            if (share := gap.norm() / row.norm()) > 0:
                row.copy_(gap / share)
                up.weight[end, rank] = share / scale


def _rows(table: torch.Tensor, ids: Sequence[int]) -> torch.Tensor:
    """Look rows up as an embedding, so that a stored weight reads only those rows."""
    return F.embedding(torch.tensor(ids), table.detach()).float()
