"""The modules that eager code calls are planned, and the results stay eager PyTorch's."""

import contextvars
import copy
import random
import types
from functools import partial

import pytest
import torch
from awkward import CALLERS, PARTS, WHOLES, between_blocks
from oracle import (
    SMALLEST,
    adamw,
    assert_like_eager,
    assert_monitored_like_eager,
    assert_same,
    gradients,
    squared,
)
from tiny import Block, Function, blocks, eagerly, language_model, noise, word_batches
from tiny_hub import tiny_decoder
from torch import nn
from torch.nn import functional as F
from untraceable import UNFAITHFUL, module_of

import snugfit
from snugfit.graph import operations as ops

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly:snugfit.SnugfitWarning")


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


like_eager = partial(assert_like_eager, exact=False, tolerance=1e-5, optimizer=sgd)


def inner_calls(plan):
    return sum(step.operation.name == ops.INNER_ARGUMENTS for step in plan.steps)


def layers(forward, depth=4, make=lambda: Block(16), **members):
    return Function(forward, layers=nn.ModuleList(make() for _ in range(depth)), **members)


def in_turn(m, x):
    for layer in m.layers:
        x = layer(x)
    return x


def dropping(draw):
    def forward(m, x):
        for layer in m.layers:
            x = layer(x) if draw() > 0.4 else x
        return x

    return forward


def largest_only(model, x):
    y = model(x)
    return y[y > y.median()].square().mean()


@pytest.mark.parametrize(
    "name", sorted(UNFAITHFUL.keys() - {"iterator", "mask", "reshaped buffer"})
)
def test_what_a_graph_cannot_repeat_still_gives_eagers_results(name):
    like_eager(between_blocks(module_of(name)), noise(3, 4, count=4))


@pytest.mark.parametrize("name", [*PARTS, *CALLERS])
def test_an_awkward_part_still_gives_eagers_results(name):
    like_eager(between_blocks((PARTS | CALLERS)[name]()), noise(3, 4, count=6))


@pytest.mark.parametrize("name", WHOLES)
def test_an_awkward_step_still_gives_eagers_results(name):
    loss_fn, batches = WHOLES[name]
    like_eager(blocks(2), batches, loss_fn)


def test_the_children_of_an_eager_module_are_recomputed_and_updated_early():
    plan = like_eager(layers(eagerly(in_turn)), noise(64, 16, count=3))
    assert inner_calls(plan) == 4
    assert any(step.repeat for step in plan.steps)
    assert "4 calls of modules that are planned" in str(plan)
    names = [step.operation.name for step in plan.steps]
    assert names.index(ops.UPDATE) < len(names) - names[::-1].index(ops.INNER_GRADIENTS)


def test_a_mask_from_activations_in_the_loss_leaves_the_model_planned():
    plan = like_eager(blocks(3), noise(64, 16, count=4), largest_only)
    assert inner_calls(plan) == 1
    assert "The loss function runs eagerly, because a shape depends" in str(plan)


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand([])])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.01}, {"optimizer": None}])
def test_one_plan_serves_whichever_layers_are_dropped(draw, options, plans):
    model = nn.Sequential(layers(dropping(draw), 6), nn.Linear(16, 16))
    plan = like_eager(model, noise(8, 16, count=8), **options)
    assert [inner_calls(plan) for plan in plans if inner_calls(plan)] == [inner_calls(plan)] == [6]


@pytest.mark.parametrize("lever", ["pool", "reorder", "in_place"])
def test_layers_are_dropped_with_a_lever_off(lever):
    config = snugfit.MemoryOptimizationConfig(max_memory_usage="min", **{lever: False})
    model = nn.Sequential(layers(dropping(random.random)), nn.Linear(16, 16))
    assert inner_calls(like_eager(model, noise(8, 16, count=6), config=config)) == 4


def test_a_dropped_layer_does_no_arithmetic_and_keeps_its_statistics():
    def make():
        return nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout())

    model = nn.Sequential(layers(dropping(random.random), make=make), nn.Linear(16, 16))
    assert inner_calls(like_eager(model, noise(8, 16, count=6))) == 4
    assert {int(layer[1].num_batches_tracked) for layer in model[0].layers} != {6}


