"""The traces of one step, by shape of batch, each for as long as it holds."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.compiler import probing, shape_buckets
from snugfit.compiler.compiled_step import CompiledStep
from snugfit.compiler.context import StepContext
from snugfit.compiler.layer_observers import observers_for, with_cached_prefix
from snugfit.compiler.numerics import digest
from snugfit.compiler.shape_buckets import ShapeBucket
from snugfit.eager.assumptions import CountsNeeded, SizeCounter
from snugfit.eager.fallback import Fallback
from snugfit.eager.guard_failures import GuardFailure, failure_for
from snugfit.eager.runner import whole_of
from snugfit.eager.whole_step import size_of
from snugfit.errors import SnugfitError, SnugfitWarning, UsageError
from snugfit.graph.equivalence import first_difference
from snugfit.graph.symbolic_sizes import Sizes, named
from snugfit.kernels.calls import Mispredicted
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.tracing.dynamic_shapes import DynamicShape, Outline, Pattern
from snugfit.tracing.graph_breaks import Untraceable
from snugfit.tracing.model_call import LossFunction, autocast_types, kernel_switches
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import Structure, batch_tensors, flatten
from snugfit.tracing.shadow.call_log import ShadowPolicy
from snugfit.tracing.shadow.shadow_run import Divergence, ShadowRun
from snugfit.tracing.tracer import Trace, TraceRequest, Unfinished
from snugfit.weights.stored_weight import StoredWeight

_SHAPES_KEPT = 16
_BRANCHES_KEPT = 4
_MOST_PROBES = 4
_RETRACES_BEFORE_WARNING = 3
_SHAPES_BEFORE_WARNING = 6
# Code with side effects runs eagerly once it has needed this many new traces, and one more for each
# so many steps.
_RETRACES_BEFORE_EAGER, _STEPS_PER_RETRACE = 3, 25


class TraceKey(NamedTuple):
    """A step that runs eagerly as a whole takes any batch, so has no `structure` or `shape`.

    Where sizes vary, the `shape` is a `Pattern`. It takes each size that is counted from the
    batch's values for the length of one more tensor.
    """

    structure: Structure | None
    shape: Hashable
    conditions: Hashable

    def is_like(self, other: "TraceKey") -> bool:
        """Whether the two differ at most in their shapes."""
        return (self.structure, self.conditions) == (other.structure, other.conditions)


@dataclass(eq=False)
class TraceEntry:
    """A trace, and its plans by whether they update and by their bucket.

    Several with one key take other branches. `outline` is that of the batch that was traced.
    """

    key: TraceKey
    trace: Trace
    outline: Outline | None
    counter: SizeCounter
    layouts: list[Hashable] = field(init=False)
    compiled: dict[tuple[bool, ShapeBucket], CompiledStep] = field(default_factory=dict)
    refused: set[tuple[bool, ShapeBucket]] = field(default_factory=set)
    steps: int = 0
    is_new: bool = True

    def __post_init__(self) -> None:
        self.note_layouts()

    def note_layouts(self) -> None:
        self.layouts = _layouts_of(self.trace.tensors)

    def is_current(self) -> bool:
        return self.layouts == _layouts_of(self.trace.tensors)


class Found(NamedTuple):
    entry: TraceEntry
    inputs: list[torch.Tensor]
    shape: DynamicShape | None = None
    shadow: ShadowRun | None = None


class TraceCache:
    """`entries` end with the one used last."""

    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, context: StepContext) -> None:
        self.entries: list[TraceEntry] = []
        self._model, self._loss_fn, self._context = model, loss_fn, context
        self._fallback, self._generation = Fallback(context.tape_folder), 0
        self._policy, self._revision = ShadowPolicy(), 0
        # It guards the traces that have no shadow runs.
        self._state: PythonState | None = None
        self._has_counts = False
        # What had changed in Python's state before the last shadow run.
        self._changed: str | None = None
        self._steps = self._divergences = 0
        self._retraces: Counter[str] = Counter()
        self._said: set[str] = set()
        self._lone_shapes: set[Hashable] = set()

    def revision(self) -> int:
        """A number that rises whenever the traces are dropped, because the step has changed."""
        if self._generation != self._fallback.generation:
            self._drop_all()
        if self._state and (changed := self._state.first_change()):
            self._drop_all()
            self._count_retrace(changed)
        return self._revision

    def entry_for(
        self,
        batch: Any,
        failed: Sequence[TraceEntry] = (),
        dynamic: bool = False,
        is_run: bool = False,
    ) -> Found:
        """A trace that holds for this batch now.

        If the step `is_run`, the caller must finish its shadow run or undo it. One that reads
        values has not begun, and may yet diverge.
        """
        try:
            while not (found := self._checked(batch, failed, dynamic, is_run)):
                pass
        finally:
            self._policy.probed.clear()
        return found

    def _checked(
        self, batch: Any, failed: Sequence[TraceEntry], dynamic: bool, is_run: bool
    ) -> Found | None:
        """None means that something has been learnt, and that the next try may succeed."""
        try:
            found = self._candidate(batch, failed, dynamic)
        except Unfinished as unfinished:
            self._probe(unfinished, batch)
            return None
        entry, log = found.entry, found.entry.trace.calls
        is_new, entry.is_new = entry.is_new, False
        if log is None or (is_new and not (log.has_side_effects or log.has_reads)):
            # Tracing has run the code.
            return found
        try:
            self._changed = entry.trace.state.refresh()
        except Untraceable as error:
            self._fallback.give_way(error)
            return None
        assert entry.key.structure is not None
        job, sizes = self._bare_request(), found.shape.sizes if found.shape else {}
        shadow = ShadowRun(entry.trace, job, self._context.device, entry.key.structure, sizes)
        if log.has_reads and (is_run or is_new):
            return found._replace(shadow=shadow if is_run else None)
        is_kept = False
        try:
            shadow.run()
            is_kept = is_run
        except Divergence as divergence:
            self.follow(divergence)
            return None
        finally:
            if not is_kept:
                shadow.undo()
        return found._replace(shadow=shadow if is_run else None)

    def _probe(self, unfinished: Unfinished, batch: Any) -> None:
        probed = self._policy.probed
        if unfinished.read in probed or len(probed) >= _MOST_PROBES:
            self._policy.allows_side_effects = False
            return
        results = probing.results_of(unfinished.trace, batch_tensors(batch), self._context)
        probed[unfinished.read] = dict(zip(unfinished.numbers, results or (), strict=False))

    def follow(self, divergence: Divergence) -> None:
        """Makes the next trace allow for what the last one's shadow run has found."""
        entry = self.entries[-1]
        assert entry.trace.calls is not None
        policy = self._policy
        policy.varying |= dict.fromkeys(divergence.variables, True)
        self._drop_all()
        if divergence.is_only_values:
            return
        policy.expects_side_effects |= divergence.is_side_effect
        if divergence.stores_tensor and entry.steps <= 1:
            self._fallback.give_way(Untraceable("it stores a tensor where snugfit cannot see it"))
        elif entry.trace.calls.has_side_effects or entry.trace.calls.has_reads:
            self._divergences += 1
            most = _RETRACES_BEFORE_EAGER + self._steps // _STEPS_PER_RETRACE
            policy.allows_side_effects &= self._divergences < most
        else:
            self._count_retrace(self._changed or divergence.subject)

    def _drop_all(self) -> None:
        self._generation, self._state, self.entries = self._fallback.generation, None, []
        self._revision += 1
        self._policy.forget_states()

    def _candidate(self, batch: Any, failed: Sequence[TraceEntry], dynamic: bool) -> Found:
        """The trace for this batch, made now if there is none or if the state has changed."""
        key, inputs = self._key(batch)
        self.revision()
        counts = self._counts(key, inputs, failed) if self._has_counts else []
        if counts is None:
            counts = self._kept(self._static_entry(batch, dynamic)).counter.traced
            key, inputs = self._key(batch)
        key = _with_counts(key, counts)
        outline = _outline_of([*inputs, *_vectors(counts)]) if dynamic and key.structure else None
        shape = outline and shape_buckets.dynamic_shape_for(
            outline, self._context.current_numerics().shapes
        )
        if shape:
            shared = key._replace(shape=shape.pattern)
            try:
                entry = self._taken(shared, failed, shape.sizes) or self._share(batch, key, shape)
            except CountsNeeded:
                self._has_counts, self.entries = True, []
                return self._candidate(batch, failed, dynamic)
            if entry:
                return Found(self._kept(entry), inputs, shape)
        entry = self._taken(key, failed, {})
        if entry is None or _is_outgrown(entry, batch):
            del entry
            self._note_new(key)
            entry = self._static_entry(batch, dynamic)
            if entry.counter.traced and not self._has_counts:
                self._has_counts, self.entries = True, [entry]
                return self._candidate(batch, failed, dynamic)
            self._count_lone_shape(entry)
        return Found(self._kept(entry), self._key(batch)[1] if entry.is_new else inputs)

    def _counts(
        self, key: TraceKey, inputs: list[torch.Tensor], failed: Sequence[TraceEntry]
    ) -> list[int] | None:
        """The sizes that the batch's values give, if some trace can tell."""
        outline = _outline_of(inputs)
        for entry in reversed(self.entries):
            if entry in failed or not entry.key.is_like(key):
                continue
            if isinstance(pattern := entry.key.shape, Pattern):
                sizes = pattern.leading_sizes(outline) if outline else None
            else:
                sizes = {} if entry.key == _with_counts(key, entry.counter.traced) else None
            # The trace may not hold for these sizes.
            with suppress(RuntimeError, IndexError, Mispredicted):
                if sizes is not None:
                    return entry.counter.counts(inputs, sizes)
        return None

    def _static_entry(self, batch: Any, dynamic: bool) -> TraceEntry:
        traced = self._trace(batch)
        (key, inputs), counter = self._key(batch), SizeCounter(traced, self._context.device)
        outline = _outline_of([*inputs, *_vectors(counter.traced)]) if dynamic else None
        return TraceEntry(_with_counts(key, counter.traced), traced, outline, counter)

    def notes_on(self, entry: TraceEntry, bucket: ShapeBucket) -> Iterator[str]:
        if isinstance(pattern := entry.key.shape, Pattern):
            sizes = dict(bucket)
            layouts = zip(pattern.layouts(sizes), pattern.layouts(named(sizes)), strict=True)
            largest = dict.fromkeys(str(tuple(a[0])) for a, b in layouts if a != b)
            yield f"The plan is for shapes up to {' and '.join(largest)}, and runs smaller ones."
        elif obstacle := self._obstacle(entry):
            yield f"Each shape of batch is traced and planned anew, because {obstacle}."

    def _obstacle(self, entry: TraceEntry) -> str | None:
        obstacles = self._context.numerics.shapes.obstacles
        return obstacles.get(digest(entry.outline.kinds)) if entry.outline else None

    def _taken(
        self, key: TraceKey, failed: Sequence[TraceEntry], sizes: Sizes
    ) -> TraceEntry | None:
        for entry in reversed(self.entries):
            if entry.key == key and entry not in failed and entry.trace.symbolic.admits(sizes):
                self.entries.remove(entry)
                return entry if entry.is_current() else None
        return None

    def _kept(self, entry: TraceEntry) -> TraceEntry:
        self.entries = [*self.entries, entry][-_SHAPES_KEPT:]
        return entry

    def _note_new(self, key: TraceKey) -> None:
        if any(e.key.structure != key.structure and e.key[1:] == key[1:] for e in self.entries):
            self._count_retrace("something in the batch that is not a tensor")

    def _share(self, batch: Any, key: TraceKey, shape: DynamicShape) -> TraceEntry | None:
        """A trace for other sizes too. If there can be none, the shape history says why."""
        shared = key._replace(shape=shape.pattern)
        self._note_new(shared)
        try:
            traced = self._fallback.trace_varying(self._request(batch), shape, self._state)
            obstacle = self._fault_of(traced, batch, key, shape)
        except Untraceable as error:
            obstacle = error.cause + (f" at {Path(error.line).name}" if error.line else "")
        except SnugfitError:
            # The trace of this shape alone will explain it.
            return None
        if obstacle:
            shape_buckets.give_up(shape, obstacle, self._context.numerics.shapes)
            return None
        self._state = self._state or (None if traced.calls else traced.state)
        # A shape that has come only once may never come again, and its plan takes memory.
        self.entries = [e for e in self.entries if e.steps > 1 or not _is_of(e, shape.pattern)]
        return TraceEntry(shared, traced, None, SizeCounter(traced, self._context.device))

    def _fault_of(
        self, traced: Trace, batch: Any, key: TraceKey, shape: DynamicShape
    ) -> str | None:
        """Why the trace cannot be shared, if it cannot. It must match a trace of fixed sizes."""
        symbolic = traced.symbolic
        if not shape_buckets.serves_others(symbolic, shape):
            return shape_buckets.FIXED
        for other in self.entries:
            if other.key.is_like(key) and other.outline and _is_of(other, shape.pattern):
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
        if not failure.is_branch or len(failed) >= _BRANCHES_KEPT:
            self._fallback.give_way(failure)

    def after_step(self) -> None:
        self.entries[-1].steps += 1
        self._steps += 1
        self._fallback.after_step()

    def _key(self, batch: Any) -> tuple[TraceKey, list[torch.Tensor]]:
        if updater := self._context.updater:
            updater.refresh()
        conditions = (autocast_types(), kernel_switches(), updater and updater.fingerprint())
        if not self._fallback.is_whole:
            try:
                tensors, structure = flatten(batch, "batch")
            except Untraceable as error:
                self._fallback.give_way(error)
            else:
                inputs = list(tensors.values())
                return TraceKey(structure, kinds_of(inputs), conditions), inputs
        return TraceKey(None, None, (*conditions, self._model.training)), []

    def _bare_request(self) -> TraceRequest:
        forward_only = self._context.options.forward_only
        return TraceRequest(self._model, None, self._loss_fn, forward_only=forward_only)

    def _request(self, batch: Any) -> TraceRequest:
        """Also makes room for tracing the batch."""
        context, updater = self._context, self._context.updater
        # As after a layer is frozen, the others may be out of date too, and take memory.
        self.entries = [entry for entry in self.entries if entry.is_current()]
        context.arena.occupy(0)
        context.device.trim()
        under_trainer = context.options.under_trainer
        request = replace(
            self._bare_request(),
            batch=batch,
            trained=parameters_of(updater.optimizer) if updater and not under_trainer else None,
            checks_loss=not under_trainer,
            observers=observers_for(self._model, context),
            fuse=context.options.config.fuse,
            policy=self._policy,
        )
        if request.device is not context.device:
            raise UsageError(
                f"The model is on {request.device.place}, but was on {context.device.place} when "
                "the step was made. Move it first."
            )
        return request

    def _trace(self, batch: Any) -> Trace:
        traced = self._fallback.trace(self._request(batch), self._state)
        if self._generation != self._fallback.generation or (
            self._state is not traced.state and self._state and self._state.first_change()
        ):
            self._drop_all()
        self._state = self._state if traced.calls else traced.state
        notes = self._fallback.persistent_notes(traced)
        if not self._said.issuperset(notes):
            self._said.update(notes)
            warnings.warn(" ".join(notes), SnugfitWarning, stacklevel=2)
        return with_cached_prefix(traced, batch, self._context)

    def _count_retrace(self, cause: str) -> None:
        self._retraces[cause] += 1
        if self._retraces[cause] == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"The step keeps being planned again, which is slow, because {cause} keeps "
                "changing. If the step uses it, make it a tensor in the batch.",
                SnugfitWarning,
                stacklevel=2,
            )


