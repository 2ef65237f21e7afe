import itertools

import pytest
import torch

from snugfit import private_torch
from snugfit.graph.symbolic_sizes import evaluate
from snugfit.tracing.symint_patches import sizes_as_ints


@pytest.mark.parametrize(("start", "step"), list(itertools.product([0, 3, 30], [1, 4, -4, 64])))
def test_a_range_holds_for_exactly_the_sizes_that_give_its_values(start, step):
    with private_torch.fake_tensors(symbolic=True) as mode, sizes_as_ints():
        size, symbol = private_torch.symbolic_size(mode, "n", 13)
        found = range(start, size, step)
        guards = private_torch.size_guards(mode, {symbol: "n"})
    assert found == range(start, 13, step)
    admitted = [n for n in range(2, 99) if all(evaluate(guard, {"n": n}) for guard in guards)]
    assert admitted == [n for n in range(2, 99) if range(start, n, step) == found]


def test_a_modules_own_range_is_left_alone(monkeypatch):
    monkeypatch.setitem(globals(), "range", torch.arange)
    with sizes_as_ints():
        assert range is torch.arange
    assert range is torch.arange


def test_no_patch_stays_behind():
    before = [dict(vars(kind)) for kind in (torch.SymInt, torch.SymFloat, torch.SymBool)]
    with pytest.raises(KeyError), sizes_as_ints():
        raise KeyError
    assert [dict(vars(kind)) for kind in (torch.SymInt, torch.SymFloat, torch.SymBool)] == before
    assert not {"range", "isinstance"} & {*globals()}
