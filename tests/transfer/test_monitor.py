import copy
import pickle
from dataclasses import asdict
from itertools import pairwise

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from oracle import SMALLEST, assert_same, optimizer_state, squared
from tiny_hub import tiny_decoder
from torch import nn
from torch.utils.checkpoint import checkpoint

import snugfit
from snugfit.transfer import reductions
from snugfit.transfer.layers import find_layers


def perceptron(*widths):
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in pairwise(widths)]
    return nn.Sequential(*(module for pair in layers for module in pair))[:-1]


def by_hand(model, optimizer, names, run, clip_norm=None):
    """One eager step, with each layer's figures worked out plainly in float64."""
    modules, outputs = {name: model.get_submodule(name) for name in names}, {}
    hooks = [
        module.register_forward_hook(lambda _m, _a, out, n=name: outputs.update({n: out.clone()}))
        for name, module in modules.items()
    ]
    run(model).backward()
    gradients = {p: p.grad.double().abs().sum() for p in model.parameters() if p.grad is not None}
    before = {p: p.detach().double() for p in model.parameters()}
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    optimizer.zero_grad()
    for hook in hooks:
        hook.remove()
    found = {}
    for name, module in modules.items():
        trained = [p for p in module.parameters() if p.requires_grad]
        count, output = sum(p.numel() for p in trained), outputs[name].detach().double()
        changes = [(p.detach().double() - before[p]).abs().sum() for p in trained]
        found[name] = {
            "avg_gradient_magnitude": float(sum(gradients[p] for p in trained)) / max(count, 1),
            "param_update_magnitude": float(sum(changes)) / max(count, 1),
            "param_count": sum(p.numel() for p in module.parameters()),
            "activation_variance": output.var(correction=0).item(),
            "is_frozen": not trained,
            "trainable_count": count,
            "zero_fraction": (output == 0).double().mean().item(),
        }
    return found


def assert_figures(monitor, expected):
    assert list(monitor.statistics()) == list(expected)
    for name, found in monitor.statistics().items():
        assert asdict(found) == pytest.approx(expected[name], rel=1e-5, abs=0), name


def plain_step(model, optimizer, run, clip_norm=None):
    run(model).backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    optimizer.zero_grad()


def language_batch():
    ids = torch.randint(257, (3, 24))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(24) < 15, -100)}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize("way", ["plain", "exact", "smallest", "no optimizer"])
def test_the_figures_are_a_plain_computations(kind, way):
    model = tiny_decoder()
    model.model.layers[0].requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(False)
    reference = copy.deepcopy(model)
    ours, theirs = (kind(m.parameters(), lr=0.05) for m in (model, reference))
    monitor = snugfit.LayerMonitor(model, ours)
    options = {"monitor": monitor, "exact": way != "smallest", "config": SMALLEST}
    if way == "no optimizer":
        step = snugfit.TrainStep(model, **options)
    elif way != "plain":
        step = snugfit.TrainStep(model, ours, clip_norm=0.1, **options)
    for _ in range(2):
        batch = language_batch()
        reference.load_state_dict(model.state_dict())
        if way == "plain":
            plain_step(model, ours, lambda m: m(**batch).loss, 0.1)  # noqa: B023
        else:
            step(batch)
        if way == "no optimizer":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            ours.step()
            ours.zero_grad()
        names = list(monitor.statistics())
        assert_figures(monitor, by_hand(reference, theirs, names, lambda m: m(**batch).loss, 0.1))  # noqa: B023
    assert list(monitor.history) == [1, 2]
    if way == "smallest":
        (loop,) = (s for s in step.plan(batch).steps if s.tiling)
        assert loop.tiling.rows < 3 * 15


