"""Runs a job's steps from where it left off, evaluates, and saves however it ends."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from snugfit.checkpoint.distributed import reseed_worker
from snugfit.data.batches import Batch, Dataset
from snugfit.distributed.process_group import Workers
from snugfit.errors import CheckpointError, NonFiniteError, SnugfitError, UsageError, WorkerError
from snugfit.inference.evaluator import FREE_BYTES, Evaluation, finite_or_none
from snugfit.inference.forward_passes import Evaluates
from snugfit.interrupts import uninterrupted
from snugfit.paths import REPORT_NAME
from snugfit.runtime.snapshot import Snapshot
from snugfit.sizes import counted, format_size
from snugfit.step.step_runner import StepRunner
from snugfit.training import announcements, distributed, job_planning, run_report, samples
from snugfit.training.autotune_cache import AutotuneCache
from snugfit.training.checkpoint_manager import CheckpointManager
from snugfit.training.job import Job, Update
from snugfit.training.job_duration import passes_seconds, steps_seconds
from snugfit.training.metrics import Metrics
from snugfit.training.model_card import subject_of, write_card
from snugfit.training.report_details import ReportDetails
from snugfit.training.reporting import Reporter
from snugfit.training.results import RunOutcome
from snugfit.training.run_folder import RunFolder, check_report
from snugfit.training.run_identity import RunIdentity
from snugfit.training.trackers import TrackedRun, Trackers
from snugfit.training.train_state import TrainState


class TrainingLoop:
    def __init__(
        self, job: Job, folder: RunFolder, reporter: Reporter, workers: Workers, trackers: Trackers
    ) -> None:
        self._job, self._folder, self._reporter, self._workers = job, folder, reporter, workers
        self._trackers, self._step_peak_bytes = trackers, 0
        self._state = state = TrainState(job, folder.path, reporter.say)
        head = job.model.get_output_embeddings()
        self._step = StepRunner(
            job.model,
            state.optimizer,
            job.loss_function(),
            replace(job.step_options(), cache_prefix=job.caches_prefix, unobserved=head),
            split=job.split,
            monitor=state.monitor,
            workers=workers,
            scaler=state.scaler,
        )
        self._numerics, self._updater = self._step.context.numerics, self._step.grad_update.updater
        self._passes = job.forward_passes(job.resources.budget, workers)
        self._manager = CheckpointManager(folder, job, state, reporter.say, self._passes)
        self._details = ReportDetails(folder.path, job, state.layer_names())
        self._evaluator: Evaluates | None = None
        self._autotune_cache: AutotuneCache | None = None
        self._done, self._notes, self._planned_shapes = 0, set[str](), set[object]()
        self._is_whole, self._has_diverged = True, False
        self._evaluation_losses: dict[int, float] = {}

    def run(self, recorded: RunIdentity | None) -> RunOutcome:
        manager, say, workers = self._manager, self._reporter.say, self._workers
        distributed.require_same_identity(manager.identity, workers)
        reseed_worker(workers.rank)
        self._done = first = manager.resume(recorded)
        self._pad_to(manager.identity.lengths)
        lacks_evaluation = partial(manager.metrics.lacks_evaluation, first)
        owes_evaluation = self._is_evaluated(first) and workers.run_on_leader(lacks_evaluation)
        if owes_evaluation or not (first >= self._job.steps or self._has_stalled()):
            with self._trackers.at_their_largest():
                lines = workers.run_on_all("planning", self._plan)
            for rank, line in enumerate(lines[1:], start=1):
                say(f"Worker {rank}: {line}")
        elif first < self._job.steps:
            say("It has stopped early. To train on, raise --early-stopping or leave it out.")
        else:
            say("It has taken all its steps. To train on, raise --steps or --epochs.")
        start = time.monotonic()
        try:
            with distributed.stopping_together(workers) as is_interrupted:
                manager.begin(first, self._job.lengths)
                workers.run_on_leader(partial(self._details.begin, first))
                if self._evaluator or first < self._job.steps:
                    run = TrackedRun(self._folder.path, manager.key, first, self._job.settings())
                    self._trackers.begin(run)
                if owes_evaluation:
                    self._evaluate()
                elif not first and self._evaluator:
                    self._evaluate_start()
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
                try:
                    self._close(first, seconds := time.monotonic() - start)
                finally:
                    self._trackers.finish()
        if self._job.options.samples and self._done:
            workers.run_on_leader(self._add_samples)
        return RunOutcome(self._folder.path, self._result_step(), seconds, self._peak_bytes())

    def _pad_to(self, lengths: Sequence[int]) -> None:
        """A checkpoint, an earlier run of the job or the budget may change the job's lengths."""
        self._job = replace(self._job, lengths=tuple(lengths))

    def _plan(self) -> str:
        """Returns the first line of the plan."""
        say, earlier_lengths = self._reporter.say, None
        if not self._done:
            identity = self._manager.identity
            self._autotune_cache = AutotuneCache(self._job, identity, self._workers.rank)
            earlier_lengths = self._autotune_cache.follow(self._numerics)
            self._pad_to(earlier_lengths or self._job.lengths)
        self._job, plan, self._evaluator = job_planning.fit(
            self._job, self._step, say, self._passes
        )
        compiler = self._step.compiler
        if self._done or earlier_lengths:
            self._job = job_planning.with_recorded_lengths(self._job, plan, compiler)
        else:
            self._job = job_planning.with_affordable_lengths(self._job, plan, compiler, say)
        job = self._job
        self._notes.update(plan.notes)
        self._details.note_plan(plan)
        if self._autotune_cache:
            # So the first checkpoint already says how every length rounds.
            for length in () if job.unpadded else reversed(job.lengths[:-1]):
                self._plan_for(job.blank_batch(length), job.updates_each_batch)
            self._autotune_cache.record(self._numerics, self._job.lengths)
        seconds = steps_seconds(job, plan) + passes_seconds(job, self._passes)
        say(announcements.opening(job, seconds * (1 - self._done / job.steps)))
        return str(plan.update_of(job.batches_in_an_update)).partition("\n")[0]

    def _plan_for(self, batch: Batch, update: bool) -> None:
        """Planning is done apart from the step, so that it is not timed and can be interrupted."""
        self._step.plan(batch, update)
        self._say_notice()

    def _say_notice(self) -> None:
        if (notice := self._numerics.notice) and notice not in self._notes:
            self._notes.add(notice)
            self._reporter.say(f"Note: {notice}")

    def _take_steps(self, start: float, is_interrupted: Callable[[], bool]) -> None:
        job, manager, options = self._job, self._manager, self._job.options
        if self._has_stalled():
            return
        self._reporter.working("Taking the first step", None)
        for update in job.updates(self._done, self._step.context.release, self._reporter.say):
            self._reporter.progress(self._take_step(*update), job.steps, job.resources.budget_bytes)
            if is_interrupted():
                raise KeyboardInterrupt
            if self._is_evaluated(self._done):
                self._evaluate()
            if self._has_stalled() and self._done < job.steps:
                count = counted(options.early_stopping or 0, "evaluation")
                self._reporter.say(f"Stopping early, after {count} without a lower loss.")
                return
            is_due = self._has_passed(manager.saved_at, options.save_minutes)
            if is_due or (options.save_every and not self._done % options.save_every):
                self._save()
            if options.max_minutes and self._has_passed(start, options.max_minutes):
                self._reporter.say(f"Reached --max-minutes {options.max_minutes:g}.")
                return

    def _has_passed(self, since: float, minutes: float) -> bool:
        """Every worker goes by the leader's clock."""
        seconds: float = self._workers.gather("telling the time", time.monotonic() - since)[0]
        return seconds > 60 * minutes

    def _take_step(self, examples: Dataset, update: Update) -> Metrics:
        job = self._job
        # Each batch changes these, and a later one of the step may fail.
        snapshot = Snapshot(_running_statistics(job.model), job.device.generators)
        if examples.making_bytes > FREE_BYTES:
            self._step.context.release()
        start = time.perf_counter()
        shards = distributed.shards_of(job, examples, update, self._passes)
        making_seconds = time.perf_counter() - start
        update_count = self._updater.begun_count
        self._state.set_rates(share := self._manager.identity.rates.share(self._done))
        try:
            self._workers.run_on_all("planning", partial(self._plan_shards, shards))
            with uninterrupted():
                self._is_whole = False
                loss, step_seconds, peak_bytes = self._update(shards)
                metrics = Metrics(
                    step=self._done + 1,
                    loss=loss,
                    step_seconds=making_seconds + step_seconds,
                    peak_bytes=peak_bytes,
                    learning_rate=job.hyperparameters.lr * share * job.strategy.rate_scale,
                    tokens=job.token_count(examples, update),
                    examples=sum(map(len, update)),
                    grad_norm=self._updater.gradient_norm,
                )
                layers = self._state.end_step(metrics.step)
                if "change" in layers:
                    self._planned_shapes.clear()
                self._workers.run_on_leader(partial(self._log, metrics, layers))
                self._done, self._is_whole = metrics.step, True
                self._step_peak_bytes = max(self._step_peak_bytes, peak_bytes)
        except WorkerError:
            raise
        except SnugfitError as error:
            self._take_back(snapshot, update_count)
            if isinstance(error, NonFiniteError):
                self._has_diverged = True
                raise _not_finite(error, self._done, job.hyperparameters.lr) from error
            raise UsageError(f"Step {self._done + 1}: {error}") from error
        return metrics

    def _plan_shards(self, shards: list[distributed.Shard]) -> None:
        for batch in filter(None, (batch for batch, _, _ in shards)):
            key = (len(shards) == 1, *(tensor.shape for tensor in batch.values()))
            key = key[:1] if self._job.unpadded else key
            if key not in self._planned_shapes:
                self._plan_for(batch, len(shards) == 1)
                self._planned_shapes.add(key)

    def _log(self, metrics: Metrics, layers: dict[str, Any]) -> None:
        if layers:
            self._state.log.append(layers)
        self._manager.metrics.append(asdict(metrics))
        self._trackers.log(metrics.step, asdict(metrics))

    def _update(self, shards: list[distributed.Shard]) -> tuple[float, float, int]:
        """Returns the loss, the seconds taken and the peak in bytes."""
        step, start, losses, peak_bytes = self._step, time.perf_counter(), [], 0
        for index, (batch, weight, count) in enumerate(shards, start=1):
            is_last = index == len(shards)
            losses.append((weight, step.step(batch, is_last, weight, count)))
            peak_bytes = max(peak_bytes, step.peak_bytes)
        # They are read last, so that a GPU computes one batch while the host prepares the next.
        loss = sum(weight * found.item() for weight, found in losses)
        self._say_notice()
        if step.skipped and (scaler := self._state.scaler):
            self._reporter.say(
                f"step {self._done + 1}: a gradient overflowed float16, so the update was left "
                f"out. The loss's scale is now {scaler.get_scale():g}."
            )
        return loss, time.perf_counter() - start, peak_bytes

    def _take_back(self, snapshot: Snapshot, update_count: int) -> None:
        """A step that failed before any update leaves the run where the last one did."""
        self._state.optimizer.zero_grad()
        snapshot.restore()
        is_unchanged = self._updater.begun_count == update_count
        self._is_whole = all(self._workers.gather("taking a step back", is_unchanged))

    def _is_evaluated(self, step: int) -> bool:
        every = self._job.duration.eval_every
        return step > 0 and every is not None and (step == self._job.steps or not step % every)

    def _evaluation(self) -> Evaluation:
        """Some models draw random numbers even in evaluation, which must not change training's."""
        assert self._evaluator is not None
        snapshot = Snapshot(generators=self._job.device.generators)
        try:
            return self._evaluator(self._reporter.evaluating)
        finally:
            snapshot.restore()

    def _evaluate_start(self) -> None:
        found = self._evaluation()
        self._state.evaluated(found.loss)
        self._workers.run_on_leader(partial(self._details.note_start, _line_of(found)))
        self._trackers.log(0, _line_of(found))
        self._reporter.say(f"Before training: evaluation loss {found.summary()}")

    def _add_samples(self) -> None:
        """The run is saved by now, so a failure loses nothing."""
        self._step.context.release()
        self._reporter.working("Generating the sample answers", None)
        try:
            self._details.note_samples(samples.before_and_after(self._job, self._folder.path))
            self._reporter.say(f"Generated the sample answers. {self._write_report()}")
        except SnugfitError as error:
            self._reporter.say(f"Warning: the report has no sample answers. {error}")

    def _evaluate(self) -> None:
        manager, done, found = self._manager, self._done, self._evaluation()
        self._evaluation_losses = {done: found.loss}
        if manager.best and not found.loss < manager.best[0]:
            manager.check_best(done)
        is_best = found.loss < (manager.best[0] if manager.best else math.inf)
        with uninterrupted():
            if change := self._state.evaluated(found.loss):
                self._planned_shapes.clear()
                self._workers.run_on_leader(partial(self._state.log.add_to, done, **change))
            # The line comes last, for a resume evaluates again until that has the loss.
            if is_best or manager.saved_step == done:
                self._save(again=True)
            if is_best:
                manager.best = found.loss, done
            self._workers.run_on_leader(partial(self._details.note_evaluation, found, done))
            self._workers.run_on_leader(partial(manager.metrics.end_at, done, **_line_of(found)))
            self._trackers.log(done, _line_of(found))
        remark = " (the best so far)" if is_best else ""
        self._reporter.say(f"step {done}: evaluation loss {found.summary()}{remark}")

    def _save(self, again: bool = False) -> None:
        """A step that was evaluated has its loss, so that it can stand in for a damaged best."""
        if self._done > self._manager.saved_step or again:
            self._reporter.working("Saving a checkpoint", None)
            with uninterrupted():
                self._step.context.release()
                try:
                    self._manager.save(self._done, self._evaluation_losses.get(self._done))
                except CheckpointError:
                    # The weights alone take a third of the room.
                    with suppress(CheckpointError):
                        if self._manager.write_result(self._done, self._done):
                            self._reporter.say(f"Saved the weights of step {self._done:,} alone.")
                    raise

    def _close(self, first: int, seconds: float) -> None:
        manager, say, done = self._manager, self._reporter.say, self._done
        if not done:
            if self._workers.is_leader:
                self._folder.discard()
        elif self._is_whole:
            self._save()
            if self._autotune_cache:
                self._autotune_cache.record(self._numerics, self._job.lengths)
            manager.check_best(done)
            self._reporter.working("Saving the result", None)
            if manager.write_result(done, self._result_step()):
                report = self._workers.run_on_leader(self._write_report)
                say(self._closing_words(first, seconds, report))
            else:
                say("Saved a checkpoint. The folder's result is from a later step, and stays.")
        elif manager.saved_step:
            say(f"The same command goes on from the checkpoint of step {manager.saved_step:,}.")

    def _result_step(self) -> int:
        best = self._manager.best
        return best[1] if best and self._job.options.early_stopping else self._done

    def _has_stalled(self) -> bool:
        """Whether --early-stopping ends the run here."""
        best, patience = self._manager.best, self._job.options.early_stopping
        if not (best and patience and self._is_evaluated(self._done)):
            return False
        return self._done - best[1] >= patience * (self._job.duration.eval_every or 1)

    def _write_report(self) -> str:
        """Writes the model card too."""
        self._step.context.release()
        try:
            write_card(
                self._folder.path, subject_of(self._job, self._folder.path, self._result_step())
            )
            check_report(self._folder.path / REPORT_NAME)
            page = run_report.write_report(self._folder.path, self._reporter.say)
            return f"The report is in {page}."
        except SnugfitError as error:
            return f"Warning: there is no report. {error}"

    def _peak_bytes(self) -> int:
        """A step's own peak has those of child processes."""
        return max(self._job.device.high_water_bytes(), self._step_peak_bytes)

    def _closing_words(self, first: int, seconds: float, report: str) -> str:
        job, best, done = self._job, self._manager.best, self._done
        budget = f" of {format_size(limit)}" if (limit := job.resources.budget_bytes) else ""
        budget += "" if job.device.shares_host_memory else " of GPU memory"
        peaks, lines = self._workers.gather("ending", format_size(self._peak_bytes()) + budget), []
        if done > first:
            goes_on = done < job.steps and not (self._has_diverged or self._has_stalled())
            lines.append(announcements.reached(job, done, seconds, peaks, goes_on))
        if best and best[1] != done:
            lines.append(announcements.on_the_best(best, best[1] == self._result_step()))
        if best and (start := self._details.start_loss) is not None and start < best[0]:
            lines.append(announcements.on_no_gain(start))
        return "\n".join([*lines, report, announcements.saved(job, self._folder.path)])


def _line_of(found: Evaluation) -> dict[str, Any]:
    metrics = finite_or_none({"loss": found.loss, **found.metrics})
    return {f"eval_{name}": number for name, number in metrics.items()}


def _running_statistics(model: torch.nn.Module) -> list[torch.Tensor]:
    norms = (m for m in model.modules() if m.training and getattr(m, "track_running_stats", False))
    return [buffer for norm in norms for buffer in norm.buffers()]


def _not_finite(error: NonFiniteError, done: int, lr: float) -> NonFiniteError:
    finding = f"Step {done + 1}: {error.finding}. {error.origin}".rstrip()
    advice = "Nothing has been trained, so check the model's weights and --precision."
    if done:
        advice = (
            f"The weights of step {done} were saved, but may have diverged already. "
            f"Try again with an --lr below {lr:g}, and another --out."
        )
    return NonFiniteError(f"{finding} {advice}")
