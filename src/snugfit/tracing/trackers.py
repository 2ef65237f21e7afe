"""The experiment trackers whose records are held back until a step's last run."""

import sys
from collections.abc import Iterator

# Where each one's records pass. `wandb.log` is bound early, so `Run.log` would be missed.
_METHODS = (
    ("torch.utils.tensorboard.writer", "FileWriter", "add_event"),
    ("tensorboardX.writer", "FileWriter", "add_event"),
    ("wandb.sdk.wandb_run", "Run", "_log"),
    ("trackio.run", "Run", "log"),
    ("mlflow.tracking.client", "MlflowClient", "log_metric"),
    ("mlflow.tracking.client", "MlflowClient", "log_batch"),
)
_MODULES = frozenset(module for module, _, _ in _METHODS)


def tracker_methods() -> Iterator[tuple[type, str]]:
    """The classes of those that have been imported, each with the name of a method."""
    for module, kind, name in _METHODS:
        owner = vars(sys.modules[module]).get(kind) if module in sys.modules else None
        if owner and name in vars(owner):
            yield owner, name


def is_tracker(item: object) -> bool:
    """Its own threads change its state, which so must never be rolled back."""
    return type(item).__module__ in _MODULES
