"""How closely snugfit's results follow eager PyTorch's on the race's jobs.

The plans are the smallest there are, so that they recompute and tile the most.
"""

import argparse
import copy
import sys

import torch
from workloads import WORKLOADS, adamw, build

import snugfit

SMALLEST = snugfit.MemoryOptimizationConfig(max_memory_usage="min")
TOLERANCE = 1e-4


def run(model: torch.nn.Module, step, batch: dict[str, torch.Tensor], steps: int) -> dict:
    """All that the steps leave behind."""
    torch.manual_seed(1)
    left = {f"loss {number}": step(batch) for number in range(steps)}
    left |= {f"gradient {n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return left | model.state_dict() | {"random state": torch.get_rng_state()}


def both_ways(name: str, exact: bool, updating: bool) -> tuple[dict, dict]:
    model, batch = build(name)
    for parameter_name, parameter in model.named_parameters():
        # An adapter starts at zero, which would leave half of its gradients untested.
        if "lora_B" in parameter_name:
            torch.nn.init.normal_(parameter, std=0.01)
    reference = copy.deepcopy(model)
    optimizer = adamw(reference)

    def eager(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = reference(**batch).loss
        loss.backward()
        if updating:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    step = snugfit.TrainStep(
        model, adamw(model) if updating else None, exact=exact, config=SMALLEST
    )
    return run(model, step, batch, 1 + updating), run(reference, eager, batch, 1 + updating)


def same_bits(found: dict, expected: dict) -> bool:
    return found.keys() == expected.keys() and all(
        torch.equal(found[k], expected[k]) for k in found
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    agreed = True
    for name in parser.parse_args().only:
        exact = all(same_bits(*both_ways(name, True, updating)) for updating in (False, True))
        found, expected = both_ways(name, exact=False, updating=False)
        keys = [key for key in expected if key.startswith("gradient")]
        difference = sum((found[key] - expected[key]).double().square().sum() for key in keys)
        error = (
            float(difference / sum(expected[key].double().square().sum() for key in keys)) ** 0.5
        )
        same_masks = torch.equal(found["random state"], expected["random state"])
        print(
            f"{WORKLOADS[name].title}: exact=True is {'bit for bit' if exact else 'DIFFERENT'}; by "
            f"default the gradients' relative error is {error:.1e}, and the random state is "
            f"{'the same' if same_masks else 'DIFFERENT'}",
            flush=True,
        )
        agreed &= exact and same_masks and error < TOLERANCE
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
