"""What is stored, and what a restore refuses."""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from oracle import adamw, assert_same, gradients, optimizer_state, squared, trainable
from stored import store
from tiny import Adapted, blocks
from tiny_hub import save_model, tiny_decoder
from torch import nn

import snugfit
from snugfit import Checkpointer, CheckpointError, ContractError, SnugfitError, SnugfitWarning


def train(model, optimizer, steps=3, shape=(4, 16)):
    for _ in range(steps):
        squared(model, torch.randn(shape)).backward()
        optimizer.step()
        optimizer.zero_grad()


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def assert_refused_untouched(folder, model, message, *others, error=ContractError, **options):
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(error, match=message):
        Checkpointer(folder, model, *others, **options).restore()
    assert_same(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)


def convolution_with_adapter():
    frozen = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).requires_grad_(False)
    return nn.Sequential(frozen, nn.Flatten(), Adapted(16, 2))


def test_changed_buffers_come_back_and_frozen_weights_are_not_stored(tmp_path):
    model, fresh = seeded(convolution_with_adapter), seeded(convolution_with_adapter)
    checkpoints = Checkpointer(tmp_path, model)
    train(model, adamw(trainable(model)), shape=(4, 3, 4, 4))
    stored = (checkpoints.save(3) / "weights.safetensors").read_bytes()
    assert Checkpointer(tmp_path, fresh).restore() == 3
    x = torch.randn(2, 3, 4, 4)
    assert torch.equal(fresh.eval()(x), model.eval()(x))
    assert b"running_mean" in stored
    assert b"base.weight" not in stored


def test_a_step_from_before_any_buffer_changed_can_be_gone_back_to(tmp_path):
    model = convolution_with_adapter()
    checkpoints, before = Checkpointer(tmp_path, model), copy.deepcopy(model.state_dict())
    checkpoints.save(0)
    train(model, adamw(trainable(model)), shape=(4, 3, 4, 4))
    checkpoints.restore()
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("frozen_at_first", [False, True])
@pytest.mark.parametrize("fresh_is_frozen", [False, True])
def test_a_layer_that_was_trained_and_then_frozen_comes_back(
    tmp_path, frozen_at_first, fresh_is_frozen
):
    model, fresh = seeded(blocks), seeded(blocks)
    model[0].requires_grad_(not frozen_at_first)
    fresh[0].requires_grad_(not fresh_is_frozen)
    checkpoints = Checkpointer(tmp_path, model)
    train(model.requires_grad_(), adamw(model.parameters()))
    model[0].requires_grad_(False)
    checkpoints.save(3)
    if frozen_at_first and not fresh_is_frozen:
        assert_refused_untouched(tmp_path, fresh, r"extra: 0\.up\.weight")
        return
    Checkpointer(tmp_path, fresh).restore()
    assert_same(fresh.state_dict(), model.state_dict())
    assert not fresh[0].up.weight.requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        lambda model: nn.DataParallel(nn.DataParallel(model)),
        lambda m: setattr(m, "module", torch.compile(m.module, backend="eager")) or m,
    ],
)
def test_wrappers_change_no_name_even_beside_a_real_child_called_module(tmp_path, wrap):
    def make():
        return nn.Sequential(OrderedDict(module=nn.Linear(2, 2), head=nn.Linear(2, 2)))

    model, plain, wrapped = make(), make(), make()
    expected = [p.clone() for p in model.parameters()]
    Checkpointer(tmp_path, wrap(model)).save(1)
    for target in (plain, wrap(wrapped)):
        Checkpointer(tmp_path, target).restore()
        assert all(map(torch.equal, target.parameters(), expected))