def test_a_layer_that_shares_its_weights_can_be_dropped_too():
    model = nn.Sequential(layers(dropping(random.random)), nn.Linear(16, 16))
    model[0].layers[2].up.weight = model[0].layers[0].up.weight
    like_eager(model, noise(8, 16, count=8))


def test_a_module_that_is_called_twice_and_read_directly_gets_the_sum():
    def forward(m, x):
        return m.layers[0](m.layers[0](x)) @ m.layers[0].up.weight.T

    assert inner_calls(like_eager(layers(eagerly(forward), 1), noise(8, 16))) == 2


def test_a_hook_on_a_weight_of_an_inner_call_runs_once():
    models, seen = [model := layers(eagerly(in_turn), 2), copy.deepcopy(model)], [[], []]
    for one, log in zip(models, seen, strict=True):
        one.layers[0].up.bias.register_hook(lambda g, log=log: log.append(1) or g * 2)
    assert inner_calls(like_eager(model, noise(8, 16), reference=models[1])) == 2
    assert seen[0] == seen[1]


SETTINGS = {"scale": 1.0}


def scaled(m, x):
    return m.a(x) * SETTINGS["scale"]


def sets_a_global(m, x):
    SETTINGS["scale"] = float(x.numpy().mean())
    try:
        return m.child(x)
    finally:
        SETTINGS["scale"] = 1.0


def sets_an_attribute(m, x):
    m.child[1].p = 0.1 + 0.5 * float(x.numpy().sum() > 0)
    return m.child(x)


def freezes_for_a_while(m, x):
    m.child.requires_grad_(False)
    reference = m.child(x)
    m.child.requires_grad_(True)
    return m.child(x) * reference


def hooks_for_a_while(m, x):
    found = []
    with m.child[0].register_forward_hook(lambda *call: found.append(call[2])):
        return m.child(x) + found[0]


def penalised(m, x):
    y = m.child(x := x.clone().requires_grad_())
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def clamps_a_weight(m, x):
    m.child[0].weight.data.clamp_(-0.1, 0.1)
    return m.child(x)


def child():
    return nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.Tanh())


def giving(forward):
    return lambda: Function(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16), kept=None, calls=0)


def keeps_a_tensor(m, x):
    m.kept = m.a(x)
    return m.b(x)


def counts_its_calls(m, x):
    m.calls += 1
    return m.a(x) * m.calls


pair = giving(lambda m, x: (m.a(x), m.b(x)))
boxed = giving(lambda m, x: (y := m.a(x), types.SimpleNamespace(y=y * 2)))

MEDDLERS = {
    "global": (sets_a_global, giving(scaled)),
    "attribute": (sets_an_attribute, child),
    "freezing": (freezes_for_a_while, child),
    "hook": (hooks_for_a_while, child),
    "gradient penalty": (penalised, child),
    "clamped weight": (clamps_a_weight, child),
    "stored tensor": (lambda m, x: m.child(x) + m.child.kept, giving(keeps_a_tensor)),
    "counter": (lambda m, x: m.child(x) / m.child.calls**2, giving(counts_its_calls)),
    "in place": (lambda m, x: m.child(y := x * 2) + y, giving(lambda m, x: m.a(x.relu_()))),
    "view": (lambda m, x: m.child(y := x * 2).mul_(2) + y, giving(lambda m, x: x[:])),
    "second result": (lambda m, x: m.child(x)[1], pair),
    "second result later": (lambda m, x: m.child(x)[int(x.sum() > 0)], pair),
    "second gradient later": (
        lambda m, x: (y := m.child(x))[0] + (y[1] if x.sum() > 0 else y[1].detach()),
        pair,
    ),
    "object": (lambda m, x: m.child(x)[1].y, boxed),
    "object later": (lambda m, x: m.child(x)[1].y if x.sum() > 0 else m.child(x)[0], boxed),
    "varying rows": (lambda m, x: m.child(x[: random.randint(2, 8)]).sum(0) + x, child),
    "varying calls": (lambda m, x: sum(m.child(x) for _ in range(random.randint(1, 3))), child),
    "no gradient": (lambda m, x: m.child(x) * torch.no_grad()(m.child)(x), child),
    "unused at times": (lambda m, x: m.child(x) if x.sum() > 0 else [m.child(x), x][1], child),
    "indices": (lambda m, x: x[m.child(x)], giving(lambda m, x: m.a(x)[:, :8].argmax(-1))),
    "caught error": (lambda m, x: caught(m, x), giving(lambda m, x: m.a(x if x.sum() > 0 else -x))),
}


