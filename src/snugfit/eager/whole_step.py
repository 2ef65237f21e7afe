"""The last resort: the loss and its backward pass run eagerly, as the graph's one operation.

Gradients go to `.grad` by autograd itself. What is saved for the backward pass may still wait in a
file, and the optimizer state may still be paged.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from snugfit import private_torch
from snugfit.eager.opaque_modules import observing
from snugfit.eager.opaque_records import MemoryUsage
from snugfit.eager.operation_tracking import OperationMemory, OperationTracker
from snugfit.eager.rollback import Rollback, is_plain
from snugfit.eager.saved_tensors import Folder, SavedTensors
from snugfit.eager.trial_limit import TrialLimit
from snugfit.errors import CaptureError, SnugfitError
from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost
from snugfit.graph.operations import Handle
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.runtime.side_effects import require_finite
from snugfit.tracing.backward_pass import Gradient
from snugfit.tracing.graph_breaks import summary_of
from snugfit.tracing.guards import TraceGuard
from snugfit.tracing.held_output import drop_output
from snugfit.tracing.model_call import (
    NO_AUTOCAST,
    Autocast,
    autocast_types,
    autocasting,
    loss_and_extras,
)
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import Structure, detached, flatten
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.tracer import Trace, TraceRequest, snapshot
from snugfit.weights.stored_weight import StoredWeight

_UNMEASURED = MemoryUsage((Cost(1.0, guessed=True),), (), 0, 0, OperationMemory())


@dataclass(frozen=True, eq=False)
class EagerStep:
    """A step that runs eagerly. `job` has no batch, and `usage` holds up to a batch's `size`."""

    job: TraceRequest
    autocast: Autocast
    usage: MemoryUsage
    size: float
    with_tape: bool = True

    @property
    def is_measured(self) -> bool:
        return self.usage is not _UNMEASURED

    def run(self, batch: Any, weight: float, tracker: OperationTracker) -> list[Any]:
        """The loss and the extras, or else all that a forward pass returns."""
        job = self.job
        drop_output()
        with tracker.tracking(), torch.set_grad_enabled(not job.forward_only):
            with autocasting(self.autocast), observing({} if tracker.is_trial else job.observers):
                result = job.loss_fn(job.model, batch)
            # The caller's own autocast would keep the cast weights past their update.
            torch.clear_autocast_cache()
            if job.forward_only:
                return [result]
            loss, extras = loss_and_extras(result)
            if job.checks_loss and not tracker.is_trial:
                require_finite(loss.item())
            with autocasting(NO_AUTOCAST):
                # A trial must not free the history of a tensor that comes from outside.
                seed = torch.full_like(loss, weight)
                torch.autograd.backward(loss, seed, retain_graph=tracker.is_trial or None)
        return [loss.detach(), detached(extras)]


def size_of(batch: Any) -> int:
    """The count of numbers in a batch, with the tensors and arrays in other objects' attributes."""
    sizes: list[int] = []

    def count(item: Any, _path: str, depth: int = 2) -> None:
        sizes.append(size if isinstance(size := getattr(item, "size", 0), int) else 0)
        if depth and hasattr(item, "__dict__"):
            inner = flatten(vars(item), "", lambda held, path: count(held, path, depth - 1))[0]
            sizes.extend(tensor.numel() for tensor in inner.values())

    tensors = flatten(batch, "batch", count)[0]
    return sum(tensor.numel() for tensor in tensors.values()) + sum(sizes)


def as_whole(job: TraceRequest, is_reversible: bool, folder: Folder, limit: TrialLimit) -> Trace:
    """The whole step as one eager operation. If it `is_reversible`, a trial run measures it."""
    bare = replace(job, batch=None, fuse=False)
    whole = EagerStep(bare, autocast_types(), _UNMEASURED, float("inf"))
    held = dict.fromkeys((*job.model.parameters(), *job.model.buffers(), *(job.trained or ())))
    for tensor in held:
        if not (tensor.is_cpu or tensor.device == job.device.place):
            name = job.names().get(id(tensor), "a parameter of the optimizer")
            raise CaptureError(
                f"Cannot capture the step: {name} is on {tensor.device}. Move it to "
                f"{job.device.place}."
            )
    tensors = [t for t in held if is_plain(t) or (isinstance(t, StoredWeight) and t.requires_grad)]
    if is_reversible:
        tape = SavedTensors(folder(), limit)
        whole = _measured(whole, job, tape, [t for t in tensors if t.requires_grad], limit)
    recorder = Recorder(TraceGuard(job.model, ()), job.names(), job.forward_only, job.device)
    with private_torch.fake_tensors():
        args = [Handle(recorder.slot_for(whole)), (), tensors, None, 0]
        recorder.record(ops.OPAQUE_FORWARD, args, [], effect=True)
        wanted = held if job.trained is None else set(job.trained)
        trained = (t for t in tensors if t.requires_grad and t in wanted and not job.forward_only)
        gradients = tuple(Gradient(t, recorder.view_of(t), None) for t in trained)
    # The model's own tables of tensors are all that this takes for granted.
    tables = [private_torch.own_tensors(module)[0] for module in job.model.modules()]
    return Trace(
        symbolic=SymbolicGraph(recorder.builder.build()),
        slots=tuple(recorder.slots),
        input_count=0,
        gradients=gradients,
        token=None,
        extras=Structure(object),
        tensors=tuple(tensors),
        state=PythonState({"the model's parameters": tables}),
    )


def _measured(
    whole: EagerStep,
    job: TraceRequest,
    tape: SavedTensors,
    weights: list[torch.Tensor],
    limit: TrialLimit,
) -> EagerStep:
    # Some of PyTorch, such as `torch.func.grad`, refuses to have its saved tensors taken over.
    for used in (tape, None):
        undo = Rollback(
            snapshot(job), PythonState({"batch": job.batch}), generators=job.device.generators
        )
        tracker = OperationTracker(used, undo, device=job.device, limit=limit)

        def leave_out(weight: torch.Tensor, tracker: OperationTracker = tracker) -> None:
            tracker.excluded_bytes += weight.nbytes if is_plain(weight.grad) else 0  # type: ignore[arg-type]

        try:
            with ExitStack() as stack:
                stack.enter_context(job.device.steady())
                for weight in weights:
                    undo.set_aside_gradient(weight)
                    # The plan counts the gradients apart.
                    stack.enter_context(weight.register_post_accumulate_grad_hook(leave_out))
                whole.run(job.batch, 1.0, tracker)
        except SnugfitError:
            raise
        except Exception as error:
            limit.raise_if_short()
            failure = error
            continue
        finally:
            undo.restore()
        saved_bytes = used.saved_bytes if used else 0
        usage = MemoryUsage(tuple(tracker.costs), (), saved_bytes, 0, tracker.headroom)
        return EagerStep(whole.job, whole.autocast, usage, size_of(job.batch), used is not None)
    raise CaptureError(
        f"The step fails in plain PyTorch too: {summary_of(failure)}. Check the batch and the loss."
    ) from failure
