"""Runs a job's steps from where it left off, evaluates, and saves however it ends."""

import math
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol

import torch

from snugfit.checkpoint.distributed import draw_apart
from snugfit.compiler.numerics import Numerics
from snugfit.compiler.resources import Setting
from snugfit.data.batches import Batch, split_batch
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.errors import (
    BudgetError,
    CheckpointError,
    NonFiniteError,
    SnugfitError,
    UsageError,
    WorkerError,
    without_traceback,
)
from snugfit.interrupts import uninterrupted
from snugfit.models import export
from snugfit.paths import REPORT_NAME
from snugfit.sizes import counted, format_size
from snugfit.step.train_step import TrainStep
from snugfit.training import distributed, fitting, forecast, reporting
from snugfit.training.autotune_cache import AutotuneCache
from snugfit.training.checkpoint_manager import CheckpointManager, require_resumable
from snugfit.training.evaluation import FREE_BYTES, Evaluator
from snugfit.training.job import Job, Update
from snugfit.training.metrics import Metrics
from snugfit.training.placing import placed_job
from snugfit.training.preparing import prepare
from snugfit.training.refusals import QuantizingRefusal, for_whole_job
from snugfit.training.report_details import ReportDetails
from snugfit.training.run_folder import RunFolder, check_report
from snugfit.training.run_identity import RunIdentity, recorded_identity
from snugfit.training.settings import Settings, budget_in_bytes
from snugfit.training.streams import Dataset
from snugfit.training.train_state import TrainState


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def progress(self, metrics: Metrics, steps: int, budget_bytes: int | None) -> None: ...

    def evaluating(self, done: int, examples: int) -> None: ...

    def working(self, what: str, share: float) -> None: ...


def train(settings: Settings, reporter: Reporter, workers: Workers = ALONE) -> None:
    settings = workers.own("finding the device", partial(placed_job, settings, reporter.say))
    distributed.require_same_settings(settings, workers)
    with distributed.shared_folder(settings, workers) as folder:
        recorded = recorded_identity(folder.checkpoints)
        workers.led(partial(require_resumable, folder))
        try:
            job = _prepared(settings, reporter, recorded, workers)
            _Training(job, folder, reporter, workers).run(recorded)
        except SnugfitError:
            if workers.is_leader and not folder.has_trained():
                folder.discard()
            raise


def _prepared(
    settings: Settings, reporter: Reporter, recorded: RunIdentity | None, workers: Workers
) -> Job:
    """If quantizing refuses the budget, the one that is named is enough for training too."""
    refusal: BudgetError
    try:
        return prepare(settings, reporter.say, True, recorded, reporter.working, workers)
    except QuantizingRefusal as error:
        # With a GPU, quantizing has the host's budget and training the GPU's.
        if settings.is_on_gpu or not workers.is_leader:
            raise
        refusal = without_traceback(error)
    reporter.say("The budget is too small to quantize in. Finding one that suits training too...")
    raise for_whole_job(refusal, forecast.smallest_budget(settings, recorded, workers.size))


class _Step(TrainStep):
    def __init__(self, between_bytes: int, *arguments: Any, **options: Any) -> None:
        self._between_bytes = between_bytes
        super().__init__(*arguments, **options)

    def _adjusted(self, setting: Setting) -> Setting:
        return replace(setting, between_bytes=self._between_bytes)

    @property
    def numerics(self) -> Numerics:
        return self._setting.numerics


