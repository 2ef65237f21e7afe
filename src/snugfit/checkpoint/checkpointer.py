"""Saves what training has changed, and restores it exactly."""

import math
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import filelock
import torch

from snugfit import system
from snugfit.argument_checks import require_optimizer
from snugfit.checkpoint import (
    atomic_files,
    checkpoint_folder,
    distributed,
    optimizer_state,
    save_load,
    state_encoding,
    versioned_json,
)
from snugfit.checkpoint.model_state import Change, ModelState
from snugfit.checkpoint.retention import Pruner
from snugfit.checkpoint.save_load import OPTIMIZER, STATE, WEIGHTS, Checkpoint, Contents
from snugfit.checkpoint.stateful_objects import load_all_or_none, stateful_objects_of
from snugfit.compiler.numerics import Numerics
from snugfit.distributed.process_group import Group, workers_of
from snugfit.errors import CheckpointError, ContractError, DamageError, SnugfitWarning, UsageError
from snugfit.interrupts import uninterrupted
from snugfit.kernels.calls import in_turn
from snugfit.paths import CHECKPOINTS_KEPT
from snugfit.runtime.optimizers.several import as_one
from snugfit.step import checkpoint_link
from snugfit.weights import scratch
from snugfit.weights.safetensors_io import can_write


class Checkpointer:
    """Saves small checkpoints from which training resumes bit for bit. Create it before training.

    A checkpoint stores the tensors that are or were trainable, or that have changed, and only a
    fingerprint of the rest. It also stores the optimizer, the scheduler, the random state and any
    pending gradients.

    Args:
        directory: The folder for the checkpoints.
        model: Any module, in a plain loop or under `TrainStep`.
        optimizer: One, or a list. Without any, a restore leaves the optimizer's state out.
        scheduler: Any object with a `state_dict`.
        include: Names of frozen tensors or modules to store as well.
        state: Your own objects by name: each is a `torch.Generator`, or has a `state_dict`.
        keep: How many of the latest undamaged checkpoints to keep. The best one is also kept.
        group: As for `TrainStep`. All the workers call `save` and `restore`. The first writes one
            checkpoint for them all, which any number of workers can restore.

    Example:
        checkpoints = snugfit.Checkpointer("checkpoints", model, optimizer, scheduler)
        for number in range(checkpoints.restore(), len(batches)):
            step(batches[number])
            scheduler.step()
            checkpoints.save(number + 1)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        scheduler: Any = None,
        *,
        include: Iterable[str] = (),
        state: Mapping[str, Any] | None = None,
        keep: int = CHECKPOINTS_KEPT,
        group: Group = None,
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise UsageError(
                f"The directory comes first: a path, not a {type(directory).__name__}."
            )
        self._optimizer = as_one(optimizer)
        if self._optimizer is not None:
            require_optimizer(self._optimizer)
        self._directory = Path(directory).absolute()
        self._pruner = Pruner(self._directory, _whole_number("keep", keep, 1))
        self._model, self._workers = model, workers_of(group)
        self._distributed = distributed.DistributedCheckpoint(self._workers, model, self._optimizer)
        self._tensors = ModelState(model, [include] if isinstance(include, str) else include or ())
        self._objects = stateful_objects_of(model, scheduler, state)
        self._passed_over: list[Path] = []
        self._current: Path | None = None
        self._scheduler_kind = None if scheduler is None else type(scheduler).__name__
        if scheduler is not None:
            # Refuse a state that cannot be stored before hours are spent on training.
            state_encoding.encode(scheduler.state_dict(), "scheduler", {})

    def save(self, step: int, *, loss: float | None = None) -> Path:
        """Return the checkpoint's folder once it is on disk. The best has the lowest `loss`."""
        write = partial(self._write, _whole_number("step", step, 0), _loss_of(loss))
        name = self._distributed.with_others(self._own_part, write)
        scratch.release()
        return self._directory / name

    def _write(self, step: int, loss: float | None, others: list[Any]) -> str:
        contents, tensors = self._gather(step, loss, others)
        directory = self._directory
        outcome = "Earlier checkpoints are whole. " if checkpoint_folder.entries(directory) else ""
        with atomic_files.writing(directory, outcome), self._locked():
            contents, unwanted = self._reconcile(contents)
            path = checkpoint_folder.add(
                directory, step, lambda to: save_load.write(to, contents, tensors)
            )
            for other in unwanted:
                atomic_files.set_aside(other)
            self._passed_over, self._current = [], path
            self._pruner.prune(path)
        return path.name

    def restore(self, step: int | Literal["best"] | None = None) -> int:
        """Load the newest undamaged checkpoint, and return its step, or 0 if none was ever saved.

        Everything is checked before anything is changed. Later checkpoints that are damaged, or
        that `step` passes over, are renamed at the next save.
        """
        if step is not None and step != "best":
            step = _whole_number("step", step, 0)
        workers = self._workers
        checkpoint = workers.own("restoring", lambda: checkpoint_folder.find(self._directory, step))
        self._distributed.require_same(checkpoint, self._directory)
        if checkpoint is None:
            return 0
        with torch.inference_mode(False), torch.no_grad():
            changes = workers.own("restoring", partial(self._changes, checkpoint))
            with uninterrupted():
                workers.own("restoring", in_turn(changes))
        scratch.release()
        paths = [entry.path for entry in checkpoint_folder.entries(self._directory)]
        self._passed_over = paths[paths.index(checkpoint.path) + 1 :]
        self._current = checkpoint.path
        return checkpoint.contents.step

    def restore_weights(self, step: int) -> None:
        """Load only the model's tensors from a checkpoint. Training cannot go on from there."""
        checkpoint = checkpoint_folder.find(self._directory, _whole_number("step", step, 0))
        assert checkpoint is not None
        with torch.inference_mode(False), torch.no_grad(), uninterrupted():
            in_turn(self._tensors.changes(checkpoint))()
        scratch.release()

    def _changes(self, checkpoint: Checkpoint) -> list[Change]:
        try:
            changes = self._tensors.changes(checkpoint)
            with versioned_json.parsing(checkpoint.path / save_load.RECORD_NAME):
                states, more = self._training_changes(checkpoint)
        except ContractError as error:
            raise ContractError(f"Cannot restore {checkpoint.path}. {error}") from None
        return [partial(load_all_or_none, self._objects, states), *changes, *more]

    def _own_part(self) -> dict[str, Any]:
        """Return the state of this worker that the leader does not have."""
        return {
            "optimizer": self._optimizer and self._optimizer.state_dict(),
            "objects": {name: stateful.get() for name, stateful in self._objects.items()},
            "choices": self._numerics(),
        }

    def _numerics(self) -> dict[str, Any] | None:
        numerics = checkpoint_link.numerics_of(self._model)
        return numerics.to_record() if numerics and numerics.conditions else None

    def _reconcile(self, contents: Contents) -> tuple[Contents, list[Path]]:
        """Check against the folder. Return what to save, and the checkpoints to set aside."""
        listed = checkpoint_folder.entries(self._directory)
        unwanted = [entry.path for entry in listed if entry.path in self._passed_over]
        newest = next((entry for entry in reversed(listed) if entry.path not in unwanted), None)
        if newest is None or (newest.path == self._current and newest.step < contents.step):
            return contents, unwanted
        if newest.step > contents.step:
            raise CheckpointError(
                f"{self._directory} already holds step {newest.step}, which would hide step "
                f"{contents.step}. Call restore() to go on from it, or use another folder."
            )
        try:
            earlier = save_load.read_contents(newest.path)
        except DamageError:
            return contents, [*unwanted, newest.path]
        if newest.path == self._current:
            # A step that is saved again without a loss keeps its earlier loss.
            loss = earlier.loss if contents.loss is None else contents.loss
            return replace(contents, loss=loss), unwanted
        same_base = all(contents.base.get(name, old) == old for name, old in earlier.base.items())
        contracts = earlier.first_contract, earlier.contract
        if not same_base or contents.first_contract not in contracts:
            raise CheckpointError(
                f"{newest.path} is another model's, and would be lost. Use another folder."
            )
        return contents, [*unwanted, newest.path] if newest.step == contents.step else unwanted

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._directory.is_dir():
            self._directory.mkdir(parents=True, exist_ok=True)
            system.flush(self._directory.parent)
        try:
            with filelock.FileLock(self._directory / ".lock", timeout=0):
                yield
        except filelock.Timeout:
            raise CheckpointError(
                f"Another process is saving to {self._directory}. Give each its own folder."
            ) from None

    def _gather(
        self, step: int, loss: float | None, others: list[Any]
    ) -> tuple[Contents, dict[str, dict[str, torch.Tensor]]]:
        weights, fields = self._tensors.gather()
        if unfit := next((name for name in weights if not can_write(weights[name])), None):
            raise UsageError(f"{unfit} is sparse or of a type that safetensors cannot hold.")
        tensors: dict[str, dict[str, torch.Tensor]] = {WEIGHTS: weights, STATE: {}}
        named = optimizer_state.named_parameters(self._model, self._optimizer)
        optimizer = None
        if self._optimizer:
            tensors[OPTIMIZER] = {}
            parts = [other["optimizer"] for other in others]
            optimizer = optimizer_state.encode(self._optimizer, named, tensors[OPTIMIZER], parts)
        gradients = {n: p.grad for n, p in named.items() if p.is_leaf and p.grad is not None}

        def encoded(objects: Mapping[str, Any]) -> dict[str, Any]:
            return {
                n: state_encoding.encode(found, n, tensors[STATE]) for n, found in objects.items()
            }

        state: dict[str, Any] = {
            "objects": encoded({name: stateful.get() for name, stateful in self._objects.items()}),
            "scheduler_kind": self._scheduler_kind,
            "gradients": state_encoding.encode(gradients, "the gradients", tensors[STATE]),
            "choices": self._numerics(),
        }
        if others:
            own = [{"objects": encoded(o["objects"]), "choices": o["choices"]} for o in others]
            state[distributed.WORKERS] = self._distributed.record(own, named)
        return Contents(step, loss, optimizer=optimizer, state=state, **fields), tensors

    def _training_changes(self, checkpoint: Checkpoint) -> tuple[dict[str, Any], list[Change]]:
        """Return the objects' states, and changes for the optimizer, gradients and numerics."""
        contents, tensors, model = checkpoint.contents, checkpoint.tensors, self._model
        own, changes = self._distributed.own_part(contents.state)
        objects = own["objects"]
        named = optimizer_state.named_parameters(model, self._optimizer)
        lacking = [name for name in self._objects if name not in objects]
        if self._optimizer and contents.optimizer is None:
            lacking.insert(0, "the optimizer")
        if lacking:
            raise ContractError(
                f"It was saved without {', '.join(lacking)}. Leave that out to restore the rest."
            )
        if self._scheduler_kind not in (None, kind := contents.state["scheduler_kind"]):
            raise ContractError(
                f"The scheduler is {self._scheduler_kind}, and was {kind}. Make it as it was, or "
                "leave it out."
            )
        if self._optimizer:
            if unused := [name for name in objects if name not in self._objects]:
                warnings.warn(
                    f"{checkpoint.path} also holds {', '.join(unused)}, which this Checkpointer "
                    "was not given. Training will not go on exactly.",
                    SnugfitWarning,
                    stacklevel=3,
                )
            is_own = partial(self._distributed.divide, contents.state, named)
            changes.append(
                optimizer_state.optimizer_change(
                    model, self._optimizer, contents.optimizer, tensors[OPTIMIZER], is_own
                )
            )
        gradients = state_encoding.decode(contents.state["gradients"], tensors[STATE], lazy=True)
        # The workers' gradients are added up, so only one may have them.
        pending = gradients if self._workers.is_leader else {}
        changes.append(optimizer_state.gradients_change(model, named, pending))
        if own["choices"]:
            numerics = Numerics.from_record(own["choices"])
            changes.append(lambda: checkpoint_link.restore_numerics(model, numerics))
        states = {n: state_encoding.decode(objects[n], tensors[STATE]) for n in self._objects}
        return states, changes


def _loss_of(given: Any) -> float | None:
    try:
        return float(given) if given is not None and math.isfinite(given) else None
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"loss must be one number, not {given!r}.") from None


def _whole_number(name: str, given: Any, least: int) -> int:
    if not hasattr(given, "__index__") or isinstance(given, bool) or operator.index(given) < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {given!r}.")
    return operator.index(given)