@pytest.mark.parametrize("config", [None, SMALLEST])
def test_monitoring_changes_no_bit_even_of_a_weight_that_is_updated_in_pieces(config):
    def train(is_monitored):
        torch.manual_seed(0)
        model = nn.Sequential(perceptron(601, 999, 5), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        monitor = snugfit.LayerMonitor(model, optimizer, interval=2) if is_monitored else None
        options = {"loss_fn": squared, "clip_norm": 0.1, "config": config, "monitor": monitor}
        step = snugfit.TrainStep(model, optimizer, **options)
        losses = torch.stack([step(torch.randn(4, 601)) for _ in range(3)])
        state = model.state_dict() | optimizer_state(optimizer)
        return state | {"losses": losses, "random": torch.get_rng_state()}

    assert_same(train(True), train(False))


@pytest.mark.parametrize(
    "way", ["halves", "scaler", "fused scaler", "scale", "recomputed", "reentrant", "step"]
)
def test_however_a_batch_is_run_it_gives_one_and_the_same_sample(way):
    model, batch = perceptron(6, 8, 8, 3), torch.randn(8, 6, requires_grad=way == "reentrant")
    reference = copy.deepcopy(model)
    ours = torch.optim.SGD(model.parameters(), 0.5, fused=way == "fused scaler")
    monitor = snugfit.LayerMonitor(model, ours, loss_scale=1024 if way == "scale" else None)
    with torch.no_grad():
        model(100 * batch)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in way)
    if way == "step":
        options = {"loss_fn": squared, "clip_norm": 0.01, "config": SMALLEST, "monitor": monitor}
        step = snugfit.TrainStep(model, ours, **options)
        step(batch[:2], update=False, weight=0.25)
        step(batch[2:], weight=0.75)
    else:
        if "scaler" in way:
            # It overflows, and so is skipped.
            scaler.scale(squared(model, 7 * batch) * 1e37).backward()
            scaler.step(ours)
            scaler.update()
            ours.zero_grad()
        if way in ("recomputed", "reentrant"):
            again = {"use_reentrant": way == "reentrant"}
            model.forward = lambda x: model[4](checkpoint(model[:4], x, **again))
        for part in batch.chunk(2 if way == "halves" else 1):
            loss = squared(model, part) * len(part) / 8
            scaler.scale(loss * (1024 if way == "scale" else 1)).backward()
        scaler.unscale_(ours)
        for parameter in model.parameters() if way == "scale" else ():
            parameter.grad /= 1024
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(ours)
    theirs = torch.optim.SGD(reference.parameters(), 0.5)
    assert_figures(monitor, by_hand(reference, theirs, "024", lambda m: squared(m, batch), 0.01))
    assert list(monitor.history) == [1]


def test_a_layer_is_each_repeated_block_and_each_other_holder_of_weights():
    def names(model, patterns=None):
        return [layer.name for layer in find_layers(model, patterns)]

    assert names(tiny_decoder()) == [
        *("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head")
    ]
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    assert names(transformers.ResNetForImageClassification(config))[2:] == [
        *("resnet.encoder.stages.0.layers.0", "resnet.encoder.stages.1.layers.0"),
        *("resnet.encoder.stages.1.layers.1", "classifier.1"),
    ]
    deep = tiny_decoder(num_hidden_layers=12)
    assert names(deep, ["layers.1"]) == ["model.layers.1"]
    with pytest.raises(snugfit.SnugfitError, match=r"'layres\.2'\. Did you mean 'layers\.2'"):
        names(deep, ["layers.1", "layres.2"])


@pytest.mark.parametrize(
    ("interval", "steps"), [(None, [*range(1, 21), 30]), (12, [1, 12, 24]), (1, [*range(7, 32)])]
)
def test_the_history_has_the_last_sampled_steps(interval, steps):
    model = perceptron(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with snugfit.LayerMonitor(model, optimizer, interval=interval, keep=25) as monitor:
        for _ in range(31):
            plain_step(model, optimizer, lambda m: squared(m, torch.randn(4, 2)))
    for _ in range(10):
        plain_step(model, optimizer, lambda m: squared(m, torch.randn(4, 2)))
    assert list(monitor.history) == steps
    assert str(monitor).startswith(f"Step {steps[-1]}:\nLayer")
    assert monitor.findings() == []


def test_a_copy_of_a_monitored_model_is_not_monitored_and_evaluating_is_not_planned_again():
    model, batch = perceptron(3, 3), torch.randn(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor, evaluate = snugfit.LayerMonitor(model, optimizer), snugfit.EvalStep(model, fn=squared)
    plan = evaluate.plan(batch)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        squared(other, 100 * batch).backward()
    variance = model(batch).var(correction=0).item()
    plain_step(model, optimizer, lambda m: squared(m, batch))
    assert monitor.statistics()["0"].activation_variance == pytest.approx(variance)
    assert evaluate.plan(batch) is plan
    with pytest.raises(snugfit.SnugfitError, match="Give it to TrainStep as monitor="):
        snugfit.TrainStep(model, optimizer, loss_fn=squared)(batch)
    with pytest.raises(snugfit.SnugfitError, match="another model or optimizer"):
        snugfit.TrainStep(perceptron(3, 3), monitor=monitor)


def with_a_dead_relu():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    nn.init.constant_(model[0].bias, -100)
    return model


def with_a_dead_block():
    return nn.Sequential(with_a_dead_relu()[:2], nn.Sequential(nn.Linear(4, 4)))


def deep_and_saturated():
    return nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(4, 4), nn.Sigmoid())))


