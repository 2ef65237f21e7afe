import copy
import json

import pytest
import torch
import transformers
from tiny import Adapted, Function, blocks, language_model, noise
from tiny_hub import save_model, tiny_decoder
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit import Calibration
from snugfit.quantization import gptq, matmul_observer, pipeline, rounding
from snugfit.quantization.input_moments import InputMoments
from snugfit.quantization.range_search import Lattice, grouped
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import packed_of


def frozen(model):
    return model.requires_grad_(False).eval()


def quantized(model, *arguments, **options):
    clone = copy.deepcopy(model)
    return clone, snugfit.quantize(clone, *arguments, **options)


def numbers(model):
    return torch.cat([parameter.detach().clone().flatten() for parameter in model.parameters()])


def output_error(model, original, batches):
    return sum(float((model(x) - original(x)).square().sum()) for x in batches)


def tokens(*lengths):
    return [{"input_ids": torch.randint(1, 250, (1, length))} for length in lengths]


@pytest.fixture
def moments(monkeypatch):
    """The moments that each tensor was rounded with, by its name and matrix."""
    found, original = {}, rounding.Rounding.round

    def spy(self, matrix, given, feedback):
        found[self.target.name, matrix] = given and given.sums.clone()
        original(self, matrix, given, feedback)

    monkeypatch.setattr(rounding.Rounding, "round", spy)
    return found


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("size", [8, 128, "row", None])
def test_no_weight_moves_by_more_than_half_a_step(bits, symmetric, size):
    model = frozen(nn.Linear(200, 6))
    options = {"symmetric": symmetric, "group_size": size, "calibration": Calibration.MIN_MAX}
    small, report = quantized(model, bits, **options)
    change = small.weight - model.weight
    step = 2 * model.weight.abs().max() / (2**bits - 1 - symmetric)
    assert 0 < change.abs().max() <= step / 2 * 17 / 16
    (tensor,) = report.tensors
    assert tensor.error == pytest.approx(float(change.norm() / model.weight.norm()), rel=1e-4)
    groups = -(-200 // size) if isinstance(size, int) else 1
    assert tensor.bytes_after == 6 * (200 * bits // 8 + groups * (2 - symmetric) + 1)
    assert (report.bytes_before, report.bytes_after) == (4824, tensor.bytes_after + 24)
    assert size or len(small.weight.unique()) <= 2**bits


@pytest.mark.parametrize("method", Calibration)
@pytest.mark.parametrize("size", [8, None])
def test_zeros_stay_zeros_and_a_silent_channel_is_no_trouble(method, size):
    model, data = frozen(nn.Linear(32, 4)), noise(50, 32)
    model.weight[:, 8:16] = model.weight[2] = 0
    for batch in data:
        batch[:, 3] = 0
    snugfit.quantize(model, 4, calibration=method, group_size=size, data=data)
    assert model.weight.isfinite().all()
    assert not size or not (model.weight[:, 8:16].any() or model.weight[2].any())


def test_feedback_rounds_as_the_papers_algorithm_does():
    weight, inputs = torch.randn(5, 150), torch.randn(400, 150) @ torch.randn(150, 150)
    lattice, sums = Lattice(3, False, compact=True), inputs.T @ inputs
    grid = lattice.covering(*grouped(weight, 150).aminmax(dim=2, keepdim=True))
    feedback = gptq.feedback_for(sums, 400)
    found = gptq.round_with_feedback(weight, 150, grid, lattice, feedback)

    order, damped = sums.diag().argsort(descending=True), sums.double() / sums.diag().mean()
    damped.diagonal().mul_(1 + gptq._SHRINKAGE * 150 / 400).add_(gptq._DAMPING)
    inverse = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)
    left = weight.double()[:, order]
    for place, column in enumerate(order):
        code = lattice.codes(left[:, place, None, None].float(), grid)
        assert torch.equal(code.flatten(), found[:, column])
        error = left[:, place] - ((code - grid.zeros) * grid.scales).flatten()
        left -= (error / inverse[place, place]).outer(inverse[place])


@pytest.mark.parametrize("method", [Calibration.ACTIVATION_AWARE, Calibration.GPTQ])
@pytest.mark.parametrize("make", [nn.Linear, transformers.Conv1D])
def test_each_calibration_set_gets_what_suits_it(method, make):
    model, results = frozen(make(64, 64)), []
    for loud in (slice(0, None, 8), slice(3, None, 8)):
        data = noise(200, 64)
        for batch in data:
            batch[:, loud] *= 20
        small, report = quantized(model, 3, calibration=method, data=data)
        plain, _ = quantized(model, 3, calibration=Calibration.MSE)
        assert output_error(small, model, data) < 0.7 * output_error(plain, model, data)
        whole = sum(float((model(x) - model.bias).square().sum()) for x in data)
        measured = (output_error(small, model, data) / whole) ** 0.5
        assert report.tensors[0].output_error == pytest.approx(measured, rel=0.05)
        results.append(numbers(small))
    assert not torch.equal(*results)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(6, 5, 3, stride=2, padding=1), (4, 6, 30)),
        (nn.Conv2d(6, 5, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1)), (4, 6, 9, 8)),
        (nn.Conv3d(3, 5, 2, padding=1, padding_mode="reflect"), (2, 3, 4, 4, 4)),
    ],
)
def test_a_convolutions_moments_are_those_of_its_patches(moments, layer, shape):
    model, batch = frozen(layer), torch.randn(shape)
    _, report = quantized(model, data=[batch])
    rows, outputs = model.weight.flatten(1), model(batch).movedim(1, -1) - model.bias
    expected = outputs.flatten(0, -2).T @ outputs.flatten(0, -2)
    assert torch.allclose(rows @ moments["weight", 0] @ rows.T, expected, atol=1e-2)
    assert report.tensors[0].calibration == "GPTQ"


