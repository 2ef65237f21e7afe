"""A GPU's budget, and its two tiers of paging."""

import copy

import peft
import pytest
import torch
import transformers
from oracle import adamw, assert_like_eager, assert_same, optimizer_state, squared, trainable
from tiny import Adapted, blocks, noise
from torch import nn

import snugfit
from snugfit import system
from snugfit.errors import StorageError
from snugfit.graph.values import Role, Tier
from snugfit.sizes import MIB
from snugfit.weights.stored_weight import StoredWeight


def paged(plan, tier):
    roles = {role for role in Role if plan.graph.bytes_of(role, tier)}
    return roles | {
        Role.TEMPORARY for _ in range(bool(plan.spill_bytes)) if spills_to(plan) is tier
    }


def spills_to(plan):
    return Tier.PINNED if plan.pins_spills else Tier.FILE


def wide():
    """It has 192 MiB of frozen weights."""
    return nn.Sequential(*(nn.Sequential(Adapted(2048, 2048), nn.Tanh()) for _ in range(12)))


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(vocab_size=1000, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def adapted(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))


def words():
    return dict.fromkeys(["input_ids", "labels"], torch.randint(1000, (1, 32)))


def test_all_is_paged_to_pinned_memory_and_stays_usable():
    model, batches = blocks(6, 64).cuda(), [x.cuda() for x in noise(4, 32, 64, count=3)]
    model[0].requires_grad_(False)
    # The oracle reads each weight and its state with the GPU's own kernels.
    plan = assert_like_eager(model, batches, optimizer=adamw, budget="min", config=None)
    assert paged(plan, Tier.PINNED) >= {Role.FROZEN, Role.TRAINABLE, Role.OPTIMIZER_STATE}
    assert not paged(plan, Tier.FILE)
    assert not plan.scratch_bytes
    assert all(parameter.is_cuda for parameter in model.parameters())


def test_with_no_room_on_the_host_state_and_activations_go_on_to_disk():
    batches = [x.cuda() for x in noise(4, 32, 64, count=3)]
    options = {"optimizer": adamw, "budget": "min", "host_budget": "min", "config": None}
    plan = assert_like_eager(blocks(6, 64).cuda(), batches, **options)
    assert paged(plan, Tier.PINNED) == {Role.TRAINABLE}
    assert paged(plan, Tier.FILE) == {Role.OPTIMIZER_STATE, Role.TEMPORARY}
    assert "of optimizer state" in next(x for x in str(plan).splitlines() if "to disk" in x)


def test_gradients_add_up_in_pinned_memory():
    batches = [x.cuda() for x in noise(4, 32, 64, count=3)]
    plan = assert_like_eager(blocks(6, 64).cuda(), batches, budget="min", config=None)
    assert Role.GRADIENT in paged(plan, Tier.PINNED)


def test_a_budget_holds_and_copies_run_beside_the_computing():
    model, batches = wide(), noise(64, 2048, count=3)
    reference = copy.deepcopy(model).cuda()
    expected = [squared(reference, batch.cuda()).item() for batch in batches]
    del reference
    step = snugfit.TrainStep(
        model.cuda(), loss_fn=squared, budget=(budget := base_bytes() + 200 * MIB)
    )
    plan = step.plan(batches[0])
    torch.cuda.reset_peak_memory_stats()
    assert [step(batch).item() for batch in batches] == pytest.approx(expected, rel=1e-5)
    assert step.peak_bytes == torch.cuda.max_memory_reserved() <= plan.peak_bytes <= budget
    assert plan.pinned_bytes >= 192 * MIB - plan.kept_bytes - MIB > 0
    assert "while the GPU computes" in str(plan)
    assert plan.step_seconds < sum(step.cost.seconds for step in plan.steps)


def base_bytes():
    """What a real GPU's libraries keep."""
    return 0 if torch.cuda.get_device_name() == "Simulated GPU" else 64 * MIB


