import copy
from dataclasses import replace

import pytest
import torch
from oracle import SMALLEST, adamw, assert_like_eager, squared
from tiny import Function, blocks, language_model, next_word_loss, noise, word_batches
from torch import nn

import snugfit
from snugfit import MemoryOptimizationConfig, MemoryOptimizer
from snugfit.graph.costs import Cost
from snugfit.planner.config import LEVERS
from snugfit.planner.pipeline import Planner

GRAPH_LEVERS = [lever for lever in LEVERS if lever not in ("choose_kernels", "graph_replay")]


def captured(model, batch, loss_fn=squared):
    return snugfit.capture(model, batch, loss_fn, optimizer=adamw(model.parameters()))


def optimize(graph, **config):
    return MemoryOptimizer.with_config(MemoryOptimizationConfig(**config)).optimize(graph)


@pytest.fixture(scope="module")
def graph():
    return captured(language_model(depth=6), word_batches(1)[0], next_word_loss)


def test_the_graph_is_left_as_it_was(graph):
    before = copy.deepcopy(graph)
    MemoryOptimizer(SMALLEST).optimize(graph)
    assert graph == before


@pytest.mark.parametrize("lever", GRAPH_LEVERS)
def test_a_lever_is_used_when_on_and_not_when_off(graph, lever):
    assert optimize(graph, max_memory_usage="min").counts[lever] > 0
    assert optimize(graph, max_memory_usage="min", **{lever: False}).counts[lever] == 0


@pytest.mark.parametrize("lever", ["reuse", "recompute", "tile", "early_update", "page"])
def test_a_lever_lowers_the_minimum(graph, lever):
    def minimum(**levers):
        return optimize(graph, max_memory_usage="min", **levers).peak_bytes_after

    # Paging can stand in for recomputing and for early updates.
    assert minimum(page=lever == "page") < minimum(**{"page": False, lever: False})
    assert minimum() <= minimum(**{lever: False})


def test_in_place_operations_lower_the_peak():
    model = Function(lambda m, x: ((m.a(x) + 1) * 2 - 3).sum(), a=nn.Linear(4, 4096))
    graph = captured(model, torch.ones(256, 4), lambda m, x: m(x))
    assert optimize(graph).peak_bytes_after < 0.6 * optimize(graph, in_place=False).peak_bytes_after


def test_reordering_makes_large_values_only_when_they_are_needed():
    def forward(m, x):
        branches = [torch.full((256, 256), float(i)) + x for i in range(6)]
        return m.scale * sum(branch.sum() for branch in branches)

    graph = captured(Function(forward, scale=nn.Parameter(torch.ones(()))), torch.ones(()))
    assert optimize(graph).peak_bytes_after < optimize(graph, reorder=False).peak_bytes_after / 4


@pytest.mark.parametrize("off", [*([lever] for lever in LEVERS), ["pool", "reuse"], LEVERS])
def test_results_do_not_depend_on_the_levers(off):
    config = replace(SMALLEST, **dict.fromkeys(off, False))
    model, sgd = language_model(), lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9)
    assert_like_eager(
        model, word_batches(), next_word_loss, optimizer=sgd, exact=False, config=config
    )


