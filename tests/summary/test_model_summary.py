import copy

import pytest
import torch
import transformers
from oracle import assert_same, trainable
from tiny import Adapted, Function, blocks
from tiny_hub import save_model
from torch import nn

import snugfit
from snugfit.models.adapters import add_lora

summarize = snugfit.ModelSummary.from_module


def layer(summary, name):
    return next(found for found in summary.layers if found.name == name)


def test_a_linear_layer():
    summary = summarize(nn.Linear(16, 8))
    assert (summary.total_params, summary.num_tensors, summary.estimated_bytes) == (136, 2, 544)
    assert summary.param_details == [("weight", (8, 16), 128), ("bias", (8,), 8)]
    assert (summary.frozen_params, summary.actual_bytes, summary.multiply_adds) == (0, 544, None)


def test_a_tied_head_counts_once_but_still_computes():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    summary = summarize(model, torch.zeros(3, dtype=torch.int64))
    assert (summary.total_params, summary.num_tensors, summary.actual_bytes) == (40, 1, 160)
    assert (summary.gradient_bytes, summary.optimizer_bytes) == (160, 320)
    head = layer(summary, "1")
    assert (head.trainable_params, head.tied_to, head.multiply_adds) == (0, "0", 120)


def test_gpt2_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    summary = summarize(model, {"input_ids": torch.zeros(1, 8, dtype=torch.int64)})
    assert summary.total_params == 124_439_808
    assert layer(summary, "lm_head").output_shape == (1, 8, 50257)
    assert "0-11: 12 x GPT2Block" in str(summary)
    assert str(summary).count("c_fc") == 1
    assert "c_fc" not in summary.table(depth=3)


@pytest.mark.parametrize("listed", [False, True])
def test_a_layer_that_is_applied_ten_times(listed):
    def forward(m, x):
        for _ in range(10):
            x = m.a(x)
        return x

    linear = nn.Linear(8, 8)
    model = nn.Sequential(*[linear] * 10) if listed else Function(forward, a=linear)
    summary = summarize(model, torch.ones(32, 8))
    assert (summary.total_params, summary.activation_bytes) == (72, 10 * 1024)
    assert "called 10 times" in str(summary)


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_attention_beside_a_bare_parameter(weights, training):
    model = Function(
        lambda m, x: m.attention(x, x, x, need_weights=weights)[0] * m.bare.sum(),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        bare=nn.Parameter(torch.ones(2)),
    )
    summary = summarize(model.train(training).requires_grad_(training), torch.ones(1, 4, 8))
    assert (summary.total_params + summary.frozen_params, summary.multiply_adds) == (290, 1280)


def test_an_adapter_alone_has_gradients_and_moments():
    model = Adapted(100, 100, bias=False)
    summary = summarize(model, optimizer=torch.optim.Adam(trainable(model)))
    assert (summary.total_params, summary.frozen_params) == (400, 10_000)
    assert (summary.gradient_bytes, summary.optimizer_bytes) == (1600, 3200)
    assert summarize(model, optimizer=torch.optim.SGD(trainable(model))).optimizer_bytes == 0


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 2 * 6 * 9 * 2 * 9),
        (nn.LSTM(3, 5), (7, 2, 3), 7 * 2 * 4 * 5 * (3 + 5)),
        (nn.GRU(3, 5), (7, 2, 3), 7 * 2 * 3 * 5 * (3 + 5)),
    ],
)
def test_multiply_adds(model, shape, expected):
    assert summarize(model, torch.ones(shape)).multiply_adds == expected


def test_activation_bytes_are_what_eager_pytorch_keeps_and_nothing_changes():
    model, batch = nn.Sequential(blocks(), nn.BatchNorm1d(16)), torch.randn(8, 16)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    summary = summarize(model, batch)
    assert_same(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)

    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), id):
        model(batch)
    own = {tensor.data_ptr() for tensor in model.state_dict().values()}
    assert summary.activation_bytes == sum(t.nbytes for at, t in kept.items() if at not in own)


def test_a_loaded_and_adapted_model_is_counted_as_stored_and_never_read(tmp_path):
    model = add_lora(snugfit.load(save_model(tmp_path)), 2, 4, 0, ["q_proj"])
    (tmp_path / "model.safetensors").write_bytes(b"")
    summary = summarize(model, {"input_ids": torch.zeros(2, 9, dtype=torch.int64)})
    assert summary.total_params == 2 * 2 * 2 * 24
    assert summary.actual_bytes == 2 * summary.frozen_params + 4 * summary.total_params
    assert summary.activation_bytes > 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("gpt2", "must be a torch.nn.Module"),
        (nn.LazyLinear(3), "Run it once first"),
        (nn.Linear(3, 3), "Cannot run the model on the shapes of this batch"),
        (Function(lambda m, x: x if x.sum() > 0 else -x), "depends on a tensor's values"),
    ],
)
def test_what_cannot_be_summarized_is_explained(model, message):
    with pytest.raises(snugfit.SnugfitError, match=message):
        summarize(model, torch.ones(2, 4))
