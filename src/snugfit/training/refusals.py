"""Words a command's refusal of a budget, and allows for what loading took."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device
from snugfit.errors import BudgetError
from snugfit.sizes import MIB, format_size, round_up
from snugfit.training.settings import budget_in_bytes

LOADING_MARGIN_BYTES = 16 * MIB
# The code and buffers of quantizing's kernels stay in the process while it trains.
_LEFT_BY_QUANTIZING_BYTES = 32 * MIB


class QuantizingRefusal(BudgetError):
    """Its minimum is for making a run's quantized base, and training on that may need more."""


@contextmanager
def refusing(
    budget: str | None, lever: str, device: Device = CPU, option: str = "--budget"
) -> Iterator[Callable[[], None]]:
    """For planning, once all is loaded. A refusal allows for the loading, and names a `lever`.

    Loading that took too much is refused at the end. Work that is long calls what is yielded as
    soon as its own needs are met, to be refused then.
    """
    loading_bytes, limit = device.high_water_bytes(), budget_in_bytes(budget)
    least_bytes = round_up(loading_bytes + LOADING_MARGIN_BYTES, MIB)

    def check_loading() -> None:
        if limit is not None and loading_bytes > limit:
            raise BudgetError(
                f"A budget of {format_size(limit)} is too small: loading the model and the data "
                f"took {format_size(loading_bytes)}.\nTry {option} {least_bytes // MIB}MiB.",
                least_bytes,
            )

    try:
        yield check_loading
    except BudgetError as error:
        minimum, reasons = max(error.minimum_bytes, least_bytes), str(error).rpartition("\n")[0]
        advice = f"Try {option} {minimum // MIB}MiB, or a smaller {lever}."
        raise BudgetError(f"{reasons}\n{advice}", minimum) from None
    check_loading()


def for_whole_job(quantizing: BudgetError, training_bytes: int) -> BudgetError:
    """A refusal of quantizing, with a budget in which the same process can then train."""
    training_bytes = round_up(training_bytes + _LEFT_BY_QUANTIZING_BYTES, MIB)
    minimum = max(quantizing.minimum_bytes, training_bytes)
    reasons = str(quantizing).rpartition("\n")[0]
    return BudgetError(
        f"{reasons}\nTraining after that needs {format_size(training_bytes)}.\n"
        f"Try --budget {minimum // MIB}MiB, or a smaller --batch-size or --max-length.",
        minimum,
    )
