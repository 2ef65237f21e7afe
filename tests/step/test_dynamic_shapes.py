import copy
from dataclasses import replace

import pytest
import torch
from oracle import SMALLEST, adamw, assert_like_eager, assert_same, squared
from tiny import Function, blocks
from tiny_hub import tiny_decoder
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.compiler import step_compiler
from snugfit.compiler.budget import Fitter
from snugfit.eager import fallback
from snugfit.planner.passes import paging

LENGTHS = (9, 9, 12, 14, 5, 16, 2, 30, 13, 9, 1, 21)


@pytest.fixture
def traces(monkeypatch):
    """For each trace that is made, whether its sizes vary."""
    made, trace = [], fallback.trace

    def counted(*args, **kwargs):
        made.append(kwargs["varying"] is not None)
        return trace(*args, **kwargs)

    monkeypatch.setattr(fallback, "trace", counted)
    return made


def texts(lengths, rows=2):
    return [
        {"input_ids": (ids := torch.randint(1, 257, (rows, n))), "labels": ids} for n in lengths
    ]


def sequences(lengths=LENGTHS):
    return [torch.randn(3, n, 16) for n in lengths]


def linear(function):
    return Function(function, a=nn.Linear(16, 16))


@pytest.mark.parametrize("exact", [True, False])
def test_a_decoder_takes_any_length_with_one_more_trace(exact, traces):
    model, batches = tiny_decoder(attention_dropout=0.1), texts(n for n in LENGTHS if n > 1)
    plan = assert_like_eager(model, batches, None, exact=exact, budget="min", config=None)
    assert traces == [False, True]
    assert "The plan is for shapes up to (2, " in str(plan)
    assert plan.counts["recompute"]
    assert bool(plan.counts["tile"]) != exact


@pytest.mark.parametrize("lever", [None, "pool", "reuse", "in_place", "page"])
def test_updates_are_eagers_with_any_lever_off(lever, traces):
    config = replace(SMALLEST, **{lever: False}) if lever else SMALLEST
    assert_like_eager(blocks(3), sequences(), optimizer=adamw, clip_norm=0.1, config=config)
    assert traces == [False, True, False]


def test_a_short_last_batch_is_traced_alone(traces):
    assert_like_eager(blocks(1), [torch.randn(rows, 5, 16) for rows in (4, 3, 4, 3)])
    assert traces == [False, False]


def test_a_few_plans_serve_many_lengths(monkeypatch):
    made, compile_step = [], step_compiler.compile_step
    monkeypatch.setattr(
        step_compiler, "compile_step", lambda r, c: made.append(r.sizes) or compile_step(r, c)
    )
    assert_like_eager(blocks(1), sequences([3, 4, *range(33, 130), 17, 20]), config=None)
    assert made == [{}, {"size0": 4}, {"size0": 64}, {"size0": 128}, {"size0": 256}]


def sliced_head(m, x):
    logits = m.head(m.a(x) + m.places[: x.shape[1]])[:, :-1]
    return F.cross_entropy(
        logits.reshape(-1, 40), x[:, 1:].argmax(-1).flatten() - 1, ignore_index=-1
    )


def test_a_tiled_head_that_streams_its_weights_follows_the_length(monkeypatch, traces):
    monkeypatch.setattr(paging, "LARGEST_WHOLE_BYTES", 1000)
    monkeypatch.setattr(paging, "BLOCK_BYTES", 1000)
    places = nn.Parameter(torch.randn(30, 16))
    model = Function(sliced_head, a=nn.Linear(16, 16), head=nn.Linear(16, 40), places=places)
    batches = sequences([9, 12, 30, 29, 7, 4, 18])
    plan = assert_like_eager(model, batches, lambda m, x: m(x), exact=False, budget="min")
    assert traces == [False, True]
    assert "rows at a time" in str(plan)
    assert "a block at a time" in str(plan)


def changed_in_place(m, x):
    y = m.a(x)
    z = y.clone()
    z[:, 1:] += y[:, :-1]
    return z * y.sin().cumsum(1) / x.shape[1]