def test_every_parameter_shrinks_or_has_its_reason():
    model = Function(
        lambda m, x: m.attention(*[m.used(x) @ m.bare] * 3)[0],
        used=nn.Linear(32, 32),
        bare=nn.Parameter(torch.randn(32, 48)),
        attention=nn.MultiheadAttention(48, 2),
        uncalled=nn.Linear(32, 32),
        experts=nn.Parameter(torch.randn(3, 16, 24)),
        depthwise=nn.Conv2d(8, 8, 3, groups=8),
        grouped=nn.Conv2d(8, 8, 3, groups=2),
        recurrent=nn.LSTM(32, 32),
        token=nn.Parameter(torch.randn(1, 1, 48)),
        narrow=nn.Linear(1, 9),
        asked=nn.Linear(32, 32),
        trained=nn.Linear(32, 32),
    )
    frozen(model).trained.requires_grad_()
    report = snugfit.quantize(model, data=noise(40, 32), skip=["asked"])
    methods = {tensor.name: tensor.calibration for tensor in report.tensors}
    assert methods == {
        **dict.fromkeys(["used.weight", "bare"], "GPTQ"),
        **dict.fromkeys(["attention.in_proj_weight", "attention.out_proj.weight"], "GPTQ"),
        **dict.fromkeys(["uncalled.weight", "experts", "grouped.weight"], "MSE"),
    }
    assert {*methods, *report.skipped} == dict(model.named_parameters()).keys()
    assert all(tensor.bytes_after < tensor.bytes_before / 4 for tensor in report.tensors)
    reasons = {"depthwise": "depthwise", "narrow": "smaller", "asked": "asked", "trained": "train"}
    assert all(word in report.skipped[f"{name}.weight"] for name, word in reasons.items())
    assert "never called on the data" in str(report).partition("uncalled.weight")[2]
    assert json.loads(json.dumps(report.to_dict()))["skipped"] == report.skipped


def test_a_tied_embedding_is_stored_once_and_keeps_its_identity():
    model = frozen(language_model())
    table = model[0].weight
    report = snugfit.quantize(model, 3, data=[torch.randint(200, (4, 30))])
    assert model[0].weight is model[2].weight is table
    assert [(t.name, t.bits, t.calibration) for t in report.tensors[:2]] == [
        *(("0.weight", 6, "GPTQ"), ("1.0.up.weight", 3, "GPTQ"))
    ]
    assert len(report.tensors) == 7
    assert torch.equal(model[0](torch.arange(200)), table.clone())


