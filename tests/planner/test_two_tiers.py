"""Plans for a GPU, which need none: its side stream, and its paging to the host and the disk."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import adamw, squared, trainable
from tiny import blocks

import snugfit
from snugfit.errors import InvariantError
from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost
from snugfit.graph.io_traffic import READ_RATE, WEAR_RATE, WRITE_RATE
from snugfit.graph.values import Role, Tier
from snugfit.planner.offload_targets import PinningLimits, with_pinning
from snugfit.planner.passes.paging import pageable_slots, paged_slots, pinned_slots, with_paged
from snugfit.planner.pipeline import Planner
from snugfit.planner.replay_segments import graph_segments
from snugfit.planner.verifier import verify
from snugfit.sizes import MIB

BUS = {READ_RATE: Cost(1e-11), WRITE_RATE: Cost(1e-11), WEAR_RATE: Cost(0)}


@pytest.fixture(scope="module")
def planner():
    torch.manual_seed(0)
    model = blocks(6, 256)
    model[:4].requires_grad_(False)[0].norm.requires_grad_(True)
    graph = snugfit.capture(
        model, torch.randn(512, 256), squared, optimizer=adamw(trainable(model))
    )
    values = tuple(replace(value, tier=Tier.DEVICE) for value in graph.values)
    graph = replace(graph, values=values, tier=Tier.DEVICE, compiled=None)
    slots = pageable_slots(graph).keys()
    return Planner(with_paged(graph, slots), snugfit.MemoryOptimizationConfig(), slots)


@pytest.fixture(scope="module")
def smallest(planner):
    return planner.closest_plan("min", BUS, 0)


@pytest.fixture(scope="module")
def plan(planner, smallest):
    return planner.follow(replace(smallest.recipe, lead_bytes=8 * MIB), BUS)


def assert_rejected(plan, steps, problem):
    with pytest.raises(InvariantError, match=problem):
        verify(replace(plan, steps=tuple(steps)))


def copies(plan, name):
    """The positions of each such copy that runs aside, and of its await."""
    steps = plan.steps
    awaits = [(p, s.offsets) for p, s in enumerate(steps) if s.operation.name == ops.AWAIT]
    return [
        (start, next(p for p, offsets in awaits if p > start and offsets == step.offsets))
        for start, step in enumerate(steps)
        if step.aside and step.operation.name == name
    ]


def test_reads_spills_and_reloads_all_run_on_the_side_stream(plan, smallest):
    assert all(copies(plan, name) for name in ops.COPIES)
    assert not any(step.aside for step in smallest.steps)
    assert plan.step_seconds < smallest.step_seconds
    assert (plan.read_bytes, plan.written_bytes) == (smallest.read_bytes, smallest.written_bytes)


@settings(max_examples=20)
@given(st.integers(1, 32 * MIB), st.integers(0, 40 * MIB))
def test_any_lead_is_verified_and_adds_no_more_than_itself(planner, lead_bytes, room_bytes):
    plain = planner.search(BUS).fastest(room_bytes=room_bytes) or planner.search(BUS).smallest()
    found = planner.follow(replace(plain.recipe, lead_bytes=lead_bytes), BUS)
    assert found.live_bytes <= plain.live_bytes + lead_bytes
    assert found.step_seconds <= plain.step_seconds + 1e-6


def test_room_is_given_to_the_side_stream_where_that_is_faster(planner, smallest):
    room_bytes = smallest.arena_bytes + 16 * MIB
    found = planner.closest_plan(None, BUS, room_bytes)
    assert found.recipe.lead_bytes
    assert found.arena_bytes + found.kept_bytes <= room_bytes
    assert found.step_seconds < planner.search(BUS).fastest(room_bytes=room_bytes).step_seconds
    assert not planner.closest_plan(None, BUS, 1000 * MIB).read_bytes


def test_a_fast_bus_is_used_where_a_slow_one_gives_way_to_recomputing(planner):
    slow = {**BUS, READ_RATE: Cost(1e-9), WRITE_RATE: Cost(1e-9)}
    room_bytes = planner.search(BUS).ample_bytes() * 2 // 3
    found = [planner.closest_plan(None, rates, room_bytes) for rates in (BUS, slow)]
    assert found[0].read_bytes > found[1].read_bytes
    assert found[0].counts["recompute"] < found[1].counts["recompute"]


def test_the_estimate_of_two_streams_is_near_their_plans_time(planner, smallest):
    for share in (0.3, 0.5, 0.8):
        room_bytes = int(smallest.arena_bytes + planner.search(BUS).ample_bytes() * share)
        seconds = planner.closest_plan(None, BUS, room_bytes).step_seconds
        assert planner.search(BUS).seconds_within(room_bytes) == pytest.approx(seconds, rel=0.3)


def test_graphs_end_at_the_batch_the_side_stream_the_disk_and_effects(planner, smallest):
    for room_bytes, has_reads in ((0, False), (1000 * MIB, True)):
        pinned = with_pinning(smallest, PinningLimits(room_bytes))[0]
        inside = [pinned.steps[p] for segment in graph_segments(pinned) for p in segment]
        assert any(step.traffic.calls for step in inside) == has_reads
    plan = planner.closest_plan(None, BUS, planner.search(BUS).ample_bytes() * 2 // 3)
    assert any(step.aside for step in plan.steps)
    pinned = with_pinning(plan, PinningLimits(1000 * MIB))[0]
    inside = [pinned.steps[p] for segment in graph_segments(pinned) for p in segment]
    roles = {plan.graph.values[value].role for step in inside for value in step.operation.reads}
    assert Role.TEMPORARY in roles
    assert Role.INPUT not in roles
    assert not any(s.aside or s.operation.effect or s.operation.name == ops.AWAIT for s in inside)


@pytest.mark.parametrize("name", [ops.READ, ops.RELOAD])
def test_using_a_value_before_its_copy_is_awaited_is_a_race(plan, name):
    for _, end in copies(plan, name):
        steps, (value,) = list(plan.steps), plan.steps[end].offsets
        user = next(p for p, s in enumerate(steps) if p > end and value in s.operation.reads)
        steps.insert(user, steps.pop(end))
        assert_rejected(plan, steps, "races with the copy|still being copied")


def test_a_spills_buffer_may_not_be_used_again_before_it_is_awaited(plan):
    _, end = copies(plan, ops.SPILL)[0]
    assert_rejected(plan, plan.steps[:end] + plan.steps[end + 1 :], "races|still being copied")


def test_an_await_needs_its_copy_and_only_copies_run_aside(plan):
    start, _ = copies(plan, ops.READ)[0]
    steps = list(plan.steps)
    steps[start] = replace(steps[start], aside=False)
    assert_rejected(plan, steps, "awaits no copy")
    steps = [replace(s, aside=s.aside or s.operation.kind == "gelu") for s in plan.steps]
    assert_rejected(plan, steps, "only copies may run on the side stream")


def test_host_memory_goes_to_what_needs_it_then_to_writes_then_to_reads(smallest):
    graph = smallest.graph
    sizes = {role: graph.bytes_of(role, Tier.FILE) for role in Role}
    needing = {value.slot for value in graph.values if value.role is Role.TRAINABLE}

    def pinned(nbytes):
        found, added_bytes = with_pinning(smallest, PinningLimits(nbytes, needing))
        verify(found)
        assert found.pinned_bytes == added_bytes <= max(nbytes, sizes[Role.TRAINABLE])
        assert paged_slots(found.graph) == paged_slots(graph)
        whole = {
            role for role, n in sizes.items() if 0 < n == found.graph.bytes_of(role, Tier.PINNED)
        }
        return whole, found.pins_spills

    nbytes = sizes[Role.TRAINABLE]
    assert pinned(0) == pinned(nbytes) == ({Role.TRAINABLE}, False)
    nbytes += smallest.spill_bytes
    assert pinned(nbytes) == ({Role.TRAINABLE}, True)
    nbytes += sizes[Role.OPTIMIZER_STATE]
    assert pinned(nbytes) == ({Role.TRAINABLE, Role.OPTIMIZER_STATE}, True)
    assert Role.FROZEN in pinned(nbytes + sizes[Role.FROZEN])[0]


def test_what_is_paged_already_stays_where_it_is(smallest):
    first, second, *_ = sorted(paged_slots(smallest.graph))
    room = PinningLimits(0, pinned={first}, spill_bytes=smallest.spill_bytes)
    found, added_bytes = with_pinning(smallest, room)
    assert (pinned_slots(found.graph), found.pins_spills, added_bytes) == ({first}, True, 0)
    found, _ = with_pinning(smallest, PinningLimits(1000 * MIB, filed={second}))
    assert paged_slots(found.graph) - pinned_slots(found.graph) == {second}
