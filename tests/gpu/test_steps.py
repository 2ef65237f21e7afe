"""Steps on a GPU, against eager PyTorch there."""

import copy
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers
from oracle import SMALLEST, adamw, assert_like_eager, assert_same, repeated_kinds, squared
from tiny import Function, blocks, eagerly, language_model, next_word_loss, noise, word_batches
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.errors import UsageError
from snugfit.graph.values import Tier
from snugfit.tracing.pytree import moved_to

GPU = torch.device("cuda")
# Some of a GPU's kernels sum in an order that changes from run to run.
ROUNDING = 1e-5
# Heads of width 16 are ones that every kernel for attention takes.
SHAPE = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def on_gpu(batches):
    return [moved_to(GPU, batch) for batch in batches]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def llama():
    config = transformers.LlamaConfig(**SHAPE, num_attention_heads=4, num_key_value_heads=2)
    options = peft.LoraConfig(r=2, init_lora_weights=False, lora_dropout=0.1)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), options)


def gpt2():
    sizes = {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def bert():
    config = transformers.BertConfig(**SHAPE, num_attention_heads=4)
    return transformers.BertForSequenceClassification(config)


def tokens(model, length=24, padded=False):
    ids = torch.randint(3, 300, (2, length))
    classifies = isinstance(model, transformers.BertForSequenceClassification)
    batch = {"input_ids": ids, "labels": torch.tensor([0, 1]) if classifies else ids}
    mask = (torch.arange(length) < torch.tensor([[length], [length - 5]])).long()
    return moved_to(GPU, batch | ({"attention_mask": mask} if padded else {}))


@pytest.mark.parametrize("optimizer", [None, sgd, adamw, partial(torch.optim.Adam, fused=True)])
@pytest.mark.parametrize("config", [None, SMALLEST])
def test_a_step_is_eagers_bit_for_bit(optimizer, config):
    batches = on_gpu(noise(2, 8, 16, count=3))
    plan = assert_like_eager(blocks().cuda(), batches, optimizer=optimizer, config=config)
    assert plan.graph.tier is Tier.DEVICE
    assert "of GPU memory" in str(plan)
    assert "The GPU path is untested" in str(plan)


def test_dropout_is_recomputed_with_the_gpus_own_masks():
    config = snugfit.MemoryOptimizationConfig(max_memory_usage="min", page=False)
    scales = nn.Parameter(torch.rand(8, 16))
    model = Function(lambda m, x: sum(F.dropout(x) * scale for scale in m.scales), scales=scales)
    plan = assert_like_eager(model.cuda(), on_gpu(noise(128, 16)), config=config)
    assert "native_dropout" in repeated_kinds(plan)


@pytest.mark.parametrize("lever", snugfit.planner.config.LEVERS)
def test_each_lever_can_be_switched_off(lever):
    config = snugfit.MemoryOptimizationConfig(max_memory_usage="min", **{lever: False})
    options = {"optimizer": sgd, "clip_norm": 0.5, "exact": False, "config": config}
    assert_like_eager(language_model().cuda(), on_gpu(word_batches()), next_word_loss, **options)


@pytest.mark.parametrize("make", [llama, gpt2, bert])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("exact", [True, False])
def test_transformers_train_as_in_eager_pytorch(make, dtype, exact):
    model = make().cuda().train()
    assert_like_eager(
        model,
        [tokens(model, padded=not exact) for _ in range(2)],
        None,
        optimizer=sgd,
        exact=exact,
        config=SMALLEST if exact else None,
        context=partial(torch.autocast, "cuda", dtype, enabled=dtype is not None),
        tolerance=3e-2 if dtype else 1e-4,
    )


def test_batches_of_many_lengths_share_a_trace():
    model = llama().cuda().train()
    batches = [tokens(model, length) for length in (24, 16, 40, 32, 8, 40)]
    plan = assert_like_eager(model, batches, None, exact=False, config=None, optimizer=sgd)
    assert "runs smaller ones" in str(plan)


def test_a_convolutional_network_keeps_its_statistics():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)]
    batches = on_gpu(noise(4, 3, 12, 12))
    assert_like_eager(nn.Sequential(*layers).cuda(), batches, optimizer=sgd, tolerance=1e-3)


def uses_the_host(m, x):
    noisy = m.linear(x) * torch.rand(()) + torch.randn(16).to(x.device) * m.on_host.mean()
    return (noisy.cpu() * 2 + torch.arange(16)).to(x.device).tanh() + noisy


@pytest.mark.parametrize("exact", [True, False])
def test_a_step_may_compute_some_values_on_the_host(exact):
    model = Function(uses_the_host, linear=nn.Linear(16, 16)).cuda()
    model.on_host = torch.rand(3)
    assert_like_eager(model, on_gpu(noise(8, 16)), optimizer=sgd, exact=exact)


def routed(m, x):
    chosen = (x[:, 0] > 0).nonzero()[:, 0]
    return x.index_add(0, chosen, F.dropout(m.linear(x[chosen]), 0.5))


