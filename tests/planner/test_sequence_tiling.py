"""A long sequence runs a tile at a time, in less memory and with eager's results."""

import copy

import peft
import pytest
import torch
from oracle import adamw, assert_like_eager, trainable
from tiny_hub import tiny_decoder

import snugfit
from snugfit.data import token_rows
from snugfit.graph.costs import Cost
from snugfit.graph.io_traffic import WEAR_RATE
from snugfit.models import end_to_end
from snugfit.planner.passes import sequence_tiling
from snugfit.planner.pipeline import Planner


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(sequence_tiling, "TILE_BYTES", 1)
    monkeypatch.setattr(sequence_tiling, "FEWEST_POSITIONS", 25)


def adapted(model):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def row_of(*lengths):
    examples = [([7, 8, *torch.randint(257, (n,)).tolist()], [1] * (n + 2)) for n in lengths]
    return token_rows.batch_of(examples, shares_prefix=True)


def by_spans(model, batch):
    return end_to_end.call(model, batch, end_to_end.within_row(64)).loss


@pytest.mark.parametrize("kernels", ["compiled", "without_compiler"])
@pytest.mark.parametrize("prepare", [adapted, torch.nn.Module.train])
def test_rows_of_any_length_match_eager(small_tiles, request, kernels, prepare):
    if kernels != "compiled":
        request.getfixturevalue(kernels)
    model = prepare(tiny_decoder("qwen3", head_dim=16, num_key_value_heads=1))
    rows = [row_of(70, 49), row_of(111), row_of(30, 31, 40), row_of(77)]
    plan = assert_like_eager(model, rows, by_spans, exact=False, budget="min")
    assert plan.graph.sequence_tiles() == 4
    assert "on 4 tiles of the sequence" in str(plan)


def test_bfloat16_is_as_near_to_float32_as_eager_autocast(small_tiles):
    model, row = adapted(tiny_decoder(head_dim=16)), row_of(70, 49)
    wide, narrow = copy.deepcopy(model), copy.deepcopy(model)
    by_spans(wide, row).backward()
    step = snugfit.TrainStep(model, loss_fn=by_spans, budget="min")
    with torch.autocast("cpu"):
        step(row)
        assert step.plan(row).graph.sequence_tiles() == 4
        loss = by_spans(narrow, row)
    loss.backward()
    ours, eagers, wanted = (
        torch.cat([p.grad.flatten() for p in trainable(m)]) for m in (model, narrow, wide)
    )
    assert (ours - wanted).norm() < 1.25 * (eagers - wanted).norm()


def test_dropout_layer_norms_and_updates_match_eager(small_tiles):
    model = tiny_decoder("gpt2", attn_pdrop=0.0).train()
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(257, (2, 1, 101))]
    options = {"optimizer": adamw, "exact": False, "budget": "min", "tolerance": 1e-3}
    assert assert_like_eager(model, batches, None, **options).graph.sequence_tiles() == 4


def test_a_long_row_needs_a_few_times_its_keys_and_values(monkeypatch):
    tokens, sizes = 32_768, {"hidden_size": 512, "intermediate_size": 4096, "head_dim": 128}
    model = tiny_decoder(**sizes, num_attention_heads=4, max_position_embeddings=tokens)
    graph = snugfit.capture(adapted(model), row_of(tokens - 2), by_spans)

    def smallest_bytes():
        planner = Planner(graph, snugfit.MemoryOptimizationConfig())
        return planner.plan("min", {WEAR_RATE: Cost(2e-8)}).arena_bytes

    tiled_bytes, key_and_value_bytes = smallest_bytes(), 2 * 4 * tokens * 2 * 128
    monkeypatch.setattr(sequence_tiling, "FEWEST_POSITIONS", tokens)
    assert tiled_bytes <= 6 * key_and_value_bytes < smallest_bytes() / 3
