"""Words a command's refusal of a budget, and allows for what loading took."""

from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.devices.interface import Device
from snugfit.devices.processor import PROCESSOR
from snugfit.errors import BudgetError
from snugfit.sizes import MIB, format_size, round_up
from snugfit.training.settings import budget_in_bytes

LOADING_MARGIN_BYTES = 16 * MIB


@contextmanager
def refusing(
    budget: str | None, lever: str, device: Device = PROCESSOR, option: str = "--budget"
) -> Iterator[None]:
    """For planning, once all is loaded. A refusal allows for the loading, and names a `lever`."""
    loading_bytes = device.high_water_bytes()
    least_bytes = round_up(loading_bytes + LOADING_MARGIN_BYTES, MIB)
    try:
        yield
    except BudgetError as error:
        minimum, reasons = max(error.minimum_bytes, least_bytes), str(error).rpartition("\n")[0]
        advice = f"Try {option} {minimum // MIB}MiB, or a smaller {lever}."
        raise BudgetError(f"{reasons}\n{advice}", minimum) from None
    limit = budget_in_bytes(budget)
    if limit is not None and loading_bytes > limit:
        raise BudgetError(
            f"A budget of {format_size(limit)} is too small: loading the model and the data took "
            f"{format_size(loading_bytes)}.\nTry {option} {least_bytes // MIB}MiB.",
            least_bytes,
        )
