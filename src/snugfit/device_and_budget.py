"""The device, budgets and precision that a command computes with, and how it refuses a budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device
from snugfit.devices.registry import device_named
from snugfit.errors import BudgetError, UsageError
from snugfit.models import model_files
from snugfit.options.model_and_data import CommonOptions, Precision, parse_budget
from snugfit.sizes import MIB, Limit, format_size, round_up

Say = Callable[[str], None]

_LOADING_MARGIN_BYTES = 16 * MIB


@dataclass(frozen=True)
class Resources:
    device: Device = CPU
    budget: Limit | None = None
    host_budget: Limit | None = None
    scratch: Path | None = None

    @property
    def budget_bytes(self) -> int | None:
        """The budget, or None unless it is a size."""
        return self.budget if isinstance(self.budget, int) else None

    @property
    def on_host(self) -> "Resources":
        """The resources for work that is always the CPU's, such as reading the data."""
        budget = self.budget if self.device.shares_host_memory else self.host_budget
        return Resources(CPU, budget, None, self.scratch)

    def limits(self) -> dict[str, Any]:
        """The budgets and the scratch folder, as keyword arguments of a step."""
        return {"budget": self.budget, "host_budget": self.host_budget, "scratch": self.scratch}

    def precision_for(self, asked: Precision, say: Say = lambda _text: None) -> Precision:
        if self.device.nearest_precision(asked) == asked:
            return asked
        say("This GPU has no bfloat16, so it computes in float16, and trains with loss scaling.")
        return "float16"


def configure_process(options: CommonOptions) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    model_files.TRUSTS_REMOTE_CODE.set(options.trust_remote_code)


def resources_for(options: CommonOptions, say: Say) -> Resources:
    device = device_named(options.device)
    if device.shares_host_memory and options.host_budget:
        raise UsageError(
            "--host-budget is for a job on a GPU with memory of its own. Here --budget is the "
            "memory of the process. Leave it out."
        )
    if not device.is_host:
        meaning = "the memory that PyTorch reserves on it, and --host-budget that of the process"
        if device.shares_host_memory:
            meaning = "the memory of the whole process"
        say(
            f"Device: {device.place} ({device.name}). --budget is {meaning}. "
            f"{' '.join(device.caveats())} --device cpu avoids it."
        )
    host_budget = parse_budget(options.host_budget, "--host-budget")
    return Resources(device, parse_budget(options.budget), host_budget, options.scratch)


def budget_to_load(loading_bytes: int) -> int:
    """The smallest budget to advise, where loading the model and the data took this much."""
    return round_up(loading_bytes + _LOADING_MARGIN_BYTES, MIB)


@contextmanager
def refusing(
    resources: Resources, *levers: str, flag: str = "--budget"
) -> Iterator[Callable[[], None]]:
    """Surrounds planning. A refusal allows for what loading took, and names the `levers` to lower.

    Loading that took too much is refused at the end. Long work calls what is yielded as soon as
    its own needs are met, to be refused then.
    """
    loading_bytes, limit = resources.device.high_water_bytes(), resources.budget_bytes
    least_bytes = budget_to_load(loading_bytes)

    def check_loading() -> None:
        if limit is not None and loading_bytes > limit:
            raise BudgetError(
                f"A budget of {format_size(limit)} is too small: loading the model and the data "
                f"took {format_size(loading_bytes)}.",
                least_bytes,
                f"Try {flag} {least_bytes // MIB}MiB.",
            )

    try:
        yield check_loading
    except BudgetError as error:
        minimum = max(error.minimum_bytes, least_bytes)
        raise BudgetError(error.reason, minimum, advice_for(minimum, levers, flag)) from None
    check_loading()


def advice_for(minimum_bytes: int, levers: Sequence[str], flag: str = "--budget") -> str:
    others = f", or a smaller {' or '.join(levers)}" if levers else ""
    return f"Try {flag} {minimum_bytes // MIB}MiB{others}."
