"""Examples that lie end to end give the gradient of a padded batch."""

import copy

import emulation
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_like_eager, assert_same, gradients
from runs import prepare, run, settings_in
from tiny_hub import save_model, sums, tiny_decoder, write_rows
from torch.nn.utils.rnn import pad_sequence

import snugfit
from snugfit.data import token_rows
from snugfit.models import end_to_end
from snugfit.tasks import end_to_end_check, generation

TEXT = [5, 9, 200, 31, 7]
WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
APART = {
    "llama": {"num_key_value_heads": 1},
    "mistral": {"sliding_window": 7},
    "qwen3": WINDOWED | {"use_sliding_window": True},
    "gemma3_text": WINDOWED,
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gpt_neox": {},
    "llama4_text": {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "pad_token_id": 0},
    "phi3": {"pad_token_id": 0},
    "granitemoe": {"num_local_experts": 4},
}


def examples(lengths=(20, 13, 41), shared=10):
    prefix = torch.randint(1, 257, (shared,)).tolist()
    texts = [[*prefix, *torch.randint(1, 257, (n - shared,)).tolist()] for n in lengths]
    return [(ids, [0] * (shared + 1) + [1] * (len(ids) - shared - 1)) for ids in texts]


def padded_loss(model, rows):
    ids = [torch.tensor(ids) for ids, _ in rows]
    labels = [torch.tensor(ids).where(torch.tensor(marks) > 0, -100) for ids, marks in rows]
    return model(pad_sequence(ids, True), labels=pad_sequence(labels, True, -100)).loss


def row_loss(model, batch):
    return end_to_end.call(model, batch, end_to_end.within_row(20)).loss


def assert_like_padded(model):
    reference, step = copy.deepcopy(model), snugfit.TrainStep(model, loss_fn=row_loss)
    for shares_prefix, lengths in [(True, ()), (False, (80,))]:
        batch = token_rows.batch_of(rows := examples(), shares_prefix, lengths)
        assert batch["input_ids"].shape == (1, 54 if shares_prefix else 80)
        (wanted := padded_loss(reference, rows)).backward()
        assert_same({"loss": step(batch)}, {"loss": wanted}, 1e-5)
        assert_same(gradients(model), gradients(reference), 1e-4)
    assert "span_attention_backward" in {s.operation.kind for s in step.plan(batch).steps}


@pytest.mark.parametrize("kind", APART)
def test_a_row_gives_the_gradient_of_a_padded_batch(kind):
    model = tiny_decoder(kind, initializer_range=0.2, **APART[kind])
    assert end_to_end_check.obstacle(model, TEXT) is None
    assert_like_padded(model)


@pytest.mark.parametrize("kernels", [None, "avx512"])
def test_that_holds_with_any_kernels(kernels, monkeypatch):
    emulation.use(kernels, monkeypatch)
    assert_like_padded(tiny_decoder("mistral", initializer_range=0.2, sliding_window=7))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mamba", {}, "would mix them"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "would mix them"),
        ("gemma2", {}, "softcap"),
        ("gpt2", {}, "dropout"),
        ("mixtral", {"output_router_logits": True}, "router's loss"),
        ("opt", {"layerdrop": 0.1, "ffn_dim": 32, "word_embed_proj_dim": 24}, "drops layers"),
    ],
)
def test_a_model_that_cannot_says_why(kind, changes, reason):
    assert reason in end_to_end_check.obstacle(tiny_decoder(kind, **changes))


def test_mixing_outside_attention_is_found_by_trying():
    model = tiny_decoder(num_hidden_layers=4)
    model.model.layers[1].mlp.register_forward_hook(lambda _, given, out: out + given[0].cumsum(1))
    layers = list(model.model.layers)
    assert end_to_end_check.obstacle(model, TEXT) == "its layers would mix them"
    assert list(model.model.layers) == layers


def test_attention_with_sinks_is_named():
    model = tiny_decoder("gpt_oss", num_local_experts=2, num_experts_per_tok=1)
    assert end_to_end_check.obstacle(model, TEXT) == "its attention has a sink"


@pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")
def test_a_model_that_turns_out_to_run_eagerly_still_follows_each_batch():
    model = tiny_decoder("opt", layerdrop=0.3, dropout=0.0, ffn_dim=32, word_embed_proj_dim=24)
    orders = [(20, 13, 41), (41, 13, 20), (13, 41, 20)] * 3
    batches = [token_rows.batch_of(examples(lengths), shares_prefix=True) for lengths in orders]
    assert_like_eager(
        model, batches, generation.EndToEnd(True, 0, 20).loss, exact=False, config=None
    )


def test_the_command_says_when_it_pads(tmp_path):
    model = str(save_model(tmp_path / "capped", tiny_decoder("gemma2")))
    _, said = run(settings_in(tmp_path)(model=model, steps=1))
    assert "are padded, and not laid end to end, since its attention has a softcap" in said


def test_a_learned_token_is_never_shared():
    rows = [([1, 2, 3, 4, n], [0, 0, 0, 1, 1]) for n in (5, 6)]
    assert token_rows.shared_count(rows) == 2
    assert (token_rows.batch_of(rows, shares_prefix=True)["labels"] > 0).sum() == 4


@given(st.lists(st.integers(2, 30), min_size=1, max_size=12), st.integers(30, 100))
def test_rows_hold_each_example_once_and_fit(lengths, most):
    given = [([number] * length, [1] * length) for number, length in enumerate(lengths)]
    rows = token_rows.in_rows(given, most)
    assert sorted(example for row in rows for example in row) == given
    assert all(sum(len(ids) for ids, _ in row) <= most for row in rows)


def test_one_long_example_does_not_pad_the_others(tmp_path):
    data = write_rows(tmp_path / "odd.jsonl", [*sums(40), {"question": "?", "answer": "!" * 900}])
    model = str(save_model(tmp_path / "long", tiny_decoder(max_position_embeddings=1024)))
    job = prepare(settings_in(tmp_path)(model=model, data=data, batch_size=1), print)
    (batch,) = job.batches_of(job.examples, [[5]], 0)
    assert batch["input_ids"].shape == (1, job.examples.lengths()[5])