def test_a_refusal_names_a_budget_that_works():
    model, batch = wide().cuda(), torch.randn(64, 2048)
    with pytest.raises(snugfit.BudgetError, match="of GPU memory is too small") as refusal:
        snugfit.TrainStep(model, loss_fn=squared, budget="20MiB")(batch)
    step = snugfit.TrainStep(model, loss_fn=squared, budget=refusal.value.minimum_bytes)
    step.plan(batch)
    torch.cuda.reset_peak_memory_stats()
    step(batch)
    assert (
        torch.cuda.max_memory_reserved() <= refusal.value.minimum_bytes < base_bytes() + 192 * MIB
    )


def test_a_host_budget_that_is_too_small_is_refused_by_name():
    step = snugfit.TrainStep(blocks().cuda(), loss_fn=squared, host_budget="100MiB")
    with pytest.raises(StorageError, match=r"host budget of 100 MiB is too small.*Try a"):
        step(torch.randn(2, 16))


@pytest.mark.parametrize("host_mib", [None, 0, 32])
def test_a_loaded_model_moves_without_being_read_and_trains_from_its_file(folder, host_mib):
    model, before = adapted(snugfit.load(folder)), torch.cuda.memory_reserved()
    model.cuda()
    assert torch.cuda.memory_reserved() - before <= 2 * MIB
    assert isinstance(model.get_input_embeddings().weight, StoredWeight)
    batch = words()
    plain = adapted(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    plain(**batch).loss.backward()
    snugfit.TrainStep(model, budget="min", host_budget="min").plan(batch)
    # Beside the margin that is kept free.
    host_budget = host_mib and system.resident_bytes() + (host_mib + 128) * MIB
    step = snugfit.TrainStep(
        model, budget="min", host_budget="min" if host_mib == 0 else host_budget
    )
    step(batch)
    found, expected = ([p.grad.cpu() for p in trainable(m)] for m in (model, plain))
    assert_same(dict(enumerate(found)), dict(enumerate(expected)), 1e-3)
    plan = step.plan(batch)
    assert (Role.FROZEN in paged(plan, Tier.FILE)) == (host_mib is not None)
    assert (plan.graph.bytes_of(Role.FROZEN, Tier.PINNED) > MIB) == (host_mib != 0)


def test_training_and_evaluation_share_the_weights_that_are_on_the_gpu(folder):
    model, batch = adapted(snugfit.load(folder)).cuda(), words()
    evaluate = snugfit.EvalStep(model)
    first = evaluate(batch)
    assert not evaluate.plan(batch).read_bytes
    held_bytes = torch.cuda.memory_reserved()
    roomy = snugfit.TrainStep(model)
    roomy(batch)
    assert torch.cuda.memory_reserved() < held_bytes + 48 * MIB
    tight = snugfit.TrainStep(model, budget="min")
    tight(batch)
    assert torch.cuda.memory_reserved() < held_bytes - 16 * MIB
    assert evaluate(batch).item() == pytest.approx(first.item(), rel=1e-5)
    assert evaluate.plan(batch).read_bytes
    assert roomy(batch).item() == pytest.approx(first.item(), rel=1e-5)


@pytest.mark.parametrize("host_budget", [None, "min"])
def test_a_paged_run_resumes_bit_for_bit(tmp_path, host_budget):
    batches = noise(4, 8, 256, count=4)

    def train(stop, folder):
        torch.manual_seed(0)
        model = blocks(2, 256).cuda()
        optimizer = adamw(model.parameters())
        options = {"loss_fn": squared, "budget": "min", "host_budget": host_budget}
        step = snugfit.TrainStep(model, optimizer, **options)
        checkpoints = snugfit.Checkpointer(tmp_path / folder, model, optimizer)
        for batch in batches[checkpoints.restore() : stop]:
            step(batch)
        checkpoints.save(stop)
        return {name: p.cpu() for name, p in model.named_parameters()} | optimizer_state(optimizer)

    train(2, "broken")
    assert_same(train(4, "broken"), train(4, "whole"))
