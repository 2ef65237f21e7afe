"""Turns the error that stopped a trace into its cause, its place and a remedy."""

import inspect
import traceback
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path

import torch

from snugfit.tracing.graph_breaks import GraphBreak, Untraceable, summary_of
from snugfit.tracing.guards import TraceGuard

_NOT_THE_USERS = (
    *(str(Path(torch.__file__).parent), str(Path(__file__).parents[1])),
    *(inspect.getfile(ExitStack), inspect.getfile(deepcopy)),
)

# Each key is the name of a file or a function in the traceback.
_KNOWN_REMEDIES = {
    "_detect_is_causal_mask": "Pass is_causal (or tgt_is_causal) beside the mask",
    str(Path("torch", "distributions")): "Make the distribution with validate_args=False",
}


def explained(error: BaseException, guard: TraceGuard) -> Untraceable:
    stack = guard.stack_at(error)
    if isinstance(error, GraphBreak):
        cause, remedy = error.cause, error.remedy
    else:
        cause = summary_of(error)
        remedy = "If the step runs in plain PyTorch with this batch, that operation has no trace"
    frames = traceback.extract_tb(error.__traceback__)
    trail = " ".join(f"{frame.filename} {frame.name}" for frame in frames)
    remedy = next((known for sign, known in _KNOWN_REMEDIES.items() if sign in trail), remedy)
    in_users_code = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    line = f"{in_users_code[-1].filename}:{in_users_code[-1].lineno}" if in_users_code else ""
    return Untraceable(cause, remedy, causes={stack: cause}, place=guard.place(stack), line=line)