def test_more_memory_never_predicts_a_slower_step(graph):
    least = optimize(graph, max_memory_usage="min").peak_bytes_after
    plenty = optimize(graph)
    limits = [least + (plenty.peak_bytes_after - least) * i // 24 for i in range(25)]
    plans = [optimize(graph, max_memory_usage=limit).plan for limit in limits]
    assert all(plan.arena_bytes <= limit for plan, limit in zip(plans, limits, strict=True))
    seconds = [plan.step_seconds for plan in plans]
    assert seconds == sorted(seconds, reverse=True)
    assert len(set(seconds)) > 12
    assert (seconds[-1], plenty.counts["recompute"]) == (plenty.plan.step_seconds, 0)


def test_the_minimum_that_a_refusal_names_is_the_smallest_that_works(graph):
    with pytest.raises(
        snugfit.BudgetError, match="max_memory_usage of 100 B is too small"
    ) as caught:
        optimize(graph, max_memory_usage=100)
    minimum = caught.value.minimum_bytes
    assert optimize(graph, max_memory_usage=minimum).peak_bytes_after == minimum
    with pytest.raises(snugfit.BudgetError):
        optimize(graph, max_memory_usage=minimum - 1)


@pytest.mark.parametrize(("dear", "cheap"), [("sin", "exp"), ("exp", "sin")])
def test_what_is_recomputed_follows_the_costs_given(dear, cheap):
    def forward(m, x):
        for weight in m.weights:
            x = x * weight + (x.sin() * weight).sum() + (x.exp() * weight).sum()
        return x

    model = Function(forward, weights=nn.ParameterList(torch.ones(4096) for _ in range(8)))
    planner = Planner(captured(model, torch.ones(16, 4096)), MemoryOptimizationConfig())
    costs = {
        op.signature(): Cost(1e-6 if op.kind == cheap else 1.0) for op in planner.graph.operations
    }
    plan = planner.plan(int(planner.plan(None, costs).arena_bytes * 0.87), costs)
    assert {step.operation.kind for step in plan.steps if step.repeat} == {cheap}


def test_the_smallest_plan_of_a_deep_chain_grows_slower_than_its_depth():
    peaks = [
        optimize(
            captured(blocks(depth), torch.ones(512, 16)), max_memory_usage="min"
        ).peak_bytes_after
        for depth in (4, 32)
    ]
    assert peaks[1] < 2.5 * peaks[0]


def test_the_analysis_describes_the_last_plan_and_what_is_left_to_save(graph):
    optimizer = MemoryOptimizer(MemoryOptimizationConfig(tile=False))
    assert optimizer.get_analysis() is None
    report, analysis = optimizer.optimize(graph), optimizer.get_analysis()

    assert analysis.peak_bytes == report.peak_bytes_after < report.peak_bytes_before
    assert analysis.largest_bytes == 2 * 24 * 200 * 4
    assert analysis.total_bytes == pytest.approx(analysis.allocations * analysis.average_bytes)
    assert 0 <= analysis.fragmentation < 0.1
    savings = {found.lever: found.saving_bytes for found in analysis.opportunities}
    untiled = optimize(graph, max_memory_usage="min", tile=False).peak_bytes_after
    assert savings == {
        "max_memory_usage": report.peak_bytes_after - untiled,
        "tile": untiled - optimize(graph, max_memory_usage="min").peak_bytes_after,
    }


def test_a_plan_explains_itself(graph):
    text = str(optimize(graph, max_memory_usage="min").plan)
    for choice in ("Recomputes", "of 48 rows at a time", "weights during the backward pass"):
        assert choice in text


def test_bad_arguments_are_named():
    with pytest.raises(snugfit.OptimizationError, match="Cannot plan a Linear"):
        MemoryOptimizer().optimize(nn.Linear(1, 1))
    with pytest.raises(snugfit.SnugfitError, match="unknown unit"):
        MemoryOptimizationConfig(max_memory_usage="3 bananas")
    with pytest.raises(snugfit.SnugfitError, match="tile must be True or False"):
        MemoryOptimizationConfig(tile="no")


def test_a_tied_embeddings_gradient_needs_no_second_table():
    model = language_model(words=20_000)
    graph = captured(model, word_batches(1)[0], next_word_loss)
    assert optimize(graph, max_memory_usage="min").peak_bytes_after < 1.6 * model[0].weight.nbytes


def test_a_tied_embedding_may_scale_its_gradient_by_frequency():
    model = language_model(words=10)
    model[0].scale_grad_by_freq = True
    assert_like_eager(model, word_batches(words=10), next_word_loss)


def test_with_no_pool_a_result_takes_over_an_operand_whose_unused_strides_differ():
    def masked(m, x):
        return torch.where(x[:, None] > 0, m.net(x)[None].transpose(0, 1), -1.0)

    config = MemoryOptimizationConfig(pool=False)
    assert_like_eager(Function(masked, net=nn.Linear(6, 6)), noise(4, 6), config=config)