def test_rows_of_576_in_groups_of_128():
    model = frozen(tiny_decoder(hidden_size=576, num_hidden_layers=1, head_dim=288))
    report = snugfit.quantize(model, 4, group_size=128, embedding_bits=4)
    assert len(report.tensors) == 8
    assert report.tensors[0].bytes_after == 257 * (288 + 2 * 5 + 1)
    assert max(tensor.error for tensor in report.tensors) < 0.11


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "t5"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_changes_no_statistic(moments, kind, side):
    if kind == "t5":
        config = transformers.T5Config(vocab_size=257, d_model=16, d_kv=8, d_ff=32, num_layers=2)
        config.decoder_start_token_id = 0
        model = frozen(transformers.T5ForConditionalGeneration(config))
    else:
        model = frozen(tiny_decoder(kind))
    sentences = tokens(7, 21)

    def padded(rows, filler, side=side):
        margins = [(0, 32 - r.shape[1])[:: -1 if side == "left" else 1] for r in rows]
        return torch.cat([F.pad(r, m, value=filler) for r, m in zip(rows, margins, strict=True)])

    ids = padded([sentence["input_ids"] for sentence in sentences], 0)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if kind == "t5":
        for sentence, answer in zip(sentences, tokens(9, 4), strict=True):
            sentence["labels"] = answer["input_ids"]
        batch["labels"] = padded([sentence["labels"] for sentence in sentences], -100, "right")
    first, report = quantized(model, data=sentences)
    unpadded = dict(moments)
    assert torch.equal(numbers(first), numbers(quantized(model, data=[batch])[0]))
    used = [key for key in unpadded if unpadded[key] is not None]
    assert all(torch.equal(unpadded[key], moments[key]) for key in used)
    assert {t.calibration for t in report.tensors if t.bits == 4} == {"GPTQ"}
    assert report.notes == []


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_each_expert_has_the_moments_of_its_own_tokens(moments, implementation):
    model, data, seen = frozen(tiny_decoder("mixtral")), tokens(60), []
    model.set_experts_implementation(implementation)
    experts = model.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, given: seen.extend(given)):
        model(**data[0])
    report = snugfit.quantize(model, data=data)
    for expert in seen[1].unique().tolist():
        inputs = seen[0][(seen[1] == expert).any(1)]
        found = moments["model.layers.1.mlp.experts.gate_up_proj", expert]
        assert torch.allclose(found, inputs.T @ inputs, atol=1e-3)
    assert "chooses the experts" in report.skipped["model.layers.0.mlp.gate.weight"]


def chained(model, x):
    for layer in model.layers:
        x = layer(x).relu_()
    return model.head(x)


def with_skips(model, x):
    outputs = [x]
    for layer in model.layers:
        outputs.append(layer(sum(outputs)))
    return model.head(sum(outputs))


def repeated(model, x):
    return model.head(model.layers[0](model.layers[2](model.layers[1](model.layers[0](x)))))


@pytest.mark.parametrize("forward", [chained, with_skips, repeated])
@pytest.mark.parametrize("budget", [None, "min"])
def test_moments_are_the_original_models_however_its_blocks_are_joined(moments, forward, budget):
    model = frozen(Function(forward, layers=blocks(4), head=nn.Linear(16, 16)))
    data, expected, calls = noise(30, 16, count=3), {}, []
    linears = {m: f"{name}.weight" for name, m in model.named_modules() if type(m) is nn.Linear}

    def add(module, given):
        expected[linears[module]] = expected.get(linears[module], 0) + given[0].T @ given[0]

    hooks = [module.register_forward_pre_hook(add) for module in linears]
    for batch in data:
        model(batch)
    for hook in hooks:
        hook.remove()
    model.layers[0].up.register_forward_pre_hook(lambda *_: calls.append(0))
    report = snugfit.quantize(model, data=data, budget=budget)
    assert all(torch.allclose(moments[name, 0], sums, atol=1e-3) for name, sums in expected.items())
    if forward is chained:
        # The probe, then its example and each real one in a pass for each of the two layers.
        assert len(calls) == (1 + 2 * (1 + 3) + 1 if budget else 1 + 2 + 3)
    assert any("ran from its start" in note for note in report.notes) == (forward is with_skips)


