"""Writes and reads one checkpoint: a JSON record, and up to three safetensors files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snugfit import system
from snugfit.checkpoint import versioned_json
from snugfit.checkpoint.contract import TrainableParameterContract as Contract
from snugfit.errors import ContractError, DamageError, StorageError
from snugfit.weights.fingerprints import Fingerprint
from snugfit.weights.safetensors_io import open_tensors, write_tensors
from snugfit.weights.storage import FileBytes

FORMAT = versioned_json.JsonFormat("snugfit checkpoint", 1)
RECORD_NAME = "checkpoint.json"
WEIGHTS, OPTIMIZER, STATE = FILE_NAMES = [
    f"{name}.safetensors" for name in ("weights", "optimizer", "state")
]


@dataclass(frozen=True)
class Contents:
    """The fields of a checkpoint's JSON record.

    `first_contract` is from before training. `base` fingerprints the tensors that are not stored,
    and `magnitudes` stand for non-persistent buffers. The `rebound` buffers were replaced in
    training. `optimizer` and `state` are encoded, with their tensors in the files of those names.
    """

    step: int
    loss: float | None
    contract: Contract
    first_contract: Contract
    base: Mapping[str, Fingerprint]
    scales: Mapping[str, tuple[float, float]]
    magnitudes: Mapping[str, float]
    rebound: list[str]
    optimizer: Any
    state: Any


@dataclass(frozen=True)
class Checkpoint:
    """A verified checkpoint. `tensors` is keyed by file name, and then by tensor name."""

    path: Path
    contents: Contents
    tensors: Mapping[str, Mapping[str, FileBytes]]


def write(folder: Path, contents: Contents, tensors: Mapping[str, dict[str, torch.Tensor]]) -> None:
    files = {}
    for name, held in tensors.items():
        write_tensors(folder / name, held)
        files[name] = versioned_json.describe_file(folder / name)
        system.flush(folder / name)
    first = contents.first_contract
    record = vars(contents) | {
        "contract": json.loads(contents.contract.to_json()),
        "first_contract": None if first == contents.contract else json.loads(first.to_json()),
    }
    FORMAT.write(folder / RECORD_NAME, {"files": files, **record})


def read_contents(folder: Path) -> Contents:
    """Read and verify only the checkpoint's JSON record."""
    record = FORMAT.read(folder / RECORD_NAME)
    with versioned_json.parsing(folder / RECORD_NAME):
        return _contents(record)


def read(folder: Path) -> Checkpoint:
    """Verify a checkpoint. A `DamageError` names each file that is not as it was written."""
    for path in (folder / name for name in (RECORD_NAME, *FILE_NAMES)):
        if path.is_symlink():
            raise DamageError(f"{path} is a link, and could lead outside the checkpoint")
    record = FORMAT.read(folder / RECORD_NAME)
    tensors, damage = {}, []
    with versioned_json.parsing(folder / RECORD_NAME):
        contents = _contents(record)
        wanted = {WEIGHTS, STATE} if contents.optimizer is None else set(FILE_NAMES)
        if record["files"].keys() != wanted:
            raise ValueError(f"it lists the files {', '.join(record['files'])}")
        for name, described in record["files"].items():
            try:
                versioned_json.check_file(folder / name, described)
                tensors[name] = open_tensors(folder / name)
            except (DamageError, StorageError) as error:
                damage.append(str(error).partition(". ")[0])
    if damage:
        raise DamageError("; ".join(damage))
    return Checkpoint(folder, contents, tensors)


def _contents(record: Mapping[str, Any]) -> Contents:
    try:
        contract = first = Contract.from_json(json.dumps(record["contract"]))
        if record["first_contract"]:
            first = Contract.from_json(json.dumps(record["first_contract"]))
    except ContractError:
        raise ValueError("its contract cannot be read") from None
    return Contents(
        step=int(record["step"]),
        loss=None if record["loss"] is None else float(record["loss"]),
        contract=contract,
        first_contract=first,
        base={n: Fingerprint(t, tuple(shape), d) for n, (t, shape, d) in record["base"].items()},
        # Adding 0 rejects anything but a number, and keeps an integer an integer.
        scales={name: (a + 0, b + 0) for name, (a, b) in record["scales"].items()},
        magnitudes={name: float(number) for name, number in record["magnitudes"].items()},
        rebound=[str(name) for name in record["rebound"]],
        optimizer=record["optimizer"],
        state=record["state"],
    )