def _vectors(counts: Sequence[int]) -> list[torch.Tensor]:
    return [torch.empty(count, dtype=torch.uint8, device="meta") for count in counts]


def _with_counts(key: TraceKey, counts: Sequence[int]) -> TraceKey:
    return key._replace(shape=(key.shape, *counts)) if counts else key


def _is_of(entry: TraceEntry, pattern: Pattern) -> bool:
    return entry.outline is not None and entry.outline.kinds == pattern.kinds


def _outline_of(tensors: Sequence[torch.Tensor]) -> Outline | None:
    """Returns None for a batch that could not be traced."""
    is_plain = all(
        t.layout is torch.strided and not (t.is_nested or t.is_conj() or t.requires_grad)
        for t in tensors
    )
    return Outline.of(tensors) if tensors and is_plain else None


def _is_outgrown(entry: TraceEntry, batch: Any) -> bool:
    whole = whole_of(entry.trace)
    return whole is not None and size_of(batch) > whole.size


def _layouts_of(tensors: Sequence[torch.Tensor]) -> list[Hashable]:
    """All that a trace takes for granted about the real tensors that it used."""
    sharing: dict[int, int] = {}
    return [
        (
            (tensor.weight, id(tensor.weight.stored))
            if isinstance(tensor, StoredWeight)
            else sharing.setdefault(id(tensor.untyped_storage()), index),
            (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device),
            tensor.requires_grad,
            private_torch.has_gradient_hooks(tensor),
        )
        for index, tensor in enumerate(tensors)
    ]


def kinds_of(tensors: Sequence[torch.Tensor]) -> Hashable:
    return tuple(
        (
            t.dtype,
            t.is_nested or t.shape,
            t.device,
            t.requires_grad,
            t.is_conj(),
            t.layout is torch.strided and not t.is_nested and t.stride(),
        )
        for t in tensors
    )
