"""A process that trains a tiny transformer in its smallest budget, and then in eager PyTorch.

It prints what it finds as lines of JSON. It needs less memory than importing transformers does.
"""

import copy
import json
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from snugfit import native
from snugfit.devices.interface import Device
from snugfit.devices.registry import device_named
from snugfit.doctor.checks import CheckResult, Setting
from snugfit.errors import BudgetError, StorageError, UsageError
from snugfit.runtime.arena import Arena
from snugfit.sizes import MIB, format_size
from snugfit.step.train_step import TrainStep
from snugfit.tracing.model_call import computing_in
from snugfit.weights.scratch import scratch_folder

_WORDS, _WIDTH, _HEADS, _ROWS, _LENGTH, _STEPS = 8000, 64, 2, 8, 128, 3
_FLOAT32_ERROR, _TIMES_AUTOCASTS_ERROR = 1e-4, 2
_FREED_MIB, _KEPT_SHARE = 96, 0.4


class _TinyLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, x: torch.Tensor) -> Any:
        heads = self.mix(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.down(F.silu(self.up(x)))


class _Training:
    """Each way of training starts from the same weights, and gives Adam's mean of the gradients."""

    def __init__(self, device: Device, setting: Setting) -> None:
        torch.manual_seed(0)
        layers = (
            nn.Embedding(_WORDS, _WIDTH),
            _TinyLayer(),
            _TinyLayer(),
            nn.Linear(_WIDTH, _WORDS),
        )
        self._model, self._device, self._setting = nn.Sequential(*layers), device, setting
        self._batches = torch.randint(_WORDS, (_STEPS, _ROWS, _LENGTH + 1)).to(device.place)

    def _fresh(self, precision: str) -> tuple[nn.Module, torch.optim.AdamW, Callable[..., Any]]:
        model = copy.deepcopy(self._model).to(self._device.place)

        def loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
            with computing_in(precision, ids.device):
                logits = model(ids[:, :-1])
            return F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())

        return model, torch.optim.AdamW(model.parameters(), 1e-5), loss

    def planned(self, precision: str, budget: int | str) -> torch.Tensor:
        model, optimizer, loss = self._fresh(precision)
        options: dict[str, Any] = {"exact": self._setting.exact, "scratch": self._setting.scratch}
        step = TrainStep(model, optimizer, budget=budget, loss_fn=loss, dynamic=False, **options)
        for batch in self._batches:
            step(batch)
        step.release()
        return _mean_gradient(optimizer)

    def eager(self, precision: str) -> torch.Tensor:
        """It takes a row at a time, to need little memory."""
        model, optimizer, loss = self._fresh(precision)
        for batch in self._batches:
            for row in batch.split(1):
                (loss(model, row) / _ROWS).backward()
            optimizer.step()
            optimizer.zero_grad()
        return _mean_gradient(optimizer)

    def smallest_budget(self, precision: str) -> int:
        try:
            self.planned(precision, 1)
        except BudgetError as error:
            return error.minimum_bytes
        raise AssertionError("a budget of one byte was accepted")


def _mean_gradient(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    weights = optimizer.param_groups[0]["params"]
    return torch.cat([optimizer.state[weight]["exp_avg"].cpu().flatten() for weight in weights])


def _checks(device: Device, setting: Setting, precision: str) -> Iterator[CheckResult]:
    job = _Training(device, setting)
    budget_bytes = job.smallest_budget(precision)
    in_budget, peak_bytes = job.planned(precision, budget_bytes), device.high_water_bytes()
    paged, expected = job.planned("float32", "min"), job.eager("float32")

    def error_of(found: torch.Tensor) -> float:
        return float((found - expected).norm() / expected.norm())

    def compared(name: str, found: torch.Tensor, most: float) -> CheckResult:
        detail = f"the gradients' error is {error_of(found):.1e}, and may be {most:.1e}"
        return CheckResult(name, error_of(found) <= most, detail)

    most = _FLOAT32_ERROR
    if precision != "float32":
        most = _TIMES_AUTOCASTS_ERROR * error_of(job.eager(precision))
    yield compared(f"a step in {precision}", in_budget, most)
    yield compared("a paged step", paged, _FLOAT32_ERROR)
    detail = f"{format_size(peak_bytes)}, in a budget of {format_size(budget_bytes)}"
    yield CheckResult("a step's peak", peak_bytes <= budget_bytes, detail, is_of_budget=True)
    yield _freeing(device)


def _freeing(device: Device) -> CheckResult:
    """Half of it is an arena's, and half the allocator's."""
    device.trim()
    arena, half = Arena(device), _FREED_MIB // 2
    with device.steady():
        arena.occupy(half * MIB)
        held = [arena.window(0, half * MIB).fill_(1)]
        held += [torch.ones(MIB, dtype=torch.uint8, device=device.place) for _ in range(half)]
        device.synchronize()
        before_bytes = device.held_bytes()
        del held
        arena.occupy(0)
        device.trim()
        kept_bytes = max(_FREED_MIB * MIB - (before_bytes - device.held_bytes()), 0)
    detail = f"of {_FREED_MIB} MiB, the process kept {kept_bytes // MIB} MiB"
    return CheckResult("freeing memory", kept_bytes <= _KEPT_SHARE * _FREED_MIB * MIB, detail, True)


def _facts(device: Device, precision: str, scratch_bytes: int) -> dict[str, str]:
    compiled = [*native.instruction_sets()]
    facts = {
        "device": device.name,
        "precision": precision,
        "threads": f"{torch.get_num_threads()}, with {torch.backends.cpu.get_cpu_capability()}",
        "compiled kernels": compiled[-1] if compiled else "none, so a CPU is about half as fast",
        "scratch space": f"{format_size(scratch_bytes)} free",
    }
    if not device.is_host:
        facts["device memory"] = f"{format_size(device.available_bytes())} available"
    elif torch.version.cuda:
        facts["advice"] = "PyTorch's build for the CPU would leave 300 MiB more of a budget"
    return facts


def _tell(**found: object) -> None:
    print(json.dumps(found), flush=True)


def main(setting: Setting) -> None:
    warnings.simplefilter("ignore")
    try:
        device, folder = device_named(setting.device), scratch_folder(setting.scratch)
    except (UsageError, StorageError) as error:
        _tell(refusal=str(error))
        return
    precision = setting.precision or ("bfloat16" if device.is_fast_in_bfloat16 else "float32")
    precision = device.nearest_precision(precision)
    _tell(facts=_facts(device, precision, shutil.disk_usage(folder).free), scratch=str(folder))
    _tell(checks=[*_checks(device, setting, precision)])


if __name__ == "__main__":
    main(Setting(**json.loads(sys.argv[1])))
