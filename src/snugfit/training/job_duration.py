"""Predicts the time of all a job's steps, from the plan for its largest batch."""

import time
from itertools import islice

import torch

from snugfit import system
from snugfit.compiler.kernel_costs import DISK_BYTES_PER_SECOND
from snugfit.data.batches import Batch, label_count
from snugfit.data.records import Records
from snugfit.graph.operations import Phase
from snugfit.inference.forward_passes import ForwardPasses
from snugfit.planner.plan import Plan
from snugfit.training.job import Job, Update
from snugfit.weights.fingerprints import digest_of
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import StoredWeight

_SAMPLED_UPDATES = 64
_HASHED_NUMBERS = 2**22


def hashing_seconds(job: Job) -> float:
    """A run reads all of its base before the first step, to record what it was trained on."""
    stored = (p.weight.stored for p in job.model.parameters() if isinstance(p, StoredWeight))
    nbytes = sum(part.stored_nbytes for part in stored if isinstance(part, FileBytes))
    if nbytes > system.available_bytes():
        return nbytes / DISK_BYTES_PER_SECOND
    sample, start = torch.ones(_HASHED_NUMBERS, dtype=torch.bfloat16), time.perf_counter()
    digest_of(sample, sample.dtype)
    return (time.perf_counter() - start) * nbytes / sample.nbytes


def passes_seconds(job: Job, passes: ForwardPasses) -> float:
    """The time of the forward passes that the batches need first."""
    if not len(job.examples):
        return 0
    updates, first = _sampled_updates(job), min(job.steps, job.steps_per_epoch)
    new, old = (sum(passes.seconds(u, is_repeat) for u in updates) for is_repeat in (False, True))
    seconds = (first * new + (job.steps - first) * old) / len(updates)
    held_out = len(job.data.held_out or ()) / job.batch_size / job.options.accumulate
    return (seconds + held_out * new / len(updates)) / job.worker_count


def _sampled_updates(job: Job) -> list[Update]:
    return list(islice(job.order.updates(job.steps), _SAMPLED_UPDATES))


def _evaluations(job: Job) -> float:
    """How often one worker goes through the held-out examples, counting the start's evaluation."""
    every = job.duration.eval_every
    return (-(-job.steps // every) + 1) / job.worker_count if every else 0


def _records_seconds(job: Job, plan: Plan, examples: Records) -> float:
    """Making these batches may need the model, so their lengths stand for them."""
    longest, updates = job.lengths[-1], _sampled_updates(job)
    shards = [part for u in updates for rows in u for part in job.pieces_of(job.shard_of(rows, 0))]
    if job.unpadded:
        work = sum(examples.lengths()[rows].sum() for rows in shards) / longest
    else:
        work = sum(examples.work(rows, job.piece_size, longest) for rows in shards)
    seconds = job.steps * (work / len(updates) * plan.step_seconds + plan.closing.seconds({}))
    first = (s for s in plan.steps if s.operation.phase is Phase.FORWARD and not s.repeat)
    each = sum(step.cost.seconds for step in first) * work / sum(map(len, shards))
    count = _evaluations(job) * len(job.data.held_out or ()) * job.task.evaluation_cost
    return float(seconds + count * each * plan.micro_batches)


def steps_seconds(job: Job, plan: Plan) -> float:
    """A batch's arithmetic goes with its tokens, and a tiled head's with its labels."""
    closing_seconds = plan.closing.seconds({})
    if not (job.task.has_tokens and len(job.examples)):
        return job.steps * plan.update_of(job.batches_in_an_update).step_seconds
    if isinstance(job.examples, Records):
        return _records_seconds(job, plan, job.examples)
    tokens = job.blank_batch()["input_ids"].numel()
    head = forward = fixed = 0.0
    for step in plan.steps:
        seconds = step.cost.seconds * plan.micro_batches
        fixed += step.traffic.seconds({}) * plan.micro_batches
        if step.tiling and step.operation.body.labels is not None:
            head += seconds
        elif step.operation.phase is Phase.UPDATE:
            fixed += seconds
        elif step.operation.phase is Phase.FORWARD and not step.repeat:
            forward += seconds
    rest = max(plan.step_seconds - head - fixed, 0)

    def batch_seconds(batch: Batch | None) -> float:
        if batch is None:
            return 0
        return fixed + (rest * batch["input_ids"].numel() + head * label_count(batch)) / tokens

    updates = _sampled_updates(job)
    batches = (batch for update in updates for batch in job.batches_of(job.examples, update, 0))
    seconds = job.steps * (sum(map(batch_seconds, batches)) / len(updates) + closing_seconds)
    if (held_out := job.data.held_out) is not None:
        seconds += _evaluations(job) * held_out.lengths().sum() / tokens * (forward + head / 2)
    return float(seconds)
