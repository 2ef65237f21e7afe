import pytest
import torch
from oracle import assert_like_eager
from tiny import Function, noise
from torch import nn
from torch.nn import functional as F

from snugfit.graph.operations import FACTS

aten = torch.ops.aten

IN_PLACE = [n[5:] for n, facts in FACTS.items() if n.startswith("aten.") and facts.in_place]

BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "where": lambda x, y: torch.where(y > 1, x, y),
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y, 1),
    "leaky_relu_backward": lambda x, y: aten.leaky_relu_backward(x, y - 1, 0.1, False),
    "hardtanh_backward": lambda x, y: aten.hardtanh_backward(x, y, 0, 1),
    **{
        f"{n}_backward": getattr(aten, f"{n}_backward") for n in ("gelu", "silu", "sigmoid", "tanh")
    },
    "_softmax_backward_data": lambda x, y: aten._softmax_backward_data(x, y, -1, torch.float32),
    "_log_softmax_backward_data": lambda x, y: aten._log_softmax_backward_data(
        x, -y, -1, torch.float32
    ),
}
UNARY = {
    "rsub": lambda x: 1 - x,
    "pow": lambda x: x**1.5,
    "clamp": lambda x: x.clamp(1, 2),
    "_softmax": lambda x: x.softmax(-1),
    "_safe_softmax": lambda x: aten._safe_softmax(x, -1),
    "_log_softmax": lambda x: x.log_softmax(-1),
}


@pytest.mark.parametrize("kind", sorted(IN_PLACE))
@pytest.mark.parametrize("width", [5, 1037])
def test_each_kernel_on_the_list_may_write_over_either_input(kind, width):
    def forward(m, x):
        if kind in BINARY:
            found = BINARY[kind](x.cumsum(0), m.other) + BINARY[kind](m.other, x.cumsum(1))
        else:
            found = (UNARY.get(kind) or getattr(F, kind, None) or getattr(torch, kind))(x.cumsum(0))
        return found * m.weight

    model = Function(
        forward, weight=nn.Parameter(torch.ones(40, width)), other=torch.rand(40, width) + 0.5
    )
    plan = assert_like_eager(
        model, [x.abs() + 0.1 for x in noise(40, width, count=1)], lambda m, x: m(x).sum()
    )
    uses = [step for step in plan.steps if step.operation.kind == kind]
    assert any(len(set(step.offsets.values())) < len(step.offsets) for step in uses)
