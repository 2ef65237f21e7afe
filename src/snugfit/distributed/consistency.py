"""Stops workers that are not doing the same job, and says how they differ."""

import hashlib
import json
from collections.abc import Mapping

import torch

from snugfit.distributed.process_group import Workers
from snugfit.errors import WorkerError
from snugfit.weights.fingerprints import fingerprint, indented_lines

Facts = Mapping[str, str]
"""Maps a subject to its value in words, as "the learning rate" to "0.01"."""

_DIGEST_CHARACTERS = 8


def digest_of(facts: Facts) -> str:
    return hashlib.sha256(json.dumps(sorted(facts.items())).encode()).hexdigest()


def require_same(workers: Workers, facts: Facts, about: str, advice: str) -> None:
    """Raise on every worker if their `facts` differ. Only digests are sent if they agree."""
    doing = f"comparing {about}"
    if len(set(workers.gather(doing, digest_of(facts)))) == 1:
        return
    first, *others = workers.gather(doing, dict(facts))
    lines = [
        f"{name} is {first.get(name, 'missing')} on worker 0, and "
        f"{other.get(name, 'missing')} on worker {rank}"
        for rank, other in enumerate(others, start=1)
        for name in first | other
        if first.get(name) != other.get(name)
    ]
    workers.have_failed = True
    raise WorkerError(f"The workers disagree on {about}:\n{indented_lines(lines)}{advice}")


def facts_of_model(model: torch.nn.Module) -> Facts:
    """Buffers that are not persistent are left out: they round differently on other CPUs."""
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            dtype, shape, digest = fingerprint(tensor)
            found[name] = f"{dtype} {shape} with the checksum {digest[:_DIGEST_CHARACTERS]}"
    return found
