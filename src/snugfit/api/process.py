"""Runs a command inside the caller's process, and leaves that process as it found it."""

import gc
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit import system
from snugfit.display import output
from snugfit.display.reporter import ConsoleReporter
from snugfit.doctor.preflight import checking_the_machine
from snugfit.errors import SnugfitError, SnugfitWarning
from snugfit.options.conversion import scalar
from snugfit.options.model_and_data import CommonOptions

if TYPE_CHECKING:
    from snugfit.devices.interface import Device


@contextmanager
def scratch_for_rows(given: dict[str, Any]) -> Iterator[Path]:
    """A folder for the call's rows. Messages name those as the arguments that they were."""
    from snugfit.weights.scratch import scratch_folder

    named = None if given.get("scratch") is None else scalar(given["scratch"], Path, "scratch")
    with tempfile.TemporaryDirectory(dir=scratch_folder(named)) as folder:
        try:
            yield Path(folder)
        except SnugfitError as error:
            text, *others = error.fields()
            if folder not in text:
                raise
            raise type(error)(text.replace(folder + os.sep, ""), *others) from None


@contextmanager
def as_a_command(
    options: CommonOptions | None, is_quiet: bool, computes: bool = True
) -> Iterator[ConsoleReporter]:
    """The budget counts all that the process holds now, but not what it has held before."""
    reporter = ConsoleReporter(None if is_quiet else sys.stdout)
    status = nullcontext() if is_quiet else output.waiting("Loading PyTorch and transformers")
    with status, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("default", SnugfitWarning)
        with checking_the_machine(options, reporter.say) if options and computes else nullcontext():
            from snugfit.devices.registry import device_named

        device = device_named(options.device if options else "cpu")
        gc.collect()
        device.trim()
        device.forget_peak()
        try:
            with _libraries_restored(device), system.peak_from_now():
                yield reporter
        except (SnugfitError, KeyboardInterrupt) as error:
            _let_go(error)
            raise
        finally:
            gc.collect()
            device.trim()


def _let_go(error: BaseException | None) -> None:
    """A notebook keeps its last error, whose frames would keep the whole job in memory."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


@contextmanager
def _libraries_restored(device: "Device") -> Iterator[None]:
    """Hides their notices meanwhile, as the command does."""
    import torch
    from huggingface_hub import utils
    from transformers.utils import logging

    from snugfit.models.model_files import TRUSTS_REMOTE_CODE
    from snugfit.runtime.snapshot import Snapshot

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(TRUSTS_REMOTE_CODE.set, TRUSTS_REMOTE_CODE.get())
        stack.callback(Snapshot(generators=device.generators).restore)
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
            # Downloads keep theirs.
            utils.enable_progress_bars()  # type: ignore[attr-defined]
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield
