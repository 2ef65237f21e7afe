import copy
import pickle

import pytest
import safetensors.torch
import torch
from oracle import SMALLEST, adamw, assert_like_eager, assert_same, gradients
from stored import store
from tiny import Adapted, Function, next_word_loss, noise, word_batches
from torch import nn

import snugfit
from snugfit.graph import operations as ops
from snugfit.weights.stored_weight import StoredWeight, Weight, replace_contents


def adapted_model():
    """Its frozen weights are exactly representable in bfloat16."""
    middle = [layer for _ in range(4) for layer in (Adapted(64, 64), nn.Tanh())]
    model = nn.Sequential(
        nn.Embedding(200, 64).requires_grad_(False), *middle, nn.Linear(64, 200, False)
    )
    model[-1].weight = model[0].weight
    return model.bfloat16().float()


def frozen(model):
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


def in_memory(model, _folder):
    for parameter in frozen(model):
        replace_contents(parameter, StoredWeight(Weight(parameter.bfloat16(), torch.float32)))


PLACES = {
    "in memory, widened": in_memory,
    "in a file, widened": lambda model, folder: store(frozen(model), folder, torch.bfloat16),
    "in a file, as it is": lambda model, folder: store(frozen(model), folder),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("planned", [False, True])
def test_a_stored_weight_computes_the_same_bits_eagerly_and_in_a_graph(tmp_path, place, planned):
    model, (batch,) = adapted_model(), word_batches(1)
    reference, before = copy.deepcopy(model), list(model.parameters())
    PLACES[place](model, tmp_path)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert model[0].weight is model[-1].weight
    assert isinstance(model[0].weight, nn.Parameter)

    if planned:
        step = snugfit.TrainStep(model, loss_fn=next_word_loss, exact=True, config=SMALLEST)
        loss, plan = step(batch), step.plan(batch)
        assert {ops.READ, ops.READ_ROWS} <= {s.operation.name for s in plan.steps}
        assert ("of frozen weights" in str(plan)) == ("file" in place)
    else:
        loss = next_word_loss(model, batch)
        loss.backward()
    expected = next_word_loss(reference, batch)
    expected.backward()
    assert loss == expected
    assert_same(gradients(model), gradients(reference))


def test_under_autocast_a_bfloat16_weight_is_used_as_stored(tmp_path):
    model, (batch,) = adapted_model(), word_batches(1)
    reference = copy.deepcopy(model)
    store(frozen(model), tmp_path, torch.bfloat16)
    step = snugfit.TrainStep(model, loss_fn=next_word_loss, exact=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss, plan, expected = step(batch), step.plan(batch), next_word_loss(reference, batch)
    expected.backward()
    assert loss == expected
    assert_same(gradients(model), gradients(reference))
    assert {op.output.dtype for op in plan.graph.operations if op.name == ops.READ} == {"bfloat16"}


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_stored_weight_can_be_trained_and_its_file_is_never_written(tmp_path, budget):
    model = adapted_model().requires_grad_()
    reference, before = copy.deepcopy(model), list(model.parameters())
    path = store(model.parameters(), tmp_path, torch.bfloat16)
    contents, earlier = path.read_bytes(), model.state_dict()
    assert_like_eager(
        model, word_batches(), next_word_loss, optimizer=adamw, budget=budget, reference=reference
    )
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert path.read_bytes() == contents
    assert_same(earlier, reference.state_dict())


def test_slices_and_transposes_of_a_stored_weight_are_read_rightly(tmp_path):
    def forward(m, x):
        return m.a(x) @ m.w[3:11, 1:].T.T + m.w[17, 1:] + m.w.flatten()[5:44:3].sum()

    model = Function(forward, a=nn.Linear(4, 8), w=nn.Parameter(torch.randn(20, 7), False))
    reference = copy.deepcopy(model)
    store([model.w], tmp_path)
    assert_like_eager(model, noise(3, 4), reference=reference)


@pytest.fixture
def weight(tmp_path):
    parameter = nn.Parameter(torch.arange(6.0).view(2, 3), requires_grad=False)
    store([parameter], tmp_path, torch.bfloat16)
    return parameter


def test_views_stay_lazy_and_a_write_changes_a_copy_in_memory(weight, tmp_path):
    contents, view, clone = (tmp_path / "weights").read_bytes(), weight.T[1:], copy.deepcopy(weight)
    assert isinstance(view, StoredWeight)
    assert view.tolist() == [[1, 4], [2, 5]]
    view.zero_()
    assert weight.tolist() == [[0, 0, 0], [3, 0, 0]]
    assert clone.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (tmp_path / "weights").read_bytes() == contents


def test_a_stored_weight_can_be_converted_compared_replaced_and_pickled(weight):
    assert isinstance(weight.double(), StoredWeight)
    assert torch.equal(weight, copy.deepcopy(weight))
    assert pickle.loads(pickle.dumps(weight)).tolist() == weight.double().tolist()
    before, weight.data = weight.data, torch.ones(2, 3)
    assert weight.sum() == 6
    weight.data = before
    assert weight.sum() == 15
    weight.data = torch.ones(4)
    assert (type(weight), weight.sum()) == (nn.Parameter, 4)


def test_code_that_wants_a_stored_weights_memory_gets_a_copy(weight):
    saved = safetensors.torch.load(safetensors.torch.save({"w": weight.detach()}))
    assert saved["w"].tolist() == weight.tolist()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    assert not weight.weight.is_decoded
    assert weight.share_memory_().is_shared()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_conversion_keeps_hooks(weight, dtype):
    model = nn.ParameterList([weight.requires_grad_()])
    weight.register_hook(lambda gradient: gradient * 3)
    model.to(dtype)[0].sum().backward()
    assert model[0].grad.sum() == 18


def test_a_step_follows_a_stored_weight_that_is_overwritten(tmp_path):
    model, (batch,) = adapted_model(), word_batches(1)
    store(frozen(model), tmp_path)
    step = snugfit.TrainStep(model, loss_fn=next_word_loss, exact=True)
    before = step(batch)
    model.load_state_dict(adapted_model().state_dict())
    assert before != step(batch) == next_word_loss(model, batch)


def test_loading_a_weights_own_numbers_leaves_it_in_its_file(tmp_path):
    model = adapted_model()
    saved = copy.deepcopy(model.state_dict())
    store(frozen(model), tmp_path, torch.bfloat16)
    saved["0.weight"][-1, -1] += 1
    model.load_state_dict(saved)
    assert [p is model[0].weight for p in frozen(model) if p.weight.is_decoded] == [True]
    assert_same(model.state_dict(), saved)


@pytest.mark.parametrize(("nbytes", "message"), [(7, "was cut short"), (999, "changed while")])
def test_a_file_that_changes_is_named(weight, tmp_path, nbytes, message):
    (tmp_path / "weights").write_bytes(bytes(nbytes))
    with pytest.raises(snugfit.StorageError, match=f"weights {message}"):
        weight.sum()
