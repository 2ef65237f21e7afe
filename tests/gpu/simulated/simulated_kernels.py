"""The kernels that only a GPU has, with the layouts and the devices of their results there."""

import simulator
import torch
from torch.nn import functional as F

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _weights(query, key, bias, probability, is_causal, scale, seed):
    """The softmax, what dropout multiplies it by, and the logarithm of its divisor."""
    scores = query.float() @ _for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    drawn = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
    kept = ((drawn >= probability) / (1 - probability)).to(scores.device)
    return scores.softmax(-1).nan_to_num(), kept, scores.logsumexp(-1)


def _for_each_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _forward(query, key, value, bias, probability, is_causal, scale):
    seed = int(torch.randint(2**31, (), device=query.device)) if probability else 0
    weights, kept, sums = _weights(query, key, bias, probability, is_causal, scale, seed)
    return (weights * kept @ _for_each_head(value, query)).to(query.dtype), sums, seed


def _backward(gradient, query, key, value, bias, probability, is_causal, scale, seed):
    weights, kept, _ = _weights(query, key, bias, probability, is_causal, scale, seed)
    slopes = gradient.float() @ _for_each_head(value, query).mT * kept
    slopes = weights * (slopes - (slopes * weights).sum(-1, keepdim=True))
    slopes *= scale or query.shape[-1] ** -0.5
    shared = (slopes.mT @ query.float(), (weights * kept).mT @ gradient.float())
    shared = (tensor.unflatten(1, (key.shape[1], -1)).sum(2) for tensor in shared)
    return [t.to(query.dtype) for t in (slopes @ _for_each_head(key, query), *shared)]


def _heads_inside(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _efficient(query, key, value, bias, with_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    result, sums, seed = _forward(query, key, value, bias, dropout_p, is_causal, scale)
    sums = F.pad(sums, (0, -sums.shape[-1] % 32))[..., : None if with_sums else 0].contiguous()
    return _heads_inside(result), sums, torch.tensor(seed), torch.tensor(0)


def _efficient_backward(*args, scale=None):
    gradient, query, key, value, bias, _, _, seed, _, probability, _, *is_causal = args
    assert seed.is_cpu or not probability, "the host reads the seed through its pointer"
    options = (probability, any(is_causal), scale, int(seed) if probability else 0)
    return *map(_heads_inside, _backward(gradient, query, key, value, bias, *options)), None


def _flash(query, key, value, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    result, sums, seed = _forward(query, key, value, None, dropout_p, is_causal, scale)
    state = torch.tensor([seed, 0], device=query.device).view(torch.uint64)
    unused = (state[1].clone(), query.new_empty(0))
    lengths = (query.shape[2], key.shape[2])
    return torch.empty_like(query).copy_(result), sums, None, None, *lengths, state, *unused


def _flash_backward(gradient, query, key, value, *rest, scale=None):
    *_, probability, is_causal, state, _ = rest
    assert state.is_cuda, "the GPU reads the seed through its pointer"
    options = (probability, is_causal, scale, int(state.view(torch.int64)[0]) if probability else 0)
    found = _backward(gradient, query, key, value, None, *options)
    return tuple(map(torch.Tensor.copy_, map(torch.empty_like, (query, key, value)), found))


def _cudnn(query, key, value, bias, with_sums, dropout_p=0.0, is_causal=False, *_, scale=None):
    result, sums, seed = _forward(query, key, value, bias, dropout_p, is_causal, scale)
    state = (query.new_full((), number, dtype=torch.int64) for number in (seed, 0))
    sums, lengths = sums[..., None] if with_sums else None, (query.shape[2], key.shape[2])
    return torch.empty_like(query).copy_(result), sums, None, None, *lengths, *state, None


def _cudnn_backward(gradient, query, key, value, _result, _sums, seed, *rest, scale=None):
    _, bias, *_, probability, is_causal = rest
    options = (probability, is_causal, scale, int(seed) if probability else 0)
    found = _backward(gradient, query, key, value, bias, *options)
    return tuple(map(torch.Tensor.copy_, map(torch.empty_like, (query, key, value)), found))


def _widened_product(left, right, out_dtype):
    return left.to(out_dtype) @ right.to(out_dtype)


def _histogram(tensor, *bins):
    """The CPU's takes no integers."""
    return aten.histc(tensor.cpu().double(), *bins).to(tensor.device, tensor.dtype)


def _on_host(operator, widens):
    """These take float16 and give float32, or the reverse, in one kernel."""

    def forward(tensor, dim, to_float, out=None):
        found = operator(tensor.cpu().float() if to_float else tensor.cpu(), dim, False)
        return found.to(tensor.device) if out is None else out.copy_(found)

    def backward(gradient, result, dim, dtype, out=None, grad_input=None):
        found = operator(gradient.cpu(), result.cpu(), dim, result.dtype).to(dtype)
        out = grad_input if out is None else out
        return found.to(result.device) if out is None else out.copy_(found)

    return forward if widens else backward


def register():
    """Returns their names."""
    kernels = {
        "_scaled_dot_product_efficient_attention": _efficient,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_cudnn_attention": _cudnn,
        "_use_cudnn_ctc_loss.Tensor": lambda *_: False,
        "_use_miopen_ctc_loss.Tensor": lambda *_: False,
        "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
        "histc": _histogram,
        "mm.dtype": _widened_product,
    }
    for name in ("_softmax", "_log_softmax"):
        for kind in (name, f"{name}_backward_data"):
            kernels[kind] = kernels[f"{kind}.out"] = _on_host(getattr(aten, kind), kind == name)
    for name, kernel in kernels.items():
        _library.impl(name, simulator.may_wait()(kernel), "CUDA")
    return set(kernels)
