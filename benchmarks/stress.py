"""Seeded jobs at budgets from their minimum upwards, held against the budget and eager PyTorch.

A job has three processes, forked from this one once it has imported the libraries. One is refused a
budget, and so learns the minimum. One trains. One trains in eager PyTorch, and compares. This
process reads the second's high-water mark, from the end of its first plan, as the library promises.
It needs Linux.

    python benchmarks/stress.py [--jobs 200] [--first 0] [--seeds N...]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from stress_jobs import IN_FILES, STEPS, Job

import snugfit
from snugfit.sizes import MIB
from snugfit.weights.safetensors_io import write_tensors

FORK = multiprocessing.get_context("fork")
# The relative error of the losses, and of the gradients or the optimizer's averages of them.
TOLERANCES = {False: 1e-4, True: 3e-2}


def step_for(job: Job, model: Any, optimizer: Any, budget: int) -> snugfit.TrainStep:
    config = snugfit.MemoryOptimizationConfig(**dict.fromkeys(job.off, False))
    options = {"clip_norm": 1.0 if job.clips else None, "exact": job.exact, "config": config}
    # With one shape, the minimum has no room for others.
    options["dynamic"] = len(set(job.lengths)) > 1
    return snugfit.TrainStep(model, optimizer, budget=budget, loss_fn=job.loss_fn(), **options)


def outcome(model: Any, optimizer: Any, losses: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    found = {"losses/": torch.stack(losses).float(), "random state/": torch.get_rng_state()}
    found |= {f"buffers/{name}": buffer for name, buffer in model.named_buffers()}
    for name, weight in model.named_parameters():
        state = optimizer.state.get(weight, {}) if optimizer else {"grad": weight.grad}
        held = {key: t for key, t in state.items() if key != "step" and t is not None}
        found |= {f"gradients, as {key}/{name}": tensor for key, tensor in held.items()}
        found |= {f"weights/{name}": weight.detach()} if weight.requires_grad else {}
    return found


def find_minimum(job: Job, folder: Path, _parent: Any) -> int:
    try:
        with job.autocast():
            step_for(job, *job.build(folder), MIB).plan(job.batch(0), update=job.updates_at(0))
    except snugfit.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("a budget of 1 MiB was not refused")


def train(job: Job, folder: Path, budget: int, parent: Any) -> None:
    model, optimizer = job.build(folder)
    step, losses = step_for(job, model, optimizer, budget), []
    with job.autocast():
        step.plan(job.batch(0), update=job.updates_at(0))
        parent("planned")
        torch.manual_seed(job.seed)
        for number in range(STEPS):
            losses.append(step(job.batch(number), update=job.updates_at(number)))
    parent("trained")
    write_tensors(folder / "outcome", outcome(model, optimizer, losses))


def compare(job: Job, folder: Path, _parent: Any) -> dict[str, float]:
    """The relative error of each kind of result."""
    model, optimizer = job.build(folder)
    torch.manual_seed(job.seed)
    losses, loss_fn = [], job.loss_fn()
    for number in range(STEPS):
        with job.autocast():
            loss = loss_fn(model, job.batch(number))
        loss.backward()
        losses.append(loss.detach())
        if optimizer and job.updates_at(number):
            if job.clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    found, expected = load_file(folder / "outcome"), outcome(model, optimizer, losses)
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    gaps, sizes = Counter[str](), Counter[str]()
    for name, tensor in expected.items():
        gaps[kind := name.partition("/")[0]] += (
            (found[name].double() - tensor).square().sum().item()
        )
        sizes[kind] += tensor.double().square().sum().item()
    return {kind: (gap / (sizes[kind] or 1)) ** 0.5 for kind, gap in gaps.items()}


def forked(work: Callable[..., Any], *arguments: Any, at: Callable[..., None] = print) -> Any:
    """The child waits while `at` is told of each place that it reaches, and its id."""
    ours, theirs = FORK.Pipe()

    def run() -> None:
        try:
            found = work(*arguments, lambda place: (theirs.send((place, None)), theirs.recv()))
            theirs.send(("returned", found))
        except Exception:
            theirs.send(("failed", traceback.format_exc()))

    (child := FORK.Process(target=run)).start()
    theirs.close()
    try:
        while (message := ours.recv())[0] not in ("returned", "failed"):
            ours.send(at(message[0], child.pid))
    except EOFError:
        message = ("failed", "the process was killed")
    child.join()
    if message[0] == "failed":
        raise ChildProcessError(message[1])
    return message[1]


def judge(job: Job, folder: Path) -> tuple[str, str]:
    if job.model in IN_FILES:
        forked(lambda _parent: job.build(folder) and None)
    budget, peaks = int(forked(find_minimum, job, folder) * job.room), []

    def look(place: str, pid: int) -> None:
        if place == "planned":
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        else:
            status = Path(f"/proc/{pid}/status").read_text()
            peaks.append(int(status.partition("VmHWM:")[2].split()[0]) * 1024)

    forked(train, job, folder, budget, at=look)
    errors = forked(compare, job, folder)
    error = max(errors.values())
    facts = f"{peaks[0] / MIB:.0f} of {budget / MIB:.0f} MiB, error {error:.1e}"
    if peaks[0] > budget:
        return "OVER", facts
    if errors["random state"] or not error <= (0 if job.exact else TOLERANCES[job.bfloat16]):
        return "DIFFERENT", f"{facts} {errors}"
    return "ok", facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="these, in place of a range")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    for name in ("TrainStep", "load", "quantize"):
        getattr(snugfit, name)
    verdicts = Counter[str]()
    for seed in arguments.seeds or range(arguments.first, arguments.first + arguments.jobs):
        job = Job.of(seed)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SNUGFIT_CACHE"] = folder
            try:
                verdict, facts = judge(job, Path(folder))
            except ChildProcessError as error:
                verdict, facts = "FAILED", str(error)
        verdicts[verdict] += 1
        print(
            seed, verdict, facts, job if verdict != "ok" else f"{job.model}, {job.loss}", flush=True
        )
    print(dict(verdicts))
    sys.exit(verdicts.keys() != {"ok"})


if __name__ == "__main__":
    main()