def test_the_budget_changes_no_bit_and_results_then_wait_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(matmul_observer, "LARGEST_WHOLE_BYTES", 5000)
    monkeypatch.setattr(matmul_observer, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(rounding, "_NUMBERS_IN_A_BLOCK", 100)
    monkeypatch.setattr(rounding, "_FEWEST_ROWS", 50)
    folder, data = save_model(tmp_path, tiny_decoder("gpt2")), tokens(*[40] * 8)
    ample, tight = snugfit.load(folder), snugfit.load(folder)
    report, other = (
        snugfit.quantize(ample, data=data),
        snugfit.quantize(tight, data=data, budget="min"),
    )
    assert torch.equal(numbers(ample), numbers(tight))
    assert isinstance(packed_of(tight.lm_head.weight).records, FileBytes)
    ids = data[-1]["input_ids"]
    losses = [float(m(ids, labels=ids).loss) for m in (snugfit.load(folder), ample)]
    for found in (report, other):
        assert [found.loss_before, found.loss_after] == pytest.approx(losses, rel=1e-5)
    assert "the last 1 of the 8" in report.notes[0]


def test_a_target_size_gives_the_bits_to_what_matters():
    model = Function(
        lambda m, x: m.layers[0](x) + m.layers[1](x) / 8 + m.layers[2](x) / 1000,
        layers=nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(3)),
    )
    data, (alike, report) = noise(200, 64), quantized(frozen(model), 4)
    chosen, fitted = quantized(model, size=report.bytes_after, data=data)
    assert [tensor.bits for tensor in fitted.tensors] == [6, 4, 2]
    assert fitted.bytes_after <= report.bytes_after
    assert output_error(chosen, model, data) < output_error(alike, model, data) / 5
    first, second, _ = (tensor.sensitivity for tensor in fitted.tensors)
    assert first / second == pytest.approx(64, rel=0.3)


def test_a_target_size_of_a_language_model_is_met_closely():
    report = snugfit.quantize(frozen(tiny_decoder()), size="9KiB", data=tokens(50, 50))
    assert 8.7 * 1024 < report.bytes_after <= 9 * 1024
    assert all(tensor.sensitivity > 0 for tensor in report.tensors)


def test_modes_buffers_and_random_state_are_left_alone():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 16))
    data, state = noise(9, 16), torch.get_rng_state()
    snugfit.quantize(model.requires_grad_(False), data=data)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert not model[1].num_batches_tracked
    assert torch.equal(torch.get_rng_state(), state)


def poisoned(model):
    model[1].up.weight[3, 2] = torch.inf


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (poisoned, {}, r"1\.up\.weight holds inf"),
        (snugfit.quantize, {}, "already quantized"),
        (nn.Module.requires_grad_, {}, "no frozen weight"),
        (None, {"bits": 5}, "2, 3, 4, 6 or 8"),
        (None, {"data": []}, "data is empty"),
        (None, {"data": torch.ones(2, 16)}, r"pass \[batch\]"),
        (None, {"data": ["text"]}, "holds no tensor"),
        (None, {"data": [torch.ones(2, 16), torch.ones(2, 7)]}, r"fails on .*\(2, 7\)"),
        (None, {"data": [torch.full((2, 16), torch.nan)]}, r"inputs of 0\.up\.weight are not fin"),
        (None, {"calibration": Calibration.GPTQ}, "GPTQ calibration needs data"),
        (None, {"size": "4KiB"}, "target size needs data"),
        (None, {"size": 100, "data": [torch.ones(2, 16)]}, "cannot be made as small"),
        (None, {"skip": ["missing"]}, "no layer called 'missing'"),
        (None, {"skip": ["up", "down"]}, "None of the frozen weights"),
        (None, {"budget": "10MiB"}, r"needs at least \d+ MiB"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, options, message):
    model = frozen(blocks(2))
    (change or id)(model)
    before, forms = numbers(model), list(map(type, model.parameters()))
    with pytest.raises(snugfit.SnugfitError, match=message):
        snugfit.quantize(model, **options)
    assert torch.equal(numbers(model), before)
    assert list(map(type, model.parameters())) == forms


def test_a_failure_at_the_very_end_changes_nothing():
    model = frozen(blocks(2))
    before, view = numbers(model), model[1].down.weight[:2]
    with pytest.raises(snugfit.SnugfitError, match=r"1\.down\.weight .* a view of it"):
        snugfit.quantize(model)
    assert torch.equal(numbers(model), before)
    assert not any(map(packed_of, model.parameters()))
    assert view.shape == (2, 64)


def test_an_overrun_is_reported(monkeypatch):
    marks = iter([0, 2**41])
    monkeypatch.setattr(pipeline.system, "high_water_bytes", lambda: next(marks))
    assert "over the budget" in snugfit.quantize(Adapted(16, 16), budget=2**40).notes[0]


def test_moments_in_bands_are_the_whole_product():
    inputs, moments = torch.randn(20, 500), InputMoments(500, is_full=True)
    moments.add(inputs)
    moments.complete()
    assert torch.allclose(moments.sums, inputs.T @ inputs, atol=1e-4)
