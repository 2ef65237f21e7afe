"""What a trace cannot follow runs eagerly, with eager PyTorch's results, and the plan says so."""

import copy
import random
from collections import Counter

import pytest
import torch
from awkward import CALLERS, PARTS, WHOLES, Experts, between_blocks, drop_layers, linear
from oracle import (
    SMALLEST,
    adamw,
    assert_like_eager,
    assert_monitored_like_eager,
    assert_same,
    gradients,
    squared,
)
from tiny import Block, Function, blocks, eagerly, noise
from torch import nn
from torch.nn import functional as F
from untraceable import UNFAITHFUL, module_of

import snugfit
from snugfit.graph import operations as ops
from snugfit.tracing import op_schemas

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")


def opaque_sources(plan):
    return [s.operation.source for s in plan.steps if s.operation.name == ops.OPAQUE_FORWARD]


def is_whole(plan):
    return "The whole step runs eagerly" in str(plan)


@pytest.mark.parametrize("name", sorted(UNFAITHFUL.keys() - {"iterator"}))
def test_what_a_graph_cannot_repeat_gives_eagers_results(name):
    model = between_blocks(module_of(name))
    if name in ("mask", "reshaped buffer"):
        model[2] = nn.Tanh()
    reference = copy.deepcopy(model)
    assert_like_eager(model, noise(3, 4, count=4), optimizer=adamw, reference=reference)
    ours, theirs = model[1], reference[1]
    assert (ours.calls, len(ours.log)) == (theirs.calls, len(theirs.log))
    assert (ours.python.random(), ours.numpy.random()) == (
        theirs.python.random(),
        theirs.numpy.random(),
    )


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_a_part_runs_eagerly_and_the_rest_is_planned(name, clip_norm):
    model = between_blocks(PARTS[name]())
    reference = copy.deepcopy(model)
    plan = assert_like_eager(
        model, noise(3, 4, count=6), optimizer=adamw, clip_norm=clip_norm, reference=reference
    )
    assert opaque_sources(plan) == ["1"]
    assert clip_norm or any(step.repeat for step in plan.steps)
    assert getattr(model[1], "seen", None) == getattr(reference[1], "seen", None)


@pytest.mark.parametrize("name", PARTS)
def test_a_part_leaves_eagers_gradients_and_nones(name):
    assert_like_eager(between_blocks(PARTS[name]()), noise(3, 4, count=3))


@pytest.mark.parametrize("name", ["experts", "scale from values"])
def test_a_part_follows_autocast(name):
    model = between_blocks(PARTS["scale from values"]() if "scale" in name else linear(drop_layers))
    assert_like_eager(model, noise(3, 4), context=lambda: torch.autocast("cpu", torch.bfloat16))


def test_the_user_is_told_once_which_parts_and_why():
    model = nn.Sequential(*(between_blocks(Experts()) for _ in range(3)))
    step = snugfit.TrainStep(model, loss_fn=squared)
    said = (
        r"\*\.\* \(3 modules of Experts\) run eagerly, because a shape depends on a tensor's values"
    )
    with pytest.warns(snugfit.SnugfitWarning, match=said) as caught:
        [step(torch.randn(rows, 4)) for rows in (3, 3, 5)]
    assert len(caught) == 1
    assert "awkward.py:" in str(caught[0].message)
    assert "A later batch on which that code needs more" in str(step.plan(torch.ones(3, 4)))


@pytest.mark.parametrize("name", CALLERS)
def test_a_part_that_reaches_outside_itself_takes_its_caller_along(name):
    plan = assert_like_eager(between_blocks(CALLERS[name]()), noise(3, 4, count=6), optimizer=adamw)
    assert opaque_sources(plan) == ["1"] or (name == "late change" and is_whole(plan))


def test_a_guard_that_never_trips_costs_no_opaque_part():
    def guarded(m, x):
        y = m.a(x)
        return y.nan_to_num() if y.isnan().any() else y

    plan = assert_like_eager(between_blocks(linear(guarded)), noise(3, 4), optimizer=adamw)
    assert not opaque_sources(plan)
    assert any(step.operation.name == ops.ASSUME for step in plan.steps)


def test_a_wrong_guess_starts_the_step_again_and_leaves_no_mark():
    def clamped(m, x):
        y = m.a(x.mul_(2) + F.dropout(m.n(x)))
        return y.tanh() if y.abs().max() > 100 else y

    batches = [*noise(3, 4), 1000 * torch.randn(3, 4), *noise(3, 4)]
    plan = assert_like_eager(linear(clamped, n=nn.BatchNorm1d(4)), batches, optimizer=adamw)
    assert opaque_sources(plan)


