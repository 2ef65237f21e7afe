"""Plain PyTorch at its most awkward: every result is eager's, bit for bit, at the least memory."""

import pytest
import torch
from oracle import adamw, assert_like_eager
from tiny import Block, Function, noise
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from snugfit.tracing import op_schemas


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def linear(forward, **members):
    return Function(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), **members)


def slice_assignment(m, x):
    y = m.a(x)
    y[:, :2] = m.b(x)[:, 2:4]
    y[0] *= 2
    return y.tanh()


def read_after_write(m, x):
    y = m.a(x)
    before = y + 1
    view = y.view(-1)
    y.relu_()
    return m.b(before) + view.view_as(y)


def moving_average(m, x):
    y = m.a(x) - m.average
    with torch.no_grad():
        m.average.lerp_(y.mean((0, 1)), 0.1)
    return m.b(y.tanh()) + m.average


def with_out_argument(m, x):
    total = torch.empty(0)
    torch.add(x, 1, out=total)
    return m.a(total)


def constant_changed_in_place(m, x):
    scale = torch.tensor([1.0, 2.0])
    scale += 1
    return m.a(x) * scale.sum() * float(torch.tensor(0.5))


def gradient_penalty(m, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)
    return slope


def gradient_hook(m, x):
    y = m.a(x)
    y.register_hook(lambda gradient: gradient * 0.5)
    return m.b(y)


def shaped_in_place(m, x):
    y = m.a(x).clone()
    y.transpose_(0, 1).unsqueeze_(0)
    return m.b(y)


def flat_parameters():
    model = linear(lambda m, x: m.b(m.a(x).tanh()))
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return model


