"""The traces of one step, by shape of batch, each for as long as it holds."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from snugfit.compiler import shape_buckets, trial_room
from snugfit.compiler.budget import drop_unused_code
from snugfit.compiler.context import StepContext
from snugfit.compiler.layer_observers import observers_for, with_cached_prefix
from snugfit.compiler.numerics import digest
from snugfit.compiler.shape_buckets import ShapeBucket
from snugfit.compiler.trace_entries import Found, TraceEntry, TraceKey, kinds_of, outline_of
from snugfit.eager.assumptions import CountsNeeded, SizeCounter
from snugfit.eager.fallback import Fallback
from snugfit.eager.guard_failures import GuardFailure, failure_for
from snugfit.eager.inner_calls import InnerPolicy
from snugfit.eager.memory_limit import MemoryLimit, Shortage
from snugfit.eager.runner import usages_of
from snugfit.errors import SnugfitError, SnugfitWarning, UsageError
from snugfit.graph.equivalence import first_difference
from snugfit.graph.symbolic_sizes import Sizes, named
from snugfit.kernels.calls import Mispredicted
from snugfit.planner.explanation import SHAPES_NOTE
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.tracing.backward_pass import NOT_IN_OPTIMIZER
from snugfit.tracing.dynamic_shapes import DynamicShape, Pattern
from snugfit.tracing.graph_breaks import Extent, Untraceable
from snugfit.tracing.model_call import LossFunction, autocast_types, kernel_switches
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import batch_tensors, flatten
from snugfit.tracing.shadow.call_log import ShadowPolicy
from snugfit.tracing.tracer import Trace, TraceRequest

_SHAPES_KEPT = 16
BRANCHES_KEPT = 4
_RETRACES_BEFORE_WARNING = 3
_SHAPES_BEFORE_WARNING = 6
_EAGER_SIZES = "the sizes in the part that runs eagerly cannot be foretold"


class TraceCache:
    """`entries` end with the one used last. A `TraceChecker` guards those that have call logs."""

    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, context: StepContext) -> None:
        self.entries: list[TraceEntry] = []
        self.policy, self.steps = ShadowPolicy(is_exact=context.options.exact), 0
        self.fallback = Fallback(context.tape_folder, InnerPolicy(self.policy))
        self.job = TraceRequest(model, None, loss_fn, forward_only=context.options.forward_only)
        self._model, self._context = model, context
        self._generation = self._revision = 0
        # It guards the traces that have no call logs.
        self._state: PythonState | None = None
        self._has_counts = False
        # A hash of which weights were trained, at each trace that found that changed.
        self._trained: list[int] = []
        self._retraces: Counter[str] = Counter()
        self._said: set[str] = set()
        self._lone_shapes: set[Hashable] = set()

    def revision(self) -> int:
        """A number that rises whenever the step is found to have changed."""
        if self._generation != self.fallback.generation:
            self.revise()
        if self._state and (changed := self._state.first_change()):
            if self.policy.note_changed(self._state.changed_modules(), self.steps):
                self.policy.unsealed.add(id(self.job.loss_fn))
            elif not self.trains_other_weights():
                self.count_retrace(changed)
            self.revise()
        return self._revision

    def trains_other_weights(self) -> bool:
        """Than at the last trace. A new one is then due, whatever else has changed."""
        return self._trained[-1:] != [self._trained_hash()]

    def _trained_hash(self) -> int:
        return hash(tuple(weight.requires_grad for weight in self._model.parameters()))

    def revise(self, kept: Sequence[TraceEntry] = ()) -> None:
        """The step has changed, so only the `kept` traces can be of use again."""
        self._generation, self._state, self.entries = self.fallback.generation, None, list(kept)
        self._revision += 1
        self.policy.forget_states()

    def entry_for(self, batch: Any, failed: Sequence[TraceEntry], dynamic: bool) -> Found:
        """The trace for this batch, made now if there is none or if the state has changed."""
        key, inputs = self._key(batch)
        self.revision()
        key, fresh = self._with_known_structure(key, failed), None
        known = (e.counts_in(key, inputs) for e in reversed(self.entries) if e not in failed)
        counts = next((c for c in known if c is not None), None) if self._has_counts else []
        if counts is None:
            fresh = self._kept(self._static_entry(batch, dynamic))
            (key, inputs), counts = self._key(batch), fresh.counter.traced
        key, outline = key.with_counts(counts), outline_of(inputs, counts) if dynamic else None
        history = self._context.current_numerics().shapes
        if shape := outline and shape_buckets.dynamic_shape_for(outline, history):
            if entry := self._taken(key._replace(shape=shape.pattern), failed, shape.sizes):
                return Found(self._kept(entry), inputs, shape, is_new=False)
            try:
                if entry := self._share(batch, key, shape):
                    return Found(self._kept(entry), inputs, shape, is_new=True)
            except CountsNeeded:
                self._has_counts, self.entries = True, []
                return self.entry_for(batch, failed, dynamic)
        if (entry := self._taken(key, failed, {})) and not entry.is_outgrown_by(batch):
            return Found(self._kept(entry), inputs, None, is_new=entry is fresh)
        del entry
        self._note_new(key)
        entry = self._static_entry(batch, dynamic)
        if entry.counter.traced and not self._has_counts:
            self._has_counts, self.entries = True, [entry]
            found = self.entry_for(batch, failed, dynamic)
            return found._replace(is_new=found.is_new or found.entry is entry)
        self._count_lone_shape(entry)
        return Found(self._kept(entry), self._key(batch)[1], None, is_new=True)

    def _with_known_structure(self, key: TraceKey, failed: Sequence[TraceEntry]) -> TraceKey:
        """A shadow run can tell whether a trace serves a batch with other Python values."""
        usable = [entry for entry in reversed(self.entries) if entry not in failed]
        if key.structure is None or any(entry.key.structure == key.structure for entry in usable):
            return key
        # Where one such trace has failed, the values matter, and the others would fail too.
        if all(entry.key.structure == key.structure for entry in failed):
            for entry in usable:
                if entry.trace.calls and key.structure.has_form_of(entry.key.structure):
                    return key._replace(structure=entry.key.structure)
        return key

    def _static_entry(self, batch: Any, dynamic: bool) -> TraceEntry:
        traced = self._trace(batch)
        (key, inputs), counter = self._key(batch), SizeCounter(traced, self._context.device)
        outline = outline_of(inputs, counter.traced) if dynamic else None
        return TraceEntry(key.with_counts(counter.traced), traced, outline, counter)

    def notes_on(self, entry: TraceEntry, bucket: ShapeBucket) -> Iterator[str]:
        if isinstance(pattern := entry.key.shape, Pattern):
            sizes = dict(bucket)
            layouts = zip(pattern.layouts(sizes), pattern.layouts(named(sizes)), strict=True)
            largest = dict.fromkeys(str(tuple(a[0])) for a, b in layouts if a != b)
            yield f"{SHAPES_NOTE} {' and '.join(largest)}, and runs smaller ones."
        elif obstacle := self._obstacle(entry):
            yield f"Each shape of batch is traced and planned anew, because {obstacle}."

    def _obstacle(self, entry: TraceEntry) -> str | None:
        obstacles = self._context.numerics.shapes.obstacles
        return obstacles.get(digest(entry.outline.kinds)) if entry.outline else None

    def _taken(
        self, key: TraceKey, failed: Sequence[TraceEntry], sizes: Sizes
    ) -> TraceEntry | None:
        for entry in reversed(self.entries):
            is_usable = entry.key == key and entry not in failed
            if is_usable and entry.trace.symbolic.admits(sizes) and entry.is_current():
                self.entries.remove(entry)
                return entry
        return None

    def _kept(self, entry: TraceEntry) -> TraceEntry:
        self.entries = [*self.entries, entry][-_SHAPES_KEPT:]
        return entry

    def _note_new(self, key: TraceKey) -> None:
        if any(e.key.structure != key.structure and e.key[1:] == key[1:] for e in self.entries):
            self.count_retrace("something in the batch that is not a tensor")

    def _share(self, batch: Any, key: TraceKey, shape: DynamicShape) -> TraceEntry | None:
        """A trace for other sizes too. If there can be none, the shape history says why."""
        shared = key._replace(shape=shape.pattern)
        self._note_new(shared)
        try:
            traced = self.fallback.trace_varying(
                self._request(batch), shape, self._state, self._limit()
            )
            self._state = self._state or (None if traced.calls else traced.state)
            obstacle = self._fault_of(traced, batch, key, shape)
        except Untraceable as error:
            obstacle = error.cause + (f" at {Path(error.line).name}" if error.line else "")
        except (SnugfitError, Shortage):
            # The trace of this shape alone will explain it.
            return None
        if obstacle:
            shape_buckets.give_up(shape, obstacle, self._context.numerics.shapes)
            return None
        # A shape that has come only once may never come again, and its plan takes memory.
        self.entries = [e for e in self.entries if e.steps > 1 or not e.has_shape_of(shape.pattern)]
        return TraceEntry(shared, traced, None, SizeCounter(traced, self._context.device))

    def _fault_of(
        self, traced: Trace, batch: Any, key: TraceKey, shape: DynamicShape
    ) -> str | None:
        """Why the trace cannot be shared, if it cannot. It must match a trace of fixed sizes."""
        symbolic = traced.symbolic
        if not shape_buckets.serves_others(symbolic, shape):
            return shape_buckets.FIXED
        for other in self.entries:
            if other.key.is_like(key) and other.outline and other.has_shape_of(shape.pattern):
                sizes = shape.pattern.sizes_of(other.outline.numbers)
                if sizes and symbolic.admits(sizes):
                    if not first_difference(symbolic, sizes, other.trace.symbolic.graph):
                        return None
                    break
        found = first_difference(symbolic, shape.sizes, self._trace(batch).symbolic.graph)
        return found and f"{found} is traced differently when sizes vary"

    def _count_lone_shape(self, entry: TraceEntry) -> None:
        if (obstacle := self._obstacle(entry)) and len(self._lone_shapes) < _SHAPES_BEFORE_WARNING:
            self._lone_shapes.add(entry.key.shape)
            if len(self._lone_shapes) == _SHAPES_BEFORE_WARNING:
                warnings.warn(
                    f"Each shape of batch is traced and planned anew, which is slow, because "
                    f"{obstacle}. Pad the batches to a few shapes.",
                    SnugfitWarning,
                    stacklevel=2,
                )

    def forget(self, batch: Any) -> None:
        key = self._key(batch)[0]
        self.entries = [entry for entry in self.entries if entry.key != key]

    def give_way(self, failure: GuardFailure | Mispredicted, failed: Sequence[TraceEntry]) -> None:
        """None of the `failed` traces holds for the batch, and `failure` is that of the last."""
        if isinstance(failure, Mispredicted):
            failure = failure_for(failure, self._model)
        has_eager_part = bool(failed and usages_of(failed[-1].trace, {}))
        pattern = failed[-1].key.shape if has_eager_part else None
        if isinstance(pattern, Pattern) and failure.extent is not Extent.NOTHING:
            # The sizes of eager code's tensors may not vary as was guessed.
            self._context.numerics.shapes.obstacles[digest(pattern.kinds)] = _EAGER_SIZES
            self.entries.remove(failed[-1])
        elif not failure.is_branch or len(failed) >= BRANCHES_KEPT:
            self.fallback.give_way(failure)

    def after_step(self) -> None:
        self.steps += 1
        self.entries[-1].steps += 1
        self.fallback.after_step()

    def _key(self, batch: Any) -> tuple[TraceKey, list[torch.Tensor]]:
        if updater := self._context.updater:
            updater.refresh()
        conditions = (autocast_types(), kernel_switches(), updater and updater.fingerprint())
        if not (self.fallback.is_whole or self.fallback.has_eager_loss):
            try:
                tensors, structure = flatten(batch, "batch")
            except Untraceable as error:
                self.fallback.give_way(error)
            else:
                inputs = list(tensors.values())
                return TraceKey(structure, kinds_of(inputs), conditions), inputs
        inputs = batch_tensors(batch) if self.fallback.has_eager_loss else []
        return TraceKey(None, kinds_of(inputs), (*conditions, self._model.training)), inputs

    def _request(self, batch: Any) -> TraceRequest:
        """Also makes room for tracing the batch."""
        context, updater = self._context, self._context.updater
        self._drop_outdated()
        context.arena.occupy(0)
        context.device.trim()
        drop_unused_code()
        under_trainer = context.options.under_trainer
        request = replace(
            self.job,
            batch=batch,
            trained=parameters_of(updater.optimizer) if updater and not under_trainer else None,
            checks_loss=not under_trainer,
            observers=observers_for(self._model, context),
            fuse=context.options.config.fuse,
            policy=self.policy,
        )
        if request.device is not context.device:
            raise UsageError(
                f"The model is on {request.device.place}, but was on {context.device.place} when "
                "the step was made. Move it first."
            )
        return request

    def _drop_outdated(self) -> None:
        """They take memory. But layers that have been frozen and thawed may go on taking turns."""
        if self.trains_other_weights():
            self._trained.append(self._trained_hash())
        takes_turns = len(set(self._trained)) < len(self._trained)
        self.entries = [
            entry
            for entry in self.entries
            if entry.is_current() or (takes_turns and entry.is_for_other_frozen())
        ]

    def _limit(self) -> MemoryLimit:
        return trial_room.limit_for(self._model, self._context)

    def _trace(self, batch: Any) -> Trace:
        traced = self.fallback.trace(self._request(batch), self._state, self._limit())
        if self._generation != self.fallback.generation or (
            self._state is not traced.state and self._state and self._state.first_change()
        ):
            self.revise()
        self._state = self._state if traced.calls else traced.state
        notes = self.fallback.persistent_notes(traced)
        notes += [note for note in traced.symbolic.graph.notes if NOT_IN_OPTIMIZER in note]
        if not self._said.issuperset(notes):
            self._said.update(notes)
            warnings.warn(" ".join(notes), SnugfitWarning, stacklevel=2)
        return with_cached_prefix(traced, batch, self._context)

    def count_retrace(self, cause: str) -> None:
        self._retraces[cause] += 1
        if self._retraces[cause] == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"The step keeps being planned again, which is slow, because {cause} keeps "
                "changing. Change it less often, or make it a tensor.",
                SnugfitWarning,
                stacklevel=2,
            )