def test_a_renamed_key_is_named(tmp_path):
    Checkpointer(tmp_path, nn.ModuleDict({"a": nn.Linear(2, 2), "old": nn.Linear(2, 2)})).save(1)
    renamed = nn.ModuleDict({"a": nn.Linear(2, 2), "new": nn.Linear(2, 2)})
    assert_refused_untouched(tmp_path, renamed, r"(?s)missing: old\.weight.*extra: new\.weight")


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda m: m.model.norm.weight.data[3].add_(1e-6), {}, r"norm\.weight has other values"),
        (lambda m: m.model.norm.bfloat16(), {}, r"norm\.weight is bfloat16, and was float32"),
        (lambda m: m.register_buffer("scales", torch.ones(1)), {}, "scales is extra"),
        (lambda m: None, {"lora_alpha": 16}, r"q_proj\.scaling\['default'\] is 2, and was 1"),
        (lambda m: None, {"use_rslora": True}, r"q_proj\.scaling"),
        (lambda m: None, {"r": 4}, r"is \(4, 24\), and should be \(8, 24\)"),
    ],
)
def test_another_base_or_scale_is_refused(tmp_path, change, options, message):
    Checkpointer(tmp_path, lora(tiny_decoder())).save(1)
    change(other := tiny_decoder())
    assert_refused_untouched(tmp_path, lora(other, **options), message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 8}, r"base\.weight is 8 bits by row, and should be 4 bits by row"),
        ({"calibration": "min-max"}, r"base\.weight has other values"),
        (None, r"base\.weight is not quantized"),
    ],
)
def test_another_quantization_is_refused(tmp_path, options, message):
    def quantized(options):
        model = seeded(lambda: Adapted(16, 16))
        if options is not None:
            snugfit.quantize(model, **options)
        return model

    Checkpointer(tmp_path, quantized({})).save(1)
    assert Checkpointer(tmp_path, quantized({})).restore() == 1
    assert_refused_untouched(tmp_path, quantized(options), message)


def test_a_base_in_its_files_is_the_same_base_as_in_memory(tmp_path):
    model = lora(snugfit.load(save_model(tmp_path / "model")), init_lora_weights=False)
    Checkpointer(tmp_path / "saved", model).save(1)
    plain = tiny_decoder()
    for parameter in plain.parameters():
        parameter.data = parameter.data.bfloat16().float()
    Checkpointer(tmp_path / "saved", plain := lora(plain)).restore()
    assert_same(plain.state_dict(), {k: v.clone() for k, v in model.state_dict().items()})


def test_a_new_head_that_was_left_frozen_comes_back(tmp_path):
    save_model(tmp_path / "model")
    model, fresh = (lora(snugfit.load(tmp_path / "model", num_labels=3)) for _ in range(2))
    assert not model.score.weight.requires_grad
    assert not torch.equal(model.score.weight, fresh.score.weight)
    Checkpointer(tmp_path / "saved", model).save(1)
    Checkpointer(tmp_path / "saved", fresh).restore()
    assert torch.equal(model.score.weight, fresh.score.weight)


@pytest.mark.parametrize("include", ["base", ["base.weight", "base.bias"]])
def test_frozen_tensors_that_are_included_come_back(tmp_path, include):
    model, fresh = Adapted(4, 4), Adapted(4, 4)
    Checkpointer(tmp_path, model, include=include).save(1)
    Checkpointer(tmp_path, fresh).restore()
    assert_same(fresh.state_dict(), model.state_dict())


def test_pending_gradients_and_every_random_generator_come_back(tmp_path):
    model, fresh, own = blocks(), blocks(), torch.Generator()
    squared(model[:2], torch.randn(2, 16)).backward()
    squared(fresh, torch.randn(2, 16)).backward()
    Checkpointer(tmp_path, model, state={"own": own}).save(1)

    def draws():
        return torch.rand(()), torch.rand((), generator=own), random.gauss(), np.random.normal()

    expected = draws()
    Checkpointer(tmp_path, fresh, state={"own": own}).restore()
    assert draws() == expected
    assert_same(gradients(fresh), gradients(model))


class Box:
    def __init__(self, held=None):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def test_the_callers_state_keeps_its_types(tmp_path):
    held = [
        {1: (2, [None, True]), "tensor": "1", (0, 1): {3}},
        (float("inf"), -0.0, 2**70, b"\0", range(3), Path("a/b"), torch.bfloat16, torch.Size([2])),
        (Counter([4, 4]), OrderedDict(b=1, a=2), deque([1], 3), defaultdict(list, a=[1])),
        (np.float32(0.1), np.arange(6).reshape(2, 3).T, torch.eye(2).bool(), torch.empty(0, 2)),
    ]
    Checkpointer(tmp_path, blocks(1), state={"box": Box(held)}).save(1)
    Checkpointer(tmp_path, blocks(1), state={"box": (box := Box())}).restore()
    assert repr(box.held) == repr(held)


