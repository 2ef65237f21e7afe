"""Writes and reads Lightning's checkpoints, which it would itself put in memory whole."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch

from snugfit import system
from snugfit.integrations import checkpoint_loading
from snugfit.weights import scratch


class LightningCheckpoints:
    """A checkpoint at a URL passes through a scratch folder. A user's own plugin is left alone."""

    def __init__(
        self, trainer: Any, options: Callable[[], dict[str, Any]], release: Callable[[], None]
    ) -> None:
        self._trainer, self._options, self._release = trainer, options, release
        # The file of the last checkpoint if it is mapped, and the folder of its copy if it has one.
        self._mapped: Path | None = None
        self._downloads: tempfile.TemporaryDirectory[str] | None = None

    def take_over(self) -> None:
        strategy = self._trainer.strategy
        strategy.save_checkpoint = partial(self._save, strategy.save_checkpoint)
        strategy.load_checkpoint = partial(self._load, strategy.load_checkpoint)
        for name in ("load_model_state_dict", "load_optimizer_state_dict"):
            setattr(strategy, name, partial(self._restore, getattr(strategy, name)))

    @property
    def _is_plain(self) -> bool:
        return type(self._trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO"

    def _save(
        self, method: Callable[..., None], checkpoint: Any, filepath: Any, **kwargs: Any
    ) -> None:
        self._release()
        with scratch.releasing():
            if not self._is_plain or any(kwargs.values()):
                method(checkpoint, filepath, **kwargs)
                return
            with self._written(str(filepath)) as path:
                torch.save(checkpoint, path)

    @contextmanager
    def _written(self, target: str) -> Iterator[Path]:
        """A path to write to, whose file then becomes the `target`, whole or not at all."""
        if "://" not in target:
            (path := Path(target)).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
                yield (whole := Path(folder, path.name))
                system.move(whole, path)
            return
        files, name = fsspec.url_to_fs(target)
        files.makedirs(name.rpartition("/")[0], exist_ok=True)
        with self._new_folder() as folder:
            yield (whole := Path(folder, "checkpoint"))
            with files.transaction, whole.open("rb") as source, files.open(name, "wb") as remote:
                shutil.copyfileobj(source, remote)

    def _load(self, method: Callable[..., Any], checkpoint_path: Any, **kwargs: Any) -> Any:
        self._mapped = self._downloads = None
        path, options = Path(checkpoint_path), self._options()
        if not self._is_plain or options["budget"] is None:
            return method(checkpoint_path, **kwargs)
        if "://" in str(checkpoint_path):
            files, name = fsspec.url_to_fs(str(checkpoint_path))
            self._downloads = self._new_folder()
            files.get_file(name, str(path := Path(self._downloads.name, "checkpoint")))
        is_tight = checkpoint_loading.is_tight(self._trainer.lightning_module, path, options)
        # PyTorch's first format cannot be mapped.
        if not (is_tight and zipfile.is_zipfile(path)):
            return method(path, **kwargs)
        self._mapped = path
        return torch.load(path, map_location="cpu", mmap=True, **kwargs)

    def _restore(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._mapped is None:
            method(*args, **kwargs)
            return
        module, optimizer = (
            self._trainer.lightning_module,
            next(iter(self._trainer.optimizers), None),
        )
        with checkpoint_loading.mapped(module, optimizer, self._mapped, self._options()):
            method(*args, **kwargs)

    def _new_folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(dir=scratch.scratch_folder(self._options()["scratch"]))
