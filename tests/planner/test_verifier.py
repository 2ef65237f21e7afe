"""Each test damages a good plan in one way."""

from dataclasses import replace

import pytest
import torch
from oracle import SMALLEST, adamw
from tiny import language_model, next_word_loss, word_batches

import snugfit
from snugfit.errors import InvariantError
from snugfit.graph import operations as ops
from snugfit.planner import buffer_assignment
from snugfit.planner.passes.paging import pageable_slots, with_paged
from snugfit.planner.verifier import verify


@pytest.fixture(scope="module")
def graph():
    torch.manual_seed(0)
    model = language_model()
    return snugfit.capture(
        model, word_batches(1)[0], next_word_loss, optimizer=adamw(model.parameters())
    )


@pytest.fixture(scope="module")
def plan(graph):
    return snugfit.MemoryOptimizer(SMALLEST).optimize(graph).plan


def position_of(plan, wanted):
    return next(i for i, step in enumerate(plan.steps) if wanted(step))


def assert_rejected(plan, steps, message):
    with pytest.raises(InvariantError, match=message):
        verify(replace(plan, steps=tuple(steps)))


def test_a_missing_recomputation(plan):
    at = position_of(plan, lambda step: step.repeat and step.operation.kind == "addmm")
    assert_rejected(plan, plan.steps[:at] + plan.steps[at + 1 :], "is not there")


def test_a_missing_update(plan):
    assert plan.steps[-1].operation.name == ops.UPDATE
    assert_rejected(plan, plan.steps[:-1], "never runs")


def test_an_update_done_twice(plan):
    assert_rejected(plan, [*plan.steps, replace(plan.steps[-1], repeat=True)], "runs twice")


def test_a_recomputation_after_its_weight_was_updated(plan):
    step = plan.steps[position_of(plan, lambda step: step.operation.kind == "embedding")]
    assert_rejected(plan, [*plan.steps, replace(step, repeat=True)], "of another moment")


def test_a_product_written_over_its_own_input(plan):
    at = position_of(plan, lambda step: step.operation.kind == "addmm")
    step, steps = plan.steps[at], list(plan.steps)
    source, result = step.operation.args[1].value, step.operation.output.value
    steps[at] = replace(step, offsets={**step.offsets, result: step.offsets[source]})
    assert_rejected(replace(plan, arena_bytes=2**30), steps, "while reading it")


def test_an_arena_that_is_too_small(plan):
    assert_rejected(
        replace(plan, arena_bytes=plan.arena_bytes - 64), plan.steps, "leaves the arena"
    )


def test_a_loop_with_too_little_room(plan):
    steps = [replace(s, workspace=(s.workspace[0], 64)) if s.tiling else s for s in plan.steps]
    assert_rejected(plan, steps, "lacks room")


def test_random_draws_in_another_order(graph):
    config = snugfit.MemoryOptimizationConfig(reuse=False, reorder=False, recompute=False)
    plan = snugfit.MemoryOptimizer(config).optimize(graph).plan
    last = max(i for i, step in enumerate(plan.steps) if step.operation.random)
    moved = plan.steps[last - 1 : last + 1]
    assert_rejected(plan, moved + plan.steps[: last - 1] + plan.steps[last + 1 :], "out of order")


def test_a_fault_in_the_planner_never_reaches_the_user(graph, monkeypatch):
    monkeypatch.setattr(buffer_assignment.allocator, "place", lambda buffers, _: [0] * len(buffers))
    with pytest.raises(InvariantError):
        snugfit.MemoryOptimizer().optimize(graph)


def test_a_reload_of_what_was_never_spilled(plan):
    at = position_of(plan, lambda step: step.operation.name == ops.SPILL)
    assert_rejected(plan, plan.steps[:at] + plan.steps[at + 1 :], "not in the scratch file")


def test_a_paged_weight_that_is_used_without_being_read(plan):
    paged = with_paged(plan.graph, pageable_slots(plan.graph).keys())
    assert_rejected(replace(plan, graph=paged), plan.steps, "in file memory without bringing it in")


def test_gradients_sent_out_of_the_workers_order(plan):
    def sent(step):
        operation = replace(step.operation, name=ops.SEND)
        return replace(step, operation=operation) if step.operation.name == ops.UPDATE else step

    # Updates run as their gradients come, which is not the graph's order.
    steps = [sent(step) for step in plan.steps]
    operations = {step.index: step.operation for step in steps if not step.repeat}
    graph = replace(plan.graph, operations=tuple(operations[i] for i in sorted(operations)))
    assert_rejected(replace(plan, graph=graph), steps, "not sent in the order")
