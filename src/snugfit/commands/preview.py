"""`snugfit preview`: a job's examples as its model will see them. No weight is fetched."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from snugfit.device_and_budget import Resources, Say
from snugfit.models import model_files
from snugfit.options.model_and_data import parse_budget
from snugfit.options.training import TrainOptions
from snugfit.tasks.base import ExamplePreview
from snugfit.training.job_setup import read_job


def preview(options: TrainOptions, say: Say) -> Iterator[tuple[ExamplePreview, Callable[[], str]]]:
    """Each example, with what writes it as text. They are in order, unless the data is streamed."""
    budget = options.budget if options.device in (None, "cpu") else options.host_budget
    spec = read_job(options, Resources(budget=parse_budget(budget)), say)
    task, stream = spec.task, spec.data.stream
    tokenizer = model_files.load_tokenizer(spec.reference.tokenizer) if task.has_tokens else None
    for shard in chain([spec.data.examples], stream.later(lambda: None, say) if stream else ()):
        for example in task.previews(shard):
            yield example, partial(task.preview_text, example, tokenizer)
