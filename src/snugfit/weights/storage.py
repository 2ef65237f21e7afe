"""Where a weight's bytes are kept: in memory, as a tensor, or in a file."""

from dataclasses import dataclass
from pathlib import Path

import torch

from snugfit.errors import UsageError


@dataclass(frozen=True)
class FileBytes:
    """A contiguous tensor at `offset_bytes` in a file, which is only ever read."""

    path: Path
    offset_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read_into(self, out: torch.Tensor) -> torch.Tensor:
        target = out.view(-1).view(torch.uint8).numpy()
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset_bytes)
                found_bytes = file.readinto(target.data)
        except OSError as error:
            raise UsageError(f"Cannot read the weights in {self.path}: {error.strerror}.") from None
        if found_bytes != target.size:
            raise UsageError(
                f"{self.path} ends before the weight at byte {self.offset_bytes} does. "
                "The file was cut short: fetch it again."
            )
        return out


StoredBytes = torch.Tensor | FileBytes


def in_memory(stored: StoredBytes) -> torch.Tensor:
    if isinstance(stored, FileBytes):
        return stored.read_into(torch.empty(stored.shape, dtype=stored.dtype))
    return stored
