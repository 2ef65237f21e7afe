import copy

import pytest
import torch
from oracle import SMALLEST, assert_same, gradients
from snugfit.weights.decoding import NONE, WIDEN
from tiny import Adapted, next_word_loss, word_batches
from torch import nn

import snugfit
from snugfit.graph import operations as ops
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import StoredWeight, Weight, store, widen_on_use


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
        parameter.data = parameter.data.bfloat16()
        widen_on_use(parameter)


def in_file(dtype, decoding):
    def keep(model, folder):
        with (folder / "weights").open("wb") as file:
            for parameter in frozen(model):
                stored = FileBytes(folder / "weights", file.tell(), dtype, tuple(parameter.shape))
                file.write(parameter.detach().to(dtype).view(torch.uint8).numpy().tobytes())
                store(parameter, Weight((stored,), decoding, stored.shape, torch.float32))

    return keep


PLACES = {
    "in memory, widened": in_memory,
    "in a file, widened": in_file(torch.bfloat16, WIDEN),
    "in a file, as it is": in_file(torch.float32, NONE),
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
        assert any(s.repeat and s.operation.name == ops.DECODE for s in plan.steps)
        assert (plan.counts["page"] > 0) == ("file" in place)
    else:
        loss = next_word_loss(model, batch)
        loss.backward()
    expected = next_word_loss(reference, batch)
    expected.backward()
    assert loss == expected
    assert_same(gradients(model), gradients(reference))


def test_under_autocast_a_bfloat16_weight_is_used_as_stored():
    model, (batch,) = adapted_model(), word_batches(1)
    reference = copy.deepcopy(model)
    in_memory(model, None)
    step = snugfit.TrainStep(model, loss_fn=next_word_loss, exact=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss, plan, expected = step(batch), step.plan(batch), next_word_loss(reference, batch)
    expected.backward()
    assert loss == expected
    assert_same(gradients(model), gradients(reference))
    assert [op.source for op in plan.graph.operations if op.name == ops.DECODE] == ["0"]


def test_views_stay_lazy_and_writes_are_refused():
    parameter = nn.Parameter(torch.arange(6.0).view(2, 3).bfloat16())
    widen_on_use(parameter)
    view = parameter.T[1:]
    assert isinstance(view, StoredWeight)
    assert view.clone().tolist() == [[1, 4], [2, 5]]
    with pytest.raises(snugfit.SnugfitError, match="would change a frozen weight"):
        view.zero_()


def test_a_file_that_was_cut_short_is_named(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(7))
    stored = FileBytes(tmp_path / "weights", 0, torch.float32, (2,))
    with pytest.raises(snugfit.SnugfitError, match="weights ends before"):
        Weight((stored,), NONE, (2,), torch.float32).decoded()