def test_a_branch_on_the_batch_has_a_trace_for_each_side():
    model = linear(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x))
    batches = [sign * torch.rand(3, 4) for sign in (1, -1, -1, 1, -1)]
    assert not opaque_sources(assert_like_eager(model, batches, optimizer=adamw))


@pytest.mark.parametrize("name", ["first call differs", "cached tensor"])
def test_what_only_the_first_step_sets_up_is_planned_from_the_second(name):
    assert not opaque_sources(assert_like_eager(between_blocks(module_of(name)), noise(3, 4)))


def test_a_lazy_module_is_planned_once_it_has_weights():
    model, reference = (nn.Sequential(nn.LazyLinear(4), Block(4)) for _ in range(2))
    reference[1].load_state_dict(model[1].state_dict())
    plan = assert_like_eager(model, noise(3, 5), optimizer=adamw, reference=reference)
    assert not opaque_sources(plan)


@pytest.mark.parametrize("optimizer", [None, adamw])
def test_a_hook_on_a_weight_is_called_once_a_step(optimizer):
    models, calls = [model := blocks(2), copy.deepcopy(model)], Counter()
    for one in models:
        one[0].up.bias.register_hook(lambda g, one=one: calls.update([one]) or g.clamp(-1e-3, 1e-3))
    plan = assert_like_eager(model, noise(3, 16), optimizer=optimizer, reference=models[1])
    assert list(calls.values()) == [2, 2]
    assert not opaque_sources(plan)


def test_a_hook_that_is_added_later_is_followed():
    model, batch = nn.Linear(4, 4), torch.randn(3, 4)
    step = snugfit.TrainStep(model, loss_fn=squared)
    step(batch)
    model.zero_grad()
    model.bias.register_hook(lambda gradient: gradient * 0)
    step(batch)
    assert not model.bias.grad.any()


@pytest.mark.parametrize("name", WHOLES)
@pytest.mark.parametrize("optimizer", [None, adamw])
def test_the_last_resort_is_the_whole_step(name, optimizer):
    loss_fn, batches = WHOLES[name]
    clip_norm = 0.01 if optimizer else None
    plan = assert_like_eager(blocks(2), batches, loss_fn, optimizer=optimizer, clip_norm=clip_norm)
    assert is_whole(plan)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_cannot_be_tried_and_the_plan_says_so():
    reference = nn.Sequential(nn.Linear(4, 4))
    model = nn.Sequential(torch.jit.script(copy.deepcopy(reference[0])))
    plan = assert_like_eager(model, noise(3, 4), optimizer=adamw, reference=reference)
    assert "is TorchScript" in str(plan)
    assert "It cannot be tried beforehand" in str(plan)


def test_an_iterator_gives_one_item_a_step():
    scales, model = iter([1.0, 2.0, 4.0]), nn.Linear(1, 1)
    step = snugfit.TrainStep(model, loss_fn=lambda m, x: m(x).sum() * next(scales))
    step.plan(torch.ones(1))
    for _ in range(3):
        step(torch.ones(1))
    assert model.bias.grad == 7


