"""Predicts the time of all a job's steps, from the plan for its largest batch."""

import time
from itertools import islice

import torch

from snugfit import system
from snugfit.compiler.kernel_costs import DISK_BYTES_PER_SECOND
from snugfit.data.batches import Batch, label_count
from snugfit.graph.operations import Phase
from snugfit.planner.plan import Plan
from snugfit.training.job import Job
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


def steps_seconds(job: Job, plan: Plan) -> float:
    """A batch's arithmetic goes with its tokens, and a tiled head's with its labels."""
    closing_seconds = plan.closing.seconds({})
    if not (job.task.has_tokens and len(job.examples)):
        return job.steps * plan.update_of(job.batches_in_an_update).step_seconds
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

    updates = list(islice(job.order.updates(job.steps), _SAMPLED_UPDATES))
    batches = (batch for update in updates for batch in job.batches_of(job.examples, update, 0))
    seconds = job.steps * (sum(map(batch_seconds, batches)) / len(updates) + closing_seconds)
    if (held_out := job.data.held_out) is not None and (every := job.duration.eval_every):
        share = held_out.lengths().sum() / job.worker_count / tokens
        seconds += -(-job.steps // every) * share * (forward + head / 2)
    return float(seconds)
