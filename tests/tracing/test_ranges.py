import itertools

import pytest
import torch

from snugfit import private_torch
from snugfit.graph.symbols import evaluate
from snugfit.tracing.ranges import ranges_by_turns


@pytest.mark.parametrize(("start", "step"), list(itertools.product([0, 3, 30], [1, 4, -4, 64])))
def test_a_range_holds_for_exactly_the_sizes_that_give_its_values(start, step):
    with private_torch.fake_tensors(symbolic=True) as mode, ranges_by_turns():
        size, symbol = private_torch.symbolic_size(mode, "n", 13)
        found = range(start, size, step)
        guards = private_torch.size_guards(mode, {symbol: "n"})
    assert found == range(start, 13, step)
    admitted = [n for n in range(2, 99) if all(evaluate(guard, {"n": n}) for guard in guards)]
    assert admitted == [n for n in range(2, 99) if range(start, n, step) == found]


def test_a_modules_own_range_is_left_alone(monkeypatch):
    monkeypatch.setitem(globals(), "range", torch.arange)
    with ranges_by_turns():
        assert range is torch.arange
    assert range is torch.arange
