"""Every architecture in the installed transformers, in miniature, against eager PyTorch.

Each takes three steps on three batches, with the defaults and `budget="min"`. After each step the
loss, each gradient, each buffer, each weight and the random state are compared with eager's.
"""

import argparse
import copy
import json
import multiprocessing
import random
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from miniatures import KINDS, architectures, miniature
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import snugfit
from snugfit import private_torch
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.graph.operations import OPAQUE

# For each tensor: of its own norm, and of the norm of all of its kind.
OWN_TOLERANCE, SHARED_TOLERANCE = 1e-3, 1e-5
MOST_SECONDS = 900

ATTENTION = {
    getattr(torch.ops.aten, f"_scaled_dot_product_flash_attention_for_cpu{suffix}"): count
    for suffix, count in {
        "": lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
        "_backward": lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4]),
    }.items()
}
FLOPS = FlopCounterMode(custom_mapping=ATTENTION).flop_registry


class Wrong(Exception):
    pass


def optimizer_of(model):
    """Its momentum after each step is that step's gradient, for it is cleared in between."""
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def outcome(model, optimizer, take_step, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    optimizer.state.clear()
    # A model that seeds itself from the system would not even agree with itself.
    with mock.patch("torch.seed", return_value=seed):
        loss, weights = take_step().detach(), dict(model.named_parameters())
    states = {name: optimizer.state.get(weight) for name, weight in weights.items()}
    draws = [torch.rand(()).item(), random.random(), np.random.random()]
    return {
        "the": {"loss": loss, "random state": torch.tensor(draws)},
        "the gradient of": {name: s["momentum_buffer"] for name, s in states.items() if s},
        "the buffer": dict(model.named_buffers()),
        "the weight": {name: weight.detach() for name, weight in weights.items()},
    }


def compare(found, expected):
    """Returns the gradients' relative error."""
    errors = {}
    for kind, tensors in expected.items():
        if odd := found[kind].keys() ^ tensors.keys():
            raise Wrong(f"only one side has {kind} {min(odd)}")
        pairs = {
            name: (found[kind][name].double().nan_to_num(0, 0, 0), t.double().nan_to_num(0, 0, 0))
            for name, t in tensors.items()
        }
        total = sum(float(wanted.square().sum()) for _, wanted in pairs.values()) ** 0.5
        gaps = {name: float((given - wanted).norm()) for name, (given, wanted) in pairs.items()}
        for name, (_, wanted) in pairs.items():
            most = OWN_TOLERANCE * float(wanted.norm()) + SHARED_TOLERANCE * total
            if gaps[name] > most or not found[kind][name].isnan().equal(tensors[name].isnan()):
                raise Wrong(f"{kind} {name} is off by {gaps[name]:.2g} in {wanted.norm():.2g}")
        errors[kind] = sum(gap**2 for gap in gaps.values()) ** 0.5 / (total or 1)
    return errors["the gradient of"]


def check(model, batches, **options):
    """Raises `Wrong`. Returns the last plan, and the gradients' largest relative error."""
    reference = copy.deepcopy(model)
    ours, theirs = optimizer_of(model), optimizer_of(reference)
    step, errors = snugfit.TrainStep(model, ours, **{"budget": "min"} | options), []
    for seed, batch in enumerate(batches):

        def eagerly(batch=batch):
            (loss := reference(**copy.deepcopy(batch)).loss).backward()
            theirs.step()
            theirs.zero_grad()
            return loss

        expected = outcome(reference, theirs, eagerly, seed)
        errors.append(compare(outcome(model, ours, lambda b=batch: step(b), seed), expected))
        # Each step starts from the same weights, so that rounding does not add up.
        with torch.no_grad():
            for weight, twin in zip(model.parameters(), reference.parameters(), strict=True):
                twin.copy_(weight)
    return step.plan(batches[-1]), max(errors)


class Counting(private_torch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.flops = 0

    def add(self, operator, args, kwargs, result):
        if count := FLOPS.get(operator.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        return result

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.add(operator, args, kwargs, operator(*args, **(kwargs or {})))


def eager_share(model, batches):
    """The share of the matrix products' arithmetic that eager code does, after 15 steps."""
    step, ours, whole = snugfit.TrainStep(model), Counting(), Counting()
    dispatch = OperationTracker.__torch_dispatch__

    def counted(tracker, operator, types, args=(), kwargs=None):
        result = dispatch(tracker, operator, types, args, kwargs)
        return result if tracker.is_trial else ours.add(operator, args, kwargs, result)

    for batch in batches * 5:
        step(batch)
    for seed, batch in enumerate(batches):
        with mock.patch.object(OperationTracker, "__torch_dispatch__", counted):
            transformers.set_seed(seed)
            step(batch)
        with whole:
            transformers.set_seed(seed)
            model(**copy.deepcopy(batch)).loss.backward()
    return ours.flops / whole.flops


def judge(kind, name, options):
    try:
        model, batches = miniature(kind, name)
    except Exception as error:
        return {"verdict": "unbuilt", "why": repr(error)[:200]}
    try:
        plan, error = check(model, batches, **options)
    except Exception as error:
        verdict = "wrong" if isinstance(error, Wrong) else "failed"
        return {"verdict": verdict, "why": repr(error)[:400]}
    if any(step.operation.name in OPAQUE for step in plan.steps):
        why, share = " ".join(plan.graph.notes[:-1]), round(eager_share(model, batches), 3)
        return {"verdict": "opaque", "error": error, "eager share": share, "why": why}
    return {"verdict": "planned", "error": error}


def judge_apart(*arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(judge, arguments).get(MOST_SECONDS)
        except multiprocessing.TimeoutError:
            return {"verdict": "failed", "why": "it crashed, or took too long"}


def print_table(results):
    print("| Kind | Listed | Train eagerly | Right | With no opaque part | Wrong | Failed |")
    for kind in (*KINDS, "all"):
        found = Counter(r["verdict"] for r in results if kind in (r["kind"], "all"))
        right, listed = found["planned"] + found["opaque"], found.total()
        cells = (
            listed - found["unbuilt"],
            right,
            found["planned"],
            found["wrong"],
            found["failed"],
        )
        print("|", " | ".join(map(str, (kind, listed, *cells))), "|")


def prepare_process():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


def judge_causal_models(judge_one, description, processes=None):
    """The command of a script whose `judge_one(name)` returns a verdict and its reason."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    names = parser.parse_args().names or [n for kind, n in architectures() if kind == "causal"]
    prepare_process()
    # Once, for all the processes that are forked.
    judge_one("llama")
    verdicts = Counter()
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as pool:
        for name, (verdict, why) in zip(names, pool.imap(judge_one, names), strict=True):
            verdicts[verdict] += 1
            print(name, verdict, why, flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--log", type=Path, help="JSON lines; what it has already is not run again")
    given = parser.parse_args()
    prepare_process()
    # Once, for all the processes that are forked.
    check(*miniature("causal", "llama"))
    lines = given.log.read_text().splitlines() if given.log and given.log.exists() else []
    results = list(map(json.loads, lines))
    done = {(result["kind"], result["name"]) for result in results}
    for kind, name in architectures():
        if (kind, name) not in done and name in (given.names or [name]):
            result = {"kind": kind, "name": name} | judge_apart(kind, name, {"exact": given.exact})
            results.append(result)
            print(*result.values(), flush=True)
            if given.log:
                with given.log.open("a") as file:
                    print(json.dumps(result), file=file)
    print_table(results)