def with_an_unused_layer():
    model = nn.Linear(4, 4)
    model.spare = nn.Linear(4, 4)
    return model


@pytest.mark.parametrize(
    ("make", "rate", "kind", "layer", "words"),
    [
        (with_a_dead_relu, 0.1, "dead", "0", "no gradient reaches 0. The activations above are"),
        (with_a_dead_block, 0.1, "dead", "0", "the output of 0 is dead"),
        (deep_and_saturated, 0.1, "vanishing", "0", "has vanished"),
        (lambda: nn.Sequential(nn.Linear(4, 4)), 30, "exploding", "0", "of 0 is exploding"),
        (lambda: nn.Sequential(nn.Linear(4, 4)), 1e-20, "stuck", "0", "but never moves"),
        (with_an_unused_layer, 0.1, "stuck", "spare", "spare can be trained, but is never run"),
    ],
)
def test_trouble_is_said_once_in_plain_words(make, rate, kind, layer, words):
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    monitor = snugfit.LayerMonitor(model, optimizer)
    with pytest.warns(snugfit.SnugfitWarning) as warned:  # noqa: PT031
        for _ in range(6):
            plain_step(model, optimizer, lambda m: squared(m, torch.randn(8, 4)))
    (found,) = (found for found in monitor.findings() if layer in found.layers)
    assert found.kind == kind
    assert words in found.text
    assert [str(w.message) for w in warned] == [*map(str, monitor.findings())]


def test_a_layer_that_the_optimizer_lacks_is_not_called_dead():
    model = perceptron(4, 4, 4)
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    monitor = snugfit.LayerMonitor(model, optimizer)
    step = snugfit.TrainStep(model, optimizer, loss_fn=squared, monitor=monitor)
    with pytest.warns(snugfit.SnugfitWarning, match="they get no gradients"):
        step(torch.randn(2, 4)), step(torch.randn(2, 4))
    with pytest.warns(
        snugfit.SnugfitWarning, match="0 can be trained, but is not in the optimizer"
    ):
        step(torch.randn(2, 4))


def test_a_layer_is_not_called_stuck_early_in_a_warm_up_or_late_in_a_decay():
    model = perceptron(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    monitor = snugfit.LayerMonitor(model, optimizer)
    for exponent in (-30, -29, -28, -27, -1, -27, -28, -29, -30):
        optimizer.param_groups[0]["lr"] = 10.0**exponent
        plain_step(model, optimizer, lambda m: squared(m, torch.randn(8, 4)))
    assert sum(bool(s["0"].param_update_magnitude) for s in monitor.history.values()) == 1
    assert monitor.findings() == []


@pytest.mark.parametrize("is_planned", [False, True])
def test_the_first_layer_to_give_a_nan_is_named_even_between_samples(is_planned):
    model = perceptron(4, 4, 4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = snugfit.LayerMonitor(model, optimizer, interval=100)
    if is_planned:
        step = snugfit.TrainStep(model, optimizer, loss_fn=squared, monitor=monitor)
        noticing = pytest.raises(snugfit.NonFiniteError, match=r"step 2, the first layer .* is 2")
    else:
        noticing = pytest.warns(snugfit.SnugfitWarning, match="step 2, the first layer .* is 2")

        def step(batch):
            plain_step(model, optimizer, lambda m: squared(m, batch))

    step(torch.randn(2, 4))
    model[2].bias.detach()[1] = torch.nan
    with noticing:
        step(torch.randn(2, 4))
    assert [(found.kind, found.layers) for found in monitor.findings()] == [("not-finite", ("2",))]


@given(st.lists(st.integers(1, 90), min_size=3, max_size=3), st.sampled_from([0, 1e4]))
def test_sums_in_pieces_are_those_of_the_whole(shape, offset):
    tensor = (torch.randn(shape).relu() + offset).permute(2, 0, 1)
    readings, moments, sums = reductions.Readings(), [], []
    readings.moments(tensor, moments.append)
    readings.absolute_sum(-tensor, sums.append)
    found, whole = sum(moments, reductions.RunningMoments()), tensor.double()
    assert found.squares / found.count == pytest.approx(whole.var(correction=0).item(), rel=1e-5)
    assert found.zeros == (tensor == 0).sum()
    assert sum(sums) == pytest.approx(whole.sum().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interval": 0}, "interval must be a whole number"),
        ({"loss_scale": 0}, "loss_scale must be a number above 0"),
        ({"layers": [nn.ReLU()]}, "by name, not as a ReLU"),
        ({"layers": []}, "There is no layer"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model = perceptron(2, 2)
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.LayerMonitor(model, torch.optim.SGD(model.parameters()), **options)
