"""Loads the large libraries for a command: their notices stay out of its output."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from snugfit.display import output
from snugfit.errors import SnugfitWarning
from snugfit.garbage_collection import collector_paused
from snugfit.options.model_and_data import CommonOptions

_FULL_COLLECTION_INTERVAL = 1000


def show_warnings(say: Callable[[str], None]) -> None:
    warnings.showwarning = lambda message, *_args, **_kwargs: say(f"Warning: {message}")


def checking(options: CommonOptions) -> AbstractContextManager[None]:
    """Surrounds `loading`, for a command that computes on a machine which may be untested."""
    # It imports NumPy, which --help must not wait for.
    from snugfit.doctor.preflight import checking_the_machine

    return checking_the_machine(options, output.say_aside)


@contextmanager
def loading(warn: Callable[[str], None] | None = None) -> Iterator[None]:
    """Surrounds a command's imports, and then sends warnings to `warn`.

    The objects that the imports make last, so the collector is spared scanning them.
    """
    is_first = "torch" not in sys.modules
    output.show_status("Loading PyTorch and transformers")
    with collector_paused():
        quieten()
        yield
        if is_first:
            gc.collect()
            gc.freeze()
            # A full collection scans every plan. Planning makes one itself where that matters.
            gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_INTERVAL)
            # Collecting a job's plans at exit would take a second. But Triton lists its objects
            # as leaks if they are never collected.
            atexit.register(gc.unfreeze if "triton" in sys.modules else gc.freeze)
    output.show_status("Working")
    if warn:
        show_warnings(warn)


def quieten() -> None:
    """Hides the libraries' notices. Downloads still show their progress on a terminal."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", SnugfitWarning)
    from huggingface_hub.utils import enable_progress_bars  # type: ignore[attr-defined]
    from transformers.utils import logging

    logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()
