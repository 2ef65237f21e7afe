import copy
import math
import pickle

import peft
import pytest
import torch
from oracle import assert_same, squared
from tiny_hub import save_model, tiny_decoder
from torch import nn

import snugfit
from snugfit.compiler import trace_cache
from snugfit.planner.passes import paging
from snugfit.transfer.auto_freeze import AutoFreeze
from snugfit.transfer.layer_groups import LayerGroups, Level


def stack(count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(count)))


def trainable(model):
    return [number for number, layer in enumerate(model) if layer.weight.requires_grad]


class Run:
    def __init__(self, model, *name, is_planned=True, **options):
        self.model, self.strategy = model, snugfit.Strategy(model, *name, **options)
        groups = self.strategy.parameter_groups(0.01, weight_decay=0.1)
        self.optimizer = torch.optim.AdamW(groups)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, 0, total_iters=10)
        self.monitor = snugfit.LayerMonitor(model, self.optimizer)
        self.planned = is_planned and snugfit.TrainStep(
            model, self.optimizer, loss_fn=squared, exact=True, monitor=self.monitor
        )

    def step(self):
        """Returns the layers that moved."""
        before, batch = copy.deepcopy(self.model.state_dict()), torch.randn(5, 6)
        if self.planned:
            self.planned(batch)
        else:
            squared(self.model, batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.scheduler.step()
        self.change = self.strategy.step(self.optimizer, self.monitor)
        after = self.model.state_dict()
        return sorted({int(n[0]) for n in before if not torch.equal(before[n], after[n])})

    def checkpointer(self, folder):
        state = {"strategy": self.strategy, "monitor": self.monitor}
        return snugfit.Checkpointer(folder, self.model, self.optimizer, self.scheduler, state=state)


@pytest.mark.parametrize("is_planned", [False, True])
def test_a_layer_is_unchanged_until_it_is_unfrozen_and_moves_on_the_next_step(is_planned):
    model = stack(3)
    model[:2].requires_grad_(False)
    run = Run(model, schedule={3: ["0", "2"]}, is_planned=is_planned)
    assert [run.step() for _ in range(3)] == [[2]] * 3
    assert str(run.change) == "After step 3: unfroze 0."
    assert [run.step() for _ in range(2)] == [[0, 2]] * 2


@pytest.mark.parametrize("is_planned", [False, True])
def test_with_one_layer_active_at_a_time_only_that_has_state_and_none_other_drifts(is_planned):
    run = Run(stack(), schedule={2 * n: [str(n % 4)] for n in range(5)}, is_planned=is_planned)
    for number in range(9):
        assert run.step() == [number // 2 % 4]
        assert len(run.optimizer.state) == (0 if number % 2 else 2)


@pytest.mark.parametrize("loss_fn", [None, lambda m, b: m(**b).loss], ids=["snapshot", "shadow"])
def test_layers_that_a_strategy_freezes_and_thaws_bring_no_warning(loss_fn, monkeypatch, recwarn):
    monkeypatch.setattr(trace_cache, "_RETRACES_BEFORE_WARNING", 1)
    model, ids = tiny_decoder(num_hidden_layers=2).train(), torch.arange(8)[None]
    top = ["layers.1"]
    strategy = snugfit.Strategy(model, schedule={30: top, 60: ["model"], 90: top})
    optimizer = torch.optim.SGD(strategy.parameter_groups(0.01))
    step, changes = snugfit.TrainStep(model, optimizer, loss_fn=loss_fn), []
    for _ in range(91):
        step({"input_ids": ids, "labels": ids})
        changes.append(strategy.step(optimizer))
    assert len([*filter(None, changes)]) == 3
    assert not recwarn.list


def test_a_frozen_layer_gives_back_its_time_and_its_memory():
    model, batch = stack(), torch.randn(500, 6)
    run = Run(model, schedule={1: ["3"]})
    before = run.planned.plan(batch)
    run.step()
    after = run.planned.plan(batch)
    products = [sum(s.operation.kind == "mm" for s in plan.steps) for plan in (before, after)]
    assert products == [7, 1]
    assert after.arena_bytes < before.arena_bytes
    assert dict(after.outside)["optimizer state"] == dict(before.outside)["optimizer state"] / 4


@pytest.mark.parametrize("adapt_norms", [False, True])
def test_a_frozen_batch_norm_keeps_its_statistics_unless_it_is_to_adapt(adapt_norms, tmp_path):
    def make():
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
        return Run(nn.Sequential(backbone, nn.Linear(6, 2)), "head", adapt_norms=adapt_norms)

    run, resumed = make(), make()
    checkpoints = run.checkpointer(tmp_path)
    run.model.eval().train()
    assert run.step() == [0] * adapt_norms + [1]
    for model in (run.model, pickle.loads(pickle.dumps(run.model)).train()):
        assert [module.training for module in model[0]] == [False, adapt_norms, False]
    checkpoints.save(1)
    resumed.checkpointer(tmp_path).restore()
    assert_same(resumed.model.state_dict(), run.model.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": {0: ["3"], 2: ["1", "3"]}},
        {"name": "gradual", "steps": 8},
        {"name": "auto", "steps": 6},
    ],
)
def test_a_resume_after_a_change_equals_the_unbroken_run(options, tmp_path):
    unbroken = Run(stack(), **options)
    checkpoints, first = unbroken.checkpointer(tmp_path), trainable(unbroken.model)
    for number in range(1, 7):
        unbroken.step()
        if number == 3:
            assert trainable(unbroken.model) != first
            checkpoints.save(3)
    resumed = Run(stack(), **options)
    for _ in range(resumed.checkpointer(tmp_path).restore(), 6):
        resumed.step()
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.monitor.history == unbroken.monitor.history
    snugfit.TrainableParameterContract.capture(unbroken.model).validate_for(resumed.model)


def test_an_entry_that_a_resumed_run_has_passed_is_in_effect():
    first, second = (Run(stack(), schedule={0: ["3"], 5: ["2", "3"]}) for _ in range(2))
    for _ in range(6):
        first.strategy.step(first.optimizer)
    second.strategy.load_state_dict(first.strategy.state_dict())
    assert second.step() == [2, 3]


def test_a_layer_that_is_unfrozen_late_follows_the_rates_schedule():
    run = Run(stack(), schedule={0: ["3"], 5: ["0", "3"]})
    for _ in range(6):
        run.step()
    # Adam's first step moves each weight by the rate, which has fallen by half.
    assert run.monitor.statistics()["0"].param_update_magnitude == pytest.approx(0.005, rel=0.02)


def test_gradual_unfreezes_from_the_last_level_and_is_done_half_way():
    run = Run(stack(5), "gradual", steps=16, is_planned=False)
    assert [run.step()[0] for _ in range(10)] == [4, 4, 3, 3, 2, 2, 1, 1, 0, 0]


def test_rates_fall_with_depth_and_the_head_has_its_own():
    model = stack()
    groups = snugfit.Strategy(model, "decay", decay=0.5).parameter_groups(8, 100, weight_decay=0.1)
    found = {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    assert [found[layer.weight] for layer in model] == [(2, 0.1), (4, 0.1), (8, 0.1), (100, 0.1)]
    assert found[model[0].bias] == (2, 0)


def test_a_pattern_names_whole_parts_and_a_misspelt_one_changes_nothing():
    model = tiny_decoder(num_hidden_layers=12)
    with pytest.raises(snugfit.SnugfitError, match=r"'embed_tokns'\. Did you mean 'embed_tokens'"):
        snugfit.Strategy(model, freeze=["layers.1", "embed_tokns"])
    assert all(parameter.requires_grad for parameter in model.parameters())
    snugfit.Strategy(model, freeze="layers.1")
    frozen = {name.split(".")[2] for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {"1"}


def test_it_takes_all_of_a_loaded_model_but_only_the_adapters_of_an_adapted_one(tmp_path):
    def trained(model, *name):
        snugfit.Strategy(model, *name)
        return [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    folder = save_model(tmp_path)
    assert trained(snugfit.load(folder, num_labels=3), "head") == ["score.weight"]
    assert len(trained(model := snugfit.load(folder, num_labels=3))) == len([*model.parameters()])
    adapted = peft.get_peft_model(snugfit.load(folder), peft.LoraConfig())
    assert {"lora_" in name for name in trained(adapted)} == {True}
    with pytest.raises(snugfit.SnugfitError, match="leaves nothing to train, for the model has no"):
        trained(adapted, "head")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "heads"}, "no strategy 'heads'. Use one of: fine-tune, head"),
        ({"name": "auto"}, "steps must be the length of the run"),
        ({"freeze": "*"}, "leaves nothing to train, for all that it would train is named"),
        ({"schedule": {4: []}}, "nothing to train from step 4"),
        ({"name": "head", "schedule": {}}, "has a schedule of its own"),
        ({"head": "top"}, "No layer is called 'top'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.Strategy(stack(), **options)


def test_an_optimizer_that_lacks_a_layer_is_refused_when_that_is_unfrozen():
    model = stack()
    strategy = snugfit.Strategy(model, schedule={0: ["3"], 1: ["2", "3"]})
    with pytest.raises(snugfit.SnugfitError, match="The optimizer lacks 2, which is now to be"):
        strategy.step(torch.optim.SGD(model[3].parameters()))
    assert trainable(model) == [3]


def test_a_loaded_layer_that_was_trained_and_then_frozen_rounds_alike_on_a_resume(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(paging, "LARGEST_WHOLE_BYTES", 1024)
    monkeypatch.setattr(paging, "BLOCK_BYTES", 512)
    folder, ids = save_model(tmp_path / "model"), torch.randint(257, (2, 9))

    def weights_after(steps):
        model = snugfit.load(folder)
        strategy = snugfit.Strategy(model, schedule={0: ["layers"], 1: ["layers.0"]})
        optimizer = torch.optim.AdamW(strategy.parameter_groups(0.01))
        step = snugfit.TrainStep(model, optimizer)
        checkpoints = snugfit.Checkpointer(tmp_path, model, optimizer, state={"it": strategy})
        for number in range(checkpoints.restore(), steps):
            step({"input_ids": ids, "labels": ids})
            strategy.step(optimizer)
            if not number:
                checkpoints.save(1)
        return model.model.layers.state_dict()

    assert_same(weights_after(3), weights_after(3))


GROUPS = LayerGroups([Level((str(number),), ()) for number in range(5)], [], ())


def history_of(parts, done):
    recent, early = (
        {str(n): snugfit.LayerStatistics(x, 2, 9, 1, False, 9) for n, x in enumerate(figures)}
        for figures in (parts, [99, 0, 0, 0, 0])
    )
    return {1: early, done: recent}


@pytest.mark.parametrize(
    ("parts", "done", "depth", "scale"),
    [
        ([1, 1, 1, 1, 6], 5, 4, 10 / 6),
        ([6, 1, 1, 1, 1], 5, 0, 1),
        ([1, 1, 1, 1, 6], 6, 0, 1),
        ([0, 0, 1, 2, 2], 5, 3, 5 / 4),
        ([0, 0, 0, 0, 0], 5, 0, 1),
        ([1, 1, 1, math.nan, 1], 5, 0, 1),
    ],
)
def test_auto_freezes_the_levels_that_do_little_and_the_rest_make_up_for_them(
    parts, done, depth, scale
):
    rule = AutoFreeze().after_step(GROUPS, history_of(parts, done), done, 100)
    assert (rule.frozen_count, rule.rate_scale) == (depth, pytest.approx(scale))


@pytest.mark.parametrize(
    ("losses", "frozen"),
    [
        pytest.param([4, 3, 2, 1.5, 1.2], [2, 2, 2, 2], id="it falls"),
        pytest.param([4, 0.9, 0.5, 0.5, 0.5], [3, 3, 3, 3], id="it is learned early"),
        pytest.param([4, 3, 2, 0.9, 0.9], [2, 2, 2, 2], id="it is learned late"),
        pytest.param([4, 3.9, 2, 1.99, 1.99], [0, 0, 0, 0], id="thawing helps"),
        pytest.param([4, 3.9, 3.85, 3.85, 3.85], [0, 2, 2, 2], id="thawing does not"),
        pytest.param([4, 3, 2, 1.5, 1.5], [2, 2, 2, 2], id="it stalls too late"),
        pytest.param([4, math.nan, 3, 2, 1.5], [2, 2, 2, 2], id="it is lost once"),
    ],
)
def test_auto_judges_its_freeze_by_the_held_out_loss(losses, frozen):
    history, found = history_of([0, 0, 1, 1, 1], 9), []
    rule = AutoFreeze(2, 1.5, [(0, losses[0])])
    for done, loss in zip(range(20, 100, 20), losses[1:], strict=True):
        rule = rule.after_evaluation(GROUPS, history, done, 100, loss)
        assert rule.after_evaluation(GROUPS, history, done, 100, loss) == rule
        assert rule.rate_scale == {0: 1, 2: 1.5, 3: 2}[rule.frozen_count]
        found.append(rule.frozen_count)
    assert found == frozen
