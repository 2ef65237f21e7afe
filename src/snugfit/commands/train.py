"""`snugfit train`: holds the run's folder, sets the job up, and runs its loop."""

import gc
import re
from dataclasses import replace
from functools import partial

from snugfit.commands import plan
from snugfit.device_and_budget import Resources, advice_for, resources_for
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.errors import BudgetError, SnugfitError
from snugfit.options.training import TrainOptions
from snugfit.paths import CHECKPOINTS
from snugfit.sizes import MIB, format_size, round_up
from snugfit.training import distributed
from snugfit.training.checkpoint_manager import require_resumable
from snugfit.training.job import Job
from snugfit.training.job_setup import prepare
from snugfit.training.loop import TrainingLoop
from snugfit.training.quantized_base import QuantizingRefusal
from snugfit.training.reporting import Reporter
from snugfit.training.results import RunOutcome
from snugfit.training.run_identity import RunIdentity, recorded_identity
from snugfit.training.trackers import Trackers

# The code and buffers of quantizing's kernels stay in the process while it trains.
_LEFT_BY_QUANTIZING_BYTES = 32 * MIB
# How PyTorch complains of code that was not written for autocast.
_MIXED_TYPES = re.compile(r"\bBFloat16\b")


def train(options: TrainOptions, reporter: Reporter, workers: Workers = ALONE) -> RunOutcome:
    try:
        return _train(options, reporter, workers)
    except SnugfitError as error:
        assert options.out
        is_free = options.precision is None and not (options.out / CHECKPOINTS).exists()
        if not (is_free and workers.size == 1 and _MIXED_TYPES.search(reason := str(error))):
            raise
    reporter.say(f"This model fails in bfloat16, so the run starts again in float32. {reason}")
    gc.collect()
    return _train(replace(options, precision="float32"), reporter, workers)


def _train(options: TrainOptions, reporter: Reporter, workers: Workers) -> RunOutcome:
    assert options.out
    resources = workers.own("finding the device", partial(resources_for, options, reporter.say))
    distributed.require_same_options(options, resources, workers)
    with distributed.shared_folder(options.out, workers) as folder:
        recorded = recorded_identity(folder.checkpoints)
        workers.run_on_leader(partial(require_resumable, folder))
        try:
            names = options.report_to if workers.is_leader else ()
            trackers = workers.own("starting the trackers", partial(Trackers, names, reporter))
            job = _prepared(options, resources, reporter, recorded, workers)
            reporter.working("Reading the model's weights", None)
            return TrainingLoop(job, folder, reporter, workers, trackers).run(recorded)
        except SnugfitError:
            if workers.is_leader and not folder.has_trained():
                folder.discard()
            raise


def _prepared(
    options: TrainOptions,
    resources: Resources,
    reporter: Reporter,
    recorded: RunIdentity | None,
    workers: Workers,
) -> Job:
    """If quantizing refuses the budget, the one that is named is enough for training too."""
    try:
        return prepare(
            options,
            resources,
            reporter.say,
            recorded=recorded,
            progress=reporter.working,
            workers=workers,
        )
    except QuantizingRefusal as error:
        # With a GPU, quantizing has the host's budget and training the GPU's.
        if not (resources.device.shares_host_memory and workers.is_leader):
            raise
        reason, quantizing_bytes = error.reason, error.minimum_bytes
    reporter.say("The budget is too small to quantize in. Finding one that suits training too...")
    training_bytes = plan.smallest_budget(options, resources, recorded, workers.size)
    training_bytes = round_up(training_bytes + _LEFT_BY_QUANTIZING_BYTES, MIB)
    minimum = max(quantizing_bytes, training_bytes)
    raise BudgetError(
        f"{reason}\nTraining after that needs {format_size(training_bytes)}.",
        minimum,
        advice_for(minimum, ["--max-length"]),
    )
