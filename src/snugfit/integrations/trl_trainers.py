"""Lets one trace serve all the steps of one of TRL's trainers.

What they log inside a step becomes a result of the step, and is logged after it. So it is logged
once even in a step that is traced, and no trace has to wait for its values.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit.patching import entries_replaced

# Where TRL's trainers add up what they log.
_METRICS, _TOKENS = "_metrics", "_total_train_tokens"
_HEAD_COLUMNS, _NARROW_COLUMNS = "_CHUNKED_LOGPROB_CHUNK_SIZE", 4096

Records = list[tuple[Any, Any, Any]]
"""Metrics, a count of tokens, and the arguments of the call of `log` that followed them, if any."""


def hiding_totals(trainer: Any) -> AbstractContextManager[None]:
    """The totals change in every step, and what the step adds to them is recorded instead."""
    stand_ins = {_METRICS: None, _TOKENS: 0} if _is_trls(trainer) else {}
    return entries_replaced(vars(trainer), stand_ins)


def narrow_head(trainer: Any) -> AbstractContextManager[None]:
    """TRL computes its head in chunks of the vocabulary, which no plan can make smaller.

    At its own width, a few thousand tokens take over a gibibyte. Narrower ones agree to rounding.
    """
    library = sys.modules.get("trl.trainer.utils") if _is_trls(trainer) else None
    return entries_replaced(vars(library) if library else {}, {_HEAD_COLUMNS: _NARROW_COLUMNS})


def stop_checkpointing(trainer: Any) -> None:
    """A planned step ignores checkpointing, and the trainer's next `train` turns it on again.

    TRL would switch it off and on around each reference and generation, which gives each layer a
    new function and the embedding one more hook.
    """
    model = trainer.model
    # transformers has renamed these.
    kind = "activation" if hasattr(model, "is_activation_checkpointing") else "gradient"
    if _is_trls(trainer) and getattr(model, f"is_{kind}_checkpointing", False):
        getattr(model, f"{kind}_checkpointing_disable")()


def with_tensor_labels(trainer: Any, inputs: Any) -> Any:
    """KTO's labels are a list, and the sizes of its two groups can be counted only in a tensor."""
    if _is_trls(trainer) and isinstance(inputs, Mapping) and type(inputs.get("label")) is list:
        return {**inputs, "label": torch.tensor(inputs["label"], device=trainer.args.device)}
    return inputs


@contextmanager
def recording(trainer: Any) -> Iterator[Records]:
    """The records are complete on exit. Another library's trainer has none."""
    table, records = vars(trainer), Records()
    if not _is_trls(trainer):
        yield records
        return

    def record(call: object) -> None:
        records.append((table[_METRICS], table.get(_TOKENS, 0), call))
        table.update({name: empty for name, empty in _no_totals().items() if name in table})

    # `log` empties the totals, so each call waits until those before it have been added.
    stand_ins = _no_totals() | {"log": lambda *args, **kwargs: record((args, kwargs))}
    with entries_replaced(table, stand_ins), _MetricsAsTensors():
        yield records
        record(None)


def replay(trainer: Any, records: Records) -> None:
    table = vars(trainer)
    for metrics, tokens, call in records:
        earlier = table.get(_TOKENS, 0)
        if _TOKENS in table:
            table[_TOKENS] += int(tokens)
        for mode, logged in metrics.items():
            for name, values in logged.items():
                table[_METRICS][mode][name] += [float(value) for value in values]
            if "num_tokens" in logged:
                table[_METRICS][mode]["num_tokens"] = [earlier + int(logged["num_tokens"][-1])]
        if call:
            trainer.log(*call[0], **call[1])


def _no_totals() -> dict[str, Any]:
    metrics = {mode: defaultdict[str, list[Any]](list) for mode in ("train", "eval")}
    return {_METRICS: metrics, _TOKENS: 0}


def _is_trls(trainer: object) -> bool:
    kinds = type(trainer).__mro__
    return _METRICS in vars(trainer) and any(kind.__module__.startswith("trl.") for kind in kinds)


class _MetricsAsTensors(TorchFunctionMode):
    """TRL reads each metric that it logs with `.item()`, which would stop a trace."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.item:
            caller = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
            if caller.startswith("trl.trainer."):
                return args[0].detach().reshape(())
        return function(*args, **(kwargs or {}))
