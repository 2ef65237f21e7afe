import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.graph.symbolic_sizes import evaluate, named, resolved

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
TREES = st.recursive(
    st.sampled_from("ab") | st.integers(-9, 9),
    lambda trees: st.tuples(st.sampled_from(OPERATORS), trees, trees),
    max_leaves=8,
)
SIZES = st.fixed_dictionaries({"a": st.integers(2, 40), "b": st.integers(2, 40)})


def computed(tree, sizes):
    if isinstance(tree, tuple):
        return tree[0](computed(tree[1], sizes), computed(tree[2], sizes))
    return sizes.get(tree, tree)


@given(TREES, SIZES, SIZES)
def test_arithmetic_at_some_sizes_holds_at_any_others(tree, first, second):
    try:
        now, later = computed(tree, first), computed(tree, second)
    except ZeroDivisionError:
        return
    size = computed(tree, named(first))
    assert int(size) == now
    assert resolved(size, second) == later
    assert resolved(size, named(second)) == computed(tree, named(second))


def test_sizes_are_equal_only_if_they_always_are():
    a, b = named({"a": 4, "b": 4}).values()
    assert (a - 1) * b + b == b * a
    assert (a * b * 6) // (b * 3) == a + a
    assert type(a * 2 - a - a) is int
    assert len({a, b, 4, a + 0}) == 3


def test_a_name_that_is_not_given_keeps_its_value_and_still_varies():
    a, b = named({"a": 3, "b": 5}).values()
    partly = resolved(a * b, {"a": 2})
    assert (int(partly), resolved(partly, {"b": 7})) == (10, 14)


def test_a_formula_that_leaves_the_whole_numbers_is_refused():
    sizes = named({"a": 3})
    assert evaluate(("pow", "a", 2), sizes) == evaluate(("mul", "a", "a"), sizes)
    with pytest.raises(ValueError, match="not in whole numbers"):
        evaluate(("pow", "a", -1), sizes)
