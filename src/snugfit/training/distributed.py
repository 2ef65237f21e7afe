"""What the workers of one command must have in common, and how they divide a batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from snugfit.compiler.numerics import digest
from snugfit.data import batches
from snugfit.data.batches import Batch, Dataset
from snugfit.device_and_budget import Resources
from snugfit.distributed.consistency import require_same
from snugfit.distributed.process_group import Workers
from snugfit.errors import UsageError, WorkerError
from snugfit.inference.forward_passes import ForwardPasses
from snugfit.interrupts import uninterrupted
from snugfit.options.declaration import declarations, flag_of
from snugfit.options.training import TrainOptions
from snugfit.training.job import Job, Update
from snugfit.training.run_folder import RunFolder, holding
from snugfit.training.run_identity import RunIdentity, shown
from snugfit.version import VERSION

_SAME_COMMAND = "Give every worker the same command. Only budgets, --threads and paths may differ."

Shard = tuple[Batch | None, float, int]
"""This worker's rows of a batch, the whole batch's weight in its update, and its own labels."""


@contextmanager
def shared_folder(out: Path, workers: Workers) -> Iterator[RunFolder]:
    """The leader locks the folder, and alone writes to it. The others must be able to read it."""

    def look() -> None:
        if not RunFolder(out).is_held():
            raise UsageError(
                f"{out} is not the folder that worker 0 writes to. Put --out on storage that all "
                "the workers share, for each of them reads its checkpoints."
            )

    with ExitStack() as stack:
        workers.run_on_leader(lambda: stack.enter_context(holding(out)) and None)
        workers.run_on_all("looking at the folder", look)
        yield RunFolder(out)


def require_same_options(options: TrainOptions, resources: Resources, workers: Workers) -> None:
    """The model and the data are compared by their contents instead, once they have been read."""
    shared = (name for name, _, declared in declarations(options) if not declared.per_worker)
    facts = {flag_of(name): shown(getattr(options, name)) for name in shared}
    facts |= {"--eval": "given" if options.eval else "not set", "snugfit": VERSION}
    facts["--device"] = resources.device.place.type
    facts["--precision"] = shown(options.precision and resources.precision_for(options.precision))
    require_same(workers, facts, "the settings", _SAME_COMMAND)


def require_same_identity(identity: RunIdentity, workers: Workers) -> None:
    model = {f"MODEL's {name}": str(found) for name, found in identity.model["config"].items()}
    model["the checksum of MODEL's weights"] = identity.model["weights"][:8]
    model["the checksum of the teacher's weights"] = identity.model.get("teacher", "none")[:8]
    require_same(workers, model, "the model", "Give every worker the same MODEL.")
    data = {}
    for title, found in (("DATA", identity.data), ("the data to evaluate on", identity.evaluation)):
        if found:
            data[title] = f"{found['examples']:,} examples (checksum {digest(found['digest'])[:8]})"
    data["the checksum of its shuffle"] = identity.data["order"][:8]
    require_same(workers, data, "the data", "Give every worker the same files.")


def shards_of(job: Job, examples: Dataset, update: Update, passes: ForwardPasses) -> list[Shard]:
    """This worker's shards, weighted so that the gradient is that of all the batches joined."""
    made: list[Batch | None] = []
    workers = passes.runner.workers

    def make() -> list[int]:
        usual = partial(job.batches_of, examples, update, workers.rank)
        made.extend(passes.batches(update, job.lengths, usual))
        return [batches.label_count(batch) if batch else 0 for batch in made]

    # Unpadded examples may take more rows on one worker than on another.
    found = workers.run_on_all("making a batch", make)
    most = max(map(len, found))
    counts = [[0] * (most - len(own)) + own for own in found]
    made[:0] = [None] * (most - len(made))
    totals = [sum(column) for column in zip(*counts, strict=True)]
    weights = (total / max(sum(totals), 1) for total in totals)
    return list(zip(made, weights, counts[workers.rank], strict=True))


@contextmanager
def stopping_together(workers: Workers) -> Iterator[Callable[[], bool]]:
    """Signals reach workers at different moments, so they wait until all ask whether one came."""
    if workers.is_alone:
        yield lambda: False
        return
    with uninterrupted() as signals:
        try:
            yield lambda: any(workers.gather("going on", bool(signals)))
        except WorkerError:
            # torchrun ends the others as soon as one is lost, which must not hide why.
            signals.clear()
            raise
