"""A task, a kernel, an optimizer and a device each need only a class and one registration."""

import json
import re
from dataclasses import replace

import pytest
import torch
from oracle import assert_like_eager
from runs import run, settings_in
from torch import nn

import snugfit
from snugfit.commands import inference
from snugfit.compiler import autotuning
from snugfit.data.causal_examples import CausalExamples
from snugfit.devices import registry as devices
from snugfit.devices.cpu import CpuDevice
from snugfit.kernels import registry as kernels
from snugfit.kernels.calls import Alternative
from snugfit.options.declaration import declarations
from snugfit.options.inference import EvalOptions, PredictOptions
from snugfit.options.training import TrainOptions
from snugfit.runtime.optimizers.rule import UpdateRule
from snugfit.runtime.optimizers.updater import RULES
from snugfit.tasks import registry as tasks
from snugfit.tasks.base import ExamplePreview, Task, TaskData
from snugfit.tasks.classifier import Verdict
from snugfit.tasks.distillation import Distillation


def counting(path):
    examples = CausalExamples()
    for start in json.loads(path.read_text()):
        examples.tokens.add(list(range(start, start + 8)), [True] * 8)
    return examples


class Counting(Task):
    """Teaches a causal model to count on from each number in a .count file."""

    name, model_class, batch_size = "counting", "AutoModelForCausalLM", 2

    @classmethod
    def recognises(cls, request):
        return request.options.data.suffix == ".count"

    @classmethod
    def read(cls, request, say):
        return TaskData(cls(), counting(request.options.data), max_length=8)

    def previews(self, examples):
        return (ExamplePreview(*examples.tokens[row]) for row in range(len(examples)))

    def preview_text(self, example, tokenizer):
        return str(example.ids)

    def evaluator(self, model, options, say):
        return model.evaluator(self, counting(options.data))

    def predict(self, model, options, say):
        opened = model.open(self, highest_id=0)
        for number in options.inputs:
            following = int(opened(torch.tensor([[int(number)]])).logits.argmax())
            yield Verdict([str(following)], {"next": following})


def test_a_new_task_trains_resumes_evaluates_and_predicts(tmp_path, monkeypatch):
    monkeypatch.setattr(snugfit.tasks, "Counting", Counting, raising=False)
    monkeypatch.setattr(tasks, "TASKS", {"counting": "snugfit.tasks:Counting"} | tasks.TASKS)
    (data := tmp_path / "starts.count").write_text("[1, 2, 3, 4]")
    options = settings_in(tmp_path)(data=data, full=True, lr=0.03, steps=20, schedule="constant")
    run(options)
    lines, said = run(replace(options, steps=40))
    assert "Resuming" in said
    assert lines[-1]["loss"] < lines[0]["loss"] / 10
    result = inference.evaluate(EvalOptions(model=str(options.out), data=data), print, print)
    assert result.evaluation.loss < lines[0]["loss"] / 10
    asked = PredictOptions(model=str(options.out), inputs=("2", "4"))
    assert [found.record() for found in inference.predict(asked, print)] == [
        {"next": 3},
        {"next": 5},
    ]


def test_each_task_has_its_registered_name_and_only_options_that_exist():
    kinds = (TrainOptions, EvalOptions, PredictOptions)
    by_task = {name for kind in kinds for name, _, d in declarations(kind) if d.by_task}
    found = [*map(tasks.task_named, tasks.TASKS)]
    assert [task.name for task in found] == [*tasks.TASKS]
    assert set().union(*(task.options for task in (*found, Distillation))) == by_task
    (shown,) = (d.shown for name, _, d in declarations(TrainOptions) if name == "batch_size")
    assert {task.batch_size for task in found} == {*map(int, re.findall(r"\d+", shown))}


def test_a_new_kernel_is_timed_and_used(monkeypatch):
    def bind(call):
        return lambda: torch.sigmoid(call.args[0] * 2, out=call.out).mul_(2).sub_(1)

    kernel = Alternative("by sigmoid", bind, lambda op: op.kind == "tanh", replaces_plain=True)
    monkeypatch.setattr(autotuning, "_measured", {})
    monkeypatch.setitem(kernels.ALTERNATIVES, kernel.name, kernel)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    plan = assert_like_eager(model, [torch.randn(4, 8)] * 2, exact=False)
    assert {step.cost.kernel for step in plan.steps if step.operation.kind == "tanh"} == {
        kernel.name
    }


class Signum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            total = self.state[weight].setdefault("total", torch.zeros_like(weight))
            weight.sub_(total.add_(weight.grad).sign(), alpha=self.param_groups[0]["lr"])


class SignumRule(UpdateRule):
    def state_names(self, group):
        return ["total"]

    def temporaries(self, group, is_whole):
        return 1

    def update(self, weight, group, state, chunks, is_first):
        for part, total, gradient in chunks([state["total"]]):
            part.sub_(total.add_(gradient).sign(), alpha=group["lr"])


def test_a_new_optimizer_updates_inside_the_graph(monkeypatch):
    monkeypatch.setitem(RULES, Signum, SignumRule)
    plan = assert_like_eager(nn.Linear(8, 8), [*torch.randn(3, 4, 8)], optimizer=Signum)
    assert "update" in {step.operation.kind for step in plan.steps}


def test_a_new_device_can_be_named_and_becomes_the_default(monkeypatch):
    class Abacus(CpuDevice):
        @classmethod
        def at(cls, index):
            return cls()

    with pytest.raises(snugfit.SnugfitError, match="not supported"):
        devices.device_named("xpu")
    monkeypatch.setitem(devices.DEVICES, "xpu", Abacus)
    found = (
        devices.device_named("xpu:0"),
        devices.device_named(None),
        devices.device_at(torch.device("xpu")),
    )
    assert {type(device) for device in found} == {Abacus}
