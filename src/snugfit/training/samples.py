"""`train --samples`: a few held-out answers from before training, and from after it."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit import system
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import model_files
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.tasks.answer_scoring import answer_limit
from snugfit.tasks.base import Answered
from snugfit.training.job import Job

_PROMPT_CHARACTERS = 2000


def before_and_after(job: Job, run: Path) -> list[dict[str, str]]:
    held_out: Any = job.data.held_out
    if held_out is None:
        return []
    examples = held_out.only(np.arange(min(job.options.samples or 0, len(held_out))))
    result = resolve(str(run))

    def answers(reference: ModelReference) -> list[Answered]:
        gc.collect()
        system.trim_heap()
        config, precision = model_files.load_config(reference.whole), job.hyperparameters.precision
        model = LoadedModel(reference.name, reference, config, job.resources, precision)
        return list(job.task.answers(model, examples, answer_limit(examples)))

    first = answers(replace(job.reference, tokenizer=result.tokenizer))
    return [
        {
            "prompt": after.prompt[-_PROMPT_CHARACTERS:],
            "expected": after.expected,
            "before": before.generated,
            "after": after.generated,
        }
        for before, after in zip(first, answers(result), strict=True)
    ]
