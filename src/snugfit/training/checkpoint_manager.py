"""Saves a run's checkpoints and its result, and resumes from them."""

import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snugfit import system
from snugfit.checkpoint import checkpoint_folder
from snugfit.checkpoint.checkpointer import Checkpointer
from snugfit.device_and_budget import Say
from snugfit.errors import UsageError
from snugfit.inference.forward_passes import ForwardPasses
from snugfit.models import export, manifests
from snugfit.models.manifests import BaseFingerprint, Manifest
from snugfit.paths import TEMPLATE
from snugfit.runtime.optimizers.updater import Updater, parameters_of
from snugfit.sizes import counted, format_size
from snugfit.training.job import Job
from snugfit.training.metrics import MetricsFile
from snugfit.training.run_folder import RunFolder, read_run
from snugfit.training.run_identity import STATE_NAME, TRAIN_STATE, RunIdentity, identity_of
from snugfit.training.train_state import TrainState
from snugfit.version import VERSION


@dataclass
class _SavedState:
    identity: RunIdentity
    state: TrainState

    def state_dict(self) -> dict[str, Any]:
        return self.identity.state_dict() | {TRAIN_STATE: self.state.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.identity.load_state_dict(state)
        if TRAIN_STATE in state:
            self.state.load_state_dict(state[TRAIN_STATE])


class CheckpointManager:
    """`saved_step` is that of the newest checkpoint, and `best` the lowest loss with its step.

    `key` names the run to trackers. All the workers call its methods, and the leader alone writes.
    """

    def __init__(
        self, folder: RunFolder, job: Job, state: TrainState, say: Say, passes: ForwardPasses
    ) -> None:
        self._workers = workers = passes.runner.workers
        self._folder, self._job, self._state, self._say = folder, job, state, say
        self._manifest = Manifest(BaseFingerprint.of(job.reference.whole), usage=job.usage())
        self.identity, self.metrics = identity_of(job), MetricsFile(folder.path)
        self.saved_step, self.saved_at, self._has_saved = 0, time.monotonic(), False
        self.best: tuple[float, int] | None = None
        self.key = secrets.token_hex(8)
        tensors = (*job.model.named_parameters(), *job.model.named_buffers())
        # A whole model's checkpoint opens without its base, and a best step undoes later ones.
        trained = {*parameters_of(state.optimizer)} if job.options.early_stopping else set()
        self._checkpointer = Checkpointer(
            folder.checkpoints,
            job.model,
            state.optimizer,
            include=[name for name, own in tensors if job.hyperparameters.full or own in trained],
            state={STATE_NAME: _SavedState(self.identity, state)}
            | ({"passes": passes} if passes.training_steps else {}),
            keep=job.options.keep,
            group=workers,
        )

    def resume(self, recorded: RunIdentity | None) -> int:
        """Returns the steps that have been taken."""
        if recorded:
            is_relabelled = self.identity.is_relabelled_since(recorded)
            is_edited = is_relabelled and self._workers.run_on_leader(
                partial(recorded.has_edited_data, self._job, self._folder.checkpoints)
            )
            check = partial(self.identity.require_same, recorded, self._folder.path, is_edited)
            self._workers.run_on_all("resuming", check)
            if is_relabelled:
                self._say(
                    "Warning: the release that began this run made other examples of its data. "
                    "It goes on with the right labels, so its loss may jump. `snugfit preview` "
                    "shows them."
                )
        self.saved_step = done = self._checkpointer.restore()
        return self._workers.own("resuming", partial(self._take_up, done))

    def _take_up(self, done: int) -> int:
        folder, job, identity = self._folder, self._job, self.identity
        if not done:
            if self.metrics.path.exists():
                self._say(f"{folder.path} has no checkpoint yet, so the run starts again.")
            return 0
        if (ahead := self._result_steps()[0]) > job.steps:
            raise UsageError(
                f"{folder.path} holds a result of step {ahead:,}, which this command would replace "
                f"with one of step {job.steps:,}. Give at least --steps {ahead}."
            )
        self._say(f"Resuming {folder.path} from step {done:,}.")
        # A longer run may reach a longer row. The others are padded as before.
        if (longest := job.longest if job.unpadded else job.lengths[-1]) > identity.lengths[-1]:
            identity.lengths.append(longest)
        if job.steps > identity.rates.steps:
            self._stretch(done)
        self.best = checkpoint_folder.best_undamaged(folder.checkpoints, done)
        return done

    def _stretch(self, done: int) -> None:
        before = self.identity.rates
        steps = self._job.steps
        peak_rate = self._job.hyperparameters.lr
        self.identity.rates = after = before.stretched(done, steps)
        rate = f"{peak_rate * after.share(done):.3g}"
        how = f"goes on from {rate}"
        if after.share(done) > before.share(done) + 1e-9:
            how = f"had all but run out, so it goes back up to {rate}"
        self._say(
            f"The run had {counted(before.steps, 'step')} and now has {steps:,}, so the rest of "
            f"its schedule is stretched. The learning rate {how}."
        )

    def begin(self, done: int, lengths: Sequence[int]) -> None:
        """Starts the run's records. Nothing in the folder changes before this call."""
        self.identity.lengths, self.saved_at = list(lengths), time.monotonic()
        self._state.start_at(done)
        self._workers.run_on_leader(partial(self._write_beginning, done))

    def _write_beginning(self, done: int) -> None:
        folder, job = self._folder, self._job
        if done < job.steps:
            self._require_disk()
        if done and isinstance(earlier := (read_run(folder.path) or {}).get("key"), str):
            self.key = earlier
        folder.describe(
            {
                "key": self.key,
                "options": job.options.given(),
                "settings": job.settings(),
                "lengths": self.identity.lengths,
                "snugfit": VERSION,
                "torch": torch.__version__,
                "processor": system.cpu_name(),
                "gpu": job.device.conditions().get("the GPU"),
                "threads": torch.get_num_threads(),
                "workers": job.worker_count,
            }
        )
        template = manifests.intact_manifest(folder.path / TEMPLATE)
        if template is None or not self._is_current(template, folder.path / TEMPLATE):
            self._publish(TEMPLATE, None)
        self._state.log.end_at(done)
        if missing := self.metrics.end_at(done):
            self._say(f"Warning: {self.metrics.path} has lost {counted(missing, 'line')}.")

    def save(self, done: int, loss: float | None = None) -> None:
        # A checkpoint must never be ahead of the metrics.
        self._workers.run_on_leader(self.metrics.flush)
        self._checkpointer.save(done, loss=loss)
        self.saved_step, self.saved_at, self._has_saved = done, time.monotonic(), True

    def check_best(self, done: int) -> None:
        """The best checkpoint may have been damaged since it was saved."""
        if self.best:
            found = self._workers.run_on_leader(
                partial(checkpoint_folder.best_undamaged, self._folder.checkpoints, done)
            )
            self.best = (found[0], found[1]) if found else None

    def write_result(self, done: int, step: int) -> bool:
        """The result is that `step`, of so many `done`. If they differ, training cannot go on.

        Returns False if the folder has the result of a later step, which then stays.
        """
        return self._workers.run_on_leader(partial(self._write_result, done, step))

    def _write_result(self, done: int, step: int) -> bool:
        reached, held = self._result_steps()
        if reached < done or (reached == done and (self._has_saved or held != step)):
            if step != done:
                self._checkpointer.restore_weights(step)
            self._publish("", step, None if step == done else done)
        return reached <= done

    def _result_steps(self) -> tuple[int, int]:
        """The step that the result's run had reached, and the result's own.

        They are 0 if it is absent, is damaged, or names a base that has moved.
        """
        path = self._folder.path
        if (manifest := manifests.intact_manifest(path)) is None:
            return 0, 0
        reached = manifest.last_step or manifest.step or 0
        stands = reached > self.saved_step or self._is_current(manifest, path)
        return (reached, manifest.step or 0) if stands else (0, 0)

    def _is_current(self, manifest: Manifest, folder: Path) -> bool:
        base = None if self._job.hyperparameters.full else self._manifest.base
        if (manifest.base, manifest.usage) != (base, self._manifest.usage):
            return False
        return base is None or export.names_base(folder, base)

    def _publish(self, inside: str, step: int | None, last_step: int | None = None) -> None:
        job = self._job

        def write(staging: Path) -> None:
            tensors = None if step is None else export.result_tensors(job.model)
            manifest = replace(self._manifest, step=step, last_step=last_step)
            export.write_result(staging, job.model, job.data.files, manifest, tensors)

        self._folder.publish(write, inside, self._say)

    def _require_disk(self) -> None:
        path, job = self._folder.path, self._job
        trained = parameters_of(optimizer := self._state.optimizer)
        trained_bytes = sum(p.nbytes for p in trained)
        whole_bytes = sum(p.nbytes for p in job.model.parameters())
        free_bytes = shutil.disk_usage(path).free
        result_bytes = whole_bytes if job.hyperparameters.full else trained_bytes
        checkpoint_bytes = result_bytes + sum(map(Updater(optimizer).state_bytes, trained))
        if free_bytes < checkpoint_bytes + result_bytes:
            raise UsageError(
                f"A checkpoint and the result need {format_size(checkpoint_bytes + result_bytes)}, "
                f"but the disk of {path} has only {format_size(free_bytes)} free. Make room, or "
                "choose another --out."
            )
        # One more is written before the oldest goes.
        most = job.options.keep + 1 + (job.data.held_out is not None)
        coming = most - len(checkpoint_folder.entries(self._folder.checkpoints))
        if free_bytes < coming * checkpoint_bytes + result_bytes:
            self._say(
                f"Warning: {most} checkpoints of {format_size(checkpoint_bytes)} may be on the "
                f"disk at once, and it has {format_size(free_bytes)} free. Make room, or lower "
                "--keep."
            )


def require_resumable(folder: RunFolder) -> None:
    if folder.has_result() and not checkpoint_folder.entries(folder.checkpoints):
        raise UsageError(
            f"{folder.path} holds a result but no checkpoint, so it cannot be resumed. "
            "To train it further, give it as MODEL, with another --out."
        )
