"""A job's data, as it has been read for its task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.models.export import TokenizerFiles
from snugfit.models.tasks import Task
from snugfit.training.streams import Dataset, Stream

Say = Callable[[str], None]


@dataclass(frozen=True)
class TaskData:
    """`files` prepare the model's inputs. `usage` says how the data was read.

    With a `stream`, the `examples` are its first shard. For a model that writes, they were read
    with the `max_length`, and `marks` are the names of the tokenizer's added tokens. The `sample`
    shows the first example.
    """

    task: Task
    examples: Dataset
    held_out: Dataset | None
    files: TokenizerFiles = field(default_factory=dict)
    usage: Mapping[str, Any] = field(default_factory=dict)
    keeps_head: bool = True
    stream: Stream | None = None
    max_length: int | None = None
    marks: Mapping[int, str] = field(default_factory=dict)
    sample: str = ""

    def digest(self) -> str:
        return self.examples.digest() + (self.stream.shards.digest if self.stream else "")
