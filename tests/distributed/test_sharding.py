import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from snugfit.distributed.sharding import ParameterShards, buckets_of


def shares_for(model, size, rank=0):
    shares = ParameterShards(rank, size)
    shares.follow(model, torch.optim.SGD(model.parameters()))
    return shares


@pytest.mark.parametrize("size", [2, 3])
def test_the_workers_own_equal_parts_of_gpt2(size):
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    for rank in range(size):
        sharing = shares_for(model, size, rank).sharing()
        assert sharing.owned_bytes / sharing.trained_bytes == pytest.approx(1 / size, rel=0.01)


def test_a_weight_keeps_its_owner_as_others_are_frozen_and_unfrozen():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    model[:3].requires_grad_(False)
    shares, optimizer = shares_for(model, 2), torch.optim.SGD(model.parameters())
    before = dict(shares.owners)
    model.requires_grad_()[5].requires_grad_(False)
    shares.follow(model, optimizer)
    assert [shares.owners[p] for p in before] == list(before.values())
    assert [*map(id, shares.order)] == [*map(id, model[:5].parameters())][::-1]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 1), st.booleans()), max_size=9))
def test_buckets_hold_each_element_once_and_in_order(listed):
    owned = [
        (torch.empty(count, dtype=torch.float64 if is_wide else torch.float32), owner)
        for count, owner, is_wide in listed
    ]
    buckets = list(buckets_of(owned, 64))
    found = [
        (id(part.tensor), bucket.owner, bucket.dtype, place)
        for bucket in buckets
        for part in bucket.stretches
        for place in range(part.start, part.stop)
    ]
    assert found == [(id(t), owner, t.dtype, i) for t, owner in owned for i in range(len(t))]
    assert all(0 < bucket.nbytes <= 64 for bucket in buckets)