def images(*layers):
    return Function(lambda m, x: m.net(x.view(4, 2, 4, 6)), net=nn.Sequential(*layers))


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def message_passing(m, x):
    nodes, edges = x.flatten(0, 1), x[..., :2].flatten(0, 1).argsort(0).T
    for layer in (m.a, m.b):
        sent = layer(nodes[edges[0]] - nodes[edges[1]]).relu()
        targets = (edges[1] // 3)[:, None].expand_as(sent)
        nodes = nodes + torch.zeros_like(sent).scatter_reduce(0, targets, sent, "amax")
    return nodes


def unrolled_cell(m, x):
    state = None
    for moment in x.unbind(1):
        state = m.cell(moment if state is None else m.a(state[0]) + moment, state)
    return state[1]


MODELS = {
    "message passing": lambda: linear(message_passing),
    "graph convolution": lambda: linear(
        lambda m, x: m.b(m.near @ m.a(m.near @ x).relu()), near=torch.rand(6, 6).softmax(1)
    ),
    "unrolled cell": lambda: linear(unrolled_cell, cell=nn.LSTMCell(8, 8)),
    "tied autoencoder": lambda: linear(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.T)),
    "slice assignment": lambda: linear(slice_assignment),
    "read after write": lambda: linear(read_after_write),
    "buffer read, changed and read": lambda: linear(moving_average, average=torch.zeros(8)),
    "out argument": lambda: linear(with_out_argument),
    "constant changed in place": lambda: linear(constant_changed_in_place),
    "gradient penalty": lambda: linear(gradient_penalty),
    "hook on an activation": lambda: linear(gradient_hook),
    "reshaped in place": lambda: linear(shaped_in_place),
    "input changed in place": lambda: linear(lambda m, x: m.a(x.mul_(2)) + x),
    "unused parameter": lambda: linear(lambda m, x: m.a(x)),
    "parameters in one storage": flat_parameters,
    "one gradient for two parameters": lambda: Function(
        lambda m, x: x @ (m.p + m.q), p=parameter(8, 8), q=parameter(8, 8)
    ),
    "gradients from one tensor": lambda: Function(
        lambda m, x: x @ torch.cat([m.p, m.q.T], 1), p=parameter(8, 3), q=parameter(5, 8)
    ),
    "broadcast gradient": lambda: Function(lambda m, x: x * m.p.sum(), p=parameter(3, 3)),
    "custom function": lambda: linear(lambda m, x: m.b(Cubed.apply(m.a(x)))),
    "detached branch": lambda: linear(lambda m, x: m.b(m.a(x)) - m.a(x).detach() * m.b.bias.data),
    "noise": lambda: linear(lambda m, x: m.b(m.a(x) * torch.randn_like(x)) + torch.rand(8)),
    "unused noise": lambda: linear(lambda m, x: (torch.rand(5), F.dropout(m.a(x)))[1]),
    "permutation": lambda: linear(lambda m, x: m.a(x)[torch.randperm(4)] * x),
    "random slopes": lambda: linear(lambda m, x: m.b(F.rrelu(m.a(x), training=True))),
    "gumbel": lambda: linear(lambda m, x: m.b(F.gumbel_softmax(m.a(x), hard=True))),
    "sort and top-k": lambda: linear(lambda m, x: m.a(x).sort().values.cumsum(1).topk(3).values),
    "scatter": lambda: linear(
        lambda m, x: x.new_zeros(2, 6, 8).index_add(0, torch.arange(4) % 2, m.a(x))
    ),
    "einsum": lambda: linear(lambda m, x: torch.einsum("bij,bkj->bik", m.a(x), m.b(x))),
    "fourier": lambda: linear(lambda m, x: (torch.fft.fft(m.a(x)) * torch.fft.fft(m.b(x))).real),
    "solve": lambda: linear(lambda m, x: torch.linalg.solve(m.a.weight + 3 * torch.eye(8), x[0].T)),
    "mixed types": lambda: linear(lambda m, x: m.b((m.a(x).double() * (x > 0)).half().float())),
    "masked rows": lambda: linear(
        lambda m, x: F.scaled_dot_product_attention(
            m.a(x), m.b(x), x, torch.ones(6, 6).tril(-1).bool(), dropout_p=0.2
        )
    ),
    "reentrant checkpoint": lambda: linear(
        lambda m, x: checkpoint(m.block, m.a(x), use_reentrant=True), block=Block(8)
    ),
    "checkpoint": lambda: linear(
        lambda m, x: checkpoint(m.block, m.a(x), use_reentrant=False), block=Block(8)
    ),
    "lstm": lambda: Function(lambda m, x: m.net(x)[0], net=nn.LSTM(8, 5, 2, bidirectional=True)),
    "wide lstm": lambda: Function(lambda m, x: m.net(x[:, :1])[0], net=nn.LSTM(8, 32)),
    "losses that resize their result": lambda: linear(
        lambda m, x: sum(
            loss(m.a(x[0, 0]).sigmoid(), x[1, 0].sigmoid())
            for loss in (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy)
        )
    ),
    "gru": lambda: Function(lambda m, x: m.net(x)[0], net=nn.GRU(8, 5, 2, dropout=0.2)),
    "rnn": lambda: Function(lambda m, x: m.net(x)[1], net=nn.RNN(8, 5, batch_first=True)),
    "transformer": lambda: Function(
        lambda m, x: m.net(x, x), net=nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    ),
    "norms of a transposed tensor": lambda: linear(
        lambda m, x: m.b(m.n(m.a(x[0]).T.contiguous().T) + m.l(m.a(x[1]).T.contiguous().T)),
        n=nn.BatchNorm1d(8),
        l=nn.LayerNorm(8),
    ),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "batch norm used twice": lambda: linear(
        lambda m, x: m.n(m.b(m.n(m.a(x)))), n=nn.BatchNorm1d(6)
    ),
    "frozen batch norm": lambda: images(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4).eval(), nn.ReLU(True)
    ),
    "instance norm": lambda: images(
        nn.Conv2d(2, 4, 1), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    ),
    "group norm and pools": lambda: images(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d((1, 2)),
    ),
    "upsampling": lambda: images(
        nn.ConvTranspose2d(2, 4, 3, groups=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.PReLU(),
        nn.Dropout2d(),
    ),
    "channels last": lambda: images(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.AvgPool2d(2),
    ).to(memory_format=torch.channels_last),
    "embedding with padding": lambda: Function(
        lambda m, x: m.e((x.abs() * 3).long().clamp(max=5)) + 1, e=nn.Embedding(6, 4, padding_idx=0)
    ),
    "embedding with a largest norm": lambda: Function(
        lambda m, x: m.e((x.abs() * 3).long().clamp(max=5)), e=nn.Embedding(6, 4, max_norm=1.0)
    ),
    "embedding bag": lambda: Function(
        lambda m, x: m.e((x[0].abs() * 3).long().clamp(max=5)), e=nn.EmbeddingBag(6, 4)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_eagers(name):
    assert_like_eager(MODELS[name](), noise(4, 6, 8))


@pytest.mark.parametrize("name", MODELS)
def test_clipped_updates_are_eagers(name):
    assert_like_eager(MODELS[name](), noise(4, 6, 8, count=3), optimizer=adamw, clip_norm=0.01)


@pytest.mark.parametrize("in_the_table", [True, False])
def test_a_layout_that_pytorch_predicts_wrongly_is_corrected_or_reported(monkeypatch, in_the_table):
    if not in_the_table:
        monkeypatch.setattr(op_schemas, "_LAID_OUT_LIKE", {})
    model = images(nn.Conv2d(2, 4, 1), nn.ReflectionPad2d(1), nn.ZeroPad2d(1), nn.Conv2d(4, 2, 3))
    model.to(memory_format=torch.channels_last)
    plan = assert_like_eager(model, noise(4, 6, 8), tolerance=0 if in_the_table else 1e-6)
    assert ("only to rounding" not in str(plan)) == in_the_table