class _Training:
    def __init__(self, job: Job, folder: RunFolder, reporter: Reporter, workers: Workers) -> None:
        self._job, self._folder, self._reporter, settings = job, folder, reporter, job.settings
        self._workers = workers
        self._learning = learning = TrainState(job, folder.path, reporter.say)
        self._step = _Step(
            job.between_bytes,
            job.model,
            learning.optimizer,
            budget=settings.budget,
            loss_fn=job.loss_function(),
            clip_norm=settings.clip_norm or None,
            exact=settings.exact,
            split=split_batch,
            monitor=learning.monitor,
            scratch=settings.scratch,
            cache_prefix=settings.cache and job.steps > job.steps_per_epoch,
            dynamic=False,
            group=workers,
            host_budget=settings.host_budget,
            scaler=learning.scaler,
        )
        self._manager = CheckpointManager(folder, job, learning, reporter.say, workers)
        self._details = ReportDetails(folder.path, job, learning.layer_names())
        self._evaluator: Evaluator | None = None
        self._precedent: AutotuneCache | None = None
        self._budget_bytes = budget_in_bytes(settings.budget)
        self._done, self._notes, self._planned = 0, set[str](), set[object]()
        self._is_whole, self._has_diverged = True, False
        self._evaluation_losses: dict[int, float] = {}

    def run(self, recorded: RunIdentity | None) -> None:
        manager, say, workers = self._manager, self._reporter.say, self._workers
        distributed.require_same_identity(manager.identity, workers)
        draw_apart(workers.rank)
        self._done = first = manager.resume(recorded)
        lacks_evaluation = partial(manager.metrics.lacks_evaluation, first)
        owes_evaluation = self._is_evaluated(first) and workers.led(lacks_evaluation)
        if first < self._job.steps or owes_evaluation:
            for rank, line in enumerate(workers.each("planning", self._plan)[1:], start=1):
                say(f"Worker {rank}: {line}")
        else:
            say("It has taken all its steps. To train on, raise --steps or --epochs.")
        start = time.monotonic()
        try:
            with distributed.stopping_together(workers) as is_interrupted:
                manager.begin(first)
                workers.led(partial(self._details.begin, first))
                if owes_evaluation:
                    self._evaluate()
                self._take_steps(start, is_interrupted)
        except (CheckpointError, WorkerError):
            # The disk has refused one save, or a worker is gone. The last good checkpoint stands.
            self._is_whole = False
            raise
        except (KeyboardInterrupt, SystemExit):
            say("Interrupted.")
            raise
        finally:
            with uninterrupted():
                self._close(first, time.monotonic() - start)

    def _plan(self) -> str:
        """Returns the first line of the plan."""
        job, say = self._job, self._reporter.say
        self._precedent = (
            None if self._done else AutotuneCache(job, self._manager.identity, self._workers.rank)
        )
        is_settled = self._precedent is None or self._precedent.follow(self._step.numerics)
        plan, self._evaluator = fitting.fit(job, self._step, not is_settled, say, self._workers)
        self._notes.update(plan.notes)
        self._details.note_plan(plan)
        epochs = job.steps / job.steps_per_epoch
        share = f"{epochs:.1%} of the data" if epochs <= 1 else f"{epochs:.1f} epochs"
        head = f" ({job.settings.head_lr:g} for the head)" if job.settings.head_lr else ""
        padding = f", padding to {' or '.join(map(str, job.lengths))} tokens"
        say(
            f"Training for {counted(job.steps, 'step')} ({share}) at a learning rate of "
            f"{job.settings.lr:g}{head}{padding * (not job.has_images)}."
        )
        if self._precedent:
            # So the first checkpoint already says how every length rounds.
            for length in reversed(job.lengths[:-1]):
                batch = job.examples.blank(job.shard_size, length)
                self._plan_for(batch, job.settings.accumulate == 1)
            self._precedent.record(self._step.numerics)
        return str(plan.update_of(job.settings.accumulate)).partition("\n")[0]

    def _plan_for(self, batch: Batch, update: bool) -> None:
        """Planning is done apart from the step, so that it is not timed and can be interrupted."""
        self._step.plan(batch, update=update)
        self._say_notice()

    def _say_notice(self) -> None:
        if (notice := self._step.numerics.notice) and notice not in self._notes:
            self._notes.add(notice)
            self._reporter.say(f"Note: {notice}")

    def _take_steps(self, start: float, is_interrupted: Callable[[], bool]) -> None:
        job, manager, settings = self._job, self._manager, self._job.settings
        for update in job.updates(self._done, self._step.release, self._reporter.say):
            self._reporter.progress(self._take_step(*update), job.steps, self._budget_bytes)
            if is_interrupted():
                raise KeyboardInterrupt
            if self._is_evaluated(self._done):
                self._evaluate()
            is_due = self._has_passed(manager.saved_at, settings.save_minutes)
            if is_due or (settings.save_every and not self._done % settings.save_every):
                self._save()
            if settings.max_minutes and self._has_passed(start, settings.max_minutes):
                self._reporter.say(f"Reached --max-minutes {settings.max_minutes:g}.")
                return

    def _has_passed(self, since: float, minutes: float) -> bool:
        """By the leader's clock."""
        return bool(
            self._workers.gather("telling the time", time.monotonic() - since)[0] > 60 * minutes
        )

    def _take_step(self, examples: Dataset, update: Update) -> Metrics:
        job, random_state = self._job, self._job.device.random_state()
        # Each batch changes them, and a later one of the step may fail.
        statistics = {b: b.clone() for b in _running_statistics(job.model)}
        if examples.making_bytes > FREE_BYTES:
            self._step.release()
        shards = distributed.shards_of(job, examples, update, self._workers)
        update_count = self._learning.update_count()
        self._learning.set_rates(share := self._manager.identity.rates.share(self._done))
        counts = (
            (job.settings.lr or 0) * share,
            job.token_count(examples, update),
            sum(map(len, update)),
        )
        try:
            self._workers.each("planning", partial(self._plan_shards, shards))
            with uninterrupted():
                self._is_whole = False
                metrics = Metrics(self._done + 1, *self._update(shards), *counts)
                layers = self._learning.end_step(metrics.step)
                if "change" in layers:
                    self._planned.clear()
                self._workers.led(partial(self._log, metrics, layers))
                self._done, self._is_whole = metrics.step, True
        except WorkerError:
            raise
        except SnugfitError as error:
            self._take_back(random_state, statistics, update_count)
            if isinstance(error, NonFiniteError):
                self._has_diverged = True
                raise NonFiniteError(_not_finite(error, self._done, job.settings)) from error
            raise UsageError(f"Step {self._done + 1}: {error}") from error
        return metrics

    def _plan_shards(self, shards: list[distributed.Shard]) -> None:
        for batch in filter(None, (batch for batch, _, _ in shards)):
            if (
                kind := (len(shards) == 1, *(t.shape for t in batch.values()))
            ) not in self._planned:
                self._plan_for(batch, len(shards) == 1)
                self._planned.add(kind)

    def _log(self, metrics: Metrics, layers: dict[str, Any]) -> None:
        if layers:
            self._learning.log.append(layers)
        self._manager.metrics.append(asdict(metrics))

    def _update(self, shards: list[distributed.Shard]) -> tuple[float, float, int]:
        """Returns the loss, the seconds taken and the peak in bytes."""
        step, start, losses, peak_bytes = self._step, time.perf_counter(), [], 0
        for index, (batch, weight, count) in enumerate(shards, start=1):
            is_last = index == len(shards)
            losses.append((weight, step(batch, update=is_last, weight=weight, count=count)))
            peak_bytes = max(peak_bytes, step.peak_bytes)
        # They are read last, so that a GPU computes one batch while the host prepares the next.
        loss = sum(weight * found.item() for weight, found in losses)
        self._say_notice()
        if step.skipped and (scaler := self._learning.scaler):
            self._reporter.say(
                f"step {self._done + 1}: a gradient overflowed float16, so the update was left "
                f"out. The loss's scale is now {scaler.get_scale():g}."
            )
        return loss, time.perf_counter() - start, peak_bytes

    def _take_back(
        self,
        random_state: list[torch.Tensor],
        statistics: dict[torch.Tensor, torch.Tensor],
        update_count: float,
    ) -> None:
        """A step that failed before any update leaves the run where the last one did."""
        self._learning.optimizer.zero_grad()
        self._job.device.set_random_state(random_state)
        for buffer, before in statistics.items():
            buffer.copy_(before)
        is_unchanged = self._learning.update_count() == update_count
        self._is_whole = all(self._workers.gather("taking a step back", is_unchanged))

    def _is_evaluated(self, step: int) -> bool:
        every = self._job.settings.eval_every
        return step > 0 and every is not None and (step == self._job.steps or not step % every)

    def _evaluate(self) -> None:
        assert self._evaluator is not None
        manager, done = self._manager, self._done
        found = self._evaluator(self._reporter.evaluating)
        self._evaluation_losses = {done: found.loss}
        if manager.best and not found.loss < manager.best[0]:
            manager.check_best(done)
        is_best = found.loss < (manager.best[0] if manager.best else math.inf)
        with uninterrupted():
            # The line comes last, for a resume evaluates again until that has the loss.
            if is_best:
                self._save(again=True)
                manager.best = found.loss, done
            self._workers.led(partial(self._details.note_evaluation, found, done))
            figures = {"loss": found.loss, **found.figures}.items()
            line = {f"eval_{name}": x if math.isfinite(x) else None for name, x in figures}
            self._workers.led(partial(manager.metrics.end_at, done, **line))
        self._reporter.say(
            f"step {done}: evaluation loss {found.loss:.4f}, {found.quality()}"
            + " (the best so far)" * is_best
        )

    def _save(self, again: bool = False) -> None:
        """A step that was evaluated has its loss, so that it can stand in for a damaged best."""
        if self._done > self._manager.saved_step or again:
            with uninterrupted():
                self._step.release()
                try:
                    self._manager.save(self._done, self._evaluation_losses.get(self._done))
                except CheckpointError:
                    # The weights alone take a third of the room.
                    with suppress(CheckpointError):
                        if self._manager.write_result(self._done):
                            self._reporter.say(f"Saved the weights of step {self._done:,} alone.")
                    raise

    def _close(self, first: int, seconds: float) -> None:
        manager, say = self._manager, self._reporter.say
        if not self._done:
            if self._workers.is_leader:
                self._folder.discard()
        elif self._is_whole:
            self._save()
            if self._precedent:
                self._precedent.record(self._step.numerics)
            if manager.write_result(self._done):
                report = self._workers.led(self._write_report)
                manager.check_best(self._done)
                say(self._closing_words(first, seconds, report))
            else:
                say("Saved a checkpoint. The folder's result is from a later step, and stays.")
        elif manager.saved_step:
            say(f"The same command goes on from the checkpoint of step {manager.saved_step:,}.")

    def _write_report(self) -> str:
        self._step.release()
        try:
            check_report(self._folder.path / REPORT_NAME)
            return (
                f"The report is in {reporting.write_report(self._folder.path, self._reporter.say)}."
            )
        except SnugfitError as error:
            return f"Warning: there is no report. {error}"

    def _closing_words(self, first: int, seconds: float, report: str) -> str:
        job, out, best = self._job, str(self._folder.path), self._manager.best
        what = "model" if job.settings.full else "adapter"
        budget = f" of {format_size(self._budget_bytes)}" if self._budget_bytes else ""
        budget += " of GPU memory" * job.settings.is_on_gpu
        peak, *others = self._workers.gather(
            "ending", format_size(job.device.high_water_bytes()) + budget
        )
        peak += "".join(f", and {found} on worker {r}" for r, found in enumerate(others, start=1))
        lines = []
        if self._done > first:
            goes_on = self._done < job.steps and not self._has_diverged
            lines.append(
                f"Reached step {self._done:,} of {job.steps:,} in {seconds:.0f} s, at a peak of "
                f"{peak}." + " The same command goes on from here." * goes_on
            )
        if best and best[1] != self._done:
            lines.append(
                f"Step {best[1]:,} had the lowest evaluation loss, {best[0]:.4f}. "
                "Add --best to eval, predict or export to use it."
            )
        opened = (job.settings.full, "float32", job.reference.whole, job.material.task)
        lines += [
            report,
            f"Saved the {what}. Try it with `snugfit predict {shlex.quote(out)}`, or open it with",
            export.how_to_open(out, *opened),
        ]
        return "\n".join(lines)


def _running_statistics(model: torch.nn.Module) -> list[torch.Tensor]:
    norms = (m for m in model.modules() if m.training and getattr(m, "track_running_stats", False))
    return [buffer for norm in norms for buffer in norm.buffers()]


def _not_finite(error: NonFiniteError, done: int, settings: Settings) -> str:
    finding = f"Step {done + 1}: {str(error).partition(',')[0]}."
    # A monitor adds a line, with the layer where it began.
    finding += "".join(f" {line}" for line in str(error).splitlines()[1:])
    if not done:
        return f"{finding} Nothing has been trained, so check the model's weights and --precision."
    return (
        f"{finding} The weights of step {done} were saved, but may have diverged already. "
        f"Try again with an --lr below {settings.lr:g}, and another --out."
    )