def test_state_that_would_need_code_is_refused_by_its_place(tmp_path):
    checkpoints = Checkpointer(tmp_path, blocks(1), state={"box": Box([1, {"f": print}])})
    with pytest.raises(SnugfitError, match=r"state\['box'\]\['held'\]\[1\]\['f'\] is a builtin"):
        checkpoints.save(1)


def test_state_that_an_object_refuses_changes_nothing(tmp_path):
    Checkpointer(tmp_path, blocks(1), state={"a": Box(1), "b": nn.Linear(2, 2)}).save(1)
    state = {"a": Box(2), "b": nn.Linear(3, 3)}
    assert_refused_untouched(
        tmp_path, blocks(1), r"\['b'\] refuses", error=CheckpointError, state=state
    )
    assert state["a"].held == 2


def test_a_modules_extra_state_and_a_buffer_made_in_training_come_back(tmp_path):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.count = 0
            self.register_buffer("seen", None)

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            self.count = count

    model, fresh = Counting(), Counting()
    checkpoints = Checkpointer(tmp_path, model)
    model.count, model.seen = 5, torch.arange(3)
    checkpoints.save(1)
    Checkpointer(tmp_path, fresh).restore()
    assert (fresh.count, fresh.seen.tolist()) == (5, [0, 1, 2])


def test_buffers_that_training_replaces_are_replaced_again(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        given = [model.weight.detach(), torch.zeros(1).expand(3), torch.tensor(1), torch.ones(1)]
        for name, buffer in zip(("average", "wide", "count", "spent"), given, strict=True):
            model.register_buffer(name, buffer)
        return model

    model, fresh = make(), make()
    checkpoints = Checkpointer(tmp_path, model)
    model.average, model.wide = model.average / 2, torch.arange(3.0)
    model.count, model.spent = model.count / 2, None
    checkpoints.save(1)
    Checkpointer(tmp_path, fresh).restore()
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_scale_that_training_moves_comes_back_and_one_set_since_is_refused(tmp_path):
    model, fresh, other = (lora(tiny_decoder()) for _ in range(3))
    first, last = (Checkpointer(tmp_path / "a", m) for m in (model, other))
    first.save(1)
    other.model.model.layers[0].self_attn.q_proj.set_scale("default", 4)
    with pytest.raises(ContractError, match=r"scaling\['default'\] is 4, and was 1"):
        last.restore()
    model.model.model.layers[0].self_attn.q_proj.set_scale("default", 3)
    first.save(2)
    Checkpointer(tmp_path / "a", fresh).restore()
    assert fresh.model.model.layers[0].self_attn.q_proj.scaling == {"default": 3}


def test_a_computed_buffer_that_differs_is_reported(tmp_path):
    Checkpointer(tmp_path, lora(tiny_decoder(rope_theta=1e4))).save(1)
    with pytest.warns(SnugfitWarning, match=r"inv_freq .* is not as it was"):
        Checkpointer(tmp_path, lora(tiny_decoder(rope_theta=5e5))).restore()


@pytest.mark.parametrize("filed", [False, True])
def test_going_back_to_before_a_layer_was_unfrozen(tmp_path, filed):
    model = blocks(2)
    before = copy.deepcopy(model.state_dict())
    if filed:
        store(model[0].parameters(), tmp_path)
    model[0].requires_grad_(False)
    checkpoints = Checkpointer(tmp_path / "saved", model)
    checkpoints.save(1)
    train(model.requires_grad_(), adamw(model.parameters()))
    if filed:
        checkpoints.restore()
        assert_same(model.state_dict(), before)
    else:
        with pytest.raises(ContractError, match=r"changed since step 1.*Build the model again"):
            checkpoints.restore()


def test_groups_that_training_added_and_sparse_state_come_back(tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 2))
        return model, torch.optim.SGD(model[1].parameters(), momentum=0.9)

    (model, optimizer), (fresh, fresh_optimizer) = make(), make()
    checkpoints = Checkpointer(tmp_path, model, optimizer)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.5})
    squared(model, torch.tensor([1, 1, 3])).backward()
    optimizer.step()
    checkpoints.save(1)
    with torch.inference_mode():
        Checkpointer(tmp_path, fresh, fresh_optimizer).restore()
    optimizer.step()
    fresh_optimizer.step()
    assert_same(fresh.state_dict(), model.state_dict())


