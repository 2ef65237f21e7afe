import pytest
import torch
import transformers
from emulation import NAMES, use
from oracle import assert_like_eager
from tiny_hub import save_model, tiny_decoder

import snugfit
from snugfit.kernels.linear_scan import linear_scan

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
WIDTHS = {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 8, "mamba_d_state": 5, "mamba_chunk_size": 16}
MODELS = {
    "qwen3_5_text": HYBRID | HEADS | WIDTHS,
    "granitemoehybrid": HYBRID | MAMBA | {"mamba_n_groups": 2, "shared_intermediate_size": 8},
}


def by_positions(query, key, value, log_decay, rate):
    state, found = 0 * key[:, 0, ..., None] * value[:, 0, :, None], []
    for t in range(query.shape[1]):
        state, change = state * log_decay[:, t, :, None, None].exp(), value[:, t]
        if rate is not None:
            change = rate[:, t, :, None] * (change - (state * key[:, t, ..., None]).sum(2))
        state = state + key[:, t, ..., None] * change[:, :, None]
        found.append((state * query[:, t, ..., None]).sum(2))
    return torch.stack(found, 1), state.transpose(1, 2)


@pytest.mark.parametrize("kernels", NAMES)
@pytest.mark.parametrize("has_rate", [False, True])
@pytest.mark.parametrize(("length", "width", "value_width"), [(1, 3, 1), (150, 21, 70)])
def test_the_scan_and_its_gradients_are_the_recurrences(
    monkeypatch, kernels, has_rate, length, width, value_width
):
    use(kernels, monkeypatch)
    query, key = torch.nn.functional.normalize(torch.randn(2, 2, length, 3, width), dim=-1)
    value = torch.randn(2, value_width, length, 3).permute(0, 2, 3, 1)
    given = [query, key, value, -torch.rand(2, length, 3) * torch.tensor([0.01, 1, 8])]
    given += [torch.rand(2, length, 3)] if has_rate else []
    weights, results = torch.randn_like(value), []
    for scan, dtype in ((linear_scan, torch.float32), (by_positions, torch.float64)):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in given]
        out, last = scan(*inputs, *([] if has_rate else [None]))
        loss = (out * weights).sum() + last.sin().sum()
        results.append([out, last, *torch.autograd.grad(loss, inputs)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm() + 1e-7


@pytest.mark.parametrize("kind", MODELS)
def test_a_loaded_hybrid_trains_as_transformers_does_with_one_operation_a_layer(tmp_path, kind):
    folder = save_model(tmp_path, tiny_decoder(kind, **MODELS[kind]))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    lengths = (70, 33, 131, 9)
    batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(257, (2, n))) for n in lengths]
    model = snugfit.load(folder).requires_grad_().train()
    plan = assert_like_eager(model, batches, None, exact=False, reference=reference)
    assert [step.operation.kind for step in plan.steps].count("linear_scan") == 1
    assert any("runs smaller ones" in note for note in plan.notes)


@pytest.mark.parametrize("kind", MODELS)
def test_a_loaded_hybrid_still_generates_with_its_state(tmp_path, kind):
    folder, ids = save_model(tmp_path, tiny_decoder(kind, **MODELS[kind])), torch.arange(9)[None]
    models = snugfit.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(*(model.generate(ids, max_new_tokens=6) for model in models))