SHARING = {
    "a branch on the length": lambda m, x: m.a(x) * (2 if x.shape[1] < 10 else 3),
    "padding to a multiple": lambda m, x: m.a(F.pad(x, (0, 0, 0, -x.shape[1] % 4))).tanh(),
    "a window": lambda m, x: m.a(x[:, -8:]).exp() + x[:, :1],
    "halves": lambda m, x: m.a(x[:, : x.shape[1] // 2]).sum(1) * m.a(x[:, ::2]).exp().sum(1),
    "a length as wide as the model": lambda m, x: (m.a(x) @ x.mT).softmax(-1) @ m.a(x).exp(),
    "changes in place": changed_in_place,
    "a branch on values": lambda m, x: m.a(x) if x[0, 0, 0] > 0 else m.a(x).tanh(),
    "a convolution": lambda m, x: F.conv1d(x.mT, m.a.weight[..., None].repeat(1, 1, 3), padding=1),
}


@pytest.mark.parametrize("name", SHARING)
def test_code_that_depends_on_the_length_equals_eager_at_each(name, traces):
    lengths = [15, 11, *range(33, 4, -1)]
    plan = assert_like_eager(linear(SHARING[name]), sequences(lengths))
    assert "runs smaller ones" in str(plan)
    assert len(traces) < len(lengths) / 2


BATCHES = {
    "slices of one tensor": lambda n: torch.randn(3, 32, 16)[:, :n],
    "transposed": lambda n: torch.randn(n, 3, 16).transpose(0, 1),
    "rows too": lambda n: torch.randn(2 + n % 3, n, 16),
}


@pytest.mark.parametrize("name", BATCHES)
def test_batches_of_other_layouts_share_a_trace(name, traces):
    model, reference = (model := blocks(1)), copy.deepcopy(model)
    step = snugfit.TrainStep(model, loss_fn=squared, exact=True)
    for length in (5, 6, 7, 9, 16, 31, 4, 20):
        torch.manual_seed(length)
        loss = step(batch := BATCHES[name](length))
        torch.manual_seed(length)
        assert loss == squared(reference, BATCHES[name](length).copy_(batch))
    assert traces[:2] == [False, True]
    assert len(traces) <= 4


def test_two_lengths_that_began_as_one_come_apart(traces):
    model = linear(lambda m, pair: m.a(pair[0]) @ pair[1].mT)
    pairs = [(4, 4), (5, 5), (6, 6), (7, 3), (3, 9), (8, 8), (20, 2)]
    assert_like_eager(model, [sequences(pair) for pair in pairs])
    # No plain trace is left to hold the second varying one against, so one is made.
    assert traces == [False, True, True, False]


def in_chunks(m, x):
    starts = range(0, x.shape[1], 8)
    assert isinstance(starts, range)
    return torch.cat([m.a(x[:, start : start + 8]).cumsum(1) for start in starts], 1)


def test_a_loop_over_chunks_is_traced_for_each_number_of_turns(traces):
    lengths = [3, 4, 7, 5, 11, 14, 12, 6, 8, 9, 16, 17]
    assert_like_eager(linear(in_chunks), sequences(lengths[:8]))
    assert traces == [False, True, True, False]
    assert_like_eager(linear(in_chunks), sequences(lengths))
    assert "range" not in globals()


def test_a_size_that_is_read_from_a_tensor_shares_a_trace():
    model = linear(lambda m, x: m.a(x) * int(torch.arange(x.shape[1]).max()))
    assert "runs smaller ones" in str(assert_like_eager(model, sequences(range(2, 11))))


LONE = {
    "takes a size as a fixed number": lambda m, x: sum(m.a(x[:, n]) for n in range(x.shape[1])),
    "is traced differently": lambda m, x: m.a(x) * (2 if type(x.shape[1]) is int else 3),
}


@pytest.mark.parametrize("reason", LONE)
def test_code_that_cannot_share_a_trace_is_right_and_says_why_it_is_slow(reason):
    with pytest.warns(snugfit.SnugfitWarning, match=f"which is slow, because .*{reason}"):
        plan = assert_like_eager(linear(LONE[reason]), sequences(range(2, 11)))
    assert "traced and planned anew" in str(plan)
    assert "eagerly" not in str(plan)


def looked_up(n):
    try:
        return {7: True}.get(n)
    except TypeError:
        return False


PICKS_OUT_SEVEN = {
    "text": lambda n: str(n) == "7",
    "formatted": lambda n: f"{n}" == "7",
    "shape as text": lambda n: "[7]" in repr(torch.Size([n])),
    "fraction as text": lambda n: str(n / 2) == "3.5",
    "key": looked_up,
    "type": lambda n: isinstance(n, int) and n == 7,
}


@pytest.mark.parametrize("way", PICKS_OUT_SEVEN)
def test_a_size_that_python_picks_out_takes_its_own_branch(way):
    model = linear(lambda m, x: m.a(x) * (2 if PICKS_OUT_SEVEN[way](x.shape[1]) else 3))
    assert_like_eager(model, sequences([5, 8, 7, 6]))


def test_a_varying_size_is_never_left_in_the_model():
    def forward(m, x):
        m.longest = max(m.longest, x.shape[1])
        return m.a(x)

    model = Function(forward, a=nn.Linear(16, 16), longest=0)
    assert_like_eager(model, sequences([5, 4, 9]))
    assert (type(model.longest), model.longest) == (int, 9)


def test_without_dynamic_each_shape_has_its_own_trace(traces):
    assert_like_eager(blocks(1), sequences([3, 4, 5, 6, 5]), dynamic=False)
    assert traces == [False] * 4


def test_a_bucket_that_does_not_fit_gives_way_to_a_nearer_one(monkeypatch):
    def fit(self, *args):
        if self.planner.graph.values[0].nbytes > 3 * 42 * 16 * 4:
            raise snugfit.BudgetError("Too long.", 1)
        return original(self, *args)

    original = Fitter.fit
    monkeypatch.setattr(Fitter, "fit", fit)
    step = snugfit.TrainStep(blocks(1), loss_fn=squared)
    notes = [step.plan(batch).notes for batch in sequences([3, 4, 33, 41, 39])]
    assert [note[-1].split(", ")[1] for note in notes[2:]] == ["40", "41", "40"]
    with pytest.raises(snugfit.BudgetError):
        step(*sequences([43]))


def test_evaluation_gives_each_result_its_own_shape(traces):
    model = blocks(2).eval()
    step = snugfit.EvalStep(model, fn=lambda m, x: m(x), exact=True)
    for batch in sequences():
        assert torch.equal(step(batch), model(batch))
    assert traces.count(True) == 1


def test_a_resumed_run_shares_plans_as_the_unbroken_one_does(tmp_path):
    def start():
        torch.manual_seed(0)
        model = tiny_decoder()
        optimizer = adamw(model.parameters())
        step = snugfit.TrainStep(model, optimizer, config=SMALLEST)
        return model, step, snugfit.Checkpointer(tmp_path, model, optimizer)

    batches = texts([9, 12, 60, 20, 11, 9, 31])
    whole, step, checkpointer = start()
    for number, batch in enumerate(batches):
        if number == 3:
            checkpointer.save(number)
        step(batch)
    resumed, step, checkpointer = start()
    checkpointer.restore()
    for batch in batches[3:]:
        step(batch)
    assert_same(resumed.state_dict(), whole.state_dict())
