"""How a job rounded the last time it was run here, so that a second run gives the same bits.

Kernels and tiles are chosen by timing, which is noisy. This lives in the plan cache: without it, a
run is as right, and merely chooses again.
"""

import warnings
from contextlib import suppress

import torch

from snugfit.checkpoint import records
from snugfit.errors import CheckpointError, SnugfitWarning
from snugfit.step import plan_cache
from snugfit.step.choices import Choices, digest
from snugfit.training.course import Course
from snugfit.training.job import Job

_FORMAT = records.Format("snugfit precedent", 1)


class Precedent:
    def __init__(self, job: Job, course: Course, rank: int) -> None:
        inputs = [course.model[part] for part in ("config", "weights", "adapter")]
        inputs += [data and data["digest"] for data in (course.data, course.evaluation)]
        conditions = (
            plan_cache.installation(),
            job.settings.budget,
            torch.get_num_threads(),
            job.device.conditions(),
        )
        key = digest((course.settings, job.steps, inputs, conditions, rank, job.worker_count))
        self._job, self._path = job, plan_cache.folder() / f"job-{key}.json"

    def follow(self, present: Choices) -> bool:
        """Whether there was one. It settles the job's lengths too."""
        if not self._path.exists():
            return False
        try:
            record = _FORMAT.read(self._path)
            with records.understanding(self._path):
                choices, lengths = Choices.from_record(record), [*map(int, record["lengths"])]
        except CheckpointError as error:
            warnings.warn(f"{error}, so it is made again.", SnugfitWarning, stacklevel=2)
            return False
        present.follow(choices, is_restored=False)
        self._job.lengths = lengths
        return True

    def record(self, choices: Choices) -> None:
        # The plan already says so if the cache cannot be written.
        with suppress(OSError):
            _FORMAT.write(self._path, choices.to_record() | {"lengths": self._job.lengths})