def test_another_kind_of_scheduler_is_refused(tmp_path):
    model, schedulers = blocks(1), torch.optim.lr_scheduler
    optimizer = adamw(model.parameters())
    Checkpointer(tmp_path, model, optimizer, schedulers.StepLR(optimizer, 2)).save(1)
    other = schedulers.ExponentialLR(optimizer, 0.9)
    assert_refused_untouched(tmp_path, model, "is ExponentialLR, and was StepLR", optimizer, other)


def test_optimizer_state_follows_names_and_covers_parameters_outside_the_model(tmp_path):
    model, fresh = blocks(1), blocks(1)
    gain, fresh_gain = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = adamw([*model.parameters(), gain])
    reordered = adamw([fresh_gain, *list(fresh.parameters())[::-1]])
    train(lambda x: model(x) * gain, optimizer)
    Checkpointer(tmp_path, model, optimizer).save(3)
    Checkpointer(tmp_path, fresh, reordered).restore()
    assert torch.equal(fresh_gain, gain)
    for ours, theirs in zip(fresh.parameters(), model.parameters(), strict=True):
        assert_same(reordered.state[ours], optimizer.state[theirs])


def test_state_that_is_wider_than_its_parameter_is_not_rounded(tmp_path):
    model = nn.Linear(2, 2).bfloat16()
    optimizer, fresh = (torch.optim.SGD(model.parameters()) for _ in range(2))
    optimizer.state[model.weight]["master"] = torch.randn(2, 2)
    Checkpointer(tmp_path, model, optimizer).save(1)
    Checkpointer(tmp_path, model, fresh).restore()
    assert_same(optimizer_state(fresh), optimizer_state(optimizer))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: [torch.optim.SGD(m.parameters())], "it is SGD, and was AdamW"),
        (lambda m: [adamw(m[0].up.parameters())], r"group 0 lacks 0\.down\.bias"),
        (
            lambda m: [o := adamw(m.parameters()), torch.optim.lr_scheduler.LinearLR(o)],
            "without scheduler",
        ),
    ],
)
def test_another_optimizer_or_a_missing_scheduler_is_refused(tmp_path, make, message):
    Checkpointer(tmp_path, model := blocks(1), adamw(model.parameters())).save(1)
    assert_refused_untouched(tmp_path, fresh := blocks(1), message, *make(fresh))


def test_a_missing_optimizer_is_refused_and_state_that_is_left_out_is_reported(tmp_path):
    model = blocks(1)
    optimizer = adamw(model.parameters())
    Checkpointer(tmp_path, model).save(1)
    assert_refused_untouched(tmp_path, model, "saved without the optimizer", optimizer)
    Checkpointer(tmp_path, model, optimizer, state={"box": Box()}).save(2)
    with pytest.warns(SnugfitWarning, match=r"also holds state\['box'\]"):
        Checkpointer(tmp_path, model, optimizer).restore()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda d, m: Checkpointer(m, d), "directory comes first"),
        (
            lambda d, m: Checkpointer(d, m, include=["0.side"]),
            "no tensor or module called '0.side'",
        ),
        (lambda d, m: Checkpointer(d, m, state={"epoch": 3}), "have the methods state_dict"),
        (lambda d, m: Checkpointer(d, m, state=[SimpleNamespace()]), "dict of objects by name"),
        (lambda d, m: Checkpointer(d, m, keep=0), "keep must be a whole number from 1"),
        (lambda d, m: Checkpointer(d, m.to("meta")), "on the meta device"),
        (lambda d, m: Checkpointer(d, m).save(1.5), "step must be a whole number"),
    ],
)
def test_bad_arguments_are_named(tmp_path, use, message):
    with pytest.raises(SnugfitError, match=message):
        use(tmp_path, blocks(1))


def test_a_lora_checkpoint_is_within_five_percent_of_its_adapter_and_optimizer_state(tmp_path):
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "head_dim": 64,
        "num_attention_heads": 9,
    }
    base = tiny_decoder(**sizes, num_key_value_heads=3)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    optimizer = adamw(trainable(model))
    for parameter in trainable(model):
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    path = Checkpointer(tmp_path, model, optimizer).save(1)
    nbytes = sum(file.stat().st_size for file in path.iterdir())
    assert 1 < nbytes / sum(3 * p.nbytes for p in trainable(model)) < 1.05