@pytest.mark.parametrize("is_whole", [False, True])
def test_what_cannot_be_traced_runs_eagerly(is_whole):
    model = Function(eagerly(routed), linear=nn.Linear(256, 256))
    model = model if is_whole else nn.Sequential(blocks(1, 256), model, blocks(1, 256))
    loss_fn = eagerly(squared) if is_whole else squared
    with pytest.warns(snugfit.SnugfitWarning, match="eagerly"):
        plan = assert_like_eager(
            model.cuda(), on_gpu(noise(64, 256)), loss_fn, optimizer=sgd, tolerance=ROUNDING
        )
    assert "waits in a scratch file" in str(plan)


def scheduled_and_logged(m, x):
    y = m.linear(x[x[:, 0] > 0]) * (1 + len(m.log) / 4)
    m.log.append(y.abs().max().item())
    return F.dropout(m.linear(y / m.log[-1]))


def test_a_schedule_a_mask_and_a_log_are_planned():
    model = Function(scheduled_and_logged, linear=nn.Linear(16, 16), log=[]).cuda()
    reference, batches = copy.deepcopy(model), on_gpu(noise(32, 16, count=4) * 2)
    options = {"optimizer": sgd, "config": None, "tolerance": ROUNDING, "reference": reference}
    assert_like_eager(model, batches, **options)
    assert model.log == pytest.approx(reference.log, rel=ROUNDING)


def test_a_batch_on_the_host_is_moved():
    model, batch = blocks().cuda().eval(), torch.randn(2, 16)
    expected = squared(model, batch.cuda())
    assert snugfit.TrainStep(model, loss_fn=squared, exact=True)(batch).equal(expected)
    assert snugfit.EvalStep(model, fn=squared, exact=True)(batch).equal(expected)
    assert snugfit.capture(model, batch, squared).tier is Tier.DEVICE


def test_a_monitor_sees_what_it_does_in_a_plain_loop():
    model, batch = blocks().cuda().eval(), torch.randn(8, 16).cuda()
    reference = copy.deepcopy(model)
    ours, theirs = (sgd(m.parameters()) for m in (model, reference))
    monitors = [snugfit.LayerMonitor(model, ours), snugfit.LayerMonitor(reference, theirs)]
    snugfit.TrainStep(model, ours, loss_fn=squared, monitor=monitors[0], budget="min")(batch)
    squared(reference, batch).backward()
    theirs.step()
    found, expected = (
        [x for s in monitor.statistics().values() for x in vars(s).values()] for monitor in monitors
    )
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_cached_prefix_changes_no_bit():
    def train(cache_prefix):
        torch.manual_seed(0)
        model, batches = blocks(12, 512).cuda().eval(), noise(2, 64, 512)
        model[:11].requires_grad_(False)
        optimizer = sgd(model[11].parameters())
        step = snugfit.TrainStep(model, optimizer, loss_fn=squared, cache_prefix=cache_prefix)
        return [step(batch).item() for batch in batches * 3], str(step.plan(batches[0]))

    (found, plan), (expected, _) = train(True), train(False)
    assert found == expected
    assert "Caches on disk" in plan


def test_float16_is_scaled_as_by_a_grad_scaler():
    model = blocks().cuda()
    reference = copy.deepcopy(model)
    ours, theirs = (sgd(m.parameters()) for m in (model, reference))
    own, scaler = (torch.amp.GradScaler("cuda", 2.0**27, growth_interval=2) for _ in range(2))
    step, skipped = snugfit.TrainStep(model, ours, loss_fn=squared, scaler=own, exact=True), []
    for number, batch in enumerate(on_gpu(noise(8, 16, count=14))):
        with torch.autocast("cuda", torch.float16):
            torch.manual_seed(number)
            step(batch)
            torch.manual_seed(number)
            loss = squared(reference, batch)
        scaler.scale(loss).backward()
        scaler.step(theirs)
        scaler.update()
        theirs.zero_grad()
        skipped.append(step.skipped)
        assert own.state_dict() == scaler.state_dict()
    assert set(skipped) == {True, False}
    assert_same(dict(model.named_parameters()), dict(reference.named_parameters()))


def test_a_model_in_the_wrong_place_is_named():
    model, batch = blocks(2), torch.randn(2, 16)
    step = snugfit.TrainStep(model, loss_fn=squared)
    with pytest.raises(UsageError, match="batch is on cuda:0, and the model on cpu"):
        step(batch.cuda())
    model[1].cuda()
    with pytest.raises(UsageError, match=r"0\.norm\.weight is on cpu, and 1\.norm\.weight"):
        snugfit.TrainStep(model)
    model.cuda()
    with pytest.raises(UsageError, match="was on cpu when the step was made"):
        step(batch)


def test_a_trainer_takes_a_budget(tmp_path):
    def train(budget):
        torch.manual_seed(0)
        model, ids = gpt2(), torch.randint(300, (8, 16))
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        options = {"per_device_train_batch_size": 4, "dataloader_pin_memory": False, **quiet}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=3, **options)
        rows = [{"input_ids": row, "labels": row} for row in ids]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = (snugfit.set_budget(trainer, budget) if budget else trainer).train().training_loss
        assert model.device.type == "cuda"
        return loss

    with warnings.catch_warnings(action="ignore"):
        assert train("1GiB") == pytest.approx(train(None), rel=1e-4)
