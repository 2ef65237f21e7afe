"""The kernels that only a GPU has, and whose fakes may be wrong."""

from functools import partial

import peft
import pytest
import torch
from oracle import assert_like_eager, assert_same, squared
from tiny import Function, noise
from tiny_hub import tiny_decoder
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugfit

BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
IN_BFLOAT16 = partial(torch.autocast, "cuda", torch.bfloat16)


def decoder(kind="llama", **changes):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
    return tiny_decoder(kind, **sizes | changes).cuda()


def tokens(count=3):
    rows = torch.randint(257, (count, 2, 32)).cuda()
    return [{"input_ids": ids, "labels": ids} for ids in rows]


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_attention_runs_with_and_without_gradients(backend):
    if backend is SDPBackend.CUDNN_ATTENTION and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("PyTorch prefers cuDNN only from the H100 on")
    model, batches = decoder(num_key_value_heads=4), tokens()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    with sdpa_kernel(backend):
        plan = assert_like_eager(model, batches, None, context=IN_BFLOAT16, tolerance=1e-2)
        evaluate = snugfit.EvalStep(model, exact=True)
        with IN_BFLOAT16(), torch.no_grad():
            for batch in batches:
                assert_same({"loss": evaluate(batch)}, {"loss": model(**batch).loss})
    kinds = {step.operation.kind for step in plan.steps}
    assert f"_scaled_dot_product_{backend.name.lower()}" in kinds


@pytest.mark.parametrize("exact", [True, False])
def test_grouped_keys_in_float32_get_a_fused_kernel_unless_exact(exact):
    plan = assert_like_eager(decoder(), tokens(), None, exact=exact, tolerance=1e-5)
    kinds = {step.operation.kind for step in plan.steps}
    assert ("_scaled_dot_product_efficient_attention" in kinds) != exact


def test_a_product_may_widen_its_result():
    def forward(m, x):
        wide = torch.mm(x.bfloat16(), m.frozen, out_dtype=torch.float32)
        return m.linear(wide)

    model = Function(forward, frozen=torch.randn(16, 16).bfloat16(), linear=nn.Linear(16, 4))
    assert_like_eager(model.cuda(), [x.cuda() for x in noise(8, 16, count=3)])


@pytest.mark.filterwarnings("ignore:.*eagerly", "ignore:RNN module weights")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train(kind):
    if torch.cuda.get_device_name() == "Simulated GPU":
        pytest.skip("needs cuDNN")
    members = {"first": nn.Linear(8, 8), "recurrent": kind(8, 16, 2), "last": nn.Linear(16, 4)}
    model = Function(lambda m, x: m.last(m.recurrent(m.first(x))[0]), **members).cuda()
    batches = [x.cuda() for x in noise(5, 3, 8, count=3)]
    plan = assert_like_eager(model, batches, squared, tolerance=1e-5)
    assert "The whole step" not in str(plan)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_quantized_mixture_of_experts_trains(budget):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = decoder("qwen3_moe", **experts).cpu().bfloat16().requires_grad_(False)
    snugfit.quantize(model, 4)
    adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, adapter).cuda()
    options = {"exact": False, "config": None, "context": IN_BFLOAT16, "tolerance": 3e-2}
    plan = assert_like_eager(model, tokens(), None, budget=budget, **options)
    assert "_grouped_mm" in {step.operation.kind for step in plan.steps}
