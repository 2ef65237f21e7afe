"""Data that is too large to read before training. Its first shard stands for the whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from snugfit import system
from snugfit.data.batches import Dataset
from snugfit.data.rows import Row
from snugfit.data.stream_shards import SHARD_BYTES, Shards
from snugfit.sizes import format_size


@dataclass(frozen=True)
class Stream:
    """`read` gives a shard's examples, and remarks on what it left out.

    It opens the tokenizer each time, so that steps can have that memory, `reading_bytes`.
    """

    shards: Shards
    read: Callable[[Iterable[Row]], tuple[Dataset, str]]
    reading_bytes: int = 0

    @property
    def scale(self) -> float:
        """About how many shards there are."""
        return self.shards.nbytes / self.shards.first_bytes

    def later(self, make_room: Callable[[], None], say: Callable[[str], None]) -> Iterator[Dataset]:
        """All shards but the first."""
        shards = iter(self.shards)
        with self.shards.unchanged():
            next(shards, None)
        for number in count(2):
            with self.shards.unchanged():
                if (rows := next(shards, None)) is None:
                    return
                make_room()
                examples, remarks = self.read(rows)
            system.trim_heap()
            if remarks:
                say(f"Data: in shard {number:,}:{remarks}")
            yield examples

    def summary(self, first_count: int) -> str:
        first, whole = map(format_size, (SHARD_BYTES, self.shards.nbytes))
        text = (
            f"\n  That is the first {first} of {whole}. The rest is read as training reaches it: "
            f"about {first_count * self.scale:,.0f} examples in all."
        )
        if not self.shards.is_mixed:
            text += (
                "\n  It can only be read from its start, so rows are shuffled only among their "
                "neighbours. If it is sorted, save it as JSONL or CSV, with no compression."
            )
        return text
