"""Seeded jobs at budgets from their minimum upwards, held against the budget and eager PyTorch.

A job has three processes, forked from this one once it has imported the libraries. One is refused a
budget, and so learns the minimum. One trains. One trains in eager PyTorch, and compares. This
process reads the second's high-water mark. It needs Linux.

With --cgroup, the process that trains starts afresh in a control group of its own, made inside the
given one, whose memory limit is the budget.

    python benchmarks/stress.py [--jobs 200] [--first 0] [--seeds N...] [--cgroup FOLDER]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from stress_jobs import IN_FILES, Job
from stress_loops import run

import snugfit
from snugfit.sizes import MIB
from snugfit.weights.safetensors_io import write_tensors

# The relative error of the losses, and of the gradients or the optimizer's averages of them.
TOLERANCES = {False: 1e-4, True: 3e-2}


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
        run(job, *job.build(folder), folder, MIB)
    except snugfit.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("a budget of 1 MiB was not refused")


def train(job: Job, folder: Path, budget: int, parent: Any) -> None:
    model, optimizer = job.build(folder)
    losses = run(job, model, optimizer, folder, budget)
    parent("trained")
    write_tensors(folder / "outcome", outcome(model, optimizer, losses))


def compare(job: Job, folder: Path, _parent: Any) -> dict[str, float]:
    """The relative error of each kind of result."""
    model, optimizer = job.build(folder)
    losses = run(job, model, optimizer, folder, None)
    found, expected = load_file(folder / "outcome"), outcome(model, optimizer, losses)
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    gaps, sizes = Counter[str](), Counter[str]()
    for name, tensor in expected.items():
        gaps[kind := name.partition("/")[0]] += (
            (found[name].double() - tensor).square().sum().item()
        )
        sizes[kind] += tensor.double().square().sum().item()
    return {kind: (gap / (sizes[kind] or 1)) ** 0.5 for kind, gap in gaps.items()}


def serve(work: Callable[..., Any], arguments: Any, pipe: Any) -> None:
    quieten()
    try:
        found = work(*arguments, lambda place: (pipe.send((place, None)), pipe.recv()))
        pipe.send(("returned", found))
    except Exception:
        pipe.send(("failed", traceback.format_exc()))


@contextmanager
def limited(parent: Path | None, nbytes: int) -> Iterator[Path | None]:
    """A new control group, of either version."""
    if parent is None:
        yield None
        return
    (group := parent / f"stress-{os.getpid()}").mkdir()
    try:
        names = ("memory.max", "memory.limit_in_bytes")
        next(group / name for name in names if (group / name).exists()).write_text(str(nbytes))
        yield group
    finally:
        group.rmdir()


def in_a_child(
    work: Callable[..., Any],
    *arguments: Any,
    start: str = "fork",
    group: Path | None = None,
    at: Callable[..., None] = print,
) -> Any:
    """The child waits while `at` is told of each place that it reaches, and its id."""
    context: Any = multiprocessing.get_context(start)
    ours, theirs = context.Pipe()
    (child := context.Process(target=serve, args=(work, arguments, theirs))).start()
    if group:
        (group / "cgroup.procs").write_text(str(child.pid))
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


def judge(job: Job, folder: Path, cgroup: Path | None) -> tuple[str, str]:
    if job.model in IN_FILES:
        in_a_child(lambda _parent: job.build(folder) and None)
    start, peaks = "spawn" if cgroup else "fork", []
    budget = int(in_a_child(find_minimum, job, folder, start=start) * job.room)

    def look(_place: str, pid: int) -> None:
        status = Path(f"/proc/{pid}/status").read_text()
        peaks.append(int(status.partition("VmHWM:")[2].split()[0]) * 1024)

    with limited(cgroup, budget) as group:
        in_a_child(train, job, folder, budget, start=start, group=group, at=look)
    errors = in_a_child(compare, job, folder)
    error = max(errors.values())
    facts = f"{peaks[0] / MIB:.0f} of {budget / MIB:.0f} MiB, error {error:.1e}"
    if peaks[0] > budget:
        return "OVER", facts
    if errors["random state"] or not error <= (0 if job.exact else TOLERANCES[job.bfloat16]):
        return "DIFFERENT", f"{facts} {errors}"
    return "ok", facts


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="these, in place of a range")
    parser.add_argument("--cgroup", type=Path, help="a control group that this user may add to")
    arguments = parser.parse_args()
    quieten()
    for name in ("TrainStep", "load", "quantize"):
        getattr(snugfit, name)
    verdicts = Counter[str]()
    for seed in arguments.seeds or range(arguments.first, arguments.first + arguments.jobs):
        job = Job.of(seed)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SNUGFIT_CACHE"] = folder
            try:
                verdict, facts = judge(job, Path(folder), arguments.cgroup)
            except ChildProcessError as error:
                verdict, facts = "FAILED", str(error)
        verdicts[verdict] += 1
        print(
            seed,
            verdict,
            facts,
            job if verdict != "ok" else f"{job.model}, {job.loss}, {job.loop}",
            flush=True,
        )
    print(dict(verdicts))
    sys.exit(verdicts.keys() != {"ok"})


if __name__ == "__main__":
    main()
