import json

import pytest
import torch
from stored import store
from tiny import language_model
from torch import nn

from snugfit import ContractError, SnugfitError, TrainableParameterContract

capture = TrainableParameterContract.capture


def three_layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def test_a_tied_tensor_counts_once_and_a_frozen_one_not_at_all():
    model = language_model(words=10, width=4, depth=1)
    model[1].requires_grad_(False)
    contract = capture(model)
    assert (contract.parameters(), contract.numel()) == (2, 50)
    assert contract.names() == {"0.weight", "2.weight", "2.bias"}


def test_it_reads_no_values(tmp_path):
    with torch.device("meta"):
        meta = three_layers()
    filed = three_layers()
    store(filed.parameters(), tmp_path).write_bytes(b"")
    assert capture(meta) == capture(filed) == capture(three_layers())
    capture(meta).validate_for(filed)


def test_the_order_of_tensors_does_not_matter():
    a, b = nn.Linear(2, 3), nn.Linear(3, 2)
    first, second = (
        capture(nn.ModuleDict(m)) for m in ([("a", a), ("b", b)], [("b", b), ("a", a)])
    )
    assert (first, hash(first)) == (second, hash(second))
    assert first != capture(a)


def test_the_error_lists_every_difference():
    contract, model = capture(three_layers()), three_layers()
    model[0].bias.requires_grad_(False)
    model[1].bias = None
    model[2].bias = nn.Parameter(torch.zeros(5, dtype=torch.float64))
    model[2].weight = model[0].weight
    model.gain = nn.Parameter(torch.ones(1))
    with pytest.raises(ContractError) as caught:
        contract.validate_for(model)
    assert sorted(line.strip() for line in str(caught.value).splitlines()[1:-1]) == [
        "extra: gain is trainable, and not in the contract",
        "missing: 0.bias is frozen",
        "missing: 1.bias is not in the model",
        "shape: 2.bias is (5,), and should be (4,)",
        "tying: 0.weight is tied to 2.weight, and should be not tied",
        "tying: 2.weight is tied to 0.weight, and should be not tied",
        "type: 2.bias is float64, and should be float32",
    ]


def test_it_goes_through_json_and_packing_is_part_of_it():
    contract = capture(model := language_model())
    assert TrainableParameterContract.from_json(contract.to_json()) == contract
    record = json.loads(contract.to_json())
    record["tensors"]["2.bias"]["packing"] = "int4"
    with pytest.raises(ContractError, match="should be float32 packed as int4"):
        TrainableParameterContract.from_json(json.dumps(record)).validate_for(model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a contract"),
        ("[]", "not a contract"),
        ('{"format": "snugfit contract", "format_version": 2}', "Upgrade snugfit"),
        (capture(nn.Linear(2, 2)).to_json().replace("[2]", '["2"]'), "not a contract"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(ContractError, match=message):
        TrainableParameterContract.from_json(text)


def test_what_has_no_shapes_is_refused():
    with pytest.raises(SnugfitError, match="weight has no shape yet"):
        capture(nn.LazyLinear(2))
    with pytest.raises(SnugfitError, match="not a dict"):
        capture({})