def caught(m, x):
    try:
        return m.child(x)
    except Exception:
        return x * 0


@pytest.mark.parametrize("name", MEDDLERS)
@pytest.mark.parametrize("sign", [1, -1])
def test_eager_code_may_do_anything_around_its_calls(name, sign):
    forward, make = MEDDLERS[name]
    model = nn.Sequential(Function(eagerly(forward), child=make()), nn.Linear(16, 16))
    batches = [sign * side * torch.rand(8, 16) for side in (1, 1, -1, 1, -1, -1)]
    like_eager(model, batches)


@pytest.mark.parametrize("name", ["global", "freezing", "counter", "second result later"])
def test_a_call_stays_planned_where_it_can_be_checked(name):
    forward, make = MEDDLERS[name]
    model = Function(eagerly(forward), child=make())
    plan = like_eager(model, [side * torch.rand(8, 16) for side in (1, -1) * 4])
    assert inner_calls(plan)
    assert "child" not in str(plan).partition("runs eagerly")[2]


def test_the_extras_and_the_batch_of_an_eager_loss_may_hold_anything(plans):
    def loss_fn(model, batch):
        loss = largest_only(model, batch["x"])
        return loss, {"loss": loss.item(), "name": batch["name"], "box": types.SimpleNamespace()}

    step = snugfit.TrainStep(blocks(2), loss_fn=loss_fn)
    for name in "abc":
        loss = step({"x": torch.randn(8, 16), "name": name})
        assert step.extras == {"loss": loss.item(), "name": name, "box": types.SimpleNamespace()}
    assert [inner_calls(plan) for plan in plans] == [1]


def test_a_result_that_an_eager_loss_only_hands_on_is_real():
    model, batch, kept = pair(), torch.randn(8, 16), []

    def loss_fn(model, x):
        kept.append(result := model(x))
        return result[0][result[0] > 0].sum()

    snugfit.TrainStep(model, loss_fn=loss_fn)(batch)
    torch.testing.assert_close(kept, [model(batch)])


def test_an_eager_function_is_evaluated_around_a_planned_model():
    model, batch = blocks(2).eval(), torch.randn(8, 16)
    step = snugfit.EvalStep(model, fn=eagerly(lambda m, x: {"high": (y := m(x))[y > 1]}))
    torch.testing.assert_close(step(batch), {"high": (y := model(batch))[y > 1]})
    assert inner_calls(step.plan(batch)) == 1


def test_inner_calls_follow_autocast():
    context = partial(torch.autocast, "cpu", torch.bfloat16)
    plan = like_eager(layers(eagerly(in_turn)), noise(8, 16), context=context, tolerance=1e-2)
    assert inner_calls(plan) == 4


def test_many_lengths_share_a_few_plans(plans):
    batches = [torch.randn(2, length, 16) for length in range(33, 60, 2)]
    plan = like_eager(
        layers(dropping(lambda: torch.rand([])), 6), batches, largest_only, config=None
    )
    assert inner_calls(plan) == 6
    assert len(plans) <= 3


