"""How a job rounded the last time it was run here, so that a second run gives the same bits.

Kernels and tiles are chosen by timing, which is noisy. This lives in the plan cache: without it, a
run is as right, and merely chooses again.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch

from snugfit.checkpoint import versioned_json
from snugfit.compiler import disk_cache
from snugfit.compiler.numerics import Numerics, digest
from snugfit.errors import CheckpointError, SnugfitWarning
from snugfit.training.job import Job
from snugfit.training.run_identity import RunIdentity

_FORMAT = versioned_json.JsonFormat("snugfit precedent", 1)


class AutotuneCache:
    def __init__(self, job: Job, identity: RunIdentity, rank: int) -> None:
        inputs = [identity.model[part] for part in ("config", "weights", "adapter")]
        inputs += [data and data["digest"] for data in (identity.data, identity.evaluation)]
        conditions = (
            disk_cache.installation(),
            job.resources.budget,
            torch.get_num_threads(),
            job.device.conditions(),
        )
        key = digest((identity.settings, job.steps, inputs, conditions, rank, job.worker_count))
        self._path = disk_cache.folder() / f"job-{key}.json"

    def follow(self, present: Numerics) -> tuple[int, ...] | None:
        """Makes `present` follow the job's last run, if any, and returns that run's lengths."""
        if not self._path.exists():
            return None
        try:
            record = _FORMAT.read(self._path)
            with versioned_json.parsing(self._path):
                numerics, lengths = Numerics.from_record(record), [*map(int, record["lengths"])]
        except CheckpointError as error:
            warnings.warn(f"{error}, so it is made again.", SnugfitWarning, stacklevel=2)
            return None
        present.follow(numerics, is_restored=False)
        return tuple(lengths)

    def record(self, numerics: Numerics, lengths: Sequence[int]) -> None:
        # The plan already says so if the cache cannot be written.
        with suppress(OSError):
            _FORMAT.write(self._path, numerics.to_record() | {"lengths": list(lengths)})