def test_planning_changes_nothing_though_it_tries_the_parts():
    model = nn.Sequential(PARTS["norm inside"](), PARTS["warm-up"](), PARTS["forward hook"]())
    before = copy.deepcopy(model.state_dict()) | {"random": torch.get_rng_state()}
    python = random.getstate()
    snugfit.TrainStep(model, loss_fn=squared).plan(torch.ones(3, 4))
    assert_same(model.state_dict() | {"random": torch.get_rng_state()}, before)
    assert (random.getstate(), model[1].steps, model[2].seen) == (python, 0, [])
    assert set(gradients(model).values()) == {None}


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_loss_that_is_not_finite_changes_no_weight_or_buffer(is_whole):
    model = between_blocks(PARTS["norm inside"]())
    loss_fn = eagerly(squared) if is_whole else squared
    step = snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=loss_fn)
    step(torch.randn(3, 4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(snugfit.NonFiniteError):
        step(torch.full((3, 4), torch.nan))
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("scale", [lambda: 1, random.random])
def test_evaluation_and_extras_pass_through(scale):
    model, batch = between_blocks(Experts()).eval(), torch.randn(5, 4)
    found = snugfit.EvalStep(model, fn=lambda m, x: {"y": m(x), "z": x * scale()})(batch)
    step = snugfit.TrainStep(model, loss_fn=lambda m, x: ((y := m(x)).sum() * scale(), [y]))
    step(batch)
    torch.testing.assert_close([found["y"], *step.extras], [model(batch)] * 2)
    assert not step.extras[0].requires_grad


def test_a_monitor_sees_inside_a_part_as_it_does_in_a_plain_loop():
    model = between_blocks(Experts()).eval()
    assert_monitored_like_eager(model, torch.randn(40, 4), 1e-5, exact=True)


def test_a_batch_is_not_split_where_eager_code_might_compare_its_examples():
    model = nn.Sequential(blocks(2, 64), Experts(64)).eval()
    step = snugfit.TrainStep(
        model,
        loss_fn=squared,
        config=snugfit.MemoryOptimizationConfig(max_memory_usage="64KiB"),
        split=lambda x, n: [(part, len(part) / len(x)) for part in x.chunk(n)],
    )
    with pytest.raises(snugfit.BudgetError, match="cannot be split, because 1 runs eagerly"):
        step(torch.randn(512, 64))


def test_what_a_part_saves_waits_in_a_file_when_there_is_no_room():
    def part():
        return Function(eagerly(lambda m, x: m.net(x)), net=blocks(3, 64))

    batches = noise(256, 64)
    tight = assert_like_eager(part(), batches, optimizer=adamw, config=SMALLEST)
    ample = assert_like_eager(part(), batches, optimizer=adamw, config=None)
    assert (tight.tape_bytes, ample.written_bytes) == (0, 0)
    assert ample.tape_bytes >= tight.written_bytes > 3 * 256 * 256 * 4


def test_the_scratch_of_a_part_is_measured():
    def greedy(m, x):
        return m.a(x) * torch.ones(10 * 2**20).mean().item() * random.random()

    step = snugfit.TrainStep(between_blocks(linear(eagerly(greedy))), loss_fn=squared)
    steps = step.plan(torch.ones(3, 4)).steps
    before, after = (s.cost for s in steps if s.operation.name == ops.OPAQUE_FORWARD)
    assert before.scratch_bytes / 2**20 < 5 < 40 <= after.scratch_bytes / 2**20 < 60


@torch.library.custom_op("tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.flatten().clone())


def test_an_operation_whose_result_is_wrongly_predicted_makes_the_step_eager():
    model = linear(lambda m, x: m.b(y := F.dropout(m.a(x))) * positives(y.detach()).mean())
    plan = assert_like_eager(model, noise(3, 4), optimizer=adamw)
    assert is_whole(plan)
    assert "another shape or type than PyTorch predicts" in str(plan)


def test_a_wrong_prediction_in_a_step_costs_only_its_module():
    inner = linear(lambda m, x: m.b(y := F.dropout(m.a(x))) * positives(y.detach()).mean())
    plan = assert_like_eager(between_blocks(inner), noise(3, 4), optimizer=adamw)
    assert not is_whole(plan)
    assert "1 (Function) runs eagerly, because tests.positives.default gives a" in str(plan)


@pytest.mark.parametrize("kind", [snugfit.TrainStep, snugfit.EvalStep])
def test_a_wrong_prediction_in_a_trial_costs_only_its_module(kind, monkeypatch):
    monkeypatch.setitem(op_schemas.FAKE_KERNELS, "cummax", lambda x, dim: (x + 0, x.int()))
    model = between_blocks(linear(lambda m, x: m.a(x) * x.detach().cummax(0)[0])).eval()
    batch, name = torch.randn(3, 4), "fn" if kind is snugfit.EvalStep else "loss_fn"
    step = kind(model, exact=True, **{name: squared})
    assert "1 (Function) runs eagerly, because aten.cummax.default" in str(step.plan(batch))
    assert step(batch).equal(squared(model, batch))


def test_a_factorisation_that_fails_on_a_later_batch_is_caught_as_in_eager():
    def forward(m, x):
        try:
            scale = torch.linalg.cholesky(x[:1, :1]).sum()
        except RuntimeError:
            scale = 3.0
        return m.a(x) * scale

    batches = [x.abs() * sign for x, sign in zip(noise(3, 4, count=3), (1, -1, 1), strict=True)]
    plan = assert_like_eager(linear(forward), batches, optimizer=adamw)
    assert "eagerly, because linear algebra in the model or its loss failed" in str(plan)


def test_a_whole_step_whose_budget_is_under_the_process_is_refused():
    step = snugfit.TrainStep(blocks(1), loss_fn=eagerly(squared), budget="1MiB")
    with pytest.raises(snugfit.BudgetError, match="needs at least"):
        step(torch.ones(3, 16))