def test_a_size_that_eager_code_derives_in_its_own_way_gets_a_trace_for_each_shape():
    def forward(m, x):
        return m.layers[0](x[:, : x.shape[1] * 2 // 3])

    batches = [torch.randn(2, length, 16) for length in (9, 12, 15, 21, 24)]
    plan = like_eager(layers(eagerly(forward), 1), batches)
    assert inner_calls(plan) == 1
    assert "Each shape of batch is traced and planned anew" in str(plan)


def test_a_loss_that_is_not_finite_changes_nothing():
    model = layers(
        eagerly(in_turn), make=lambda: nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    )
    step = snugfit.TrainStep(model, adamw(model.parameters()), loss_fn=squared)
    step(torch.randn(3, 16))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(snugfit.NonFiniteError):
        step(torch.full((3, 16), torch.nan))
    assert_same(model.state_dict(), before)
    assert set(gradients(model).values()) == {None}


def test_an_error_in_a_planned_call_names_its_operation():
    model = Function(eagerly(lambda m, x: m.table(x)), table=nn.Embedding(4, 4))
    step = snugfit.TrainStep(model, loss_fn=squared)
    with pytest.raises(snugfit.SnugfitError, match="embedding failed in table"):
        step(torch.tensor([1, 9]))


def test_a_monitor_sees_the_layers_of_inner_calls():
    assert_monitored_like_eager(layers(eagerly(in_turn)).eval(), torch.randn(40, 16), 1e-3)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = language_model()

    def forward(self, ids, labels):
        logits = self.body(ids)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def test_the_head_is_tiled_though_eager_code_takes_the_loss():
    def loss_fn(model, batch):
        loss = model(**batch)["loss"]
        return loss * 2 if loss > 5.4 + 0 * loss.data_ptr() else loss.sqrt()

    plan = like_eager(WithLoss(), word_batches(3), loss_fn, config=SMALLEST, tolerance=1e-4)
    assert "rows at a time" in str(plan)


@pytest.mark.parametrize("exact", [False, True])
def test_eager_code_saves_a_weight_that_is_in_its_file(exact, tmp_path):
    (reference := tiny_decoder()).save_pretrained(tmp_path)
    model, batch = snugfit.load(tmp_path), torch.randint(100, (2, 8))
    for one in (model, reference.requires_grad_(False)):
        one.model.layers[0].input_layernorm.requires_grad_(True)
        one.model.layers[0].mlp.up_proj.register_forward_pre_hook(
            lambda _, x: x[0].data_ptr() and None
        )
    snugfit.TrainStep(model, exact=exact)({"input_ids": batch, "labels": batch})
    reference(batch, labels=batch).loss.backward()
    assert_same(gradients(model), gradients(reference), 1e-5)


def test_a_layer_that_may_get_a_transposed_input_has_eagers_masks():
    def forward(m, x):
        return dropping(lambda: torch.rand(()))(m, m.first(x).transpose(1, 2))

    make = lambda: nn.Sequential(nn.Dropout(0.3), nn.Conv1d(8, 8, 1))  # noqa: E731
    like_eager(layers(forward, 3, make, first=nn.Linear(8, 8)), noise(3, 5, 8, count=8))


def test_a_result_that_the_trial_did_not_use_may_get_a_gradient():
    def best_head(heads, x):
        return min(F.mse_loss(head(x), x) for head in heads)

    heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    assert inner_calls(like_eager(heads, noise(6, 8, count=12), best_head)) == 2


@pytest.mark.parametrize("draws", [1, 2, 3, 4])
def test_layers_that_may_be_left_out_can_share_a_buffer(draws):
    def forward(m, x):
        return dropping(lambda: torch.rand(draws)[-1])(m, m.first(x))

    norm = nn.BatchNorm1d(8)
    make = lambda: nn.Sequential(nn.Linear(8, 8), norm)  # noqa: E731
    like_eager(layers(forward, 3, make, first=nn.Linear(8, 8)), noise(6, 8, count=4))


def test_a_layer_that_stores_its_output_in_a_context_variable_has_its_children_planned():
    gathered = contextvars.ContextVar("gathered")

    def forward(m, x):
        gathered.set(outputs := [x])
        dropping(lambda: torch.rand(()))(m, x)
        gathered.set(None)
        return sum(outputs)

    model = layers(
        forward, 3, lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()), first=nn.Linear(8, 8)
    )
    for layer in model.layers:
        layer.register_forward_hook(lambda _module, _args, out: gathered.get().append(out))
    assert inner_calls(like_eager(model, noise(6, 8, count=6), lambda m, x: squared(m, m.first(x))))
